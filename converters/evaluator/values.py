"""A tensor inside a network, of which some elements may be undefined, and the table of layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from trtsplit.converters.evaluator.errors import Undefined, WouldFail


class Value(NamedTuple):
    """``undefined`` marks the elements for which TensorRT promises nothing, and ``why`` gives the cause.

    Such an element is no error until something depends on it: a select or a slice may still drop it.
    """

    tensor: Tensor
    undefined: Tensor | None = None
    why: str = ""

    def defined(self) -> Tensor:
        if self.undefined is not None:
            raise Undefined(self.why)
        return self.tensor


def partly(tensor: Tensor, undefined: Tensor, why: str) -> Value:
    """``tensor``, undefined where ``undefined``, which is broadcast to it, is true."""
    if tensor.numel() and undefined.any():
        return Value(tensor, undefined.expand(tensor.shape), why)
    return Value(tensor)


class Rule(NamedTuple):
    """How to compute a kind of layer: ``compute(step, *inputs)`` gives a tensor, a Value or a list of them.

    ``spread`` says which results an undefined input element reaches:
    "element" for the one at its place, "trace" for those that a NaN there would reach, "all" for all.
    ``data`` lists the inputs that this holds for, None meaning every one. ``indices`` is an input of
    positions. Any other input, such as a shape, has to be defined.
    """

    compute: Callable[..., Any]
    spread: str
    data: tuple[int, ...] | None
    indices: int | None


RULES: dict[str, Rule] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def layer(
    *kinds: str, spread: str = "trace", data: tuple[int, ...] | None = None, indices: int | None = None
) -> Callable[[_Function], _Function]:
    def register(compute: _Function) -> _Function:
        RULES.update(dict.fromkeys(kinds, Rule(compute, spread, data, indices)))
        return compute

    return register


def wide(x: Tensor) -> Tensor:
    """Inside one layer, float16 and bfloat16 are computed as float32. The layer's result is rounded once."""
    return x.float() if x.is_floating_point() else x


def axes_of(mask: int) -> list[int]:
    return [axis for axis in range(mask.bit_length()) if mask >> axis & 1]


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise WouldFail(otherwise)


def require_broadcast(*shapes: Any) -> None:
    """TensorRT broadcasts sizes of 1, but never adds dimensions."""
    if len({len(shape) for shape in shapes}) > 1 or any(len({*sizes} - {1}) > 1 for sizes in zip(*shapes)):
        raise WouldFail(f"it can't broadcast {' with '.join(str(list(shape)) for shape in shapes)}")


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis."""
    return vector.reshape([vector.numel() if i == axis % rank else 1 for i in range(rank)])


def lowest(dtype: torch.dtype) -> float:
    return -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min
