"""Lowering a model as a compile does."""

from collections import Counter

import torch
from torch import nn

import trtsplit
from trtsplit.converters.torch_trt import host
from trtsplit.pipeline.settings import take_options


class Net(nn.Module):
    """``function(self, *inputs)`` as a module with the given buffers."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def lower(program, forced=(), settings=None, **how):
    with host.session(), torch.no_grad():
        from trtsplit.converters.lowering import lower as lowering
        from trtsplit.converters.torch_trt import internals
        from trtsplit.converters.torch_trt.settings import build_settings

        trt = build_settings(settings or {}).trt
        with internals.registry_settings(trt):
            return lowering.lower(program, trt, take_options({"torch_executed_ops": forced}), **how)


def ops(gm):
    return [str(n.target).removeprefix("aten.") for n in gm.graph.nodes if n.op == "call_function"]


def plan_of(gm, **settings):
    """What each call that matters is, where it came from, and whether TensorRT takes it."""
    plan = trtsplit.partition(gm, min_block_size=1, **settings)[1]
    return Counter(
        (n.op, n.dtype, n.shape, n.source, n.module, tuple(cause.kind for cause in n.causes))
        for n in plan.nodes
        if n.op.startswith(("aten.", "prims.", "tensorrt.")) and n.shape is not None
    )
