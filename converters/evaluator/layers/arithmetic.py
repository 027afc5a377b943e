"""Layers that work element by element, reduce, or make values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trtsplit.converters.evaluator.errors import NotChecked
from trtsplit.converters.evaluator.steps import HELD_AS, Step
from trtsplit.converters.evaluator.values import (
    Value,
    along,
    axes_of,
    layer,
    lowest,
    partly,
    require,
    require_broadcast,
    wide,
)

_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "PROD": torch.mul,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "SUB": torch.sub,
    "DIV": torch.div,
    "POW": torch.pow,
    "FLOOR_DIV": lambda a, b: (wide(a) / wide(b)).floor().to(a.dtype),
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "XOR": torch.logical_xor,
    "EQUAL": torch.eq,
    "GREATER": torch.gt,
    "LESS": torch.lt,
}
_UNARY_NAMES = {"RECIP": "reciprocal", "NOT": "logical_not"}  # the others have torch's names
_ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "RELU": lambda x, a, b: x.clamp(min=0),
    "SIGMOID": lambda x, a, b: x.sigmoid(),
    "TANH": lambda x, a, b: x.tanh(),
    "LEAKY_RELU": lambda x, a, b: torch.where(x >= 0, x, a * x),
    "ELU": lambda x, a, b: torch.where(x >= 0, x, a * x.expm1()),
    "SELU": lambda x, a, b: b * torch.where(x > 0, x, a * x.expm1()),
    "SOFTSIGN": lambda x, a, b: x / (1 + x.abs()),
    "SOFTPLUS": lambda x, a, b: a * torch.logaddexp(b * x, x.new_zeros(())),
    "CLIP": lambda x, a, b: x.double().clamp(max=b).clamp(min=a),
    "HARD_SIGMOID": lambda x, a, b: (a * x + b).clamp(0, 1),
    "SCALED_TANH": lambda x, a, b: a * (b * x).tanh(),
    "THRESHOLDED_RELU": lambda x, a, b: torch.where(x <= a, 0, x),
    "GELU_ERF": lambda x, a, b: F.gelu(x),
    "GELU_TANH": lambda x, a, b: F.gelu(x, approximate="tanh"),
}


@layer("CONSTANT")
def constant(step: Step) -> Tensor:
    weights = step.weights("weights")
    return (weights if weights.numel() else weights.to(step.dtype)).reshape(tuple(step.layer.shape))


@layer("FILL", data=(1, 2), spread="all")
def fill(
    step: Step, shape: Tensor | None = None, start: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    sizes = list(step.layer.shape) if shape is None else shape.tolist()
    require(min(sizes, default=0) >= 0, f"it is asked for the shape {sizes}")
    exact = torch.float64 if step.dtype.is_floating_point else torch.int64
    start = torch.tensor(step.layer.alpha, dtype=exact) if start is None else start
    steps = torch.tensor([step.layer.beta], dtype=exact) if steps is None else steps
    require(steps.numel() == len(sizes), f"it has {steps.numel()} step(s) for the shape {sizes}")
    result = start.to(exact).reshape(()).expand(sizes)
    for axis, delta in enumerate(steps.to(exact).flatten()):
        result = result + along(torch.arange(sizes[axis]) * delta, axis, len(sizes))
    return result.to(step.dtype)


@layer("ELEMENTWISE", spread="element")
def elementwise(step: Step, a: Tensor, b: Tensor) -> Tensor | Value:
    op = step.layer.op.name
    require_broadcast(a.shape, b.shape)
    require(a.dtype == b.dtype or op == "POW", f"its inputs are {a.dtype} and {b.dtype}")
    if op in ("DIV", "FLOOR_DIV") and not a.is_floating_point():
        bad = (b == 0) | ((b == -1) & (a == lowest(a.dtype)))
        quotient = torch.div(a, torch.where(bad, 1, b), rounding_mode="trunc" if op == "DIV" else "floor")
        return partly(quotient, bad, "an integer division by zero, or one that overflows")
    if op == "POW" and not a.is_floating_point():
        return partly(a.pow(b.clamp(min=0)).to(a.dtype), b < 0, "an integer to a negative power")
    return _BINARY[op](a, b)


@layer("UNARY", spread="element")
def unary(step: Step, x: Tensor) -> Tensor:
    op = step.layer.op.name
    return getattr(torch, _UNARY_NAMES.get(op, op.lower()))(x)


@layer("ACTIVATION", spread="element")
def activation(step: Step, x: Tensor) -> Tensor:
    return _ACTIVATIONS[step.layer.type.name](wide(x), step.layer.alpha, step.layer.beta).to(x.dtype)


@layer("PARAMETRIC_RELU", spread="element")
def parametric_relu(step: Step, x: Tensor, slopes: Tensor) -> Tensor:
    require_broadcast(x.shape, slopes.shape)
    return torch.where(x >= 0, x, x * slopes)


@layer("SELECT", spread="element")
def select(step: Step, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    require_broadcast(condition.shape, then.shape, otherwise.shape)
    return torch.where(condition, then, otherwise)


@layer("CAST", "IDENTITY", spread="element")
def cast(step: Step, x: Tensor) -> Tensor | Value:
    source, target = step.inputs[0].dtype.name, step.outputs[0].dtype.name  # type: ignore[union-attr]
    if source != target and target in ("FP8", "FP4", "INT4", "E8M0"):
        raise NotChecked(f"a cast to {target} has no documented meaning")
    dtype = HELD_AS[target]
    if not x.is_floating_point() or dtype.is_floating_point or dtype == torch.bool:
        return x.to(dtype)
    whole, limits = x.double().trunc(), torch.iinfo(dtype)
    fits = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
    return partly(torch.where(fits, whole, 0).to(dtype), ~fits, f"a cast of a value that {dtype} can't hold")


@layer("SCALE", spread="element")
def scale(step: Step, x: Tensor) -> Tensor:
    mode, axis, result = step.layer.mode.name, step.layer.channel_axis, wide(x)
    for field, combine in (("scale", torch.mul), ("shift", torch.add), ("power", torch.pow)):
        if (weights := wide(step.weights(field))).numel():
            shaped = (
                weights.reshape(x.shape[axis:]) if mode == "ELEMENTWISE" else along(weights, axis, x.ndim)
            )
            result = combine(result, shaped)
    return result.to(x.dtype)


@layer("REDUCE")
def reduce(step: Step, x: Tensor) -> Tensor:
    op, axes = step.layer.op.name, axes_of(step.layer.axes)
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    rows = wide(x).movedim(axes, list(range(len(kept), x.ndim))).reshape(*kept, count)
    if op in ("MAX", "MIN") and not count:  # a reduction of nothing gives the operation's identity
        least = lowest(x.dtype)
        result = rows.new_full(kept, least if op == "MAX" else -least - 1)
    elif op == "AVG" and not x.is_floating_point():
        result = torch.div(rows.sum(-1), max(count, 1), rounding_mode="trunc")
    else:
        method = {"SUM": "sum", "PROD": "prod", "MAX": "amax", "MIN": "amin", "AVG": "mean"}[op]
        result = getattr(rows, method)(-1)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return result.to(x.dtype).reshape(shape if step.layer.keep_dims else kept)


@layer("CUMULATIVE", data=(0,))
def cumulative(step: Step, x: Tensor, axis: Tensor) -> Tensor:
    if step.layer.op.name != "SUM":
        raise NotChecked(f"the operation {step.layer.op.name} is unknown")
    rows = wide(x).movedim(int(axis), -1)
    sums = (rows.flip(-1) if step.layer.reverse else rows).cumsum(-1)
    if step.layer.exclusive:
        sums = F.pad(sums, (1, 0))[..., :-1]
    return (sums.flip(-1) if step.layer.reverse else sums).movedim(-1, int(axis)).to(x.dtype)


@layer("TOPK", data=(0,), spread="all")
def topk(step: Step, x: Tensor, k: Tensor | None = None) -> list[Any]:
    """Among equal values the earliest comes first here. An engine may choose another."""
    (axis,), count = axes_of(step.layer.axes), step.layer.k if k is None else int(k)
    require(0 <= count <= min(x.shape[axis], 3840), f"it is asked for {count} of {x.shape[axis]} elements")
    largest = step.layer.op.name == "MAX"
    if count == 1:
        values, indices = x.max(axis, keepdim=True) if largest else x.min(axis, keepdim=True)
    else:
        values, indices = (
            t.narrow(axis, 0, count) for t in x.sort(stable=True, dim=axis, descending=largest)
        )
    return [values, indices.to(HELD_AS[step.outputs[1].dtype.name])]


@layer("SOFTMAX")
def softmax(step: Step, x: Tensor) -> Tensor:
    (axis,) = axes_of(step.layer.axes)
    return wide(x).softmax(axis).to(x.dtype)


@layer("NORMALIZATION")
def normalization(step: Step, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    axes, groups, rows = axes_of(step.layer.axes), step.layer.num_groups, wide(x)
    if not x.numel():
        return x
    if groups > 1:  # the channels of a group are normalized together
        require(x.shape[1] % groups == 0, f"{x.shape[1]} channels don't make {groups} groups")
        rows, axes = rows.unflatten(1, (groups, -1)), [2, *(axis + 1 for axis in axes if axis > 1)]
        if not getattr(step.layer, "is_v2", False):  # the first version has a gain and a bias for each group
            each = x.shape[1] // groups
            gain, bias = (t.repeat_interleave(each, 1) if t.shape[1] > 1 else t for t in (gain, bias))
    require_broadcast(x.shape, gain.shape, bias.shape)
    variance, mean = torch.var_mean(rows, axes, correction=0, keepdim=True)
    normal = ((rows - mean) / (variance + step.layer.epsilon).sqrt()).reshape(x.shape)
    return (normal * wide(gain) + wide(bias)).to(x.dtype)


@layer("LRN")
def local_response(step: Step, x: Tensor) -> Tensor:
    lrn = step.layer
    squares = F.pad(wide(x).square().movedim(-3, -1), (lrn.window_size // 2,) * 2)
    mean = squares.unfold(-1, lrn.window_size, 1).mean(-1).movedim(-1, -3)
    return (wide(x) / (lrn.k + lrn.alpha * mean) ** lrn.beta).to(x.dtype)


@layer("ASSERTION", data=())
def assertion(step: Step, holds: Tensor) -> list[Any]:
    require(holds.all(), f"the assertion {step.layer.message!r} fails")
    return []
