"""FLOPs by node, as ``torch.utils.flop_counter`` counts them at the example shapes."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from trtsplit.common import torch_private as private
from trtsplit.partitioners.analysis import bodies, recurrent, values
from trtsplit.partitioners.analysis.reader import Support, read
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import PLACED


def count_flops(reading: Reading) -> dict[int, int]:
    """The rows that do matrix products, convolutions or attention. Other ops have no formula."""
    counted: dict[int, int] = {}
    countable: dict[int, bool] = {}
    known: dict[Any, int] = {}

    def describe(used: fx.Node) -> Any:
        value = reading.values[reading.row[used]]
        if isinstance(value, torch.Tensor):
            return _Shape([values.example_size(size) for size in value.shape], value.dtype)
        return values.example_size(value) if isinstance(value, torch.SymInt) else value

    for row, (node, traits) in enumerate(zip(reading.nodes, reading.traits)):
        op = node.target
        if traits is None or reading.table.roles[row] not in PLACED:
            continue
        if traits.special and (work := _of_many_ops(reading.gm, node)):
            counted[row] = work
        if row in counted or not isinstance(op, private.OpOverload):
            continue
        if id(op) not in countable:
            composite = not (traits.view or traits.pointwise) and private.is_composite(op)
            countable[id(op)] = op.overloadpacket in flop_registry or composite
        if countable[id(op)]:
            arguments = fx.map_arg((node.args, node.kwargs), describe)
            key = (id(op), repr(arguments))
            if key not in known:
                known[key] = _measure(op, arguments)
            if known[key]:
                counted[row] = known[key]
    return counted


def _of_many_ops(gm: fx.GraphModule, node: fx.Node) -> int:
    """The FLOPs of a recurrent layer, or of the bodies of a cond or a loop."""
    if node.target in recurrent.RECURRENT_OPS:
        return recurrent.work(node)[1]
    inner = [count_flops(read(body, Support(), Options())) for body in bodies.bodies_of(gm, node).values()]
    return sum(sum(flops.values()) for flops in inner) * bodies.runs_of(node)[0] if inner else 0


class _Shape:
    def __init__(self, sizes: list[int], dtype: torch.dtype) -> None:
        self.sizes, self.dtype = sizes, dtype

    def __repr__(self) -> str:
        return f"{self.dtype}{self.sizes}"


def _measure(op: Any, arguments: Any) -> int:
    def empty(item: Any) -> Any:
        return torch.empty(item.sizes, dtype=item.dtype, device="meta") if isinstance(item, _Shape) else item

    try:
        with private.real_tensors():
            args, kwargs = fx.node.map_aggregate(arguments, empty)
            with FlopCounterMode(display=False) as counter:
                op(*args, **kwargs)
    except Exception:  # an op with no meta kernel has no count; that must not stop a compile
        return 0
    return int(counter.get_total_flops())
