"""Whole compiled models. Each test runs on the evaluator, and with ``pytest -m gpu`` on real engines.

``through`` fails any call before which no engine or network has run.
"""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.export import Dim

import trtsplit
from benchmarks import models
from tests.cases import CASES, Fn, rnd
from tests.models import POOL, Counter, Stack, X, dry
from tests.networks import on_networks_and_engines, through_engines
from tests.runtime.boundaries import BOUNDARIES, SETTINGS
from tests.runtime.support import TOLERANCE, assert_close, eager, saved_and_loaded, through_stored
from tests.support import PARTITIONERS, assert_matches, children
from trtsplit.converters.torch_trt import host, internals

DRAWS = {"rand", "randn", "bernoulli", "poisson", "rand_like", "randn_like", "native_dropout"}


def home(through):
    return "cuda" if through is through_engines else "cpu"


@on_networks_and_engines
@pytest.mark.parametrize("name", BOUNDARIES)
def test_every_call_at_a_boundary_is_right(name, through):
    model, args, shapes, calls = BOUNDARIES[name]()
    run = through(trtsplit.compile(model, args, dynamic_shapes=shapes, dryrun=True, **SETTINGS))
    for call in (args, *calls):
        assert_close(run(*call), eager(model)(*call))
    assert not run.plan.recovered


@on_networks_and_engines
@pytest.mark.parametrize("name", ["detector", "empty_batch"])
def test_empty_outputs_in_a_folder_without_engine_weights(name, through, tmp_path):
    model, args, shapes, calls = BOUNDARIES[name]()
    compiled = trtsplit.compile(model, args, dynamic_shapes=shapes, **SETTINGS)
    loaded = saved_and_loaded(compiled, tmp_path, engine_weights=False)
    assert not list(loaded.parameters()) and not list(loaded.buffers())
    run = through_stored(through, loaded, compiled)
    for call in (args, *calls):
        assert_close(run(*call), model(*call))


@on_networks_and_engines
@pytest.mark.slow
@pytest.mark.parametrize("fast", PARTITIONERS)
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("raw_")])
def test_hard_cases(name, fast, through):
    model, args, shapes, forced, block = CASES[name]()
    reference = copy.deepcopy(model)
    settings = {"torch_executed_ops": forced, "min_block_size": block, "use_fast_partitioner": fast}
    compiled = dry(model, args, dynamic_shapes=shapes, **settings)
    if not compiled.plan.engines:
        pytest.skip("its right plan has no engine")
    run = through(compiled)
    if through is through_engines and any(n.op.split(".")[1:2] == [d] for n in run.plan.nodes for d in DRAWS):
        run(*args)  # a GPU draws other numbers than the CPU, so the reference must be there too
        assert (result := trtsplit.verify(run, reference, args)), str(result)
    else:
        assert_matches(run, reference, args, **TOLERANCE)


@on_networks_and_engines
@pytest.mark.parametrize("engine_weights", [True, False])
def test_a_saved_folder_runs_from_either_device(engine_weights, through, tmp_path):
    model = Stack(2)
    compiled = dry(model, torch_executed_ops=["gelu"], dryrun=False)
    run = through_stored(
        through, saved_and_loaded(compiled, tmp_path, engine_weights=engine_weights), compiled
    )
    for device in ("cpu", home(through)):
        assert_close(run(X[0].to(device)), model(*X).to(device))
    assert run.runs == 2 * len(compiled.engines) == 6


@on_networks_and_engines
def test_state_carries_over_and_survives_a_rebuild(through):
    model = nn.Sequential(nn.Linear(4, 4), Counter()).eval()
    reference, compiled = copy.deepcopy(model), dry(model)
    run = through(compiled)
    for _ in range(2):
        assert_close(run(*X), reference(*X))
    with torch.no_grad():
        model[0].weight.neg_(), reference[0].weight.neg_()
    with pytest.raises(trtsplit.StaleWeightsError):
        run(*X)
    compiled.rebuild()
    assert_close(through(compiled)(*X), reference(*X))
    assert compiled.state_dict()["1.total"].device.type == home(through)


@on_networks_and_engines
def test_a_cache_hit_runs_like_a_fresh_build(through, tmp_path):
    model, args, _, calls = BOUNDARIES["detector"]()
    first, second = (trtsplit.compile(model, args, cache_dir=tmp_path, **SETTINGS) for _ in range(2))
    assert (second.stats["built"], second.stats["cached"]) == (0, len(first.engines))
    run = through_stored(through, second, first)
    for call in (args, *calls):
        assert_close(run(*call), model(*call))


@on_networks_and_engines
def test_integer_inputs_and_truncated_doubles(through):
    model = Fn(lambda x: x.sum(0).tanh().expand(x.shape[0], 4).sin() * x.shape[0])
    shapes = [{0: Dim("b", max=9)}]
    run = through(dry(model, (rnd(3, 4).double(),), dynamic_shapes=shapes, truncate_double=True, **SETTINGS))
    assert any(run.plan.node(name).shape is None for name in run.plan.engines[-1].inputs)
    for rows in (8, 1, 0):
        assert_close(run(rnd(rows, 4).double()), model(rnd(rows, 4).double()))


@on_networks_and_engines
def test_healed_ops(through):
    model = Fn(lambda x: torch.fmax(x.sin(), x.cummax(1)[0]))
    run = through(dry(model))
    assert run.plan.healed and run.plan.op_coverage == 1
    assert_close(run(*X), model(*X))
    image = rnd(1, 2, 5, 5)
    run = through(dry(POOL, (image,)))
    assert run.plan.op_coverage == 1
    assert_close(run(image), POOL(image))


@on_networks_and_engines
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype, through):
    model, x = Stack(2).to(home(through), dtype), X[0].to(home(through), dtype)
    assert_close(through(dry(model, (x,), torch_executed_ops=["gelu"]))(x), model(x), rtol=5e-2, atol=5e-2)


@on_networks_and_engines
def test_float8_never_crosses_a_boundary(through):
    def f(x, given):
        small = x.sin().to(torch.float8_e4m3fn)
        return small.float().cos() + given.float(), x.cos().to(torch.float8_e4m3fn)

    model = nn.Module()
    model.forward = f
    args = (rnd(4, 4), rnd(4, 4).to(torch.float8_e4m3fn))
    plan = (run := through(dry(model, args))).plan
    assert not any("float8" in plan.node(n).dtype for s in plan.engines for n in (*s.inputs, *s.outputs))
    assert any("can't take in or give out float8" in node.reason.text for node in plan.fallbacks)
    for actual, expected in zip(run(*args), f(*args)):
        assert_close(actual.float(), expected.float(), atol=0.07)


@on_networks_and_engines
def test_threads_share_an_engine_at_different_shapes(through):
    model, results = Stack(1), {}
    run = through(dry(model, dynamic_shapes=[{0: Dim("b", max=9)}]))
    run(*X)
    inputs = {rows: rnd(rows, 4) for rows in range(1, 7)}
    threads = [threading.Thread(target=lambda n=n: results.update({n: run(inputs[n])})) for n in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close([results[n] for n in inputs], [model(x) for x in inputs.values()])


REAL = {
    "resnet18": (lambda: models.from_torchvision("resnet18"), {0: Dim("b", max=4)}),
    "llama": (lambda: models.decoder("llama", 2), {1: Dim("length", max=128)}),
    "bert": (
        lambda: models.from_config(
            "bert", models.tokens(), hidden_size=96, num_hidden_layers=2, vocab_size=512
        ),
        {1: Dim("length", max=128)},
    ),
    "speech": (models.NATURAL["speech"], None),
}


@on_networks_and_engines
@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_models(name, through, warnings_logged):
    torch.manual_seed(0)
    (model, (x,)), sizes = REAL[name][0](), REAL[name][1]
    x = x.repeat(2, 1, 1, 1) if x.ndim == 4 else x
    run = through(trtsplit.compile(model, (x,), dynamic_shapes=(sizes,), dryrun=True))
    assert run.plan.flop_coverage > 0.9 and not any("Export assumed" in text for text in warnings_logged())
    for call in (x, *(x.narrow(dim, 0, 1) for dim in sizes or ())):
        assert_close(run(call), model(call))


@on_networks_and_engines
@pytest.mark.parametrize("fast", PARTITIONERS)
def test_torch_tensorrt_compiles_with_our_partitioners(fast, through):
    """Stock has no ``max_engines``, so with ``enabled`` doing nothing there would be four engines."""
    on_gpu, device = through is through_engines, home(through)
    model, args = Stack().to(device).eval(), (X[0].to(device),)
    settings = {"min_block_size": 1, "torch_executed_ops": {"torch.ops.aten.gelu.default"}}
    settings |= {"immutable_weights": False} if on_gpu else {"dryrun": True}
    other, ran = Stack().to(device).eval(), []
    with trtsplit.enabled(max_engines=2):
        dynamo = host.tensorrt_module().dynamo
        compiled = dynamo.compile(
            torch.export.export(model, args), args, use_fast_partitioner=fast, **settings
        )
        if on_gpu:
            refitted = dynamo.refit_module_weights(compiled, torch.export.export(other, args))
            assert_close(refitted(*args), other(*args))
    for name, child in children(compiled).items():
        if not on_gpu:
            setattr(compiled, name, child := _Evaluated(child))
        assert isinstance(child, internals.TorchTensorRTModule | _Evaluated)
        child.register_forward_hook(lambda *_: ran.append(1))
    assert_close(compiled(*args), model(*args))
    assert len(ran) == 2


class _Evaluated(nn.Module):
    def __init__(self, segment):
        from trtsplit.converters.engines.network import Network
        from trtsplit.converters.evaluator.evaluate import Evaluator
        from trtsplit.converters.torch_trt.settings import BuildSettings
        from trtsplit.pipeline.networks import converting

        super().__init__()
        with host.session():
            build = BuildSettings(internals.CompilationSettings(), own_converters=False)
        with converting(build):
            self.evaluate = Evaluator(Network(segment, build, as_stock=True))

    def forward(self, *inputs):
        from trtsplit.converters.engines.boundary import aligned

        outputs = self.evaluate([aligned(x, x.device, x.dtype) for x in inputs])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
