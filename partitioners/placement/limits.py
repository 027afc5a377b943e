"""``max_engine_bytes`` and ``max_engines``, applied to either partitioner's levels."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from itertools import accumulate, pairwise

from trtsplit.errors import SettingsError
from trtsplit.partitioners.placement.table import Cause
from trtsplit.partitioners.placement.units import Problem, whole_modules


def too_heavy(problem: Problem, limit: int) -> dict[int, Cause]:
    """The units whose own weights pass ``limit``, which no cut can help."""
    sizes = [sum(weights.values()) for weights in problem.weights()]
    for group, unit in whole_modules(problem):
        if problem.engine[unit] and sizes[unit] > limit:
            raise SettingsError(
                f"keep_whole_modules holds {group.subject!r} in one segment, but its {sizes[unit]:,} bytes "
                f"of weights pass max_engine_bytes={limit:,}. Raise the limit or let the module be cut."
            )
    return {
        unit: Cause("max_engine_bytes", "", f"its {size:,} bytes of weights pass max_engine_bytes={limit:,}")
        for unit, size in enumerate(sizes)
        if size > limit and problem.engine[unit]
    }


def cut_engines(problem: Problem, levels: list[int], limit: int) -> list[int]:
    """``levels`` with each heavy engine cut into the fewest pieces, where the least data crosses."""
    weights = problem.weights()
    units_at = defaultdict(list)
    for unit, level in enumerate(levels):
        units_at[level].append(unit)
    orders = {
        level: _run_order(problem, units)
        for level, units in units_at.items()
        if level & 1 and sum({row: n for u in units for row, n in weights[u].items()}.values()) > limit
    }
    crossing = _crossing_bytes(problem, levels, orders)
    result, base = list(levels), 0
    for level in sorted(units_at):
        pieces = [units_at[level]]
        if level in orders:
            pieces = _cut(problem, orders[level], weights, crossing[level], limit)
        for piece in pieces:
            base += 2
            # A piece that only prepares weights, for an op that it doesn't fit with, is no engine.
            engine = level & 1 and (level not in orders or any(problem.ops[unit] for unit in piece))
            for unit in piece:
                result[unit] = base + engine
    return result


def _run_order(problem: Problem, units: list[int]) -> list[int]:
    """Graph order, except that work on constants alone waits for its first reader."""
    table, inside = problem.table, set(units)
    waiting = {problem.unit_of[row] for row in table.inputless} & {u for u in units if not problem.ops[u]}
    reader: dict[int, int] = {}
    for unit in reversed(units):
        later = [reader[s] for s in problem.succs[unit] if s in inside] if unit in waiting else []
        reader[unit] = min(later, default=unit)
    return sorted(units, key=lambda unit: (reader[unit], unit))


def _crossing_bytes(
    problem: Problem, levels: list[int], orders: dict[int, list[int]]
) -> dict[int, list[int]]:
    """For each engine and position, the bytes in use on both sides of a cut before it."""
    position = {unit: i for order in orders.values() for i, unit in enumerate(order)}
    steps = {level: [0] * (len(order) + 1) for level, order in orders.items()}
    for value in problem.values(set(position)):
        uses = defaultdict(list)
        for unit in (value.maker, *value.readers):
            if unit in position:
                uses[levels[unit]].append(position[unit])
        for level, places in uses.items():
            leaves_anyway = value.returned or any(levels[unit] != level for unit in value.readers)
            made_here = value.maker in position and levels[value.maker] == level
            cost = value.nbytes * (2 if made_here and not leaves_anyway else 1)
            steps[level][min(places) + 1] += cost
            steps[level][max(places) + 1] -= cost
    return {level: list(accumulate(changes)) for level, changes in steps.items()}


def _cut(
    problem: Problem, order: list[int], weights: list[dict[int, int]], crossing: list[int], limit: int
) -> list[list[int]]:
    """The best cuts of ``order``, by dynamic programming over a sliding window."""
    best = [(0, 0, 0)]  # for each prefix: pieces, those that compute nothing, bytes crossed
    begin = [0]
    candidates: deque[int] = deque()
    held: Counter[int] = Counter()
    size = start = 0
    has_ops = [0, *accumulate(problem.ops[unit] for unit in order)]
    for end, unit in enumerate(order, 1):
        while candidates and best[candidates[-1]] >= best[end - 1]:
            candidates.pop()
        candidates.append(end - 1)
        for row, nbytes in weights[unit].items():
            size += 0 if held[row] else nbytes
            held[row] += 1
        while size > limit:
            for row, nbytes in weights[order[start]].items():
                held[row] -= 1
                size -= 0 if held[row] else nbytes
            start += 1
        while candidates[0] < start:
            candidates.popleft()
        pieces, idle, crossed = best[candidates[0]]
        idle += has_ops[end] == has_ops[candidates[0]]
        best.append((pieces + 1, idle, crossed + crossing[end]))
        begin.append(candidates[0])
    cuts = [len(order)]
    while cuts[-1]:
        cuts.append(begin[cuts[-1]])
    cuts.reverse()
    return [order[a:b] for a, b in pairwise(cuts)]


def keep_heaviest(problem: Problem, levels: list[int], count: int, absorb: bool) -> list[int]:
    """``levels`` with only the ``count`` engines that have the most FLOPs, then the most ops.

    With ``absorb``, a unit of a dropped engine joins a kept one if the dependencies let it.
    """
    work: dict[int, list[int]] = {level: [0, 0] for level in levels if level & 1}
    for row, unit in enumerate(problem.unit_of):
        if unit >= 0 and levels[unit] & 1:
            work[levels[unit]][0] += problem.table.flops.get(row, 0)
    for level, ops in zip(levels, problem.ops):
        if level & 1:
            work[level][1] += ops
    kept = set(sorted(work, key=lambda level: (-work[level][0], -work[level][1], level))[:count])
    if not absorb:
        return [level - (level & 1 and level not in kept) for level in levels]
    rank = {level: 2 * i + 1 for i, level in enumerate(sorted(kept))}
    latest = [2 * len(kept)] * len(levels)
    for unit in range(len(levels) - 1, -1, -1):
        bound = min([latest[succ] for succ in problem.succs[unit]], default=latest[unit])
        latest[unit] = rank.get(levels[unit], bound if problem.engine[unit] else bound & ~1)
    result: list[int] = []
    for unit, level in enumerate(levels):
        bound = max([result[pred] for pred in problem.preds[unit]], default=0)
        fits = problem.engine[unit] and bound | 1 <= latest[unit]
        result.append(rank.get(level, bound | 1 if fits else bound + (bound & 1)))
    return result
