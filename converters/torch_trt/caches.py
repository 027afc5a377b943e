"""The private part of Torch-TensorRT that lets an engine write to its input."""

from __future__ import annotations

import importlib
from typing import Any

from trtsplit.converters.torch_trt import internals

_impl = importlib.import_module(f"{internals.torch_tensorrt.__name__}.dynamo.conversion.impl.slice_scatter")


def update_in_place(ctx: Any, name: str, cache: Any, values: Any, starts: Any) -> Any:
    """Add a KV-cache update layer, and note that its output must be bound to the memory of ``cache``."""
    updated = _impl.emit_kv_cache_update_layer(ctx, name, cache, values, starts)
    if updated is None:
        raise ValueError("TensorRT updates only an input of the network in place")
    return updated
