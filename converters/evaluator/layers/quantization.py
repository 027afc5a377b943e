"""Quantize and dequantize, with one scale for a tensor, for each position of an axis, or for each block."""

from __future__ import annotations

import torch
from torch import Tensor

from trtsplit.converters.evaluator.errors import NotChecked
from trtsplit.converters.evaluator.steps import HELD_AS, Step
from trtsplit.converters.evaluator.values import Value, along, layer, partly, require
from trtsplit.converters.evaluator.weights import FP4_VALUES

_RANGES = {"INT8": (-128, 127), "UINT8": (0, 255), "INT4": (-8, 7), "FP8": (-448, 448), "FP4": (-6, 6)}


def _rounded(x: Tensor, kind: str) -> Tensor:
    """The nearest value of a narrow type. Ties go to even, and values beyond its range to its ends."""
    if kind not in _RANGES:
        raise NotChecked(f"quantizing to {kind} is unknown to the evaluator")
    x = x.clamp(*_RANGES[kind])
    if kind == "FP8":
        return x.to(torch.float8_e4m3fn).float()
    if kind == "FP4":
        spacing = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < FP4_VALUES[-2], 1.0, 2.0))
        return (x / spacing).round() * spacing
    return x.round().nan_to_num(0).to(HELD_AS[kind])


def _for_each_element(step: Step, scales: Tensor, x: Tensor) -> Tensor:
    scales = scales.float()
    if scales.numel() == 1:
        return scales.reshape(())
    if scales.ndim == 1 and x.ndim > 1:
        axis = step.layer.axis
        require(
            len(scales) == x.shape[axis], f"it has {len(scales)} scales for axis {axis} of {list(x.shape)}"
        )
        return along(scales, axis, x.ndim)
    require(
        scales.ndim == x.ndim and all(n and size % n == 0 for size, n in zip(x.shape, scales.shape)),
        f"scales of shape {list(scales.shape)} don't cut {list(x.shape)} into blocks",
    )
    for axis, (size, blocks) in enumerate(zip(x.shape, scales.shape)):
        if blocks not in (1, size):
            scales = scales.repeat_interleave(size // blocks, axis)
    return scales


def _check_zero_point(zero: Tensor | None) -> None:
    require(zero is None or not zero.any(), "its zero point isn't 0, and TensorRT takes no other")


@layer("QUANTIZE", data=(0,), spread="element")
def quantize(step: Step, x: Tensor, scales: Tensor, zero: Tensor | None = None) -> Value:
    _check_zero_point(zero)
    scales = _for_each_element(step, scales, x)
    result = _rounded(x.float() / scales, step.outputs[0].dtype.name)
    bad = (scales <= 0) | (x.isnan() & (not result.is_floating_point()))
    return partly(result, bad, "a scale that isn't positive, or a NaN quantized to an integer")


@layer("DEQUANTIZE", data=(0, 1))
def dequantize(step: Step, x: Tensor, scales: Tensor, zero: Tensor | None = None) -> Tensor:
    _check_zero_point(zero)
    return (x.float() * _for_each_element(step, scales, x)).to(step.dtype)


@layer("DYNAMIC_QUANTIZE", data=(0,), spread="all")
def dynamic_quantize(step: Step, x: Tensor, outer: Tensor | None = None) -> list[Tensor]:
    """Each block's scale maps its largest value to the type's, and is itself quantized by ``outer``."""
    kind, scale_kind = (wire.dtype.name for wire in step.outputs)
    block = [1] * x.ndim
    if step.layer.block_size > 0:
        block[step.layer.axis] = step.layer.block_size
    else:
        block = [size if n == -1 else n for n, size in zip(step.layer.block_shape, x.shape)]
    require(
        all(size % n == 0 for size, n in zip(x.shape, block)), f"{list(x.shape)} has no blocks of {block}"
    )
    blocks = x.float().reshape([part for size, n in zip(x.shape, block) for part in (size // n, n)])
    inside = list(range(1, blocks.ndim, 2))
    factor = 1.0 if outer is None else outer.float().reshape(())
    scales = blocks.abs().amax(inside, keepdim=True) / _RANGES[kind][1] / factor
    if scale_kind == "E8M0":  # powers of two, rounded up so that nothing is clipped
        scales = scales.log2().ceil().clamp(-127, 127).exp2()
    elif scale_kind in _RANGES:
        scales = _rounded(scales, scale_kind)
    else:
        scales = scales.to(HELD_AS[scale_kind])
    values = torch.where(scales == 0, 0, blocks / (scales.float() * factor))
    return [_rounded(values, kind).reshape(x.shape), scales.squeeze(inside)]
