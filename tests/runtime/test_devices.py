"""What goes to which GPU, and what an engine is built for. Without one, the meta device stands for it."""

import threading
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import trtsplit
from tests.cases import Fn, Fn2, rnd
from tests.models import Counter, Stack, X, dry
from tests.networks import through_engines
from tests.runtime.support import assert_close, saved_and_loaded
from trtsplit.common import torch_private as private
from trtsplit.converters.engines import network
from trtsplit.converters.engines.cache_key import versions
from trtsplit.converters.torch_trt import host, internals
from trtsplit.converters.torch_trt.settings import BuildSettings, build_settings, for_gpu
from trtsplit.converters.verdicts.support import TensorRTSupport
from trtsplit.model import CompiledModel
from trtsplit.partitioners.plan_records import OnCpu
from trtsplit.pipeline.cpu_work import find_cpu_work
from trtsplit.pipeline.export import gpu_of
from trtsplit.pipeline.verify_values import copies_of
from trtsplit.runtime.devices import Mover
from trtsplit.storage.folder import check_compatible
from trtsplit.storage.manifest import read_manifest

META = torch.device("meta")
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="for a host without a GPU")
SEEN = []


def _note(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def _fake(x):
    SEEN.append(x.device.type)
    return torch.empty_like(x)


anywhere = torch.library.custom_op("trtsplit_devices::anywhere", _note, mutates_args=())
cpu_only = torch.library.custom_op("trtsplit_devices::cpu_only", _note, mutates_args=(), device_types="cpu")
numpy_op = torch.library.custom_op(
    "trtsplit_devices::numpy_op",
    lambda x: torch.from_numpy(x.numpy() + 1),
    mutates_args=(),
    schema="(Tensor x) -> Tensor",
)
for op in (anywhere, cpu_only, numpy_op):
    op.register_fake(_fake)


class Tied(nn.Module):
    """``first`` and ``last`` share a weight. An engine alone reads that of ``middle``."""

    def __init__(self, width=4):
        super().__init__()
        self.first, self.middle, self.last = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.last.weight = self.first.weight

    def forward(self, x):
        return self.last(self.middle(self.first(x) + torch.arange(x.shape[1])).sin())


TIED = {"torch_executed_modules": ["first", "last"], "torch_executed_ops": ["arange"], "dryrun": False}


def on_meta(compiled):
    with host.session():
        return CompiledModel(replace(compiled._parts, device=META, runtime_flags=("lazy_engine_init",)))


def linked_weights(compiled):
    return [*compiled._program[0].parameters(), *compiled._program[0].buffers()]


@no_gpu
@pytest.mark.parametrize("loaded", [False, True])
def test_only_what_pytorch_reads_is_moved_and_a_tie_is_moved_once(loaded, tmp_path):
    model = Tied()
    compiled = dry(model, **TIED)
    compiled = on_meta(saved_and_loaded(compiled, tmp_path) if loaded else compiled)
    assert [(t.device, t.shape) for t in linked_weights(compiled)] == [(META, (4, 4))]
    assert all(t.device.type == "cpu" for t in (*compiled.state_dict().values(), *model.parameters()))
    if not loaded:  # loading puts the GPU into the graph itself
        assert compiled._program[0]._run_on_gpu_0(X[0].to(META))[-1].device == META
        assert compiled.split(X[0].to(META)).device == META


@no_gpu
def test_written_buffers_live_on_the_device():
    compiled = on_meta(dry(Counter().eval(), dryrun=False))
    assert compiled.total.device == META and any(t is compiled.total for t in linked_weights(compiled))
    assert compiled.get_submodule("norm").running_mean.device.type == "cpu"


def cpu_work(x):
    with torch.no_grad():
        host_side = numpy_op(x.sin().cpu() * 2)
    back = anywhere((host_side + 1).to(x.device))
    return cpu_only(back.cos()).sin(), host_side


@no_gpu
def test_cpu_work_is_kept_when_traced_without_a_gpu(tmp_path):
    model = nn.Module()
    model.forward = cpu_work
    compiled = saved_and_loaded(dry(model, dryrun=False), tmp_path)
    on_cpu = compiled.plan.on_cpu
    assert on_cpu.ops == ("trtsplit_devices.numpy_op.default",) and on_cpu.outputs == (1,)
    moved = Mover(torch.device("cuda", 0), True, on_cpu).module(compiled.split, engines=True)
    SEEN.clear()
    with FakeTensorMode(allow_non_fake_inputs=True):
        results = moved(torch.empty(4, 4, device="cuda:0"))
    assert SEEN == ["cpu", "cuda", "cpu"] and results[0].is_cuda
    assert_close(compiled(*X), cpu_work(*X))


def test_a_move_is_to_the_cpu_only_if_the_source_says_so():
    class Moves(nn.Module):
        def forward(self, x):
            shared = x.exp()
            counted = numpy_op(shared.cpu())
            named = x.sin().to("cpu")
            like_input = x.cos().to(x.device)
            return named, like_input, x.tan().cpu().half(), shared + 1, counted + 1

    assert dry(Moves()).plan.on_cpu.outputs == (0, 2, 4)


def test_a_gpu_models_cpu_tensors_stay_on_the_cpu():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("lengths", torch.ones(4))
            self.register_buffer("scale", torch.ones(4, device=META))

        def forward(self, x, counts):
            return x * self.scale, counts + self.lengths

    program = torch.export.export(Mixed(), (torch.ones(4, device=META), torch.ones(4)))
    gm = private.unlifted(program)
    on_cpu = find_cpu_work(program, gm, traced_on_gpu=True)
    assert on_cpu == OnCpu(inputs=(1,), weights=("lengths",))
    gm.scale = torch.ones(4)  # as when it is read from a folder
    moved = Mover(META, False, on_cpu).module(gm)
    assert (moved.scale.device, moved.lengths.device.type) == (META, "cpu")


@pytest.mark.parametrize("start", ["cuda", "cpu"])
def test_work_on_a_gpu_models_cpu_input_stays_out_of_engines(start, monkeypatch):
    def f(x, counts):
        return x.to("cuda:0").sin(), counts.split(2)[0].cos()

    with FakeTensorMode():
        args = (torch.empty(4, device=start), torch.empty(4))
    program = torch.export.export(Fn2(f), args)
    with host.session():
        build = build_settings({})
        monkeypatch.setattr(host, "has_gpu", lambda: True)
        assert gpu_of(program) == torch.device("cuda", 0)
        judge = TensorRTSupport(build, program.graph).node
        causes = {
            n.name: judge(n, n.name) for n in program.graph.nodes if isinstance(n.target, private.OpOverload)
        }
    assert causes["sin"] is None and causes["cos"].kind == "device"


def test_verify_leaves_a_gpu_models_cpu_inputs_there():
    x, counts = rnd(2), rnd(3)
    assert [t.device.type for t in copies_of((x, counts), META, [counts])] == ["meta", "cpu"]


@pytest.mark.gpu
def test_a_running_model_with_a_cpu_input():
    model, args = Fn2(lambda x, counts: (x.sin(), numpy_op(counts.cos()))), (X[0].cuda(), rnd(3))
    run = through_engines(dry(model, args))
    assert_close(run(*args), model(*args))
    assert (result := trtsplit.verify(run, model, args)), str(result)


def test_a_build_thread_makes_the_models_gpu_current(monkeypatch):
    entered, current = [], network.current
    monkeypatch.setattr(
        network,
        "current",
        lambda gpu: entered.append((gpu, threading.current_thread().name)) or current(None),
    )
    compiled = dry(Stack(1), dryrun=False)
    assert [gpu for gpu, name in entered if name.startswith("trtsplit-build")] == [compiled._parts.device]
    monkeypatch.setattr(host, "has_gpu", lambda: True)
    assert for_gpu(compiled._job.request.build, 3, (8, 9)).gpu == torch.device("cuda", 3)


@pytest.mark.skipif(not internals.IS_RTX, reason="TensorRT-RTX's targets")
@pytest.mark.parametrize("capability", [(9, 0), (10, 0), (8, 9)])
def test_a_gpu_host_builds_for_its_own_gpu_and_opens_its_own_folder(capability, tmp_path):
    with host.session():
        build = for_gpu(build_settings({}), 1, capability)
        assert build.targets == (capability,) and build.fingerprint() != build_settings({}).fingerprint()
        assert for_gpu(build_settings({"target_compute_capabilities": "7.5"}), 0, capability).targets == (
            (7, 5),
        )
        with pytest.raises(trtsplit.SettingsError, match="only a GPU of that kind"):
            for_gpu(BuildSettings(build.trt, ((11, 0),)), 0, capability)
    dry(Fn(torch.sin), dryrun=False).save(tmp_path)
    manifest = read_manifest(tmp_path)._replace(target_compute_capabilities=("{}.{}".format(*capability),))
    check_compatible(manifest, versions(), capability)
    with pytest.raises(trtsplit.FolderError, match=r"this GPU has 12\.0\. Compile again on a host that has"):
        check_compatible(manifest, versions(), (12, 0))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        pytest.param({"immutable_weights": False}, "needs a GPU", marks=no_gpu),
        pytest.param(
            {"target_compute_capabilities": ["9.0"]}, "H100 or B200, compile on a host", marks=no_gpu
        ),
        ({"version_compatible": True}, "lean runtime"),
        ({"enable_cross_compile_for_windows": True}, "compile on Windows"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_export(setting, message):
    with pytest.raises(trtsplit.SettingsError, match=message):
        trtsplit.compile(nn.Module(), X, **setting)


@pytest.mark.gpu
@pytest.mark.parametrize("start", ["cpu", "cuda"])
def test_weights_are_on_the_gpu_once(start):
    model, x = Tied(1024).to(start), rnd(2, 1024).to(start)
    model.forward = lambda x: model.last(model.middle(model.first(x)).sin())
    expected, size = model(x).detach(), model.first.weight.nbytes
    before = torch.cuda.memory_allocated() - 2 * size * (start == "cuda")
    compiled = through_engines(dry(model, (x,), offload_module_to_cpu=True, **TIED))
    assert size <= torch.cuda.memory_allocated() - before < 2 * size  # TensorRT allocates for itself
    assert_close(compiled(x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("start", ["cpu", "cuda"])
def test_cpu_work_in_a_running_model(start, tmp_path):
    model = nn.Module()
    model.forward = cpu_work if start == "cpu" else lambda x: (numpy_op(x.sin().cpu() * torch.ones(4)),)
    run = through_engines(saved_and_loaded(dry(model, (X[0].to(start),), dryrun=False), tmp_path))
    results = run(X[0].cuda())
    assert results[0].is_cuda == (start == "cpu") and not results[len(results) // 2].is_cuda
    assert_close([result.cpu() for result in results], list(model(*X)))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_a_second_gpu(tmp_path):
    model, x = Stack().to("cuda:1"), X[0].to("cuda:1")
    compiled = through_engines(dry(model, (x,), torch_executed_ops=["gelu"], build_workers=2))
    assert_close(compiled(x), model(x))
    assert_close(compiled(x.to("cuda:0")), model(x).to("cuda:0"))
    assert torch.cuda.current_device() == 0 and compiled.runs == 8
    assert compiled._parts.targets == ("{}.{}".format(*torch.cuda.get_device_capability(1)),)
    with torch.cuda.device(1):
        loaded = through_engines(saved_and_loaded(compiled, tmp_path))
    assert_close(loaded(x), model(x))
    offloaded = dry(model, (x,), offload_module_to_cpu=True)
    offloaded.rebuild()
    assert offloaded._parts.device == x.device
