"""Elementwise ops, functions and reductions. A case holds several calls, since each compile has a cost."""

import torch
import torch.nn.functional as F

from tests.converters.layers.runner import Case, case_tests
from tests.converters.layers.values import BOOL, INT32, INT64, RELATIVE, SPECIAL, N, rnd

DIVISORS = torch.tensor([3, -3, 2**31 + 1, -2])
TINY = torch.tensor([1e-9, -3e-8, 1e-4, -0.39, 0.41, 0.49, -0.6, 5.0])


def divisions(a, b):
    return a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc"), a / b


CASES = {
    "integer_division": Case(lambda a, b: (divisions(a, b), divisions(a, -7)), (INT64, DIVISORS)),
    "float_division": Case(
        lambda a, b: (divisions(a, b), a % 1, a // 0.1),
        (
            torch.tensor([1.0, -1.0, 1e6, 5.5, 3.0, -3.0, 2.0]),
            torch.tensor([0.1, 0.1, 0.3, -2, 1.5, torch.inf, 0]),
        ),
        tolerance=RELATIVE,
    ),
    "huge_quotient": Case(lambda a: a % 0.7, (torch.tensor([1e12, -3e17]),), tolerance=RELATIVE),
    "promotion": Case(
        lambda i, b, h, s: (
            i * 0.5,
            i > 6.5,
            i.clamp(min=0.5),
            b + b,
            (b + b).float(),
            b * 3,
            h * s,
            i.long() + 2**40,
        ),
        (INT32, BOOL, rnd(4).half(), torch.tensor(3.0)),
    ),
    "half_scalars": Case(
        lambda x: (x * 1e5, (x * 1e4) / 1e6, (x * 1e4) * 1e-8, torch.add(x, x, alpha=6e4)),
        (torch.tensor([0.01, -0.3, 0.5]).half(),),
    ),
    "wide_integers": Case(
        lambda x, b: (
            torch.where(b, x, 1),
            x.masked_fill(b, 2**35),
            x.argmax(1) * 2**40,
            ~x,
            x.maximum(x.flip(1)),
        ),
        (INT64, BOOL),
    ),
    "integer_powers": Case(
        lambda a, b: (a**b, a**13, 2 ** b.abs(), a**0.5),
        (torch.tensor([3, -3, 1, -1, 0, 5, 7]), torch.tensor([39, 5, -4, -3, 0, -1, 20])),
    ),
    "functions_of_integers": Case(
        lambda i, j: (-i, i.floor(), i.abs(), i.isinf(), j.sigmoid(), j.sqrt(), j.reciprocal()),
        (INT32, INT64),
    ),
    "tiny_arguments": Case(lambda x: (x.expm1(), x.log1p(), x.asinh()), (TINY,), tolerance=RELATIVE),
    "special_values": Case(
        lambda x: (x.expm1(), x.log1p(), x.log2(), x.bfloat16().trunc(), x.atan2(x[:, None]), x.any()),
        (SPECIAL,),
    ),
    "whole_logarithms": Case(
        lambda x, y: (x.log2().floor(), y.log10().floor()),
        (2.0 ** torch.arange(40), 10.0 ** torch.arange(10)),
    ),
    "floats_at_the_edges": Case(
        lambda x, v, e: (x // 2, v.argmax(-1), v.argmin(-1, keepdim=True), v.sum() * 2, e.flip(0) * 2 > v[0]),
        (SPECIAL, rnd(5), rnd(2, 0)),
    ),
    "activations": Case(lambda x: (F.selu(x), F.celu(x, 0.5), F.softplus(x, 2, 1)), (rnd(9),)),
    "sizes": Case(
        lambda x: (
            x * (x.shape[0] / 4),
            x * (x.shape[0] ** 2 * 0.3),
            x + (3 - x.shape[0]) % 4,
            x * x.shape[0] ** 7,
        ),
        (rnd(6),),
        dynamic=({0: N},),
        others=((rnd(63),),),
    ),
    "integer_reductions": Case(
        lambda x, b: (
            x.sum(1),
            x.amax(1),
            x.min(),
            *x.max(1),
            x[:, :2].prod(1),
            x.argmin(),
            b.amax(1),
            b.any(1),
        ),
        (INT32, BOOL),
    ),
    "reductions_to_a_dtype": Case(
        lambda x: (x.sum(dtype=torch.float32), x.cumsum(0, dtype=torch.float32), x.mean(dtype=torch.float32)),
        (torch.full((5,), 6e4).half(),),
    ),
    "dynamic_cumsum": Case(
        lambda x, b: (x.cumsum(-1), b.cumsum(1), x.argmax(1)),
        (INT64, BOOL),
        dynamic=({1: N}, {1: N}),
        others=((INT64[:, :3], BOOL[:, :3]),),
    ),
}
test_network, test_engine = case_tests(CASES)
