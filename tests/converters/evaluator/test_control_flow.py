"""Loops and conditionals."""

import pytest
import torch

from tests.cases import rnd
from tests.converters.evaluator.by_hand import trt
from trtsplit.converters.evaluator import run
from trtsplit.converters.evaluator.evaluate import NotChecked, Undefined

KINDS = trt.LoopOutput


def counted(net, count):
    loop = net.raw.add_loop()
    loop.add_trip_limit(count, trt.TripLimit.COUNT)
    return loop


def carried(loop, start, advance):
    """A recurrence's value in each iteration, and its value for the next."""
    recurrence = loop.add_recurrence(start)
    recurrence.set_input(1, after := advance(recurrence.get_output(0)))
    return recurrence.get_output(0), after


def output(loop, wire, kind=KINDS.LAST_VALUE, length=None, axis=0):
    layer = loop.add_loop_output(wire, kind, axis)
    if length is not None:
        layer.set_input(1, length)
    return layer.get_output(0)


def choose(net, condition, x, then, otherwise):
    conditional = net.raw.add_if_conditional()
    conditional.set_condition(condition)
    inside = conditional.add_input(x).get_output(0)
    return conditional.add_output(then(inside), otherwise(inside)).get_output(0)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_loop_over_a_dynamic_axis(net, backwards):
    x = rnd(2, 5)
    wire = net.input(x, ((2, 1), (2, 9)))
    count = net.cast(net.gather(net.shape(wire), net.const(1), 0), trt.int32)
    loop = counted(net, count)
    item = loop.add_iterator(wire, 1, backwards).get_output(0)
    before, after = carried(loop, net.const([0.0, 0.0]), lambda total: net.op("SUM", total, item))
    sums = (x.flip(1) if backwards else x).cumsum(1)
    net.expect(
        (output(loop, before), x.sum(1)),
        (output(loop, after, KINDS.CONCATENATE, count, 1), sums),
        (output(loop, after, KINDS.REVERSE, count), sums.T.flip(0)),
    )


@pytest.mark.parametrize(("start", "end"), [(3.0, 192.0), (500.0, 500.0)])
def test_a_loop_with_a_condition(net, start, end):
    loop = net.raw.add_loop()
    value, _ = carried(loop, net.input(start), lambda x: net.op("SUM", x, x))
    loop.add_trip_limit(net.op("LESS", value, net.const(100.0)), trt.TripLimit.WHILE)
    net.expect((output(loop, value), end))


def test_nested_loops_and_a_conditional_inside(net):
    x = rnd(3, 4)
    rows = counted(net, net.const(3, torch.int32))
    row = rows.add_iterator(net.input(x), 0, False).get_output(0)

    def add_row(total):
        items = counted(net, net.const(4, torch.int32))
        item = items.add_iterator(row, 0, False).get_output(0)
        negative = net.op("LESS", item, net.const(0.0))
        size = choose(net, negative, item, lambda v: net.unary(v, trt.UnaryOperation.NEG), net.identity)
        return output(items, carried(items, total, lambda so_far: net.op("SUM", so_far, size))[0])

    net.expect((output(rows, carried(rows, net.const(0.0), add_row)[0]), x.abs().sum()))


@pytest.mark.parametrize(
    ("first", "second", "expected"), [(True, True, 6.0), (True, False, 9.0), (False, True, 3.0)]
)
def test_nested_conditionals(net, first, second, expected):
    def inner(x):
        return choose(
            net, net.input(second), x, lambda v: net.op("SUM", v, v), lambda v: net.op("PROD", v, v)
        )

    net.expect((choose(net, net.input(first), net.input([3.0]), inner, net.identity), [expected]))


def test_the_branch_that_is_not_taken_is_not_computed(cpu_net):
    net, x = cpu_net, rnd(3)

    def beyond(inside):
        return net.slice(inside, (0,), (2,), (1,), inputs={1: net.input([5])})

    result = choose(net, net.input(False), net.input(x), beyond, lambda v: net.slice(v, (0,), (2,), (1,)))
    evaluate = net.evaluator(result)
    assert torch.equal(evaluate(net.values)[0], x[:2])
    with pytest.raises(Undefined, match="positions 5 to 6"):
        evaluate([torch.tensor(True), *net.values[1:]])


def test_rows_that_no_iteration_wrote_are_undefined(cpu_net):
    net = cpu_net
    loop = counted(net, net.input(torch.tensor(3).int()))
    item = loop.add_iterator(net.input([1.0, 2, 3]), 0, False).get_output(0)
    evaluate = net.evaluator(output(loop, item, KINDS.CONCATENATE, net.const(3, torch.int32)))
    assert evaluate(net.values)[0].tolist() == [1, 2, 3]
    with pytest.raises(Undefined, match="no iteration wrote"):
        evaluate([torch.tensor(2).int(), net.values[1]])


def test_a_loop_that_never_ends_is_not_checked(cpu_net, monkeypatch):
    monkeypatch.setattr(run, "MAX_ITERATIONS", 20)
    net, loop = cpu_net, cpu_net.raw.add_loop()
    value, _ = carried(loop, net.input(0.0), net.identity)
    loop.add_trip_limit(net.op("EQUAL", value, value), trt.TripLimit.WHILE)
    with pytest.raises(NotChecked, match="hasn't ended"):
        net.run(output(loop, value))
