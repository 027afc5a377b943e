import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

from tests.distributed.copies import layout_bytes
from tests.distributed.models import Block, Then, block_plan, check, llama, llama_plan
from tests.distributed.pool import on_ranks

PRODUCERS = {
    "relu": torch.relu,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "scaled": lambda x: x * 2.0,
    "gated": lambda x: F.silu(x) * x,
    "norm": lambda x: F.layer_norm(x + 1, (8,)),
    "cast": lambda x: x.double().float(),
    "dropout": lambda x: F.dropout(x.tanh(), training=False).contiguous(),
}


def total(x):
    return x.sum((0, 1, 2))


def assert_copies_only_without_the_pass(model, x, plan):
    assert layout_bytes(check(model, (x,), plan, layout=False), x) > 0
    assert layout_bytes(check(model, (x,), plan), x) == 0


@pytest.mark.parametrize("producer", PRODUCERS)
@on_ranks()
def test_a_gather_that_feeds_a_matmul(producer):
    model = nn.Sequential(Then(PRODUCERS[producer]), Then(total, nn.Linear(8, 6)))
    for dim in (1, 2) if producer == "norm" else (1, 2, 3):
        plan = {"0": SequenceParallel(sequence_dim=dim), "1.first": ColwiseParallel()}
        assert_copies_only_without_the_pass(model, torch.randn(2, 4, 6, 8), plan)


@pytest.mark.parametrize("bias", [True, False])
@on_ranks()
def test_a_matmul_that_feeds_a_scatter(bias):
    model = Then(total, nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 6, bias=bias)))
    for dim in 1, 2, 3:
        plan = {"first.0": ColwiseParallel(), "first.2": RowwiseParallel(output_layouts=Shard(dim))}
        assert_copies_only_without_the_pass(model, torch.randn(2, 4, 6, 8), plan)


@on_ranks()
def test_a_matmul_that_feeds_a_gather_that_feeds_a_matmul():
    model = Then(total, nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 6)))
    assert_copies_only_without_the_pass(model, torch.randn(2, 4, 6, 8), {"first.*": ColwiseParallel()})


@on_ranks()
def test_a_batched_matmul_on_either_side():
    class Batched(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.rows, self.whole = nn.Tanh(), nn.Tanh(), nn.Linear(6, 2)

        def forward(self, x):
            y = self.inner(x)
            return self.whole(self.rows(y @ y.mT)).sum((0, 1))

    plan = {"inner": SequenceParallel(sequence_dim=2), "rows": SequenceParallel(), "whole": ColwiseParallel()}
    assert_copies_only_without_the_pass(Batched(), torch.randn(2, 6, 8), plan)


@on_ranks()
def test_more_layers_add_no_copies():
    """What is left is at the ends: the model's input and output are in the caller's layout."""
    x, ids = torch.randn(2, 6, 12), torch.randint(64, (2, 6))
    plan = block_plan("*.", sequence=True)
    two, three = (check(nn.Sequential(*(Block() for _ in range(n))), (x,), plan) for n in (2, 3))
    assert layout_bytes(two, x) == layout_bytes(three, x)
    part = check(llama(), (ids,), llama_plan(sequence=True))
    assert layout_bytes(part, ids) == part(ids).logits.nbytes


@on_ranks()
def test_views_and_outputs_survive_the_new_layout():
    model, x = Block(lambda h: h.view(12, 24).cos().view(2, 6, 24)), torch.randn(2, 6, 12)
    assert check(model, (x,), block_plan(sequence=True))(x).is_contiguous()


@on_ranks()
def test_an_exported_graph_permutes_before_the_collective():
    """An engine's output is contiguous, so the layout must be an op that can end one."""
    x = torch.randn(2, 6, 12)
    graph = (
        torch.export.export(check(Block(), (x,), block_plan(sequence=True)), (x,)).run_decompositions().graph
    )
    shapes = [tuple(n.args[0].meta["val"].shape) for n in graph.nodes if "_tensor.default" in str(n.target)]
    assert shapes[:4:2] == [(3, 2, 12), (6, 2, 12)]
