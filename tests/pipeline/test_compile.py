"""``trtsplit.compile``: values, state, warnings and errors."""

import copy

import pytest
import torch
from torch.export import Dim

import trtsplit
from tests.cases import Fn, rnd
from tests.models import Counter, Stack, X, dry
from tests.networks import through_networks
from tests.support import (
    PARTITIONERS,
    assert_engine_contract,
    assert_matches,
    assert_same,
    isolate_engines,
)

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a host without CUDA")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum(0).tanh() * x.shape[0],
        lambda x: x.sum(0).tanh().expand(x.shape[0], 4).sin(),
        lambda x: x.sum(0).tanh().sin() * (x.shape[0] ** -0.5),
        lambda x: x.tanh().sin() * (x.shape[0] * 0.5),
        lambda x: x.tanh().sin() / (x.shape[0] / 2),
        lambda x: x.tanh().sum().expand(torch.sym_max(x.shape[0], 5)).cos(),
        lambda x: (x.sin().tanh().reshape(-1, 2).tanh().cos(), x.shape[0] > 3, x.shape[0] / 2),
        lambda x: x.sin() * x.abs().sum().long().item(),
        lambda x: x[x.tanh() > 0].sin() + 1,
    ],
)
def test_symbolic_scalars(fn):
    shapes = [{0: Dim("b", min=2, max=16)}]
    compiled = dry(Fn(fn), dynamic_shapes=shapes, torch_executed_ops=["aten.tanh"], dryrun=False)
    assert_engine_contract(compiled.split)
    assert compiled.engines and not compiled.plan.recovered
    for n in (2, 7):
        assert_matches(compiled, Fn(fn), (rnd(n, 4),))


@pytest.mark.parametrize("fast", PARTITIONERS)
def test_mutated_buffers_carry_over_and_the_original_is_left_alone(fast):
    model = Counter()
    eager, compiled = copy.deepcopy(model), dry(model, dryrun=False, use_fast_partitioner=fast)
    isolate_engines(compiled.split)
    for _ in range(3):
        assert_matches(compiled, eager, X)
    assert_same(
        dict(compiled.state_dict()) | {}, {name: eager.state_dict()[name] for name in compiled.state_dict()}
    )
    assert not model.total.any() and compiled.engines


def test_an_exported_program_is_left_unchanged():
    program = torch.export.export(Fn(lambda x: x.detach().sin().to(torch.float16).cos()), X)
    before = str(program)
    assert_matches(dry(program, None), program.module(), X)
    assert str(program) == before


def test_side_effects_run_once_and_in_order():
    seen = []

    @torch.library.custom_op("trtsplit_tests::record", mutates_args=())
    def record(x: torch.Tensor, tag: int) -> None:
        seen.append(tag)

    record.register_fake(lambda x, tag: None)
    torch.fx.has_side_effect(torch.ops.trtsplit_tests.record.default)

    def fn(x):
        record(x.sin().cos(), 1)
        record(torch.ones(2), 2)
        return x.exp()

    compiled = dry(Fn(fn))
    assert seen == []
    compiled(*X)
    assert seen == [1, 2]


def test_a_constant_output_is_fresh_at_each_call():
    compiled = dry(Fn(lambda x: (x.sin(), torch.zeros(2))))
    compiled(*X)[1].add_(1)
    assert not compiled(*X)[1].any()


def test_an_integer_tensor_never_meets_a_rounded_scalar():
    model, args = Fn(lambda x: (x + 1) * 0.5), (torch.arange(5),)
    compiled = dry(model, args, heal=False)
    assert not compiled.plan.fallbacks
    assert_matches(through_networks(compiled), model, args)


def test_truncate_double_builds_float64_work():
    model, args = Fn(lambda x: x.sin().cos() * 2), (rnd(4, 4).double(),)
    assert not dry(model, args).plan.engines
    assert len(dry(model, args, truncate_double=True, dryrun=False).engines) == 1


@needs_no_gpu
def test_running_in_pytorch_is_said_once(warnings_logged):
    compiled = dry(Fn(torch.sin), dryrun=False)
    compiled(*X), compiled(*X)
    assert warnings_logged() == [
        "CUDA is not available, so the TensorRT segments run in PyTorch, not as engines."
    ]


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (Fn(torch.sin), {"min_block_size": 5}, "no segment reaches min_block_size=5"),
        (Fn(torch.sin), {"torch_executed_ops": ["aten.sin"]}, "torch_executed_ops names aten.sin"),
        (Fn(lambda x: x), {}, "computes nothing"),
        (Fn(torch.sin), {"torch_executed_ops": ["aten.cos"]}, "'aten.cos' matches nothing"),
        (Fn(torch.sin), {"torch_executed_modules": ["head"]}, "'head' matches nothing"),
        (Fn(torch.sin), {"dynamic_shapes": [{0: Dim.DYNAMIC}]}, "no upper bound"),
    ],
)
def test_warnings(model, settings, message, warnings_logged):
    dry(model, **settings)
    (warning,) = warnings_logged()
    assert message in warning


def test_a_model_that_will_not_export():
    with pytest.raises(trtsplit.ModelError, match=r"(?s)can't be exported.*torch\.cond"):
        dry(Fn(lambda x: x + 1 if x.sum() > 0 else x))
    with pytest.raises(trtsplit.ModelError, match="example inputs"):
        trtsplit.compile(Stack())


def test_inductor_compiles_the_pytorch_segments():
    from torch._dynamo.utils import counters

    model, before = Fn(lambda x: x.sin().tanh().cos()), counters["stats"]["unique_graphs"]
    assert_matches(dry(model, torch_executed_ops=["tanh"], fallback_backend="inductor"), model, X)
    assert counters["stats"]["unique_graphs"] == before + 1
