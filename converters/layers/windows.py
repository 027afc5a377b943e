"""Adaptive pooling and resizing, with each window and sample where eager puts it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, fx

from trtsplit.common import torch_private as private
from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Size, Value, is_empty, is_number, rank
from trtsplit.converters.torch_trt.internals import trt

aten = torch.ops.aten

#: An unbounded size is taken to be at most this, when checking how a scale factor rounds.
MAX_CHECKED_SIZE = 1 << 16


def _is_uneven(node: fx.Node, x: Tensor, counts: Sequence[Any]) -> bool:
    """Torch-TensorRT uses one window and one stride, which is right only if the counts divide the sizes."""
    if is_empty(node.meta["val"]) or not x.is_floating_point():
        return False
    pairs = zip(x.shape[-len(counts) :], counts)
    is_even = all(isinstance(size, int) and isinstance(n, int) and size % n == 0 for size, n in pairs)
    return not is_even or len(counts) == 1  # it has a layer for each element of a row


@converter(
    *(getattr(aten, f"adaptive_avg_pool{n}d").default for n in (1, 2, 3)),
    *(getattr(aten, f"_adaptive_avg_pool{n}d").default for n in (2, 3)),
    when=_is_uneven,
)
def adaptive_avg_pool(net: Layers, x: Value, counts: Sequence[Size]) -> Value:
    x = net.tensor(x, torch.float32)
    for dim, count in enumerate(counts, rank(x) - len(counts)):
        is_whole = is_number(count) and count == 1
        x = net.reduce("AVG", x, [dim], True) if is_whole else _window_means(net, x, dim, count)
    return x


def _window_means(net: Layers, x: Value, dim: int, count: Size) -> Value:
    """Gathers windows of the greatest width, and leaves out what lies past the end of each."""
    size, ndim = net.size(x, dim), rank(x)

    def rounded_up(numerator: Value) -> Value:
        return net.floor_div(net.add(numerator, net.sub(count, 1)), count)

    scaled = net.mul(net.arange(count), size)
    starts = net.floor_div(scaled, count)
    widths = net.sub(rounded_up(net.add(scaled, size)), starts)
    offsets = net.arange(net.add(rounded_up(size), 1))
    places = net.minimum(net.add(net.unsqueeze(starts, 1), offsets), net.sub(size, 1))
    inside = net.less(offsets, net.unsqueeze(widths, 1))
    inside = net.reshape(inside, net.shape(inside) + [1] * (ndim - 1 - dim))
    sums = net.reduce("SUM", net.where(inside, net.gather(x, places, dim), 0.0), [dim + 1])
    return net.div(sums, net.along(widths, dim, ndim))


def _ratio(factor: float) -> Fraction:
    return Fraction(factor).limit_denominator(1 << 16)


def _scales_exactly(size: Any, factor: float) -> bool:
    """Whether integers give eager's floor(size * factor), which it computes in float64."""
    if isinstance(size, int):
        return True
    ratio, most = _ratio(factor), min(private.bounds(size)[1] or MAX_CHECKED_SIZE, MAX_CHECKED_SIZE)
    return all(math.floor(n * factor) == n * ratio.numerator // ratio.denominator for n in range(most + 1))


def _needs_own_resize(node: fx.Node, x: Tensor, sizes: Any, *rest: Any) -> bool:
    """The layer places samples by the ratio of the sizes, eager by the scale factor if there is one."""
    factors, result = rest[-1], node.meta["val"]
    if factors and all(map(is_number, factors)) and any(factor % 1 for factor in factors):
        return all(map(_scales_exactly, x.shape[2:], factors))
    if factors:
        return False
    if private.is_symbolic(x) or private.is_symbolic(result):
        return True
    # For nearest neighbours, whether the ratio was rounded to float32 first can decide which one is taken.
    return len(rest) == 1 and any(n % m and m % n for n, m in zip(x.shape[2:], result.shape[2:]))


def _resize(mode: str, net: Layers, x: Value, sizes: Sequence[Size] | None, *rest: Any) -> Value:
    corners, factors = len(rest) == 2 and rest[0], rest[-1]
    shape = net.shape(x)
    if sizes is None:
        sizes = [
            net.floor_div(net.mul(size, ratio.numerator), ratio.denominator)
            for size, ratio in zip(shape[2:], map(_ratio, factors))
        ]
    sizes = [n if isinstance(n, int) else size for n, size in zip(net.node.meta["val"].shape[2:], sizes)]
    if mode != "NEAREST" and (corners or not factors):
        layer = net.trt.add_resize(net.tensor(x))
        layer.resize_mode = getattr(trt.InterpolationMode, mode)
        kinds = trt.ResizeCoordinateTransformation
        layer.coordinate_transformation = kinds.ALIGN_CORNERS if corners else kinds.HALF_PIXEL
        result = net.out(layer)
        layer.set_input(1, net.vector([*shape[:2], *sizes]))
        return result
    x = x if mode == "NEAREST" else net.tensor(x, torch.float32)
    for dim, count in enumerate(sizes, 2):
        step = 1 / factors[dim - 2] if factors else net.div(shape[dim], count)
        x = _sample(net, x, dim, count, step, mode)
    return x


def _sample(net: Layers, x: Value, dim: int, count: Size, step: Value, mode: str) -> Value:
    """Resample one dimension to ``count`` entries that lie ``step`` apart."""
    size = net.size(x, dim)
    places = net.tensor(net.arange(count), torch.float32)

    def read(positions: Value) -> Value:
        positions = net.maximum(net.tensor(positions, torch.int64), 0)
        return net.gather(x, net.minimum(positions, net.sub(size, 1)), dim)

    if mode != "CUBIC":  # eager copies a dimension whose size stays the same
        step = net.where(net.equal(size, count), 1.0, step)
    if mode == "NEAREST":
        return read(net.mul(places, step))
    centres = net.sub(net.mul(net.add(places, 0.5), step), 0.5)
    centres = net.maximum(centres, 0.0) if mode == "LINEAR" else centres
    left = net.unary("FLOOR", centres)
    t = net.along(net.sub(centres, left), dim, rank(x))
    weights = {0: net.sub(1, t), 1: t}
    if mode == "CUBIC":
        distances = {-1: net.add(t, 1), 0: t, 1: weights[0], 2: net.sub(2, t)}
        weights = {tap: _cubic(net, distance, tap in (0, 1)) for tap, distance in distances.items()}
    terms = [net.mul(read(net.add(left, tap)), weight) for tap, weight in weights.items()]
    return functools.reduce(net.add, terms)


def _cubic(net: Layers, distance: Value, is_near: bool) -> Value:
    """Keys' kernel with a = -0.75, within a distance of 1 or beyond it."""
    coefficients = (1.25, -2.25, 0.0, 1.0) if is_near else (-0.75, 3.75, -6.0, 3.0)
    return functools.reduce(lambda total, c: net.add(net.mul(total, distance), c), coefficients)


RESIZES = {
    **dict.fromkeys((getattr(aten, f"upsample_nearest{n}d").vec for n in (1, 2, 3)), "NEAREST"),
    aten.upsample_linear1d.vec: "LINEAR",
    aten.upsample_bilinear2d.vec: "LINEAR",
    aten.upsample_trilinear3d.vec: "LINEAR",
    aten.upsample_bicubic2d.vec: "CUBIC",
}
for _op, _mode in RESIZES.items():
    converter(_op, when=_needs_own_resize)(functools.partial(_resize, _mode))
