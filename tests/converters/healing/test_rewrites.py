import math

import pytest
import torch
import torch.nn.functional as F

from tests.converters.healing.support import (
    FLOATS,
    TOLERANCE,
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

ATTENTION = aten.scaled_dot_product_attention.default


def qkv(dtype=torch.float32, heads=4, rows=5, columns=7):
    shapes = [(2, 4, rows, 8), (2, heads, columns, 8), (2, heads, columns, 8)]
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def mask_with_a_dead_row(*shape):
    mask = torch.rand(shape) < 0.6
    mask[..., 1, :] = False
    return mask


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention(dtype):
    mask = mask_with_a_dead_row(2, 1, 5, 7)
    bias = torch.randn(5, 7, dtype=dtype).masked_fill(~mask[0, 0], -math.inf)
    for extra, options in [
        ((), {}),
        ((), {"scale": 0.9}),
        ((mask,), {}),
        ((bias,), {"scale": -0.3}),
        ((None, 0.0, True), {}),
    ]:
        check(ATTENTION, *qkv(dtype), *extra, special=(), **options)
    check(ATTENTION, *qkv(dtype, heads=2), mask, special=(), enable_gqa=True)
    check(ATTENTION, *qkv(dtype, rows=7, columns=3), None, 0.0, True, special=())


@pytest.mark.parametrize("position", [0, 1, 2, 3])
def test_attention_with_infinities_and_nan(position):
    # PyTorch's kernels disagree among themselves here. The math kernel is the definition.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        bias = torch.randn(2, 4, 5, 7).masked_fill(~mask_with_a_dead_row(5, 7), -math.inf)
        check(ATTENTION, *qkv(), bias, special=[position])


def test_attention_of_other_ranks_and_value_widths():
    check(ATTENTION, torch.randn(3, 5, 8), torch.randn(3, 7, 8), torch.randn(3, 7, 2), special=())
    check(ATTENTION, *qkv(heads=1), torch.rand(1, 1, 1, 7) < 0.5, special=())


def test_half_precision_attention_does_not_overflow():
    q, k, v = qkv(torch.float16)
    healed = check(ATTENTION, q * 300, k * 300, v, special=())
    assert healed(q * 300, k * 300, v)[0].isfinite().all()


def test_attention_with_dropout_is_left_alone():
    _, node, _ = one_node(ATTENTION, *qkv(), None, 0.5)
    assert healer().rewrite(node) is None


def test_the_cpu_attention_kernel():
    op = aten._scaled_dot_product_flash_attention_for_cpu.default
    check(op, *qkv(heads=2), 0.0, True, read=[0], special=())
    check(op, *qkv(), read=[0], special=(), attn_mask=torch.randn(5, 7), scale=0.2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention_builds(dtype):
    constant = mask_with_a_dead_row(1, 1, 5, 7)

    def attend(q, k, v, mask):
        return (
            F.scaled_dot_product_attention(q, k, v, constant, enable_gqa=True),
            F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        )

    args = (*qkv(dtype, heads=2), mask_with_a_dead_row(2, 1, 5, 7))
    healed = heal(lowered(attend, *args), also=[ATTENTION])
    assert_same(healed(*args), attend(*args))
    build(healed)


def test_attention_with_dynamic_lengths():
    def attend(q, k, mask):
        masked = F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)
        return masked, F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)

    args = (*qkv(heads=2)[:2], mask_with_a_dead_row(5, 7))
    healed = heal(lowered(attend, *args, dynamic=[(0, 2), (0, 2), (0, 1)]), also=[ATTENTION])
    args = (*qkv(heads=2, rows=9, columns=4)[:2], mask_with_a_dead_row(9, 4))
    assert_same(healed(*args), attend(*args))
    build(healed)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.int64])
def test_floor_divide(dtype):
    x = (torch.randn(6, 9) * 20).to(dtype)
    divisors = torch.tensor([-7, -2, -1, 1, 2, 3, 5, 8, 11])
    for y in (2, -3, 0.1, divisors, divisors.to(dtype), divisors / 4):
        check(aten.floor_divide.default, x, y)


def test_floor_divide_is_exact_for_large_integers_and_builds():
    build(check(aten.floor_divide.default, torch.tensor([2**62 + 1, -(2**62) - 1]), 3))


def test_a_copy_that_names_no_dtype():
    x = torch.randn(1, 3, 4, 4)
    healed = check(aten._to_copy.default, x, memory_format=torch.channels_last)
    assert healed(x)[0].data_ptr() != x.data_ptr()
    build(healed)
    _, node, _ = one_node(aten._to_copy.default, x, device=torch.device("meta"))
    assert healer().rewrite(node) is None


def test_selecting_large_integers():
    big = torch.tensor([[2**63 - 1, -(2**63), 5]])
    build(check(aten.where.self, torch.tensor([[True], [False]]), big, big.flip(1).int()))


def test_an_empty_tensor_of_dynamic_size():
    def fn(x):
        return torch.empty(x.shape[0], 2, dtype=torch.half).copy_(x)

    healed = heal(lowered(fn, torch.randn(3, 2), dynamic=[(0,)]))
    x = torch.randn(5, 2)
    assert_same(healed(x), x.half())
    build(healed)


@pytest.mark.parametrize("dtype", FLOATS)
def test_log1p_keeps_small_values(dtype):
    x = torch.tensor([1e-20, -3e-8, 1e-4, -0.4, 0.0, 7.0, 6e4, -1.0, -2.0, math.inf, -math.inf, math.nan]).to(
        dtype
    )
    torch.testing.assert_close(
        check(aten.log1p.default, x)(x)[0], x.log1p(), rtol=TOLERANCE[dtype], atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64])
@pytest.mark.parametrize("op", [aten.fmax.default, aten.fmin.default])
def test_extremes_that_ignore_nan(op, dtype):
    a, b = (torch.randn(4, 30) * 5).to(dtype), (torch.randn(30) * 5).to(dtype)
    check(op, a, b, special=[0, 1])
    check(op, a, torch.tensor([[math.nan], [1.5], [math.inf], [-math.inf]]))


def test_small_ops_with_dynamic_sizes_build():
    def fn(x):
        y = x * 2
        cached = torch.cat([torch.tensor([]), y], -2)
        return y.squeeze(), y.log1p(), y.fmax(x), cached + 1, y.to(memory_format=torch.channels_last) + 1

    healed = heal(lowered(fn, torch.randn(3, 2, 1, 4), dynamic=[(0,)]))
    x = torch.randn(5, 2, 1, 4)
    assert_same(healed(x), fn(x))
    build(healed)
