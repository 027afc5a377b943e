"""Turns the counters of control flow from Python integers into tensors, which can stay inside an engine.

A counter is an integer that a while_loop carries or that ``item()`` reads from a tensor, or a comparison
of integers. Where only PyTorch can use one, it is still read with ``item()``.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtsplit.common import torch_private as private
from trtsplit.partitioners.analysis import bodies

aten = torch.ops.aten
ITEM = aten._local_scalar_dense.default

#: Each function of two integers: its op, and the function that gives the same with the two swapped.
_ARITHMETIC: dict[Any, tuple[Any, Any]] = {
    operator.add: (aten.add, operator.add),
    operator.mul: (aten.mul, operator.mul),
    operator.sub: (aten.sub, None),
    operator.mod: (aten.remainder, None),
    operator.floordiv: (aten.floor_divide, None),
    operator.eq: (aten.eq, operator.eq),
    operator.ne: (aten.ne, operator.ne),
    operator.lt: (aten.lt, operator.gt),
    operator.gt: (aten.gt, operator.lt),
    operator.le: (aten.le, operator.ge),
    operator.ge: (aten.ge, operator.le),
}
_LOGIC: dict[Any, Any] = {operator.and_: aten.logical_and.default, operator.or_: aten.logical_or.default}
_PACKETS = {packet for packet, _ in _ARITHMETIC.values()} - {aten.floor_divide} | {aten.div}


def _value(item: Any) -> Any:
    return item.meta.get("val") if isinstance(item, fx.Node) else item


def _is_integer(item: Any) -> bool:
    return type(_value(item)) in (int, torch.SymInt)


def _tensors(gm: fx.GraphModule) -> list[torch.Tensor]:
    return [value for node in gm.graph.nodes if isinstance(value := _value(node), torch.Tensor)]


class _Writer:
    """Adds calls before the node ``place``, each with its source line and a value of its own."""

    def __init__(self, place: fx.Node, mode: Any) -> None:
        self.place, self.mode = place, mode

    def __call__(self, op: Any, *args: Any, known: Any = None, **kwargs: Any) -> fx.Node:
        graph = self.place.graph
        with graph.inserting_before(self.place):
            node = graph.call_function(op, args, kwargs)
        node.meta.update({key: self.place.meta[key] for key in _SOURCES if key in self.place.meta})
        with self.mode:
            node.meta["val"] = op(*fx.map_arg(args, _value), **kwargs) if known is None else known
        return node

    def to(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if _value(node).dtype == dtype else self(aten._to_copy.default, node, dtype=dtype)

    def reshape(self, node: fx.Node, shape: list[int]) -> fx.Node:
        return node if _value(node).ndim == len(shape) == 0 else self(aten._reshape_copy.default, node, shape)


_SOURCES = ("stack_trace", "nn_module_stack")


def carry_as_tensors(gm: fx.GraphModule, loop: fx.Node) -> None:
    """Let ``loop``, if it is a while_loop, carry a tensor for each integer. Changes its bodies."""
    inner = bodies.bodies_of(gm, loop)
    tensors = _tensors(gm)
    if "condition" not in inner or (mode := private.fake_mode_of(tensors)) is None:
        return
    carried: list[Any] = list(loop.args[2])  # type: ignore[arg-type]
    results, values = bodies.results_of(inner["body"]), list(loop.meta["val"])
    output, like = inner["body"].graph.output_node(), {"dtype": torch.int64, "device": tensors[0].device}
    for position in [i for i, item in enumerate(carried) if _is_integer(item)]:
        carried[position] = _Writer(loop, mode)(aten.scalar_tensor.default, carried[position], **like)
        results[position] = _Writer(output, mode)(aten.scalar_tensor.default, results[position], **like)
        values[position] = _value(carried[position])
        output.args = (tuple(results),)
        inputs = [body.graph.find_nodes(op="placeholder") for body in inner.values()]
        readers = [(found[position], found[-1].next) for found in inputs]
        readers += [(user, user.next) for user in loop.users if user.args[1:] == (position,)]
        for node, place in readers:
            users, integer = list(node.users), _value(node)
            with mode:
                node.meta["val"] = torch.empty((), **like)  # type: ignore[call-overload]
            item = _Writer(place, mode)(ITEM, node, known=integer)
            for user in users:
                user.replace_input_with(node, item)
        results = bodies.results_of(inner["body"])
    goes_on, output = bodies.results_of(inner["condition"])[0], inner["condition"].graph.output_node()
    if isinstance(_value(goes_on), torch.SymBool):
        output.args = (
            _Writer(output, mode)(aten.scalar_tensor.default, goes_on, **like | {"dtype": torch.bool}),
        )
    loop.update_arg(2, tuple(carried))
    loop.meta["val"] = tuple(values)


def use_tensors(gm: fx.GraphModule) -> None:
    """Give each call that can take a counter as a tensor that tensor. Leaves unread nodes behind."""
    counters: set[fx.Node] = set()
    twins: dict[fx.Node, fx.Node] = {}
    tensors = _tensors(gm)
    mode = private.fake_mode_of(tensors)

    def is_counter(item: Any) -> bool:
        return isinstance(item, fx.Node) and item in counters

    def twin(item: Any) -> Any:
        if is_counter(item) and item not in twins:
            write, args = _Writer(item, mode), [twin(arg) for arg in item.args]
            swaps = _ARITHMETIC.get(item.target, (None, None))[1] and not all(map(_is_integer, args))
            if _is_integer(args[0]) and not swaps:
                args[0] = write(
                    aten.scalar_tensor.default, args[0], dtype=torch.int64, device=tensors[0].device
                )
            twins[item] = _as_tensor(write, item, args)
        return twins[item] if is_counter(item) else item

    for node in list(gm.graph.nodes) if mode else ():
        found = [is_counter(arg) for arg in node.args]
        if node.target is ITEM and type(_value(node)) in (torch.SymInt, torch.SymBool):
            counters.add(node)
        elif node.target in _ARITHMETIC and isinstance(_value(node), torch.SymBool):
            if all(map(_is_integer, node.args)):  # of two sizes, too
                counters.add(node)
        elif node.op != "call_function" or not any(found):
            continue
        elif node.target in _ARITHMETIC or node.target is operator.neg:
            if all(map(_is_integer, node.args)):
                counters.add(node)
        elif node.target in _LOGIC:
            if all(found) and isinstance(_value(node), torch.SymBool):
                counters.add(node)
        elif "true" in bodies.readers_of(node):
            node.update_arg(0, twin(node.args[0]))
        elif (new := _rewritten(_Writer(node, mode), node, found, twin)) is not None:
            node.replace_all_uses_with(new)
            gm.graph.erase_node(node)


def _as_tensor(write: _Writer, node: fx.Node, args: list[Any]) -> fx.Node:
    """The tensor of rank 0 that holds the counter ``node``, whose arguments are ``args`` as tensors."""
    if node.target is ITEM:
        return write.to(write.reshape(args[0], []), torch.int64 if _is_integer(node) else torch.bool)
    if node.target in _LOGIC:
        return write(_LOGIC[node.target], *args)
    if node.target is operator.neg:
        return write(aten.neg.default, *args)
    packet, swapped = _ARITHMETIC[node.target]
    if _is_integer(args[0]):
        packet, args = _ARITHMETIC[swapped][0], args[::-1]
    if packet is aten.floor_divide:
        return write(aten.div.Tensor_mode, *args, rounding_mode="floor")
    takes_numbers = packet in (aten.add, aten.sub, aten.mul)
    return write(packet.Scalar if _is_integer(args[1]) and not takes_numbers else packet.Tensor, *args)


def _rewritten(write: _Writer, node: fx.Node, found: list[bool], twin: Any) -> fx.Node | None:
    """``node`` with tensors for its counters, which are the arguments marked in ``found``; or None."""
    op, result = node.target, _value(node)
    args: Any = node.args
    if op is aten.scalar_tensor.default and result.device == _value(twin(args[0])).device:
        same = result.dtype == _value(twin(args[0])).dtype and args[0].target is ITEM
        return write(aten.clone.default, twin(args[0])) if same else write.to(twin(args[0]), result.dtype)
    if getattr(op, "overloadpacket", None) in _PACKETS and found == [False, True] and not node.kwargs:
        # Beside an integer tensor of rank 0, a tensor would decide the dtype where a number doesn't.
        new = write(op.overloadpacket.Tensor, args[0], twin(args[1]))  # type: ignore[union-attr]
        return new if _value(new).dtype == result.dtype else None
    if op is aten.select.int and found == [False, False, True]:
        index = write.reshape(_from_start(write, args[0], args[1], twin(args[2]))[0], [1])
        return write(aten.squeeze.dim, write(aten.index_select.default, args[0], args[1], index), args[1])
    if op is aten.select_scatter.default and found == [False, False, False, True]:
        row = write(aten.unsqueeze.default, args[1], args[2] % result.ndim)
    elif op is aten.slice_scatter.default and found[3:4] == [True] and args[5:] in ((), (1,)):
        row = args[1]
    else:
        return None
    if not statically_known_true(_value(row).shape[args[2]] == 1):
        return None
    index, size = _from_start(write, args[0], args[2], twin(args[3]))
    places = write(aten.arange.start_step, 0, size, 1, dtype=torch.int64, device=result.device)
    shape = [-1 if dim == args[2] % result.ndim else 1 for dim in range(result.ndim)]
    here = write.reshape(write(aten.eq.Tensor, places, index), shape)
    return write(aten.where.self, here, write.to(row, result.dtype), args[0])


def _from_start(write: _Writer, x: fx.Node, dim: int, index: fx.Node) -> tuple[fx.Node, Any]:
    """``index``, which may count from the end, as one that doesn't; and the size of ``x`` along ``dim``."""
    size = _value(x).shape[dim]
    if not isinstance(size, int):
        size = write(aten.sym_size.int, x, dim % _value(x).ndim)
    behind = write.to(write(aten.lt.Scalar, index, 0), torch.int64)
    return write(aten.add.Tensor, index, write(aten.mul.Tensor, behind, size)), size
