"""Places a graph together with the bodies of its cond, while_loop, scan and map nodes.

If TensorRT takes every node of a holder's bodies, the holder may go into an engine like any other node.
If it ends up in PyTorch, each of its bodies is placed as a graph of its own.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.converters.lowering.shielding import effectful
from trtsplit.converters.torch_trt.internals import IS_RTX
from trtsplit.converters.torch_trt.settings import BuildSettings
from trtsplit.errors import PlanError
from trtsplit.partitioners.analysis import bodies
from trtsplit.partitioners.analysis.bodies import VERDICT, Verdict
from trtsplit.partitioners.analysis.flops import count_flops
from trtsplit.partitioners.analysis.op_traits import inner_effects
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.place import Placement
from trtsplit.partitioners.placement.table import COMPUTE, CONSTANT, DEAD
from trtsplit.partitioners.plan import MAX_DEPTH, Body, Plan, body_prefix, segment_name
from trtsplit.partitioners.plan_records import Recovered
from trtsplit.partitioners.split import Split, apply_plan
from trtsplit.partitioners.stitching.describe import graph_digest
from trtsplit.pipeline.planner import Planner

if TYPE_CHECKING:
    from trtsplit.converters.healing.healer import Rewrite

_WORDS = {"true": "true branch", "false": "false branch", "condition": "condition", "body": "body"}


def planner_for(gm: fx.GraphModule, options: Options, settings: BuildSettings, heal: bool) -> Planner:
    """The Planner of a compile. A Plan of the first edition leaves all bodies to PyTorch."""
    if settings.edition == 1 or not bodies.holders(gm):
        return Planner(gm, options, settings, heal, inline=False)
    return NestedPlanner(private.copy_module(gm), options, settings, heal, {n.name for n in gm.graph.nodes})


class NestedPlanner(Planner):
    """Has a planner for each body, and keeps the bodies of ``gm``, which it owns, as those have healed them.

    No two nodes in all the graphs share a name, so the name in a fault tells which graph it is in.
    """

    def __init__(
        self,
        gm: fx.GraphModule,
        options: Options,
        settings: BuildSettings,
        heal: bool,
        names: set[str],
        depth: int = 0,
    ) -> None:
        super().__init__(gm, options, settings, heal, inline=False)
        self._asked = options
        self._holders = {node.name: node for node in bodies.holders(gm)} if depth < MAX_DEPTH else {}
        self._inner: dict[str, dict[str, NestedPlanner]] = {}
        written = {target.target for targets in effectful(gm).values() for target in targets}
        inside = replace(options, require_full_compilation=False)
        for name, node in self._holders.items():
            self._inner[name] = {
                role: NestedPlanner(body, inside, settings, heal, names, depth + 1)
                for role, body in _separate(gm, node, written, names).items()
            }
        #: The last placement of this graph. Inside an engine it has no blocks.
        self._split: Split
        self._inlined = False

    def graphs(self, split: Split, prefix: str = "") -> Iterator[tuple[str, Planner, Split]]:
        yield prefix, self, split
        for name, role, inner in self._live(split):
            yield from inner.graphs(inner._split, body_prefix(prefix, name, role))

    def place(self) -> Split:
        split = self._place(None)
        if (limit := self._asked.max_engines) is not None:
            engines = sorted(self._engines(1), key=lambda engine: engine[0], reverse=True)
            if len(engines) > limit:
                split = self._place(Counter(planner for _, planner in engines[:limit]))
        return self._finished(split)

    def replay(self, plan: Plan) -> Split:
        stored = {(body.node, body.role): body.plan for body in plan.bodies}
        for name, planners in self._inner.items():
            if all((name, role) in stored for role in planners):
                for role, inner in planners.items():
                    inner.replay(stored[name, role])
                self._judge(name)
            elif any(node.name == name and node.role != DEAD for node in plan.nodes):
                raise PlanError(f"The Plan was made for a different graph: {name} has no bodies. Plan again.")
        reading = self._replayed(plan)
        if not plan.inlined:
            self._split, self._inlined = apply_plan(reading, plan, inline=False), False
            self._adopt_splits()
        elif graph_digest(reading) == plan.graph_digest:
            self._inline(reading)
        else:
            raise PlanError("The Plan was made for a different graph: a branch or loop differs. Plan again.")
        return self._finished(self._split)

    def plan(self, split: Split, skipped: list[Recovered] | None = None) -> Plan:
        found = []
        for name, role, inner in self._live(split):
            found.append(Body(name, role, inner.plan(inner._split), *bodies.runs_of(self._holders[name])))
        plan = super().plan(split, skipped)
        return replace(plan, settings=self._asked, bodies=tuple(found), inlined=self._inlined)

    def _live(self, split: Split) -> Iterator[tuple[str, str, NestedPlanner]]:
        """The holder, role and planner of each body that runs."""
        table = split.reading.table
        for name, role in zip(table.names, table.roles) if self._inner else ():
            if name in self._inner and role != DEAD:
                yield from ((name, *item) for item in self._inner[name].items())

    def _place(self, quotas: Mapping[Planner, int] | None) -> Split:
        """Place this graph, then the bodies that it leaves in PyTorch. ``quotas`` share out max_engines."""
        self.options = self._asked if quotas is None else replace(self._asked, max_engines=quotas[self])
        self._read_bodies()
        self._split, self._inlined = super().place(), False
        for inner, _ in self._in_pytorch().values():
            inner._place(quotas)
        self._adopt_splits()
        return self._split

    def _read_bodies(self) -> None:
        """Heal each body as if it were to lie inside an engine, and judge whether it can."""
        for name, planners in self._inner.items():
            for inner in planners.values():
                inner._read_bodies()
                reading, inner.healed = inner._read(inner.gm), []
                rewrites = inner._rewrites(reading) | inner._plain_attention(reading) if self.heal else {}
                inner._inline(inner._healed_reading(reading, rewrites) if rewrites else reading)
            self._judge(name)

    def _plain_attention(self, reading: Reading) -> dict[fx.Node, Rewrite]:
        """TensorRT-RTX can't build its attention layer inside a branch or a loop, so it is spelled out."""
        calls = [
            node
            for row, (node, traits) in enumerate(zip(reading.nodes, reading.traits))
            if traits and "scaled_dot_product" in traits.word and row not in reading.table.causes
        ]
        wanted = [node for node in calls if IS_RTX and node.name not in self._unhealable]
        return {node: rewrite for node in wanted if (rewrite := self._find_healer().rewrite(node))}

    def _inline(self, reading: Reading) -> None:
        placement = Placement([], {}, "fast" if self._asked.use_fast_partitioner else "global", None)
        self._split, self._inlined = Split(reading, self._asked, placement, [], reading.gm), True

    def _judge(self, name: str) -> None:
        node, refusal, ops, weights = self._holders[name], "", 0, {}
        for role, inner in self._inner[name].items():
            reading = inner._split.reading
            table = reading.table
            bodies.set_body(self.gm, node, role, reading.gm)
            if not refusal and (why := _why_not_whole(reading)):
                refusal = f"its {_WORDS[role]} {why}"
            ops += sum(table.counts_as.get(row, 1) for row, kind in enumerate(table.roles) if kind == COMPUTE)
            for row, attribute in reading.attributes.items():
                weights[id(attribute)] = table.nbytes[row] * (table.roles[row] == CONSTANT)
        if not refusal and not all(map(_has_known_shape, node.meta["val"])):
            refusal = "the shape of its result depends on the data"
        if not refusal and not bodies.runs_of(node)[0]:
            refusal = "it has nothing to loop over"
        node.meta[VERDICT] = verdict = Verdict(refusal, 1 + ops * bodies.runs_of(node)[0], 0)
        for position, reader in enumerate(bodies.readers_of(node).values()):
            reader.meta[VERDICT] = verdict._replace(weight_bytes=0 if position else sum(weights.values()))

    def _in_pytorch(self) -> dict[tuple[str, str], tuple[NestedPlanner, str]]:
        """For each body whose holder is in PyTorch: its planner, and the holder's segment."""
        names, found = self._split.reading.table.names, {}
        for position, block in enumerate(self._split.placement.blocks):
            for row in () if block.engine else block.nodes:
                for role, inner in self._inner.get(names[row], {}).items():
                    found[names[row], role] = inner, segment_name(position, False)
        return found

    def _adopt_splits(self) -> None:
        """Let the holders in PyTorch run the split modules of their bodies."""
        for (name, role), (inner, segment) in self._in_pytorch().items():
            path = bodies.readers_of(self._holders[name])[role].target
            private.attach(self._split.module, f"{segment}.{path}", inner._split.module)

    def _engines(self, runs: int) -> Iterator[tuple[tuple[int, int], Planner]]:
        """The FLOPs and ops of each engine at any depth, with its planner."""
        reading = self._split.reading
        table, flops = reading.table, count_flops(reading)
        for block in self._split.placement.blocks:
            if block.engine:
                ops = sum(table.counts_as.get(row, 1) for row in block.nodes if table.roles[row] == COMPUTE)
                yield (runs * sum(flops.get(row, 0) for row in block.nodes), runs * ops), self
        for (name, _), (inner, _) in self._in_pytorch().items():
            yield from inner._engines(runs * bodies.runs_of(self._holders[name])[0])

    def _finished(self, split: Split) -> Split:
        """A selector is unmatched only if it matches nothing in any body either."""
        for _, _, inner in self._live(split):
            elsewhere = inner._finished(inner._split).reading.unmatched
            split.reading.unmatched = [text for text in split.reading.unmatched if text in elsewhere]
        return split


def _why_not_whole(reading: Reading) -> str:
    table = reading.table
    for row, causes in sorted(table.causes.items()):
        if table.roles[row] != DEAD and (traits := reading.traits[row]):
            return f"has {traits.name}, and {causes[0].text}"
    for row in sorted(reading.host_sizes):
        if table.roles[row] != DEAD:
            return f"has the size {table.names[row]}, which TensorRT can't compute"
    if any(isinstance(value, torch.Tensor) and not _has_known_shape(value) for value in reading.values):
        return "has a tensor whose shape depends on the data"
    results = [getattr(result, "meta", {}).get("val") for result in bodies.results_of(reading.gm)]
    return "" if all(isinstance(value, torch.Tensor) for value in results) else "gives a Python value"


def _has_known_shape(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return all(isinstance(size, int) or private.hint(size) is not None for size in value.shape)


def _separate(
    gm: fx.GraphModule, holder: fx.Node, written: set[Any], names: set[str]
) -> dict[str, fx.GraphModule]:
    """Give ``holder`` copies of its bodies that hold their own weights, so that their engines will.

    Their nodes get names that aren't among ``names``. Buffers in ``written`` are still handed in.
    """
    writes = inner_effects(holder, gm)[1]
    for role, body in bodies.bodies_of(gm, holder).items():
        fixed = {inner: outer for outer, inner in bodies.shared_inputs(holder, body)}
        writer, attributes = private.GraphWriter(), {}
        copies: dict[fx.Node, Any] = {}
        for node in body.graph.nodes:
            outer = fixed.get(node, node)
            is_weight = node in fixed and getattr(outer, "op", "") == "get_attr"
            if node.op == "placeholder":
                name = _fresh(node.name, names)
                copies[node] = writer.add(name, "placeholder", name, (), {})
                copies[node].meta.update(node.meta)
            else:
                copies[node] = writer.copy(node, copies.__getitem__, _fresh(node.name, names))
            if node.op == "get_attr":
                attributes[node.target] = private.fetch(body, str(node.target))
            elif not isinstance(outer, fx.Node):
                copies[node] = outer  # a number
            elif is_weight and node.users and not writes and outer.target not in written:
                attributes[outer.target] = private.fetch(gm, str(outer.target))
                copies[node] = writer.copy(outer, copies.__getitem__, _fresh(outer.name, names))
        bodies.set_body(gm, holder, role, private.new_module(writer.graph, attributes))
    bodies.drop_unread_inputs(gm, holder)
    return {role: private.copy_module(body) for role, body in bodies.bodies_of(gm, holder).items()}


def _fresh(name: str, names: set[str]) -> str:
    stem, _, suffix = name.rpartition("_")
    stem = stem if stem and suffix.isdigit() else name
    numbered = (f"{stem}_{number}" for number in itertools.count(len(names)))
    names.add(found := next(free for free in itertools.chain([name], numbered) if free not in names))
    return found
