"""TensorRT's quantize and dequantize layers, which take only positive, constant scales and no zero point."""

from __future__ import annotations

import torch
from torch import Tensor

from trtsplit.common.quantized_ops import DEQUANTIZE, QUANTIZE
from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Value, rank
from trtsplit.converters.torch_trt.internals import get_trt_tensor, trt


@converter(QUANTIZE)
def quantize(net: Layers, x: Value, scale: float) -> Value:
    return net.out(net.trt.add_quantize(net.tensor(x), net.tensor(scale, torch.float32), trt.DataType.INT8))


@converter(DEQUANTIZE)
def dequantize(net: Layers, x: Value, scale: Value, zero: Value, axis: int) -> Value:
    """With any other scale or zero point, the layer only widens the integers, and arithmetic follows."""
    if isinstance(zero, Tensor) and not zero.any():
        zero = None
    is_plain = zero is None and isinstance(scale, Tensor) and bool(((scale > 0) & scale.isfinite()).all())
    factor = net.tensor(scale if is_plain else 1.0, net.dtype)
    if isinstance(x, Tensor):  # unless it is told this type, Torch-TensorRT 2.15 makes an int32 constant
        x = get_trt_tensor(
            net.ctx, x.detach().cpu().contiguous(), net.name(), target_quantized_type=trt.DataType.INT8
        )
    elif rank(factor) and x.shape[axis] == -1:  # the layer must be able to see that the scales fit
        sizes = net.shape(x)
        sizes[axis] = factor.shape[0]
        x = net.reshape(x, sizes)
    layer = net.trt.add_dequantize(x, factor, factor.dtype)
    layer.axis = axis
    result = net.out(layer)
    if is_plain:
        return result

    def along(vector: Value) -> Value:
        return net.along(vector, axis, rank(x)) if rank(vector) else vector

    return net.mul(result if zero is None else net.sub(result, along(zero)), along(scale))
