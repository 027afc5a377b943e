"""Arithmetic, comparisons and selection with torch's type promotion.

Torch-TensorRT casts a scalar to the other operand's type, holds many int64 values as int32, divides integers
as integers and gives scalars a dimension. It keeps the calls on floats of one type, where none of that shows.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from trtsplit.converters.layers import division
from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Value, computed_in, is_empty, is_number, promoted

aten, prims = torch.ops.aten, torch.ops.prims


def is_unusual(node: fx.Node, *operands: Any, **named: Any) -> bool:
    """Anything but floats of one type and of rank 1 or more, not empty, with numbers that this type holds."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not tensors or not node.meta["val"].ndim or is_empty(node.meta["val"]):
        return True
    dtype = tensors[0].dtype
    if not dtype.is_floating_point or any(x.dtype != dtype for x in tensors):
        return True
    others = [x for x in operands if x is not None and not isinstance(x, Tensor)]
    return named.get("alpha", 1) != 1 or not all(fits(x, dtype) for x in others)


def fits(number: Any, dtype: torch.dtype) -> bool:
    """Whether Torch-TensorRT turns ``number`` into ``dtype`` with no more than a rounding."""
    if not is_number(number) or (isinstance(number, int) and abs(number) >= 2**31):
        return False
    limits = torch.finfo(dtype)
    return number == 0 or not math.isfinite(number) or limits.tiny <= abs(number) <= limits.max


def _sum(operation: str, net: Layers, a: Value, b: Value, alpha: Value = 1) -> Value:
    dtype = computed_in(net.dtype)
    if not is_number(alpha) or alpha != 1:
        b = b * alpha if is_number(b) and is_number(alpha) else net.binary("PROD", b, alpha, dtype)
    return net.binary(operation, a, b, dtype)


def _scaled(node: fx.Node, a: Any, b: Any, alpha: Any = 1) -> bool:
    return is_unusual(node, a, b, alpha=alpha if is_number(alpha) else None)


converter(aten.add.Tensor, aten.add.Scalar, when=_scaled)(functools.partial(_sum, "SUM"))
converter(aten.sub.Tensor, aten.sub.Scalar, when=_scaled)(functools.partial(_sum, "SUB"))


@converter(aten.mul.Tensor, aten.mul.Scalar, when=is_unusual)
def mul(net: Layers, a: Value, b: Value) -> Value:
    return net.binary("PROD", a, b, computed_in(net.dtype))


@converter(aten.div.Tensor, aten.div.Scalar, prims.div.default, when=is_unusual)
def div(net: Layers, a: Value, b: Value) -> Value:
    return net.binary("DIV", a, b, computed_in(net.dtype))  # prims.div on integers truncates, as this does


@converter(aten.div.Tensor_mode, aten.div.Scalar_mode)
def rounded_div(net: Layers, a: Value, b: Value, *, rounding_mode: str | None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(net, a, b)
    quotient = div(net, a, b)
    if rounding_mode is None or not net.dtype.is_floating_point:
        return quotient
    return division.truncated(net, net.tensor(quotient, net.dtype))


@converter(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(net: Layers, a: Value, b: Value) -> Value:
    return division.floor_divide(net, a, b, computed_in(net.dtype))


def _in_result_type(net: Layers, *operands: Value) -> list[Value]:
    """Eager rounds a number to the result's type before it takes a remainder."""
    return [torch.tensor(x, device="cpu").to(net.dtype).item() if is_number(x) else x for x in operands]


@converter(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(net: Layers, a: Value, b: Value) -> Value:
    a, b = _in_result_type(net, a, b)
    return division.fmod(net, a, b, computed_in(net.dtype))


@converter(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(net: Layers, a: Value, b: Value) -> Value:
    a, b = _in_result_type(net, a, b)
    return division.remainder(net, a, b, computed_in(net.dtype))


@converter(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar, when=is_unusual)
def power(net: Layers, base: Value, exponent: Value) -> Value:
    return _power(net, base, exponent, computed_in(net.dtype))


def _power(net: Layers, base: Value, exponent: Value, dtype: torch.dtype) -> Value:
    """Integers are multiplied out, by squaring, so that no digit is lost."""
    if dtype.is_floating_point:
        return net.binary("POW", base, exponent, dtype)
    if is_number(exponent):
        square = net.tensor(base, dtype)
        result = net.full(net.shape(square), 1, dtype)
        for bit in reversed(f"{exponent:b}"):
            result = net.mul(result, square) if bit == "1" else result
            square = net.mul(square, square)
        return result
    exponent = net.tensor(exponent, dtype)
    # This makes a constant base depend on an input. TensorRT's builder fails when it folds one's squares.
    base = square = net.add(net.tensor(base, dtype), net.sub(exponent, exponent))
    left, result = net.unary("ABS", exponent), 1
    for _ in range(7):  # to a higher power, any base but 0, 1 and -1 overflows
        half = net.floor_div(left, 2)
        result = net.mul(result, net.where(net.equal(net.mul(half, 2), left), 1, square))
        left, square = half, net.mul(square, square)
    fraction = net.both(net.less(exponent, 0), net.greater(net.unary("ABS", base), 1))
    return net.where(net.either(fraction, net.both(net.equal(base, 0), net.greater(left, 0))), 0, result)


@converter(aten.maximum.default, when=is_unusual)
def maximum(net: Layers, a: Value, b: Value) -> Value:
    return net.binary("MAX", a, b, _ordered(net.dtype))


@converter(aten.minimum.default, when=is_unusual)
def minimum(net: Layers, a: Value, b: Value) -> Value:
    return net.binary("MIN", a, b, _ordered(net.dtype))


@converter(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default, when=is_unusual)
def clamp(net: Layers, x: Value, low: Value, high: Value) -> Value:
    x = x if low is None else maximum(net, x, low)
    return x if high is None else minimum(net, x, high)


def _ordered(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.bool else dtype


def _compare(relations: tuple[str, ...], negate: bool, net: Layers, a: Value, b: Value) -> Value:
    a, b = net.aligned([a, b], _ordered(promoted(a, b)))
    holds = functools.reduce(net.either, [net.binary(relation, a, b) for relation in relations])
    return net.unary("NOT", holds) if negate else holds


for _name, _relations in {
    "eq": ("EQUAL",),
    "ne": ("EQUAL",),
    "lt": ("LESS",),
    "gt": ("GREATER",),
    "le": ("LESS", "EQUAL"),
    "ge": ("GREATER", "EQUAL"),
}.items():
    _packet = getattr(aten, _name)
    converter(_packet.Tensor, _packet.Scalar, when=is_unusual)(
        functools.partial(_compare, _relations, _name == "ne")
    )


def _logical(operation: str, net: Layers, a: Value, b: Value) -> Value:
    return net.binary(operation, a, b, torch.bool)


def _on_bools(node: fx.Node, *_: Any) -> bool:
    return node.meta["val"].dtype == torch.bool


for _name in ("and", "or", "xor"):
    _packet = getattr(aten, f"bitwise_{_name}")
    _ops = (getattr(aten, f"logical_{_name}").default, _packet.Tensor, _packet.Scalar, _packet.Scalar_Tensor)
    converter(*_ops, when=_on_bools)(functools.partial(_logical, _name.upper()))


@converter(aten.where.self, when=lambda node, condition, a, b: is_unusual(node, a, b))
def where(net: Layers, condition: Value, a: Value, b: Value) -> Value:
    return net.where(condition, *net.aligned([a, b], net.dtype))


@converter(aten.atan2.default)
def atan2(net: Layers, y: Value, x: Value) -> Value:
    """The angle in the first quadrant, mirrored by the signs, those of zeros too."""
    y, x = net.aligned([y, x], torch.float32)
    up, along = net.unary("ABS", y), net.unary("ABS", x)
    tie = net.where(net.equal(up, 0), 0.0, math.pi / 4)  # 0 / 0 and inf / inf
    angle = net.where(net.equal(up, along), tie, net.unary("ATAN", net.div(up, along)))
    angle = net.where(_has_sign(net, x), net.sub(math.pi, angle), angle)
    return net.where(_has_sign(net, y), net.unary("NEG", angle), angle)


def _has_sign(net: Layers, x: Value) -> Value:
    return net.either(net.less(x, 0), net.less(net.div(1, x), 0))


# Python's arithmetic on dynamic sizes


def _on_sizes(compute: Callable[..., Value], net: Layers, *operands: Value) -> Value:
    is_float = isinstance(net.node.meta["val"], float | torch.SymFloat)
    return compute(net, *operands, torch.float32 if is_float else torch.int64)


def _gives_number(node: fx.Node, *operands: Any) -> bool:
    """Not a floor or remainder of floats, which jumps where float32 and Python's float64 round differently."""
    value = node.meta.get("val")
    jumps = node.target in (operator.floordiv, operator.mod)
    return isinstance(value, torch.SymInt) or (isinstance(value, torch.SymFloat) and not jumps)


def _layer(operation: str) -> Callable[..., Value]:
    return lambda net, a, b, dtype: net.binary(operation, a, b, dtype)


_ON_SIZES: dict[Any, Callable[..., Value]] = {
    operator.add: _layer("SUM"),
    operator.sub: _layer("SUB"),
    operator.mul: _layer("PROD"),
    operator.truediv: _layer("DIV"),
    operator.floordiv: division.floor_divide,
    operator.mod: division.remainder,
    operator.pow: _power,
    operator.neg: lambda net, x, dtype: net.binary("SUB", 0, x, dtype),
    torch.sym_min: _layer("MIN"),
    torch.sym_max: _layer("MAX"),
    torch.sym_float: lambda net, x, dtype: net.tensor(x, dtype),
}
for _op, _compute in _ON_SIZES.items():
    converter(_op, when=_gives_number)(functools.partial(_on_sizes, _compute))
