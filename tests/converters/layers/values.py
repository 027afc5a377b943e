"""Inputs for the tests of our converters."""

import math

import torch

N = torch.export.Dim("n", min=2, max=64)
M = torch.export.Dim("m", min=2, max=64)
#: Compare every element by its own size.
RELATIVE = {"rtol": 2e-6, "atol": 0}
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -2.5, 8.0])
INT32 = torch.tensor(
    [[2**24 + 1, 2**24 + 3, -(2**24) - 1, 7], [2**31 - 1, 2**31 - 1, -7, 0]], dtype=torch.int32
)
INT64 = torch.tensor([[2**53 + 1, 2**33 + 3, -(2**40) - 1, 7], [-7, 2**33 + 1, 2**33 + 1, 0]])
BOOL = torch.tensor([[False, True, True, False], [False, False, False, False]])


def rnd(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Outdated(torch.nn.Module):
    """Release 0.1.0 made tests/fixtures/plan-v1-wrong-calls.json for this, with ``min_block_size=1``."""

    def forward(self, x, counts, index):
        pooled = torch.nn.functional.adaptive_avg_pool2d(x, 3).index_fill(3, index, 9.0)
        ratio = torch.where(counts > 0, counts, 1) / counts.sum()
        return pooled, ratio, x.half() * 1e5, (counts * 0.5).sin()

    @staticmethod
    def inputs():
        return rnd(1, 2, 7, 8) / 100, torch.tensor([2, 0, 5]), torch.tensor([1])
