"""The calls that ``nn.LSTM``, ``nn.GRU`` and ``nn.RNN`` make, and how much work one is."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from trtsplit.common.torch_schemas import with_defaults
from trtsplit.partitioners.analysis import values

aten = torch.ops.aten

#: All take (input, hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first).
RECURRENT_OPS = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_OPS_IN_A_STEP = 8


def work(node: fx.Node) -> tuple[int, int]:
    """The ops that a recurrent call stands for, and its FLOPs, at the example shapes."""
    args: Any = with_defaults(node.target, *fx.map_arg((node.args, node.kwargs), values.value_of))[0]
    x, _, params, _, layers, _, _, bidirectional, batch_first = args
    if not all(isinstance(value, torch.Tensor) for value in (x, *params)):
        return 1, 0
    sizes = [values.example_size(size) for size in x.shape]
    weights = sum(values.example_size(weight.numel()) for weight in params if weight.ndim == 2)
    steps = max(sizes[batch_first], 1) * layers * (1 + bidirectional)
    return _OPS_IN_A_STEP * steps, 2 * sizes[0] * sizes[1] * weights
