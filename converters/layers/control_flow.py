"""cond, while_loop, scan and map, as TensorRT's conditional and loop layers.

TensorRT has no nested graphs. A layer belongs to a branch or a loop if it depends on one of its input
layers, so a body is converted into the same network as the graph around it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Size, Value
from trtsplit.converters.torch_trt import internals
from trtsplit.converters.torch_trt.internals import trt
from trtsplit.partitioners.analysis import bodies

higher_order = torch.ops.higher_order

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
    return [net.tensor(net.like(env[node], node.meta["val"])) for node in bodies.results_of(body)]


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
    conditional = net.trt.add_if_conditional()
    conditional.name = net.name()
    conditional.set_condition(_truth(net, predicate))
    inputs = _shared(net, operands, lambda x: net.out(conditional.add_input(net.tensor(x))))
    results = [[_own(net, result) for result in _run(net, body, inputs)] for body in (true, false)]
    return [net.out(conditional.add_output(*pair)) for pair in zip(*results, strict=True)]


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


def over_rows(
    net: Layers, step: Step, carried: Sequence[Value], sequences: Sequence[Value], reverse: bool = False
) -> list[Value]:
    """A loop along dimension 0 of ``sequences``. Gives the last carried tensors, then the stacked rows."""
    length: Size = net.tensor(net.size(sequences[0], 0), torch.int32)
    loop = _new_loop(net)
    loop.add_trip_limit(length, trt.TripLimit.COUNT)
    states = [loop.add_recurrence(net.tensor(value)) for value in carried]
    rows = [loop.add_iterator(net.tensor(sequence), 0, reverse) for sequence in sequences]
    results = step([net.out(layer) for layer in (*states, *rows)])
    found = _close(net, loop, states, results[: len(states)])
    for row in results[len(states) :]:
        order = trt.LoopOutput.REVERSE if reverse else trt.LoopOutput.CONCATENATE
        stacked = loop.add_loop_output(row, order, 0)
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
