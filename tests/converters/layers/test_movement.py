"""Indexing, slices, windows, norms and products."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.converters.layers.runner import Case, case_tests
from tests.converters.layers.values import INT64, M, N, rnd

BACK, AGAIN = torch.tensor([-1, 0, -2]), torch.tensor([1, 1, -1])
MASK = torch.tensor([[True, False, True, True], [False] * 4, [True] * 4])


def written(x, where, values):
    x = x.clone()
    x[where] = values
    return x


def resized(x, factor):
    modes = ("nearest", "bilinear", "bicubic")
    plain = [F.interpolate(x, scale_factor=factor, mode=mode) for mode in modes]
    return *plain, F.interpolate(x, scale_factor=factor, mode="bilinear", align_corners=True)


def half_batch_norm():
    norm = nn.BatchNorm1d(3, affine=False)
    norm.running_mean += 1
    return norm.half()


ALL = slice(None)
attend = F.scaled_dot_product_attention
CASES = {
    "index": Case(
        lambda x, i, j: (
            x[:, i, j],
            x[i, :, j[:, None]],
            x[:, i],
            -x[:, -1],
            x.gather(1, j.abs().expand(2, 2, 3)),
        ),
        (rnd(3, 4, 5), BACK, AGAIN),
        dynamic=({1: N}, None, None),
        others=((rnd(3, 7, 5), BACK, AGAIN),),
    ),
    "index_put": Case(
        lambda x, i, j, v: (
            written(x, (ALL, i), v[:3]),
            written(x, (i, ALL, j), v[:3, :4]),
            written(x, (ALL, i[:, None], j[1:]), v[:3, :2]),
            written(x, (j, j), 2.0),
        ),
        (rnd(3, 4, 5), BACK, AGAIN, rnd(4, 5, seed=1)),
    ),
    "scatter": Case(
        lambda x, i: (
            x.scatter(1, i, x.flip(0)),
            x.scatter(1, i, 2**40),
            x.index_copy(-1, i[0], x[:, :2] + 1),
        ),
        (INT64, torch.tensor([[3, 0]])),
    ),
    "slices": Case(
        lambda x: (
            -x[-9:3],
            -x[:, 1:6:2],
            -x[:, -5:],
            -x[:, :-1],
            x.roll(-9, 1),
            x.roll(3),
            x[:, 1:].repeat(2, 2),
        ),
        (rnd(4, 8),),
        dynamic=({1: torch.export.Dim("k", min=7, max=40)},),
        others=((rnd(4, 13),),),
    ),
    "static_slices": Case(
        lambda x: (-x[-9:3], x.roll((-9, 2), (1, -1)), written(x, (ALL, slice(1, None, 3)), x[:, :3])),
        (rnd(4, 8),),
    ),
    "dynamic_writes": Case(
        lambda x, y: (written(x, (ALL, slice(0, 4, 2)), y), written(x, (ALL, slice(-3, -1)), y)),
        (rnd(3, 6), rnd(3, 2)),
        dynamic=({1: torch.export.Dim("k", min=5, max=40)}, None),
        others=((rnd(3, 9), rnd(3, 2)),),
    ),
    "dynamic_bounds": Case(
        lambda x, y: (x.slice_scatter(y, -1, 1, y.shape[1] + 1), x.slice_scatter(y, 1, -y.shape[1])),
        (rnd(3, 9), rnd(3, 4, seed=1)),
        dynamic=(None, {1: torch.export.Dim("k", min=2, max=7)}),
        others=((rnd(3, 9), rnd(3, 7, seed=1)),),
    ),
    "dynamic_casts": Case(lambda x: (x.bool(), x.half()), (rnd(3),), dynamic=({0: N},), others=((rnd(5),),)),
    "new_tensors": Case(
        lambda x: (
            torch.arange(x.shape[0], device=x.device) * 2**31,
            torch.arange(x.shape[0], 0, -2, device=x.device),
            torch.arange(0.5, x.shape[0], device=x.device),
            x.new_full(x.shape, x.shape[0]),
            torch.full_like(x, 2**40, dtype=torch.int64),
            F.pad(x.long(), (1, -1), value=2**35),
        ),
        (rnd(6),),
        dynamic=({0: torch.export.Dim("k", min=4, max=40)},),
        others=((rnd(9),),),
    ),
    "adaptive_pools": Case(
        lambda x: (
            F.adaptive_avg_pool1d(x[0], 4),
            F.adaptive_avg_pool2d(x, (9, 2)),
            F.adaptive_avg_pool3d(x, 3),
        ),
        (rnd(2, 4, 5, 7).index_fill(2, torch.tensor([0]), torch.inf),),
    ),
    "dynamic_adaptive_pool": Case(
        lambda x: F.adaptive_avg_pool2d(x, (3, 1)),
        (rnd(1, 2, 6, 6),),
        dynamic=({2: N, 3: M},),
        others=((rnd(1, 2, 7, 5),), (rnd(1, 2, 2, 9),)),
    ),
    "resize": Case(lambda x: (resized(x, 1.7), F.interpolate(x, (11, 4))), (rnd(1, 2, 7, 5),)),
    "dynamic_resize": Case(
        lambda x: (resized(x, 0.5), F.interpolate(x, (x.shape[2] + 1, 3), mode="bilinear")),
        (rnd(1, 2, 8, 5),),
        dynamic=({2: torch.export.Dim("k", min=4, max=40)},),
        others=((rnd(1, 2, 7, 5),),),
    ),
    "half_batch_norm": Case(half_batch_norm(), (rnd(4, 3).half(),)),
    "attention": Case(
        lambda q, k, mask: (
            attend(q, k, k, is_causal=True),
            attend(q, k, k, mask),
            attend(q, k, k, mask.log()),
        ),
        (rnd(1, 2, 3, 8), rnd(1, 2, 4, 8, seed=1), MASK),
    ),
    "products": Case(
        lambda i, x: (i @ (i % 5).T, torch.addmm(x[:, :3] / 0, x, x.T, beta=0)), (INT64, rnd(3, 4))
    ),
    "distances": Case(lambda x: torch.cdist(x, x), (rnd(30, 4),), tolerance={"rtol": 1e-4, "atol": 3e-3}),
    "computed_kernel": Case(
        lambda x, w: F.conv_transpose1d(x, w, stride=2), (rnd(2, 2, 3), rnd(2, 2, 3, seed=1))
    ),
}
test_network, test_engine = case_tests(CASES)
