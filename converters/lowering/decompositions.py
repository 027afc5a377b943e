"""Corrections to Torch-TensorRT's lowering table, where it changes a value or fails on valid input."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtsplit.converters.healing.rules.builtin import attention
from trtsplit.converters.healing.rules.indexing import write_slice
from trtsplit.converters.healing.sandbox import composite_kernel, mutates
from trtsplit.converters.lowering.fourier import istft
from trtsplit.partitioners.plan import EDITION

__all__ = ["corrected"]

aten = torch.ops.aten
Decomposition = Callable[..., Any]


def corrected(table: dict[Any, Decomposition], edition: int = EDITION) -> dict[Any, Decomposition]:
    """A copy of a ``get_decompositions()`` table that keeps eager's values. An older ``edition`` gets its own."""
    # Export functionalises in-place ops before it looks here. Other tracers would get a silu_ that
    # doesn't write.
    fixed = {
        op: _REPLACED.get(op, fn)
        for op, fn in table.items()
        if op not in _DROPPED and not (mutates(op) and fn.__module__.startswith("torch_tensorrt"))
    }
    fixed = {**_ADDED, **fixed}
    if edition > 1:
        fixed[aten.istft.default] = istft
        fixed = {op: fn for op, fn in fixed.items() if op not in _DROPPED_SINCE_2}
    for op, guard in (_GUARDED if edition == 1 else _GUARDED | _GUARDED_SINCE_2).items():
        if op in fixed:
            fixed[op] = guard(fixed[op])
    return fixed


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Stock takes log(softmax(x)), which is -inf wherever the softmax underflows."""
    dtype = torch.float32 if half_to_float else x.dtype
    if statically_known_true(x.numel() == 0):
        return x.to(dtype, copy=True)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    shifted = x - x.amax(dim, keepdim=True)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(dtype)


def _var(x: Tensor, dims: Sequence[int] | None, correction: float | None = 1, **_: Any) -> Tensor:
    """Stock raises when no degree of freedom is left, fixes dynamic sizes, and mistreats complex numbers."""
    dims = list(dims or range(x.ndim))
    count = math.prod(x.shape[dim] for dim in dims)
    correction = 1 if correction is None else correction
    deviation = x - x.mean(dims, keepdim=True)
    deviation = deviation.abs() if x.is_complex() else deviation
    total = (deviation * deviation).sum(dims)
    if isinstance(count, int):
        return total / max(count - correction, 0)
    return total / (torch.scalar_tensor(count, dtype=total.dtype, device=x.device) - correction).clamp(min=0)


def _select_scatter(x: Tensor, src: Tensor, dim: int, index: int) -> Any:
    """Stock turns index -1 into the empty slice -1:0."""
    if statically_known_true(index < 0):
        index = index + x.shape[dim]
    elif not statically_known_true(index >= 0):
        return NotImplemented
    dim %= x.ndim
    return torch.slice_scatter(x, src.to(x.dtype).unsqueeze(dim), dim, index, index + 1)


def _copy(x: Tensor, src: Tensor, non_blocking: bool = False) -> Any:
    """Spell out the broadcast in ``x[i] = 5``. The converter returns ``src`` in the shape that it came in."""
    if src.ndim == x.ndim and all(statically_known_true(a == b) for a, b in zip(src.shape, x.shape)):
        return NotImplemented
    return aten.copy.default(x, src.expand(x.shape), non_blocking)


def _slice_scatter(
    x: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """Close the open end in ``x[1:] = y``. The converter tries to count up to it."""
    size = x.shape[dim]
    if isinstance(size, int) and isinstance(end, int) and end > size:
        return aten.slice_scatter.default(x, src, dim, start, size, step)
    if not isinstance(size, int) and (end is None or statically_known_true(end >= sys.maxsize)):
        return write_slice(x, src, dim, start, end, step)
    return NotImplemented


def _empty_permuted(size: Sequence[int], physical_layout: Sequence[int], **options: Any) -> Tensor:
    """Stock puts the tensor on the default GPU, whatever device was asked for."""
    order = list(physical_layout)
    stored = torch.empty([size[dim] for dim in order], **options)
    return stored.permute([order.index(dim) for dim in range(len(order))])


def _empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Any:
    """Stock loses the dtype and the device, and allocates too little when the strides leave gaps."""
    order: list[int] = []
    while len(order) < len(size):
        step = math.prod(size[dim] for dim in order)
        left = [dim for dim in reversed(range(len(size))) if dim not in order]
        fits = [dim for dim in left if statically_known_true(size[dim] == 1)]
        fits += [dim for dim in left if statically_known_true(stride[dim] == step)]
        if not fits:
            return NotImplemented
        order.insert(0, fits[0])
    return _empty_permuted(size, order, **options)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Under ``decompose_attention``, stock gives NaN for a fully masked row and ignores dropout."""
    return attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _instance_norm(stock: Decomposition) -> Decomposition:
    """Stock forgets to update the running statistics."""

    def decompose(
        x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, from_input: bool, *rest: Any
    ) -> Any:
        updates = from_input and (mean is not None or var is not None)
        chosen = composite_kernel(aten.instance_norm.default) if updates else stock
        return chosen(x, weight, bias, mean, var, from_input, *rest)

    return decompose


def _masked_scatter(stock: Decomposition) -> Decomposition:
    """Stock always reads the source's first element, and an empty source has none."""

    def decompose(x: Tensor, mask: Tensor, source: Tensor) -> Any:
        if not statically_known_true(source.numel() > 0):
            source = torch.cat([source.flatten(), source.new_zeros(1)])
        return stock(x, mask, source)

    return decompose


def _index_fill(stock: Decomposition) -> Decomposition:
    """Stock hands the indices to ``index_copy``, which takes no negative ones."""

    def decompose(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
        return stock(x, dim, torch.where(index < 0, index + (x.shape[dim] if x.ndim else 1), index), value)

    return decompose


def _counted_forward(inner: Decomposition) -> Decomposition:
    """The pass that lowers a ``slice_scatter`` with dynamic bounds takes no negative ``dim`` or start."""

    def decompose(
        x: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
    ) -> Any:
        is_dynamic = any(isinstance(n, torch.SymInt) for n in (start, end, step))
        if is_dynamic and start is not None and statically_known_true(start < 0):
            first = torch.sym_max(start + x.shape[dim], 0)
            return x.index_copy(
                dim, torch.arange(src.shape[dim], device=x.device) * step + first, src.to(x.dtype)
            )
        if is_dynamic and dim < 0:
            return aten.slice_scatter.default(x, src, dim + x.ndim, start, end, step)
        return inner(x, src, dim, start, end, step)

    return decompose


def _unfold_backward(stock: Decomposition) -> Decomposition:
    """Stock takes a few ops for each point of a frame. Along the last dimension we have a converter."""

    def decompose(x: Tensor, sizes: Sequence[int], dim: int, size: int, step: int) -> Any:
        is_last = bool(sizes) and dim in (-1, len(sizes) - 1)
        return NotImplemented if is_last else stock(x, sizes, dim, size, step)

    return decompose


_REPLACED: dict[Any, Decomposition] = {
    aten._log_softmax.default: _log_softmax,
    torch.ops.prims.var.default: _var,
    aten.select_scatter.default: _select_scatter,
    aten.empty_permuted.default: _empty_permuted,
    aten.empty_strided.default: _empty_strided,
    aten.scaled_dot_product_attention.default: _attention,
}
_ADDED: dict[Any, Decomposition] = {aten.copy.default: _copy, aten.slice_scatter.default: _slice_scatter}
_GUARDED = {aten.instance_norm.default: _instance_norm, aten.masked_scatter.default: _masked_scatter}
_GUARDED_SINCE_2 = {
    aten.unfold_backward.default: _unfold_backward,
    aten.index_fill.int_Scalar: _index_fill,
    aten.index_fill.int_Tensor: _index_fill,
    aten.slice_scatter.default: _counted_forward,
}
_DROPPED = {
    # Unrolled into several ops per index, which fixes dynamic sizes. They fail when src is larger than index
    # or without include_self, and "mean" truncates floats and miscounts. Healing has a rule for both.
    aten.scatter_add.default,
    aten.scatter_reduce.two,
    # Correct, but it becomes an accumulating index_put, which is much harder to heal than col2im itself.
    aten.col2im.default,
    # The faults of stock's attention, and None for every result but the first. Each has a converter.
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
}
# These become as_strided, which depends on memory layout and converts for static shapes only.
_DROPPED_SINCE_2 = {aten.unfold.default, aten.unfold_copy.default}
