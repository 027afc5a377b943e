"""Models that stress an engine's boundary: name -> builder of (module, args, dynamic_shapes, further calls)."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.cases import Fn, Fn2, rnd

SETTINGS = {"min_block_size": 1, "torch_executed_ops": {"aten.tanh"}}
BOUNDARIES = {}


def listed(make):
    return BOUNDARIES.setdefault(make.__name__, make)


@listed
def difference_of_sizes():
    sizes = ({0: Dim("a", min=32, max=64)}, {0: Dim("b", min=2, max=16)})
    calls = [(rnd(64, 4), rnd(2, 4)), (rnd(32, 4), rnd(16, 4))]
    return Fn2(lambda x, y: x.sin()[y.shape[0] :].tanh().cos()), (rnd(40, 4), rnd(8, 4)), sizes, calls


@listed
def nothing_selected():
    def f(x):
        kept = x[x[:, 0] > 0].sin()
        return kept, kept.sum(0)

    return Fn(f), (rnd(16, 4),), None, [(-rnd(16, 4).abs(),)]


@listed
def one_detection():
    nms = pytest.importorskip("torchvision.ops").nms

    def f(boxes, scores):
        boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
        return boxes[nms(boxes, scores, 0.5)[:100]].sin().cos()

    boxes = rnd(200, 4).abs().cumsum(1)
    return Fn2(f), (boxes, rnd(200)), None, [(boxes, (torch.arange(200) < n).float()) for n in (0, 1)]


@listed
def empty_past():
    sizes = ({1: Dim("past", min=0, max=64)}, None)
    model = Fn2(lambda past, new: torch.cat([past, new], 1).sin())
    return model, (rnd(1, 5, 8), rnd(1, 4, 8)), sizes, [(rnd(1, 0, 8), rnd(1, 4, 8))]


@listed
def offset_view():
    calls = [(rnd(3, 5)[1:2],), (rnd(5, 2).t()[:1],), (rnd(1, 1).expand(1, 5),)]
    return Fn(lambda x: x.sin().cos()), (rnd(1, 5),), None, calls


@listed
def offset_view_between_engines():
    return Fn(lambda x: x.sin().tanh()[1:].cos()), (rnd(3, 5),), None, []


class Detector(nn.Module):
    """With no hit, the boxes are empty, and the other outputs still need the engine's weights."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4)

    def forward(self, x):
        boxes = self.head(x[x[:, 0] > 0])
        return boxes.t(), boxes > 0, boxes.view(-1, 2, 2).sum(2), self.head(boxes.sum(0) + 1)


@listed
def detector():
    return Detector(), (rnd(16, 4),), None, [(-rnd(16, 4).abs(),), (rnd(16, 4).abs(),)]


@listed
def empty_batch():
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2), nn.Tanh(), nn.Conv2d(3, 3, 1), nn.Flatten(2))
    sizes = ({0: Dim("b", max=8), 2: 2 * Dim("h", min=4, max=9)},)
    return model, (rnd(2, 2, 10, 7),), sizes, [(rnd(0, 2, 12, 7),), (rnd(1, 2, 8, 7),), (rnd(0, 2, 8, 7),)]


@listed
def all_but_the_first_row():
    model = Fn(lambda x: (x[1:].tanh().cos(), x.tanh().sum(0)))
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = torch.export.export(model, (rnd(4, 4),), dynamic_shapes=({0: Dim("n", min=1, max=9)},))
    return program, (rnd(4, 4),), None, [(rnd(n, 4),) for n in (1, 2, 9)]
