"""Ops that Torch-TensorRT has no converter for."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import trtsplit
from tests.converters.layers.runner import Case, Fn, case_tests

rng = torch.Generator().manual_seed(0)


def rnd(*shape):
    return torch.randn(shape, generator=rng)


def ints(high, *shape):
    return torch.randint(high, shape, generator=rng)


EDGES = torch.tensor([0.0, -0.0, 1.5, -2.0, 3e30, -4e30, 1e-30, math.inf, -math.inf])
RELATIVE = {"rtol": 2e-5, "atol": 0}
ROWS = {0: Dim("rows", max=40)}
TABLE = rnd(10, 3)


def masked(x):
    y = x.clone()
    y[x > 0] = -math.inf
    y[:, x[0, :, 0] > 0] = 2
    y[x[:, 0, 0] > 0.5] = x[1]
    return y, x.index_put((x < 0,), x.new_ones(1), accumulate=True)


def bags(table, indices, offsets):
    return (
        *(
            F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=2)
            for mode in ("sum", "mean", "max")
        ),
        F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=indices / 3),
        F.embedding_bag(indices, table, F.pad(offsets, (0, 1), value=7), include_last_offset=True),
    )


CASES = {
    "tails": Case(
        lambda x: (x.erfc(), x.exp2(), torch.special.erfcx(x)),
        (torch.cat([torch.linspace(-9, 9, 181), EDGES]),),
        tolerance=RELATIVE,
    ),
    "hypot": Case(
        lambda x: torch.hypot(x, x[:, None]), (F.pad(EDGES, (0, 1), value=math.nan),), tolerance=RELATIVE
    ),
    "signs": Case(
        lambda x: (1 / x.copysign(x[:, None]), 1 / x.copysign(-0.0), x.signbit(), x.angle()),
        (EDGES,),
        tolerance=RELATIVE,
    ),
    "shifts": Case(lambda x: (x >> 3, x << 2), (ints(99, 6) - 50,)),
    "cumprod": Case(
        lambda x: (x.cumprod(0), x.cumprod(-1), x.clamp(-2, 2).long().cumprod(0), x.logcumsumexp(0)),
        (rnd(5, 3),),
        [ROWS],
        ((rnd(40, 3),), (torch.tensor([[0, 1e30, 1e30], [-2, 0, 3]]),)),
    ),
    "std_mean": Case(
        lambda x: (*torch.std_mean(x), *torch.std_mean(x + 100, 0, correction=0, keepdim=True)),
        (rnd(5, 3),),
        [ROWS],
        ((rnd(9, 3),),),
        {"rtol": 1e-4, "atol": 1e-4},
    ),
    "isin": Case(
        lambda x, y: (
            torch.isin(x, y),
            torch.isin(x, 3, invert=True),
            torch.isin(2, y),
            torch.isin(x / 2, y),
        ),
        (ints(6, 5, 3), ints(6, 2, 2)),
        [ROWS, None],
    ),
    "masks": Case(masked, (rnd(5, 4, 3),), [ROWS], ((-rnd(9, 4, 3).abs(),),)),
    "uneven_bags": Case(
        bags,
        (TABLE, torch.tensor([1, 2, 2, 5, 9, 0, 3]), torch.tensor([0, 0, 1, 3, 7])),
        others=((TABLE.index_fill(0, torch.tensor(1), math.inf), torch.arange(7), torch.arange(5)),),
    ),
    "dynamic_bags": Case(
        nn.EmbeddingBag(10, 3),
        (ints(10, 9), torch.tensor([0, 4, 6])),
        [ROWS, {0: Dim("bags", max=8)}],
        ((ints(10, 40), torch.tensor([0, 1])),),
    ),
    "even_bags": Case(nn.EmbeddingBag(10, 3, padding_idx=1), (ints(10, 5, 4),), [ROWS], ((ints(2, 30, 4),),)),
    "constant_bags": Case(nn.EmbeddingBag(10, 3, mode="max"), (ints(10, 5, 4),)),
    "take": Case(torch.take, (rnd(3, 4), ints(24, 2, 5) - 12)),
    "bilinear": Case(
        nn.Bilinear(3, 4, 5), (rnd(6, 2, 3), rnd(6, 2, 4)), [ROWS, ROWS], ((rnd(3, 2, 3), rnd(3, 2, 4)),)
    ),
    "transposed_1d": Case(
        nn.ConvTranspose1d(2, 3, 3, 4, 1, 3), (rnd(2, 2, 5),), [{2: ROWS[0]}], ((rnd(2, 2, 9),),)
    ),
    "transposed_2d": Case(nn.ConvTranspose2d(4, 6, 3, 2, (1, 0), 1, groups=2), (rnd(1, 4, 5, 5),)),
}
test_network, test_engine = case_tests(CASES)


@pytest.mark.parametrize(
    ("fn", "op"), [(lambda x: torch.isin(x, x[:300]), "isin"), (lambda x: x.cumprod(0), "cumprod")]
)
def test_past_its_limit_an_op_stays_in_pytorch(fn, op):
    plan = trtsplit.compile(Fn(fn), (torch.ones(70_000),), dryrun=True, check_values=False).plan
    assert [node.op.split(".")[1] for node in plan.nodes if node.causes] == [op]
