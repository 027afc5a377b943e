"""The Plan: an immutable record of where each node runs and why, with its JSON form. Free of torch."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from trtsplit.common import records
from trtsplit.common.files import write_atomically
from trtsplit.errors import PlanError, SettingsError
from trtsplit.partitioners.outdated import warn_of_wrong_calls
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import (
    COMPUTE,
    CONSTANT,
    PLACED,
    ROLES,
    SIZE,
    Block,
    Group,
    Table,
)
from trtsplit.partitioners.placement.validate import validate
from trtsplit.partitioners.plan_records import (
    Healed,
    InPlace,
    OnCpu,
    PlanNode,
    Profile,
    Recovered,
    Segment,
    Together,
    Unchecked,
)

if TYPE_CHECKING:
    import networkx

FORMAT = "trtsplit-plan"
VERSION = 2
#: The rules of lowering, support and healing that shape a graph. A stored Plan is applied under its own.
EDITION = 2
MAX_FILE_BYTES = 1 << 30
#: How deep bodies may lie inside each other.
MAX_DEPTH = 16


class Body(NamedTuple):
    """A graph that ``node``, a cond, while_loop, scan or map, runs."""

    node: str
    #: "true" and "false" for a cond, "condition" and "body" for a while_loop, "body" for the others.
    role: str
    plan: Plan
    #: How often it is counted for each run of ``node``.
    runs: int = 1
    #: Whether ``runs`` is an assumption, since the true number depends on the data.
    assumed: bool = False


class Graph(NamedTuple):
    """The model's own graph, or a body at any depth."""

    #: Put before the name of a segment or node, this makes it unique: "" or, say, "cond.true.".
    prefix: str
    plan: Plan
    #: How often it is counted for each call of the model.
    runs: int


@dataclass(frozen=True, repr=False)
class Plan:
    """Which nodes each segment runs, what crosses between segments, and why a node is in PyTorch."""

    partitioner: str  # "fast" or "global": the one that made it, whatever ``settings`` asked for
    settings: Options
    graph_digest: str
    #: No plan that gives TensorRT the same nodes has fewer engines.
    min_engines: int
    #: Whether engine I/O is proven least. None for the fast partitioner, which doesn't try.
    proven: bool | None
    segments: tuple[Segment, ...]
    nodes: tuple[PlanNode, ...]
    together: tuple[Together, ...] = ()
    healed: tuple[Healed, ...] = ()
    recovered: tuple[Recovered, ...] = ()
    #: Nodes that healing could rewrite but didn't, and forced ops that lowering would otherwise
    #: decompose. With other settings the graph itself may differ there.
    unused_rewrites: tuple[str, ...] = ()
    decomposed_ops: tuple[str, ...] = ()
    # Version 1 ends here. It reads as version 2 with these defaults.
    edition: int = 1
    #: Whether the conversion of each distinct call in an engine was compared with eager, but for ``unchecked``.
    checked: bool = False
    unchecked: tuple[Unchecked, ...] = ()
    in_place: tuple[InPlace, ...] = ()
    profiles: tuple[Profile, ...] = ()
    on_cpu: OnCpu = OnCpu()  # noqa: RUF009 (a tuple)
    bodies: tuple[Body, ...] = ()
    #: True for a body that lies inside an engine of the graph around it. It has nodes, but no segments.
    inlined: bool = False

    @cached_property
    def _by_name(self) -> Mapping[str, PlanNode]:
        return MappingProxyType({node.name: node for node in self.nodes})

    def node(self, name: str) -> PlanNode:
        return self._by_name[name]

    @property
    def engines(self) -> tuple[Segment, ...]:
        """The engines of this graph itself. ``all_engines`` has those of its bodies too."""
        return tuple(segment for segment in self.segments if segment.engine)

    @property
    def fallbacks(self) -> tuple[PlanNode, ...]:
        """The nodes of this graph that are left in PyTorch."""
        return tuple(node for node in self.nodes if node.reason is not None)

    def graphs(self, prefix: str = "", runs: int = 1) -> Iterator[Graph]:
        """This graph, then each body, followed by its own bodies."""
        yield Graph(prefix, self, runs)
        for body in self.bodies:
            yield from body.plan.graphs(body_prefix(prefix, body.node, body.role), runs * body.runs)

    @cached_property
    def all_engines(self) -> Mapping[str, tuple[Plan, Segment]]:
        """Every engine, with the Plan of the graph that it is in, by a name that is safe for a file."""
        return MappingProxyType(
            {prefix + s.name: (plan, s) for prefix, plan, _ in self.graphs() for s in plan.engines}
        )

    def counted(self) -> Iterator[tuple[PlanNode, int]]:
        """The nodes of all graphs, each with how often it runs. A node with bodies gives way to them."""
        for _, plan, runs in self.graphs():
            holders = {body.node for body in plan.bodies}
            yield from ((node, runs) for node in plan.nodes if node.name not in holders)

    @cached_property
    def _in_place_bytes(self) -> Mapping[tuple[str, str], int]:
        home = {name: s.name for s in self.segments for name in s.outputs}
        found = {(home.get(write.node, ""), write.target): 0 for write in self.in_place}
        return found | {(home.get(write.node, ""), write.node): write.nbytes for write in self.in_place}

    def moved_bytes(self, segment: Segment, name: str) -> int:
        """The bytes of one input or output. Of a cache that is written in place, only what is written counts."""
        return self._in_place_bytes.get((segment.name, name), self.node(name).nbytes)

    @cached_property
    def engine_io_bytes(self) -> int:
        """The bytes of all engines' inputs plus outputs in one call, at the example shapes."""
        own = sum(self.moved_bytes(s, name) for s in self.engines for name in (*s.inputs, *s.outputs))
        return own + sum(body.runs * body.plan.engine_io_bytes for body in self.bodies)

    @cached_property
    def op_coverage(self) -> float:
        """The share of computing ops that is in engines; 1 if there are none. An op in a body counts once."""
        inside = [node.reason is None for node, _ in self.counted() if node.role == COMPUTE]
        return sum(inside) / len(inside) if inside else float(all(n.reason is None for n in self._holders))

    @property
    def _holders(self) -> list[PlanNode]:
        return [self.node(body.node) for body in self.bodies]

    @cached_property
    def flop_coverage(self) -> float | None:
        """The share of counted FLOPs that is in engines; None if no op has a FLOP formula."""
        work = [(node.flops * runs, node.reason is None) for node, runs in self.counted() if node.flops]
        total = sum(flops for flops, _ in work)
        return sum(flops for flops, inside in work if inside) / total if total else None

    @cached_property
    def assumptions(self) -> tuple[str, ...]:
        """What the coverage, FLOPs and engine I/O assume of branches and loops, in sentences."""
        found: dict[str, None] = {}
        for prefix, plan, _ in self.graphs():
            for body in plan.bodies:
                if body.role == "true":
                    found["Both branches of a cond are counted, once each."] = None
                elif body.role == "body":
                    why = "its true number depends on the data" if body.assumed else "at the example inputs"
                    found[f"{prefix}{body.node} is counted with {body.runs:,} trip(s): {why}."] = None
        return tuple(found)

    @cached_property
    def digest(self) -> str:
        """A hash of the graph and its segments. Weight values and source paths don't enter it."""
        return _hash([self.graph_digest, self.segments, *(body.plan.digest for body in self.bodies)])

    @cached_property
    def layout_digest(self) -> str:
        """Like ``digest``, but blind to shapes and literals, which may differ between ranks."""
        own = [(s.name, [(name, self.node(name).op) for name in s.nodes]) for s in self.segments]
        return _hash([*own, *(body.plan.layout_digest for body in self.bodies)])

    def __repr__(self) -> str:
        moved = self.engine_io_bytes
        amount = f"{moved / 1e3:.1f} kB" if moved < 1e5 else f"{moved / 1e6:.1f} MB"
        return (
            f"<Plan: {len(self.all_engines)} engine(s), "
            f"at least {sum(graph.plan.min_engines for graph in self.graphs())}; "
            f"{self.op_coverage:.0%} of ops in TensorRT; {amount} of engine I/O>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan.from_json, (self.to_json(),)

    def to_json(self) -> str:
        """The same text for the same plan, with a line for each segment and node."""
        lines = []
        for key, value in {"format": FORMAT, "version": VERSION, **records.dump(self)}.items():
            text = json.dumps(value)
            if value and isinstance(value, list):
                text = "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n ]"
            lines.append(f' "{key}": {text}')
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        """Read and check a Plan. Raises PlanError with the cause."""
        try:
            data = records.parse(text, FORMAT, VERSION)
            _check_depth(data)
            plan: Plan = records.load(Plan, data)
            _check(plan)
        except (records.SchemaError, SettingsError, PlanError) as error:
            raise PlanError(f"Not a valid Plan: {error}") from None
        if plan.edition == 1:
            warn_of_wrong_calls(plan.nodes, plan.segments)
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.to_json().encode())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        try:
            if os.path.getsize(path) > MAX_FILE_BYTES:
                raise PlanError(f"A Plan file may have at most {MAX_FILE_BYTES:,} bytes.")
            return Plan.from_json(Path(path).read_bytes())
        except OSError as error:
            raise PlanError(f"Can't read the Plan {path}: {error.strerror}.") from None
        except PlanError as error:
            raise PlanError(f"{path}: {error}") from None

    # Reports live in ``tools`` and read only the Plan. These methods are the one import that reaches up.

    def to_networkx(self) -> networkx.DiGraph:
        """The segments as nodes, with the bytes that pass between them on the edges."""
        from trtsplit.tools import reports

        return reports.to_networkx(self)

    def to_dot(self) -> str:
        from trtsplit.tools import reports

        return reports.to_dot(self)

    def to_svg(self) -> str:
        from trtsplit.tools import reports

        return reports.to_svg(self)

    def to_html(self) -> str:
        """The visualizer's page."""
        from trtsplit.tools import reports

        return reports.to_html(self)

    def explain(self, name: str) -> str:
        """Why the node, or the nodes of the module or op, called ``name`` are where they are."""
        from trtsplit.tools import reports

        return reports.explain(self, name)

    def _repr_html_(self) -> str:
        from trtsplit.tools import reports

        return reports.to_notebook(self)


def _hash(data: Any) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()


def table_of(plan: Plan) -> Table:
    """The Table that ``plan`` was placed from: ``place(table_of(plan), options_of(plan))`` remakes it."""
    nodes = plan.nodes
    row = {node.name: i for i, node in enumerate(nodes)}
    return Table(
        names=[node.name for node in nodes],
        roles=[node.role for node in nodes],
        inputs=[[row[name] for name in node.inputs] for node in nodes],
        nbytes=[node.nbytes for node in nodes],
        causes={i: node.causes for i, node in enumerate(nodes) if node.causes},
        after={i: [row[name] for name in node.after] for i, node in enumerate(nodes) if node.after},
        owner={i: row[node.owner] for i, node in enumerate(nodes) if node.owner is not None},
        groups=[Group(g.kind, g.subject, tuple(row[name] for name in g.nodes)) for g in plan.together],
        inputless={i for i, node in enumerate(nodes) if node.inputless},
        flops={i: node.flops for i, node in enumerate(nodes) if node.flops},
        counts_as={i: node.counts_as for i, node in enumerate(nodes) if node.counts_as != 1},
    )


def options_of(plan: Plan) -> Options:
    return replace(plan.settings, use_fast_partitioner=plan.partitioner == "fast")


def blocks_of(plan: Plan) -> list[Block]:
    row = {node.name: i for i, node in enumerate(plan.nodes)}
    return [Block(segment.engine, [row[name] for name in segment.nodes]) for segment in plan.segments]


def _check_depth(data: Any) -> None:
    def items(found: Any) -> list[dict[str, Any]]:
        return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []

    level = [data]
    for _ in range(MAX_DEPTH + 1):
        level = items([body.get("plan") for plan in level for body in items(plan.get("bodies"))])
    if level:
        raise PlanError(f"its bodies are nested more than {MAX_DEPTH} deep.")


def _check_bodies(plan: Plan) -> None:
    roles: dict[str, list[str]] = {}
    for body in plan.bodies:
        node = plan._by_name.get(body.node)
        if node is None or not (body.node.isascii() and body.node.isidentifier()):
            raise PlanError(f"a body belongs to the unknown node {body.node!r}.")
        if body.plan.inlined != (node.reason is None):
            raise PlanError(f"the bodies of {body.node} must be inlined exactly if it is in an engine.")
        roles.setdefault(body.node, []).append(body.role)
        try:
            _check(body.plan)
        except PlanError as error:
            raise PlanError(f"in {body.node}.{body.role}, {error}") from None
    for name, found in roles.items():
        if found not in (["true", "false"], ["condition", "body"], ["body"]):
            raise PlanError(f"{name} can't have the bodies {', '.join(found[:4])}.")


def _check(plan: Plan) -> None:
    if plan.partitioner not in ("fast", "global"):
        raise PlanError(f'partitioner must be "fast" or "global", not {plan.partitioner!r}.')
    roles: dict[str, str] = {}
    for node in plan.nodes:
        if node.name in roles:
            raise PlanError(f"node {node.name!r} is listed twice.")
        if node.role not in ROLES:
            raise PlanError(f"node {node.name!r} has the unknown role {node.role!r}.")
        for name in (*node.inputs, *node.after, *filter(None, [node.owner])):
            if name not in roles:
                raise PlanError(f"node {node.name!r} refers to {name!r}, which doesn't come before it.")
        roles[node.name] = node.role
    named = [(s.name, (*s.nodes, *s.inputs, *s.outputs)) for s in plan.segments]
    named += [(h.node, h.nodes) for h in plan.healed] + [("unused_rewrites", plan.unused_rewrites)]
    named += [("in_place", (write.node, write.target)) for write in plan.in_place]
    for where, names in named:
        for name in names:
            if name not in roles:
                raise PlanError(f"{where!r} refers to the unknown node {name!r}.")
    for group in plan.together:
        if not group.nodes or any(roles.get(name) not in PLACED for name in group.nodes):
            raise PlanError(f"the group {group.subject!r} holds a node that isn't placed.")
    _check_bodies(plan)
    if plan.inlined:
        if plan.segments or plan.fallbacks:
            raise PlanError("an inlined body can have no segments, and no node in PyTorch.")
        return
    for position, segment in enumerate(plan.segments):
        if segment.name != segment_name(position, segment.engine):
            raise PlanError(f"segment {position} must be called {segment_name(position, segment.engine)}.")
        for name in segment.nodes:
            if (plan.node(name).reason is None) != segment.engine:
                raise PlanError(f"node {name!r} must have a reason exactly if it is in PyTorch.")
    validate(table_of(plan), blocks_of(plan), plan.settings)
    leaving = {name for segment in plan.segments for name in segment.inputs}
    leaving.update(name for node in plan.nodes[-1:] for name in node.inputs)
    for segment in plan.segments:
        read = {used for name in segment.nodes for used in plan.node(name).inputs}.difference(segment.nodes)
        # Sizes may be worked out inside, from a value that nothing else there reads.
        extra = () if any(roles[name] == SIZE for name in read) else set(segment.inputs) - read
        missing = {name for name in read if roles[name] not in (CONSTANT, SIZE)}.difference(segment.inputs)
        if extra or missing or leaving.intersection(segment.nodes) != set(segment.outputs):
            raise PlanError(f"the inputs or outputs of {segment.name} don't match its nodes.")


def segment_name(position: int, engine: bool) -> str:
    return f"_run_on_{'acc' if engine else 'gpu'}_{position}"


def body_prefix(outer: str, node: str, role: str) -> str:
    return f"{outer}{node}.{role}."
