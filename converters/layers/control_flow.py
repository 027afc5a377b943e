"""cond, while_loop, scan and map, as TensorRT's conditional and loop layers.

TensorRT has no nested graphs. A layer belongs to a branch or a loop if it depends on one of its input
layers, so a body is converted into the same network as the graph around it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Size, Value
from trtsplit.converters.torch_trt import internals
from trtsplit.converters.torch_trt.internals import trt
from trtsplit.partitioners.analysis import bodies

higher_order = torch.ops.higher_order
_IN_A_BRANCH = "trtsplit_in_a_branch"

#: Given the carried tensors and one row of each sequence: the next carried tensors, then the rows to stack.
Step = Callable[[list[Value]], Sequence[Value]]


def _is_judged(node: fx.Node, *_: Any, **__: Any) -> bool:
    """Only our own compile looks into the bodies, and leaves a verdict."""
    return bodies.VERDICT in node.meta


def _run(net: Layers, body: fx.GraphModule, inputs: Sequence[Any]) -> list[Value]:
    """Convert ``body``'s nodes with the interpreter that is converting its holder."""
    interpreter = net.interpreter
    outer, interpreter.module = interpreter.module, body
    env = interpreter.env
    env.update(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
    try:
        for node in body.graph.nodes:
            if node.op not in ("placeholder", "output"):
                node.meta[internals.NO_ALIAS_KEY] = True
                env[node] = interpreter.run_node(node)
    finally:
        interpreter.module = outer
        internals.set_current_node(interpreter, net.node)
    return [_result(net, env[node], node.meta["val"]) for node in bodies.results_of(body)]


def _result(net: Layers, value: Value, meta: Any) -> Value:
    """``value``, with each fixed size stated. TensorRT may not infer the -1 of a reshape, and then fails to build."""
    value = net.tensor(net.like(value, meta))
    sizes = list(getattr(meta, "shape", ()))
    if not any(isinstance(size, int) and known == -1 for size, known in zip(sizes, value.shape)):
        return value
    return net.reshape(value, [n if isinstance(n, int) else net.size(value, i) for i, n in enumerate(sizes)])


def _shared(net: Layers, given: Sequence[Any], enter: Callable[[Value], Value] = lambda x: x) -> list[Any]:
    """The inputs that all bodies share. A size stays in the form that Torch-TensorRT's converters expect."""
    nodes: Any = net.node.args[-1]
    return [
        enter(value) if isinstance(node.meta["val"], torch.Tensor) else net.interpreter.env[node]
        for node, value in zip(nodes, given, strict=True)
    ]


def _truth(net: Layers, value: Value) -> Value:
    """``value``, which has one element, as a bool of rank 0."""
    return net.reshape(net.tensor(value, torch.bool), [])


def _own(net: Layers, value: Value) -> Value:
    """A tensor that nothing else ends in, as the layers that leave a branch or a loop need."""
    return net.out(net.trt.add_identity(value))


@converter(higher_order.cond, when=_is_judged)
def cond(net: Layers, predicate: Value, true: Any, false: Any, operands: Sequence[Any]) -> list[Value]:
    # TensorRT-RTX can't build a conditional with results of dynamic shape inside another.
    nested = internals.IS_RTX and net.node.meta.get(_IN_A_BRANCH)
    if nested and (shapes := _dynamic_shapes(net, operands)):
        return _cond_by_loops(net, predicate, (true, false), operands, shapes)
    for graph in (*bodies.graphs_in(true), *bodies.graphs_in(false)):
        for holder in bodies.holders(graph):
            holder.meta[_IN_A_BRANCH] = True
    conditional = net.trt.add_if_conditional()
    conditional.name = net.name()
    conditional.set_condition(_truth(net, predicate))
    inputs = _shared(net, operands, lambda x: net.out(conditional.add_input(net.tensor(x))))
    results = [[_own(net, result) for result in _run(net, body, inputs)] for body in (true, false)]
    return [net.out(conditional.add_output(*pair)) for pair in zip(*results, strict=True)]


def _dynamic_shapes(net: Layers, operands: Sequence[Any]) -> list[list[Size]] | None:
    """The shapes of a cond's results, if any is dynamic and its operands have all their sizes."""
    nodes: Any = net.node.args[-1]
    known = {
        private.expression(size): (value, dim)
        for node, value in zip(nodes, operands)
        for dim, size in enumerate(getattr(node.meta["val"], "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    shapes = [result.shape for result in net.node.meta["val"]]
    needed = [
        private.expression(size) for shape in shapes for size in shape if isinstance(size, torch.SymInt)
    ]
    if not needed or not all(size in known for size in needed):
        return None
    return [[n if isinstance(n, int) else net.size(*known[private.expression(n)]) for n in s] for s in shapes]


def _cond_by_loops(
    net: Layers, predicate: Value, branches: Sequence[Any], operands: Sequence[Any], shapes: list[list[Size]]
) -> list[Value]:
    """Each branch as a loop of one trip or none, which replaces the results if it runs."""
    results = [net.full(shape, 0, value.dtype) for shape, value in zip(shapes, net.node.meta["val"])]
    taken = net.tensor(_truth(net, predicate), torch.int32)
    for body, trips in zip(branches, (taken, net.sub(1, taken))):
        loop = _new_loop(net)
        loop.add_trip_limit(trips, trt.TripLimit.COUNT)
        states = [loop.add_recurrence(result) for result in results]
        inputs = _shared(net, operands, partial(_carried_unchanged, net, loop))
        results = _close(net, loop, states, _run(net, body, inputs))
    return results


def _carried_unchanged(net: Layers, loop: Any, value: Value) -> Value:
    """``value``, such that whatever reads it lies inside ``loop``."""
    state = loop.add_recurrence(net.tensor(value))
    state.set_input(1, _own(net, net.out(state)))
    return state.get_output(0)


@converter(higher_order.while_loop, when=_is_judged)
def while_loop(
    net: Layers, condition: Any, body: Any, carried: Sequence[Value], shared: Sequence[Any], **_: Any
) -> list[Value]:
    loop = _new_loop(net)
    states = [loop.add_recurrence(net.tensor(value)) for value in carried]
    inputs = [*map(net.out, states), *_shared(net, shared)]
    loop.add_trip_limit(_truth(net, _run(net, condition, inputs)[0]), trt.TripLimit.WHILE)
    return _close(net, loop, states, _run(net, body, inputs))


@converter(higher_order.scan, when=_is_judged)
def scan(
    net: Layers, body: Any, carried: Sequence[Value], rows: Sequence[Value], shared: Sequence[Any], **_: Any
) -> list[Value]:
    given = _shared(net, shared)
    return over_rows(net, lambda inputs: _run(net, body, [*inputs, *given]), carried, rows)


@converter(higher_order.map_impl, when=_is_judged)
def map_(net: Layers, body: Any, rows: Sequence[Value], shared: Sequence[Any], **_: Any) -> list[Value]:
    return scan(net, body, [], rows, shared)


@converter(torch.ops.aten.clone.default, when=lambda node, *_, **__: node.args[0].op == "placeholder")
def copy_of_an_input(net: Layers, x: Value, *, memory_format: Any) -> Value:
    """How a body hands a value on unchanged. Torch-TensorRT takes that only for static shapes."""
    return _own(net, net.tensor(x))


def over_rows(net: Layers, step: Step, carried: Sequence[Value], sequences: Sequence[Value]) -> list[Value]:
    """A loop along dimension 0 of ``sequences``. Gives the last carried tensors, then the stacked rows."""
    length: Size = net.tensor(net.size(sequences[0], 0), torch.int32)
    loop = _new_loop(net)
    loop.add_trip_limit(length, trt.TripLimit.COUNT)
    states = [loop.add_recurrence(net.tensor(value)) for value in carried]
    rows = [loop.add_iterator(net.tensor(sequence), 0) for sequence in sequences]
    results = step([net.out(layer) for layer in (*states, *rows)])
    found = _close(net, loop, states, results[: len(states)])
    for row in results[len(states) :]:
        stacked = loop.add_loop_output(row, trt.LoopOutput.CONCATENATE, 0)
        stacked.set_input(1, length)
        found.append(net.out(stacked))
    return found


def _new_loop(net: Layers) -> Any:
    loop = net.trt.add_loop()
    loop.name = net.name()
    return loop


def _close(net: Layers, loop: Any, states: Sequence[Any], following: Sequence[Value]) -> list[Value]:
    """Feed each state its next value, and give its last. After no trip, that is its first."""
    for state, value in zip(states, following, strict=True):
        state.set_input(1, _own(net, value))
    return [net.out(loop.add_loop_output(state.get_output(0), trt.LoopOutput.LAST_VALUE)) for state in states]
