"""The tests that run engines: ``pytest -m gpu``."""

import copy

import pytest
import torch

import trtsplit
from tests.cases import CASES, Fn, rnd
from tests.models import Counter, Stack
from tests.support import PARTITIONERS, assert_same
from trtsplit.converters.torch_trt import host

pytestmark = pytest.mark.gpu
TF32 = {"rtol": 2e-2, "atol": 2e-2}


def cuda(args):
    return tuple(arg.cuda() for arg in args)


@pytest.mark.parametrize("fast", PARTITIONERS)
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("raw_")])
def test_cases_run_as_engines(name, fast):
    model, args, shapes, forced, block = CASES[name]()
    settings = {"torch_executed_ops": forced, "min_block_size": block, "use_fast_partitioner": fast}
    compiled = trtsplit.compile(model, args, dynamic_shapes=shapes, **settings)
    for inputs in [args, tuple(rnd(7 + i, 4) for i in range(len(args)))][: 1 + bool(shapes)]:
        result = trtsplit.verify(compiled, model, inputs)
        assert result and result.ran_engines == bool(compiled.engines), str(result)


@pytest.mark.parametrize("engine_weights", [True, False])
def test_a_saved_folder_runs_from_either_device(engine_weights, tmp_path):
    model, x = Stack(), rnd(4, 4)
    trtsplit.compile(model, (x,), min_block_size=1, torch_executed_ops=["gelu"]).save(
        tmp_path, engine_weights=engine_weights
    )
    loaded = trtsplit.load(tmp_path)
    assert_same(loaded(x), model(x), **TF32)
    assert_same(loaded(x.cuda()), model(x).cuda(), **TF32)


def test_state_carries_over():
    model, x = Counter().cuda(), rnd(4, 4).cuda()
    eager, compiled = copy.deepcopy(model), trtsplit.compile(model, (x,), min_block_size=1)
    for _ in range(3):
        assert_same(compiled(x), eager(x), **TF32)


def test_integer_inputs_and_truncated_doubles():
    model = Fn(lambda x: x.sum(0).tanh().expand(x.shape[0], 4).sin() * x.shape[0])
    settings = {"min_block_size": 1, "torch_executed_ops": ["tanh"], "truncate_double": True}
    shapes = [{0: torch.export.Dim("b", max=9)}]
    compiled = trtsplit.compile(model, cuda([rnd(3, 4).double()]), dynamic_shapes=shapes, **settings)
    x = rnd(8, 4).double().cuda()
    assert_same(compiled(x), model(x), **TF32)


@pytest.mark.parametrize("fast", PARTITIONERS)
def test_torch_tensorrt_compiles_and_refits_with_our_partitioners(fast):
    dynamo, args = host.tensorrt_module().dynamo, cuda([rnd(4, 4)])
    first, second = Stack().cuda().eval(), Stack().cuda().eval()
    settings = {
        "min_block_size": 1,
        "torch_executed_ops": {"torch.ops.aten.gelu.default"},
        "immutable_weights": False,
    }
    with trtsplit.enabled():
        compiled = dynamo.compile(
            torch.export.export(first, args), args, use_fast_partitioner=fast, **settings
        )
        refitted = dynamo.refit_module_weights(compiled, torch.export.export(second, args))
    assert_same(compiled(*args), first(*args), **TF32)
    assert_same(refitted(*args), second(*args), **TF32)
