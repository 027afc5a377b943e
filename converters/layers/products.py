"""Attention masks, and the matrix products that Torch-TensorRT gets wrong or TensorRT doesn't build."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtsplit.converters.layers.elementwise import fits
from trtsplit.converters.layers.table import converter, stock_takes
from trtsplit.converters.layers.toolkit import Layers, Value, computed_in, dtype_of, is_number, rank

aten = torch.ops.aten

#: The most products in a matrix product of integers, for which TensorRT has no layer.
MAX_INTEGER_PRODUCTS = 1 << 24


def _needs_other_mask(
    node: fx.Node,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    dropout: float,
    causal: bool,
    **_: Any,
) -> bool:
    misaligned = causal and not statically_known_true(query.shape[-2] == key.shape[-2])
    return (mask is not None or misaligned) and query.ndim == 4 and not dropout and stock_takes(node)


@converter(aten.scaled_dot_product_attention.default, when=_needs_other_mask)
def attention(
    net: Layers,
    query: Value,
    key: Value,
    value: Value,
    mask: Value,
    dropout: float,
    causal: bool,
    **named: Any,
) -> Value:
    """Still Torch-TensorRT's attention layer, with a mask for which its result is eager's.

    Eager's causal mask starts at the top left, the converter's at the bottom right. A row in which every key
    is masked gives zeros in eager and is undefined in TensorRT, so it is unmasked here and cleared afterwards.
    """
    rows, columns, dead = net.size(query, -2), net.size(key, -2), None
    if causal:
        mask = net.greater(net.unsqueeze(net.add(net.arange(rows), 1), 1), net.arange(columns))
    elif _may_hide_a_row(mask):
        mask = net.with_rank(mask, 4)
        is_bool = dtype_of(mask) == torch.bool
        hidden = net.unary("NOT", mask) if is_bool else net.equal(mask, -math.inf)
        dead = net.greater(net.reduce("MIN", net.tensor(hidden, torch.int32), [-1], True), 0)
        mask = net.either(mask, dead) if is_bool else net.where(dead, 0.0, mask)
    mask = net.with_rank(mask, 4)
    if 1 in list(mask.shape)[2:]:
        mask = net.expand(mask, [*net.shape(mask)[:2], rows, columns])
    result = net.stock(*map(net.tensor, (query, key, value)), mask, dropout, False, **named)
    return result if dead is None else net.where(dead, 0.0, result)


def _may_hide_a_row(mask: Value) -> bool:
    if not isinstance(mask, Tensor):
        return True
    return not (mask if mask.dtype == torch.bool else mask != -math.inf).any(-1).all()


def _is_small_integer_product(node: fx.Node, a: Tensor, b: Tensor) -> bool:
    count = node.meta["val"].numel() * a.shape[-1]
    return a.dtype in (torch.int32, torch.int64) and statically_known_true(count <= MAX_INTEGER_PRODUCTS)


PRODUCTS = (aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default, aten.matmul.default)


@converter(*PRODUCTS, when=_is_small_integer_product)
def integer_product(net: Layers, a: Value, b: Value) -> Value:
    if rank(b) == 1:
        return net.reduce("SUM", net.mul(a, b), [-1])
    return net.reduce("SUM", net.mul(net.unsqueeze(a, -1), net.unsqueeze(b, -3) if rank(a) > 1 else b), [-2])


def _scales_oddly(node: fx.Node, x: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any) -> bool:
    if not x.is_floating_point():
        return _is_small_integer_product(node, a, b)
    return not (fits(beta, x.dtype) and fits(alpha, x.dtype)) or beta == 0 or _may_overflow(x.dtype, alpha)


def _may_overflow(dtype: torch.dtype, alpha: Any) -> bool:
    """Eager scales a product before it rounds it, so the product alone may be past float16's range."""
    return dtype == torch.float16 and not (is_number(alpha) and abs(alpha) >= 1)


@converter(aten.addmm.default, when=_scales_oddly)
def addmm(net: Layers, x: Value, a: Value, b: Value, *, beta: Any, alpha: Any) -> Value:
    """With ``beta`` 0, eager doesn't read ``x``, which may hold NaN."""
    dtype = computed_in(net.dtype)
    if _may_overflow(net.dtype, alpha):
        a, b = net.aligned([a, b], dtype)
    product = net.matmul(a, b) if dtype.is_floating_point else integer_product(net, a, b)
    product = net.binary("PROD", product, alpha, dtype)
    return product if beta == 0 else net.add(product, net.binary("PROD", x, beta, dtype))


def _by_products(node: fx.Node, a: Tensor, b: Tensor, p: float, mode: int | None) -> bool:
    is_small = all(statically_known_true(x.shape[-2] <= 25) for x in (a, b))
    return p == 2 and (mode == 1 or (not mode and not is_small))


@converter(aten._cdist_forward.default, when=_by_products)
def distances(net: Layers, a: Value, b: Value, *_: Any) -> Value:
    """Rounding can make a square negative, of which Torch-TensorRT takes the root."""
    a, b = net.aligned([a, b], torch.float32)
    left, right = (net.reduce("SUM", net.mul(x, x), [-1]) for x in (a, b))
    squares = net.add(net.unsqueeze(left, -1), net.unsqueeze(right, -2))
    squares = net.sub(squares, net.mul(net.matmul(a, b, transpose_b=True), 2))
    return net.unary("SQRT", net.maximum(squares, 0.0))


def _has_computed_kernel(node: fx.Node, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> bool:
    _, padding, _, transposed, extra, _ = rest
    is_input = node.args[1].op != "get_attr"  # type: ignore[union-attr]
    is_static = all(isinstance(size, int) for size in weight.shape)
    return transposed and x.ndim == 3 and is_input and is_static and extra <= padding and stock_takes(node)


@converter(aten.convolution.default, when=_has_computed_kernel)
def transposed_conv1d(net: Layers, x: Value, weight: Value, bias: Value, *rest: Sequence[int]) -> Value:
    """With a kernel that isn't a constant, Torch-TensorRT convolves the kernel in place of the input."""
    stride, padding, dilation, _, extra, groups = rest
    x, weight = net.unsqueeze(x, -1), net.unsqueeze(weight, -1)
    result = net.stock(
        x, weight, bias, [*stride, 1], [*padding, 0], [*dilation, 1], True, [*extra, 0], groups
    )
    return net.squeeze(result, -1)
