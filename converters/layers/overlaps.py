"""Cutting a signal into overlapping frames, adding frames up again, and transposed convolution's far edge."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trtsplit.converters.layers.table import converter, stock_takes
from trtsplit.converters.layers.toolkit import Layers, Size, Value, is_empty, rank

aten = torch.ops.aten


def _grown(net: Layers, x: Value, dim: int, size: Size) -> Value:
    """``x`` with zeros after it along ``dim``, or cut short, to ``size``."""
    sizes = net.shape(x)
    sizes[dim] = size
    return net.window(x, [0] * len(sizes), sizes, [1] * len(sizes), "FILL", 0)


def _cuts_last(node: fx.Node, x: Tensor, dim: int, size: Any, step: Any) -> bool:
    return x.ndim > 0 and dim % x.ndim == x.ndim - 1 and isinstance(size, int) and isinstance(step, int)


@converter(aten.unfold.default, aten.unfold_copy.default, when=lambda node, x, *_: x.ndim > 0)
def frames(net: Layers, x: Value, dim: int, size: int, step: int) -> Value:
    """The frames take the place of ``dim``, and each frame's entries are a new last dimension."""
    dim %= rank(x)
    count = net.add(net.floor_div(net.sub(net.size(x, dim), size), step), 1)
    starts = net.binary("PROD", net.arange(count), step, torch.int32)
    cut = net.gather(x, net.binary("SUM", net.unsqueeze(starts, 1), net.arange(size), torch.int32), dim)
    return net.permute(cut, [*range(dim + 1), *range(dim + 2, rank(cut)), dim + 1])


def _adds_along_last(node: fx.Node, x: Tensor, sizes: Sequence[Any], dim: int, size: Any, step: Any) -> bool:
    return x.is_floating_point() and not is_empty(x) and _cuts_last(node, node.meta["val"], dim, size, step)


@converter(aten.unfold_backward.default, when=_adds_along_last)
def overlap_add(net: Layers, x: Value, sizes: Sequence[Size], dim: int, size: int, step: int) -> Value:
    """Each frame is cut into pieces of ``step``. Piece i of every frame goes in row i, moved i places on.

    Rows that are read back one place shorter than they were written move just so, and are then summed.
    """
    *leading, count, _ = net.shape(x)
    batch, pieces = net.product(leading), -(-size // step)
    x = _grown(net, net.tensor(x, torch.float32), -1, pieces * step)
    rows = net.permute(net.reshape(x, [batch, count, pieces, step]), [0, 2, 1, 3])
    written, read = net.add(count, pieces), net.add(count, pieces - 1)
    flat = net.reshape(_grown(net, rows, 2, written), [batch, net.mul(written, pieces), step])
    rows = net.reshape(net.narrow(flat, 1, 0, net.mul(read, pieces)), [batch, pieces, net.mul(read, step)])
    signal = net.reshape(net.reduce("SUM", rows, [1]), [*leading, net.mul(read, step)])
    return _grown(net, signal, -1, sizes[-1])


def _reaches_past_padding(node: fx.Node, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> bool:
    """The layer can only crop its result, so Torch-TensorRT throws if ``output_padding`` exceeds ``padding``."""
    _, padding, _, transposed, extra, _ = rest
    count = x.ndim - 2
    is_past = any(e > p for e, p in zip(_each(extra, count), _each(padding, count)))
    return transposed and is_past and all(isinstance(n, int) for n in weight.shape) and stock_takes(node)


def _each(amounts: Sequence[int], count: int) -> list[int]:
    return list(amounts) * (count if len(amounts) == 1 else 1)


@converter(aten.convolution.default, when=_reaches_past_padding)
def transposed_convolution(net: Layers, x: Value, weight: Value, bias: Value, *rest: Any) -> Value:
    count, groups = rank(x) - 2, rest[5]
    stride, padding, dilation, extra = (_each(rest[i], count) for i in (0, 1, 2, 4))
    if count == 1:
        x, stride, dilation = net.unsqueeze(x, -1), [*stride, 1], [*dilation, 1]
        weight = weight[..., None] if isinstance(weight, Tensor) else net.unsqueeze(weight, -1)
    none = [0] * len(stride)
    whole = net.stock(net.tensor(x), weight, None, stride, none, dilation, True, none, groups)
    whole = net.squeeze(whole, -1) if count == 1 else whole
    sizes = net.shape(whole)
    sizes[2:] = [net.add(size, e - 2 * p) for size, e, p in zip(sizes[2:], extra, padding)]
    result = net.window(whole, [0, 0, *padding], sizes, [1] * len(sizes), "FILL", 0)
    return result if bias is None else net.add(result, net.along(bias, 1, len(sizes)))
