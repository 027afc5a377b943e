"""A user's converter is also tried on outliers, on tiny values and on negative ones."""

import pytest
import torch
import torch.nn.functional as F

from tests.cases import Fn, rnd
from tests.models import dry
from trtsplit.converters.torch_trt.internals import get_trt_tensor, trt

aten = torch.ops.aten
FLOATS, INTEGERS = rnd(4, 64), torch.arange(8)


class Writer:
    """Adds layers to one network."""

    def __init__(self, ctx):
        self.ctx, self.net = ctx, ctx.net

    def __call__(self, name, x, other=None):
        if other is None:
            return self.net.add_unary(x, getattr(trt.UnaryOperation, name)).get_output(0)
        if not isinstance(other, trt.ITensor):
            number = torch.full([1] * len(x.shape), other)
            other = self.cast(get_trt_tensor(self.ctx, number, f"number{self.net.num_layers}"), x.dtype)
        return self.net.add_elementwise(x, other, getattr(trt.ElementWiseOperation, name)).get_output(0)

    def cast(self, x, dtype):
        return self.net.add_cast(x, dtype).get_output(0)

    def rows(self, name, x):
        return self.net.add_reduce(x, getattr(trt.ReduceOperation, name), 2, True).get_output(0)


def rms(x):
    return F.rms_norm(x, [64], eps=1e-5)


def rms_in(dtype, eps=1e-5):
    def layers(add, given):
        x = add.cast(given, dtype)
        root = add("SQRT", add("SUM", add.rows("AVG", add("PROD", x, x)), eps))
        return add.cast(add("DIV", x, root), given.dtype)

    return layers


def softmax(add, x):
    return add("DIV", add("EXP", x), add.rows("SUM", add("EXP", x)))


#: The op, its input, layers that are right, and layers that are right for ordinary values only.
CASES = {
    "clipped": (
        torch.relu,
        FLOATS,
        lambda add, x: add("MAX", x, 0),
        lambda add, x: add("MIN", add("MAX", x, 0), 6),
    ),
    "exp_overflows": (
        lambda x: x.softmax(1),
        FLOATS,
        lambda add, x: softmax(add, add("SUB", x, add.rows("MAX", x))),
        softmax,
    ),
    "square_overflows": (rms, FLOATS.half(), rms_in(trt.float32), rms_in(trt.float16)),
    "epsilon": (rms, FLOATS, rms_in(trt.float32), rms_in(trt.float32, 1e-6)),
    "all_negative": (
        lambda x: x.amax(1, True),
        FLOATS,
        lambda add, x: add.rows("MAX", x),
        lambda add, x: add("MAX", add.rows("MAX", x), 0),
    ),
    "zero": (
        torch.sign,
        FLOATS[0, :3],
        lambda add, x: add("SIGN", x),
        lambda add, x: add("DIV", x, add("ABS", x)),
    ),
    "negative_integers": (
        lambda x: x // 3,
        INTEGERS,
        lambda add, x: add("FLOOR_DIV", x, 3),
        lambda add, x: add("DIV", x, 3),
    ),
    "large_integers": (
        lambda x: x + 1,
        INTEGERS,
        lambda add, x: add("SUM", x, 1),
        lambda add, x: add.cast(add("SUM", add.cast(x, trt.int32), 1), trt.int64),
    ),
}


def custom_op(name, fn, schema="(Tensor x) -> Tensor"):
    op = torch.library.custom_op(f"trtsplit_extremes::{name}", fn, mutates_args=(), schema=schema)
    op.register_fake(fn)
    return getattr(torch.ops.trtsplit_extremes, name).default


@pytest.mark.parametrize("name", CASES)
def test_a_converter_that_is_right_only_for_ordinary_values_is_caught(name, register_converter):
    fn, x, right, wrong = CASES[name]
    op = custom_op(name, lambda x: fn(x))
    for layers, causes in ((right, []), (wrong, ["values_failed"])):
        register_converter(op, lambda ctx, target, args, *_, layers=layers: layers(Writer(ctx), args[0]))
        plan = dry(Fn(op), (x,), heal=False).plan
        assert [node.reason.kind for node in plan.fallbacks] == causes and not plan.unchecked


def test_a_selection_by_products_is_caught(register_converter):
    def by_products(ctx, target, args, *_):
        add, (mask, a, b) = Writer(ctx), args
        first, second = (add.cast(chosen, trt.float32) for chosen in (mask, add("NOT", mask)))
        return add("SUM", add("PROD", first, a), add("PROD", second, b))

    register_converter(aten.where.self, by_products)
    plan = dry(Fn(lambda x: torch.where(x > 0, x.log(), x)), (FLOATS,), heal=False).plan
    assert [node.name for node in plan.fallbacks] == ["where"]


def test_integers_that_may_be_indices_stay_in_range(register_converter):
    seen = []

    def lookup(table, index):
        if type(index) is torch.Tensor:
            seen.extend(index.tolist())
        return table[index]

    op = custom_op("lookup", lookup, "(Tensor table, Tensor index) -> Tensor")
    register_converter(op, lambda ctx, target, args, *_: ctx.net.add_gather(*args, 0).get_output(0))
    plan = dry(Fn(lambda index: op(index.float(), index)), (INTEGERS,), heal=False).plan
    assert not plan.fallbacks and seen and set(seen) <= set(range(8))
