"""Ops whose result depends on strides, which engines don't keep: an engine's outputs are dense."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from trtsplit.common import torch_private as private
from trtsplit.partitioners.analysis import values
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.placement.table import PLACED, Block, Cause

# These fail on some strides.
_NEEDS_DENSE = frozenset(("view", "view_as", "_unsafe_view", "view_as_complex"))
#: These give a view or a copy, as the strides allow.
MAY_COPY = frozenset(("reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"))
_KEEPS_ORDER = frozenset(
    (*_NEEDS_DENSE, *MAY_COPY, "squeeze", "unsqueeze", "unflatten", "detach", "alias", "clone")
)


class Strides:
    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self._doubtful: set[int] | None = None

    def is_view(self, row: int) -> bool:
        traits = self.reading.traits[row]
        return traits is not None and traits.aliases and self.reading.table.roles[row] in PLACED

    def is_dense(self, row: int) -> bool:
        """Whether eager lays this value out as an engine would."""
        value = self.reading.values[row]
        if value is not values.MISSING:
            return all(
                values.is_dense(t) for t in private.pytree.tree_leaves(value) if isinstance(t, torch.Tensor)
            )
        if self._doubtful is None:  # with no metadata: all that follows a transpose, a slice or the like
            doubtful: set[int] = set()
            self._doubtful = doubtful
            for other, traits in enumerate(self.reading.traits):
                if (
                    traits is not None
                    and traits.word != "contiguous"
                    and self.reading.table.roles[other] in PLACED
                ):
                    reorders = traits.view and bool(traits.word) and traits.word not in _KEEPS_ORDER
                    if reorders or not doubtful.isdisjoint(self.reading.table.inputs[other]):
                        doubtful.add(other)
        return row not in self._doubtful

    def pin_readers(self, rows: Iterable[int]) -> None:
        """Keep an op that looks at its input's strides in PyTorch, unless a copy would look the same."""
        for row in rows:
            table = self.reading.table
            source = table.inputs[row][0] if table.roles[row] in PLACED else None
            if source is not None and (self.is_view(source) or not self.is_dense(source)):
                cause = Cause("layout", "", "it reads its input's strides, which an engine doesn't keep")
                self.reading.refuse(row, cause)
                self.pin([source])

    def pin(self, rows: list[int]) -> None:
        """Keep ``rows`` in PyTorch, with the nodes that their strides come from."""
        cause = Cause("layout", "", "a later op depends on its strides, which an engine doesn't keep")
        table = self.reading.table
        for row in rows:  # grows as it is read
            if table.roles[row] in PLACED and cause not in table.causes.get(row, ()):
                self.reading.refuse(row, cause)
                for used in table.inputs[row]:
                    if (self.is_view(row) and self.is_view(used)) or not self.is_dense(used):
                        rows.append(used)


def needing_dense_input(reading: Reading, blocks: list[Block]) -> set[int]:
    """The PyTorch views and draws whose input has other strides than in eager, since it comes from an engine."""
    table, strides = reading.table, Strides(reading)
    outside = [row for block in blocks if not block.engine for row in block.nodes]
    wanted = []
    for row in outside:
        traits = reading.traits[row]
        if traits is not None and (traits.word in _NEEDS_DENSE or traits.random) and table.inputs[row]:
            kinds = {cause.kind for cause in table.causes.get(row, ())}
            draws = (
                "random" in kinds and row not in reading.writers and strides.is_dense(table.inputs[row][0])
            )
            if draws or (traits.word in _NEEDS_DENSE and "alias" not in kinds):
                wanted.append(row)
    if not wanted:
        return set()
    in_pytorch, disturbed = set(outside), set()
    for row in outside:
        for used in table.inputs[row]:
            from_engine = used not in in_pytorch and table.roles[used] in PLACED
            if used in disturbed or (from_engine and not strides.is_dense(used)):
                disturbed.add(row)
    return {row for row in wanted if table.inputs[row][0] in disturbed}
