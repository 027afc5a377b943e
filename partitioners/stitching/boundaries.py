"""What each segment takes in, gives out and holds, including the sizes that it computes itself."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from trtsplit.common import torch_private as private
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.placement.table import CONSTANT, INPUT, SIZE, Block


@dataclass(slots=True)
class Boundary:
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    constants: list[int] = field(default_factory=list)
    #: Sizes computed inside: as in the graph (None), or read from an input as (row, dimension).
    sizes: dict[int, tuple[int, int] | None] = field(default_factory=dict)


def find_boundaries(reading: Reading, blocks: list[Block]) -> list[Boundary]:
    table = reading.table
    roles = table.roles
    home = [-1] * len(roles)
    for position, block in enumerate(blocks):
        for row in block.nodes:
            home[row] = position
    boundaries = [Boundary() for _ in blocks]
    leaving = set(table.inputs[-1]) if roles else set()
    for position, (block, boundary) in enumerate(zip(blocks, boundaries)):
        outside = {used for row in block.nodes for used in table.inputs[row] if home[used] != position}
        sizes = [used for used in outside if roles[used] == SIZE]
        if sizes:
            _resolve_sizes(reading, block.engine, sizes, outside, boundary)
        for used in sorted(outside):
            if roles[used] == CONSTANT:
                boundary.constants.append(used)
            elif home[used] != position and used not in boundary.sizes:
                boundary.inputs.append(used)
        leaving.update(boundary.inputs)
    for row in sorted(leaving):
        if home[row] >= 0:
            boundaries[home[row]].outputs.append(row)
    return boundaries


def _resolve_sizes(
    reading: Reading, engine: bool, sizes: list[int], outside: set[int], boundary: Boundary
) -> None:
    """Decide how the segment gets each size, and add what that takes to ``outside``.

    An engine reads a size from one of its input tensors if it can, since an integer input costs a
    copy to the GPU and back. Otherwise it is handed the integer, never a tensor for its shape alone.
    """
    table = reading.table
    tensors = {row for row in outside if table.roles[row] != SIZE}
    dims: dict[Any, tuple[int, int]] = {}
    for row in sorted(tensors):
        value = reading.values[row]
        if isinstance(value, torch.Tensor) and private.is_symbolic(value):
            for dim, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    dims.setdefault(private.expression(size), (row, dim))
    seen = set(sizes)
    for row in sizes:  # grows as it is read
        value, traits, inputs = reading.values[row], reading.traits[row], table.inputs[row]
        if engine and row in reading.host_sizes:
            continue
        if isinstance(value, torch.SymInt) and traits is not None and traits.size:
            source = dims.get(private.expression(value))
            if source is not None and row in reading.size_source:
                boundary.sizes[row] = source
                continue
            if engine and table.roles[inputs[0]] == INPUT and inputs[0] not in tensors:
                continue
        boundary.sizes[row] = reading.size_source.get(row)
        outside.update(inputs)
        for used in inputs:
            if table.roles[used] == SIZE and used not in seen:
                seen.add(used)
                sizes.append(used)
