"""LSTM, GRU and RNN, as one TensorRT loop for each layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from trtsplit.converters.layers.control_flow import over_rows
from trtsplit.converters.layers.table import converter
from trtsplit.converters.layers.toolkit import Layers, Value
from trtsplit.partitioners.analysis.recurrent import RECURRENT_OPS

aten = torch.ops.aten

#: Cuts the last dimension of a tensor into so many equal gates.
Gates = Callable[[Value, int], list[Value]]


def _lstm(net: Layers, gates: Gates, fed: Value, recurrent: Value, states: list[Value]) -> list[Value]:
    keep, forget, new, show = gates(net.add(fed, recurrent), 4)
    keep, forget, show = (net.activation("SIGMOID", gate) for gate in (keep, forget, show))
    cell = net.add(net.mul(forget, states[1]), net.mul(keep, net.activation("TANH", new)))
    return [net.mul(show, net.activation("TANH", cell)), cell]


def _gru(net: Layers, gates: Gates, fed: Value, recurrent: Value, states: list[Value]) -> list[Value]:
    ours, theirs = gates(fed, 3), gates(recurrent, 3)
    reset, update = (net.activation("SIGMOID", net.add(ours[i], theirs[i])) for i in range(2))
    new = net.activation("TANH", net.add(ours[2], net.mul(reset, theirs[2])))
    return [net.add(new, net.mul(update, net.sub(states[0], new)))]


def _plain(kind: str, net: Layers, _: Gates, fed: Value, recurrent: Value, __: list[Value]) -> list[Value]:
    return [net.activation(kind, net.add(fed, recurrent))]


#: One step: the next states, from the products of the input and of the hidden state with their weights.
_CELLS: dict[Any, Callable[..., list[Value]]] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: partial(_plain, "TANH"),
    aten.rnn_relu.input: partial(_plain, "RELU"),
}


def _takes(node: fx.Node, x: Any, hx: Any, params: Sequence[Any], *options: Any) -> bool:
    _, _, dropout, train, _, _ = options
    states = [hx] if isinstance(hx, torch.Tensor) else hx
    alike = all(tensor.dtype == x.dtype for tensor in (*states, *params))
    fixed = all(isinstance(size, int) for weight in params for size in weight.shape)
    return alike and fixed and x.is_floating_point() and not (train and dropout)


@converter(*RECURRENT_OPS, when=_takes)
def recurrent(
    net: Layers,
    x: Value,
    hx: Any,
    params: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    initial = list(hx) if isinstance(hx, tuple | list) else [hx]
    order, directions = [1, 0, 2] if batch_first else [0, 1, 2], 1 + bidirectional
    x, count = net.permute(x, order), len(params) // (layers * directions)
    finals = []
    for layer in range(0, layers * directions, directions):
        own = [params[index * count : (index + 1) * count] for index in range(layer, layer + directions)]
        weights = [_stacked(net, alike) for alike in zip(*own)]
        first = [net.narrow(state, 0, layer, directions) for state in initial]
        *last, x = _layer(net, x, first, weights, has_biases)
        finals.append(last)
    return [net.permute(x, order), *(net.concat(states, 0) for states in zip(*finals))]


def _stacked(net: Layers, alike: Sequence[Value]) -> Value:
    """One weight or bias of each direction, as a tensor of rank 3 with the direction first."""
    if all(isinstance(weight, torch.Tensor) for weight in alike):
        return torch.stack([torch.atleast_2d(weight) for weight in alike])
    return net.concat([net.with_rank(weight, 3) for weight in alike], 0)


def _layer(
    net: Layers, x: Value, first: list[Value], weights: Sequence[Value], has_biases: bool
) -> list[Value]:
    """The last states of one layer, then its output. Both directions take their steps in the same loop."""
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias, *projection = rest if has_biases else (None, None, *rest)
    (length, batch, features), (directions, width, size) = net.shape(x), hidden_weight.shape

    def linear(value: Value, weight: Value, bias: Value = None) -> Value:
        product = net.matmul(value, weight, transpose_b=True)
        return product if bias is None else net.add(product, bias)

    def gates(value: Value, count: int) -> list[Value]:
        each = width // count
        return [net.window(value, [0, 0, i * each], [directions, batch, each], [1] * 3) for i in range(count)]

    def step(inputs: list[Value]) -> list[Value]:
        *states, fed = inputs
        from_hidden = linear(states[0], hidden_weight, hidden_bias)
        hidden, *others = _CELLS[net.node.target](net, gates, fed, from_hidden, states)
        hidden = linear(hidden, *projection) if projection else hidden
        return [hidden, *others, hidden]

    def in_step_order(value: Value) -> Value:
        """[step, direction, ...], with the second direction's steps reversed."""
        if directions == 1:
            return value
        backwards = net.narrow(net.narrow(value, 1, 1, 1), 0, net.maximum(net.sub(length, 1), 0), length, -1)
        return net.concat([net.narrow(value, 1, 0, 1), backwards], 1)

    # The input's share of all steps is one product, outside the loop.
    fed = linear(net.reshape(x, [1, net.mul(length, batch), features]), input_weight, input_bias)
    fed = net.permute(net.reshape(fed, [directions, length, batch, width]), [1, 0, 2, 3])
    *last, output = over_rows(net, step, first, [in_step_order(fed)])
    output = net.permute(in_step_order(output), [0, 2, 1, 3])
    return [*last, net.reshape(output, [length, batch, directions * size])]
