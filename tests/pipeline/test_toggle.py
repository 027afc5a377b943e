"""The drop-ins and ``enabled``, inside the real Torch-TensorRT. Run again on 2.15 by test_other_release."""

import copy
import os
import subprocess
import sys

import pytest
import torch

import trtsplit
from tests.cases import CASES, Fn, rnd
from tests.models import POOL, Block, Stack
from tests.pipeline.test_recovery import layers, throws
from tests.support import PARTITIONERS, assert_engine_contract, assert_matches, children, engine_ops, lowered
from trtsplit.converters.torch_trt import internals
from trtsplit.partitioners import split as split_module
from trtsplit.partitioners.splitter import FastSplitter

tt = internals.torch_tensorrt
X = (rnd(4, 4),)
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="uses CPU models; see test_gpu.py")


@pytest.fixture
def splits(monkeypatch):
    """Every split that our partitioners return."""
    made, warn = [], split_module.Split.warn
    monkeypatch.setattr(split_module.Split, "warn", lambda self: made.append(self) or warn(self))
    return made


def dynamo_compile(model, args=X, shapes=None, **settings):
    program = torch.export.export(model, args, dynamic_shapes=shapes)
    return tt.dynamo.compile(
        program, arg_inputs=list(args), **{"dryrun": True, "min_block_size": 1} | settings
    )


@pytest.mark.parametrize("fast", PARTITIONERS)
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("raw_")])
def test_cases_through_torch_tensorrt(name, fast):
    model, args, shapes, forced, block = CASES[name]()
    with trtsplit.enabled():
        result = dynamo_compile(
            copy.deepcopy(model),
            args,
            shapes,
            torch_executed_ops=forced,
            min_block_size=block,
            use_fast_partitioner=fast,
        )
    graphs = [n for n, child in result.named_children() if isinstance(child, torch.fx.GraphModule)]
    assert all(n.startswith(("_run_on_acc_", "_run_on_gpu_") if fast else "_run_on_acc_") for n in graphs)
    banned = {"rand", "randn", "tanh" if "force_by_packet" in name else "", "clamp"}
    assert not set(engine_ops(result)) & (banned | {op.split(".")[3] for op in forced})
    assert_matches(result, model, args)


@pytest.mark.parametrize("fast", PARTITIONERS)
def test_the_toggle_picks_ours_in_compile_and_in_the_backend(fast, splits):
    settings = {"dryrun": True, "min_block_size": 1, "use_fast_partitioner": fast}
    settings["torch_executed_ops"] = {"torch.ops.aten.gelu.default"}
    model = Stack().eval()
    with trtsplit.enabled(), torch.no_grad():
        assert_matches(tt.compile(model, arg_inputs=list(X), **settings), model, X)
        torch._dynamo.reset()
        options = settings | {"pass_through_build_failures": True}
        assert_matches(torch.compile(model, backend="tensorrt", options=options), model, X)
    name = "fast" if fast else "global"
    assert [(s.placement.partitioner, s.placement.engine_count) for s in splits] == [(name, 4)] * 2


@pytest.mark.parametrize("fast", PARTITIONERS)
def test_refit_finds_the_same_segments(fast, splits):
    """Refit partitions and matches names before it touches an engine, which would need a GPU."""
    settings = {"min_block_size": 1, "use_fast_partitioner": fast, "immutable_weights": False}
    with trtsplit.enabled():
        compiled = dynamo_compile(Stack(), torch_executed_modules=["*.act"], **settings)
        for child in compiled.children():
            child.settings = internals.REGISTRY.compilation_settings
        with pytest.raises(AssertionError, match="not supported for refitting"):  # a dry run has no engine
            tt.dynamo.refit_module_weights(compiled, torch.export.export(Stack(), X), in_place=True)
    assert (
        splits[0].placement.engine_count == 4
        and splits[0].plan().layout_digest == splits[1].plan().layout_digest
    )


def test_controls(splits):
    with trtsplit.enabled(torch_executed_modules=[torch.nn.GELU], max_engines=2):
        dynamo_compile(Stack())
    with trtsplit.enabled(max_engine_bytes=1000, keep_whole_modules=[Block]):
        dynamo_compile(Stack())
    for heal in (False, True):
        with trtsplit.enabled(heal=heal):
            assert_matches(dynamo_compile(POOL, (rnd(1, 2, 5, 5),)), POOL, (rnd(1, 2, 5, 5),))
    assert [split.placement.engine_count for split in splits[:2] + splits[3:]] == [2, 3, 1]
    with pytest.raises(trtsplit.SettingsError, match="max_engines"):
        trtsplit.enable(max_engine=2)


def test_a_throwing_converter_is_found_before_the_partition_returns(register_converter):
    register_converter(torch.ops.aten.erf.default, throws)
    with trtsplit.enabled():
        assert "erf" not in engine_ops(dynamo_compile(Fn(layers)))
    with trtsplit.enabled(recover=False):
        assert "erf" in engine_ops(dynamo_compile(Fn(layers)))


def test_nothing_stays_patched():
    owners = [torch.cuda, tt.Device, tt.dynamo, tt._compile, internals.PARTITIONING, internals.REGISTRY]
    owners += internals.LOWERING_CALLERS
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(KeyError), trtsplit.enabled():
        with trtsplit.enabled(max_engines=1):
            dynamo_compile(Stack(), torch_executed_ops={"torch.ops.aten.gelu.default"})
        assert tt.dynamo.partitioning.fast_partition is not before[4]["fast_partition"]
        raise KeyError
    trtsplit.enable(), trtsplit.enable(), trtsplit.disable(), trtsplit.disable()
    for owner, fields in zip(owners, before):
        assert [name for name, value in fields.items() if vars(owner)[name] is not value] == []


@pytest.mark.parametrize("partition", [trtsplit.fast_partition, trtsplit.global_partition])
def test_drop_in_contract(partition):
    gm = lowered(Stack(), X)
    before = gm.code, [dict(node.meta) for node in gm.graph.nodes]
    split, support = partition(gm, min_block_size=1, torch_executed_ops={torch.ops.aten.gelu.default})
    assert (gm.code, [dict(node.meta) for node in gm.graph.nodes]) == before
    assert_engine_contract(split)
    assert support.unsupported_operators == support.fallback_operators == {"torch.ops.aten.gelu.default": 3}
    assert set(support.fallback_reasons) == set(support.fallback_operators)
    assert bool(children(split, "_run_on_gpu_")) == (partition is trtsplit.fast_partition)
    assert_matches(split, gm, X)
    assert_matches(copy.deepcopy(split), gm, X)
    assert_matches(torch.export.export(split, X).module(), gm, X)


def broken_walk(self):
    raise RuntimeError("the walk broke")


def misordered_walk(self, walk=FastSplitter.put_nodes_into_subgraphs):
    return walk(self)[::-1]


@pytest.mark.parametrize("walk", [broken_walk, misordered_walk])
def test_the_fast_partitioner_falls_back_with_one_warning(walk, monkeypatch, caplog, warnings_logged, splits):
    monkeypatch.setattr(FastSplitter, "put_nodes_into_subgraphs", walk)
    caplog.set_level("DEBUG", "trtsplit")
    model = Stack()
    with trtsplit.enabled():
        result = dynamo_compile(model, torch_executed_ops={"torch.ops.aten.gelu.default"})
        assert internals.REGISTRY.compilation_settings.use_fast_partitioner
    assert ["using the global partitioner" in warning for warning in warnings_logged()] == [True]
    assert any(record.exc_info and record.levelname == "DEBUG" for record in caplog.records)
    assert len(children(result)) == 4 and len(children(result, "_run_on_gpu_")) == 3
    plan = splits[0].plan()
    assert plan.partitioner == "global" and plan.settings.use_fast_partitioner
    assert_matches(result, model, X)


@pytest.mark.skipif("TRTSPLIT_PEER" not in os.environ, reason="set TRTSPLIT_PEER; see docs/development.md")
def test_other_release():
    env = {k: v for k, v in os.environ.items() if k != "TRTSPLIT_PEER"} | {
        "PYTHONPATH": os.environ["TRTSPLIT_PEER"]
    }
    files = [__file__, "tests/converters/torch_trt/test_internals.py", "tests/pipeline/test_recovery.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *files], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:]


def test_writes_and_unread_draws_are_not_lost():
    writes, draws = (
        Fn(lambda x: x[0].add_(1).sin()),
        Fn(lambda x: (torch.rand_like(x), x.sin() + torch.rand_like(x))[1]),
    )
    torch._dynamo.reset()
    with trtsplit.enabled():
        assert_matches(torch.compile(writes, backend="tensorrt", options={"dryrun": True}), writes, X)
        assert_matches(dynamo_compile(draws), draws, X)
