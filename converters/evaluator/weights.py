"""A layer's weights as a tensor.

TensorRT hands most weights back as arrays. For bfloat16 and narrower types it gives neither values nor
address, so the address is noted while the network is made.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from trtsplit.common import process
from trtsplit.converters.evaluator.errors import NotChecked
from trtsplit.converters.torch_trt.internals import trt

#: The address of each noted weight, by the output tensor of its layer and the name of the layer's field.
Noted = dict[tuple[Any, str], int]

#: The values of the sixteen FP4 codes are these, then their negatives.
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

_CONVOLUTION = ("input", "num_output_maps", "kernel_shape", "kernel", "bias")
_SCALE = ("input", "mode", "shift", "scale", "power")
_PARAMETERS = {
    "add_constant": ("shape", "weights"),
    "add_convolution_nd": _CONVOLUTION,
    "add_deconvolution_nd": _CONVOLUTION,
    "add_scale": _SCALE,
    "add_scale_nd": _SCALE,
}
_STORED_AS = {"BF16": torch.bfloat16, "FP8": torch.float8_e4m3fn, "E8M0": torch.float8_e8m0fnu}


@contextlib.contextmanager
def noting_weights(net: Any) -> Iterator[Noted]:
    """Notes the weights of the layers that are added to ``net`` inside the block. Copies nothing."""
    noted: Noted = {}
    addresses: dict[Any, int] = {}
    create = trt.Weights.__init__

    def init(weights: Any, *args: Any, **kwargs: Any) -> None:
        create(weights, *args, **kwargs)
        if (address := args[1] if len(args) > 1 else kwargs.get("ptr")) is not None:
            addresses[weights] = int(address)

    def noting(add: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
        def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
            layer = add(owner, *args, **kwargs)
            if owner is net and layer is not None:
                for name, value in (*zip(names, args), *kwargs.items()):
                    if isinstance(value, trt.Weights) and value in addresses:
                        noted[layer.get_output(0), name] = addresses[value]
            return layer

        return method

    with contextlib.ExitStack() as stack:
        stack.enter_context(process.replaced(trt.Weights, "__init__", init))
        for name, names in _PARAMETERS.items():
            add = getattr(trt.INetworkDefinition, name)
            stack.enter_context(process.replaced(trt.INetworkDefinition, name, noting(add, names)))
        yield noted


def read_weights(layer: Any, field: str, noted: Noted) -> torch.Tensor:
    """A flat tensor, read from the memory that the builder would read. It must not be written."""
    weights = getattr(layer, field)
    if isinstance(weights, np.ndarray):
        return torch.from_numpy(weights if weights.flags.writeable else weights.copy())
    if weights is None or not weights.size:
        return torch.empty(0)
    kind, address = weights.dtype.name, noted.get((layer.get_output(0), field))
    if not address:
        raise NotChecked(f"TensorRT doesn't hand back its {kind} weights")
    size = weights.size * _STORED_AS[kind].itemsize if kind in _STORED_AS else (weights.size + 1) // 2
    data = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    if kind in _STORED_AS:
        values = data.view(_STORED_AS[kind])
        return values if kind == "BF16" else values.float()
    codes = torch.stack([data & 15, data >> 4], 1).flatten()[: weights.size]  # the low half comes first
    if kind == "INT4":
        return (codes.to(torch.int8) ^ 8) - 8
    if kind == "FP4":
        return torch.tensor([*FP4_VALUES, *(-value for value in FP4_VALUES)])[codes.int()]
    raise NotChecked(f"its weights have the unknown type {kind}")
