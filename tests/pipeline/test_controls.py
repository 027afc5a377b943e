"""The settings that steer placement, through ``trtsplit.compile``."""

import pickle

import pytest
import torch
from torch import nn

import trtsplit
from tests.cases import Fn, Fn2, rnd
from tests.models import POOL, Block, Stack, X, dry
from tests.support import (
    PARTITIONERS,
    assert_matches,
    engine_ops,
)


@pytest.mark.parametrize(
    "spelling",
    [
        *(
            "aten.tanh",
            "aten::tanh",
            "torch.ops.aten.tanh.default",
            "aten.tanh.default",
            "tanh",
            "torch.tanh",
        ),
        *(torch.ops.aten.tanh, torch.ops.aten.tanh.default, torch.tanh),
    ],
    ids=range(9),
)
def test_op_spellings(spelling):
    plan = dry(Fn(lambda x: x.sin().tanh().cos()), torch_executed_ops=[spelling]).plan
    assert [node.op for node in plan.fallbacks] == ["aten.tanh.default"]


@pytest.mark.parametrize(
    ("op", "model", "pieces"),
    [
        ("aten.silu", nn.SiLU(inplace=True), {"sigmoid", "mul"}),
        ("aten.layer_norm", nn.LayerNorm(4), {"native_layer_norm"}),
        ("aten.softmax", nn.Softmax(-1), {"_softmax"}),
        ("aten.batch_norm", nn.BatchNorm1d(4).eval(), {"_native_batch_norm_legit_no_training"}),
        ("aten.flatten", nn.Flatten(0), {"_reshape_copy"}),
        ("aten.constant_pad_nd", nn.Sequential(nn.ZeroPad1d(1), nn.Conv1d(4, 4, 3)), {"constant_pad_nd"}),
    ],
)
def test_forcing_holds_through_lowering(op, model, pieces, warnings_logged):
    model = nn.Sequential(Fn(torch.sin), model, Fn(torch.cos))
    compiled = dry(model, torch_executed_ops=[op])
    assert len(compiled.plan.engines) == 2 and not pieces & set(engine_ops(compiled.split))
    assert not warnings_logged()
    assert_matches(compiled, model, X)


@pytest.mark.parametrize(
    ("selector", "modules"),
    [
        (nn.GELU, {f"layers.{i}.act" for i in range(3)}),
        ("torch.nn.modules.activation.GELU", {f"layers.{i}.act" for i in range(3)}),
        ("torch.nn.GELU", {f"layers.{i}.act" for i in range(3)}),
        ("layers.[01].up", {"layers.0.up", "layers.1.up"}),
        ("*.1", {"layers.1", "layers.1.up", "layers.1.act", "layers.1.down"}),
    ],
)
def test_torch_executed_modules(selector, modules):
    plan = dry(Stack(), torch_executed_modules=[selector]).plan
    assert {node.module for node in plan.fallbacks} == modules
    assert {node.reason.kind for node in plan.fallbacks} == {"forced_module"}


@pytest.mark.parametrize("fast", PARTITIONERS)
def test_engine_limits_and_whole_modules(fast):
    model = Stack(4)
    compiled = dry(
        model, max_engine_bytes=1000, keep_whole_modules=[Block], use_fast_partitioner=fast, dryrun=False
    )
    plan = compiled.plan
    assert [{plan.node(n).module[:8] for n in s.nodes} for s in plan.segments] == [
        {f"layers.{i}"} for i in range(4)
    ]
    assert len(compiled.engines) == 4
    assert_matches(compiled, model, X)
    plan = dry(model, torch_executed_ops=["aten.gelu"], max_engines=2, use_fast_partitioner=fast).plan
    assert len(plan.engines) == 2 and plan.flop_coverage == 0.5


def test_quantize_pairs_stay_with_their_op():
    import torch.ao.quantization.fx._decomposed

    q, args = torch.ops.quantized_decomposed, (0.1, 0, -128, 127, torch.int8)
    model = Fn2(
        lambda x, w: (q.dequantize_per_tensor(q.quantize_per_tensor(x.sin(), *args), *args) @ w).cos()
    )
    gm = torch.export.export(model, (*X, *X)).module(check_guards=False)
    _, plan = trtsplit.partition(gm, lambda node: "matmul" not in node.name, min_block_size=1)
    assert [s.nodes for s in plan.segments if not s.engine] == [
        ("quantize_per_tensor", "dequantize_per_tensor", "matmul")
    ]


def test_healing_is_listed_and_can_be_switched_off_or_forced_out():
    args = (rnd(1, 2, 5, 5),)
    healed = dry(POOL, args, dryrun=False)
    assert len(healed.engines) == 1 and [entry.op for entry in healed.plan.healed] == [
        "aten.avg_pool2d.default"
    ]
    assert_matches(healed, POOL, args)
    for settings in (
        {"heal": False},
        {"torch_executed_ops": ["aten.avg_pool2d"]},
        {"torch_executed_modules": ["1"]},
    ):
        plan = dry(POOL, args, **settings).plan
        assert len(plan.engines) == 2 and not plan.healed
    assert dry(POOL, args, plan=healed.plan).plan == healed.plan


def test_a_rewrite_that_gains_nothing_is_not_kept():
    plan = dry(POOL, (rnd(1, 2, 5, 5),), min_block_size=50).plan
    assert not plan.healed and plan.unused_rewrites == ("avg_pool2d",)


def test_a_stored_plan_applies_to_its_own_graph_only(tmp_path):
    first = dry(Stack(), torch_executed_ops=["aten.gelu"], use_fast_partitioner=False)
    first.plan.save(tmp_path / "plan.json")
    model = Stack()  # other weights
    again = trtsplit.compile(model, X, plan=tmp_path / "plan.json")
    assert again.plan == first.plan == pickle.loads(pickle.dumps(first.plan)) and len(again.engines) == 4
    assert_matches(again, model, X)
    for other, args in ((Stack(2), X), (Stack(), (rnd(5, 4),))):
        with pytest.raises(trtsplit.PlanError, match="different graph"):
            trtsplit.compile(other, args, plan=first.plan)
    with pytest.raises(trtsplit.SettingsError, match=r"min_block_size.*plan"):
        trtsplit.compile(model, X, plan=first.plan, min_block_size=9)


def test_require_full_compilation_is_strict_and_lists_each_node():
    model = Fn(lambda x: x.sin().double().cos().float() + torch.rand(4))
    with pytest.raises(AssertionError, match=r"(?s)cos: TensorRT doesn't compute in float64.*rand: .*random"):
        dry(model, require_full_compilation=True)
    assert len(trtsplit.compile(Fn(torch.sin), X, require_full_compilation=True).engines) == 1
    assert len(trtsplit.compile(Fn(torch.t), X, require_full_compilation=True).engines) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_blok_size": 1}, "Did you mean 'min_block_size'"),
        ({"min_block_size": -1}, "min_block_size must be"),
        ({"torch_executed_ops": ["aten.tanhh"]}, "Did you mean 'aten.tanh'"),
        ({"torch_executed_ops": ["aten.add.Tensr"]}, "Did you mean 'aten.add.Tensor'"),
        ({"torch_executed_modules": [nn.ReLU()]}, "takes module classes"),
        ({"optimization_level": 9}, "from 0 to 5"),
        ({"truncate_double": "yes"}, "True or False"),
        ({"target_compute_capabilities": ["6.1"]}, "6.1|TensorRT-RTX"),
        ({"fallback_backend": "tvm"}, "inductor"),
        ({"max_engines": 0, "require_full_compilation": True}, "max_engines.*require_full_compilation"),
        (
            {"keep_whole_modules": [Block], "torch_executed_ops": ["gelu"]},
            "keep_whole_modules.*torch_executed_ops",
        ),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(trtsplit.SettingsError, match=message):
        dry(Stack(1), **settings)
