"""Batch normalisation by the batch's own statistics, or with parameters that the input's type can't hold."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Value, rank

aten = torch.ops.aten

#: float16 holds a smaller epsilon to less than two digits, or as 0.
MIN_HALF_EPSILON = 5e-6


def _normalise(
    net: Layers, x: Value, weight: Value, bias: Value, mean: Value, variance: Value, eps: float
) -> tuple[Value, Value, Value]:
    """The result, and each channel's mean and inverse deviation, which are the batch's if none are given."""
    x, ndim = net.tensor(x, torch.float32), rank(x)
    others = [dim for dim in range(ndim) if dim != 1]

    def by_channel(values: Value) -> Value:
        return net.along(net.tensor(values, torch.float32), 1, ndim)

    mean = net.reduce("AVG", x, others) if mean is None else mean
    centred = net.sub(x, by_channel(mean))
    variance = net.reduce("AVG", net.mul(centred, centred), others) if variance is None else variance
    inverse = net.div(1, net.unary("SQRT", net.binary("SUM", variance, eps, torch.float32)))
    result = net.mul(centred, by_channel(inverse if weight is None else net.mul(inverse, weight)))
    return result if bias is None else net.add(result, by_channel(bias)), mean, inverse


@converter(aten._native_batch_norm_legit.no_stats)
def without_statistics(net: Layers, x: Value, weight: Value, bias: Value, *rest: Any) -> Any:
    return _normalise(net, x, weight, bias, None, None, eps=rest[-1])


def _keeps_none(node: fx.Node, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *_: Any) -> bool:
    return mean is None and variance is None


@converter(aten.native_batch_norm.default, aten.batch_norm.default, when=_keeps_none)
def batch_norm(net: Layers, x: Value, weight: Value, bias: Value, *rest: Any) -> Any:
    results = _normalise(net, x, weight, bias, None, None, eps=rest[4])
    return results[0] if net.node.target is aten.batch_norm.default else results


def _mixes_types(node: fx.Node, x: Tensor, *rest: Any) -> bool:
    """Torch-TensorRT makes a missing weight or bias float32, and folds the statistics in their own type."""
    reads_first = all(user.args[1:] == (0,) for user in node.users)
    is_mixed = any(getattr(tensor, "dtype", torch.float32) != x.dtype for tensor in rest[:4])
    return reads_first and (is_mixed or (x.dtype == torch.float16 and 0 < rest[-1] < MIN_HALF_EPSILON))


@converter(aten._native_batch_norm_legit_no_training.default, when=_mixes_types)
def with_statistics(
    net: Layers, x: Value, weight: Value, bias: Value, mean: Value, var: Value, *rest: Any
) -> Any:
    return _normalise(net, x, weight, bias, mean, var, eps=rest[-1])[0], None, None
