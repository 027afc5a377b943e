"""The global partitioner: every unit is placed at once, by an integer program.

Longest paths give each unit a window of levels that keeps the fewest engines. HiGHS then picks
the levels with the least engine I/O, and fills engines up to ``min_block_size``. Engines that
can't be filled lose the units that force them to exist, and the graph is placed again.
This module and ``global_ilp`` share no placement code with the fast partitioner, so they can stand in for it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import accumulate

from trtsplit.partitioners.placement.global_ilp import Windows, choose_levels
from trtsplit.partitioners.placement.solver import Solver
from trtsplit.partitioners.placement.units import Problem

# Unit visits to spend on giving up one piece at a time, before giving up all small engines at once.
_CAREFUL_WORK = 60_000
_BULK_ROUNDS = 6


def place_globally(problem: Problem, block_size: int, solver: Solver) -> tuple[list[int], bool]:
    """A level for each unit, and whether its engine I/O is proven least among fewest-engine plans."""
    engine = list(problem.engine)
    careful = min(_CAREFUL_WORK // max(len(engine), 1), 64)
    for round_ in range(careful + _BULK_ROUNDS):
        windows = _windows(problem, engine)
        short = _unfillable(problem, windows, block_size)
        if not short:
            levels, proven = choose_levels(problem, windows, block_size, solver)
            short = _small_engines(problem, levels, block_size)
            if not short:
                return levels, proven
        pieces = _pinned_pieces(problem, windows, short)
        if round_ < careful:
            cost = [sum(problem.ops[unit] for unit in piece) for piece in pieces]
            idle = [piece for piece, ops in zip(pieces, cost) if not ops]
            pieces = idle or [pieces[cost.index(min(cost))]]
        for piece in pieces:
            for unit in piece:
                engine[unit] = False
    levels = _windows(problem, engine).first
    short = _small_engines(problem, levels, block_size)
    return [level - (level in short) for level in levels], False


def _windows(problem: Problem, engine: list[bool]) -> Windows:
    """The longest path, in changes of side, from the start to each unit and from it to the end."""

    def depths(order: range, neighbours: list[list[int]]) -> list[int]:
        depth = [0] * len(engine)
        for unit in order:
            deepest = max([depth[other] for other in neighbours[unit]], default=0)
            depth[unit] = deepest + (deepest % 2 != engine[unit])
        return depth

    first = depths(range(len(engine)), problem.preds)
    remaining = depths(range(len(engine) - 1, -1, -1), problem.succs)
    end = max(first, default=0)
    end += end % 2
    return Windows(first, [end - depth for depth in remaining])


def _unfillable(problem: Problem, windows: Windows, block_size: int) -> set[int]:
    """Engine levels that stay small even with every unit that could join, or that only views need."""
    top = max(windows.last, default=0)
    steps, pinned = [0] * (top + 2), [0] * (top + 2)
    for first, last, ops in zip(windows.first, windows.last, problem.ops):
        if first % 2:
            steps[first] += ops
            steps[last + 1] -= ops
            pinned[first] += ops * (first == last)
    room = list(accumulate(steps))
    used = {first for first in windows.first if first % 2}
    return {level for level in used if room[level] < block_size or (block_size and not pinned[level])}


def _small_engines(problem: Problem, levels: list[int], block_size: int) -> set[int]:
    ops: Counter[int] = Counter()
    for level, count in zip(levels, problem.ops):
        ops[level] += count
    return {level for level, count in ops.items() if level % 2 and count < block_size}


def _pinned_pieces(problem: Problem, windows: Windows, short: set[int]) -> list[list[int]]:
    """The connected pieces of the units that have no other level than one in ``short``."""
    from networkx.utils import UnionFind

    first = windows.first
    pinned = [unit for unit, last in enumerate(windows.last) if last in short and first[unit] == last]
    sets = UnionFind(pinned)
    for unit in pinned:
        sets.union(unit, *[pred for pred in problem.preds[unit] if first[pred] == first[unit]])
    pieces = defaultdict(list)
    for unit in pinned:
        pieces[sets[unit]].append(unit)
    return list(pieces.values())
