"""trtsplit inside someone else's process: threads, global state and memory."""

import contextlib
import gc
import logging
import sys
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import trtsplit
from tests.cases import rnd
from tests.models import Stack
from tests.support import assert_matches, assert_same, lowered
from trtsplit.common import process
from trtsplit.converters.torch_trt import host, internals

X = (rnd(4, 4),)
CLOSE = {"atol": 1e-2, "rtol": 1e-2}


def together(*calls):
    barrier, interval = threading.Barrier(len(calls)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(calls)) as pool:
            return list(pool.map(lambda call: (barrier.wait(), call())[1], calls))
    finally:
        sys.setswitchinterval(interval)


def global_state():
    return (
        torch.compiler.is_exporting(),
        torch.backends.mkldnn.enabled,
        gc.isenabled(),
        torch.cuda.mem_get_info,
        logging.Logger.handle,
        logging.root.manager.disable,
        internals.REGISTRY.compilation_settings,
        nn.Module.__call__,
    )


def test_threads_can_make_the_first_call_together(tmp_path):
    model = Stack()
    trtsplit.compile(model, X, min_block_size=1, torch_executed_ops=["gelu"]).save(tmp_path)
    for _ in range(8):
        loaded = trtsplit.load(tmp_path)
        for result in together(*[lambda: loaded(*X)] * 6):  # noqa: B023
            assert_same(result, model(*X).detach(), **CLOSE)


def test_threads_that_compile_and_verify_take_turns():
    before, models = global_state(), [Stack(1), Stack(2)]

    def work(model):
        compiled = trtsplit.compile(model, X, min_block_size=1)
        assert trtsplit.verify(compiled, model, X)
        return compiled

    for model, compiled in zip(models, together(*(lambda m=model: work(m) for model in models))):
        assert_matches(compiled, model, X, **CLOSE)
    assert global_state() == before


def test_each_partition_sees_its_own_settings():
    before, gm = global_state(), lowered(Stack().double(), (X[0].double(),))

    def engines(truncate):
        return [len(trtsplit.partition(gm, truncate_double=truncate)[1].engines) for _ in range(10)]

    assert together(lambda: engines(True), lambda: engines(False)) == [[1] * 10, [0] * 10]
    assert global_state() == before


def test_dropped_models_are_freed_without_a_collection_by_the_user():
    weights = []
    for _ in range(5):
        model = nn.Linear(2048, 2048).eval()
        weights.append(weakref.ref(model.weight))
        trtsplit.compile(model, (rnd(1, 2048),), min_block_size=1, dryrun=True)
    assert [weight() is None for weight in weights[:2]] == [True, True]


@pytest.mark.skipif(torch.cuda.is_available(), reason="describes a host without CUDA")
def test_only_torch_tensorrt_is_told_of_a_stand_in_gpu():
    def asks():
        with pytest.raises((RuntimeError, AssertionError)):
            torch.cuda.mem_get_info()
        return True

    with trtsplit.enabled():
        assert asks() and internals.torch_tensorrt.Device._current_device().gpu_id == 0
    with host.session():
        assert together(asks) == [True]


def test_replacements_may_end_in_any_order():
    owner = types.SimpleNamespace(value=0)
    first, second = process.replaced(owner, "value", 1), process.replaced(owner, "value", 2)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert owner.value == 2
    second.__exit__(None, None, None)
    assert owner.value == 0


def test_quiet_silences_only_its_own_thread(caplog):
    with process.quiet(logging.ERROR):
        logging.getLogger("other").warning("ours")
        together(lambda: logging.getLogger("other").warning("theirs"))
    assert caplog.messages == ["theirs"]


def test_a_replacement_that_ends_beneath_another_changes_nothing():
    owner = types.SimpleNamespace(value=0)
    first = process.replaced(owner, "value", 1)
    first.__enter__()
    with process.replaced(owner, "value", 2):
        owner.value = 3  # as Torch-TensorRT sets its registry's settings
        first.__exit__(None, None, None)
        assert owner.value == 3
    assert owner.value == 0


def test_filters_that_the_host_adds_meanwhile_stay(caplog):
    theirs = logging.Filter()
    with warnings.catch_warnings():
        with process.filtering_log(lambda _: False), process.ignoring_warning("ours"):
            process.log.addFilter(theirs)
            warnings.filterwarnings("error", "theirs")
            process.log.warning("ours")
            together(lambda: process.log.warning("theirs"))
        left, process.log.filters = process.log.filters, []
        patterns = [entry[1].pattern for entry in warnings.filters if hasattr(entry[1], "pattern")]
    assert left == [theirs] and caplog.messages == ["theirs"]
    assert "theirs" in patterns and "ours" not in patterns


def test_enabled_blocks_may_end_in_any_order():
    before, stock = global_state(), internals.PARTITIONING.fast_partition
    first, second = trtsplit.enabled(), trtsplit.enabled(max_engines=1)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    try:
        assert internals.PARTITIONING.fast_partition is not stock
    finally:
        second.__exit__(None, None, None)
    assert internals.PARTITIONING.fast_partition is stock and global_state() == before


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.drop = nn.LSTM(4, 4, batch_first=True), nn.Dropout()

    def forward(self, x):
        return self.drop(self.lstm(x)[0]).logit(1e-3)


def test_another_thread_calls_models_and_draws_under_every_patch(monkeypatch):
    x, other = rnd(2, 3, 4), Recurrent().eval()
    compiled, expected = trtsplit.compile(other, (x,), dryrun=True), other(x).detach()
    drawn = {}

    def work():
        for model in (other, compiled):
            assert_same(model(x).detach(), expected, **CLOSE)
        return torch.rand(4).tolist()

    def visited(change):
        @contextlib.contextmanager
        def block(*args, **kwargs):
            with change(*args, **kwargs):
                if (name := args[1] if len(args) > 1 else "generator") not in drawn and kwargs.get(
                    "enabled", 1
                ):
                    drawn[name] = together(work)[0]
                yield

        return block

    monkeypatch.setattr(process, "replaced", visited(process.replaced))
    monkeypatch.setattr(torch.random, "fork_rng", visited(torch.random.fork_rng))
    model, shapes = Recurrent().eval(), ({0: torch.export.Dim("batch", min=1, max=8)},)
    ours = trtsplit.compile(model, (x,), dynamic_shapes=shapes, min_block_size=1, dryrun=True)
    assert trtsplit.verify(ours, model, (x,), networks=False)
    assert {"_VF", "proxy_call", "__eq__", "compilation_settings"} <= set(drawn) and "generator" not in drawn
    assert len(set(map(tuple, drawn.values()))) == len(drawn) and not process._replacements


def test_trying_out_a_graph_that_draws_uses_up_no_numbers():
    model, before = nn.Dropout().train(), torch.get_rng_state()
    assert trtsplit.verify(trtsplit.compile(model, X, dryrun=True), model, X, networks=False)
    assert torch.equal(torch.get_rng_state(), before)
