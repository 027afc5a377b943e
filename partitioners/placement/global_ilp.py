"""The integer program for least engine I/O.

For each free unit and each level of its window but the first, a 0/1 variable says "at this level
or later". A tensor pays once for leaving its engine and once for each other engine that reads it.
Parts of the graph that don't affect each other are separate programs, and equal parts, such as
repeated layers, are solved once. Limits count work, never time, so a plan is the same everywhere.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from trtsplit.partitioners.placement.solver import ONE, Row, Solver
from trtsplit.partitioners.placement.units import Problem, Value

MAX_VARIABLES = 40_000  # for the whole graph, counting equal parts once
MAX_CHOICES = 60_000  # of a later level for a unit, in all the programs that are written out

Terms = list[tuple[int, int]]  # (column, coefficient)


class Windows(NamedTuple):
    """Each unit may take the levels ``first``, ``first + 2``, ... ``last``."""

    first: list[int]
    last: list[int]


@dataclass
class _Part:
    """Free units that affect each other, with the tensors and small engines that they touch."""

    units: list[int] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    missing: dict[int, int] = field(default_factory=dict)  # engine level -> ops that it still needs


def choose_levels(
    problem: Problem, windows: Windows, block_size: int, solver: Solver
) -> tuple[list[int], bool]:
    """The levels with the least engine I/O, and whether that is proven."""
    levels, proven, budget = list(windows.first), True, MAX_VARIABLES
    choices_left = MAX_CHOICES
    solved: dict[object, tuple[list[bool] | None, bool]] = {}
    for part in _parts(problem, windows, block_size):
        solution = None
        exact = False
        size = _size(part, windows)
        if size <= min(MAX_VARIABLES // 2, choices_left):
            choices_left -= size
            program = _Program(problem, windows, part)
            key = (tuple(program.costs), tuple(program.rows))
            if key not in solved and len(program.costs) <= budget:
                budget -= len(program.costs)
                solved[key] = solver.solve(program.costs, program.rows)
            solution, exact = solved.get(key, (None, False))
        proven &= exact
        choices = [] if exact else [{unit: side[unit] for unit in part.units} for side in windows]
        if solution is not None:
            choices.insert(0, program.levels(solution))
        best = min(choices, key=lambda c: _score(problem, windows, part, c)) if choices[1:] else choices[0]
        for unit, level in best.items():
            levels[unit] = level
    return levels, proven


def _parts(problem: Problem, windows: Windows, block_size: int) -> list[_Part]:
    first, last = windows
    free = [unit for unit, level in enumerate(first) if level != last[unit]]
    movers = {unit for unit in free if first[unit] % 2}
    if not movers:
        return []
    from networkx.utils import UnionFind

    sets = UnionFind(free)
    for unit in free:
        sets.union(unit, *[p for p in problem.preds[unit] if first[p] != last[p] > first[unit]])
    values = []
    for value in problem.values(movers):
        touching = [unit for unit in (value.maker, *value.readers) if unit in movers]
        sets.union(*touching)
        values.append((touching[0], value))

    pinned: Counter[int] = Counter()
    for unit, level in enumerate(first):
        if level % 2 and level == last[unit]:
            pinned[level] += problem.ops[unit]
    missing = {level: block_size - ops for level, ops in sorted(pinned.items()) if ops < block_size}
    # Windows are intervals, so one sweep finds the units that could fill each small engine.
    helpers: dict[int, int] = {}
    waiting = sorted((u for u in movers if problem.ops[u]), key=lambda u: (-first[u], u)) if missing else []
    widest = None
    for level in missing:
        while waiting and first[waiting[-1]] <= level:
            unit = waiting.pop()
            if last[unit] >= level:
                if widest is None or last[widest] < level:
                    widest = unit
                sets.union(unit, widest)
                widest = max(widest, unit, key=last.__getitem__)
        if widest is not None and last[widest] >= level:
            helpers[level] = widest

    parts: dict[int, _Part] = defaultdict(_Part)
    for unit in free:
        parts[sets[unit]].units.append(unit)
    for unit, value in values:
        parts[sets[unit]].values.append(value)
    for level, unit in helpers.items():
        parts[sets[unit]].missing[level] = missing[level]
    return [part for part in parts.values() if part.values or part.missing]


def _size(part: _Part, windows: Windows) -> int:
    return sum(windows.last[unit] - windows.first[unit] for unit in part.units) // 2


def _score(problem: Problem, windows: Windows, part: _Part, chosen: dict[int, int]) -> tuple[int, int]:
    """How many engines stay too small, and the part's engine I/O."""
    ops: Counter[int] = Counter()
    for unit, level in chosen.items():
        ops[level] += problem.ops[unit]
    traffic = 0
    for value in part.values:
        home = chosen.get(value.maker, windows.first[value.maker]) if value.maker >= 0 else 0
        others = {chosen.get(unit, windows.first[unit]) for unit in value.readers} - {home}
        leaves = home % 2 and (value.returned or bool(others))
        traffic += value.nbytes * (leaves + sum(level % 2 for level in others))
    return sum(ops[level] < needed for level, needed in part.missing.items()), traffic


class _Program:
    """Minimise ``costs`` over 0/1 columns, with every row's sum at least 0."""

    def __init__(self, problem: Problem, windows: Windows, part: _Part) -> None:
        self.first, self.last = windows
        self.costs: list[int] = []
        self.rows: list[Row] = []
        self.start: dict[int, int] = {}
        for unit in part.units:
            self.start[unit] = len(self.costs)
            self.costs += [0] * ((self.last[unit] - self.first[unit]) // 2)
        for unit in part.units:
            succs = dict.fromkeys(problem.succs[unit])
            for level in range(self.first[unit] + 2, self.last[unit] + 1, 2):
                here = self.from_level(unit, level, -1)
                self.require(self.from_level(unit, level - 2) + here)
                for succ in succs:
                    self.require(self.from_level(succ, level) + here)
        for value in part.values:
            self.charge(value)
        penalty = sum(self.costs) + 1  # a full engine comes before any saving in bytes
        for level, needed in part.missing.items():
            terms = [(self.column(penalty), needed), (ONE, -needed)]
            for unit in part.units:
                terms += self.at_level(unit, level, problem.ops[unit])
            self.require(terms)

    def column(self, cost: int) -> int:
        self.costs.append(cost)
        return len(self.costs) - 1

    def from_level(self, unit: int, level: int, factor: int = 1) -> Terms:
        """``factor`` if ``unit`` is at ``level`` or later."""
        if level <= self.first[unit]:
            return [(ONE, factor)]
        if level > self.last[unit]:
            return []
        return [(self.start[unit] + (level - self.first[unit] - 1) // 2, factor)]

    def at_level(self, unit: int, level: int, factor: int) -> Terms:
        """``factor`` if ``unit`` is at the engine level ``level``."""
        if unit < 0 or not factor or self.first[unit] % 2 == 0:
            return []
        return self.from_level(unit, level, factor) + self.from_level(unit, level + 2, -factor)

    def require(self, terms: Terms) -> None:
        row: dict[int, int] = {}
        for column, factor in terms:
            row[column] = row.get(column, 0) + factor
        if row.get(ONE, 0) + sum(f for column, f in row.items() if f < 0 and column != ONE) < 0:
            self.rows.append(tuple(item for item in row.items() if item[1]))

    def charge(self, value: Value) -> None:
        first, last, maker = self.first, self.last, value.maker
        readers = [unit for unit in value.readers if first[unit] % 2]
        in_engine = maker >= 0 and first[maker] % 2
        # Skip what is paid wherever the free units go: it would only make equal parts differ.
        certain = {
            first[u] for u in readers if first[u] == last[u] and not (in_engine and first[u] <= last[maker])
        }
        optional = in_engine and not value.returned and not certain and len(readers) == len(value.readers)
        leaves = self.column(value.nbytes) if optional else None
        enters: dict[int, int] = {}
        for unit in readers:
            for level in range(first[unit], last[unit] + 1, 2):
                if level in certain:
                    continue
                if level not in enters:
                    enters[level] = self.column(value.nbytes)
                    if leaves is not None:
                        self.require([(leaves, 1), (enters[level], -1)])
                here = self.at_level(unit, level, -1)
                self.require([(enters[level], 1), *here, *self.at_level(maker, level, 1)])
                if leaves is not None:  # implied for whole numbers, but it tightens the relaxation
                    later = self.from_level(unit, level, -1)
                    self.require([(leaves, 1), *later, *self.from_level(maker, level)])

    def levels(self, solution: list[bool]) -> dict[int, int]:
        chosen = {}
        for unit, start in self.start.items():
            steps = (self.last[unit] - self.first[unit]) // 2
            chosen[unit] = self.first[unit] + 2 * sum(solution[start : start + steps])
        return chosen
