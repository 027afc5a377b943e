"""Keeps a network's outputs from ever being empty.

torch gives an empty tensor no address. Torch-TensorRT 2.14 binds it all the same, TensorRT then refuses
to run, and every other output is returned unset. So a dimension that may be 0 gets one more element
here, which ``Boundary`` cuts off again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtsplit.converters.torch_trt import internals


def pad_outputs(ctx: Any, dims: Sequence[Sequence[int]]) -> None:
    """Add a slice of zeros at the end of each of ``dims[i]`` of output ``i``. Names and order stay."""
    net = ctx.net
    outputs = [net.get_output(i) for i in range(net.num_outputs)]
    for tensor in outputs:
        net.unmark_output(tensor)
    for index, tensor in enumerate(outputs):
        if index < len(dims) and dims[index]:
            name, tensor.name = tensor.name, f"{tensor.name}_unpadded"
            for dim in dims[index]:
                tensor = _padded(ctx, tensor, dim, f"{name}_pad{dim}")
            tensor.name = name
        net.mark_output(tensor)


def _padded(ctx: Any, tensor: Any, dim: int, name: str) -> Any:
    net, operations = ctx.net, internals.trt.ElementWiseOperation
    rank = len(tensor.shape)

    def constant(values: Any, label: str) -> Any:
        return internals.get_trt_tensor(ctx, values, f"{name}_{label}")

    one_hot = np.eye(rank, dtype=np.int64)[dim]
    shape = net.add_shape(tensor).get_output(0)
    shape = net.add_elementwise(shape, constant(1 - one_hot, "keep"), operations.PROD).get_output(0)
    shape = net.add_elementwise(shape, constant(one_hot, "one"), operations.SUM).get_output(0)
    zero = net.add_cast(constant(np.zeros((1,) * rank, np.float32), "zero"), tensor.dtype).get_output(0)
    zeros = net.add_slice(zero, (0,) * rank, (1,) * rank, (0,) * rank)
    zeros.set_input(2, shape)
    joined = net.add_concatenation([tensor, zeros.get_output(0)])
    joined.axis = dim
    return joined.get_output(0)


def take_zeros_literally(net: Any) -> None:
    """By default a 0 in a computed shape means "as in the input", which reshapes an empty tensor wrongly."""
    trt = internals.trt
    for index in range(net.num_layers):
        layer = net.get_layer(index)
        if layer.type == trt.LayerType.SHUFFLE and layer.num_inputs == 2:
            layer.__class__ = trt.IShuffleLayer
            layer.zero_is_placeholder = False
