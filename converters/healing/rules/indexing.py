"""Sorting, counting, scans and scatters, from the comparisons and reductions that TensorRT has.

Integers never pass through ``where`` or ``amax`` here: those converters narrow them to 32 bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

MAX_COMPARISONS = 1 << 24
"""The most elements in a table that compares every value with every slot."""
FEW = 8
"""With this few values for each slot, the table is a small multiple of the data and needs no other limit."""


def _affordable(choices: int, others: int) -> bool:
    return statically_known_true(choices <= FEW) or statically_known_true(choices * others <= MAX_COMPARISONS)


def as_one_row(op: Any, x: Tensor, *args: Any) -> Any:
    """``sort`` or ``topk`` of a vector. TensorRT's TopK layer needs two dimensions."""
    if x.ndim != 1:
        return NotImplemented
    at = 0 if op is aten.sort.default else 1  # where `dim` stands among the arguments
    return tuple(result.squeeze(0) for result in op(x.unsqueeze(0), *args[:at], 1, *args[at + 1 :]))


def extreme(
    value: Callable[..., Tensor], index: Callable[..., Tensor], x: Tensor, dim: int, keep: bool
) -> Any:
    """``max`` or ``min`` along a dimension. Their converter refuses when the indices are read."""
    if not x.is_floating_point() or x.ndim == 0:
        return NotImplemented
    return value(x, dim, keep), index(x, dim, keep)


def running_extreme(pick: Callable[..., Tensor], x: Tensor, dim: int) -> Any:
    """The values of ``cummax`` or ``cummin``, in log2(n) steps that each double the reach."""
    if x.ndim == 0 or x.dtype == torch.bool or not isinstance(size := x.shape[dim], int):
        return NotImplemented
    for step in range(max(size - 1, 0).bit_length()):
        reach = 1 << step
        x = pick(x, torch.cat([x.narrow(dim, 0, reach), x.narrow(dim, 0, size - reach)], dim))
    return x, None


def histogram(x: Tensor, bins: int, low: float, high: float) -> Any:
    """``histc`` over a given range: compare each value's bin with every bin."""
    # Below float32, PyTorch's CPU and GPU kernels round a value's position differently.
    exact = x.dtype in (torch.float32, torch.float64, torch.int32, torch.int64)
    if not exact or not low < high or not _affordable(bins, x.numel()):
        return NotImplemented
    values = x.reshape(-1, 1)
    if x.is_floating_point():
        first, last = (torch.full((), n, dtype=x.dtype, device=x.device) for n in (low, high))
        position = ((values - first) * bins / (last - first)).floor()
    elif low == int(low) and high == int(high):
        low, high = int(low), int(high)
        position = torch.div((values.long() - low) * bins, high - low, rounding_mode="floor")
    else:
        return NotImplemented
    slots = torch.arange(bins, dtype=position.dtype, device=x.device)
    inside = torch.logical_and(values >= low, values <= high)
    hits = torch.logical_and(position.clamp(max=bins - 1) == slots, inside)
    return hits.to(x.dtype).sum(0, dtype=x.dtype)


def search(
    edges: Tensor, x: Tensor, *, out_int32: bool, right: bool, side: str | None = None, sorter: Any = None
) -> Any:
    """``searchsorted``: count the edges that come before each value. NaN comes after them all."""
    if sorter is not None or not _affordable(edges.shape[-1], x.numel()):
        return NotImplemented
    common = torch.result_type(edges, x)
    edges, x = edges.to(common), x.to(common).unsqueeze(-1)
    if edges.ndim > 1:
        edges = edges.unsqueeze(-2)
    after = edges > x if right or side == "right" else edges >= x
    dtype = torch.int32 if out_int32 else torch.int64
    return after.logical_not().to(dtype).sum(-1, dtype=dtype)


def bucketize(x: Tensor, edges: Tensor, **options: Any) -> Any:
    return search(edges, x, **options)


def gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    """A look-up in the flattened input. The converter for ``gather`` takes static shapes only."""
    if x.ndim == 0 or index.ndim != x.ndim:
        return NotImplemented
    offsets = []
    for axis in range(x.ndim):
        own = torch.arange(index.shape[axis], device=x.device).reshape(-1, *[1] * (x.ndim - 1 - axis))
        offsets.append((index.long() if axis == dim % x.ndim else own) * math.prod(x.shape[axis + 1 :]))
    flat = functools.reduce(torch.add, offsets).reshape(-1)
    return x.reshape(-1).index_select(0, flat).reshape(index.shape)


def concatenate(tensors: Sequence[Tensor], dim: int) -> Any:
    """``cat`` without the ``torch.tensor([])`` that starts many a key-value cache."""
    dtype = functools.reduce(torch.promote_types, (t.dtype for t in tensors))
    kept = [t.to(dtype) for t in tensors if t.ndim != 1 or not statically_known_true(t.shape[0] == 0)]
    if len(kept) in (0, len(tensors)):
        return NotImplemented
    return kept[0] if len(kept) == 1 else torch.cat(kept, dim)


def scatter_value(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """``scatter`` of a number, as that of a tensor. The converter makes the number a float64 and throws."""
    return x.scatter(dim, index, x.new_full(index.shape, value))


def write_slice(x: Tensor, src: Tensor, dim: int, start: Any, end: Any, step: int) -> Any:
    """``slice_scatter`` as a concatenation. Its converter throws on a dynamic bound."""
    if not statically_known_true(step == 1):
        return NotImplemented
    start = start or 0
    if statically_known_true(start < 0):
        start = torch.sym_max(start + x.shape[dim], 0)
    if not statically_known_true(start >= 0):
        return NotImplemented
    stop, pieces = start + src.shape[dim], [src.to(x.dtype)]
    if not statically_known_true(start == 0):
        pieces.insert(0, aten.slice(x, dim, 0, start))
    if not statically_known_true(stop >= x.shape[dim]):
        pieces.append(aten.slice(x, dim, stop, x.shape[dim]))
    return torch.cat(pieces, dim)


_REDUCTIONS: dict[str, tuple[float, Callable[..., Tensor], Callable[..., Tensor]]] = {
    "sum": (0.0, torch.sum, torch.add),
    "mean": (0.0, torch.sum, torch.add),
    "prod": (1.0, torch.prod, torch.mul),
    "amax": (-math.inf, torch.amax, torch.maximum),
    "amin": (math.inf, torch.amin, torch.minimum),
}


def _reduce_into(x: Tensor, dim: int, index: Tensor, src: Tensor, how: str, include_self: bool) -> Any:
    """Reduce ``src`` into the slots along ``dim`` that ``index``, which broadcasts to it, names."""
    count = src.shape[dim]
    if statically_known_true(count == 0):
        return x
    if how not in _REDUCTIONS or x.dtype == torch.bool or x.is_complex():
        return NotImplemented
    if not (_affordable(count, x.numel()) or _affordable(x.shape[dim], src.numel())):
        return NotImplemented
    slots = torch.arange(x.shape[dim], device=x.device).reshape(-1, *[1] * (x.ndim - dim))
    hits = index.long().unsqueeze(dim) == slots  # slots along dim, values along dim + 1
    src = src.unsqueeze(dim)
    if not x.is_floating_point():
        if how != "sum" or not include_self:
            return NotImplemented
        return x + (hits.to(x.dtype) * src).sum(dim + 1, dtype=x.dtype)

    # Selecting, where a product with the table would spread one infinity or NaN to every slot.
    neutral, reduce, combine = _REDUCTIONS[how]
    exact = torch.promote_types(x.dtype, torch.float32)
    own = x.to(exact)
    result = reduce(torch.where(hits, src.to(exact), own.new_full((), neutral)), dim + 1)
    arrivals = hits.to(exact).sum(dim + 1)
    if include_self:
        result = combine(own, result)
    if how == "mean":
        result = result / (arrivals + 1 if include_self else arrivals)
    return (result if include_self else torch.where(arrivals > 0, result, own)).to(x.dtype)


def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, how: str = "sum", *, include_self: bool = True
) -> Any:
    """``scatter_add`` and ``scatter_reduce``. TensorRT's scatter keeps only one of two colliding values."""
    if x.ndim == 0 or not x.ndim == index.ndim == src.ndim:
        return NotImplemented
    dim %= x.ndim
    for axis, size in enumerate(index.shape):
        if not statically_known_true(src.shape[axis] == size):
            src = src.narrow(axis, 0, size)
    short = [0 if axis == dim else x.shape[axis] - index.shape[axis] for axis in range(x.ndim)]
    if not all(statically_known_true(n == 0) for n in short):
        amounts = [n for missing in reversed(short) for n in (0, missing)]
        index, src = aten.constant_pad_nd(index, amounts, -1), aten.constant_pad_nd(src, amounts, 0)
    return _reduce_into(x, dim, index, src, how, include_self)


def accumulate(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulating: bool) -> Any:
    """An accumulating ``index_put`` with one index tensor, which is what ``index_add`` lowers to."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if not accumulating or len(given) != 1 or given[0][1].dtype not in (torch.int32, torch.int64):
        return NotImplemented
    dim, index = given[0]
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    if values.ndim > len(before) + index.ndim + len(after):
        return NotImplemented
    src = values.to(x.dtype).expand(*before, *index.shape, *after).reshape(*before, index.numel(), *after)
    index = index.long().reshape(*[1] * len(before), index.numel(), *[1] * len(after))
    return _reduce_into(x, dim, index + (index < 0).long() * x.shape[dim], src, "sum", True)
