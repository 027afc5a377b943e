"""A .pt2 holds the engines, computes eager's values, and needs nothing of trtsplit."""

import collections
import copy
import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import trtsplit
from tests import flow_models as flow
from tests.cases import CASES, Fn, Fn2, rnd
from tests.decoders import Cached, Given, narrow_llama
from tests.runtime.boundaries import BOUNDARIES, SETTINGS
from tests.storage.archives import on_cpu, on_networks_and_engines, read
from tests.support import assert_matches, assert_same
from trtsplit.converters.torch_trt import archive, host, internals
from trtsplit.errors import FolderError, ModelError, StaleWeightsError
from trtsplit.tools.cli import main

CLOSE = {"rtol": 1e-3, "atol": 1e-3}
BATCH = ({0: Dim("batch", min=1, max=8)},)
Pair = collections.namedtuple("Pair", "first second")


def build(model, args=None, dynamic=None, **settings):
    return trtsplit.compile(
        model, args, dynamic_shapes=dynamic, **SETTINGS | {"check_values": False} | settings
    )


def mostly_slow(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture
def saved(opened, tmp_path):
    def save(compiled, source=None):
        (source or compiled).save_pt2(tmp_path / "model.pt2")
        return opened(compiled, tmp_path / "model.pt2")

    return save


class TwoEngines(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.scale = nn.Linear(4, 64), nn.Linear(64, 3), nn.Parameter(rnd(2, 64)[1])

    def forward(self, x):
        return self.b(torch.atan2(self.a(x).tanh(), self.scale).tanh())


@pytest.fixture(scope="module")
def two():
    model = TwoEngines().eval()
    return model, build(model, (rnd(3, 4),), BATCH, torch_executed_ops={"aten.tanh", "aten.atan2"})


def test_contents(two, tmp_path):
    model, compiled = two
    compiled.save_pt2(tmp_path / "model.pt2")
    assert os.listdir(tmp_path) == ["model.pt2"]
    with zipfile.ZipFile(tmp_path / "model.pt2") as file:
        entries = {name.partition("/")[2]: file.read(name) for name in file.namelist()}
    assert not [name for name, data in entries.items() if b"trtsplit" in data]
    weights = json.loads(entries["data/weights/model_weights_config.json"])["config"]
    assert {name: w["tensor_meta"]["device"]["type"] for name, w in weights.items()} == {"scale": "cuda"}
    tensors = json.loads(entries["models/model.json"])["graph_module"]["graph"]["tensor_values"]
    assert {value["device"]["type"] for value in tensors.values()} == {"cuda"}

    program = read(on_cpu(tmp_path / "model.pt2"))
    assert torch.equal(program.state_dict["scale"], model.scale)
    ((symbol, span),) = program.range_constraints.items()
    assert (span.lower, span.upper) == (1, 8)
    assert [str(size) for size in program.graph.output_node().args[0][0].meta["val"].shape] == [
        str(symbol),
        "3",
    ]
    assert len(program.graph.find_nodes(op="call_function", target=archive.EXECUTE)) == 2
    for (name, data), widths in zip(compiled.engines.items(), [(4, 64), (64, 3)], strict=True):
        stored = program.constants[f"{name}_engine"]
        assert (stored.engine, stored.input_binding_names, stored.output_binding_names) == (
            data,
            "input0",
            "output0",
        )
        shapes = internals.TorchTensorRTModule.decode_metadata(stored.serialized_metadata)["inout_symexprs"]
        found = [[str(size) for size in shapes[side][0]["shape_exprs"]] for side in ("inputs", "outputs")]
        assert found == [[str(symbol), str(width)] for width in widths]


def test_engines_are_stored_as_torch_tensorrt_stores_them(two, tmp_path, monkeypatch):
    _, compiled = two
    compiled.save_pt2(tmp_path / "model.pt2")
    stored = read(on_cpu(tmp_path / "model.pt2")).constants["_run_on_acc_0_engine"]
    if not host.has_gpu():
        gpu = type("Gpu", (), {"major": 8, "minor": 0, "name": "any GPU"})
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    with host.session():
        settings = internals.CompilationSettings(lazy_engine_init=True, hardware_compatible=internals.IS_RTX)
        module = internals.TorchTensorRTModule(
            stored.engine, ["input0"], ["output0"], name="_run_on_acc_0", settings=settings
        )
        theirs = dict(zip(vars(stored), module._pack_engine_info(), strict=True))
    ours, wanted = (module.decode_metadata(x.pop("serialized_metadata")) for x in (vars(stored), theirs))
    assert vars(stored) == theirs
    assert {key for key, value in wanted.items() if value is not None} <= ours.keys() <= wanted.keys()


@on_networks_and_engines
@pytest.mark.parametrize("source", ["compiled", "folder", "bare folder"])
def test_values_and_limits(two, saved, source, tmp_path):
    model, compiled = two
    compiled.save(tmp_path / "folder", engine_weights=source == "folder")
    loaded = saved(compiled, None if source == "compiled" else trtsplit.load(tmp_path / "folder"))
    for x in (rnd(1, 4), rnd(8, 4), rnd(4, 5).t()[1:], rnd(6, 4)[1:]):
        assert_same(loaded(x), model(x).detach(), **CLOSE)
    for x, why in [
        (rnd(9, 4), "8"),
        (rnd(0, 4), "from 1 to 8"),
        (rnd(2, 5), "4"),
        (rnd(2, 4).half(), "dtype"),
    ]:
        with pytest.raises(RuntimeError, match=why):
            loaded(x)


@on_networks_and_engines
@pytest.mark.parametrize(
    "name", mostly_slow(BOUNDARIES, "detector", "empty_batch", "offset_view_between_engines")
)
def test_boundaries(saved, name):
    model, args, dynamic, calls = BOUNDARIES[name]()
    exported = isinstance(model, torch.export.ExportedProgram)
    loaded = saved(build(model) if exported else build(model, args, dynamic))
    for call in (args, *calls):
        if name == "empty_batch" and not len(call[0]):
            with pytest.raises(RuntimeError, match="The engine _run_on_acc_0 takes"):
                loaded(*call)
        else:
            with torch.no_grad():
                assert_same(loaded(*call), (model.module() if exported else model)(*call), **CLOSE)


# The others are plain FX graphs, or draw random numbers, which differ on a GPU.
MODELS = [name for name in CASES if not name.startswith(("raw_", "rng_"))]


@on_networks_and_engines
@pytest.mark.parametrize(
    "name", mostly_slow(MODELS, "input_mutation_returned", "symint_crossed", "odd_outputs")
)
def test_cases(saved, name):
    model, args, dynamic, forced, block = CASES[name]()
    eager = copy.deepcopy(model)
    loaded = saved(build(model, args, dynamic, torch_executed_ops=forced, min_block_size=block))
    assert_matches(loaded, flow.eagerly(eager), args, **CLOSE)


@on_networks_and_engines
def test_float64(saved):
    model, args = Fn(lambda x: (x * 2).sin()), (rnd(3, 4).double(),)
    assert_matches(saved(build(model, args, truncate_double=True)), model, args, **CLOSE)


@on_networks_and_engines
def test_structures_and_conditions(saved):
    class Nested(nn.Module):
        def forward(self, batch, times, *, extra):
            x = batch["x"].sin() if batch["x"].shape[0] % 3 == 0 else batch["x"]
            return {"pair": Pair(x * times, extra.cos()), "rows": x.shape[0], "nothing": None}

    def call(rows, times=2, others=None):
        return ({"x": rnd(rows, 4)}, times), {"extra": rnd(others or rows, 4)}

    rows = {0: Dim.DYNAMIC(max=12)}
    args, kwargs = call(6, others=5)
    loaded = saved(
        trtsplit.compile(Nested(), args, kwargs, dynamic_shapes=({"x": rows}, None, rows), **SETTINGS)
    )
    args, kwargs = call(9, others=4)
    expected = Nested()(*args, **kwargs)
    assert_same(loaded(*args, **kwargs), expected | {"pair": tuple(expected["pair"])}, **CLOSE)
    for (args, kwargs), why in [(call(7), "Export assumed"), (call(6, 3), "equal to 2")]:
        with pytest.raises(RuntimeError, match=why):
            loaded(*args, **kwargs)


def write_slice(cache, x, positions):
    cache[:, :, 3 : 3 + x.shape[2]] = x


@on_networks_and_engines
@pytest.mark.parametrize("make", [Cached, lambda: Cached(write_slice)], ids=["positions", "slice"])
@pytest.mark.parametrize("in_engine", [True, False])
def test_a_buffer_keeps_its_state(saved, make, in_engine):
    model, length = make(), Dim("length", min=2, max=8)
    example = (rnd(2, 3, 4, 4), torch.arange(4))
    compiled = build(model, example, ({2: length}, {0: length}), min_block_size=1 if in_engine else 99)
    assert bool(compiled.plan.in_place) == in_engine
    loaded, eager = saved(compiled), make()
    for start, count in [(0, 3), (3, 2), (8, 8)]:
        call = (rnd(2, 3, count, 4, seed=start), torch.arange(start, start + count))
        assert_same(loaded(*call), eager(*call), **CLOSE)
    for positions in ([1, 3], [15, 16], [-1, 0]) if in_engine and make is Cached else ():
        with pytest.raises(RuntimeError, match="consecutive positions"):
            loaded(rnd(2, 3, 2, 4), torch.tensor(positions))


@on_networks_and_engines
def test_a_cache_that_is_an_input_is_written(saved):
    args = (rnd(2, 16, 4), rnd(2, 3, 4, seed=1), torch.arange(3))
    compiled = build(Given(), args)
    assert compiled.plan.in_place
    assert_matches(saved(compiled), Given(), (*args[:2], torch.arange(-5, -2)), **CLOSE)


@on_networks_and_engines
@pytest.mark.parametrize(
    "function", [flow.nested_conds, flow.integer_carry, flow.scan_backwards, flow.cond_in_a_map]
)
@pytest.mark.parametrize("block", [pytest.param(1, marks=pytest.mark.slow), 999])
def test_branches_and_loops(saved, function, block):
    model = flow.Flow(function)
    loaded = saved(build(model, flow.CALLS[0], flow.ROWS, min_block_size=block))
    for call in flow.CALLS:
        assert_matches(loaded, flow.eagerly(model), call, **CLOSE)


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv1d(4, 8, 3, 2), nn.LSTM(8, 8, batch_first=True)

    def forward(self, x):
        y, (state, _) = self.lstm(self.conv(x.sin()).relu().transpose(1, 2))
        q = y.cos()[:, None]
        a, b = nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).split(4, -1)
        return (a * b).sum(1), state


@pytest.mark.slow
@on_networks_and_engines
@pytest.mark.parametrize("forced", ["convolution lstm scaled_dot_product_attention", "cos"])
def test_sizes_are_followed_through_layers(saved, forced):
    model, sizes = Speech().eval(), ({0: Dim("b", min=1, max=4), 2: Dim.DYNAMIC(min=9, max=400)},)
    forced = {f"aten.{name}" for name in forced.split()}
    loaded = saved(build(model, (rnd(2, 4, 16),), sizes, torch_executed_ops=forced))
    for x in (rnd(1, 4, 21), rnd(3, 4, 12)):
        assert_matches(loaded, model, (x,), rtol=2e-3, atol=2e-3)


@pytest.mark.slow
@on_networks_and_engines
def test_a_decoder_goes_on_from_its_cache(saved):
    def step(start, count):
        return {
            "input_ids": torch.arange(count)[None] + 5,
            "cache_position": torch.arange(start, start + count),
        }

    length = Dim("length", min=1, max=16)
    sizes = {"input_ids": {1: length}, "cache_position": {0: length}}
    loaded, eager = saved(build(narrow_llama(1, 32), (), sizes, kwargs=step(0, 3))), narrow_llama(1, 32)
    for call in (step(0, 4), step(4, 1)):
        assert_matches(loaded, eager, (), call, rtol=2e-3, atol=2e-3)


@pytest.mark.skipif(host.has_gpu(), reason="its engines may not suit this GPU")
def test_a_version_1_folder(tmp_path):
    shutil.unpack_archive(
        Path(__file__).parents[1] / "fixtures/folder-v1.tar.xz", tmp_path / "old", filter="data"
    )
    loaded = trtsplit.load(tmp_path / "old")
    loaded.save_pt2(tmp_path / "model.pt2")
    stored = read(on_cpu(tmp_path / "model.pt2")).constants
    assert [entry.engine for entry in stored.values()] == list(loaded.engines.values())


@torch.library.custom_op("archive_tests::count_up", mutates_args=["total"], device_types="cpu")
def count_up(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total += 1
    return x + total


count_up.register_fake(lambda x, total: torch.empty_like(x))


@on_networks_and_engines
def test_an_op_with_no_cuda_kernel_runs_on_the_cpu(saved, tmp_path):
    model, args = Fn2(lambda x, total: count_up(x.sin(), total).cos()), (rnd(3), rnd(3))
    assert_matches(saved(build(model, copy.deepcopy(args))), model, args, **CLOSE)
    graph = read(tmp_path / "model.pt2").graph
    (call,) = [node for node in graph.nodes if "count_up" in str((node.target, node.args))]
    assert {used.meta["val"].device.type for used in call.all_input_nodes} == {"cpu"}


def test_what_the_format_cannot_hold_is_refused(tmp_path):
    file = tmp_path / "model.pt2"
    file.write_text("before")
    with host.session() as torch_tensorrt:
        ends = [{"min_shape": (a, 4), "opt_shape": (a, 4), "max_shape": (b, 4)} for a, b in [(2, 3), (4, 8)]]
        several = trtsplit.compile(Fn(torch.sin), inputs=[torch_tensorrt.Input(profiles=ends)], **SETTINGS)
    for compiled, why in [
        (several, "several profiles"),
        (build(flow.Branches(torch.tanh), flow.EITHER_WAY[0]), "inside a branch or loop"),
        (build(Fn(torch.sin), (rnd(3),), dryrun=True), "dry run"),
    ]:
        with pytest.raises(FolderError, match=why):
            compiled.save_pt2(file)
    assert os.listdir(tmp_path) == ["model.pt2"] and file.read_text() == "before"


def test_a_failed_write_leaves_the_old_file(two, tmp_path, monkeypatch):
    file = tmp_path / "model.pt2"
    file.write_text("before")
    (tmp_path / "folder.pt2").mkdir()
    for path, why in [
        ("model.zip", "ends in .pt2"),
        ("folder.pt2", "not a file"),
        ("model.pt2/a.pt2", "Can't save"),
    ]:
        with pytest.raises(FolderError, match=why):
            two[1].save_pt2(tmp_path / path)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FolderError, match="No space"):
        two[1].save_pt2(file)
    assert sorted(os.listdir(tmp_path)) == ["folder.pt2", "model.pt2"] and file.read_text() == "before"


def test_changed_weights_are_refused(tmp_path):
    model = nn.Linear(4, 4).eval()
    compiled = build(model, (rnd(2, 4),))
    with torch.no_grad():
        model.weight += 1
    with pytest.raises(StaleWeightsError):
        compiled.save_pt2(tmp_path / "model.pt2")


def test_other_ways_to_save_name_this_one(two, tmp_path):
    (model, compiled), x, file = two, rnd(3, 4), str(tmp_path / "model.pt2")
    with host.session() as torch_tensorrt:
        for module in (compiled, compiled.split, copy.deepcopy(compiled.split)):
            for retrace in (True, False):
                with pytest.raises(FolderError, match="save_pt2"):
                    torch_tensorrt.save(module, file, arg_inputs=[x], retrace=retrace)
    for module in (compiled, nn.Sequential(compiled, nn.ReLU())):
        with pytest.raises(ModelError, match="save_pt2"):
            torch.export.export(module, (x,))
    with pytest.raises(Exception, match="save_pt2"):
        torch.export.export(compiled, (x,), strict=True)
    assert not os.listdir(tmp_path) and compiled.__class__ is type(compiled)
    assert_matches(compiled, model, (x,), **CLOSE)
    assert isinstance(compiled.split, torch.fx.GraphModule)


def test_a_call_works_while_another_thread_exports(two):
    (model, compiled), results = two, []

    def meanwhile(x):
        thread = threading.Thread(target=lambda: results.append(compiled(example)))
        thread.start()
        thread.join()
        return x + 1

    example = rnd(3, 4)
    torch.export.export(Fn(meanwhile), (rnd(2),))
    assert_same(results, [model(example).detach()], **CLOSE)


def test_torch_compile_calls_it_without_tracing_it(two):
    (model, compiled), traced = two, []

    def backend(gm, inputs):
        traced.extend(
            getattr(n.target, "__name__", n.target) for n in gm.graph.nodes if n.op.startswith("call")
        )
        return gm

    outer = torch.compile(lambda x: compiled(x.sin()).cos(), backend=backend, dynamic=False)
    assert_same(outer(rnd(3, 4)), model(rnd(3, 4).sin()).cos().detach(), **CLOSE)
    assert traced == ["sin", "cos"]


def test_the_command_line(two, tmp_path, capsys):
    torch.export.save(torch.export.export(nn.Linear(4, 4).eval(), (rnd(2, 4),)), tmp_path / "source.pt2")
    flags = ["--min-block-size", "1", "--no-cache", "-q"]
    assert main(["compile", str(tmp_path / "source.pt2"), "--pt2", str(tmp_path / "a.pt2"), *flags]) == 0
    two[1].save(tmp_path / "folder")
    assert main(["export", str(tmp_path / "folder"), "--pt2", str(tmp_path / "b.pt2")]) == 0
    assert [len(read(on_cpu(tmp_path / name)).constants) for name in ("a.pt2", "b.pt2")] == [1, 2]
    assert main(["compile", "missing.py:model", "--pt2", "model.zip"]) == 1
    assert "ends in .pt2" in capsys.readouterr().err


ALONE = """
import sys, torch
sys.modules["trtsplit"] = None
if torch.cuda.is_available():
    import torch_tensorrt
    print(torch_tensorrt.load(sys.argv[1]).module()(torch.ones(2, 4).cuda()).shape)
else:  # all but making the live engines
    torch.cuda.get_device_capability, torch.cuda.current_device = lambda *_: (8, 6), lambda: 0
    import torch_tensorrt
    from torch_tensorrt.dynamo.runtime import TorchTensorRTModule, _TRTEngine
    decode = TorchTensorRTModule.decode_metadata
    _TRTEngine._reconstruct_trt_engine = lambda fields: _TRTEngine.EngineSerializer(decode(fields[7]))
    program = torch_tensorrt.load(sys.argv[1])
    program.module()
    print(torch.Size([2, program.graph.output_node().args[0][0].meta["val"].shape[1]]))
"""


@pytest.mark.slow
def test_it_loads_where_trtsplit_cannot_be_imported(two, tmp_path):
    file = tmp_path / "model.pt2"
    two[1].save_pt2(file)
    if not host.has_gpu():
        file.write_bytes(on_cpu(file).read())
    done = subprocess.run([sys.executable, "-c", ALONE, file], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.strip().endswith("torch.Size([2, 3])"), done.stderr
