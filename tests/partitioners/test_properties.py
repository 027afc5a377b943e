"""Random programs with views, writes, draws and tuples give eager's results after any split."""

import random
import zlib

import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

import trtsplit
from tests.cases import rnd
from tests.networks import through_networks
from tests.support import PARTITIONERS, assert_engine_contract, assert_matches, isolate_engines

PURE = [
    lambda a, b: a.sin(),
    lambda a, b: a.tanh(),
    lambda a, b: a * b.cos(),
    lambda a, b: a + b,
    lambda a, b: a.clone(),
    lambda a, b: (a @ b).cos(),
    lambda a, b: a.reshape(a.size(0) * 4).sin().reshape(a.size(0), 4) + b,
]
VIEWS = [
    lambda a, b: a.t(),
    lambda a, b: a.view_as(a),
    lambda a, b: a.unsqueeze(0)[0],
    lambda a, b: a.contiguous(),
    lambda a, b: a.detach(),
    lambda a, b: a.reshape(16).view(4, 4),
]
TUPLES = [
    lambda a, b: a.sort(1)[0],
    lambda a, b: torch.cat(a.split(2)[::-1]),
    lambda a, b: torch.cat(a.chunk(2, 1), 1),
    lambda a, b: b + a.max(1, keepdim=True)[0],
    lambda a, b: a.unsqueeze(0).unbind(0)[0],
]
DRAWS = [
    lambda a, b: a + torch.rand_like(a.contiguous()),
    lambda a, b: torch.bernoulli(a.sigmoid().contiguous()),
    lambda a, b: torch.nn.functional.dropout(a.contiguous(), 0.5, training=True),
]
WRITES = [
    lambda a, b: a.add_(1),
    lambda a, b: a.mul_(b.cos()),
    lambda a, b: (a[1].zero_(), b)[1],
    lambda a, b: (a.t()[:2].add_(2), a)[1],
    lambda a, b: (a.split(2)[1].neg_(), b)[1],
    lambda a, b: torch.nn.functional.relu(a, inplace=True),
    lambda a, b: a.copy_(b.sin()),
]


class Program(torch.nn.Module):
    def __init__(self, seed, length=14):
        super().__init__()
        rng = random.Random(seed)
        kinds = rng.choices([PURE, VIEWS, TUPLES, DRAWS, WRITES], [6, 3, 2, 1, 3], k=length)
        self.steps = [
            (rng.choice(kind), rng.randrange(i + 3), rng.randrange(i + 3)) for i, kind in enumerate(kinds)
        ]
        self.returned = rng.sample(range(3, length + 3), 4)
        self.register_buffer("memory", rnd(4, 4, seed=2))

    def forward(self, x, y):
        values = [x, y, self.memory]
        for step, a, b in self.steps:
            values.append(step(values[a], values[b]))
        return [values[i] for i in self.returned]


class Tracer(fx.Tracer):
    proxy_buffer_attributes = True


def inputs():
    return rnd(4, 4), rnd(4, 4, seed=1)


def arbitrary_support(seed):
    return lambda node: zlib.crc32(f"{seed}{node.name}".encode()) % 4 != 0


@pytest.mark.parametrize("fast", PARTITIONERS)
@pytest.mark.parametrize("tracer", ["make_fx", "symbolic_trace"])
def test_graphs_that_are_not_functionalised(tracer, fast):
    engines = 0
    for seed in range(60):
        model = Program(seed)
        if tracer == "make_fx":
            gm = make_fx(model)(*inputs())
            model.memory.copy_(Program(seed).memory)
        else:
            gm = fx.GraphModule(model, Tracer().trace(model))
        before = str(gm.graph)
        settings = {"min_block_size": 1 + seed % 3, "use_fast_partitioner": fast}
        split, plan = trtsplit.partition(gm, arbitrary_support(seed), **settings)
        assert str(gm.graph) == before and plan.partitioner == ("fast" if fast else "global")
        if tracer == "make_fx":
            assert_engine_contract(split)
        eager = Program(seed)
        isolate_engines(split)
        for _ in range(2):  # the second call sees what the first wrote to the buffer
            assert_matches(split, eager, inputs())
        engines += len(plan.engines)
    assert engines > 60


@pytest.mark.parametrize("seed", range(16))
def test_whole_pipeline(seed):
    settings = {"min_block_size": 1, "use_fast_partitioner": seed % 2 == 0, "dryrun": seed > 3}
    compiled, eager = trtsplit.compile(Program(seed), inputs(), **settings), Program(seed)
    run = through_networks(compiled) if compiled.plan.engines else compiled
    for _ in range(2):
        assert_matches(run, eager, inputs())
