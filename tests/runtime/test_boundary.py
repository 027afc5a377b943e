"""What is done around an engine, and how Torch-TensorRT's runtime and its helpers see ours."""

from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch
from torch.export import Dim

import trtsplit
from tests.cases import Fn, Fn2, rnd
from tests.models import Stack, X, dry
from tests.networks import through_engines
from tests.runtime.boundaries import BOUNDARIES, SETTINGS
from tests.runtime.support import assert_close, with_profiles
from trtsplit.converters.engines.boundary import ALIGNMENT, Boundary, aligned
from trtsplit.converters.engines.engine import Engine
from trtsplit.converters.engines.engine_module import EngineModule
from trtsplit.converters.spans import Choice
from trtsplit.converters.torch_trt import host, internals
from trtsplit.model import CompiledModel

CPU = torch.device("cpu")
helpers = internals.torch_tensorrt.runtime


def boundary_of(compiled, engine):
    segment = compiled.plan.engines[-1]
    return Boundary(compiled.plan, segment, engine, CPU, getattr(compiled._parts.split, segment.name))


def two_profiles():
    profiles = ((Choice(0, 0, 1, 32, 64),), (Choice(0, 0, 1, 1, 4),))
    return with_profiles(Stack(1), X, ({0: Dim("n", max=64)},), profiles, torch_executed_ops=["gelu"])


def unloaded(compiled):
    """``compiled`` as on a GPU host, up to the point where an engine is loaded."""
    parts = replace(compiled._parts, device=torch.device("meta"), runtime_flags=("lazy_engine_init",))
    with host.session():
        return CompiledModel(parts)


@pytest.fixture(scope="module")
def unloaded_engine():
    return unloaded(dry(Fn(torch.sin), dryrun=False))._run_on_acc_0


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.int64])
def test_only_what_is_not_dense_and_aligned_is_copied(dtype):
    whole = aligned((rnd(9, 5) * 3).to(dtype), CPU, dtype)
    assert aligned(whole, CPU, dtype) is whole
    for view in (whole[1:], whole.t(), whole[:1].expand(3, 5), whole[2, 2]):
        copy = aligned(view, CPU, dtype)
        assert copy.is_contiguous() and copy.data_ptr() % ALIGNMENT == 0 and torch.equal(copy, view)


@pytest.mark.parametrize("offset", [0, 1])
def test_an_aliased_output_is_written_into_the_callers_tensor(offset):
    compiled = dry(Fn2(lambda cache, x: (cache + x, x.sin())), (rnd(4, 4), rnd(4, 4)))

    def execute(inputs, profile):
        inputs[0].data.add_(inputs[1])  # as an engine does, unseen by autograd
        return [inputs[0], inputs[1].sin()]

    cache = aligned(torch.ones(5, 4), CPU, torch.float32)[offset : offset + 4]
    version = cache._version
    written, _ = boundary_of(compiled, Engine(b"", aliases=((0, 0),))).call(execute, [cache, *X])
    assert written is cache and cache._version > version and torch.equal(cache, X[0] + 1)


def test_an_older_engine_with_an_empty_output_is_refused_not_believed():
    model, args, _, _ = BOUNDARIES["nothing_selected"]()
    boundary = boundary_of(trtsplit.compile(model, args, dryrun=True, **SETTINGS), Engine(b""))
    with pytest.raises(trtsplit.BuildError, match=r"is empty.*Compile the model again"):
        boundary.call(lambda inputs, _: [inputs[0], torch.empty(4)], [rnd(0, 4)])
    for wrong in (rnd(17, 4), rnd(4)):
        with pytest.raises(
            trtsplit.ModelError, match=r"takes index from \[0, 4\] to \[16, 4\], but index is"
        ):
            boundary.call(None, [wrong])


def test_the_helpers_find_our_engines_and_pin_a_profile():
    source = two_profiles()
    compiled = unloaded(source)
    engines = [getattr(compiled, segment.name) for segment in compiled.plan.engines]
    assert len(engines) == 2 and all(isinstance(engine, EngineModule) for engine in engines)
    assert engines == [m for m in compiled._program[0].children() if isinstance(m, EngineModule)]
    assert helpers.enable_pre_allocated_outputs(compiled).rt_mods == engines
    assert helpers.enable_output_allocator(compiled).rt_mods == engines
    with helpers.enable_cudagraphs(compiled) as graphed:
        assert graphed is compiled and helpers.get_cudagraphs_mode()
    assert compiled.state_dict().keys() == source.state_dict().keys()
    assert not torch.nn.Module.load_state_dict(compiled, source.state_dict()).missing_keys

    choose = engines[0].boundary.choose
    assert [choose([rnd(n, 4)]) for n in (1, 4, 5, 64, 65)] == [1, 1, 0, 0, None]
    with helpers.optimization_profile(compiled, 0):
        assert choose([rnd(1, 4)]) == 0
    with helpers.optimization_profile(compiled, 1), pytest.raises(trtsplit.ModelError, match="pinned"):
        engines[0](rnd(5, 4))
    assert choose([rnd(1, 4)]) == 1
    with pytest.raises(trtsplit.SettingsError, match="profiles 0 to 1, not 2"):
        engines[0].set_optimization_profile(2)


@pytest.mark.parametrize(
    "change",
    [
        lambda engine: setattr(engine, "runtime_settings", engine.runtime_settings),
        lambda engine: engine.set_device_memory_budget(1),
        lambda engine: engine.use_dynamically_allocated_resources(True),
        lambda engine: engine.enable_profiling(),
        lambda engine: engine.disable_profiling(),
    ],
)
def test_the_profile_is_chosen_again_after_a_helper_makes_a_new_context(change, unloaded_engine, monkeypatch):
    """No engine loads without a GPU, so only what the runtime would be told is seen."""
    engine, told = unloaded_engine, []
    monkeypatch.setattr(
        internals.TorchTensorRTModule, "set_optimization_profile", lambda _, n: told.append(n)
    )
    monkeypatch.setattr(internals.TorchTensorRTModule, "forward", lambda _, x: x)
    monkeypatch.setattr(engine, "get_engine", MagicMock)
    monkeypatch.setattr(engine, "_active", 0)
    engine._execute([*X], 1)
    change(engine)
    engine._execute([*X], 1)
    assert told == [1, 0, 1]


def test_an_engine_in_a_loop_never_reuses_its_outputs(monkeypatch):
    def f(x):
        def step(i, y):
            return i + 1, y.sin().tanh()

        return torch.while_loop(lambda i, y: i < 3, step, (torch.tensor(0), x.cos()))[1]

    compiled, told = unloaded(dry(Fn(f), torch_executed_ops=["tanh"], dryrun=False)), {}
    monkeypatch.setattr(
        internals.TorchTensorRTModule,
        "set_pre_allocated_outputs",
        lambda engine, on: told.update({engine: on}),
    )
    with helpers.enable_pre_allocated_outputs(compiled):
        assert len(told) > 1 and [engine for engine in told if told[engine]] == [compiled._run_on_acc_0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the engine would load")
def test_an_engine_that_cannot_load_says_so_and_keeps_no_copy():
    engine = unloaded(dry(Fn(torch.sin), dryrun=False))._run_on_acc_0
    assert (engine.input_binding_names, engine.output_binding_names) == (["input0"], ["output0"])
    with pytest.raises(trtsplit.BuildError, match="can't load the engine _run_on_acc_0"):
        engine(*X)
    assert engine.engine is None and engine.serialized_engine is None


@pytest.mark.gpu
def test_the_helpers_act_on_running_engines(tmp_path):
    compiled = through_engines(two_profiles())
    model, engine = compiled._job.source, compiled._run_on_acc_0

    def check(*sizes):
        for seed, n in enumerate(sizes):
            assert_close(compiled(rnd(n, 4, seed=seed).cuda()).cpu(), model(rnd(n, 4, seed=seed)))

    check(40, 1)
    assert engine.engine._active_profile_index == 1
    with helpers.enable_cudagraphs(compiled):
        check(8, 8, 8, 1)
    with helpers.enable_pre_allocated_outputs(compiled):
        check(8, 8)
        assert engine.engine.use_pre_allocated_outputs
    if internals.IS_RTX:
        with helpers.runtime_cache(compiled, str(tmp_path / "kernels")):
            check(1, 9, 1)
        assert (tmp_path / "kernels").stat().st_size
    engine.enable_profiling(str(tmp_path))
    check(1, 8)
    assert list(tmp_path.glob("*.trace"))


@pytest.mark.gpu
def test_weight_streaming():
    model, x = torch.nn.Linear(1024, 1024), rnd(2, 1024)
    compiled = through_engines(dry(model, (x,), enable_weight_streaming=True))
    with helpers.weight_streaming(compiled) as streaming:
        assert streaming.total_device_budget > 0
        streaming.device_budget = streaming.total_device_budget // 2
        assert_close(compiled(x), model(x))
