"""Writes to a cache in place, through TensorRT's KV-cache update layer."""

from __future__ import annotations

import torch

from trtsplit.common.cache_ops import WRITE_AT, WRITE_RUN
from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Size, Value
from trtsplit.converters.torch_trt import caches


@converter(WRITE_AT)
def write_at(net: Layers, cache: Value, values: Value, dim: int, positions: Value, wraps: bool) -> Value:
    """The engine is run only for consecutive positions, so the first one says it all."""
    first = net.gather(net.tensor(positions, torch.int64), 0, 0)
    return write_run(net, cache, values, dim, first, net.size(values, dim))


@converter(WRITE_RUN)
def write_run(net: Layers, cache: Value, values: Value, dim: int, start: Size, length: Size) -> Value:
    """``cache`` is bound in four dimensions, with the positions along dimension 2."""
    batch, heads, size, width = net.shape(cache)
    # The layer refuses a size that TensorRT can't tell, as after ``view(batch, length, -1, width)``.
    if dim != 2 or len(values.shape) != 4 or -1 in values.shape:
        values = net.reshape(values, [batch, heads, length, width])
    start = net.where(net.less(start, 0), net.add(start, size), start)
    # Calls are checked before they get here. This keeps an engine that is run by other means inside the cache.
    start = net.maximum(net.minimum(start, net.sub(size, length)), 0)
    starts = net.full([batch], start, torch.int32)
    return caches.update_in_place(net.ctx, net.name(), cache, net.tensor(values), starts)
