"""Places a Plan's graph again with some causes gone or some settings changed. Free of torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from trtsplit.common.process import paused_gc
from trtsplit.errors import TrtsplitError
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.place import Placement, propose
from trtsplit.partitioners.placement.policy import mark_inputless, useless_rewrites, wants_rewrite
from trtsplit.partitioners.placement.ranking import engine_io_bytes
from trtsplit.partitioners.placement.table import (
    COMPUTE,
    CONSTANT,
    VIEW,
    Cause,
    Table,
)
from trtsplit.partitioners.plan import Plan, options_of, table_of
from trtsplit.tools import heavy
from trtsplit.tools.advice.fixes import Fix, settings_for
from trtsplit.tools.whole import Part, flatten, parts_of

_NOT_REWRITTEN = (Cause("no_converter", "", "its rewrite isn't worth keeping"),)
_HEALING = "healing would keep other rewrites than this Plan holds"


class Outcome(NamedTuple):
    engines: int
    #: How many computing ops stay in PyTorch.
    ops_left: int
    op_coverage: float
    #: None if no op has a formula, or if heavy ops that have none could change it.
    flop_coverage: float | None
    engine_io_bytes: int
    #: Why these figures are an estimate. Empty if they aren't.
    doubt: str = ""
    #: Whether engines would gain ops that no converter has been tried on, since they are in PyTorch now.
    untested: bool = False

    @property
    def caveat(self) -> str:
        if self.doubt:
            return f"An estimate: {self.doubt}"
        return "Assumes that the freed ops' converters work; none has been tried on them" * self.untested


def outcome_of(plan: Plan) -> Outcome:
    flat = flatten(plan)
    left = sum(node.role == COMPUTE for node in flat.fallbacks)
    return Outcome(len(flat.engines), left, plan.op_coverage, heavy.flop_share(plan), plan.engine_io_bytes)


class WhatIf:
    """Rows are those of ``flat``, which has the nodes of the bodies of control flow too."""

    def __init__(self, plan: Plan) -> None:
        self.flat, self._graphs = flatten(plan), [_Graph(part) for part in parts_of(plan)]
        nodes = self.flat.nodes
        row = {node.name: i for i, node in enumerate(nodes)}
        self._causes = {i: node.causes for i, node in enumerate(nodes) if node.causes}
        self._flops = {i: node.flops for i, node in enumerate(nodes) if node.flops}
        self._outside = [row[node.name] for node in self.flat.fallbacks if node.role == COMPUTE]
        self._uncounted = [row[node.name] for node in heavy.uncounted(self.flat)]
        self._holders = {graph.part.holder for graph in self._graphs[1:]}
        self._writes = [row[entry.node] for entry in self.flat.in_place if entry.node in row]
        self._writes += [
            row[node.name] for node in self.flat.fallbacks if node.op.startswith("trtsplit.write_")
        ]

    def outcome(self, fixes: Sequence[Fix], fast: bool = False) -> Outcome | None:
        """What the Plan's own partitioner, or the ``fast`` one, gives. None if the settings then clash."""
        settings = settings_for(self.flat, fixes)
        options = options_of(self.flat)
        options = replace(options, **{k: v for k, v in settings.items() if hasattr(options, k)})
        options = replace(options, use_fast_partitioner=fast or options.use_fast_partitioner)
        causes = self._causes_after(fixes)
        left: set[int] = set()
        engines = ops = ops_left = nbytes = 0
        doubts = [fix.doubt for fix in fixes]
        for graph in self._graphs:
            part = graph.part
            if part.holder >= 0 and part.holder not in left:  # it lies inside the engine that runs it
                ops += graph.ops(graph.table.roles)
                continue
            try:
                with paused_gc():
                    table, placement, doubt = graph.place(causes, options, "keep_whole_modules" in settings)
            except TrtsplitError:
                return None
            doubts.append(doubt)
            left.update([part.first_row + row for row in placement.reasons])
            engines += placement.engine_count
            nbytes += part.runs * (engine_io_bytes(table, placement.blocks) - graph.not_copied(placement))
            ops += graph.ops(table.roles)
            ops_left += sum(table.roles[r] == COMPUTE for r in placement.reasons.keys() - graph.holders)
        flops = sum(self._flops.values())
        share = sum(n for row, n in self._flops.items() if row not in left) / flops if flops else None
        theirs = {row for fix in fixes if fix.code for row in fix.lifts}  # the user's own code takes these
        return Outcome(
            engines,
            ops_left,
            (ops - ops_left) / ops if ops else 1.0,
            heavy.trusted(share, [row in left for row in self._uncounted]),
            nbytes,
            next(filter(None, [*doubts, self._doubt(left, options)]), ""),
            any(row not in left and row not in theirs for row in self._outside),
        )

    def _causes_after(self, fixes: Sequence[Fix]) -> dict[int, tuple[Cause, ...]]:
        causes = dict(self._causes)
        for fix in fixes:
            for row, lifted in fix.lifts.items():
                causes[row] = tuple(cause for cause in causes[row] if cause not in lifted)
        # A cond or a loop that only its bodies kept out follows them into TensorRT. Inner ones come first.
        for holder in sorted(self._holders & causes.keys(), reverse=True):
            rows = [row for graph in self._graphs if graph.part.holder == holder for row in graph.refused]
            if rows and not any(causes[row] for row in rows):
                causes[holder] = tuple(cause for cause in causes[holder] if cause.kind != "higher_order")
        return causes

    def _doubt(self, left: set[int], options: Options) -> str:
        def moves(row: int) -> bool:
            return (row in left) != bool(self.flat.nodes[row].reason)

        if any(map(moves, self._holders)):
            return "a branch or loop would change sides, and its body is planned differently on each"
        if self._holders and options.max_engines is not None:
            return "max_engines is shared out among the bodies of control flow"
        return "a write in place would change sides" if any(map(moves, self._writes)) else ""


class _Graph:
    """The model's own graph or a body, with rows of its own."""

    def __init__(self, part: Part) -> None:
        plan = part.plan
        self.part, self.table = part, table_of(plan)
        row = {name: i for i, name in enumerate(self.table.names)}
        self.holders = {row[body.node] for body in plan.bodies}
        #: The rows of the flat Plan that have a cause.
        self.refused = [part.first_row + i for i in self.table.causes]
        self._in_place = {
            row[node]: (row[target], n) for node, target, n in plan.in_place if node in row and target in row
        }
        self._unused = [row[name] for name in plan.unused_rewrites]
        self._healed = [[row[name] for name in entry.nodes] for entry in plan.healed if entry.nodes]

    def not_copied(self, placement: Placement) -> int:
        """The bytes of the caches that engines write in place: of those, only what is written moves."""
        nbytes, saved = self.table.nbytes, 0
        for block in placement.blocks if self._in_place else ():
            writes = [
                (row, *self._in_place[row]) for row in block.nodes if block.engine and row in self._in_place
            ]
            saved += sum(nbytes[row] - written for row, _, written in writes)
            saved += sum(
                nbytes[target] for target in {target for _, target, _ in writes}.difference(block.nodes)
            )
        return saved

    def ops(self, roles: list[str]) -> int:
        return roles.count(COMPUTE) - sum(roles[row] == COMPUTE for row in self.holders)

    def place(
        self, causes: Mapping[int, tuple[Cause, ...]], options: Options, cut_modules: bool
    ) -> tuple[Table, Placement, str]:
        own = {row - self.part.first_row: causes[row] for row in self.refused}
        groups = [group for group in self.table.groups if group.kind != "module" or not cut_modules]
        return self._heal(replace(self.table, causes=own, groups=groups), options)

    def _heal(self, table: Table, options: Options) -> tuple[Table, Placement, str]:
        """Place as the planner does: with every rewrite, then without those that turn out useless.

        The Plan lacks the nodes of a rewrite that it didn't use, so the op itself stands in for them.
        """
        causes = table.causes
        unused = [row for row in self._unused if wants_rewrite(causes.get(row, ()))]
        rewrites = {rows[0]: rows for rows in self._healed} | {row: [row] for row in unused}
        refused = {row: causes[row] for row in unused}
        causes = causes | dict.fromkeys(unused, ())
        while True:
            changed, doubt = _with_causes(table, causes)
            placement = propose(changed, options)
            origin = {row: key for key, rows in rewrites.items() for row in rows}
            useless = useless_rewrites(
                changed, placement.blocks, origin, options.block_size, table.flops.__contains__
            )
            if not useless:
                same = set(rewrites) == {rows[0] for rows in self._healed}
                same = same and all(refused[row] == self.table.causes[row] for row in unused)
                return (
                    changed,
                    placement,
                    doubt if same or not (placement.engine_count or unused) else _HEALING,
                )
            table = replace(table, roles=list(table.roles))
            for rows in map(rewrites.pop, useless):
                causes.update({row: refused.get(row, _NOT_REWRITTEN) for row in rows})
                for row in [row for row in rows if table.roles[row] == COMPUTE][:-1]:
                    table.roles[row] = VIEW  # the nodes of a dropped rewrite count as its one op


def _with_causes(table: Table, causes: dict[int, tuple[Cause, ...]]) -> tuple[Table, str]:
    """``table`` as the reader would have filled it, and any doubt about that.

    Which rows read no input of the model depends on the causes, and on which ops are elementwise. The Plan
    shows that only for an op that was in the same position before.
    """
    old, table = table, replace(table, causes={row: left for row, left in causes.items() if left})
    if all(left or row not in table.inputless for row, left in causes.items()):
        return table, ""
    doubt = ""

    def is_elementwise(row: int) -> bool:
        nonlocal doubt
        as_before = all(old.roles[used] == CONSTANT or used in old.inputless for used in old.inputs[row])
        if as_before and row not in old.causes:
            return row in old.inputless
        doubt = "an op that reads no input of the model may not count towards an engine"
        return True

    table = replace(table, roles=list(table.roles), inputless=set())
    mark_inputless(table, is_elementwise)
    return table, doubt
