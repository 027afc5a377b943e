"""Floor division and remainders that are exact, as eager's are. Each computes in the ``dtype`` given."""

from __future__ import annotations

import math

import torch

from trtsplit.converters.layers.toolkit import Layers, Value, is_number


def truncated(net: Layers, x: Value) -> Value:
    return net.where(net.less(x, 0), net.unary("CEIL", x), net.unary("FLOOR", x))


def floor_divide(net: Layers, a: Value, b: Value, dtype: torch.dtype) -> Value:
    """For floats this isn't floor(a / b): 1.0 // 0.1 is 9, though the quotient rounds to 10."""
    if not dtype.is_floating_point:
        return net.binary("FLOOR_DIV", a, b, dtype)
    if _is_power_of_two(b):  # the quotient is exact; that of an infinity is NaN
        a = net.tensor(a, dtype)
        return net.where(net.unary("ISINF", a), math.nan, net.floor_div(a, b))
    a, b = net.aligned([a, b], dtype)
    rest = fmod(net, a, b, dtype)
    quotient = net.unary("ROUND", net.div(net.sub(a, rest), b))
    quotient = net.where(_opposed(net, rest, b), net.sub(quotient, 1), quotient)
    return net.where(net.equal(b, 0), net.div(a, b), quotient)


def remainder(net: Layers, a: Value, b: Value, dtype: torch.dtype) -> Value:
    """Has the sign of ``b``."""
    if not dtype.is_floating_point or _is_power_of_two(b):
        a, b = net.aligned([a, b], dtype)
        return net.sub(a, net.mul(net.floor_div(a, b), b))
    a, b = net.aligned([a, b], dtype)
    rest = fmod(net, a, b, dtype)
    return net.where(_opposed(net, rest, b), net.add(rest, b), rest)


def fmod(net: Layers, a: Value, b: Value, dtype: torch.dtype) -> Value:
    """Has the sign of ``a``. Floats are exact for quotients up to 2**72."""
    a, b = net.aligned([a, b], dtype)
    if not dtype.is_floating_point:
        return net.sub(a, net.mul(net.binary("DIV", a, b), b))
    size, step = net.unary("ABS", a), net.unary("ABS", b)
    rest, halves = size, _halves(net, step)
    for _ in range(3):  # each round removes 24 bits of the quotient
        times = net.unary("ROUND", net.div(rest, step))
        product = net.mul(times, step)
        rest = net.sub(net.sub(rest, product), _rounding_of(net, product, _halves(net, times), halves))
    rest = net.where(net.less(rest, 0), net.add(rest, step), rest)
    rest = net.where(net.less(size, step), size, rest)
    return net.where(net.less(a, 0), net.unary("NEG", rest), rest)


def _is_power_of_two(number: Value) -> bool:
    return is_number(number) and abs(math.frexp(number)[0]) == 0.5


def _opposed(net: Layers, a: Value, b: Value) -> Value:
    return net.less(net.mul(net.unary("SIGN", a), net.unary("SIGN", b)), 0)


def _halves(net: Layers, x: Value) -> tuple[Value, Value]:
    """Two floats of 12 bits that add up to ``x`` (Veltkamp's split)."""
    scaled = net.mul(x, 4097.0)
    high = net.sub(scaled, net.sub(scaled, x))
    return high, net.sub(x, high)


def _rounding_of(net: Layers, product: Value, a: tuple[Value, Value], b: tuple[Value, Value]) -> Value:
    """What rounding took from ``product`` (Dekker's method), or 0 where the split overflowed."""
    error = net.sub(net.mul(a[0], b[0]), product)
    for left, right in ((a[0], b[1]), (a[1], b[0]), (a[1], b[1])):
        error = net.add(error, net.mul(left, right))
    return net.where(net.equal(error, error), error, 0.0)
