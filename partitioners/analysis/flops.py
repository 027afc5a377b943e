"""FLOPs by node at the example shapes: ``torch.utils.flop_counter``'s counts, and the formulas that it lacks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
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

Sizes = Sequence[int]


# Each formula takes a call's arguments, with a shape for each tensor, and the shape of its result.


def _product(left: Sizes, *_: Any, out_shape: Sizes, **__: Any) -> int:
    return 2 * math.prod(out_shape) * left[-1]


def _added_product(_: Sizes, left: Sizes, *__: Any, out_shape: Sizes, **___: Any) -> int:
    """The product may sum over a batch too, as addbmm does."""
    return 2 * math.prod(left) * math.prod(out_shape[1:])


def _grouped_product(left: Sizes, right: Sizes, *_: Any, **__: Any) -> int:
    """An operand of two dimensions is divided among the groups, so each of its rows is used once."""
    groups = left[0] if len(left) == len(right) == 3 else 1
    return 2 * groups * left[-2] * left[-1] * right[-1]


def _convolution(_: Sizes, weight: Sizes, *__: Any, out_shape: Sizes, **___: Any) -> int:
    return 2 * math.prod(out_shape) * math.prod(weight[1:])


def _attention(query: Sizes, key: Sizes, value: Sizes, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _fourier(signal: Sizes, dims: Sizes, *_: Any, out_shape: Sizes, **__: Any) -> int:
    """The customary 5 N log2 N, and half of it where one side is real."""
    full = max(signal, out_shape, key=math.prod)
    cost = 5 * math.prod(full) * math.log2(max(math.prod(full[dim] for dim in dims), 1))
    return round(cost if list(signal) == list(out_shape) else cost / 2)


_OPS: dict[Callable[..., int], str] = {
    _product: "aten.mv aten.dot aten.vdot aten._int_mm aten._weight_int8pack_mm aten._weight_int4pack_mm "
    "aten._weight_int4pack_mm_for_cpu aten._cdist_forward",
    _added_product: "aten.addmv aten.addbmm aten._addmm_activation",
    _grouped_product: "aten._grouped_mm aten._scaled_grouped_mm transformers.grouped_mm_fallback",
    _convolution: "tensorrt.conv_asym_pad torchvision.deform_conv2d",
    _attention: "aten._scaled_dot_product_flash_attention_for_cpu higher_order.flex_attention "
    "aten._scaled_dot_product_fused_attention_overrideable",
    _fourier: "aten._fft_r2c aten._fft_c2r aten._fft_c2c",
}
_FORMULAS = {name: formula for formula, names in _OPS.items() for name in names.split()}


def count_flops(reading: Reading) -> dict[int, int]:
    """The rows that do matrix products, convolutions, attention or Fourier transforms. Others have no formula."""
    counted: dict[int, int] = {}
    countable: dict[int, bool] = {}
    known: dict[Any, int] = {}

    def describe(used: fx.Node) -> Any:
        value = reading.values[reading.row[used]]
        if isinstance(value, torch.Tensor):
            return _Shape([values.example_size(size) for size in value.shape], value.dtype)
        if isinstance(value, torch.nn.Module):
            return None
        return values.example_size(value) if isinstance(value, torch.SymInt) else value

    for row, (node, traits) in enumerate(zip(reading.nodes, reading.traits)):
        op = node.target
        if traits is None or node.op != "call_function" or reading.table.roles[row] not in PLACED:
            continue
        if traits.special and (work := _of_many_ops(reading.gm, node)):
            counted[row] = work
            continue
        if id(op) not in countable:
            countable[id(op)] = traits.name in _FORMULAS or traits.packet in _FORMULAS
            if isinstance(op, private.OpOverload):
                composite = not (traits.view or traits.pointwise) and private.is_composite(op)
                countable[id(op)] |= op.overloadpacket in flop_registry or composite
        if countable[id(op)]:
            arguments = fx.map_arg((node.args, node.kwargs), describe)
            key = (id(op), repr(arguments))
            if key not in known:
                formula = _FORMULAS.get(traits.name) or _FORMULAS.get(traits.packet)
                known[key] = (
                    _apply(formula, arguments, describe(node)) if formula else _measure(op, arguments)
                )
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


def _apply(formula: Callable[..., int], arguments: Any, result: Any) -> int:
    def sizes(item: Any) -> Any:
        return item.sizes if isinstance(item, _Shape) else item

    args, kwargs = fx.node.map_aggregate(arguments, sizes)
    try:
        return formula(*args, **kwargs, out_shape=sizes(result))
    except (TypeError, IndexError):  # a shape isn't recorded, or a tensor is passed by keyword
        return 0


def _measure(op: Any, arguments: Any) -> int:
    def empty(item: Any) -> Any:
        return torch.empty(item.sizes, dtype=item.dtype, device="meta") if isinstance(item, _Shape) else item

    aten = torch.ops.aten
    # What matmul, linear and cdist may turn into.
    parts = {part: _FORMULAS[str(part)] for part in (aten.mv, aten.dot, aten.addmv, aten._cdist_forward)}
    try:
        with private.real_tensors():
            args, kwargs = fx.node.map_aggregate(arguments, empty)
            with FlopCounterMode(display=False, custom_mapping=parts) as counter:
                op(*args, **kwargs)
    except Exception:  # an op with no meta kernel has no count; that must not stop a compile
        return 0
    return int(counter.get_total_flops())
