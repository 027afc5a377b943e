"""Generated ATen graphs of any size, with ``meta["val"]``. Each is to be split with tanh forced out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
FORCED_OUT = {"torch.ops.aten.tanh.default"}


class _Graph:
    def __init__(self, dynamic: bool = False) -> None:
        shapes = [{0: torch.export.Dim("batch", min=2, max=64)}] if dynamic else None
        seed = torch.export.export(torch.nn.ReLU(), (torch.ones(8, 16),), dynamic_shapes=shapes)
        self.value = seed.graph.find_nodes(op="placeholder")[0].meta["val"]
        self.graph = fx.Graph()
        self.x = self.graph.placeholder("x")
        self.x.meta["val"] = self.value

    def call(self, op: Any, *args: Any) -> fx.Node:
        node = self.graph.call_function(op, args)
        node.meta["val"] = self.value
        return node

    def module(self, result: fx.Node) -> fx.GraphModule:
        self.graph.output((result,))
        return fx.GraphModule({}, self.graph)


def _chain(size: int, period: int) -> fx.GraphModule:
    g = _Graph()
    last = skip = g.x
    for i in range(1, size + 1):
        if i % period == 0:
            last = skip = g.call(aten.tanh.default, last)
        else:
            last = g.call(aten.add.Tensor, last, skip) if i % 3 == 0 else g.call(aten.sin.default, last)
    return g.module(last)


def deep(size: int) -> fx.GraphModule:
    """One chain with skip connections and ten breaks."""
    return _chain(size, size // 10)


def segmented(size: int) -> fx.GraphModule:
    """A break at every tenth node."""
    return _chain(size, 10)


def wide(size: int) -> fx.GraphModule:
    """Parallel branches, every other one with a break, summed pairwise."""
    g = _Graph()
    ends = []
    for i in range(size // 4):
        middle = g.call(aten.tanh.default if i % 2 else aten.exp.default, g.call(aten.sin.default, g.x))
        ends.append(g.call(aten.cos.default, middle))
    while len(ends) > 1:
        ends = [g.call(aten.add.Tensor, a, b) for a, b in zip(ends[::2], ends[1::2])] + ends[len(ends) & ~1 :]
    return g.module(ends[0])


def shared_size(size: int) -> fx.GraphModule:
    """A chain in which every fifth node reads one symbolic size, with a break at every hundredth."""
    g = _Graph(dynamic=True)
    batch = g.call(aten.sym_size.int, g.x, 0)
    batch.meta["val"] = g.value.shape[0]
    last = g.x
    for i in range(1, size + 1):
        if i % 100 == 0:
            last = g.call(aten.tanh.default, last)
        elif i % 5 == 0:
            last = g.call(aten._reshape_copy.default, last, [batch, 16])
        else:
            last = g.call(aten.sin.default, last)
    return g.module(last)


GENERATED: dict[str, Callable[[int], fx.GraphModule]] = {
    "deep": deep,
    "wide": wide,
    "segmented": segmented,
    "shared_size": shared_size,
}
