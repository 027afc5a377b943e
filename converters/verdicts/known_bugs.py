"""Calls that Torch-TensorRT's built-in converters accept but get wrong. Each check says how, or None."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtsplit.converters.layers.products import PRODUCTS
from trtsplit.converters.layers.windows import RESIZES
from trtsplit.partitioners.analysis.op_traits import traits_of

aten = torch.ops.aten
Check = Callable[[fx.Node], str | None]


def check_for(op: Any, healing: bool, own_converters: bool) -> Check | None:
    """The check for a call of ``op`` that none of our converters has taken.

    Without ``own_converters`` the list is that of edition 1, whose Plans depend on it. ``healing`` then adds
    a fault too rare to be worth an engine break, since a rewrite avoids it.
    """
    if own_converters:
        return _LEFT_OVER.get(op)
    if op in _CHECKS:
        return _CHECKS[op]
    if op is aten.where.self:
        return _narrows_int64 if healing else None
    traits = traits_of(op)
    casts_first = op in (aten.div.Tensor, aten.div.Scalar, operator.truediv)
    return _truncates_scalar if (traits.pointwise or traits.arithmetic) and not casts_first else None


def _value(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, fx.Node) else None


def _truncates_scalar(node: fx.Node) -> str | None:
    for scalar in (*node.args, *node.kwargs.values()) if node.kwargs else node.args:
        if type(scalar) is float and not scalar.is_integer():
            for value in map(_value, node.all_input_nodes):
                if isinstance(value, torch.SymInt) or getattr(value, "dtype", None) in (
                    torch.int32,
                    torch.int64,
                ):
                    return (
                        f"its converter rounds the scalar {scalar} to the integer type of the other operand"
                    )
    return None


def _narrows_int64(node: fx.Node) -> str | None:
    wide = getattr(node.meta.get("val"), "dtype", None) == torch.int64
    return "its converter narrows int64 to int32" if wide else None


def _reduces_in_float(node: fx.Node) -> str | None:
    whole = getattr(_value(node.args[0]), "dtype", None) == torch.int32
    return "its converter rounds int32 through float32" if whole else None


def _sorts_vector(node: fx.Node) -> str | None:
    rank = getattr(_value(node.args[0]), "ndim", 2)
    return "TensorRT can't sort a tensor of rank below 2" if rank < 2 else None


def _misaligns_causal_mask(node: fx.Node) -> str | None:
    at = 5 if node.target is aten.scaled_dot_product_attention.default else 6
    causal = node.args[at] if len(node.args) > at else node.kwargs.get("is_causal", False)
    query, key = map(_value, node.args[:2])
    if causal and query is not None and not statically_known_true(query.size(-2) == key.size(-2)):
        return "its converter aligns the causal mask differently when query and key lengths differ"
    return None


def _misplaces_samples(node: fx.Node) -> str | None:
    factors: Any = node.args[-1] or ()
    if any(not isinstance(factor, int | float) or factor % 1 for factor in factors):
        return "its converter can't apply this scale factor to a dynamic size as eager does"
    return None


def _miscounts(node: fx.Node) -> str | None:
    is_fractional = any(type(arg) is float or isinstance(_value(arg), torch.SymFloat) for arg in node.args)
    return (
        "its converter may miscount a dynamic range with a fractional bound or step"
        if is_fractional
        else None
    )


def _divides_floats(node: fx.Node) -> str | None:
    is_float = isinstance(node.meta.get("val"), torch.SymFloat)
    return "Python divides these numbers in float64, which TensorRT lacks" if is_float else None


def _attends_without_heads(node: fx.Node) -> str | None:
    return "TensorRT's attention takes only rank 4" if getattr(_value(node.args[0]), "ndim", 4) == 3 else None


def _multiplies_integers(node: fx.Node) -> str | None:
    is_whole = getattr(node.meta.get("val"), "dtype", None) in (torch.int32, torch.int64)
    return "TensorRT has no matrix product of integers" if is_whole else None


def _skips_slices(node: fx.Node) -> str | None:
    indices: Any = node.args[1]
    return "its converter ignores the slices among the indices" if None in indices else None


_LEFT_OVER: dict[Any, Check] = {
    aten.sort.default: _sorts_vector,
    aten.topk.default: _sorts_vector,
    aten._scaled_dot_product_efficient_attention.default: _misaligns_causal_mask,
    aten._scaled_dot_product_cudnn_attention.default: _misaligns_causal_mask,
    aten.scaled_dot_product_attention.default: _attends_without_heads,
    aten.arange.start_step: _miscounts,
    operator.floordiv: _divides_floats,
    operator.mod: _divides_floats,
    aten.index_put.default: _skips_slices,
    **dict.fromkeys(RESIZES, _misplaces_samples),
    **dict.fromkeys((*PRODUCTS, aten.addmm.default), _multiplies_integers),
}
_CHECKS: dict[Any, Check] = {
    aten.amax.default: _reduces_in_float,
    aten.amin.default: _reduces_in_float,
    aten.sort.default: _sorts_vector,
    aten.topk.default: _sorts_vector,
    aten.scaled_dot_product_attention.default: _misaligns_causal_mask,
}
