"""Reading ``torch_tensorrt.Input``."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from trtsplit.converters.torch_trt import internals

Shape = tuple[int, ...]


class Declared(NamedTuple):
    dtype: torch.dtype
    #: The least, optimal and greatest shape of each profile.
    profiles: tuple[tuple[Shape, Shape, Shape], ...]
    #: By dimension, the name that it shares with those of other inputs.
    shared: dict[int, str]
    example: Any
    domain: tuple[float, float]
    is_integer: bool


def declared(value: Any) -> Declared | None:
    """What ``value`` declares, if it is an Input."""
    if not isinstance(value, internals.torch_tensorrt.Input):
        return None
    if isinstance(value.shape, dict):
        shapes = value.profiles or [value.shape]
    else:
        shapes = [dict.fromkeys(("min_shape", "opt_shape", "max_shape"), value.shape)]
    profiles = tuple((tuple(s["min_shape"]), tuple(s["opt_shape"]), tuple(s["max_shape"])) for s in shapes)
    dtype = torch.float32 if value.dtype.name == "unknown" else value.dtype.to(torch.dtype)
    return Declared(
        dtype,
        profiles,
        dict(value.shared_dims),
        value.torch_tensor,
        value.tensor_domain,
        value.is_shape_tensor,
    )
