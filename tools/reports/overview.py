"""A Plan condensed for reading: what passes between segments, what repeats, and what fell back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from trtsplit.partitioners.placement.table import COMPUTE, INPUT, OUTPUT, Cause, Kind
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import PlanNode, Segment
from trtsplit.tools import wording

#: Where the model's inputs come from, as a segment position. Its outputs go to ``len(plan.segments)``.
INPUTS = -1
_LONGEST_PERIOD = 64

SIDES = {"engine": "TensorRT", "pytorch": "PyTorch", "collective": "Collective"}
_LABELS: dict[Kind, str] = {
    "no_converter": "no converter",
    "converter_refused": "converter refuses",
    "dynamic_shape": "dynamic shape",
    "forced_op": "forced op",
    "forced_module": "forced module",
    "predicate": "unsupported",
    "values_failed": "wrong values",
    "gave_up": "segment kept failing",
    "min_block_size": "engine too small",
    "no_compute": "only moves data",
    "higher_order": "control flow",
    "write": "in-place write",
}


def label(kind: Kind) -> str:
    return _LABELS.get(kind, kind.replace("_", " "))


class Work(NamedTuple):
    """What a segment holds. ``kind`` is "engine", "pytorch" or "collective"."""

    kind: str
    nodes: list[PlanNode]
    ops: int
    flops: int


def work_of(plan: Plan, segment: Segment) -> Work:
    nodes = [plan.node(name) for name in segment.nodes]
    collective = any(cause.kind == "collective" for node in nodes for cause in node.causes)
    kind = "engine" if segment.engine else "collective" if collective else "pytorch"
    return Work(kind, nodes, sum(node.role == COMPUTE for node in nodes), sum(node.flops for node in nodes))


def box_name(segment: Segment, kind: str) -> str:
    """What the diagram calls a segment: its side, and the number that ends its name."""
    return f"{SIDES[kind]} {segment.name.rpartition('_')[2]}"


def homes(plan: Plan) -> dict[str, int]:
    """The position of each placed node's segment."""
    return {name: position for position, segment in enumerate(plan.segments) for name in segment.nodes}


def crossings(plan: Plan) -> dict[tuple[int, int], list[PlanNode]]:
    """The values that pass from one segment position to another, each with the bytes that move."""
    home = homes(plan) | {node.name: INPUTS for node in plan.nodes if node.role == INPUT}
    returned = [name for node in plan.nodes if node.role == OUTPUT for name in node.inputs]
    found = defaultdict(list)
    for position, names in enumerate([*(segment.inputs for segment in plan.segments), returned]):
        for name in dict.fromkeys(names):
            if home.get(name, position) < position:
                node = plan.node(name)
                if plan.in_place:
                    ends = [plan.segments[i] for i in (home[name], position) if 0 <= i < len(plan.segments)]
                    node = node._replace(
                        nbytes=min([node.nbytes, *(plan.moved_bytes(s, name) for s in ends)])
                    )
                found[home[name], position].append(node)
    return dict(found)


class Run(NamedTuple):
    """``times`` repeats of the ``period`` segments from ``start``."""

    start: int
    period: int
    times: int


def fold(work: Sequence[Work]) -> list[Run]:
    """All segments in order, as runs. Two segments are alike if they compute the same ops."""
    codes: dict[Hashable, int] = {}
    keys = [
        codes.setdefault((w.kind, *sorted(node.op for node in w.nodes if node.role == COMPUTE)), len(codes))
        for w in work
    ]

    def longest(start: int) -> Run:
        best = Run(start, 1, 1)
        for period in range(1, min(_LONGEST_PERIOD, (len(keys) - start) // 2) + 1):
            if best.times > 1 and period % best.period == 0 and 2 * period <= best.period * best.times:
                continue  # the same run, counted in longer steps
            end = start + period
            while end < len(keys) and keys[end] == keys[end - period]:
                end += 1
            times = (end - start) // period
            plain = times > 2 or (times == 2 and period <= 4)  # a long stretch seen twice is no layer
            if plain and period * (times - 1) > best.period * (best.times - 1):
                best = Run(start, period, times)
        return best

    runs, start = [], 0
    while start < len(keys):
        runs.append(longest(start))
        start += runs[-1].period * runs[-1].times
    return runs


class Place(NamedTuple):
    """Fallbacks that come from one line of the model."""

    source: str
    code: str
    ops: str
    modules: str
    nodes: int


class Fallback(NamedTuple):
    """The nodes that are in PyTorch for one reason."""

    reason: Cause
    nodes: list[PlanNode]

    @property
    def amount(self) -> str:
        if self.reason.kind == "collective":
            return wording.count(len(culprits(self.nodes)), "collective")
        ops = sum(node.role == COMPUTE for node in self.nodes)
        return wording.count(ops, "op") if ops else wording.count(len(self.nodes), "node")

    def places(self) -> list[Place]:
        by_line = defaultdict(list)
        for node in self.nodes:
            by_line[node.source].append(node)
        places = [
            Place(
                source,
                nodes[0].code,
                wording.listing(wording.short_op(node.op) for node in culprits(nodes)),
                wording.listing(wording.module_patterns(node.module for node in nodes), 2),
                len(nodes),
            )
            for source, nodes in by_line.items()
        ]
        return sorted(places, key=lambda place: -place.nodes)


def culprits(nodes: Sequence[PlanNode]) -> Sequence[PlanNode]:
    """Of some PyTorch nodes, those that say most about why they are there."""
    caused = [node for node in nodes if node.causes] or nodes
    caused = [node for node in caused if not _waits(node)] or caused
    return [node for node in caused if node.role == COMPUTE] or caused


def _waits(node: PlanNode) -> bool:
    """Whether it only ends a collective that another node began."""
    return node.op.endswith(".wait_tensor.default")


def fallbacks(nodes: Iterable[PlanNode]) -> list[Fallback]:
    """Causes come first, the commonest on top; then the nodes that only follow their neighbours."""
    groups = defaultdict(list)
    keys: dict[str, tuple[Kind, str]] = {}
    for node in nodes:
        if node.reason:
            key = node.reason[:2]
            if node.reason.kind == "collective" and _waits(node) and node.inputs:
                key = keys.get(node.inputs[0], key)
            keys[node.name] = key
            groups[key].append(node)
    found = [Fallback(reason, group) for group in groups.values() if (reason := culprits(group)[0].reason)]
    return sorted(
        found, key=lambda f: (f.reason.kind == "no_compute", not culprits(f.nodes)[0].causes, -len(f.nodes))
    )


def changed_settings(plan: Plan) -> list[str]:
    """``min_block_size``, and each other setting that isn't at its default."""
    default = vars(type(plan.settings)()) | {"min_block_size": None}
    return [
        f"{name}={list(value) if isinstance(value, tuple) else value!r}"
        for name, value in vars(plan.settings).items()
        if value != default[name] and name != "use_fast_partitioner"
    ]


def partitioner(plan: Plan) -> str:
    failed = plan.partitioner == "global" and plan.settings.use_fast_partitioner
    return f"{plan.partitioner} partitioner" + (" (the fast one failed)" if failed else "")
