"""Checks a write in place. It needs samples of its own: an engine is given only consecutive positions."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.cache_ops import WRITE_AT
from trtsplit.converters.checking.trial import MAX_ELEMENTS, Verdict
from trtsplit.converters.engines import profiles
from trtsplit.converters.engines.network import Network
from trtsplit.converters.evaluator.errors import Undefined
from trtsplit.converters.evaluator.evaluate import Evaluator
from trtsplit.converters.torch_trt.settings import BuildSettings


def check_cache_write(node: Any, settings: BuildSettings) -> Verdict:
    """Compare the cache after the network and after eager: at the example's sizes, at both of its ends."""
    graph = fx.Graph()
    inputs = {used: graph.placeholder(used.name) for used in node.all_input_nodes}
    for used, placeholder in inputs.items():
        placeholder.meta["val"] = used.meta["val"]
    write = graph.node_copy(node, inputs.__getitem__)
    write.meta = {"val": node.meta["val"]}
    graph.output(write)
    module = private.new_module(graph, {})
    bindings = profiles.bindings(module, False, settings.spans)
    if math.prod(bindings[0].example) > MAX_ELEMENTS:
        return Verdict(unchecked=f"it can't be tried on tensors of at most {MAX_ELEMENTS:,} elements")
    network = Network(module, settings)
    evaluator, generator = Evaluator(network), torch.Generator().manual_seed(0)
    samples: dict[fx.Node, Any] = {
        used: b.example[0]
        if b.is_integer
        else torch.rand(b.example, generator=generator, device="cpu").to(b.dtype)
        for used, b in zip(inputs, bindings)
    }
    cache, values, dim, where, _ = fx.map_arg(node.args, samples.__getitem__)
    length = values.shape[dim]
    for start in (0, cache.shape[dim] - length) if node.target is WRITE_AT else (0,):
        if node.target is WRITE_AT:
            where.copy_(torch.arange(start, start + length, device="cpu"))
        expected = node.target(cache.clone(), *fx.map_arg(node.args[1:], samples.__getitem__))
        bound = [x if torch.is_tensor(x) else torch.tensor([x], device="cpu") for x in samples.values()]
        try:
            evaluator([cache.view(network.bindings[0].example), *bound[1:]])
        except Undefined as error:
            return Verdict(f"its network relies on what TensorRT leaves undefined: {error}")
        if not torch.equal(cache, expected):
            return Verdict("its network leaves other values in the cache than eager")
    return Verdict()
