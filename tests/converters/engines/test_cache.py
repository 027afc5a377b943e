import os
import subprocess
import sys
import threading
import time
import types

import pytest
import torch

import trtsplit
from tests.cases import Fn, Fn2, rnd
from tests.models import Stack
from trtsplit.converters.engines import builder, streaming
from trtsplit.converters.engines.cache import EngineCache
from trtsplit.converters.engines.engine import Engine
from trtsplit.converters.engines.network import Network

X = (rnd(4, 4),)
KEY = "a" * 64


def built(folder, model, args=X, **settings):
    stats = trtsplit.compile(model, args, min_block_size=1, cache_dir=folder, **settings).stats
    return stats["built"]


def test_only_the_engine_with_changed_weights_is_rebuilt(tmp_path):
    model, settings = Stack(), {"torch_executed_ops": ["gelu"]}
    assert [built(tmp_path, model, **settings) for _ in range(2)] == [4, 0]
    model.layers[2].up.weight.data[0, 0] += 1
    assert built(tmp_path, model, **settings) == 1


def test_the_key_covers_edges_literals_shapes_settings_targets_and_converters(tmp_path, register_converter):
    pair, dynamic = (rnd(4, 4), rnd(4, 4)), [{0: torch.export.Dim("b", max=8)}]
    for fn in (lambda x, y: (x - y) + 1, lambda x, y: (y - x) + 1, lambda x, y: (x - y) + 2):
        assert built(tmp_path, Fn2(fn), pair) == 1
    model = Fn(torch.sin)
    assert (
        built(tmp_path, model)
        == built(tmp_path, model, (rnd(5, 4),))
        == built(tmp_path, model, (X[0].half(),))
        == 1
    )
    assert built(tmp_path, model, dynamic_shapes=dynamic) == built(tmp_path, model, optimization_level=1) == 1
    assert built(tmp_path, model, target_compute_capabilities=["7.5", (8, 9)]) == 1
    assert built(tmp_path, torch.nn.Sequential(model), build_workers=1) == 0  # names don't count
    register_converter(
        torch.ops.aten.sin.default, lambda ctx, t, args, k, n: ctx.net.add_identity(args[0]).get_output(0)
    )
    assert built(tmp_path, model, check_values=False) == 1


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b"", lambda b: b"\xff" + b[1:]]
)
def test_a_damaged_entry_is_a_miss(tmp_path, damage):
    cache = EngineCache(tmp_path)
    cache.put(KEY, Engine(b"engine", True))
    assert cache.get(KEY) == Engine(b"engine", True)
    (path,) = tmp_path.iterdir()
    path.with_stem("b" * 64).write_bytes(path.read_bytes())
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get(KEY) is None and cache.get("b" * 64) is None


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    cache, keys = EngineCache(tmp_path, 2500), [c * 64 for c in "abc"]
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    for age, key in enumerate(keys):
        cache.put(key, Engine(bytes(1000)))
        os.utime(next(tmp_path.glob(key + "*")), (age, age))
    cache.get(keys[0])
    cache.trim()
    assert [cache.get(key) is not None for key in keys] == [True, False, True] and (
        tmp_path / "notes.txt"
    ).exists()


def test_concurrent_writers_never_show_a_mix(tmp_path):
    seen = []

    def work(byte):
        cache = EngineCache(tmp_path)
        for _ in range(40):
            cache.put(KEY, Engine(bytes([byte]) * 100_000))
            cache.trim()
            seen.append(len(set(cache.get(KEY).data)))

    threads = [threading.Thread(target=work, args=(byte,)) for byte in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert seen == [1] * 160


def test_a_writer_killed_midway_loses_nothing(tmp_path):
    cache = EngineCache(tmp_path)
    cache.put(KEY, Engine(b"old"))
    script = (  # the kernel kills a process that passes its file size limit
        "import resource, signal, sys; from trtsplit.converters.engines.cache import *;"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000));"
        f"EngineCache(sys.argv[1]).put('{KEY}', Engine(bytes(100_000)))"
    )
    assert subprocess.run([sys.executable, "-B", "-c", script, tmp_path]).returncode < 0
    (leftover,) = tmp_path.glob(".*")
    assert leftover.stat().st_size == 5000 and cache.get(KEY).data == b"old"
    os.utime(leftover, (0, 0))
    cache.trim()
    assert not leftover.exists()


def test_an_unwritable_cache_only_warns(tmp_path, warnings_logged):
    (tmp_path / "file").touch()
    assert built(tmp_path / "file" / "cache", Fn(torch.sin)) == 1
    assert "engine cache" in warnings_logged()[0]


def test_a_model_past_the_limit_warns_hits_in_part_and_pushes_out_no_other(tmp_path, warnings_logged):
    small, large, settings = Fn(torch.sin), Stack(), {"torch_executed_ops": ["gelu"]}
    sizes = list(map(len, trtsplit.compile(large, X, min_block_size=1, **settings).engines.values()))
    limit = {"engine_cache_size": sum(sizes) - 1}
    assert built(tmp_path, small, **limit) == 1
    first, second, third = (built(tmp_path, large, **settings, **limit) for _ in range(3))
    assert first == 4 and 0 < second == third < 4
    assert "Raise engine_cache_size" in warnings_logged()[0]
    assert built(tmp_path, small, **limit) == 0


def test_a_model_past_the_limit_keeps_each_engine_that_has_room(tmp_path):
    cache = EngineCache(tmp_path, 2500)
    engines = {c * 64: Engine(bytes(size)) for c, size in zip("abc", (400, 1800, 2000))}
    for key, engine in engines.items():
        cache.put(key, engine)
    cache.trim(engines.values())
    assert [cache.get(key) is not None for key in engines] == [True, False, True]


def test_a_model_whose_engines_only_just_fit_warns_and_settles(tmp_path, warnings_logged):
    model, settings = Stack(), {"torch_executed_ops": ["gelu"], "min_block_size": 1}
    limit = sum(map(len, trtsplit.compile(model, X, **settings).engines.values())) + 1000
    runs = [
        trtsplit.compile(model, X, cache_dir=tmp_path, engine_cache_size=limit, **settings).stats
        for _ in range(3)
    ]
    assert [(run["built"], "lower_seconds" in run) for run in runs] == [(4, True), (1, False), (1, False)]
    assert sum("Raise engine_cache_size" in text for text in warnings_logged()) == 3
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= limit


def test_an_interrupt_says_at_once_that_it_waits(monkeypatch, warnings_logged):
    building, heard, build = threading.Event(), [], Network.build

    def slow_build(network):
        building.set()
        for _ in range(500):
            if heard.extend(warnings_logged()) or heard:
                break
            time.sleep(0.01)
        return build(network)

    def interrupt(*args, **kwargs):
        building.wait(10)
        raise KeyboardInterrupt

    monkeypatch.setattr(Network, "build", slow_build)
    monkeypatch.setattr(builder, "wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        trtsplit.compile(Fn(torch.sin), X, min_block_size=1)
    assert "Waiting for 1 running build" in heard[0]


@pytest.mark.parametrize("room", [True, False])
def test_a_large_engine_is_streamed_to_disk_if_there_is_room(room, tmp_path, monkeypatch):
    model, x = torch.nn.Linear(1024, 1024), (rnd(2, 1024),)
    whole = trtsplit.compile(model, x, min_block_size=1).engines["_run_on_acc_0"]
    written, write = [], streaming._Writer.write
    monkeypatch.setattr(streaming, "LARGE", 1)
    monkeypatch.setattr(streaming._Writer, "write", lambda self, data: written.append(1) or write(self, data))
    if not room:
        full = types.SimpleNamespace(TemporaryFile=lambda: open("/dev/full", "wb", buffering=0))  # noqa: SIM115
        monkeypatch.setattr(streaming, "tempfile", full)
    streamed = trtsplit.compile(model, x, min_block_size=1, cache_dir=tmp_path).engines["_run_on_acc_0"]
    assert written and streamed[:16] == whole[:16] and len(streamed) == pytest.approx(len(whole), rel=0.01)
    assert model.weight[0].detach().numpy().tobytes()[:4] in streamed and built(tmp_path, model, x) == 0
