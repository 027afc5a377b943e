"""Rules that a compile and the advice both follow, so that the advice predicts the compile. Free of torch."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import TypeVar

from trtsplit.partitioners.placement.table import (
    COMPUTE,
    CONSTANT,
    CONVERTIBLE,
    PLACED,
    VIEW,
    Block,
    Cause,
    Kind,
    Table,
)

Key = TypeVar("Key", bound=Hashable)


def wants_rewrite(causes: Iterable[Cause], despite: Container[Kind] = ()) -> bool:
    """Whether a rewrite would bring a node with these causes into TensorRT, the kinds in ``despite`` aside."""
    kinds = {cause.kind for cause in causes if cause.kind not in despite}
    return bool(kinds) and kinds <= CONVERTIBLE


def useless_rewrites(
    table: Table,
    blocks: Iterable[Block],
    origin: Mapping[int, Key],
    block_size: int,
    has_flops: Callable[[int], bool],
) -> set[Key]:
    """The rewrites that PyTorch would run after all, or whose extra ops are all that fills an engine.

    ``origin`` gives, for each row that a rewrite made, a key for that rewrite. A rewrite counts as the one
    op that it replaces, unless it has FLOPs: then it is worth an engine.
    """
    useless: set[Key] = set()
    for block in blocks if origin else ():
        made = [row for row in block.nodes if row in origin]
        computing = {origin[row] for row in made if table.roles[row] == COMPUTE}
        if not block.engine:  # a rewrite's view of its input may well stay there
            useless |= computing
        elif made:
            own = [row for row in block.nodes if table.roles[row] == COMPUTE and row not in origin]
            others = sum(table.counts_as.get(row, 1) for row in own)
            if others + len(computing) < block_size and not any(map(has_flops, made)):
                useless.update(origin[row] for row in made)
    return useless


def mark_inputless(table: Table, is_elementwise: Callable[[int], bool]) -> None:
    """Fill ``table.inputless``, and stop counting those of its rows that TensorRT takes as computing.

    Work on constants alone is no reason for an engine. Nor is elementwise work on what PyTorch makes from
    constants, such as a random draw.
    """
    roles, inputless = table.roles, table.inputless
    from_pytorch: set[int] = set()
    for row, inputs in enumerate(table.inputs):
        if roles[row] not in PLACED:
            continue
        for used in inputs:
            if roles[used] != CONSTANT and used not in inputless:
                break
        else:
            if row in table.causes:
                from_pytorch.add(row)
            elif not from_pytorch.isdisjoint(inputs):
                if not is_elementwise(row):
                    continue
                from_pytorch.add(row)
            inputless.add(row)
            if row not in table.causes:
                roles[row] = VIEW
