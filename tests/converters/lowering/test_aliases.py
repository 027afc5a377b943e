"""Results and buffers stay apart as they do in eager, on both routes."""

import copy

import pytest
import torch

from tests.converters.lowering.lowered import Net, lower
from tests.support import assert_same

X = torch.randn(3, 4)


def stored(m, x):
    m.a.copy_(y := x * 2)
    return y


def assigned(m, x):
    m.a = x * 2
    return m.a


def previous(m, x):
    old, m.a = m.a, x * 2
    return old, old[0]


def shifted(m, x):
    m.a, m.b = x * 2, m.a[:]
    return x + 1


@pytest.mark.parametrize("splice", [True, False])
@pytest.mark.parametrize("function", [stored, assigned, previous, shifted])
def test_results_and_buffers_keep_their_values(function, splice):
    eager = Net(function, a=X + 1, b=X + 2)
    gm = lower(torch.export.export(copy.deepcopy(eager), (X,)), splice=splice).gm
    assert_same([gm(X + i) for i in range(3)], [eager(X + i) for i in range(3)])
    for name, buffer in gm.named_buffers():
        assert_same(buffer, getattr(eager, name))
