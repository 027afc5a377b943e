"""Small models for the tests of the API."""

import torch
from torch import nn

import trtsplit
from tests.cases import rnd

X = (rnd(4, 4),)
POOL = nn.Sequential(nn.Conv2d(2, 2, 1), nn.AvgPool2d(2, ceil_mode=True), nn.Conv2d(2, 2, 1))


def dry(model, args=X, **settings):
    return trtsplit.compile(model, args, **{"min_block_size": 1, "dryrun": True} | settings)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 4)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Stack(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Nested(nn.Module):
    def forward(self, pair, *, scale, flag=3):
        a, b = pair["a"].sin(), pair["rest"][0].tanh()
        return {"sum": (a + b).cos() * scale * flag, "more": [a, (None, a.shape[0])]}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        before = (self.total * 2).cos()
        self.total.add_(x.sum(0))
        return self.norm(x) + before + self.total.tanh()
