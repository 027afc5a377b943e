"""Elementwise functions that TensorRT has no layer for. Each is computed in float32."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, fx

from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Value, dtype_of, is_number

aten = torch.ops.aten

# With t = 2 / (2 + x), erfcx(x) / t as a polynomial in 2t - 1, constant first. It interpolates the
# function at the Chebyshev points, and is within float32's rounding of it for all x >= 0.
_ERFCX = (
    *(0.510791353, 0.343580313, 0.139735946, 0.0182217491, -0.0107533109, -0.00324373307),
    *(0.00153384704, 0.000431040022, -0.000304719086, -3.67643618e-05, 4.42884146e-05),
)


@converter(aten.exp2.default)
def exp2(net: Layers, x: Value) -> Value:
    return net.binary("POW", 2.0, x, torch.float32)


def _scaled_tail(net: Layers, x: Value) -> Value:
    """erfcx(|x|), which is exp(x * x) * erfc(|x|)."""
    t = net.div(2.0, net.add(net.unary("ABS", x), 2.0))
    u = net.sub(net.mul(t, 2.0), 1.0)
    return net.mul(t, functools.reduce(lambda total, c: net.add(net.mul(total, u), c), reversed(_ERFCX)))


@converter(aten.erfc.default)
def erfc(net: Layers, x: Value) -> Value:
    """1 - erf(x) would be 0 from x = 4 on."""
    x = net.tensor(x, torch.float32)
    tail = net.mul(net.unary("EXP", net.unary("NEG", net.mul(x, x))), _scaled_tail(net, x))
    return net.where(net.greater(x, 0.5), tail, net.sub(1.0, net.unary("ERF", x)))


@converter(aten.special_erfcx.default)
def erfcx(net: Layers, x: Value) -> Value:
    x = net.tensor(x, torch.float32)
    tail = _scaled_tail(net, x)
    return net.where(net.less(x, 0.0), net.sub(net.mul(net.unary("EXP", net.mul(x, x)), 2.0), tail), tail)


@converter(aten.hypot.default)
def hypot(net: Layers, a: Value, b: Value) -> Value:
    """Only the ratio of the two is squared, which neither overflows nor vanishes too early."""
    a, b = (net.unary("ABS", x) for x in net.aligned([a, b], torch.float32))
    is_first = net.greater(a, b)
    large, small = net.where(is_first, a, b), net.where(is_first, b, a)
    ratio = net.div(small, net.where(net.equal(large, 0.0), 1.0, large))
    result = net.mul(large, net.unary("SQRT", net.add(net.mul(ratio, ratio), 1.0)))
    return net.where(net.either(net.equal(a, math.inf), net.equal(b, math.inf)), math.inf, result)


@converter(aten.signbit.default)
def signbit(net: Layers, x: Value) -> Value:
    """The sign of a zero shows in its reciprocal. That of NaN can't be read, and counts as positive."""
    if is_number(x):
        return math.copysign(1, x) < 0
    is_float = dtype_of(x).is_floating_point
    x = net.tensor(x, torch.float32)
    return (
        net.either(net.less(x, 0.0), net.less(net.unary("RECIP", x), 0.0)) if is_float else net.less(x, 0.0)
    )


@converter(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(net: Layers, x: Value, sign: Value) -> Value:
    size = net.unary("ABS", net.tensor(x, torch.float32))
    return net.where(signbit(net, sign), net.unary("NEG", size), size)


@converter(aten.angle.default, when=lambda node, x: not x.is_complex())
def angle(net: Layers, x: Value) -> Value:
    x = net.tensor(x, torch.float32)
    return net.where(net.equal(x, x), net.where(net.less(x, 0.0), math.pi, 0.0), x)


def _is_fixed_shift(node: fx.Node, x: Tensor, count: Any) -> bool:
    return x.dtype in (torch.int32, torch.int64) and type(count) is int and 0 <= count < 8 * x.itemsize - 1


@converter(aten.bitwise_right_shift.Tensor_Scalar, aten.__rshift__.Scalar, when=_is_fixed_shift)
def shift_right(net: Layers, x: Value, count: int) -> Value:
    return net.floor_div(x, 1 << count)


@converter(aten.bitwise_left_shift.Tensor_Scalar, aten.__lshift__.Scalar, when=_is_fixed_shift)
def shift_left(net: Layers, x: Value, count: int) -> Value:
    return net.mul(x, 1 << count)
