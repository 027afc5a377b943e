"""The least, example and greatest shapes of an engine's inputs."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx

from trtsplit.common import torch_private as private

#: The greatest value of a dynamic size that has no upper bound, as in Torch-TensorRT.
DEFAULT_MAX_SIZE = 4096


class Binding(NamedTuple):
    """An engine's input. For an integer, the three shapes each hold its one value."""

    dtype: torch.dtype
    least: tuple[int, ...]
    example: tuple[int, ...]
    most: tuple[int, ...]
    is_integer: bool


def symbol_span(low: Any, high: Any, example: int | None) -> tuple[int, int, int]:
    """A symbol's three values. Export reports a least size of 2 for one that may also be 1."""
    least = int(low) if low.is_Integer else min(example or 0, 0)
    most = int(high) if high.is_Integer and high < 1 << 31 else max(DEFAULT_MAX_SIZE, example or 0, least)
    if example is None:
        return least, (least + most + 1) // 2, most
    return 1 if least in (0, 2) and example else least, example, most


def bindings(segment: fx.GraphModule, truncate_double: bool) -> list[Binding]:
    """Every size is taken at the same three points, so that the inputs agree with each other."""
    sizes: dict[Any, Any] = {}
    for node in segment.graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and private.is_symbolic(value):
            sizes.update((private.expression(s), s) for s in value.shape if isinstance(s, torch.SymInt))
    inputs = [node.meta["val"] for node in segment.graph.find_nodes(op="placeholder")]
    ranges = {}
    for size in (*sizes.values(), *(value for value in inputs if isinstance(value, torch.SymInt))):
        ranges.update(private.symbol_ranges(size))
    points = [{symbol: symbol_span(*known)[i] for symbol, known in ranges.items()} for i in range(3)]
    for size in sizes:  # but not 1 where that would empty a tensor, as in x[1:]
        if size.free_symbols and size.xreplace(points[0]) < 1:
            points[0].update((symbol, 2) for symbol in size.free_symbols if ranges[symbol][0] == 2)

    def span(size: Any) -> tuple[int, int, int]:
        if isinstance(size, int):
            return size, size, size
        found = [int(private.expression(size).xreplace(point)) for point in points]
        low, high = private.bounds(size)
        if not private.expression(size).is_polynomial():  # such as n % 8, whose extremes lie inside
            found += [end for end in (low, high) if end is not None and abs(end) < 1 << 31]
        return min(found), found[1], max(found)

    result = []
    for value in inputs:
        if isinstance(value, torch.Tensor):
            dtype = torch.float32 if truncate_double and value.dtype == torch.float64 else value.dtype
            spans = [span(size) for size in value.shape]
            least, usual, most = (tuple(max(s[i], 0) for s in spans) for i in range(3))
            result.append(Binding(dtype, least, usual, most, False))
        else:
            low, middle, high = span(value)
            result.append(Binding(torch.int64, (low,), (middle,), (high,), True))
    return result
