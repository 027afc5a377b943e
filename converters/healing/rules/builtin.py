"""The built-in rewrite rules.

A rule takes all of an op's arguments and returns its result or NotImplemented. Of several results, those
that it can't compute are None.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trtsplit.common.quantized_ops import DEQUANTIZE, dequantized
from trtsplit.converters.healing.rules import indexing, pooling
from trtsplit.converters.healing.rules.prims import TO_ATEN

aten = torch.ops.aten


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Any:
    """Two matrix products and a softmax, in float32 at least. A fully masked row gives zeros."""
    if dropout_p or (scale is None and not isinstance(query.shape[-1], int)):
        return NotImplemented
    dtype, exact = query.dtype, torch.promote_types(query.dtype, torch.float32)
    query, key, value = query.to(exact), key.to(exact), value.to(exact)
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-1, -2)

    zero, blocked = (torch.full((), n, dtype=exact, device=query.device) for n in (0.0, -math.inf))
    bias = mask
    if mask is not None:
        bias = torch.where(mask, zero, blocked) if mask.dtype == torch.bool else mask.to(exact)
    if is_causal:
        rows, columns = (torch.arange(n, device=query.device) for n in scores.shape[-2:])
        bias = torch.where(rows.unsqueeze(1) >= columns, zero if bias is None else bias, blocked)
    if bias is None:
        return (scores.softmax(-1) @ value).to(dtype)
    if mask is None:  # a causal row always sees the first key
        return ((scores + bias).softmax(-1) @ value).to(dtype)
    # Dead rows are found from the mask alone, which leaves the pattern that TensorRT fuses intact.
    alive = (bias != blocked).to(exact).amax(-1, keepdim=True)
    weights = (scores + torch.where(alive > 0, bias, zero)).softmax(-1)
    return (weights @ value * alive).to(dtype)


def _cpu_attention(
    q: Tensor, k: Tensor, v: Tensor, p: float, causal: bool, *, attn_mask: Any, scale: Any
) -> Any:
    grouped = bool(q.shape[-3] != k.shape[-3])
    return _first(attention)(q, k, v, attn_mask, p, causal, scale=scale, enable_gqa=grouped)


def floor_divide(x: Tensor, y: Tensor | float) -> Tensor:
    """The same division with both operands as tensors of the result's type."""
    dtype = torch.result_type(x, y)
    # A scalar keeps more digits than a half-precision tensor would give it.
    exact = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    y = y.to(exact) if isinstance(y, Tensor) else torch.scalar_tensor(y, dtype=exact, device=x.device)
    return torch.div(x.to(exact), y, rounding_mode="floor").to(dtype)


def _copy_in_place(x: Tensor, *, dtype: torch.dtype | None, device: torch.device | None, **_: Any) -> Any:
    """A ``to`` that names no dtype and stays on its device. The converter insists on a dtype."""
    return x if dtype is None and device in (None, x.device) else NotImplemented


def _select_integers(condition: Tensor, a: Tensor, b: Tensor) -> Any:
    """``where`` by arithmetic, for the 64-bit integers that its converter would narrow."""
    if torch.result_type(a, b) != torch.int64:
        return NotImplemented
    return condition.long() * a.long() + condition.logical_not().long() * b.long()


def _squeeze(x: Tensor) -> Tensor:
    """Name the dimensions, since the converter throws if a dynamic one is among them."""
    ones = [dim for dim, size in enumerate(x.shape) if isinstance(size, int) and size == 1]
    return x.squeeze(ones) if ones else x


def _log1p(x: Tensor) -> Any:
    """log(1 + x), less what rounding 1 + x added. The converter takes static shapes only."""
    if not x.is_floating_point():
        return NotImplemented
    exact = x.to(torch.promote_types(x.dtype, torch.float32))
    total = exact + 1
    log = total.log()
    return torch.where(exact.abs() < 0.5, log - (total - 1 - exact) / total, log).to(x.dtype)


def _ignoring_nan(pick: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    """``fmax`` or ``fmin``."""
    dtype = torch.result_type(a, b)
    a, b = a.to(dtype), b.to(dtype)
    if not dtype.is_floating_point:
        return pick(a, b)
    return torch.where(a.isnan(), b, torch.where(b.isnan(), a, pick(a, b)))


def _first(rule: Callable[..., Any]) -> Callable[..., Any]:
    """``rule`` for an op that has a second result besides."""

    def paired(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        return result if result is NotImplemented else (result, None)

    return paired


def _table() -> dict[Any, tuple[str, Callable[..., Any]]]:
    rules: dict[Any, tuple[str, Callable[..., Any]]] = {
        aten.scaled_dot_product_attention.default: ("attention", attention),
        aten._scaled_dot_product_flash_attention_for_cpu.default: ("attention", _cpu_attention),
        DEQUANTIZE: ("dequantize", dequantized),
        aten.col2im.default: ("fold", pooling.fold),
        aten.floor_divide.default: ("floor_divide", floor_divide),
        aten.floor_divide.Scalar: ("floor_divide", floor_divide),
        aten._to_copy.default: ("copy", _copy_in_place),
        aten.where.self: ("select", _select_integers),
        aten.empty.memory_format: ("zeros", TO_ATEN[aten.empty.memory_format]),
        aten.squeeze.default: ("squeeze", _squeeze),
        aten.log1p.default: ("log1p", _log1p),
        aten.fmax.default: ("fmax", functools.partial(_ignoring_nan, torch.maximum)),
        aten.fmin.default: ("fmin", functools.partial(_ignoring_nan, torch.minimum)),
        aten.sort.default: ("one_row", functools.partial(indexing.as_one_row, aten.sort.default)),
        aten.topk.default: ("one_row", functools.partial(indexing.as_one_row, aten.topk.default)),
        aten.max.dim: ("extreme", functools.partial(indexing.extreme, torch.amax, torch.argmax)),
        aten.min.dim: ("extreme", functools.partial(indexing.extreme, torch.amin, torch.argmin)),
        aten.cummax.default: ("scan", functools.partial(indexing.running_extreme, torch.maximum)),
        aten.cummin.default: ("scan", functools.partial(indexing.running_extreme, torch.minimum)),
        aten.histc.default: ("histogram", indexing.histogram),
        aten.searchsorted.Tensor: ("search", indexing.search),
        aten.bucketize.Tensor: ("search", indexing.bucketize),
        aten.gather.default: ("gather", indexing.gather),
        aten.cat.default: ("cat", indexing.concatenate),
        aten.slice_scatter.default: ("write_slice", indexing.write_slice),
        aten.scatter.value: ("scatter_value", indexing.scatter_value),
        aten.scatter_add.default: ("scatter", indexing.scatter_reduce),
        aten.scatter_reduce.two: ("scatter", indexing.scatter_reduce),
        aten.index_put.default: ("scatter", indexing.accumulate),
        aten._unsafe_index_put.default: ("scatter", indexing.accumulate),
    }
    for rank in (1, 2, 3):
        average, maximum = (functools.partial(rule, rank) for rule in (pooling.avg_pool, pooling.max_pool))
        rules[getattr(aten, f"avg_pool{rank}d").default] = ("avg_pool", average)
        rules[getattr(aten, f"max_pool{rank}d").default] = ("max_pool", maximum)
        rules[getattr(aten, f"max_pool{rank}d_with_indices").default] = ("max_pool", _first(maximum))
        adaptive = functools.partial(pooling.adaptive_max_pool, rank)
        rules[getattr(aten, f"adaptive_max_pool{rank}d").default] = ("adaptive_max_pool", adaptive)
    return rules


RULES = _table()
"""Op to (the name that the Plan shows, the rule)."""
