"""Trying a graph out without using up the random numbers of the program around it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import fx

from trtsplit.partitioners.analysis.op_traits import draws, traits_of


@contextlib.contextmanager
def draws_undone(
    gm: fx.GraphModule, devices: Collection[torch.device | None] = (), seed: int | None = None
) -> Iterator[None]:
    """A block that runs ``gm``, after which the generators of the CPU and ``devices`` are as before.

    All threads share them, and winding one back makes another thread draw the same numbers twice.
    So they are left alone if ``gm`` can't draw.
    """
    graphs = (module.graph for module in gm.modules() if isinstance(module, fx.GraphModule))
    if not any(_may_draw(node) for graph in graphs for node in graph.nodes):
        yield
        return
    gpus = [device for device in devices if device is not None and device.type == "cuda"]
    with torch.random.fork_rng(devices=gpus):
        if seed is not None:  # torch.manual_seed would also seed the GPUs that aren't put back
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
        yield


def _may_draw(node: fx.Node) -> bool:
    """Code that isn't torch's may draw without saying so."""
    if node.op != "call_function":
        return node.op in ("call_module", "call_method")
    traits = traits_of(node.target)
    if traits.random:
        return draws(node, traits)
    is_custom = getattr(node.target, "namespace", "aten") not in ("aten", "prims", "higher_order")
    return is_custom or traits.opaque
