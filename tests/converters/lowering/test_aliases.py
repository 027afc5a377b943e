"""Results and buffers stay apart as they do in eager, on both routes."""

import copy
import re

import pytest
import torch

import trtsplit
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


def written_after(x):
    y = x.t() + 1
    windows = y.view(4, -1, 1).as_strided((2, 2), (2, 1))
    y.add_(1)
    return windows


def written_through(x):
    y = x.t() + 1
    y.as_strided((2, 2), (4, 1))[0].zero_()
    return y


def chunks(x):
    y = (x + 1).t().view(2, 2, -1)
    return y.as_strided((3, 2, y.shape[2]), (y.stride(1), *y.stride()[1:]))


@pytest.mark.parametrize(("splice", "dynamic"), [(True, False), (False, False), (True, True)])
def test_as_strided_reads_memory_as_eager_lays_it_out(splice, dynamic):
    functions = [
        chunks,
        written_after,
        written_through,
        lambda x: (x + 1)[1:].view(-1).as_strided((2, 2), (2, 1), 5),
        lambda x: (x + 1)[:1].view(-1).as_strided((2, 2), (4, 1)),
        lambda x: x.split(2, 1)[1].view(-1, 2, 1).as_strided((3, 2), (4, 1)),
        lambda x: x.t().clone().masked_fill_(x.t().contiguous() > 0, 1).as_strided((3, 3), (1, 2)),
        lambda x: torch.as_strided_copy(x.t().view(2, 2, -1), (4, 2), (1, 4), x.shape[0]),
    ]
    model = Net(lambda m, x: [function(x) for function in functions])
    shapes = (({0: torch.export.Dim("n", min=3, max=9)},),) if dynamic else None
    lowered = lower(torch.export.export(model, (X,), dynamic_shapes=shapes), splice=splice)
    assert bool(lowered.traced_whole) != splice
    for x in (X, torch.cat([X, X + 1])) if dynamic else (X,):
        assert_same(lowered.gm(x), model(x))


@pytest.mark.parametrize("splice", [True, False])
def test_a_write_to_a_row_leaves_sizes_dynamic(splice):
    def function(m, x):
        y = x * 2
        for i, column in enumerate(y.t()):
            column.add_(i)
        first, *_, last = y.unbind(dim=-1)
        first.zero_()
        return y, last + 1

    model, shapes = Net(function), (({0: torch.export.Dim("n", max=9)},),)
    lowered = lower(torch.export.export(model, (X,), dynamic_shapes=shapes), splice=splice)
    assert not isinstance(lowered.gm.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0], int)
    assert_same(lowered.gm(x := torch.cat([X, X + 1])), model(x))


def test_a_size_that_lowering_fixes_is_warned_of(caplog):
    def function(m, x):
        (y := x * 2).unfold(1, 2, 2).mul_(3)
        return y

    shapes = (({0: torch.export.Dim("n", max=9)},),)
    compiled = trtsplit.compile(Net(function), (X,), dynamic_shapes=shapes, dryrun=True)
    assert re.search(r"Lowering holds only where dimension 0 of \w+ is 3,", caplog.text)
    assert_same(compiled(X), X * 6)
