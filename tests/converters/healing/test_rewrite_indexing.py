import math

import pytest
import torch

from tests.converters.healing.support import (
    FLOATS,
    assert_same,
    aten,
    build,
    check,
    export,
    heal,
    healer,
    lowered,
    one_node,
    tensorrt,  # noqa: F401
)
from trtsplit.converters.healing.rules.indexing import histogram

NUMBERS = [*FLOATS, torch.int32, torch.int64]


def numbers(dtype, *shape):
    return (torch.randn(shape) * (1 if dtype.is_floating_point else 9)).to(dtype)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_sort_and_topk_of_a_vector(dtype):
    x = (torch.randperm(20) - 9).to(dtype)
    check(aten.sort.default, x, read=[0, 1])
    check(aten.sort.default, x, 0, True, read=[1])
    check(aten.topk.default, x, 3, read=[0, 1])
    check(aten.topk.default, x, 4, 0, False, read=[0])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", [aten.max.dim, aten.min.dim])
def test_extremes_with_their_indices(op, dtype):
    x = numbers(dtype, 4, 5, 6).round()  # many ties
    check(op, x, 1, read=[0, 1])
    check(op, x, -1, True, read=[1])
    check(op, x[0, 0], 0, read=[0, 1])


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("op", [aten.cummax.default, aten.cummin.default])
def test_running_extremes(op, dtype):
    for size in (1, 8, 9):
        check(op, numbers(dtype, 3, size), -1, read=[0])
    check(op, numbers(dtype, 5, 3), 0, read=[0])


@pytest.mark.parametrize(
    ("bins", "low", "high"), [(8, 0, 7), (1, -1, 1), (10, -0.3, 0.7), (64, 0, 63), (7, 0.1, 2.2)]
)
def test_histogram(bins, low, high):
    edges = torch.linspace(low, high, bins + 1)
    x = torch.cat([torch.randn(200) * high, edges, torch.arange(-2.0, 66)])
    check(aten.histc.default, x.reshape(1, -1), bins, low, high)


def test_histogram_of_integers():
    x = torch.arange(-3, 70).repeat(2)  # only the GPU kernel takes integers
    assert torch.equal(histogram(x, 64, 0, 63), torch.histc(x.double(), 64, 0, 63).long())


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("right", [False, True])
def test_search(dtype, right):
    edges, x = numbers(dtype, 3, 6).round().sort().values, numbers(dtype, 3, 20).round()
    check(aten.searchsorted.Tensor, edges, x, right=right, special=[1])
    check(aten.searchsorted.Tensor, edges[0], x, side="right" if right else "left", special=[1])
    check(aten.bucketize.Tensor, x, edges[0].float() + 0.5, right=right, out_int32=True)


@pytest.mark.parametrize("dtype", [*NUMBERS, torch.bool])
def test_gather(dtype):
    for dim in (0, 1, -1):
        check(aten.gather.default, numbers(dtype, 3, 4, 5), dim, torch.randint(3, (2, 4, 3)))


def test_cat_with_an_empty_vector():
    x = torch.randn(2, 3, 4)
    check(aten.cat.default, [torch.tensor([]), x], -2, special=[1])
    check(aten.cat.default, [x.half(), torch.tensor([]), x.half()], 1)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_writing_a_slice(dtype):
    x = numbers(dtype, 3, 6)
    for start, end in [(None, None), (1, 2**63 - 1), (-4, -1), (0, 2), (3, 3), (-9, 2), (8, 9)]:
        check(
            aten.slice_scatter.default, x, numbers(dtype, *x[:, start:end].shape), -1, start, end, special=()
        )


def test_writing_a_slice_with_a_dynamic_bound():
    def fn(x, y):
        return torch.slice_scatter(torch.cat([x, y, x]), y * 2, 0, x.shape[0], x.shape[0] + y.shape[0])

    gm = export(fn, torch.randn(3, 2), torch.randn(4, 2), dynamic=[(0,), (0,)]).module(check_guards=False)
    healed = heal(gm, also=[aten.slice_scatter.default])
    args = torch.randn(5, 2), torch.randn(2, 2)
    assert_same(healed(*args), fn(*args))
    build(healed)


@pytest.mark.parametrize("dtype", [*NUMBERS, torch.bool])
def test_scattering_a_number(dtype):
    x, index = numbers(dtype, 4, 5), torch.randint(4, (3, 2))
    for dim, value in [(0, 1), (-1, -math.inf if dtype.is_floating_point else 0)]:
        healed = check(aten.scatter.value, x, dim, index, value)
    build(healed)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_scatter_add(dtype):
    x, src = numbers(dtype, 4, 5), numbers(dtype, 6, 7)
    for dim, shape in [(0, (6, 5)), (-1, (4, 7)), (1, (2, 3)), (0, (0, 5))]:
        check(aten.scatter_add.default, x, dim, torch.randint(3, shape), src, special=[0, 2])


@pytest.mark.parametrize("how", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("include_self", [True, False])
def test_scatter_reduce(how, include_self):
    for dtype, (dim, shape) in zip(FLOATS, [(0, (6, 5)), (-1, (4, 7)), (1, (2, 3))]):
        args = numbers(dtype, 4, 5), dim, torch.randint(3, shape), numbers(dtype, 6, 7), how
        check(aten.scatter_reduce.two, *args, include_self=include_self, special=[0, 2])


@pytest.mark.parametrize("dtype", NUMBERS)
def test_accumulating_index_put(dtype):
    x, index = numbers(dtype, 4, 5, 2), torch.tensor([[0, -1, 3], [3, 0, 0]])
    check(aten.index_put.default, x, [index], numbers(dtype, 2, 3, 5, 2), True, special=[0, 2])
    check(aten.index_put.default, x, [None, index], numbers(dtype, 3, 1), True, special=[0, 2])
    check(aten.index_put.default, x, [index[0, 1]], numbers(dtype), True)


@pytest.mark.parametrize(
    ("op", "args", "read"),
    [
        (aten.histc.default, (torch.randn(9), 4), None),  # the range depends on the data
        (aten.cummax.default, (torch.randn(9), 0), [1]),
        (aten.sort.default, (torch.randn(2, 9),), [0]),
        (aten.scatter_add.default, (torch.zeros(5000), 0, torch.arange(5000), torch.ones(5000)), None),
        (aten.index_put.default, (torch.zeros(3), [torch.tensor([True] * 3)], torch.ones(()), True), None),
    ],
)
def test_forms_that_are_left_alone(op, args, read):
    _, node, _ = one_node(op, *args, read=read)
    assert healer().rewrite(node) is None


def test_expert_routing_builds():
    def route(scores):
        experts, order = scores.topk(2).indices.flatten().sort()
        return order // 2, torch.histc(experts.float(), 8, 0, 7), scores[0].topk(3).values

    scores = torch.randn(16, 8)
    gm = lowered(route, scores)
    vectors = [n for n in gm.graph.nodes if n.target in (aten.sort.default, aten.topk.default)][1:]
    healed = heal(gm, also=vectors)
    assert_same(healed(scores), route(scores))
    build(healed)


def indexing(x, index):
    return (
        *x.max(1),
        x.cummax(1).values,
        index.cummin(1).values,
        torch.bucketize(x, torch.tensor([-1.0, 0.0, math.inf])),
        torch.searchsorted(index[0].abs().cumsum(0), index),
        torch.cat([torch.tensor([], dtype=x.dtype), x, x], 1),
        x.scatter_add(1, index, x),
        index.scatter_add(1, index, index),
        *(x.scatter_reduce(1, index, x, how, include_self=False) for how in ("prod", "mean", "amax")),
        x.index_add(1, index[0], x),
        x.gather(1, index),
    )


@pytest.mark.parametrize(
    ("dtype", "dynamic"), [(torch.float32, None), (torch.float16, None), (torch.float32, [(0,), (0,)])]
)
def test_indexing_builds(dtype, dynamic):
    healed = heal(lowered(indexing, numbers(dtype, 3, 5), torch.randint(5, (3, 5)), dynamic=dynamic))
    rows = 7 if dynamic else 3
    args = numbers(dtype, rows, 5), torch.randint(5, (rows, 5))
    assert_same(healed(*args), indexing(*args))
    build(healed)
