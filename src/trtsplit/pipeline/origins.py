"""Which op of the exported model a lowered node is the result of."""

from __future__ import annotations

from collections import Counter

import torch
from torch import fx
from torch.export import ExportedProgram

from trtsplit.converters.lowering.shielding import is_complex


def origin_keys(graph: fx.Graph) -> dict[str, str]:
    """Names for an exported graph's tensors, like ``aten.add.Tensor#3``, that dynamic shapes don't shift."""
    counts: Counter[str] = Counter()
    keys = {}
    for node in graph.nodes:
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor):
            op = getattr(node.target, "__name__", "")
            keys[node.name] = f"{op}#{counts[op]}"
            counts[op] += 1
    return keys


def find_origins(program: ExportedProgram, gm: fx.GraphModule) -> dict[str, str]:
    """For each lowered node that finishes an op of ``program``, that op's key."""
    keys, last = origin_keys(program.graph), {}
    for node in gm.graph.nodes:
        sources = node.meta.get("from_node") if node.op == "call_function" else None
        while sources and sources[0].from_node:
            sources = sources[0].from_node
        if sources and sources[0].name in keys:
            last[keys[sources[0].name]] = node.name
    # Lowering may have taken a complex result apart, and neither of its parts stands for it.
    whole = {node.name for node in gm.graph.nodes if is_complex(node)}
    parted = {keys[node.name] for node in program.graph.nodes if node.name in keys and is_complex(node)}
    return {name: key for key, name in last.items() if key not in parted or name in whole}
