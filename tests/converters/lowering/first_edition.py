"""Models for which first_edition.json.xz holds the Plans that release 0.1.0 made. Never change them."""

import torch
from torch import nn
from torch.nn import functional as F


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x + torch.arange(8).sin())
        return x.reshape(x.shape[0] * x.shape[1], 8), torch.zeros(3)


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2)

    def forward(self, x):
        y = self.norm(self.conv(F.pad(x, (1, 0, 1, 0)))).relu_()
        y += 1
        return F.adaptive_max_pool2d(F.max_pool2d(y, 2), 3).tanh()


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(2, 6, 8))

    def forward(self, x):
        self.seen[:, 1:6] = x.sigmoid()
        return (self.seen * 2).cos().sum(1)


SEQUENCE, IMAGE = torch.linspace(-1, 1, 80).view(2, 5, 8), torch.linspace(-1, 1, 242).view(1, 2, 11, 11)
DYNAMIC = ({1: torch.export.Dim("length", min=2, max=32)},)
#: Name to (class, example, dynamic shapes, settings).
MODELS = {
    "static": (Encoder, SEQUENCE, None, {"torch_executed_ops": ["aten.relu"]}),
    "dynamic": (Encoder, SEQUENCE, DYNAMIC, {"torch_executed_modules": ["*.linear2"]}),
    "healed": (Convolutions, IMAGE, None, {}),
    "written": (Cache, SEQUENCE, None, {}),
}
