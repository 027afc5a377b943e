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
