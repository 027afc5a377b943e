"""A huge call's smaller versions keep what a converter may get wrong."""

import pytest
import torch
import torch.nn.functional as F

from tests.cases import Fn
from trtsplit.common import torch_guards
from trtsplit.converters.checking import pieces, shrinking
from trtsplit.converters.checking.sizes import Sizes


def piece_of(fn, *shape, dynamic=None):
    program = torch.export.export(Fn(fn), (torch.empty(shape, device="meta"),), dynamic_shapes=dynamic)
    call = program.graph.output_node().all_input_nodes[0]
    return pieces.cut(call, (), lambda node: None, lambda node: False)


def smallest(fn, *shape):
    *_, piece = shrinking.smaller(piece_of(fn, *shape))
    assert piece.largest({}) < 1 << 18
    return list(piece.inputs[0].meta["val"].shape), list(piece.call.meta["val"].shape)


def test_parity_order_and_equal_sizes_are_kept():
    (a, b, c, d), _ = smallest(torch.sin, 3, 4097, 1024, 1024)
    assert a == 3 and b % 6 == 4097 % 6 and c == d < b and c % 6 == 1024 % 6


def test_the_dimension_that_literals_count_along_is_kept():
    assert smallest(lambda x: x[:, 4000:], 4096, 4096)[1][1] == 96


@pytest.mark.parametrize("size", [6000, 6001, 6003])
def test_adaptive_windows_stay_as_uneven_as_they_were(size):
    before, after = smallest(lambda x: F.adaptive_avg_pool2d(x, 5), 8, 64, size, 7)
    assert after[2:] == [5, 5] and (before[2] % 5, before[3]) == (size % 5, 7)


def test_a_resize_keeps_its_ratio():
    before, after = smallest(lambda x: F.interpolate(x, size=(3072, 1024)), 4, 64, 2048, 4096)
    assert (after[2] / before[2], after[3] / before[3]) == (1.5, 0.25)


def test_a_reshape_stays_one_between_the_same_ranks():
    before, after = smallest(lambda x: x.view(2, 2048, 32, -1), 2, 2048, 4096)
    assert (len(before), len(after)) == (3, 4) and before[0] == after[0] == 2


def test_sizes_are_tried_only_where_the_trace_holds():
    def in_eights(x):
        torch._check(x.shape[0] % 8 == 0)
        torch._check(x.shape[0] != 16)
        return x.sin()

    piece = piece_of(in_eights, 32, 2, dynamic=({0: torch.export.Dim.AUTO},))
    assert any(
        "16" in str(condition) for condition in torch_guards.assumptions(piece.inputs[0].meta["val"].shape[0])
    )
    rows = [pieces.shape_at(piece.inputs[0], point)[0] for point in Sizes(piece, ()).points()]
    assert rows[0] == 32 and 8 in rows and all(n % 8 == 0 and n != 16 for n in rows)
