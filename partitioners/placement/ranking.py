"""Which of two placements of one graph is the better."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import COMPUTE, CONSTANT, SIZE, Block, Table


class Rank(NamedTuple):
    """The lesser is the better. FLOPs count only under ``max_engines``, which chooses engines by them."""

    flops_left: int
    ops_left: int
    engines: int
    engine_io_bytes: int


def rank(table: Table, blocks: Sequence[Block], options: Options) -> Rank:
    left = [row for block in blocks if not block.engine for row in block.nodes]
    return Rank(
        0 if options.max_engines is None else sum(table.flops.get(row, 0) for row in left),
        sum(table.roles[row] == COMPUTE for row in left),
        sum(block.engine for block in blocks),
        engine_io_bytes(table, blocks),
    )


def engine_io_bytes(table: Table, blocks: Sequence[Block]) -> int:
    """The bytes of all engines' inputs plus outputs."""
    leaving = set(table.inputs[-1]) if table.inputs else set()
    made: set[int] = set()
    total = 0
    for block in blocks:
        entering = {used for row in block.nodes for used in table.inputs[row]}.difference(block.nodes)
        leaving |= entering
        if block.engine:
            made.update(block.nodes)
            total += sum([table.nbytes[row] for row in entering if table.roles[row] not in (CONSTANT, SIZE)])
    return total + sum([table.nbytes[row] for row in leaving & made])
