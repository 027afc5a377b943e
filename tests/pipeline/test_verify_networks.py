"""``trtsplit.verify`` evaluates each engine's network."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import trtsplit
from tests.cases import Fn, Fn2, rnd
from tests.decoders import Cached
from tests.models import Stack, X, dry
from tests.networks import on_networks_and_engines, through_networks
from tests.support import assert_matches
from trtsplit.converters.torch_trt.internals import get_trt_tensor, trt

aten = torch.ops.aten
UNCHECKED = {"check_values": False}


def cosine(ctx, target, args, kwargs, name):
    return ctx.net.add_unary(args[0], trt.UnaryOperation.COS).get_output(0)


class Wave(nn.Module):
    def forward(self, x):
        return x.sin() + 1


def waves():
    return nn.Sequential(nn.Linear(4, 4), Wave(), nn.Linear(4, 4), Wave())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_first_wrong_op_is_named_with_its_module_and_line(register_converter, dtype):
    register_converter(aten.sin.default, cosine)
    model, x = waves().to(dtype), X[0].to(dtype)
    compiled = dry(model, (x,), **UNCHECKED)
    result = trtsplit.verify(compiled, model, x)
    wrong = result.first_wrong_op
    assert not result and result.first_divergence == wrong.segment == "_run_on_acc_0"
    assert (wrong.node, wrong.module, wrong.code) == ("sin", "1", "return x.sin() + 1")
    assert "test_verify_networks.py:" in wrong.source and wrong.source in str(result)
    assert result.compared == ("pytorch", "networks") and "not TensorRT's kernels" in str(result)
    without = trtsplit.verify(compiled, model, x, networks=False)
    assert without and without.compared == ("pytorch",)
    assert not torch.allclose(through_networks(compiled)(x), model(x), atol=0.1)


@pytest.mark.gpu
def test_on_a_gpu_a_converters_fault_is_told_from_rounding(register_converter):
    model = waves()
    result = trtsplit.verify(trtsplit.compile(model, X, min_block_size=1), model, X, rtol=1e-5, atol=1e-6)
    assert result.compared == ("pytorch", "networks", "engines") and not result.first_wrong_op
    assert result or "TensorRT's rounding" in str(result)
    register_converter(aten.sin.default, cosine)
    result = trtsplit.verify(trtsplit.compile(model, X, min_block_size=1, **UNCHECKED), model, X)
    assert (
        result.ran_engines
        and result.first_wrong_op.node == "sin"
        and "fault of the conversion" in str(result)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_and_ties_raise_no_alarm(dtype):
    class Ranked(Stack):
        def forward(self, x):
            y = (super().forward(x) * 2).round()
            return y.topk(3).indices, y.argmin(1), y.gather(1, y.topk(2).indices), (x / 0.3).floor()

    torch.manual_seed(0)
    model, x = Ranked(8).to(dtype), rnd(64, 4).to(dtype)
    result = trtsplit.verify(dry(model, (x,)), model, x)
    assert result and not result.unchecked and result.networks[0].compared > 30, str(result)


def test_an_undefined_element_is_blamed_on_its_op_unless_it_is_dropped(register_converter):
    def unguarded(ctx, target, args, kwargs, name):
        at = get_trt_tensor(ctx, torch.tensor([0, 9]), name)
        return ctx.net.add_gather(args[0], at, 0).get_output(0)

    register_converter(aten.sin.default, unguarded)
    x = torch.zeros(2)
    dropped, kept = Fn(lambda x: x.sin().exp()[:1] * 2), Fn(lambda x: x.sin().exp() * 2)
    assert trtsplit.verify(dry(dropped, (x,), **UNCHECKED), dropped, x)
    wrong = trtsplit.verify(dry(kept, (x,), **UNCHECKED), kept, x).first_wrong_op
    assert wrong.node == "sin" and "leaves undefined" in wrong.problem


def test_a_layer_that_the_evaluator_lacks_is_reported_as_not_checked(register_converter):
    def ragged(ctx, target, args, kwargs, name):
        lengths = get_trt_tensor(ctx, torch.full((1, 2, 1), 4, dtype=torch.int32), name)
        return ctx.net.add_ragged_softmax(args[0], lengths).get_output(0)

    register_converter(aten.sin.default, ragged)
    model, x = Wave(), rnd(1, 2, 4)
    result = trtsplit.verify(dry(model, (x,), **UNCHECKED), model, x)
    assert result.compared == ("pytorch",) and "ragged softmax" in result.unchecked[0].unchecked
    assert str(result).endswith("1 network(s) not checked.")


def test_a_loaded_folder_is_converted_again(register_converter, tmp_path):
    model, n = Fn2(lambda x, y: x.sin().sum(0) + y.exp().sum(0)), Dim("n", max=16)
    register_converter(aten.sin.default, cosine, supports_dynamic_shapes=True)
    settings = {"dynamic_shapes": ({0: n}, {0: 2 * n}), "min_block_size": 1, **UNCHECKED}
    trtsplit.compile(model, (rnd(3, 4), rnd(6, 4)), **settings).save(tmp_path)
    for rows in (5, 1):
        result = trtsplit.verify(trtsplit.load(tmp_path), model, (rnd(rows, 4), rnd(2 * rows, 4)))
        assert "converted again" in str(result) and result.first_wrong_op.node == "sin", str(result)
    other = Fn2(lambda x, y: x.sin().sum(0) + y.exp().sum(0) * 1.0000001)
    result = trtsplit.verify(trtsplit.load(tmp_path), other, (rnd(3, 4), rnd(6, 4)))
    assert result.unchecked and "different graph" in result.note


def test_engines_inside_branches_are_checked_when_they_run(register_converter):
    register_converter(aten.sin.default, cosine)
    model = Fn(lambda x: torch.cond(x.sum() > 0, lambda y: y.sin().erf(), lambda y: y.exp().erf(), (x,)))
    x = X[0].abs()
    compiled = dry(model, (x,), torch_executed_ops=["aten.erf"], **UNCHECKED)
    wrong = trtsplit.verify(compiled, model, x).first_wrong_op
    assert wrong.op == "aten.sin.default" and ".true." in wrong.segment
    result = trtsplit.verify(compiled, model, -x)
    assert result and [network.name for network in result.unchecked] == [wrong.segment]


@on_networks_and_engines
def test_a_model_runs_through_its_networks_at_other_sizes(through):
    model = Fn(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True).cumsum(2)[:, :, -1])
    compiled = through(dry(model, (rnd(1, 2, 4, 8),), dynamic_shapes=({2: Dim("n", max=16)},)))
    for rows in (4, 7):
        assert_matches(compiled, model, (rnd(1, 2, rows, 8),), rtol=5e-3, atol=5e-3)
    assert compiled.runs == 2
    with pytest.raises(trtsplit.ModelError):
        compiled(rnd(1, 2, 17, 8))


def test_through_networks_fails_if_no_network_ran():
    with pytest.raises(AssertionError, match="no network ran"):
        through_networks(dry(Wave(), min_block_size=5))(*X)


def test_a_compile_from_the_cache_has_its_networks_evaluated(tmp_path):
    model = waves()
    compiled = [trtsplit.compile(model, X, min_block_size=1, cache_dir=tmp_path) for _ in range(2)][1]
    result = trtsplit.verify(compiled, model, X)
    assert compiled.stats["cached"] and result and result.networks[0].compared and not result.unchecked


@pytest.mark.parametrize("shape", [(2, 3, 8, 4), (2, 3, 8)])
def test_a_cache_that_the_model_writes_is_checked_and_left_alone(shape):
    model, args = Cached(shape=shape).eval(), (rnd(2, 3, 1, *shape[3:]), torch.tensor([3]))
    compiled = dry(model, args)
    result = trtsplit.verify(compiled, model, args)
    assert result and result.networks[0].compared and not result.unchecked, str(result)
    assert torch.equal(compiled.state_dict()["cache"], Cached(shape=shape).cache)


def test_a_loop_inside_an_engine_is_compared_as_one_op():
    model, x = nn.GRU(4, 8).eval(), rnd(5, 2, 4)
    result = trtsplit.verify(dry(model, (x,)), model, x)
    assert result and result.networks[0].compared and not result.unchecked, str(result)


@pytest.mark.parametrize(
    ("fn", "shows"),
    [
        (lambda x: x.sqrt() + 1, True),
        (lambda x: (x.sqrt() + 1).nan_to_num(), True),
        (lambda x: torch.where(x > 0, x.sqrt() + 1, x), False),
    ],
)
def test_a_number_in_place_of_nan_is_wrong_unless_it_is_dropped(fn, shows, register_converter):
    def root_of_magnitude(ctx, target, args, kwargs, name):
        magnitude = ctx.net.add_unary(args[0], trt.UnaryOperation.ABS).get_output(0)
        return ctx.net.add_unary(magnitude, trt.UnaryOperation.SQRT).get_output(0)

    register_converter(aten.sqrt.default, root_of_magnitude)
    result = trtsplit.verify(dry(Fn(fn), X, **UNCHECKED), Fn(fn), X)
    assert not result.unchecked and bool(result) != shows
    assert not shows or (result.first_wrong_op.node == "sqrt" and "NaN" in result.first_wrong_op.problem)


def test_a_wrong_shape_is_blamed_on_the_converter_that_began_it(register_converter):
    def without_keepdim(ctx, target, args, kwargs, name):
        return ctx.net.add_reduce(args[0], trt.ReduceOperation.MAX, 2, False).get_output(0)

    register_converter(aten.amax.default, without_keepdim)
    model, x = Fn(lambda x: x * x.amax(1, keepdim=True).sin().tanh()), rnd(4, 4)
    wrong = trtsplit.verify(dry(model, (x,), **UNCHECKED), model, x).first_wrong_op
    assert wrong.node == "amax" and "shape [4] for [4, 1], which shows in mul" in wrong.problem
    assert [node.name for node in dry(model, (x,), heal=False).plan.fallbacks] == ["amax"]


@pytest.mark.parametrize(
    "fn",
    [lambda x: x.view(-1, 2, 4).mean(1), lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 4))[: x.shape[0]].sin()],
)
def test_a_folder_is_converted_again_where_export_assumed_more_than_a_range(fn, tmp_path):
    model, shapes = Fn(fn), ({0: Dim.DYNAMIC(min=5, max=64)},)
    trtsplit.compile(model, (rnd(10, 4),), dynamic_shapes=shapes, min_block_size=1).save(tmp_path / "saved")
    result = trtsplit.verify(trtsplit.load(tmp_path / "saved"), model, rnd(14, 4))
    assert result and "networks" in result.compared and not result.unchecked
