"""Spells out the size that a reshape's ``-1`` stands for, where export knows it."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private

aten = torch.ops.aten
_RESHAPES = (aten._reshape_copy.default, aten.view.default, aten.reshape.default, aten._unsafe_view.default)


def state_known_sizes(gm: fx.GraphModule) -> None:
    """Beside a dynamic size TensorRT may not infer it, and then refuses a convolution, say, that follows."""
    for op in _RESHAPES:
        for node in gm.graph.find_nodes(op="call_function", target=op):
            value = node.meta.get("val")
            sizes: Any = node.args[1] if len(node.args) > 1 else ()
            if -1 in sizes and isinstance(value, torch.Tensor) and private.is_symbolic(value):
                pairs = zip(sizes, value.shape, strict=True)
                node.update_arg(1, [known if n == -1 and type(known) is int else n for n, known in pairs])
