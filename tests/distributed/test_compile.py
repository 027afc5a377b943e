"""Expanded models through trtsplit.compile, with real engines."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.export import Dim, export

import trtsplit
from tests.distributed.models import Block, Then, block_plan
from tests.distributed.pool import CONTEXT, LOOPBACK, mesh, on_ranks
from tests.support import isolate_engines
from trtsplit.converters.torch_trt import host
from trtsplit.distributed import expand, recv_weights, scatter_weights, send_weights

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these ranks compute on the CPU")


def compiled_block(model, x, plan, dynamic_shapes=None, **settings):
    part = expand(export(model, (x,), dynamic_shapes=dynamic_shapes), mesh(), plan)
    settings = {"min_block_size": 1, "build_workers": 1, "progress": False} | settings
    return part, trtsplit.compile(part, (x,), dynamic_shapes=dynamic_shapes, **settings)


def collectives_in(plan):
    return [node for node in plan.nodes if "_c10d_functional" in node.op]


@pytest.mark.parametrize("fast", [True, False])
@on_ranks()
def test_collectives_are_barriers_between_engines_and_are_reported(fast):
    model, x = nn.Sequential(Block(), Block()), torch.randn(2, 6, 12)
    _, compiled = compiled_block(
        model, x, block_plan("*.", sequence=True), use_fast_partitioner=fast, dryrun=True
    )
    plan = compiled.plan
    assert [node.reason.kind for node in collectives_in(plan)] == ["collective"] * 10
    assert len(plan.engines) == 5
    assert "collective" in plan.explain(collectives_in(plan)[0].name)
    assert {"0.up", "1.down"} <= {node.module for node in plan.nodes}
    # The engines hand over tensors that have the sequence outermost.
    assert [plan.node(node.inputs[0]).shape for node in collectives_in(plan)[:4:2]] == [
        (3, 2, 12),
        (6, 2, 12),
    ]
    isolate_engines(compiled.split)
    torch.testing.assert_close(compiled(x), model(x))


@on_ranks()
def test_a_collective_on_a_weight_is_not_folded():
    class Reads(Block):
        def forward(self, x):
            return self.up(x).sum() + self.up.weight.softmax(0) @ x[0, 0]

    model, x = Reads(), torch.randn(2, 6, 12)
    _, compiled = compiled_block(model, x, {"up": ColwiseParallel()}, dryrun=True)
    assert any("all_gather" in node.op for node in compiled.plan.fallbacks)
    torch.testing.assert_close(compiled(x), model(x))


@on_ranks()
def test_dynamic_shapes():
    model, shapes = Block(), {"x": {0: Dim("batch", max=8), 1: 2 * Dim("half", min=2, max=8)}}
    _, compiled = compiled_block(model, torch.randn(3, 10, 12), block_plan(sequence=True), shapes)
    x = torch.randn(5, 4, 12)
    torch.testing.assert_close(compiled(x), model(x))
    assert compiled.engines


@on_ranks()
def test_ranks_with_different_settings_raise():
    forced = {"torch.ops.aten.relu.default"} if dist.get_rank() else set()
    with pytest.raises(trtsplit.PlanError, match=r"different partitions: ranks \[0\].*ranks \[1\]"):
        compiled_block(Block(), torch.randn(2, 6, 12), block_plan(), torch_executed_ops=forced, dryrun=True)


@on_ranks()
def test_an_error_on_one_rank_ends_the_compile_on_all():
    x = torch.randn(2, 6, 12)
    part = expand(export(Block(), (x,)), mesh(), block_plan())
    with pytest.raises(trtsplit.TrtsplitError, match="exported as"):
        trtsplit.compile(part, (x[:1] if dist.get_rank() else x,), dryrun=True)
    with pytest.raises(trtsplit.TrtsplitError, match="min_block_size"):
        trtsplit.compile(part, (x,), dryrun=True, min_block_size=-1 if dist.get_rank() else 1)


@on_ranks()
def test_all_ranks_recover_from_a_converter_that_fails_on_one():
    @torch.library.custom_op("trtsplit_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    with host.session():
        from torch_tensorrt.dynamo.conversion import dynamo_tensorrt_converter, impl

        @dynamo_tensorrt_converter(torch.ops.trtsplit_test.double.default)
        def convert(ctx, target, args, kwargs, name):
            if dist.get_rank() == 1:
                raise RuntimeError("only on rank 1")
            return impl.elementwise.add(ctx, target, None, name, args[0], args[0])

    model, x = Block(double), torch.randn(2, 6, 12)
    _, compiled = compiled_block(model, x, block_plan())
    (recovered,) = compiled.plan.recovered
    assert "only on rank 1" in recovered.error and recovered.action == "pytorch"
    torch.testing.assert_close(compiled(x), model(x))


@on_ranks()
def test_new_weights_are_refused_until_their_engines_are_rebuilt():
    model, x = nn.Sequential(Block(), Block(hidden=8)), torch.randn(2, 6, 12)
    part, compiled = compiled_block(model, x, block_plan("*."))
    name, before = "1.up.weight", dict(compiled.engines)
    with torch.no_grad():
        model.get_parameter(name).mul_(2)
    shards = model.state_dict()[name].chunk(2)
    for sender in 0, 1:
        if dist.get_rank() == sender:
            send_weights({name: shards[1 - sender]}, 1 - sender)
        else:
            recv_weights(sender, into={name: compiled.state_dict()[name]})
    with pytest.raises(trtsplit.StaleWeightsError, match=name):
        compiled(x)
    compiled.rebuild()
    assert sum(compiled.engines[key] != engine for key, engine in before.items()) == 1
    torch.testing.assert_close(compiled(x), model(x))

    nn.init.normal_(model[0].down.bias)
    scatter_weights(part, None if dist.get_rank() else model.state_dict())
    with pytest.raises(trtsplit.StaleWeightsError):
        compiled(x)
    compiled.rebuild()
    torch.testing.assert_close(compiled(x), model(x))


def build_alone(folder):
    torch.manual_seed(0)
    model, x = Block(), torch.randn(2, 6, 12)
    program = export(model, (x,))
    for rank in range(2):
        dist.init_process_group("fake", rank=rank, world_size=2)
        part = expand(program, dist.init_device_mesh("cpu", (2,)), block_plan())
        trtsplit.compile(part, (x,), min_block_size=1).save(folder / f"rank{rank}")
        dist.destroy_process_group()


def test_one_process_builds_every_rank_and_each_rank_loads_only_its_own(tmp_path):
    builder = CONTEXT.Process(target=build_alone, args=(tmp_path,))
    builder.start()
    builder.join()
    assert builder.exitcode == 0
    load_ranks(folder=tmp_path)


@on_ranks()
def load_ranks(folder):
    model, x = Block(), torch.randn(2, 6, 12)
    loaded = trtsplit.load(folder / f"rank{dist.get_rank()}")
    assert loaded.engines
    torch.testing.assert_close(loaded(x), model(x))
    with pytest.raises(trtsplit.PlanError, match="own folder"):
        trtsplit.load(folder / "rank0")(x)


@pytest.mark.slow
def test_the_example(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    example = Path(__file__).parents[2] / "examples" / "tensor_parallel_llama.py"
    output = subprocess.check_output(
        [*torchrun, "--nproc-per-node=2", example, "--output", tmp_path], text=True, env=os.environ | LOOPBACK
    )
    assert output.count("4 all-reduces in 2 layers") == 2 and "matches one device" in output
    assert all(trtsplit.load(tmp_path / f"rank{rank}").engines for rank in range(2))


@pytest.mark.parametrize("inference", [False, True])
@on_ranks()
def test_received_weights_are_seen_without_a_version_counter(inference):
    x = torch.randn(2, 4)
    with torch.inference_mode(inference):
        model, other = nn.Linear(4, 4), nn.Linear(4, 4)
        compiled = trtsplit.compile(model, (x,), min_block_size=1)
    if dist.get_rank() == 0:
        send_weights(other.state_dict(), 1)
        return
    recv_weights(0, into={name: tensor.data for name, tensor in compiled.state_dict().items()})
    with pytest.raises(trtsplit.StaleWeightsError):
        compiled(x)
    compiled.rebuild()
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), other(x))


@pytest.mark.parametrize("in_place", [False, True])
@on_ranks()
def test_a_branch_on_a_size_is_checked_after_expanding_and_compiling(in_place):
    model = Then(
        lambda y: y.sin() if y.shape[0] % 2 else y.relu_() if in_place else y.relu(), nn.Linear(8, 8)
    )
    x, shapes = torch.randn(4, 8), [{0: Dim.AUTO}]
    part = expand(export(model, (x,), dynamic_shapes=shapes), mesh(), {"first": ColwiseParallel()})
    for module in (part, trtsplit.compile(part, (x,), dynamic_shapes=shapes, dryrun=True)):
        torch.testing.assert_close(module(x[:2]), model(x[:2]))
        with pytest.raises(trtsplit.ModelError, match="Export assumed"):
            module(x[:3])
