"""Reading and writing by index. TensorRT promises nothing for a negative index, so each is wrapped first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from trtsplit.common import torch_private as private
from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Size, Value, dtype_of, is_number, rank
from trtsplit.converters.torch_trt import internals
from trtsplit.converters.torch_trt.internals import trt

aten = torch.ops.aten


def wrapped(net: Layers, index: Value, size: Size) -> Value:
    """``index`` with its negative entries counted from the end."""
    if is_number(index):
        return net.add(size, index) if index < 0 else index
    if isinstance(index, Tensor) and (is_number(size) or bool((index >= 0).all())):
        return torch.where(index < 0, index.long() + (size if is_number(size) else 0), index.long())
    index = net.tensor(index, torch.int64)
    return net.where(net.less(index, 0), net.add(index, size), index)


def scatter_along(net: Layers, x: Value, dim: int, index: Value, values: Value) -> Value:
    """``index`` has the shape of ``values``, and no negative entry."""
    tensors = net.tensor(x), net.tensor(index), net.tensor(values, dtype_of(x))
    layer = net.trt.add_scatter(*tensors, trt.ScatterMode.ELEMENT)
    layer.axis = dim % rank(x)
    return net.out(layer)


def put_rows(net: Layers, x: Value, dim: int, rows: Value, values: Value) -> Value:
    """Write ``values`` to the positions along ``dim`` that the vector ``rows`` lists."""
    return scatter_along(net, x, dim, net.expand(net.along(rows, dim, rank(x)), net.shape(values)), values)


class _Merged(NamedTuple):
    """A tensor whose indexed dimensions have become the one dimension ``dim``, and positions in that."""

    x: Value
    dim: int
    positions: Value
    order: list[int]  # how the tensor was permuted first
    sizes: list[Size]  # its shape after that


def _merge(net: Layers, x: Value, indices: Sequence[Value]) -> _Merged:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    order, at = list(range(rank(x))), dims[0]
    if dims[-1] - dims[0] >= len(dims):  # indices that aren't side by side go to the front
        order, at = dims + [dim for dim in order if dim not in dims], 0
    x = net.permute(x, order)
    sizes, end = net.shape(x), at + len(dims)
    positions = wrapped(net, indices[dims[0]], sizes[at])
    for dim, size in zip(dims[1:], sizes[at + 1 : end]):
        positions = net.add(net.mul(positions, size), wrapped(net, indices[dim], size))
    if len(dims) > 1:
        x = net.reshape(x, [*sizes[:at], net.product(sizes[at:end]), *sizes[end:]])
    return _Merged(x, at, positions, order, sizes)


def _by_position(indices: Sequence[Tensor | None]) -> bool:
    """Whether there are indices, and no masks among them."""
    dtypes = {index.dtype for index in indices if index is not None}
    return bool(dtypes) and dtypes <= {torch.int32, torch.int64}


def _may_misread(node: fx.Node, x: Tensor, indices: Sequence[Tensor | None]) -> bool:
    """One index on a static shape is a plain gather, which does count from the end."""
    several = sum(index is not None for index in indices) > 1
    return _by_position(indices) and (several or private.is_symbolic(x))


@converter(aten.index.Tensor, when=_may_misread)
def index(net: Layers, x: Value, indices: Sequence[Value]) -> Value:
    merged = _merge(net, x, indices)
    return net.gather(merged.x, merged.positions, merged.dim)


@converter(
    aten.index_put.default, when=lambda node, x, indices, values, adds: _by_position(indices) and not adds
)
def index_put(net: Layers, x: Value, indices: Sequence[Value], values: Value, accumulate: bool) -> Value:
    x, dim, positions, order, sizes = _merge(net, x, indices)
    shape, places = net.shape(x), net.shape(positions)
    before, after, count = shape[:dim], shape[dim + 1 :], net.product(places)
    while rank(values) > len(before + places + after):
        values = net.squeeze(values, 0)
    values = net.reshape(net.expand(values, before + places + after), [*before, count, *after])
    written = net.reshape(put_rows(net, x, dim, net.reshape(positions, [count]), values), sizes)
    return net.permute(written, [order.index(dim) for dim in range(len(order))])


def _is_no_cache_update(node: fx.Node, x: Tensor, dim: int, index: Tensor, source: Tensor) -> bool:
    """Torch-TensorRT's own compiles write one position of a cache in place, and count on that."""
    if node.meta.get(internals.NO_ALIAS_KEY) or private.is_symbolic(x) or private.is_symbolic(source):
        return True
    return not (x.ndim == 4 and dim == 2 and x.shape[0] == source.shape[2] == 1)


@converter(aten.index_copy.default, when=_is_no_cache_update)
def index_copy(net: Layers, x: Value, dim: int, index: Value, source: Value) -> Value:
    sizes = net.shape(x)
    x, index = net.with_rank(x, 1), net.with_rank(index, 1)
    rows = wrapped(net, index, net.size(x, dim))  # index_fill is lowered to this, negative indices and all
    return net.reshape(put_rows(net, x, dim, rows, net.with_rank(source, rank(x))), sizes)


@converter(aten.scatter.src, aten.scatter.value)
def scatter(net: Layers, x: Value, dim: int, index: Value, source: Value) -> Value:
    """``source`` may be a number, or larger than ``index``."""
    if 0 in index.shape:
        return net.copy(x)
    shape, ndim = net.shape(x), max(rank(x), 1)
    x, index = net.with_rank(x, 1), net.with_rank(index, 1)
    sizes = net.shape(index)
    corner = [0] * ndim, sizes, [1] * ndim
    source = net.window(source, *corner) if rank(source) else net.full(sizes, source, net.dtype)
    # A write to a slice with a dynamic start is lowered to this, and that start may be negative.
    written = scatter_along(net, x, dim, wrapped(net, index, net.size(x, dim)), source)
    return written if shape else net.reshape(written, [])


def _is_dynamic_or_scalar(node: fx.Node, x: Tensor, dim: int, index: Tensor, **_: Any) -> bool:
    return any(private.is_symbolic(tensor) or not tensor.ndim for tensor in (x, index))


@converter(aten.gather.default, when=_is_dynamic_or_scalar)
def gather(net: Layers, x: Value, dim: int, index: Value, **_: Any) -> Value:
    x = net.with_rank(x, 1)
    layer = net.trt.add_gather_v2(x, net.with_rank(index, 1), trt.GatherMode.ELEMENT)
    layer.axis = dim % rank(x)
    return net.out(layer) if rank(index) else net.reshape(net.out(layer), [])


@converter(aten.index_select.default, when=lambda node, x, dim, index: not x.ndim or not index.ndim)
def index_select(net: Layers, x: Value, dim: int, index: Value) -> Value:
    return net.gather(x, net.with_rank(index, 1), dim) if rank(x) else net.copy(x)


@converter(aten.select.int, when=lambda node, x, dim, index: private.is_symbolic(x) or not is_number(index))
def select(net: Layers, x: Value, dim: int, index: Size) -> Value:
    is_ready = is_number(index) and index >= 0
    return net.gather(x, index if is_ready else wrapped(net, index, net.size(x, dim)), dim)
