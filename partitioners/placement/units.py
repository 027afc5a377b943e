"""Constraints: a Table's nodes gathered into units that move as one.

Both partitioners answer with a *level* for each unit. Even levels are PyTorch, odd levels are
engines, and a unit's level is never below that of a unit it depends on.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from trtsplit.errors import SettingsError
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import (
    COMPUTE,
    CONSTANT,
    FORCED,
    INPUT,
    OUTPUT,
    PLACED,
    Block,
    Cause,
    Group,
    Table,
)

NO_COMPUTE = Cause("no_compute", "", "computes nothing at run time, and sits next to PyTorch work")


class Value(NamedTuple):
    """A tensor that may cross a boundary. ``maker`` is -1 for an input of the graph."""

    nbytes: int
    maker: int
    readers: list[int]
    returned: bool


@dataclass
class Problem:
    """Units are numbered in a dependency order."""

    table: Table
    unit_of: list[int]  # by row; -1 for a row that isn't placed
    preds: list[list[int]]
    succs: list[list[int]]
    ops: list[int]  # how many of a unit's nodes compute
    engine: list[bool]  # whether a unit may go to TensorRT
    reasons: dict[int, Cause]  # for the nodes of a refused unit that have no cause of their own

    def without(self, units: dict[int, Cause]) -> Problem:
        """This problem with more units kept in PyTorch."""
        engine = list(self.engine)
        for unit in units:
            engine[unit] = False
        return replace(self, engine=engine, reasons=self.reasons | units)

    def values(self, units: set[int]) -> list[Value]:
        """The tensors that any of ``units`` makes or reads."""
        table, unit_of = self.table, self.unit_of
        readers: dict[int, dict[int, None]] = {}
        for row, unit in enumerate(unit_of):
            if unit in units:
                for used in (row, *table.inputs[row]):
                    if table.nbytes[used] and (unit_of[used] >= 0 or table.roles[used] == INPUT):
                        readers[used] = {}
        returned: set[int] = set()
        for row, unit in enumerate(unit_of):
            if unit >= 0:
                for used in table.inputs[row]:
                    if used in readers and unit_of[used] != unit:
                        readers[used][unit] = None
            elif table.roles[row] == OUTPUT:
                returned.update(table.inputs[row])
        return [Value(table.nbytes[v], unit_of[v], list(r), v in returned) for v, r in readers.items()]

    def weights(self) -> list[dict[int, int]]:
        """For each unit, the bytes of each constant that it reads."""
        table = self.table
        found: list[dict[int, int]] = [{} for _ in self.ops]
        for row, unit in enumerate(self.unit_of):
            if unit >= 0:
                for used in table.inputs[row]:
                    if table.roles[used] == CONSTANT:
                        found[unit][used] = table.nbytes[used]
        return found

    def blocks(self, levels: list[int]) -> list[Block]:
        """The segments that ``levels`` describes. Neighbouring PyTorch levels become one."""
        blocks: list[Block] = []
        rows_at: dict[int, list[int]] = {}
        for level in sorted(set(levels)):
            if level & 1 or not blocks or blocks[-1].engine:
                blocks.append(Block(bool(level & 1), []))
            rows_at[level] = blocks[-1].nodes
        for row, unit in enumerate(self.unit_of):
            if unit >= 0:
                rows_at[levels[unit]].append(row)
        return blocks


def constrain(table: Table, options: Options) -> Problem:
    unit_of = [-1] * len(table.roles)
    count, owner = 0, table.owner
    for row, role in enumerate(table.roles):
        if role in PLACED:
            if row in owner:
                unit_of[row] = unit_of[owner[row]]
            else:
                unit_of[row] = count
                count += 1
    problem = _connect(table, unit_of, count)
    if table.groups:
        problem = _merge_groups(problem)
    for row, causes in table.causes.items():
        unit = problem.unit_of[row]
        if unit >= 0 and problem.engine[unit]:
            problem.engine[unit] = False
            text = f"must share a segment with {table.names[row]}: {causes[0].text}"
            problem.reasons[unit] = causes[0]._replace(text=text)
    _check_whole_modules(problem)
    anchored = any(unit >= 0 and row not in table.inputless for row, unit in enumerate(unit_of))
    if not (options.require_full_compilation and anchored):
        _release_idle_units(problem)
    return problem


def _connect(table: Table, unit_of: list[int], count: int) -> Problem:
    preds: list[list[int]] = [[] for _ in range(count)]
    succs: list[list[int]] = [[] for _ in range(count)]
    ops = [0] * count
    after, inputs, roles = table.after, table.inputs, table.roles
    for row, unit in enumerate(unit_of):
        if unit < 0:
            continue
        if roles[row] == COMPUTE:
            ops[unit] += table.counts_as.get(row, 1)
        mine = preds[unit]
        for earlier in (*inputs[row], *after[row]) if row in after else inputs[row]:
            other = unit_of[earlier]
            if other >= 0 and other != unit:  # an edge may repeat; it does so in both lists
                mine.append(other)
                succs[other].append(unit)
    return Problem(table, unit_of, preds, succs, ops, [True] * count, {})


def _merge_groups(problem: Problem) -> Problem:
    """Join each group into one unit, with whatever lies on a path that leaves it and comes back."""
    import networkx as nx

    graph = nx.DiGraph()
    graph.add_nodes_from(range(len(problem.ops)))
    graph.add_edges_from((u, v) for u, succs in enumerate(problem.succs) for v in succs)
    for group in problem.table.groups:
        nx.add_cycle(graph, [problem.unit_of[row] for row in group.nodes])
    parts = list(nx.strongly_connected_components(graph))
    order = nx.lexicographical_topological_sort(nx.condensation(graph, parts), lambda part: min(parts[part]))
    merged = {unit: position for position, part in enumerate(order) for unit in parts[part]}
    return _connect(problem.table, [merged.get(unit, -1) for unit in problem.unit_of], len(parts))


def whole_modules(problem: Problem) -> list[tuple[Group, int]]:
    """Each module that must stay whole, with its unit."""
    return [(g, problem.unit_of[g.nodes[0]]) for g in problem.table.groups if g.kind == "module"]


def _check_whole_modules(problem: Problem) -> None:
    table = problem.table
    for group, _ in whole_modules(problem):
        forced = [
            next((c for c in table.causes.get(row, ()) if c.kind in FORCED), None)
            for row in group.nodes
            if table.roles[row] == COMPUTE
        ]
        cause = next(filter(None, forced), None)
        if cause and not all(forced):
            setting = "torch_executed_ops" if cause.kind == "forced_op" else "torch_executed_modules"
            raise SettingsError(
                f"keep_whole_modules holds {group.subject!r} in one segment, but {setting} takes "
                f"{cause.subject!r} out of it. Drop one, or put the whole module in torch_executed_modules."
            )


def _release_idle_units(problem: Problem) -> None:
    """Leave to PyTorch the units that compute nothing and would only carry data through an engine."""
    engine, ops = problem.engine, problem.ops
    idle: dict[int, None] = {}
    for unit, preds in enumerate(problem.preds):
        if engine[unit] and not ops[unit] and all(p in idle or not engine[p] for p in preds):
            idle[unit] = None
    for unit in reversed(idle):
        succs = problem.succs[unit]
        if not succs or not all(engine[s] for s in succs):
            engine[unit] = False
            problem.reasons[unit] = NO_COMPUTE
