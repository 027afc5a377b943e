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

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
# Ranks are forked from one clean process, so the slow imports are paid for once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "torch._dynamo", "trtsplit.distributed", "transformers.models.llama.modeling_llama"]
)
_pools = {}


def on_ranks(size=2):
    """Decorate a test to run on ``size`` ranks. Its parameters and fixtures are pickled."""

    def decorate(test):
        @functools.wraps(test)
        def run(**parameters):
            if size not in _pools:
                _pools[size] = Pool(size)
            module = "tests.distributed." + Path(inspect.getfile(test)).stem
            failures = _pools[size].run(module, test.__name__, parameters)
            if failures or not _pools[size].whole:
                _pools.pop(size).close()  # the ranks may be out of step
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
    def __init__(self, size):
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.pipes, self.workers, self.whole = [], [], True
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            worker = CONTEXT.Process(target=_serve, args=(rank, size, self.store.port, theirs), daemon=True)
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


def _serve(rank, size, port, pipe):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60))
    while True:
        module, name, parameters = pipe.recv()
        try:
            torch.manual_seed(0)
            inspect.unwrap(getattr(importlib.import_module(module), name))(**parameters)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
