"""Layers that read a neighbourhood: convolution, pooling, resizing and grid sampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trtsplit.converters.evaluator.steps import Step, shape_of
from trtsplit.converters.evaluator.values import Value, along, layer, lowest, partly, require, wide

Pads = list[tuple[int, int]]


def _pad(x: Tensor, pads: Pads, value: float = 0) -> Tensor:
    """Pads the last axes. A negative amount crops."""
    flat = [amount for pair in reversed(pads) for amount in pair]
    return F.pad(x, flat, value=value) if any(flat) else x


def _split(total: int, mode: str) -> tuple[int, int]:
    return (total // 2, total - total // 2) if mode == "SAME_UPPER" else (total - total // 2, total // 2)


def _padding(settings: Any, sizes: Sequence[int], spans: Sequence[int]) -> tuple[Pads, Pads]:
    """The padding of each axis, and what rounding the number of windows up adds after it."""
    mode, pads, extra = settings.padding_mode.name, [], []
    for size, span, stride, *given in zip(
        sizes, spans, settings.stride_nd, settings.pre_padding, settings.post_padding, strict=True
    ):
        same = max((-(-size // stride) - 1) * stride + span - size, 0)
        before, after = _split(same, mode) if mode.startswith("SAME") else given
        room = size + before + after - span
        more = -room % stride if mode == "EXPLICIT_ROUND_UP" else 0
        require(room + more >= 0, f"its window of {span} doesn't fit in {size + before + after} elements")
        pads.append((before, after))
        extra.append((0, more))
    return pads, extra


def _filter(
    step: Step, kernel: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor, list[int], list[int]]:
    """The kernel and bias, the kernel's size, and the span that it covers once dilated."""
    size = list(step.layer.kernel_size_nd)
    spans = [(n - 1) * dilation + 1 for n, dilation in zip(size, step.layer.dilation_nd)]
    kernel = step.weights("kernel") if kernel is None else kernel
    bias = step.weights("bias") if bias is None else bias
    return wide(kernel), wide(bias).flatten(), size, spans


def _finish(result: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    if bias.numel():
        result = result + along(bias, 1, result.ndim)
    return result.reshape(*x.shape[: x.ndim - result.ndim + 1], *result.shape[1:]).to(x.dtype)


def _batched(x: Tensor, spatial: int) -> Tensor:
    return wide(x).flatten(0, -spatial - 2) if x.ndim > spatial + 1 else wide(x)[None]


@layer("CONVOLUTION")
def convolution(step: Step, x: Tensor, kernel: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    conv = step.layer
    kernel, bias, size, spans = _filter(step, kernel, bias)
    pads, extra = _padding(conv, x.shape[-len(size) :], spans)
    images = _pad(_pad(_batched(x, len(size)), pads), extra)
    kernel = kernel.reshape(conv.num_output_maps, -1, *size)
    require(
        kernel.shape[1] * conv.num_groups == images.shape[1], "its kernel doesn't fit the input's channels"
    )
    convolve = getattr(F, f"conv{len(size)}d")
    result = convolve(
        images, kernel, None, tuple(conv.stride_nd), 0, tuple(conv.dilation_nd), conv.num_groups
    )
    return _finish(result, bias, x)


@layer("DECONVOLUTION")
def deconvolution(step: Step, x: Tensor, kernel: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """Padding is cut from the full result."""
    conv, mode = step.layer, step.layer.padding_mode.name
    kernel, bias, size, spans = _filter(step, kernel, bias)
    images, strides = _batched(x, len(size)), tuple(conv.stride_nd)
    kernel = kernel.reshape(-1, conv.num_output_maps // conv.num_groups, *size)
    require(len(kernel) == images.shape[1], "its kernel doesn't fit the input's channels")
    convolve = getattr(F, f"conv_transpose{len(size)}d")
    full = convolve(images, kernel, None, strides, 0, 0, conv.num_groups, tuple(conv.dilation_nd))
    pads = list(zip(conv.pre_padding, conv.post_padding))
    if mode.startswith("SAME"):
        pads = [_split(max(span - stride, 0), mode) for span, stride in zip(spans, strides)]
    return _finish(_pad(full, [(-before, -after) for before, after in pads]), bias, x)


@layer("POOLING")
def pooling(step: Step, x: Tensor) -> Value:
    pool, window = step.layer, list(step.layer.window_size_nd)
    pads, extra = _padding(pool, x.shape[-len(window) :], window)

    def pooled(t: Tensor, method: str, in_pads: float, beyond: float) -> Tensor:
        t = _pad(_pad(t, pads, in_pads), extra, beyond)
        for axis, (size, stride) in enumerate(zip(window, pool.stride_nd), t.ndim - len(window)):
            t = getattr(t.unfold(axis, size, stride), method)(-1)
        return t

    ones = torch.ones(x.shape[-len(window) :])
    inside = pooled(ones, "sum", 0, 0)
    share = {"MAX": 0.0, "AVERAGE": 1.0}.get(pool.type.name, pool.blend_factor)  # of the average
    result: Any = 0
    if share < 1:
        result = pooled(wide(x), "amax", lowest(x.dtype), lowest(x.dtype)) * (1 - share if share else 1)
    if share > 0:
        counts = inside if pool.average_count_excludes_padding else pooled(ones, "sum", 1, 0)
        result = result + share * pooled(wide(x), "sum", 0, 0) / counts
    return partly(result.to(x.dtype), inside == 0, "a window that holds only padding")


@layer("RESIZE", data=(0,))
def resize(step: Step, x: Tensor, shape: Tensor | None = None) -> Tensor:
    """Samples are placed by the ratio of the sizes. Scales only choose the size."""
    if shape is not None:
        sizes = shape.tolist()
    elif scales := list(step.layer.scales):
        scaled = (torch.tensor(x.shape) * torch.tensor(scales, dtype=torch.float32)).floor().long().tolist()
        sizes = [n if known == -1 else known for n, known in zip(scaled, shape_of(step.outputs[0]) or scaled)]
    else:
        sizes = list(step.layer.shape)
    result = wide(x)
    for axis, (old, new) in enumerate(zip(x.shape, sizes, strict=True)):
        require(new >= 0 and (old or not new), f"it can't resize {list(x.shape)} to {sizes}")
        if not new:
            result = result.narrow(axis, 0, 0)
        elif old != new:
            result = _resample(step.layer, result, axis, _coordinates(step.layer, old, new))
    return result.to(x.dtype)


def _coordinates(settings: Any, old: int, new: int) -> Tensor:
    """Where in the input each position of the output lies."""
    at, how = torch.arange(new, dtype=torch.float32), settings.coordinate_transformation.name
    if new == 1 and (how == "ALIGN_CORNERS" or settings.selector_for_single_pixel.name == "UPPER"):
        return at
    if how == "ALIGN_CORNERS":
        return at * ((old - 1) / (new - 1))
    return at * (old / new) if how == "ASYMMETRIC" else (at + 0.5) * (old / new) - 0.5


def _resample(settings: Any, x: Tensor, axis: int, at: Tensor) -> Tensor:
    mode, last = settings.resize_mode.name, x.shape[axis] - 1
    if mode == "NEAREST":
        rounded = {
            "FLOOR": at.floor(),
            "CEIL": at.ceil(),
            "HALF_UP": (at + 0.5).floor(),
            "HALF_DOWN": (at - 0.5).ceil(),
        }[settings.nearest_rounding.name]
        return x.index_select(axis, rounded.long().clamp(0, last))
    taps = at.floor() + torch.tensor([0, 1] if mode == "LINEAR" else [-1, 0, 1, 2])[:, None]
    d, a = (taps - at).abs(), settings.cubic_coeff
    near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
    weights = 1 - d if mode == "LINEAR" else torch.where(d <= 1, near, far)
    if settings.exclude_outside:
        weights = weights * ((taps >= 0) & (taps <= last))
        weights = weights / weights.sum(0)
    terms = [
        x.index_select(axis, tap.long().clamp(0, last)) * along(weight, axis, x.ndim)
        for tap, weight in zip(taps, weights)
    ]
    return sum(terms[1:], terms[0])


@layer("GRID_SAMPLE", spread="all")
def grid_sample(step: Step, x: Tensor, grid: Tensor) -> Tensor:
    settings = step.layer
    require(len(x) == len(grid), "its input and grid differ in batch size")
    mode = {"NEAREST": "nearest", "LINEAR": "bilinear", "CUBIC": "bicubic"}[settings.interpolation_mode.name]
    outside = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}[settings.sample_mode.name]
    return F.grid_sample(wide(x), wide(grid), mode, outside, settings.align_corners).to(x.dtype)
