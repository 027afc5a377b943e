import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.converters.healing.support import (
    FLOATS,
    assert_same,
    aten,
    build,
    check,
    heal,
    healer,
    lowered,
    one_node,
    tensorrt,  # noqa: F401
)


def windows(rank, count, dilate=False):
    """Seeded (input shape, kernel, stride, padding, dilation), batched or not."""
    rng = random.Random(rank)
    for _ in range(count):
        kernel = [rng.randint(1, 4) for _ in range(rank)]
        dilation = [rng.randint(1, 3) if dilate else 1 for _ in range(rank)]
        sizes = [(k - 1) * d + rng.randint(1, 7) for k, d in zip(kernel, dilation)]
        stride = [rng.randint(1, 5) for _ in range(rank)]
        yield (
            rng.choice([[2, 3], [3]]) + sizes,
            kernel,
            stride,
            [rng.randint(0, k // 2) for k in kernel],
            dilation,
        )


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("count_include_pad", [True, False])
def test_average_pooling_under_ceil_mode(rank, count_include_pad):
    op = getattr(aten, f"avg_pool{rank}d").default
    dtypes = itertools.cycle(FLOATS if rank < 3 else [torch.float32, torch.float64])  # the CPU's kernels
    for (shape, kernel, stride, padding, _), dtype in zip(windows(rank, 16), dtypes):
        check(op, torch.randn(shape, dtype=dtype), kernel, stride, padding, True, count_include_pad)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("ceil_mode", [True, False])
def test_average_pooling_with_a_divisor(rank, ceil_mode):
    op = getattr(aten, f"avg_pool{rank}d").default
    for i, (shape, kernel, stride, padding, _) in enumerate(windows(rank, 6)):
        check(op, torch.randn(shape), kernel, stride, padding, ceil_mode, i % 2 == 0, (1, 5, -3)[i % 3])


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("ceil_mode", "dilate"), [(True, False), (True, True), (False, True)])
def test_max_pooling(rank, ceil_mode, dilate):
    op = getattr(aten, f"max_pool{rank}d").default
    for (shape, *window), dtype in zip(windows(rank, 10, dilate), itertools.cycle(FLOATS)):
        x = torch.randn(shape, dtype=dtype) - 5  # negative, so that padding with zeros would show
        healed = check(op, x, *window, ceil_mode)
        lowest = torch.full_like(x, -math.inf)
        assert_same(healed(lowest), op(lowest, *window, ceil_mode))


def test_an_input_smaller_than_the_window():
    check(aten.avg_pool2d.default, torch.randn(1, 2, 1, 2), [2, 3], [2, 2], [0, 0], True)
    check(aten.max_pool2d.default, torch.randn(1, 2, 1, 2), [2, 3], [2, 2], [0, 0], [1, 1], True)


def test_short_forms_of_the_arguments():
    check(aten.avg_pool2d.default, torch.randn(1, 2, 7, 8), [3], [], [1], True)
    check(aten.max_pool2d.default, torch.randn(1, 2, 7, 8), [3], ceil_mode=True)


def test_ceil_mode_that_changes_nothing_costs_nothing():
    healed = check(aten.avg_pool2d.default, torch.randn(1, 2, 8, 8), [2, 2], [2, 2], [0, 0], True)
    assert [n.target for n in healed.graph.nodes if n.op == "call_function"] == [aten.avg_pool2d.default]


def test_pooling_indices_and_integers_are_left_alone():
    x = torch.randn(1, 2, 7, 7)
    _, node, _ = one_node(aten.max_pool2d_with_indices.default, x, [2, 2], ceil_mode=True, read=[0, 1])
    assert healer().rewrite(node) is None
    _, node, _ = one_node(aten.avg_pool2d.default, x.long(), [2, 2], ceil_mode=True)
    assert healer().rewrite(node) is None


@pytest.mark.parametrize("dtype", FLOATS)
def test_adaptive_max_pooling(dtype):
    for size in ([1, 1], [3, 4], [4, 5], [9, 13]):
        check(aten.adaptive_max_pool2d.default, torch.randn(2, 3, 6, 8, dtype=dtype), size, read=[0])
    check(aten.adaptive_max_pool3d.default, torch.randn(3, 5, 6, 8, dtype=dtype), [2, 1, 3], read=[0])


def test_fold():
    for (shape, kernel, stride, padding, dilation), dtype in zip(
        windows(2, 12, True), itertools.cycle(FLOATS)
    ):
        patches = F.unfold(torch.randn(shape), kernel, dilation, padding, stride)
        patches = torch.randn_like(patches, dtype=dtype)
        check(aten.col2im.default, patches, shape[-2:], kernel, dilation, padding, stride)


POOLS = {
    "avg": lambda x: F.avg_pool2d(x, 3, 2, 0, True),
    "avg_padded": lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
    "avg_divisor": lambda x: F.avg_pool2d(x, 2, 2, 1, True, True, 3),
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, 1, True),
    "max_dilated": lambda x: F.max_pool2d(x, 3, 2, 1, 2, True),
    "adaptive_max": lambda x: F.adaptive_max_pool2d(x, 1),
}


@pytest.mark.parametrize("name", POOLS)
def test_dynamic_sizes_keep_their_values_and_build(name):
    healed = heal(lowered(POOLS[name], torch.randn(2, 3, 12, 14), dynamic=[(0, 2, 3)]))
    for height, width in [(12, 14), (9, 16), (13, 11)]:
        x = torch.randn(3, 3, height, width)
        assert_same(healed(x), POOLS[name](x))
    build(healed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_static_forms_build(dtype):
    def pools(x):
        return (
            *(pool(x) for pool in POOLS.values()),
            F.avg_pool1d(x[0], 3, 2, 0, True),
            F.max_pool1d(x[0], 3, 2, 0, 1, True),
            F.avg_pool2d(x[0], 3, 2, 0, True),
            F.avg_pool3d(x.float(), 3, 2, 0, True),
            F.max_pool3d(x[None], 3, 2, 0, 1, True),
            F.adaptive_max_pool2d(x, (5, 7)),
            F.fold(x.reshape(2, 36, 14), (3, 13), 3, 1, 1, 2),
        )

    x = torch.randn(2, 3, 12, 14, dtype=dtype)
    healed = heal(lowered(pools, x))
    assert_same(healed(x), pools(x))
    build(healed)
