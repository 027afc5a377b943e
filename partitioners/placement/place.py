"""Table in, checked segments out, with either partitioner. Free of torch."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from trtsplit.errors import FullCompilationError, SettingsError
from trtsplit.partitioners.placement import limits
from trtsplit.partitioners.placement.fast_refine import refine
from trtsplit.partitioners.placement.fast_walk import walk
from trtsplit.partitioners.placement.global_search import place_globally
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.ranking import Rank, rank
from trtsplit.partitioners.placement.solver import Solver
from trtsplit.partitioners.placement.table import CONSTANT, Block, Cause, Table
from trtsplit.partitioners.placement.units import NO_COMPUTE, Problem, constrain
from trtsplit.partitioners.placement.validate import validate

log = logging.getLogger("trtsplit")

#: Gives a level for each unit, and whether engine I/O is proven least (None if it doesn't try).
Placer = Callable[[Problem, int], tuple[list[int], bool | None]]


@dataclass
class Placement:
    blocks: list[Block]
    #: Why each node of a PyTorch segment is there.
    reasons: dict[int, Cause]
    partitioner: str
    proven: bool | None

    @property
    def engine_count(self) -> int:
        return sum(block.engine for block in self.blocks)


def place_fast(problem: Problem, block_size: int) -> tuple[list[int], None]:
    return refine(problem, walk(problem, block_size), block_size), None


def place(table: Table, options: Options) -> Placement:
    """The placement that ``options`` asks for, validated."""
    placement = propose(table, options)
    validate(table, placement.blocks, options)
    return placement


def propose(table: Table, options: Options) -> Placement:
    problem = constrain(table, options)
    if options.max_engine_bytes is not None:
        problem = problem.without(limits.too_heavy(problem, options.max_engine_bytes))
    fast = options.use_fast_partitioner
    found = _within_limits(problem, options, place_fast) if fast else _best_of_both(problem, options)
    blocks = problem.blocks(found.levels)
    reasons = {
        row: table.causes[row][0] if row in table.causes else found.reasons[problem.unit_of[row]]
        for block in blocks
        if not block.engine
        for row in block.nodes
    }
    if options.require_full_compilation and reasons:
        lines = "".join(f"\n  {table.names[row]}: {reason.text}" for row, reason in sorted(reasons.items()))
        raise FullCompilationError(
            f"require_full_compilation=True, but {len(reasons)} node(s) can't run in TensorRT:{lines}"
        )
    return Placement(blocks, reasons, "fast" if fast else "global", found.proven)


class _Levels(NamedTuple):
    levels: list[int]
    #: Why each unit in PyTorch is there.
    reasons: dict[int, Cause]
    proven: bool | None


def _best_of_both(problem: Problem, options: Options) -> _Levels:
    """The global partitioner's levels, unless the fast one's methods lead to better.

    They may where the solver ran out of work, and where ops had to be given up, since both choose those by
    heuristics. The global partitioner also stands in when the fast one is broken, so such a failure is ignored.
    """
    table, placer = problem.table, partial(place_globally, solver=Solver())

    def ranked(found: _Levels) -> Rank:
        return rank(table, problem.blocks(found.levels), options)

    def consider(found: _Levels) -> None:
        validate(table, problem.blocks(found.levels), options)
        candidates.append(found)

    candidates: list[_Levels] = []
    try:
        own = _within_limits(problem, options, placer)
    except SettingsError:  # the fast one's engines may be cut into fewer pieces
        return _within_limits(problem, options, place_fast)._replace(proven=False)
    candidates.append(own)
    try:
        fast = _within_limits(problem, options, place_fast)._replace(proven=False)
        same_ops = fast.reasons.keys() == own.reasons.keys()
        if own.proven and same_ops and options.max_engine_bytes is None:
            return own
        consider(fast)
        if not same_ops and ranked(fast)[:3] <= ranked(own)[:3]:
            consider(_within_limits(problem.without(fast.reasons), options, placer))
        for found in [c for c in candidates if not c.proven and c is not fast]:
            if options.max_engine_bytes is None:
                consider(found._replace(levels=refine(problem, _closed_up(found.levels), options.block_size)))
    except Exception:
        log.debug("The fast partitioner's plan can't be compared with the global one's:", exc_info=True)
    return min(candidates, key=lambda found: (ranked(found), not found.proven))


def _closed_up(levels: list[int]) -> list[int]:
    """The same segments, with no engine level left empty."""
    renumbered, engines = {}, 0
    for level in sorted(set(levels)):
        renumbered[level] = 2 * engines + level % 2
        engines += level % 2
    return [renumbered[level] for level in levels]


def _within_limits(problem: Problem, options: Options, placer: Placer) -> _Levels:
    """What ``placer`` gives, cut to ``max_engine_bytes`` and thinned to ``max_engines``."""
    byte_limit, most = options.max_engine_bytes, options.max_engines

    def solve(problem: Problem) -> tuple[list[int], bool | None]:
        levels, proven = placer(problem, options.block_size)
        if byte_limit is None:
            return levels, proven
        cut = limits.cut_engines(problem, levels, byte_limit)
        return cut, proven and _engines(cut) == _engines(levels)

    levels, proven = solve(problem)
    if most is not None and _engines(levels) > most:
        if options.require_full_compilation and all(problem.engine):
            raise SettingsError(
                f"max_engine_bytes={byte_limit:,} needs {_engines(levels)} engines, which contradicts "
                f"max_engines={most} with require_full_compilation=True. Raise one of the limits."
            )
        cause = Cause("max_engines", "", f"its engine isn't among the max_engines={most} with most compute")
        small = _dropped(problem, levels, _block_cause(options))
        kept = limits.keep_heaviest(problem, levels, most, absorb=byte_limit is None)
        lost = _dropped(problem, kept, cause)
        problem = problem.without({unit: small.get(unit, cause) for unit in lost})
        levels, proven = solve(problem)  # what is left may merge, and has new boundaries
        if _engines(levels) > most or _dropped(problem, levels, cause):
            levels, proven = kept, None if proven is None else False
    return _Levels(levels, problem.reasons | _dropped(problem, levels, _block_cause(options)), proven)


def fewest_engines(table: Table, blocks: list[Block], options: Options) -> int:
    """A lower bound on the engines of any plan that gives TensorRT the same nodes as ``blocks``."""
    inside = {row for block in blocks if block.engine for row in block.nodes}
    depth = [0] * len(table.names)
    for row in sorted(row for block in blocks for row in block.nodes):
        deepest = max([depth[other] for other in (*table.inputs[row], *table.after.get(row, ()))], default=0)
        depth[row] = deepest + (deepest % 2 != (row in inside))
    bound = (max(depth, default=0) + 1) // 2
    if options.max_engine_bytes is not None:
        weights = {used for row in inside for used in table.inputs[row] if table.roles[used] == CONSTANT}
        bound = max(bound, -(-sum(table.nbytes[used] for used in weights) // options.max_engine_bytes))
    return bound


def _engines(levels: list[int]) -> int:
    return len({level for level in levels if level & 1})


def _block_cause(options: Options) -> Cause:
    text = f"its engine would have fewer computing ops than min_block_size={options.min_block_size}"
    return Cause("min_block_size", "", text) if options.block_size > 1 else NO_COMPUTE


def _dropped(problem: Problem, levels: list[int], cause: Cause) -> dict[int, Cause]:
    """The units that TensorRT could take but that ``levels`` leaves in PyTorch."""
    return {unit: cause for unit, level in enumerate(levels) if not level & 1 and problem.engine[unit]}
