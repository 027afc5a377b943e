"""The two ops that lowering turns all int8 quantization into. Importing this registers them.

A saved model that uses them loads without the library that quantized it. ``scale`` and ``zero`` have one
value, or one for each position along ``axis``.
"""

from __future__ import annotations

import torch
from torch import Tensor


def _along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    return vector.reshape(-1, *[1] * (ndim - 1 - axis)) if vector.ndim else vector


def _quantize(x: Tensor, scale: float) -> Tensor:
    return (x.float() / scale).round().clamp(-128, 127).to(torch.int8)


def dequantized(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """The result has the dtype of ``scale``, as does ``zero``."""
    x = x.to(scale.dtype)
    return (x if zero is None else x - _along(zero, axis, x.ndim)) * _along(scale, axis, x.ndim)


_LIBRARY = torch.library.Library("trtsplit", "FRAGMENT")
_LIBRARY.define("quantize(Tensor x, float scale) -> Tensor")
_LIBRARY.define("dequantize(Tensor x, Tensor scale, Tensor? zero, int axis) -> Tensor")
for _name, _function in (("quantize", _quantize), ("dequantize", dequantized)):
    _LIBRARY.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"trtsplit::{_name}", _function, lib=_LIBRARY)

QUANTIZE = torch.ops.trtsplit.quantize.default
DEQUANTIZE = torch.ops.trtsplit.dequantize.default
