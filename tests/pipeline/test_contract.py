"""Whatever Torch-TensorRT's own two partition functions accept, ours do."""

import copy
import operator

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp

import trtsplit
from tests.cases import Fn2, rnd
from tests.support import assert_matches, children
from trtsplit.converters.torch_trt import host, internals

aten = torch.ops.aten
XY = (rnd(4, 4), rnd(4, 4))


def chain(x, y):
    total = aten.mul.Tensor(aten.add.Tensor(aten.sub.Tensor(x, y), x), y)
    low, high = (operator.getitem(aten.split.Tensor(aten.relu.default(total), 2), i) for i in (0, 1))
    joined = aten.cat.default([aten.sin.default(aten.lgamma.default(low)), high])
    return aten.pow.Tensor_Scalar(aten.sum.dim_IntList(aten.reshape.default(joined, [2, -1]), [0]), 2)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), nn.Parameter(rnd(4))

    def forward(self, x, y):
        return {"a": aten.relu.default(aten.mul.Tensor(self.linear(x).view(x.size(0), -1), self.scale)) + y}


def no_shapes(gm):
    return gm


def records_only(gm):
    ShapeProp(gm).propagate(*XY)
    return gm


def inputs_only(gm):
    for node, value in zip(gm.graph.nodes, XY):
        node.meta["val"] = value
    return gm


@pytest.mark.parametrize("name", ["fast_partition", "global_partition"])
@pytest.mark.parametrize("prepare", [no_shapes, records_only, inputs_only])
@pytest.mark.parametrize("model", [Fn2(chain), Mixed()])
def test_graphs_without_values(name, prepare, model):
    gm = prepare(fx.symbolic_trace(model))
    with host.session():
        stock, _ = getattr(internals.PARTITIONING, name)(copy.deepcopy(gm), min_block_size=1)
    with trtsplit.enabled():
        ours, support = getattr(internals.PARTITIONING, name)(gm, min_block_size=1)
    assert 0 < len(children(ours)) <= len(children(stock)) and support.supported_operators
    assert_matches(ours, model, XY)


@pytest.mark.parametrize("partition", [trtsplit.fast_partition, trtsplit.global_partition])
def test_arguments_that_stock_never_checks(partition, warnings_logged):
    gm = fx.symbolic_trace(Fn2(chain))
    for size in (np.int64(1), -1, 1.0):
        split, support = partition(
            gm, size, frozenset({"torch.ops.acme.absent.default", aten.relu.default}), 0
        )
        assert "torch.ops.aten.relu.default" in support.unsupported_operators and len(children(split)) > 1
    assert "acme.absent" in warnings_logged()[0]
