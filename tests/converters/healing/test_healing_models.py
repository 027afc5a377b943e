"""Healing through ``trtsplit.compile``: real plans and real builds."""

import pytest
import torch
import torch.nn.functional as F

import trtsplit
from benchmarks.models import NATURAL
from tests.converters.healing.support import Call, assert_same, tensorrt  # noqa: F401


def test_a_rewrite_joins_two_engines_unless_it_is_off_or_forced_out():
    model = Call(lambda x: F.avg_pool2d(x.relu(), 3, 2, ceil_mode=True).tanh())
    args = (torch.randn(1, 2, 8, 8),)

    def planned(**settings):
        return trtsplit.compile(model, args, min_block_size=1, dryrun=True, **settings)

    healed = planned()
    assert len(healed.plan.engines) == 1
    assert [entry.rule for entry in healed.plan.healed] == ["avg_pool"]
    assert_same(healed.split(*args), model(*args))
    for settings in ({"heal": False}, {"torch_executed_ops": {torch.ops.aten.avg_pool2d.default}}):
        plan = planned(**settings).plan
        assert (len(plan.engines), plan.healed) == (2, ())


KEYS = torch.linspace(-1, 1, 18).reshape(1, 1, 3, 6)
BREAKS = {
    "pool": lambda x, i: F.max_pool1d(x, 3, 2, 1, 2, True) + F.avg_pool1d(x, 3, 2, 0, True),
    "adaptive_max_pool": lambda x, i: F.adaptive_max_pool1d(x, 4),
    "causal_attention": lambda x, i: F.scaled_dot_product_attention(
        x[None, None], KEYS, KEYS, is_causal=True
    ),
    "extreme": lambda x, i: x.max(1).indices + x.min(1).indices,
    "vector_topk": lambda x, i: x[0].topk(2).indices // 2,
    "histogram": lambda x, i: x.histc(4, -1, 1),
    "search": lambda x, i: torch.bucketize(x, KEYS.flatten()),
    "scan": lambda x, i: x.cummax(1).values,
    "scatter_add": lambda x, i: x.scatter_add(1, i, x) + x.index_add(1, i[0], x),
    "scatter_mean": lambda x, i: x.scatter_reduce(1, i, x, "mean"),
    "scatter_value": lambda x, i: x.scatter(1, i, 0.5) + x.gather(1, i),
    "all": lambda x, i: (x > -1).all(1),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", BREAKS)
def test_each_kind_of_break_builds_as_one_engine(name, dynamic):
    model = Call(lambda x, i: BREAKS[name](x.tanh(), i).float() * 2)
    args = torch.randn(4, 6), torch.randint(6, (4, 6))
    rows = {0: torch.export.Dim("rows", min=2, max=32)}
    compiled = trtsplit.compile(
        model, args, dynamic_shapes=((rows, rows),) if dynamic else None, min_block_size=1
    )
    assert (len(compiled.engines), compiled.plan.fallbacks) == (1, ())
    assert_same(compiled.split(*args), model(*args))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nfnet", "rt_detr", "volo", "detr"])
def test_real_models_build_as_one_engine(name):
    model, args = NATURAL[name]()
    compiled = trtsplit.compile(model, args)
    assert len(compiled.engines) == 1
    assert compiled.plan.healed
    assert compiled.plan.flop_coverage == 1
    with torch.no_grad():
        torch.testing.assert_close(compiled.split(*args), model(*args), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_only_the_experts_of_mixtral_stay_in_pytorch():
    model, args = NATURAL["mixtral"]()
    compiled = trtsplit.compile(model, args, min_block_size=1)
    assert all("grouped_mm" in node.op for node in compiled.plan.fallbacks if node.causes)
    with torch.no_grad():
        torch.testing.assert_close(compiled.split(*args), model(*args), rtol=1e-4, atol=1e-4)
