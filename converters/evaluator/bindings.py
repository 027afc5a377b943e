"""What an engine asks of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from trtsplit.converters.evaluator.errors import BadBinding
from trtsplit.converters.evaluator.steps import HELD_AS, Wire, shape_of

_NARROW = {"FP8": torch.float8_e4m3fn, "E8M0": torch.float8_e8m0fnu}


def bound_dtype(wire: Wire) -> torch.dtype:
    """The dtype of the tensor that is bound to an input or an output."""
    return _NARROW.get(wire.dtype.name) or HELD_AS[wire.dtype.name]


def check_bindings(wires: Sequence[Wire], inputs: Sequence[Any], profiles: Sequence[Any]) -> None:
    """The inputs have to fit the network, and all of them the same one of ``profiles``."""
    if len(inputs) != len(wires):
        raise BadBinding(f"The network takes {len(wires)} input(s), not {len(inputs)}.")
    for wire, tensor in zip(wires, inputs):
        if not isinstance(tensor, torch.Tensor):
            raise BadBinding(f"{wire.name} must be a tensor, not {type(tensor).__name__}.")
        shape, dtype = shape_of(wire) or (), bound_dtype(wire)
        fits = len(shape) == tensor.ndim and all(size in (-1, n) for size, n in zip(shape, tensor.shape))
        if not fits or tensor.dtype != dtype:
            raise BadBinding(
                f"{wire.name} must be {dtype}{list(shape)}, not {tensor.dtype}{list(tensor.shape)}."
            )
        if -1 in shape and not profiles:
            raise BadBinding(f"{wire.name} has dynamic sizes, but the network has no optimization profile.")
    misfits = [next(filter(None, map(_misfit, wires, inputs, [p] * len(wires))), "") for p in profiles]
    if misfits and all(misfits):
        numbered = [f"profile {i}: {misfit}" for i, misfit in enumerate(misfits)]
        raise BadBinding(f"The inputs are outside every optimization profile ({'; '.join(numbered)}).")


def _misfit(wire: Wire, tensor: torch.Tensor, profile: Any) -> str:
    if -1 in (shape_of(wire) or ()):
        span = [list(shape) for shape in profile.get_shape(wire.name)]
        if not span:
            return f"it has no sizes for {wire.name}"
        if not _within(list(tensor.shape), span):
            return f"{wire.name} has shape {list(tensor.shape)}, outside {span[0]} to {span[2]}"
    if not tensor.is_floating_point() and (span := profile.get_shape_input(wire.name)):
        values = tensor.flatten().tolist()
        if not _within(values, span) and wire.is_shape_tensor:
            return f"{wire.name} is {values}, outside {span[0]} to {span[2]}"
    return ""


def _within(sizes: list[int], span: list[list[int]]) -> bool:
    return all(least <= size <= most for size, least, most in zip(sizes, span[0], span[2]))
