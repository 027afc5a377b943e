"""Adds ATen calls to a decomposed graph, each with its shape and with the source of the node that it replaces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common import torch_tracing as tracing
from trtsplit.converters.lowering.shielding import effectful

aten = torch.ops.aten

_INHERITED = ("nn_module_stack", "stack_trace", "source_fn_stack", "torch_fn", "from_node", "custom")


def value(item: Any) -> Any:
    """A node's fake value. Anything else is its own value."""
    return item.meta.get("val") if isinstance(item, fx.Node) else item


def dtype_of(item: Any) -> torch.dtype | None:
    return getattr(value(item), "dtype", None)


def drop_unread(gm: fx.GraphModule) -> None:
    effects = effectful(gm)
    for node in reversed(gm.graph.nodes):
        if not (node.users or node.op == "placeholder" or node in effects or node.is_impure()):
            gm.graph.erase_node(node)


class Editor:
    """``edit(op, *args)`` adds a call just before ``node``. Use only ops that have converters."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node
        self._mode = private.fake_mode_of(map(value, (node, *node.all_input_nodes)))

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with tracing.inferring(self._mode):
            result = op(*fx.map_arg(args, value), **kwargs)
        with self.node.graph.inserting_before(self.node):
            added = self.node.graph.call_function(op, args, kwargs)
        added.meta.update({key: self.node.meta[key] for key in _INHERITED if key in self.node.meta})
        if stack := added.meta.get("nn_module_stack"):  # Torch-TensorRT pops from it
            added.meta["nn_module_stack"] = stack.copy()
        added.meta["val"] = result
        return added

    def replace(self, by: fx.Node) -> None:
        self.node.replace_all_uses_with(by)
        self.node.graph.erase_node(self.node)

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if dtype_of(x) == dtype else self(aten._to_copy.default, x, dtype=dtype)

    def full(self, shape: Sequence[Any], fill: float, dtype: torch.dtype) -> fx.Node:
        return self(aten.full.default, list(shape), fill, dtype=dtype, device=value(self.node).device)

    def size(self, x: fx.Node, dim: int) -> Any:
        size = value(x).shape[dim]
        return size if isinstance(size, int) else self(aten.sym_size.int, x, dim % value(x).ndim)

    def reshape(self, x: fx.Node, shape: Sequence[int]) -> fx.Node:
        """For static shapes."""
        return x if list(value(x).shape) == list(shape) else self(aten.reshape.default, x, list(shape))
