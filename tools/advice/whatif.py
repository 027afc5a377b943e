"""Places a Plan's graph again with some causes gone or some settings changed. Free of torch."""

from __future__ import annotations

from collections.abc import Sequence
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
from trtsplit.tools.advice.fixes import Fix, settings_for

_NOT_REWRITTEN = (Cause("no_converter", "", "its rewrite isn't worth keeping"),)
_HEALING = "healing would keep other rewrites than this Plan holds"


class Outcome(NamedTuple):
    engines: int
    #: How many computing ops stay in PyTorch.
    ops_left: int
    op_coverage: float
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
    left = sum(node.role == COMPUTE for node in plan.fallbacks)
    return Outcome(len(plan.engines), left, plan.op_coverage, plan.flop_coverage, plan.engine_io_bytes)


class WhatIf:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.table = plan, table_of(plan)
        row = {name: i for i, name in enumerate(self.table.names)}
        self._outside = [row[node.name] for node in plan.fallbacks if node.role == COMPUTE]
        self._unused = [row[name] for name in plan.unused_rewrites]
        self._healed = [[row[name] for name in entry.nodes] for entry in plan.healed if entry.nodes]

    def outcome(self, fixes: Sequence[Fix], fast: bool = False) -> Outcome | None:
        """What the Plan's own partitioner, or the ``fast`` one, gives. None if the settings then clash."""
        settings = settings_for(self.plan, fixes)
        options = options_of(self.plan)
        options = replace(options, **{k: v for k, v in settings.items() if hasattr(options, k)})
        options = replace(options, use_fast_partitioner=fast or options.use_fast_partitioner)
        causes = dict(self.table.causes)
        for fix in fixes:
            for row, lifted in fix.lifts.items():
                causes[row] = tuple(cause for cause in causes[row] if cause not in lifted)
        groups = [g for g in self.table.groups if g.kind != "module" or "keep_whole_modules" not in settings]
        table = replace(self.table, causes=causes, groups=groups)
        try:
            with paused_gc():
                table, placement, doubt = self._heal(table, options)
        except TrtsplitError:
            return None
        theirs = {row for fix in fixes if fix.code for row in fix.lifts}  # the user's own code takes these
        untested = any(row not in placement.reasons and row not in theirs for row in self._outside)
        doubt = next((fix.doubt for fix in fixes if fix.doubt), doubt)
        return _measure(table, placement)._replace(doubt=doubt, untested=untested)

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


def _measure(table: Table, placement: Placement) -> Outcome:
    roles, left = table.roles, placement.reasons
    ops, ops_left = roles.count(COMPUTE), sum(roles[row] == COMPUTE for row in left)
    flops, flops_left = sum(table.flops.values()), sum(table.flops.get(row, 0) for row in left)
    return Outcome(
        placement.engine_count,
        ops_left,
        (ops - ops_left) / ops if ops else 1.0,
        (flops - flops_left) / flops if flops else None,
        engine_io_bytes(table, placement.blocks),
    )
