"""A reshape's -1 beside a dynamic size."""

import torch
from torch import nn

import trtsplit
from tests.networks import on_networks_and_engines
from tests.support import assert_matches


class Unlinked(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 3, 2)

    def forward(self, x, y):
        z = x + y  # TensorRT doesn't know that the two have as many rows
        return self.conv(z.reshape(x.shape[0], -1, 2)), z.reshape(-1, 4)


@on_networks_and_engines
def test_a_convolution_gets_to_know_its_channels(through):
    model, rows = Unlinked().eval(), {0: torch.export.Dim("rows", min=1, max=8)}
    calls = [(torch.randn(n, 8), torch.randn(n, 8)) for n in (5, 1, 8)]
    compiled = trtsplit.compile(model, calls[0], dynamic_shapes=(rows, rows), min_block_size=1)
    assert len(compiled.plan.segments) == len(compiled.engines) == 1 and not compiled.plan.recovered
    for args in calls:
        assert_matches(through(compiled), model, args, atol=1e-2, rtol=1e-2)
