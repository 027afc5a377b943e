"""Runs a test's body on every rank of a gloo group. The processes are shared by all such tests."""

import atexit
import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}
# Ranks are forked from one clean process, so the slow imports are paid for once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "torch._dynamo", "trtsplit.distributed", "transformers.models.llama.modeling_llama"]
)
_pools = {}


def on_ranks(size=2):
    """Decorate a test to run on ``size`` ranks. Its parameters and fixtures are pickled.

    The group is gloo's, unless the test has a parameter ``backend``.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(**parameters):
            key = (size, parameters.get("backend", "gloo"))
            if key[1] == "nccl" and torch.cuda.device_count() < size:
                pytest.skip(f"needs {size} GPUs")
            if key not in _pools:
                _pools[key] = Pool(*key)
            path = Path(inspect.getfile(test)).resolve().relative_to(Path(__file__).resolve().parents[2])
            failures = _pools[key].run(".".join(path.with_suffix("").parts), test.__name__, parameters)
            if failures or not _pools[key].whole:
                _pools.pop(key).close()  # the ranks may be out of step
            if failures:
                pytest.fail("\n".join(failures), pytrace=False)

        return run

    return decorate


@functools.cache
def mesh():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def die():
    """End this rank at once, as a crash would."""
    os._exit(42)


class Pool:
    def __init__(self, size, backend):
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.pipes, self.workers, self.whole = [], [], True
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            worker = CONTEXT.Process(
                target=_serve, args=(rank, size, self.store.port, theirs, backend), daemon=True
            )
            worker.start()
            theirs.close()
            self.pipes.append(ours)
            self.workers.append(worker)
        atexit.register(self.close)

    def run(self, *job):
        for pipe in self.pipes:
            pipe.send(job)
        failures = []
        for rank, (pipe, worker) in enumerate(zip(self.pipes, self.workers)):
            try:
                failure = pipe.recv() if pipe.poll(5 if failures else 600) else "no answer"
            except EOFError:
                worker.join()
                self.whole = False
                failure = None if worker.exitcode == 42 else f"exited with {worker.exitcode}"
            if failure:
                failures.append(f"rank {rank}: {failure}")
        return failures

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.join()


def _serve(rank, size, port, pipe, backend):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    store = dist.TCPStore("127.0.0.1", port)
    # The GPU is bound but not made current, which trtsplit must see to itself.
    gpu = torch.device("cuda", rank) if backend == "nccl" else None
    dist.init_process_group(backend, None, timedelta(seconds=60), size, rank, store, device_id=gpu)
    while True:
        module, name, parameters = pipe.recv()
        try:
            torch.manual_seed(0)
            inspect.unwrap(getattr(importlib.import_module(module), name))(**parameters)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
