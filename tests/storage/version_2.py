"""The model behind the version 2 fixtures. They were saved once from it, so neither may change."""

import torch
from torch import nn


class Stored(nn.Module):
    """A cache written in place, a branch with a break inside, a recurrent layer, dynamic length."""

    def __init__(self):
        super().__init__()
        self.project, self.gru = nn.Linear(4, 4), nn.GRU(4, 4, batch_first=True)
        self.register_buffer("cache", torch.zeros(1, 1, 8, 4))
        for i, weight in enumerate(self.parameters()):
            weight.data = (torch.arange(weight.numel()) + i).sin().view_as(weight) / 2

    def forward(self, x, positions):
        hidden = self.gru(self.project(x))[0]
        self.cache.index_copy_(2, positions, hidden[:, None])
        total = torch.lerp(self.cache.sum(2), x.mean(1, keepdim=True), 0.25)
        return torch.cond(x.sum() > 0, lambda t: (t.exp() + 1).lgamma().sin(), lambda t: t.cos(), (total,))


def call(length, start, sign=1):
    return sign * torch.linspace(0.1, 1, 4 * length).view(1, length, 4), torch.arange(start, start + length)


def shapes():
    length = torch.export.Dim("length", min=1, max=8)
    return {1: length}, {0: length}
