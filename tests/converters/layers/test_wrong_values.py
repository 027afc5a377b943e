"""Calls for which release 0.1.0 built a network that didn't compute eager's values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.converters.layers.runner import Case, case_tests, check
from tests.converters.layers.values import rnd

CASES = {
    "integer_ratio": Case(
        lambda mask, n: mask.sum(1) / n, (torch.tensor([[1, 1, 0], [1, 0, 0]]), torch.tensor([3, 3]))
    ),
    "uneven_adaptive_pool": Case(lambda x: F.adaptive_avg_pool2d(x, 3), (rnd(1, 2, 7, 8),)),
    "batch_norm_without_statistics": Case(nn.BatchNorm2d(3, track_running_stats=False), (rnd(4, 3, 5, 5),)),
    "negative_index_pair": Case(
        lambda x, i, j: x[i, j], (rnd(5, 4), torch.tensor([-1, 0, 2]), torch.tensor([1, -1, -2]))
    ),
    "integer_cumsum": Case(lambda x: x.cumsum(0), (torch.full((5,), 2**24 + 1),)),
    "halving_an_odd_image": Case(
        lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear"), (rnd(1, 2, 7, 7),)
    ),
    "large_scalar_in_half": Case(lambda x: x * 1e5, ((rnd(4) / 100).half(),)),
    "fill_at_negative_index": Case(
        lambda x, i: x.index_fill(1, i, 9.0).sin(), (rnd(3, 5), torch.tensor([-1, 1]))
    ),
}
test_network, test_engine = case_tests(CASES)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_upernet(device):
    transformers = pytest.importorskip("transformers")
    from benchmarks.models import FirstOutput, image

    torch.manual_seed(0)
    backbone = transformers.ConvNextConfig(
        hidden_sizes=[16, 32, 48, 64], depths=[1] * 4, out_features=[f"stage{i}" for i in (1, 2, 3, 4)]
    )
    config = transformers.UperNetConfig(
        backbone_config=backbone, hidden_size=32, use_auxiliary_head=False, initializer_range=0.2
    )
    model, args = FirstOutput(transformers.UperNetForSemanticSegmentation(config)).eval(), image(512)
    margin = model(*args).abs().max().item() * (1e-5 if device == "cpu" else 1e-2)
    check(Case(model, args, tolerance={"rtol": 0, "atol": margin}), device)
