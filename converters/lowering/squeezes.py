"""Makes ``squeeze`` do at every size what export took it to do."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private

aten = torch.ops.aten
_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)


def keep_dynamic_dims(gm: fx.GraphModule) -> None:
    """Export keeps a dimension whose size comes from the inputs, so the rest of the graph counts on it.

    Left as it is, the op would drop that dimension when it is 1. Where that changes the model's results,
    size 1 is refused instead.
    """
    for module in gm.modules():
        if isinstance(module, fx.GraphModule):
            nodes = [n for op in _SQUEEZES for n in module.graph.find_nodes(op="call_function", target=op)]
            if sum(map(_settle, nodes)):
                module.recompile()


def _settle(node: fx.Node) -> bool:
    source = node.all_input_nodes[0]
    value = source.meta.get("val")
    if not isinstance(value, torch.Tensor) or not private.is_symbolic(value):
        return False
    given: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(value.ndim))
    sizes: dict[int, Any] = {dim: value.shape[dim] for dim in ([given] if isinstance(given, int) else given)}
    dynamic = [size for size in sizes.values() if isinstance(size, torch.SymInt)]
    ones = [dim for dim, size in sizes.items() if isinstance(size, int) and size == 1]
    as_traced = "val" in node.meta and node.meta["val"].ndim == value.ndim - len(ones)
    if not dynamic or not as_traced or any(private.hint(size) is None for size in dynamic):
        return False
    if ones:
        with node.graph.inserting_before(node):
            source = node.graph.call_function(aten.squeeze.dims, (source, ones))
        source.meta.update(node.meta)
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)
    return True
