"""Functions of one tensor: on integers, near zero, and with the arguments that Torch-TensorRT ignores."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trtsplit.converters.layers.division import truncated
from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Value, computed_in

aten = torch.ops.aten

_UNARY = "exp log sqrt sin cos tan sinh cosh asin acos atan asinh acosh atanh erf abs neg sign"


def _on_integers(node: fx.Node, x: Tensor, *_: Any) -> bool:
    """Torch-TensorRT takes int32 through float32, and throws on int64 and bool."""
    return not x.is_floating_point()


def _unary(operation: str, net: Layers, x: Value) -> Value:
    return net.unary(operation, net.tensor(x, computed_in(net.dtype)))


def _activation(kind: str, net: Layers, x: Value) -> Value:
    return net.activation(kind, net.tensor(x, torch.float32))


for _name in _UNARY.split():
    converter(getattr(aten, _name).default, when=_on_integers)(functools.partial(_unary, _name.upper()))
for _name in ("sigmoid", "tanh"):
    converter(getattr(aten, _name).default, when=_on_integers)(functools.partial(_activation, _name.upper()))
converter(aten.reciprocal.default, when=_on_integers)(functools.partial(_unary, "RECIP"))


@converter(aten.ceil.default, aten.floor.default, aten.round.default, aten.trunc.default, when=_on_integers)
def already_whole(net: Layers, x: Value) -> Value:
    return net.copy(x)


@converter(aten.trunc.default)
def trunc(net: Layers, x: Value) -> Value:
    return truncated(net, x)


@converter(aten.isinf.default, aten.isnan.default, when=_on_integers)
def never(net: Layers, x: Value) -> Value:
    return net.full(net.shape(x), False, torch.bool)


@converter(aten.isnan.default, when=lambda node, x: not x.ndim)
def isnan(net: Layers, x: Value) -> Value:
    return net.unary("NOT", net.equal(x, x))


@converter(aten.bitwise_not.default, when=lambda node, x: x.dtype in (torch.bool, torch.int32, torch.int64))
def invert(net: Layers, x: Value) -> Value:
    return net.unary("NOT", x) if net.dtype == torch.bool else net.sub(-1, x)


def _polynomial(net: Layers, x: Value, coefficients: Sequence[float]) -> Value:
    """``coefficients`` start with the constant."""
    return functools.reduce(lambda total, c: net.add(net.mul(total, x), c), reversed(coefficients))


@converter(aten.expm1.default)
def expm1(net: Layers, x: Value) -> Value:
    """exp(x) - 1 loses every digit of a tiny x, so near zero this is the Taylor series."""
    x = net.tensor(x, torch.float32)
    series = net.mul(x, _polynomial(net, x, [1 / math.factorial(n) for n in range(1, 9)]))
    return net.where(net.less(net.unary("ABS", x), 0.5), series, net.sub(net.unary("EXP", x), 1))


@converter(aten.log1p.default)
def log1p(net: Layers, x: Value) -> Value:
    """Near zero, the series of 2 atanh(x / (2 + x))."""
    x = net.tensor(x, torch.float32)
    z = net.div(x, net.add(x, 2))
    series = net.mul(z, _polynomial(net, net.mul(z, z), [2 / n for n in range(1, 12, 2)]))
    return net.where(net.less(net.unary("ABS", x), 0.4), series, net.unary("LOG", net.add(x, 1)))


def _logarithm(base: int, net: Layers, x: Value) -> Value:
    """Exact at the powers of ``base``, since models round it: floor(log2(8)) must not be 2."""
    x = net.tensor(x, torch.float32)
    found = net.div(net.unary("LOG", x), math.log(base))
    whole = net.unary("ROUND", found)
    return net.where(net.equal(net.binary("POW", base, whole), x), whole, found)


converter(aten.log2.default)(functools.partial(_logarithm, 2))
converter(aten.log10.default)(functools.partial(_logarithm, 10))


@converter(aten.elu.default, when=lambda node, x, alpha, scale, input_scale: (scale, input_scale) != (1, 1))
def elu(net: Layers, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    x = net.tensor(x, torch.float32)
    below = net.mul(expm1(net, net.mul(x, input_scale)), alpha * scale)
    return net.where(net.greater(x, 0), net.mul(x, scale), below)


@converter(aten.softplus.default, when=lambda node, x, beta, threshold: threshold < 20)
def softplus(net: Layers, x: Value, beta: float, threshold: float) -> Value:
    """The layer has no threshold. From 20 on, one changes nothing in float32."""
    x = net.tensor(x, torch.float32)
    scaled = net.mul(x, beta)
    return net.where(net.greater(scaled, threshold), x, net.div(log1p(net, net.unary("EXP", scaled)), beta))
