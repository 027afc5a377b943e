"""Reductions and running sums in the result's own type. Torch-TensorRT takes integers through float32."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Value, computed_in, dtype_of, is_empty, rank
from trtsplit.converters.torch_trt.internals import trt

aten = torch.ops.aten


def _is_unusual(node: fx.Node, x: Tensor, *_: Any, dtype: torch.dtype | None = None, **__: Any) -> bool:
    return not x.is_floating_point() or dtype not in (None, x.dtype) or not x.ndim or is_empty(x)


def _dims(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    """No dimensions mean all of them."""
    return [dims] if isinstance(dims, int) else list(dims or range(rank(x)))


def _reduce(operation: str, net: Layers, x: Value, dims: Any = None, keep: bool = False, **_: Any) -> Value:
    x = net.tensor(net.tensor(x, net.dtype), computed_in(net.dtype))
    if operation == "AVG":  # the mean of nothing is NaN
        count = net.product([net.size(x, dim) for dim in _dims(x, dims) if rank(x)])
        return net.div(net.reduce("SUM", x, _dims(x, dims), keep), count)
    return net.reduce(operation, x, _dims(x, dims), keep)


for _operation, _ops in {
    "SUM": (aten.sum.default, aten.sum.dim_IntList),
    "PROD": (aten.prod.default, aten.prod.dim_int),
    "AVG": (aten.mean.default, aten.mean.dim),
    "MAX": (aten.amax.default, aten.max.default),
    "MIN": (aten.amin.default, aten.min.default),
}.items():
    converter(*_ops, when=_is_unusual)(functools.partial(_reduce, _operation))


@converter(aten.any.default, aten.any.dim, aten.any.dims)
def any_(net: Layers, x: Value, dims: Any = None, keep: bool = False) -> Value:
    chosen = [] if dims == [] else _dims(x, dims)
    ones = net.tensor(net.tensor(x, torch.bool), torch.int32)
    return net.greater(net.reduce("MAX", ones, chosen, keep), 0)


def _extreme(operation: str, net: Layers, x: Value, dim: int, keep: bool) -> tuple[Value, Value]:
    """The greatest or least integers along ``dim``, and where each comes first."""
    if not rank(x):
        return net.copy(x), net.tensor(0)
    x, size = net.tensor(x, computed_in(dtype_of(x))), net.size(x, dim)
    best = net.reduce(operation, x, [dim], True)
    places = net.where(net.equal(x, best), net.along(net.arange(size), dim, rank(x)), size)
    return best if keep else net.squeeze(best, dim), net.reduce("MIN", places, [dim], keep)


def _position(operation: str, net: Layers, x: Value, dim: int | None, keep: bool) -> Value:
    if dim is not None:
        return _extreme(operation, net, x, dim, keep)[1]
    found = _extreme(operation, net, net.reshape(x, [-1]) if rank(x) else x, 0, False)[1]
    return net.with_rank(found, rank(x) * keep)


def _on_integers(node: fx.Node, x: Tensor, *_: Any) -> bool:
    return not x.is_floating_point() or not x.ndim


for _operation, _pair, _index in (("MAX", aten.max.dim, aten.argmax), ("MIN", aten.min.dim, aten.argmin)):
    converter(_pair, when=_on_integers)(functools.partial(_extreme, _operation))
    converter(_index.default, when=_on_integers)(functools.partial(_position, _operation))


@converter(
    aten.argmax.default, aten.argmin.default, when=lambda node, x, dim, keep: x.ndim == 1 and dim == -1
)
def position_in_vector(net: Layers, x: Value, dim: int, keep: bool) -> Value:
    """Torch-TensorRT adds a last dimension to a vector, and takes -1 to mean that one."""
    return net.stock(net.tensor(x), 0, keep)


@converter(aten.cumsum.default)
def cumsum(net: Layers, x: Value, dim: int, **_: Any) -> Value:
    x = net.tensor(net.tensor(x, net.dtype), computed_in(net.dtype))
    if not rank(x):
        return net.copy(x)
    axis = net.tensor(dim % rank(x), torch.int32)
    return net.out(net.trt.add_cumulative(x, axis, trt.CumulativeOperation.SUM, False, False))


@converter(aten._softmax.default, when=lambda node, x, *_: not x.ndim)
def softmax_of_one(net: Layers, x: Value, *_: Any) -> Value:
    return net.add(net.sub(x, x), 1)  # NaN unless x is finite


@converter(aten._softmax.default, when=lambda node, x, *_: x.ndim == 1 and not is_empty(x))
def softmax_of_vector(net: Layers, x: Value, dim: int, to_float: bool) -> Value:
    """The layer may refuse fewer than two dimensions."""
    return net.squeeze(net.stock(net.with_rank(x, 2), 1, to_float), 0)
