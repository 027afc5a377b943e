"""Common calls at sizes and values where a plain conversion is wrong, or breaks the graph."""

import torch
import torch.nn.functional as F
from torch import nn

import trtsplit
from tests.converters.layers.runner import Case, Fn, case_tests
from tests.converters.layers.values import INT64, rnd
from tests.networks import on_networks_and_engines
from tests.support import assert_matches

LONG = torch.export.Dim.DYNAMIC(min=8, max=200)


def dead_channel():
    norm = nn.BatchNorm1d(3, eps=1e-8)
    norm.running_var[1] = 0
    return norm.half()


def doubled_frames(x):
    x = x + 1
    x.unfold(1, 2, 2).mul_(2)
    return x


CASES = {
    "frames": Case(
        lambda x: (x.unfold(1, 4, 3) + 1, x[:, 1:].unfold(-2, 2, 1) + 1, torch.unfold_copy(x, 2, 2, 1) + 1),
        (rnd(2, 12, 3),),
        dynamic=({1: LONG},),
        others=((rnd(2, 8, 3),), (rnd(2, 17, 3),)),
    ),
    "frames_of_views": Case(
        lambda x, i: ((x + 1).mT.unfold(1, 2, 1) * 2, x[1:, 1:].unfold(0, 2, 2) * 2, i.unfold(1, 3, 1) + 1),
        (rnd(5, 6), INT64),
    ),
    "write_through_frames": Case(doubled_frames, (rnd(2, 6),)),
    "dynamic_diagonal": Case(
        lambda x: (x.diagonal(0, 1, 2) + 1, x.diagonal(1, -1, 0) + 1, x.diagonal(-2, 0, 1) + 1),
        (rnd(12, 3, 4),),
        dynamic=({0: LONG},),
        others=((rnd(9, 3, 4),),),
    ),
    "softmax_of_vector": Case(
        lambda x: (x.softmax(0), x.half().softmax(-1)), (rnd(12),), dynamic=({0: LONG},), others=((rnd(9),),)
    ),
    "nearest_to_the_same_size": Case(lambda x: F.interpolate(x, scale_factor=(1.1, 1.5)), (rnd(1, 2, 7, 6),)),
    "scaled_product_in_half": Case(
        lambda x, a: (torch.addmm(x, a, a.T, alpha=1 / 64), torch.addmm(x, a, a.T, beta=0, alpha=1e-5)),
        (rnd(2, 2).half(), (rnd(2, 64) + 100).half()),
    ),
    "arithmetic_on_an_unbounded_size": Case(
        lambda x: (x.long() * x.shape[0] ** 3, x * (x.shape[0] * 2**20), x[: x.shape[0] * 3 // 4] + 1),
        (rnd(12) * 4,),
        dynamic=({0: torch.export.Dim.DYNAMIC},),
        others=((rnd(3000) * 4,),),
    ),
    "tiny_epsilon_in_half": Case(dead_channel(), (rnd(4, 3).half(),)),
}
test_network, test_engine = case_tests(CASES)


@on_networks_and_engines
def test_a_remainder_of_floats_from_sizes_is_pythons(through):
    model = Fn(lambda x: x.sin() * (x.shape[0] * 0.7 % 7)).eval()
    compiled = trtsplit.compile(
        model, (rnd(12),), dynamic_shapes={"args": ({0: LONG},)}, min_block_size=1, dryrun=True
    )
    for size in (12, 90, 170):  # 90 * 0.7 is just below 63
        assert_matches(through(compiled), model, (rnd(size),))


@on_networks_and_engines
def test_attention_without_heads_is_healed_before_it_fails(through):
    model, args = Fn(lambda x: F.scaled_dot_product_attention(x, x, x)).eval(), (rnd(2, 5, 8),)
    compiled = trtsplit.compile(model, args, min_block_size=1, dryrun=True)
    assert not compiled.plan.fallbacks and not compiled.plan.recovered
    assert_matches(through(compiled), model, args, rtol=5e-3, atol=5e-3)
