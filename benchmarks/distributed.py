"""Expansion, many-input ops, layout and weight transport, each beside its baseline.

python -m benchmarks.distributed [expansion] [stack] [layout] [weights]

It starts two gloo ranks on this host and prints a Markdown table. A time is the best of a few runs.
"""

import argparse
import copy
import gc
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint._pg_transport import PGTransport
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.models import decoder
from tests.distributed.copies import layout_bytes
from tests.distributed.models import Then, collectives, llama_plan
from trtsplit.distributed import expand, recv_weights, send_weights

Row = tuple[str, str, str, str, str]  # what, ours, baseline, its figure, the comparison


def timed(function: Callable[[], Any], repeats: int, together: bool = False) -> tuple[float, Any]:
    """The best time in seconds and the last result.

    ``together`` times both ranks by the wall clock, from barrier to barrier. Work on one rank is timed
    by its CPU time, which other load on the host changes less.
    """
    clock = time.perf_counter if together else time.process_time
    best, result = float("inf"), None
    for _ in range(repeats):
        result = None
        gc.collect()
        if together:
            dist.barrier()
        start = clock()
        result = function()
        if together:
            dist.barrier()
        best = min(best, clock() - start)
    return best, result


def race(*functions: Callable[[], Any], rounds: int, together: bool = False) -> list[float]:
    """Best times, taking turns so that all meet the same load."""
    times = [[timed(function, 1, together)[0] for function in functions] for _ in range(rounds)]
    return [min(column) for column in zip(*times)]


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1000:.1f} ms"


def faster(what: str, ours: float, baseline: str, theirs: float) -> Row:
    return what, ms(ours), baseline, ms(theirs), f"{theirs / ours:.1f}x as fast"


def expansion(mesh: Any) -> Iterator[Row]:
    model, args = decoder("llama", 32)
    oracle = parallelize_module(copy.deepcopy(model), mesh, llama_plan())
    if dist.get_rank():
        return  # neither way communicates, so one rank has the machine
    export_time, program = timed(lambda: torch.export.export(model, args), 1)
    ours, part = timed(lambda: expand(program, mesh, llama_plan()), 5)
    tensors = dict(oracle.named_parameters()) | dict(oracle.named_buffers())

    def run(shards: dict[str, torch.Tensor], ids: torch.Tensor) -> torch.Tensor:
        state = {
            name: DTensor.from_local(shards[name], mesh, t.placements)
            if isinstance(t, DTensor)
            else shards[name]
            for name, t in tensors.items()
        }
        return torch.func.functional_call(oracle, state, (ids,))

    shards = {name: (t.to_local() if isinstance(t, DTensor) else t).detach() for name, t in tensors.items()}
    with torch.no_grad():
        theirs, traced = timed(lambda: make_fx(run, tracing_mode="fake")(shards, *args), 3)
    assert collectives(part.graph) == collectives(traced.graph) == {"all_reduce": 64}
    what = f"Expand a 32-layer Llama ({len(program.graph.nodes):,} nodes)"
    yield faster(what, ours, "`make_fx` over DTensor", theirs)
    yield "Export it, once for all ranks and plans", ms(export_time), "", "", ""


def stack(mesh: Any) -> Iterator[Row]:
    if dist.get_rank():
        return
    model, plan = Then(lambda x: torch.stack(x.unbind(0))), {"first": SequenceParallel()}
    programs = [torch.export.export(model, (torch.randn(count, 8),)) for count in (400, 4000)]
    assert collectives(expand(programs[0], mesh, plan).graph) == {"all_gather": 1}  # of the output
    few, many = race(*(partial(expand, program, mesh, plan) for program in programs), rounds=9)
    ratio = f"{many / few:.1f}x the time"
    yield "Expand a `stack` of 4,000 sharded inputs", ms(many), "400 inputs", ms(few), ratio


def layout(mesh: Any) -> Iterator[Row]:
    def total(x: torch.Tensor) -> torch.Tensor:  # so that no large output has to be put in order
        return x.sum((0, 1))

    x = torch.randn(8, 512, 256)
    patterns = {
        "all-gather, then matmul": (
            nn.Sequential(nn.GELU(), Then(total, nn.Linear(256, 512))),
            {"0": SequenceParallel(), "1.first": ColwiseParallel()},
        ),
        "matmul, then reduce-scatter": (
            Then(total, nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))),
            {"first.0": ColwiseParallel(), "first.2": RowwiseParallel(output_layouts=Shard(1))},
        ),
    }
    for name, (model, plan) in patterns.items():
        program, copied = torch.export.export(model, (x,)), []
        for enabled in True, False:
            part = expand(program, mesh, plan, layout=enabled)
            torch.testing.assert_close(part(x), model(x), atol=1e-2, rtol=1e-3)
            copied.append(f"{layout_bytes(part, x):,} bytes")
        yield f"Layout copies: {name}", copied[0], "`layout=False`", copied[1], ""


def peak_growth(function: Callable[[], Any]) -> int:
    """The most that any rank's resident memory grows during a call, sampled every millisecond."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    function()
    done.set()
    watcher.join()
    growth = torch.tensor(max(samples) - samples[0])
    dist.all_reduce(growth, dist.ReduceOp.MAX)
    return int(growth)


def weights(mesh: Any) -> Iterator[Row]:
    sender = dist.get_rank() == 0

    def make(count: int, size: int) -> dict[str, torch.Tensor]:
        return {f"layers.{i}.weight": torch.full((size // 16, 16), float(i * sender)) for i in range(count)}

    def ours() -> None:
        send_weights(state, 1) if sender else recv_weights(0, into=state)

    def stock(in_place: bool) -> Any:
        into = (lambda: state) if in_place else None
        transport = PGTransport(dist.group.WORLD, timedelta(minutes=1), torch.device("cpu"), into)
        return transport.send_checkpoint([1], state) if sender else transport.recv_checkpoint(0)

    def verify() -> None:
        assert all((tensor == i).all() for i, tensor in enumerate(state.values()))

    state = make(333, 750_000)
    total = sum(tensor.nbytes for tensor in state.values())
    growth = peak_growth(ours)
    verify()
    stock_growth = peak_growth(lambda: stock(False))
    flat = torch.ones(total // 4)
    in_place, allocating, stock_in_place, one_send = race(
        ours,
        lambda: stock(False),
        lambda: stock(True),
        lambda: dist.send(flat, 1) if sender else dist.recv(flat, 0),
        rounds=7,
        together=True,
    )
    what = "1 GB in 3 MB tensors, in place"
    yield faster(what, in_place, "`PGTransport`, allocating", allocating)
    yield faster(what, in_place, "`PGTransport`, in place", stock_in_place)
    yield faster(what, in_place, "one flat send", one_send)
    sizes = [f"{size / 1e6:,.1f} MB" for size in (growth, stock_growth)]
    yield (
        "Its extra memory",
        sizes[0],
        "`PGTransport`, allocating",
        sizes[1],
        f"{growth / total:.1%} of the data",
    )

    state = make(4000, 64)
    ours()
    verify()
    packed, separate = race(ours, lambda: stock(True), rounds=15, together=True)
    yield faster("4,000 tensors of 256 bytes, in place", packed, "`PGTransport`, in place", separate)


PARTS = {part.__name__: part for part in (expansion, stack, layout, weights)}


def on_rank(rank: int, port: int, names: list[str]) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    rows = [("What", "trtsplit", "Baseline", "Its figure", "Comparison"), ("---",) * 5]
    for name in names:
        torch.manual_seed(0)
        rows += PARTS[name](mesh)
        dist.barrier()
    if rank == 0:
        print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if psutil.MACOS else "lo")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    torch.multiprocessing.spawn(on_rank, (store.port, names), nprocs=2)


if __name__ == "__main__":
    main()
