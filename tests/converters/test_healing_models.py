"""Healing through ``trtsplit.compile``: real plans and real builds."""

import pytest
import torch
import torch.nn.functional as F

import trtsplit
from benchmarks.models import NATURAL
from tests.converters.healing_support import Call, assert_same, tensorrt  # noqa: F401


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
