"""Real converters and the real builder fail here on purpose, and the compile goes on."""

import pytest
import torch
from torch import nn

import trtsplit
from tests.cases import Fn, rnd
from tests.support import assert_matches, engine_ops
from trtsplit.converters.engines import bisection, network
from trtsplit.converters.torch_trt import internals
from trtsplit.pipeline import planner

aten = torch.ops.aten
X = (rnd(4, 4),)


def layers(x):
    for _ in range(3):
        x = x.sin().erf().cos()
    return x


def throws(ctx, target, args, kwargs, name):
    raise RuntimeError("broken on purpose")


def invalid_layer(ctx, target, args, kwargs, name):
    layer = ctx.net.add_shuffle(args[0])
    layer.reshape_dims = (3, 7)
    return layer.get_output(0)


def wrong_rank(ctx, target, args, kwargs, name):
    layer = ctx.net.add_shuffle(args[0])
    layer.reshape_dims = (16,)
    return layer.get_output(0)


def refused_by_builder(ctx, target, args, kwargs, name):
    """Converts cleanly, but holds an assertion that is false at build time."""
    net, trt = ctx.net, internals.trt
    shape = net.add_shape(args[0]).get_output(0)
    never = net.add_elementwise(shape, shape, trt.ElementWiseOperation.LESS).get_output(0)
    net.add_assertion(never, "refused on purpose")
    return net.add_identity(args[0]).get_output(0)


def compile_(model, **settings):
    return trtsplit.compile(model, X, **{"min_block_size": 1, "heal": False} | settings)


@pytest.mark.parametrize(
    ("converter", "stage", "error"),
    [
        (throws, "converter", "broken on purpose"),
        (invalid_layer, "converter", "rejected"),
        (wrong_rank, "converter", "shape [16] for [4, 4]"),
        (refused_by_builder, "builder", "refused on purpose"),
    ],
)
def test_the_node_at_fault_and_its_like_go_in_one_round(
    converter, stage, error, register_converter, warnings_logged, monkeypatch, tmp_path
):
    register_converter(aten.erf.default, converter)
    rounds, place = [], planner.Planner.place
    monkeypatch.setattr(planner.Planner, "place", lambda self: rounds.append(1) or place(self))
    compiled = compile_(Fn(layers), failure_dir=tmp_path)
    (entry,) = compiled.plan.recovered
    assert (entry.stage, entry.action, entry.nodes) == (stage, "pytorch", ("erf", "erf_1", "erf_2"))
    assert error in entry.error and len(rounds) == 2 and len(compiled.engines) == 4
    assert [error in warning for warning in warnings_logged()] == [True]
    assert "erf" not in engine_ops(compiled.split)
    assert_matches(compiled, Fn(layers), X)
    (path,) = tmp_path.iterdir()
    assert [n.target for n in torch.export.load(path).graph.nodes if n.op == "call_function"] == [
        aten.erf.default
    ]


def test_the_producer_of_a_bad_tensor_is_blamed_not_its_reader(register_converter):
    register_converter(aten.erf.default, wrong_rank)
    model = Fn(lambda x: (x.erf() @ x).cos())
    assert [node.name for node in compile_(model).plan.fallbacks] == ["erf"]


def test_a_failing_node_is_healed_if_it_can_be(register_converter):
    register_converter(aten.leaky_relu.default, throws)
    model = Fn(lambda x: nn.functional.leaky_relu(x.sin()).cos())
    compiled = compile_(model, heal=True)
    assert len(compiled.engines) == 1 and [entry.action for entry in compiled.plan.recovered] == ["healed"]
    assert_matches(compiled, model, X)


def test_an_engine_that_built_is_not_built_again(register_converter, monkeypatch):
    register_converter(aten.erf.default, refused_by_builder)
    built, build = [], network.Network.build

    def counting(self):
        built.append([n.name for n in self.module.graph.nodes if n.op == "call_function"])
        return build(self)

    monkeypatch.setattr(network.Network, "build", counting)
    compile_(Fn(lambda x: x.exp().abs().tanh().sin().erf().cos()), torch_executed_ops=["tanh"])
    assert built.count(["exp", "abs_1"]) == 1


def test_recovery_is_bounded(register_converter, monkeypatch):
    register_converter(aten.erf.default, refused_by_builder)
    monkeypatch.setattr(planner, "MAX_ROUNDS", 2)

    def all_different(x):
        for size in (2, 3, 5, 6, 7):
            x = x.sum().expand(size).erf()
        return x

    assert_matches(compile_(Fn(all_different)), Fn(all_different), X)


@pytest.mark.parametrize("setting", ["require_full_compilation", "pass_through_build_failures"])
def test_strict_settings_make_a_failure_an_error(setting, register_converter):
    register_converter(aten.erf.default, throws)
    with pytest.raises(trtsplit.TrtsplitError, match=rf"(?s){setting}.*erf_2.*broken on purpose"):
        compile_(Fn(layers), **{setting: True})


def test_a_throwing_pass_is_skipped_from_an_undamaged_graph():
    from torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass import (
        _aten_lowering_pass,
        _remove_lowering_pass,
    )

    @_aten_lowering_pass(index=0)
    def vandal(gm, settings):
        for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = aten.exp.default
        raise ValueError("half done")

    try:
        compiled = compile_(Fn(layers))
    finally:
        _remove_lowering_pass(index=0)
    assert [entry[:4] for entry in compiled.plan.recovered] == [
        ("lowering", "vandal", "ValueError: half done", "skipped")
    ]
    assert_matches(compiled, Fn(layers), X)


@pytest.mark.parametrize(
    ("fn", "in_pytorch"),
    [
        (lambda x: torch.view_as_real(torch.view_as_complex(x.sin().view(4, 2, 2)) * (1 + 2j)).cos(), False),
        (lambda x: torch.fft.fftn(x.sin()).real.cos(), False),
        (lambda x: torch.fft.fft(x.sin(), 2048).real.cos(), True),
        (lambda x: torch.complex(x.sin(), x) * 2, True),
    ],
)
def test_complex_values(fn, in_pytorch):
    compiled = compile_(Fn(fn))
    assert compiled.engines and bool(compiled.plan.fallbacks) == in_pytorch
    assert_matches(compiled, Fn(fn), X)


def test_outputs_that_a_converter_passes_on_get_their_own_bindings():
    model = Fn(lambda x: ((h := x.sin()), h.clone(), h.clone().tanh(), (x.clone() + 1).sum()))
    compiled = compile_(model, require_full_compilation=True)
    assert len(compiled.plan.engines[0].outputs) == 4 and compiled.engines


def test_a_users_converter_counts(register_converter):
    @torch.library.custom_op("trtsplit_tests::flip_sign", mutates_args=())
    def flip_sign(x: torch.Tensor) -> torch.Tensor:
        return -x

    flip_sign.register_fake(torch.empty_like)
    model = Fn(lambda x: flip_sign(x.sin()).cos())
    assert len(compile_(model).engines) == 2
    negate = internals.trt.UnaryOperation.NEG
    register_converter(
        torch.ops.trtsplit_tests.flip_sign.default,
        lambda ctx, target, args, kwargs, name: ctx.net.add_unary(args[0], negate).get_output(0),
    )
    assert len(compile_(model).engines) == 1


def test_a_bad_item_of_a_tuple_is_blamed_on_its_converter():
    model = Fn(lambda x: torch.native_layer_norm(x.sin(), [4], None, None, 1e-5)[1].cos())
    compiled = compile_(model)
    assert {node.name for node in compiled.plan.fallbacks if node.role == "compute"} == {"native_layer_norm"}
    assert_matches(compiled, model, X)


def many_shapes(x):
    for size in range(2, 22):
        x = x.flatten().repeat(6)[:size].sin().erf().cos()
    return x


def test_many_refusals_are_found_in_one_round(register_converter, monkeypatch):
    register_converter(aten.erf.default, refused_by_builder)
    rounds, place = [], planner.Planner.place
    monkeypatch.setattr(planner.Planner, "place", lambda self: rounds.append(1) or place(self))
    plan = compile_(Fn(many_shapes)).plan
    assert len(rounds) == 2
    assert [(n.op, n.reason.kind) for n in plan.fallbacks] == [("aten.erf.default", "builder_failed")] * 20


def test_a_node_that_fails_only_next_to_another_doesnt_take_its_like_along(register_converter):
    def refused_after_sin(ctx, target, args, kwargs, name):
        if "sin" in args[0].name:
            return refused_by_builder(ctx, target, args, kwargs, name)
        return ctx.net.add_unary(args[0], internals.trt.UnaryOperation.ERF).get_output(0)

    register_converter(aten.erf.default, refused_after_sin)
    (node,) = compile_(Fn(lambda x: x.cos().erf().sin().erf().exp())).plan.fallbacks
    assert node.name == "erf_1" and "together with its neighbours" in node.reason.text


def test_bystanders_of_a_recovery_that_gives_up_are_not_blamed(register_converter, monkeypatch):
    register_converter(aten.erf.default, refused_by_builder)
    monkeypatch.setattr(planner, "MAX_ROUNDS", 1)
    monkeypatch.setattr(bisection, "MAX_BISECTIONS", 1)
    register_converter(aten.tan.default, refused_by_builder)
    model = Fn(lambda x: x.erf().sin().tan().cos())
    with pytest.raises(trtsplit.BuildError, match="gave up"):
        compile_(model)
    monkeypatch.setattr(planner, "MAX_ROUNDS", 2)
    register_converter(aten.atan.default, refused_by_builder)
    plan = compile_(Fn(lambda x: model(x).atan().exp())).plan
    kinds = {node.name: node.reason.kind for node in plan.fallbacks}
    assert kinds == dict.fromkeys(("erf", "tan", "atan"), "builder_failed") | {
        "cos": "gave_up",
        "exp": "gave_up",
    }
    assert [entry.nodes for entry in plan.recovered] == [("erf",), ("tan",), ("atan",)]
