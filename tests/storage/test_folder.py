"""Saved folders: round trips, kills, corruption, and the stored fixture of each format version."""

import collections
import copy
import json
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

import trtsplit
from tests.cases import CASES, Fn, rnd
from tests.models import Counter, Nested, Stack
from tests.support import assert_matches, assert_same
from trtsplit import FolderError
from trtsplit.storage import folder as _folder
from trtsplit.storage import manifest as _manifest
from trtsplit.storage.weights_file import WeightsFile, write_weights

X = (rnd(4, 4),)
FIXTURES = Path(__file__).parent.parent / "fixtures"
FILES = [
    "manifest.json",
    "plan.json",
    "graph.json",
    "bindings.json",
    "weights.safetensors",
    "_run_on_acc_0.engine",
]
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a host without CUDA")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = Stack(1), tmp_path_factory.mktemp("saved") / "model"
    compiled = trtsplit.compile(model, X, min_block_size=1, torch_executed_ops=["gelu"])
    compiled.save(folder)
    return model, compiled, folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[2], tmp_path / "model")


def reseal(folder, **changes):
    """Rewrite the manifest, as someone who edits a folder on purpose could."""
    fields = _manifest.read_manifest(folder)._asdict() | changes
    (folder / "manifest.json").unlink()
    _manifest.write_manifest(folder, **{k: v for k, v in fields.items() if k not in ("files", "sha256")})


def python(script, *args, **options):
    return subprocess.run(
        [sys.executable, "-B", "-c", script, *args], capture_output=True, text=True, **options
    )


@pytest.mark.parametrize(
    "name",
    [
        *("input_mutation_returned", "rng_order", "symint_crossed", "item_float", "data_dependent_size"),
        *("weight_on_both_sides", "odd_outputs", "cond", "autocast_and_no_grad", "engine_without_inputs"),
    ],
)
def test_cases_round_trip(name, tmp_path):
    model, args, shapes, forced, block = CASES[name]()
    compiled = trtsplit.compile(
        model, args, dynamic_shapes=shapes, torch_executed_ops=forced, min_block_size=block
    )
    compiled.save(tmp_path / "a")
    trtsplit.load(tmp_path / "a").save(tmp_path / "b")
    loaded = trtsplit.load(tmp_path / "b")
    assert loaded.plan == compiled.plan and loaded.engines == compiled.engines
    assert_matches(loaded, model, args)
    assert_matches(loaded.split, model, args)
    assert trtsplit.verify(loaded, model, args)


def test_state_kwargs_and_odd_values_round_trip(tmp_path):
    model = Counter()
    eager, compiled = copy.deepcopy(model), trtsplit.compile(model, X, min_block_size=1)
    assert_matches(compiled, eager, X)
    compiled.save(tmp_path)
    loaded = trtsplit.load(tmp_path)
    for _ in range(2):
        assert_matches(loaded, eager, X)

    args, kwargs = ({"a": rnd(3, 4), "rest": [rnd(3, 4)]},), {"scale": rnd(4), "flag": 3}
    trtsplit.compile(Nested(), args, kwargs).save(tmp_path)
    assert_matches(trtsplit.load(tmp_path), Nested(), args, kwargs)

    pair = collections.namedtuple("Pair", "low high")
    odd = Fn(
        lambda x: pair(
            x.clamp(min=float("-inf")) * torch.tensor(1 + 2j), x + torch.ones(4, 0).sum(1).bfloat16()
        )
    )
    trtsplit.compile(odd, X).save(tmp_path)
    assert_same(trtsplit.load(tmp_path)(*X)._asdict(), odd(*X)._asdict())


def test_loads_in_a_process_that_cannot_import_the_model(tmp_path):
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    model, ids = BertModel(config).eval(), torch.arange(12).view(2, 6)
    trtsplit.compile(model, (ids,), torch_executed_ops=["gelu"]).save(tmp_path / "bert")
    assert type(trtsplit.load(tmp_path / "bert")(ids)) is type(model(ids))
    script = (
        "import sys; sys.modules['transformers'] = None; import json, torch, trtsplit;"
        "print(json.dumps(trtsplit.load('bert')(torch.arange(12).view(2, 6))['pooler_output'].tolist()))"
    )
    result = python(script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert_same(torch.tensor(json.loads(result.stdout)), model(ids).pooler_output, atol=1e-2, rtol=1e-2)


def test_loading_unpickles_nothing(saved, monkeypatch):
    for owner, name in ((pickle, "loads"), (pickle, "load"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.setattr(owner, name, None)
    assert_matches(trtsplit.load(saved[2]), saved[0], X, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_refused_by_name(folder, name, damage):
    path = folder / name
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink() if damage == "delete" else path.write_bytes(data[:-9] if damage == "truncate" else data)
    with pytest.raises(FolderError, match=name):
        trtsplit.load(folder)


def test_a_newer_folder_is_refused(folder):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 3, "novelty": 1}))
    with pytest.raises(FolderError, match=r"version 3, newer.*upgrade"):
        trtsplit.load(folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ops.aten.gelu.default", "ops.acme.gelu.default", "acme.gelu.default, which isn't registered"),
        ("ops.aten.gelu.default", "os.getcwd", "isn't registered"),
        ('"gelu"', '"print(1)"', "not a valid name"),
        ("layers.0.up.bias", 'layers.\\");x=(\\"', "not a valid attribute path"),
    ],
)
def test_a_resealed_graph_cannot_name_other_code(folder, old, new, message):
    path = folder / "graph.json"
    path.write_text(path.read_text().replace(old, new))
    reseal(folder)
    with pytest.raises(FolderError, match=message):
        trtsplit.load(folder)


def test_incompatible_hosts_are_refused(folder):
    manifest = _manifest.read_manifest(folder)._replace(libraries=(("tensorrt_rtx", "1.6.1.120"),))
    _folder.check_compatible(manifest, {"tensorrt_rtx": "1.6.1.121"}, (8, 9))
    for changed, installed, gpu, message in [
        (manifest, {"tensorrt_rtx": "1.7.0.1"}, (8, 9), "need tensorrt_rtx 1.6.1.120"),
        (manifest, {"tensorrt": "10.16.0"}, (8, 9), "other TensorRT"),
        (manifest, {"tensorrt_rtx": "1.6.1.120"}, (7, 5), "this GPU has 7.5"),
        (
            manifest._replace(target_compute_capabilities=("8.6",)),
            {"tensorrt_rtx": "1.6.1.120"},
            (12, 0),
            "8.6",
        ),
    ]:
        with pytest.raises(FolderError, match=message):
            _folder.check_compatible(changed, installed, gpu)


def test_a_folder_that_is_not_ours_is_never_replaced(saved, folder, tmp_path):
    (folder / "notes.txt").write_text("mine")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "manifest.json").write_text("{}")
    for path in (folder, folder / "notes.txt", folder / "notes.txt" / "below", tmp_path / "other"):
        with pytest.raises(FolderError, match=r"Won't replace|is a file"):
            saved[1].save(path)
    assert (folder / "notes.txt").read_text() == "mine" and (
        tmp_path / "other" / "manifest.json"
    ).read_text() == "{}"


def test_replacing_works_without_an_atomic_exchange(saved, folder, monkeypatch):
    monkeypatch.setattr(_manifest, "_exchange", lambda *_: False)
    saved[1].save(folder, engine_weights=False)
    assert not _manifest.read_manifest(folder).engine_weights and list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("step", ["write_manifest", "_exchange"])
def test_a_killed_save_leaves_the_old_folder(saved, folder, step):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    script = (
        "import os, sys, trtsplit, trtsplit.storage.manifest as m; model = trtsplit.load(sys.argv[1]);"
        f"m.{step} = lambda *a, **k: os.kill(os.getpid(), 9); model.save(sys.argv[1], engine_weights=False)"
    )
    assert python(script, folder).returncode == -9
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    saved[1].save(folder)
    assert trtsplit.load(folder).plan == saved[1].plan


@needs_no_gpu
def test_without_engine_weights_it_is_smaller_and_needs_a_gpu(saved, tmp_path):
    saved[1].save(tmp_path, engine_weights=False)
    assert (tmp_path / "weights.safetensors").stat().st_size < 100
    with pytest.raises(trtsplit.BuildError, match="engine_weights=False"):
        trtsplit.load(tmp_path)(*X)
    trtsplit.load(tmp_path).save(tmp_path)


def test_a_loaded_model_refuses_changed_weights(folder):
    loaded = trtsplit.load(folder)
    loaded.state_dict()["layers.0.up.bias"].add_(1)
    with pytest.raises(trtsplit.StaleWeightsError):
        loaded(*X)


def test_a_dry_run_cannot_be_saved(tmp_path):
    with pytest.raises(FolderError, match="dry run"):
        trtsplit.compile(Stack(), X, dryrun=True).save(tmp_path)


@needs_no_gpu
def test_folder_version_1_opens(tmp_path):
    shutil.unpack_archive(FIXTURES / "folder-v1.tar.xz", tmp_path, filter="data")
    loaded, x = trtsplit.load(tmp_path), torch.linspace(-1, 1, 12).view(3, 4)
    assert len(loaded.engines) == 2
    for calls in (1, 2):
        result = loaded(x, shift=torch.ones(4))
        assert_same(result, {"y": (x * torch.arange(4.0) + 1).tanh().cos() + calls, "rows": 3})


def test_loading_during_saves_gives_the_old_model_or_the_new(saved, folder, tmp_path):
    other = trtsplit.compile(Fn(torch.sin), X, min_block_size=1)
    plans, stop = {saved[1].plan.digest, other.plan.digest}, threading.Event()

    def keep_saving():
        while not stop.is_set():
            other.save(folder)
            saved[1].save(folder)

    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(keep_saving)
        try:
            assert {trtsplit.load(folder).plan.digest for _ in range(40)} <= plans
        finally:
            stop.set()
        saving.result()


def test_a_folder_replaced_between_two_files_is_read_again(saved, folder, monkeypatch):
    other, read = [trtsplit.compile(Fn(torch.sin), X, min_block_size=1)], _manifest.Snapshot.read
    wanted = other[0].plan

    def read_then_replace(snapshot, name):
        data = read(snapshot, name)
        if other:
            other.pop().save(folder)
        return data

    monkeypatch.setattr(_manifest.Snapshot, "read", read_then_replace)
    assert trtsplit.load(folder).plan == wanted


def test_the_weights_file_is_safetensors_and_holds_any_tensor(tmp_path):
    tensors = {"a": rnd(3, 5).t(), "b": torch.empty(0, 4), "c": torch.tensor(True), "d": rnd(7).bfloat16()}
    write_weights(tensors, tmp_path / "w")
    theirs = safetensors.torch.load_file(tmp_path / "w")
    ours = WeightsFile(memoryview(bytearray((tmp_path / "w").read_bytes())))
    for key, tensor in tensors.items():
        assert_same(ours.tensor(key, tensor.dtype, tensor.shape), tensor)
        assert theirs[key].numel() == tensor.nbytes
    assert_same(theirs["a"].view(torch.float32).view(5, 3), tensors["a"])


@needs_no_gpu
def test_large_files_are_mapped_and_outlive_their_folder(tmp_path):
    model, x = torch.nn.Linear(1024, 1024).eval(), (rnd(2, 1024),)
    compiled = trtsplit.compile(model, x, min_block_size=1)
    compiled.save(tmp_path / "a")
    loaded = trtsplit.load(tmp_path / "a")
    mapped = {Path(region.path).name for region in psutil.Process().memory_maps()}
    assert {"weights.safetensors", "_run_on_acc_0.engine"} <= mapped
    loaded.save(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    assert_matches(loaded, model, x)
    assert type(loaded.engines["_run_on_acc_0"]) is bytes and loaded.engines == compiled.engines
