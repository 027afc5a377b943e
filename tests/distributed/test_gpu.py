"""Two ranks: over gloo on the evaluator, and with ``pytest -m gpu`` over NCCL on two GPUs."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import trtsplit
from tests.distributed.models import Block, block_plan
from tests.distributed.pool import on_ranks
from tests.networks import through_engines, through_networks
from tests.runtime.support import assert_close
from trtsplit.distributed import PeerError, expand, recv_weights, send_weights
from trtsplit.distributed.ranks import device_of, meet
from trtsplit.distributed.transport import wire

on_gloo_and_nccl = pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])


def own_device(backend):
    return torch.device("cuda", dist.get_rank()) if backend == "nccl" else torch.device("cpu")


@on_gloo_and_nccl
@on_ranks()
def test_ranks_run_their_engines_and_refuse_a_call_together(backend):
    device, through = own_device(backend), through_engines if backend == "nccl" else through_networks
    model, x = Block().to(device), torch.randn(2, 6, 12).to(device)
    if backend == "nccl":
        torch.cuda.set_device(device)  # a device mesh makes its shards on the current GPU
    part = expand(torch.export.export(model, (x,)), dist.init_device_mesh(device.type, (2,)), block_plan())
    if backend == "nccl":
        torch.cuda.set_device(0)
    compiled = trtsplit.compile(part, (x,), min_block_size=1, dryrun=True)
    run = through(compiled)
    assert_close(run(x), model(x))

    rank = dist.get_rank()
    with pytest.raises(trtsplit.ModelError, match="must be" if rank else r"Ranks \[1\] refused"):
        run(x[:1] if rank else x)
    if rank:
        compiled.state_dict()["up.weight"].mul_(1)
    with pytest.raises(trtsplit.StaleWeightsError, match="up.weight" if rank else r"ranks \[1\]"):
        run(x)
    compiled.rebuild()
    assert_close(through(compiled)(x), model(x))


@on_gloo_and_nccl
@on_ranks()
def test_weights_travel_on_the_device_that_the_group_is_bound_to(backend):
    assert device_of(dist.group.WORLD) == own_device(backend)
    sent = {"large": torch.arange(1 << 16), "small": torch.ones(3)}
    if dist.get_rank() == 0:
        send_weights(sent, 1)
    else:
        assert_close(recv_weights(0), {name: t.to(own_device(backend)) for name, t in sent.items()})


@on_gloo_and_nccl
@on_ranks()
def test_a_peer_that_never_joins_raises_and_the_process_lives(backend):
    group = dist.new_group(timeout=timedelta(seconds=30))
    if dist.get_rank():
        with pytest.raises(PeerError, match="was not written"):
            recv_weights(0, group, timeout=0.2)
    dist.barrier()


@on_ranks()
def test_nccl_transfers_first_meet_in_the_store_and_then_poll():
    group, rank = dist.new_group(), dist.get_rank()
    if rank:
        link = wire.Link(0, group, 0.05)
        link.watched = True
        with pytest.raises(wire.LinkError, match="never joined"):
            link.recv_text()
    dist.barrier()
    assert meet(group, 1 - rank, 30) and meet(group, 1 - rank, 30)  # the failed try left them in step

    work = dist.all_reduce(torch.ones(1), group=group, async_op=True) if rank else None
    assert not rank or not wire.completes(work, 0.02)
    dist.barrier()
    assert wire.completes(work or dist.all_reduce(torch.ones(1), group=group, async_op=True), 30)
