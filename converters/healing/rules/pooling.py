"""Pooling in the forms that have no converter: ceil_mode, a divisor, dilation, adaptive maxima."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
Sizes = Sequence[int] | int


def _each(value: Sizes, rank: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * rank if len(values) == 1 else values


def _overhang(size: int, span: int, stride: int, pad: int) -> int:
    """How much more padding at the far end makes floor mode yield ceil_mode's windows.

    ceil_mode keeps a partial window unless it starts in the padding. Both limits are met by one amount,
    whatever the size, so this serves dynamic sizes too. For a static size it is the least that will do.
    """
    extra = min(stride - 1, span - 1 - pad)
    if isinstance(size, int):
        extra = max(extra - (size + 2 * pad + extra - span) % stride, 0)
    return extra


def _pad(x: Tensor, before: Sequence[int], after: Sequence[int], value: float) -> Tensor:
    amounts = [n for pair in reversed(list(zip(before, after))) for n in pair]
    return F.pad(x, amounts, value=value) if any(amounts) else x


def _pool(
    op2d: Any, op3d: Any, x: Tensor, kernel: list[int], stride: list[int], pad: list[int], *rest: Any
) -> Any:
    """Floor-mode pooling on the batched 2-D or 3-D input that TensorRT's layer needs."""
    rank = len(kernel)
    if x.ndim == rank + 1:
        return _pool(op2d, op3d, x.unsqueeze(0), kernel, stride, pad, *rest).squeeze(0)
    if rank == 1:
        return op2d(x.unsqueeze(2), [1, *kernel], [1, *stride], [0, *pad], *rest).squeeze(2)
    return (op2d if rank == 2 else op3d)(x, kernel, stride, pad, *rest)


def avg_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sizes,
    strides: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Any:
    """Average whole windows over a zero-padded input, then correct each window's divisor."""
    if not x.is_floating_point():
        return NotImplemented
    kernel, stride, pad = (_each(v, rank) for v in (kernel_size, strides or kernel_size, padding))
    sizes = x.shape[-rank:]
    extra = [_overhang(*axis) if ceil_mode else 0 for axis in zip(sizes, kernel, stride, pad)]
    pool = functools.partial(_pool, aten.avg_pool2d, aten.avg_pool3d)
    if not any(extra) and divisor_override is None:
        return pool(x, kernel, stride, pad, False, count_include_pad)
    means = pool(_pad(x, [0] * rank, extra, 0.0), kernel, stride, pad, False, True)
    if divisor_override is not None:
        return means * (math.prod(kernel) / divisor_override)

    exact = torch.promote_types(x.dtype, torch.float32)
    scales = []
    for axis, (size, k, s, p) in enumerate(zip(sizes, kernel, stride, pad)):
        margin = p if count_include_pad else 0
        start = torch.arange(means.shape[axis - rank], device=x.device) * s - p
        outside = (-margin - start).clamp(min=0) + (start + (k - margin) - size).clamp(min=0)
        scale = k / (k - outside).to(exact)
        scales.append(scale.reshape(-1, *[1] * (rank - 1 - axis)))
    return means * functools.reduce(torch.mul, scales).to(x.dtype)


def max_pool(
    rank: int, x: Tensor, kernel_size: Sizes, strides: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Any:
    """Pad with -inf. A dilated window is the maximum of shifted slices, one axis after another."""
    if not x.is_floating_point():
        return NotImplemented
    kernel, stride, pad, gap = (
        _each(v, rank) for v in (kernel_size, strides or kernel_size, padding, dilation)
    )
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, gap)]
    extra = [_overhang(*axis) if ceil_mode else 0 for axis in zip(x.shape[-rank:], spans, stride, pad)]
    if spans == kernel:
        return _pool(
            aten.max_pool2d, aten.max_pool3d, _pad(x, [0] * rank, extra, -math.inf), kernel, stride, pad
        )
    x = _pad(x, pad, [p + e for p, e in zip(pad, extra)], -math.inf)
    for dim, (span, s, d) in enumerate(zip(spans, stride, gap), x.ndim - rank):
        starts = x.shape[dim] - span + 1
        x = functools.reduce(torch.maximum, [aten.slice(x, dim, i, i + starts, s) for i in range(0, span, d)])
    return x


def adaptive_max_pool(rank: int, x: Tensor, output_size: Sizes) -> Any:
    """The maxima only. Uneven windows are gathered to one length by repeating their last element."""
    if not x.is_floating_point():
        return NotImplemented
    for dim, count in enumerate(_each(output_size, rank), x.ndim - rank):
        size = x.shape[dim]
        if not isinstance(count, int) or count == 0:
            return NotImplemented
        if count == 1:
            x = x.amax(dim, keepdim=True)
        elif not isinstance(size, int):
            return NotImplemented
        elif size % count == 0:
            x = x.unflatten(dim, (count, size // count)).amax(dim + 1)
        else:
            windows = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
            width = max(map(len, windows))
            index = [window[min(j, len(window) - 1)] for window in windows for j in range(width)]
            x = x.index_select(dim, torch.tensor(index, device=x.device))
            x = x.unflatten(dim, (count, width)).amax(dim + 1)
    return x, None


def fold(
    x: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Any:
    """``col2im`` as a gather: each output pixel sums the few patch entries that land on it."""
    axes = list(zip(*(_each(v, 2) for v in (output_size, kernel_size, dilation, padding, stride))))
    if not x.is_floating_point() or not all(isinstance(n, int) for axis in axes for n in axis):
        return NotImplemented
    batch = x.shape[:-2]
    rows, columns = ((size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, d, p, s in axes)
    (_, height, *_), (_, width, *_) = axes
    x = (
        x.reshape(-1, height, width, rows, columns)
        .transpose(2, 3)
        .reshape(-1, height * rows, width * columns)
    )
    for dim, patches, (size, k, d, p, s) in zip((1, 2), (rows, columns), axes):
        landing: list[list[int]] = [[] for _ in range(size)]
        for entry in range(k * patches):
            pixel = entry // patches * d + entry % patches * s - p
            if 0 <= pixel < size:
                landing[pixel].append(entry)
        depth = max(1, *map(len, landing))
        zero = k * patches  # the entry that the padding below adds
        index = [entry for entries in landing for entry in entries + [zero] * (depth - len(entries))]
        x = _pad(x, (0, 0), (int(dim == 1), int(dim == 2)), 0.0)
        x = (
            x.index_select(dim, torch.tensor(index, device=x.device))
            .unflatten(dim, (size, depth))
            .sum(dim + 1)
        )
    return x.reshape(*batch, -1, *x.shape[1:])
