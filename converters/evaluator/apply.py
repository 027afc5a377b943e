"""Computing one layer, and following undefined elements through it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtsplit.converters.evaluator.errors import EvaluationError, NotChecked, WouldFail
from trtsplit.converters.evaluator.layers import arithmetic, movement, products, quantization, windows
from trtsplit.converters.evaluator.steps import HELD_AS, Step, shape_of
from trtsplit.converters.evaluator.values import RULES, Rule, Value, partly
from trtsplit.errors import summary

_FILL_THE_RULES = (arithmetic, movement, products, quantization, windows)


def apply(step: Step, inputs: Sequence[Value | None]) -> list[Value]:
    rule = RULES[step.kind]
    tensors = [None if value is None else value.tensor for value in inputs]
    tainted = {i: value for i, value in enumerate(inputs) if value and value.undefined is not None}
    for i, value in tainted.items():
        if i == rule.indices:  # it may point anywhere, which is as bad as pointing outside
            tensors[i] = value.tensor.masked_fill(_mask(value), torch.iinfo(value.tensor.dtype).max)
        elif rule.data is not None and i not in rule.data:
            value.defined()
    results = [
        r if r.undefined is None else r._replace(why=f"{r.why}, in {step}")
        for r in _call(rule, step, tensors)
    ]
    if not tainted or step.kind == "SHAPE":
        return results
    why = next(iter(tainted.values())).why
    reached = _reached(rule, step, inputs, tensors)
    inherited = rule.indices in tainted or reached.any()
    return [partly(r.tensor, reached | _mask(r), why if inherited else r.why) for r in results]


def check_against_tensorrt(step: Step, results: Sequence[Value]) -> None:
    """TensorRT infers each result's shape and dtype itself. If ours differ, we have misread the layer."""
    if step.kind == "ATTENTION_INPUT":  # its output only joins it to the layer that holds the result
        return
    for wire, (tensor, _, _) in zip(step.outputs, results, strict=True):
        shape = shape_of(wire)
        if shape is None:
            raise WouldFail(f"TensorRT rejects {step}")
        fits = shape == tensor.shape or (
            len(shape) == tensor.ndim and all(size in (-1, ours) for size, ours in zip(shape, tensor.shape))
        )
        if not fits or HELD_AS.get(wire.dtype.name) != tensor.dtype:
            raise NotChecked(
                f"the evaluator gives {tensor.dtype}{list(tensor.shape)} for {step}, "
                f"where TensorRT infers {wire.dtype.name}{list(shape)}"
            )


def _call(rule: Rule, step: Step, tensors: Sequence[Tensor | None]) -> list[Value]:
    try:
        results = rule.compute(step, *tensors)
    except EvaluationError as error:
        raise type(error)(f"{error}, in {step}") from None
    except Exception as error:
        if any(shape_of(wire) is None for wire in step.outputs):
            raise WouldFail(f"TensorRT rejects {step}") from error
        raise NotChecked(f"the evaluator can't compute {step} ({summary(error)})") from error
    return [
        r if isinstance(r, Value) else Value(r) for r in (results if type(results) is list else [results])
    ]


def _mask(value: Value) -> Tensor:
    return torch.tensor(False) if value.undefined is None else value.undefined


def _reached(rule: Rule, step: Step, inputs: Sequence[Any], tensors: Sequence[Any]) -> Tensor:
    """Which elements of the result depend on an undefined element of an input."""
    if step.kind == "SELECT":
        return _mask(inputs[0]) | torch.where(tensors[0], _mask(inputs[1]), _mask(inputs[2]))
    if rule.spread == "element":
        reached = functools.reduce(torch.logical_or, (_mask(value) for value in inputs if value))
        op = step.layer.op.name if step.kind == "ELEMENTWISE" else ""
        # One operand can settle the result. Not so a float zero, since the other may be a NaN.
        if op in ("AND", "OR") or (op == "PROD" and not tensors[0].is_floating_point()):
            for value in inputs:
                reached = reached & (_mask(value) | (value.tensor != (op == "OR")))
        return reached
    if rule.spread == "all":
        return torch.tensor(True)
    probes = list(tensors)
    for i, value in enumerate(inputs):
        if value and i != rule.indices and (rule.data is None or i in rule.data):
            probes[i] = torch.ones(value.tensor.shape).masked_fill(_mask(value), torch.nan)
    return _call(rule, step, probes)[0].tensor.isnan()
