"""Torch's decompositions are written in ``prims``, and converters read ``aten``. This maps them back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

aten, prims = torch.ops.aten, torch.ops.prims

# Prims don't promote or broadcast, so on their inputs the torch function of the same name is the same op.
_SAME_NAME = """
    abs acos acosh add amax amin asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor
    cat ceil cos cosh eq erf exp expm1 floor fmod ge gt le log log10 log1p log2 lt maximum minimum mul ne neg
    pow reciprocal remainder round rsqrt sign sin sinh sqrt squeeze sub tan tanh trunc where
"""


def _broadcast_in_dim(x: torch.Tensor, shape: Sequence[int], kept: Sequence[int]) -> torch.Tensor:
    for dim in range(len(shape)):
        if dim not in kept:
            x = x.unsqueeze(dim)
    return x.expand(shape)


def _div(a: Any, b: Any) -> torch.Tensor:
    floating = torch.result_type(a, b).is_floating_point
    return torch.div(a, b) if floating else torch.div(a, b, rounding_mode="trunc")


def _iota(length: int, *, start: int, step: int, dtype: torch.dtype, device: Any, **_: Any) -> torch.Tensor:
    return aten.arange.start_step(start, start + length * step, step, dtype=dtype, device=device)


def _split_dim(x: torch.Tensor, dim: int, outer: int) -> torch.Tensor:
    return x.unflatten(dim, (outer, x.shape[dim] // outer))


def _empty(size: Sequence[int], *_: Any, dtype: Any = None, device: Any = None, **__: Any) -> torch.Tensor:
    return torch.full(size, 0, dtype=dtype or torch.get_default_dtype(), device=device)


TO_ATEN: dict[Any, Callable[..., Any]] = {
    **{getattr(prims, name).default: getattr(torch, name) for name in _SAME_NAME.split()},
    prims.broadcast_in_dim.default: _broadcast_in_dim,
    prims.clone.default: lambda x, **_: x,
    prims.collapse_view.default: torch.flatten,
    prims.convert_element_type.default: lambda x, dtype: x.to(dtype),
    prims.div.default: _div,
    prims.erfc.default: torch.erfc,
    prims.exp2.default: torch.exp2,
    prims.iota.default: _iota,
    prims.isfinite.default: torch.isfinite,
    prims.reshape.default: torch.reshape,
    prims.rev.default: torch.flip,
    prims.split_dim.default: _split_dim,
    prims.sum.default: lambda x, dims, **_: torch.sum(x, dims, dtype=x.dtype) if dims else x,
    prims.transpose.default: torch.permute,
    prims.view_of.default: lambda x: x,
    # A replacement must not depend on its inputs' strides, or on what memory held before.
    aten.view.default: aten._reshape_copy.default,
    aten._unsafe_view.default: aten._reshape_copy.default,
    aten.alias.default: lambda x: x,
    aten.detach.default: lambda x: x,
    aten.empty.memory_format: _empty,
    aten.empty_permuted.default: _empty,
    aten.empty_strided.default: _empty,
}
