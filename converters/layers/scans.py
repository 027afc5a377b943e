"""Running products, bags of embeddings and other reductions that TensorRT has no layer for.

A scan takes log2(n) steps, each of which combines every entry with one twice as far back as the last did.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtsplit.common import torch_private as private
from trtsplit.converters.layers.functions import log1p
from trtsplit.converters.layers.indexing import scatter_along
from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Value, computed_in, is_empty, promoted, rank
from trtsplit.converters.torch_trt.internals import trt

aten = torch.ops.aten

#: The longest scan, which takes 16 steps.
MAX_SCANNED = 1 << 16
#: The most elements in a table that the op itself would never make.
MAX_TABLE = 1 << 24
#: ``isin`` compares each element with up to this many values, whatever the size of that table.
FEW = 16


def _most(size: Any) -> float:
    most = size if isinstance(size, int) else private.bounds(size)[1]
    return math.inf if most is None else most


def _reaches(size: Any) -> Iterator[int]:
    return (1 << step for step in range(int(_most(size) - 1).bit_length()))


def _earlier(net: Layers, x: Value, dim: int, reach: int, fill: float) -> Value:
    """For each entry, the one that lies ``reach`` before it."""
    starts = [-reach * (at == dim % rank(x)) for at in range(rank(x))]
    return net.window(x, starts, net.shape(x), [1] * rank(x), "FILL", fill)


def _scan(net: Layers, x: Value, dim: int, combine: Callable[[Value, Value], Value], neutral: float) -> Value:
    for reach in _reaches(net.known_arguments()[0].shape[dim]):
        x = combine(_earlier(net, x, dim, reach, neutral), x)
    return x


def _count_so_far(net: Layers, flags: Value, dim: int) -> Value:
    operands = net.tensor(flags, torch.int32), net.tensor(dim % rank(flags), torch.int32)
    return net.out(net.trt.add_cumulative(*operands, trt.CumulativeOperation.SUM, False, False))


def _is_short(node: fx.Node, x: Tensor, dim: int, **_: Any) -> bool:
    return not is_empty(x) and (not x.ndim or _most(x.shape[dim]) <= MAX_SCANNED)


@converter(aten.cumprod.default, when=_is_short)
def cumprod(net: Layers, x: Value, dim: int, **_: Any) -> Value:
    x = net.tensor(net.tensor(x, net.dtype), computed_in(net.dtype))
    if not rank(x):
        return net.copy(x)
    result = net.copy(_scan(net, x, dim, net.mul, 1))
    if not net.dtype.is_floating_point:
        return result
    # After a zero, the product of the later entries alone may overflow, and 0 * inf is NaN.
    zeros = _count_so_far(net, net.equal(x, 0.0), dim)
    others = _count_so_far(net, net.unary("NOT", net.less(net.unary("ABS", x), math.inf)), dim)
    return net.where(net.both(net.greater(zeros, 0), net.equal(others, 0)), 0.0, result)


@converter(aten.logcumsumexp.default, aten._logcumsumexp.default, when=_is_short)
def logcumsumexp(net: Layers, x: Value, dim: int) -> Value:
    def combine(a: Value, b: Value) -> Value:
        gap = net.where(net.equal(a, b), 0.0, net.unary("ABS", net.sub(a, b)))  # both may be infinite
        return net.add(net.maximum(a, b), log1p(net, net.unary("EXP", net.unary("NEG", gap))))

    x = net.tensor(x, torch.float32)
    return net.copy(_scan(net, x, dim, combine, -math.inf) if rank(x) else x)


@converter(aten.std_mean.correction, when=lambda node, x, *_, **__: x.ndim and not is_empty(x))
def std_mean(
    net: Layers, x: Value, dims: Sequence[int] | None, *, correction: float | None, keepdim: bool
) -> tuple[Value, Value]:
    x, dims = net.tensor(x, torch.float32), list(dims or range(rank(x)))
    deviation = net.sub(x, net.reduce("AVG", x, dims, True))
    count = net.tensor(net.product([net.size(x, dim) for dim in dims]), torch.float32)
    freedom = net.maximum(net.sub(count, 1 if correction is None else correction), 0.0)
    variance = net.div(net.reduce("SUM", net.mul(deviation, deviation), dims, keepdim), freedom)
    return net.unary("SQRT", variance), net.reduce("AVG", x, dims, keepdim)


def _is_small_search(node: fx.Node, *operands: Any, **_: Any) -> bool:
    elements, tests = (_most(x.numel()) if isinstance(x, Tensor) else 1 for x in operands)
    return bool(elements and tests) and (min(elements, tests) <= FEW or elements * tests <= MAX_TABLE)


@converter(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor, when=_is_small_search)
def isin(net: Layers, x: Value, tests: Value, *, invert: bool, **_: Any) -> Value:
    x, tests = (net.tensor(operand, promoted(x, tests)) for operand in (x, tests))
    hits = net.tensor(net.equal(net.unsqueeze(x, -1), net.reshape(tests, [-1])), torch.int32)
    return net.equal(net.reduce("MAX", hits, [-1]), int(not invert))


def _bag_size(node: Any) -> int:
    """The size of every bag, if the offsets are known to be evenly spaced, as for a 2-D input. Or else 0."""
    count, offsets = node.args[1].meta["val"].shape[0], node.args[2]
    if len(node.args) > 7 and node.args[7]:
        return 0
    if offsets.target is aten.arange.start_step and offsets.args[0] == 0:
        size = offsets.args[2] if len(offsets.args) > 2 else 1
    elif offsets.op == "get_attr" and isinstance(count, int):
        with private.real_tensors():
            starts = private.fetch(node.graph.owning_module, offsets.target)
            size = count // max(len(starts), 1)
            if starts.is_meta or starts.tolist() != [size * bag for bag in range(len(starts))]:
                return 0
    else:
        return 0
    is_even = isinstance(size, int) and statically_known_true(offsets.meta["val"].shape[0] * size == count)
    return size if is_even else 0


def _takes_bags(node: fx.Node, table: Tensor, indices: Tensor, *_: Any) -> bool:
    if any(user.args[1:] != (0,) for user in node.users) or indices.ndim != 1:
        return False  # the other results are for the backward pass
    count = _most(indices.shape[0])
    is_small = count <= MAX_SCANNED and count * _most(table.shape[1]) <= MAX_TABLE
    return not is_empty(indices) and not is_empty(node.meta["val"][0]) and (is_small or _bag_size(node) > 0)


@converter(aten._embedding_bag.default, aten._embedding_bag_forward_only.default, when=_takes_bags)
def embedding_bag(net: Layers, table: Value, indices: Value, offsets: Value, *rest: Any) -> list[Value]:
    _, mode, _, weights, has_end, padding = rest
    is_mean, is_max = mode == 1, mode == 2
    rows = net.tensor(net.gather(table, indices, 0), torch.float32)
    if weights is not None:
        rows = net.mul(rows, net.unsqueeze(net.tensor(weights, torch.float32), 1))
    counted = net.unsqueeze(net.unary("NOT", net.equal(net.tensor(indices), padding)), 1)
    neutral = -math.inf if is_max else 0.0
    rows = net.where(counted, rows, neutral) if padding >= 0 else rows
    if size := _bag_size(net.node):
        totals = net.reduce("MAX" if is_max else "SUM", net.reshape(rows, [-1, size, net.size(rows, 1)]), [1])
        counts = net.reduce("SUM", net.reshape(net.tensor(counted, torch.int32), [-1, size]), [1], True)
    else:
        totals, counts = _uneven_bags(net, rows, counted, net.tensor(offsets, torch.int64), has_end, is_max)
    totals = net.div(totals, counts) if is_mean else totals
    return [net.where(net.greater(counts, 0), totals, 0.0), None, None, None]


def _uneven_bags(
    net: Layers, rows: Value, counted: Value, offsets: Value, has_end: bool, is_max: bool
) -> tuple[Value, Value]:
    """A scan that starts anew in each bag, read at each bag's end. Returns that, and each bag's count."""
    count, bags = net.size(rows, 0), net.sub(net.size(offsets, 0), int(has_end))
    edges = offsets if has_end else net.concat([offsets, net.vector([count])], 0)
    ones = net.full(net.shape(offsets), 1, torch.int32)
    firsts = scatter_along(net, net.full([net.add(count, 1)], 0, torch.int32), 0, offsets, ones)
    bag = net.unsqueeze(_count_so_far(net, net.narrow(firsts, 0, 0, count), 0), 1)
    for reach in _reaches(net.known_arguments()[1].shape[0]):
        merged = (net.maximum if is_max else net.add)(rows, _earlier(net, rows, 0, reach, 0.0))
        rows = net.where(net.equal(bag, _earlier(net, bag, 0, reach, -1)), merged, rows)
    starts, ends = (net.narrow(edges, 0, start, bags) for start in (0, 1))
    before = net.concat([net.full([1, 1], 0, torch.int32), _count_so_far(net, counted, 0)], 0)
    counts = net.sub(net.gather(before, ends, 0), net.gather(before, starts, 0))
    return net.gather(rows, net.maximum(net.sub(ends, 1), 0), 0), counts


def _is_bilinear(node: fx.Node, a: Tensor, weight: Tensor, b: Tensor, *dims: Any) -> bool:
    if list(map(list, dims[:4])) != [[1, 3], [0], [1, 2], [2, 3]] or not a.is_floating_point():
        return False
    between = _most(a.shape[0]) * _most(weight.shape[0] * weight.shape[1])
    return 0 < between <= max(MAX_TABLE, _most(weight.numel()))


@converter(aten._trilinear.default, when=_is_bilinear)
def bilinear(net: Layers, a: Value, weight: Value, b: Value, *_: Any) -> Value:
    outputs, left, right = net.shape(weight)
    partial = net.matmul(b, net.reshape(weight, [-1, right]), transpose_b=True)
    return net.squeeze(net.matmul(net.reshape(partial, [-1, outputs, left]), net.unsqueeze(a, -1)), -1)
