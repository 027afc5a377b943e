"""The cache of all that follows export: a hit gives what a cold compile would, and nothing stale."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim

import trtsplit
from tests.cases import CASES, Fn, rnd
from tests.flow_models import Branches
from tests.models import Counter, Nested, Stack
from tests.networks import through_networks
from tests.support import assert_matches
from trtsplit.converters.healing import healer
from trtsplit.converters.torch_trt import internals

X = (rnd(4, 4),)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture
def compile_(tmp_path):
    def run(model, args=X, kwargs=None, **settings):
        return trtsplit.compile(model, args, kwargs, cache_dir=tmp_path, **{"min_block_size": 1, **settings})

    return run


def hit(compiled):
    return "lower_seconds" not in compiled.stats


@pytest.mark.parametrize(
    "name",
    [
        *("input_mutation_returned", "rng_order", "symint_crossed", "data_dependent_size"),
        *("weight_on_both_sides", "odd_outputs", "cond", "autocast_and_no_grad"),
    ],
)
def test_a_hit_gives_the_same_model(name, compile_, warnings_logged, caplog, tmp_path):
    model, args, shapes, forced, block = CASES[name]()
    settings = {"dynamic_shapes": shapes, "torch_executed_ops": forced, "min_block_size": block}
    cold, warnings = compile_(model, args, **settings), warnings_logged()
    caplog.clear()
    warm = compile_(model, args, **settings)
    assert hit(warm) and not hit(cold) and warm.stats["built"] == 0 and warnings_logged() == warnings
    assert warm.plan == cold.plan and warm.engines == cold.engines
    assert warm.state_dict().keys() == cold.state_dict().keys()
    assert_matches(warm, model, args)
    assert trtsplit.verify(warm, model, args)
    warm.save(tmp_path / "saved")
    assert_matches(trtsplit.load(tmp_path / "saved"), model, args)


class Folding(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.scale = nn.Parameter(rnd(4, 4))

    def forward(self, x):
        return self.second(self.first(x).lgamma() @ (self.scale.exp() + 1))


@pytest.mark.parametrize("shapes", [None, [{0: Dim("rows", max=9)}]])
def test_changed_weights_are_folded_again_and_only_their_engine_is_built(compile_, shapes):
    model = Folding().eval()
    compile_(model, dynamic_shapes=shapes)
    model.scale.data.mul_(0.5)
    warm = compile_(model, dynamic_shapes=shapes)
    assert hit(warm) and (warm.stats["built"], warm.stats["cached"]) == (1, 1)
    assert_matches(through_networks(warm), model, (rnd(7, 4),) if shapes else X, **CLOSE)
    model.first.weight.data.add_(1)
    warm.rebuild()
    assert_matches(through_networks(warm), model, X, **CLOSE)


def test_state_is_each_model_s_own_and_containers_keep_their_classes(compile_):
    first, second, eager = compile_(Counter()), compile_(Counter()), Counter()
    first(*X)
    assert hit(second)
    for _ in range(2):
        assert_matches(second, eager, X)
    args, kwargs = ({"a": rnd(3, 4), "rest": [rnd(3, 4)]},), {"scale": rnd(4), "flag": 3}
    cold, warm = (compile_(Nested(), args, kwargs) for _ in range(2))
    assert hit(warm) and not hit(cold)
    assert_matches(warm, Nested(), args, kwargs)


def test_what_changes_the_result_is_a_miss(compile_, register_converter, monkeypatch):
    def scaled(factor):
        return Fn(lambda x: x.sin() * factor)

    assert [hit(compile_(scaled(factor))) for factor in (2, 2, 3)] == [False, True, False]
    for settings in ({"min_block_size": 2}, {"heal": False}, {"dryrun": True}, {"optimization_level": 1}):
        assert not hit(compile_(scaled(2), **settings))
    assert [hit(compile_(scaled(2), dynamic_shapes=[{0: Dim("n", max=n)}])) for n in (8, 9)] == [False] * 2
    monkeypatch.setattr(healer, "_USER_RULES", {})
    trtsplit.register_rewrite(torch.ops.aten.erfc.default, lambda x: 1 - x.erf())
    assert [hit(compile_(scaled(2))) for _ in range(2)] == [False, True]
    table = {"operation": "SIN"}

    def convert(ctx, target, args, kwargs, name):
        return ctx.net.add_unary(
            args[0], getattr(internals.trt.UnaryOperation, table["operation"])
        ).get_output(0)

    register_converter(torch.ops.aten.sin.default, convert)
    assert [hit(compile_(scaled(2))) for _ in range(2)] == [False, True]
    table["operation"] = "COS"
    assert not hit(compile_(scaled(2)))


def test_a_user_s_pass_always_runs(compile_):
    from torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass import (
        _aten_lowering_pass,
        _remove_lowering_pass,
    )

    calls = []
    compile_(Stack(1))
    _aten_lowering_pass(lambda gm, settings: calls.append(gm) or gm, index=0)
    try:
        assert [hit(compile_(Stack(1))) for _ in range(2)] == [False, False] and len(calls) == 2
    finally:
        _remove_lowering_pass(index=0)


@torch.library.custom_op("cache_test::add_exp", mutates_args=())
def add_exp(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x + y.exp()


add_exp.register_fake(lambda x, y: x + y)


class Healed(nn.Module):
    def __init__(self):
        super().__init__()
        self.end = nn.Parameter(rnd(4, 4))

    def forward(self, x):
        return add_exp(x, self.end)


def test_constants_that_a_rewrite_computed_are_never_stale(compile_, monkeypatch):
    monkeypatch.setattr(healer, "_USER_RULES", {})
    trtsplit.register_rewrite(add_exp, lambda x, y: x + y.exp())
    model = Healed()
    cold, warm = compile_(model), compile_(model)
    assert cold.plan.healed and hit(warm)
    assert_matches(through_networks(warm), model, X, **CLOSE)
    model.end.data.add_(1)
    assert_matches(through_networks(compile_(model)), model, X, **CLOSE)


def test_tied_weights_are_not_taken_for_untied_ones(compile_):
    tied = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    untied = copy.deepcopy(tied)
    tied[1].weight = tied[0].weight
    for model in (tied, untied, tied):
        assert_matches(through_networks(compile_(model)), model, X, **CLOSE)


def test_damage_is_a_miss_and_nothing_is_unpickled(compile_, tmp_path, monkeypatch):
    model = Stack(1)
    program = torch.export.export(model, X)
    compile_(program, None)
    with monkeypatch.context() as patch:
        for owner, name in ((pickle, "loads"), (pickle, "load"), (pickle, "Unpickler"), (torch, "load")):
            patch.setattr(owner, name, None)
        assert hit(compile_(program, None))
    (entry,) = tmp_path.glob("*-compile")
    entry.write_bytes(entry.read_bytes().replace(b"gelu", b"relu"))
    cold, warm = (compile_(program, None) for _ in range(2))
    assert hit(warm) and not hit(cold)
    assert_matches(warm, model, X)


def test_engines_with_or_in_bodies_are_built_for_new_weights(compile_):
    model, x = Branches(torch.lgamma).eval(), rnd(4, 16).abs()
    compile_(model, (x,))
    model.b[0].weight.data.mul_(2)
    warm = compile_(model, (x,))
    assert hit(warm) and warm.stats["built"]
    for args in ((x,), (-x,)):
        assert_matches(through_networks(warm), model, args, **CLOSE)


def test_a_literal_in_a_branch_is_in_the_key(compile_):
    def branching(last):
        def shifted(x):
            return x + torch.tensor([1.0] * 15 + [last]).view(4, 4)

        return Fn(lambda x: torch.cond(x.abs().sum() > 0, shifted, torch.cos, (x,)))

    for last, is_hit in ((2.0, False), (2.0, True), (3.0, False)):
        compiled = compile_(branching(last), dryrun=True)
        assert hit(compiled) == is_hit
        assert_matches(through_networks(compiled), branching(last), X, **CLOSE)
