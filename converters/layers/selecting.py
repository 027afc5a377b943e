"""Writes through a mask, and reads by position in a flattened tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtsplit.converters.layers.indexing import wrapped
from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Value, is_empty, rank

aten = torch.ops.aten


def _fills_by_mask(node: fx.Node, x: Tensor, indices: Sequence[Any], values: Tensor, adds: bool) -> bool:
    """Whether every chosen position gets the same values, so that it doesn't matter how many there are."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype != torch.bool or (adds and x.dtype == torch.bool):
        return False
    dim, mask = given[0]
    leading = values.shape[: max(values.ndim - (x.ndim - dim - mask.ndim), 0)]
    return mask.ndim > 0 and all(statically_known_true(size == 1) for size in leading)


@converter(aten.index_put.default, when=_fills_by_mask)
def fill_by_mask(net: Layers, x: Value, indices: Sequence[Value], values: Value, adds: bool) -> Value:
    dim, mask = next((dim, index) for dim, index in enumerate(indices) if index is not None)
    after = rank(x) - dim - rank(mask)
    values = net.tensor(values, net.dtype)
    if rank(values) > after:
        values = net.reshape(values, net.shape(values)[rank(values) - after :])
    mask = net.reshape(mask, net.shape(mask) + [1] * after)
    return net.where(mask, net.add(x, values) if adds else values, x)


@converter(aten.take.default, when=lambda node, x, index: not is_empty(x))
def take(net: Layers, x: Value, index: Value) -> Value:
    flat = net.reshape(x, [-1])
    return net.gather(flat, wrapped(net, index, net.size(flat, 0)), 0)
