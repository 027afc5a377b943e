"""Slices, views and new tensors: bounds outside a tensor, dynamic sizes, and ranks and sizes of zero."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtsplit.common import torch_private as private
from trtsplit.converters.layers.division import remainder
from trtsplit.converters.layers.indexing import put_rows
from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Size, Value, computed_in, is_empty, is_number, rank

aten = torch.ops.aten


def _is_dynamic(node: fx.Node, x: Tensor, *_: Any, **__: Any) -> bool:
    return private.is_symbolic(x) or private.is_symbolic(node.meta["val"])


def _bound(net: Layers, bound: Size, known: Any, size: Size, known_size: Any) -> Size:
    """A slice's start or end as a position from 0 to ``size``. The graph's symbols save needless layers."""
    if statically_known_true(known >= known_size) or (is_number(bound) and bound >= sys.maxsize):
        return size
    if statically_known_true(known >= 0):
        return bound if statically_known_true(known <= known_size) else net.minimum(bound, size)
    from_end = net.maximum(net.add(bound, size), 0)
    return net.where(net.less(bound, 0), from_end, net.minimum(bound, size))


def _is_irregular(x: Tensor, dim: int, start: Any, end: Any, step: Any) -> bool:
    """Torch-TensorRT wraps a bound below ``-size`` around, and doesn't clamp one on a dynamic size."""
    size = x.shape[dim]
    if private.is_symbolic(x) or not all(n is None or is_number(n) for n in (start, end, step)):
        return True
    return min(start or 0, end or 0) < -size or not range(size)[start:end]


@converter(aten.slice.Tensor, when=lambda node, *args: _is_irregular(*args))
def slice_(net: Layers, x: Value, dim: int, start: Size, end: Size, step: Size) -> Value:
    known, _, known_start, known_end, _ = net.known_arguments()
    size, length = net.size(x, dim), net.node.meta["val"].shape[dim]
    start = 0 if start is None else _bound(net, start, known_start, size, known.shape[dim])
    if not isinstance(length, int):
        end = size if end is None else _bound(net, end, known_end, size, known.shape[dim])
        length = net.maximum(net.sub(end, start), 0)
        if not is_number(step) or step != 1:
            length = net.floor_div(net.add(length, net.sub(step, 1)), step)
    return net.narrow(x, dim, start, length, step)


def _is_irregular_write(
    node: fx.Node, x: Tensor, src: Tensor, dim: int, start: Any, end: Any, step: Any
) -> bool:
    if _is_irregular(x, dim, start, end, step):
        return True
    return step != 1 or (end or 0) > x.shape[dim] or src.dtype != x.dtype


@converter(aten.slice_scatter.default, when=_is_irregular_write)
def slice_scatter(net: Layers, x: Value, src: Value, dim: int, start: Size, end: Size, step: Size) -> Value:
    known, known_src, _, known_start, *_ = net.known_arguments()
    if is_empty(known_src):
        return net.copy(x)
    start = 0 if start is None else _bound(net, start, known_start, net.size(x, dim), known.shape[dim])
    return put_rows(net, x, dim, net.add(net.mul(net.arange(net.size(src, dim)), step), start), src)


@converter(aten.split_with_sizes.default, when=lambda node, x, sizes, dim: not isinstance(x.shape[dim], int))
def split(net: Layers, x: Value, sizes: Sequence[Size], dim: int) -> list[Value]:
    starts = itertools.accumulate(sizes[:-1], net.add, initial=0)
    return [net.narrow(x, dim, start, size) for start, size in zip(starts, sizes)]


@converter(aten.expand.default, when=_is_dynamic)
def expand(net: Layers, x: Value, sizes: Sequence[Size], **_: Any) -> Value:
    """The graph says which sizes are 1. TensorRT may not know that, and Torch-TensorRT then guesses."""
    known = [1] * (len(sizes) - rank(x)) + list(net.known_arguments()[0].shape)
    x = net.with_rank(x, len(sizes))
    sizes = [net.size(x, dim) if is_number(n) and n == -1 else n for dim, n in enumerate(sizes)]
    return net.window(x, [0] * len(sizes), sizes, [int(not statically_known_true(n == 1)) for n in known])


@converter(
    aten.repeat.default, when=lambda node, x, times: _is_dynamic(node, x) or is_empty(node.meta["val"])
)
def repeat(net: Layers, x: Value, times: Sequence[Size]) -> Value:
    x = net.with_rank(x, len(times))
    return net.window(x, [0] * len(times), list(map(net.mul, net.shape(x), times)), [1] * len(times), "WRAP")


@converter(aten.roll.default, when=lambda node, x, *_: not is_empty(x))
def roll(net: Layers, x: Value, shifts: Sequence[Size], dims: Sequence[int]) -> Value:
    rows = x if dims and rank(x) else net.reshape(x, [-1])
    sizes = net.shape(rows)
    starts: list[Size] = [0] * len(sizes)
    for shift, dim in zip(shifts, dims or [0]):
        start, size = net.sub(starts[dim], shift), sizes[dim]
        is_static = is_number(start) and is_number(size)
        starts[dim] = start % size if is_static else remainder(net, start, size, torch.int64)
    rolled = net.window(rows, starts, sizes, [1] * len(sizes), "WRAP")
    return rolled if rows is x else net.reshape(rolled, net.shape(x))


@converter(aten.diagonal.default, when=lambda node, x, *_: private.is_symbolic(x))
def diagonal(net: Layers, x: Value, offset: int, first: int, second: int) -> Value:
    """With both dimensions flattened into one, the diagonal is a slice with a step."""
    pair = [first % rank(x), second % rank(x)]
    x = net.permute(x, [dim for dim in range(rank(x)) if dim not in pair] + pair)
    *leading, rows, columns = net.shape(x)
    row, column = max(-offset, 0), max(offset, 0)
    length = net.maximum(net.minimum(net.sub(rows, row), net.sub(columns, column)), 0)
    places = net.add(net.mul(net.arange(length), net.add(columns, 1)), net.add(net.mul(columns, row), column))
    return net.gather(net.reshape(x, [*leading, net.mul(rows, columns)]), places, -1)


@converter(aten.squeeze.dim, aten.squeeze.dims, when=lambda node, x, _: _is_dynamic(node, x) or not x.ndim)
def squeeze(net: Layers, x: Value, dims: int | Sequence[int]) -> Value:
    known = net.known_arguments()[0].shape
    named = {dim % len(known) for dim in ([dims] if isinstance(dims, int) else dims) if known}
    dropped = {dim for dim in named if statically_known_true(known[dim] == 1)}
    return net.reshape(x, [size for dim, size in enumerate(net.shape(x)) if dim not in dropped])


@converter(aten.flip.default, aten.permute.default, when=lambda node, x, _: not x.ndim)
@converter(aten.flip.default, when=lambda node, x, _: is_empty(x))
def unchanged(net: Layers, x: Value, _: Any) -> Value:
    return net.copy(x)


def _has_zero(node: fx.Node, x: Tensor, sizes: Sequence[Any]) -> bool:
    """Torch-TensorRT leaves the layer to read a size of 0 as "that of the input"."""
    return is_empty(x)


@converter(aten.view.default, aten.reshape.default, aten._reshape_copy.default, when=_has_zero)
def reshape(net: Layers, x: Value, sizes: Sequence[Size]) -> Value:
    known = net.node.meta["val"].shape
    return net.reshape(x, [n if isinstance(n, int) else size for n, size in zip(known, sizes)])


def _copies_straight_through(node: fx.Node, x: Tensor, **named: Any) -> bool:
    """From an input to an output, which Torch-TensorRT takes for static shapes only."""
    is_direct = node.all_input_nodes[0].op == "placeholder" and any(
        user.op == "output" for user in node.users
    )
    plain = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.bool)
    return is_direct and private.is_symbolic(x) and x.dtype in plain and named.get("dtype", x.dtype) in plain


@converter(aten._to_copy.default, when=_copies_straight_through)
def cast(net: Layers, x: Value, **_: Any) -> Value:
    return net.copy(x)


def _broadcasts(node: fx.Node, x: Tensor, src: Tensor, *_: Any) -> bool:
    return x.ndim != src.ndim or not all(statically_known_true(a == b) for a, b in zip(x.shape, src.shape))


@converter(aten.copy.default, when=_broadcasts)
def copy(net: Layers, x: Value, src: Value, *_: Any) -> Value:
    return net.copy(net.expand(src, net.shape(x)))


@converter(
    aten.constant_pad_nd.default, when=lambda node, x, pad, value: not x.is_floating_point() or not pad
)
def constant_pad(net: Layers, x: Value, pad: Sequence[Size], value: Value) -> Value:
    starts: list[Size] = [0] * rank(x)
    sizes = net.shape(x)
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2]), 1):
        starts[-back], sizes[-back] = net.sub(0, before), net.add(sizes[-back], net.add(before, after))
    return net.window(x, starts, sizes, [1] * rank(x), "FILL", value) if pad else net.copy(x)


@converter(aten.full.default)
def full(net: Layers, sizes: Sequence[Size], value: Value, **_: Any) -> Value:
    return net.copy(net.full(sizes, value, net.dtype))


@converter(aten.scalar_tensor.default)
def scalar_tensor(net: Layers, value: Value, **_: Any) -> Value:
    return net.copy(net.tensor(value, net.dtype))


def _counts_exactly(node: fx.Node, *operands: Any, **_: Any) -> bool:
    """A dynamic length is computed in float32 at best, which is exact for whole numbers and their halves."""
    if not private.is_symbolic(node.meta["val"]):
        return True
    return all(isinstance(n, torch.SymInt) or (is_number(n) and (n * 16) % 1 == 0) for n in operands)


@converter(aten.arange.start_step, when=_counts_exactly)
def arange(net: Layers, start: Value, end: Value, step: Value, **_: Any) -> Value:
    if all(map(is_number, (start, end, step))):
        return net.copy(torch.arange(start, end, step, dtype=net.dtype, device="cpu"))
    count = net.node.meta["val"].shape[0]
    if not isinstance(count, int):
        count = net.tensor(net.sub(0, net.floor_div(net.sub(start, end), step)), torch.int64)
    dtype = computed_in(net.dtype)
    return net.binary("SUM", net.binary("PROD", net.arange(count), step, dtype), start, dtype)
