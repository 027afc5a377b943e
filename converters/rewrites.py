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

from trtsplit.converters import rewrite_pooling as pooling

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
        aten.col2im.default: ("fold", pooling.fold),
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
