"""A call cut out of its graph, as a module of its own that can be converted and run."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.converters.healing import sandbox
from trtsplit.partitioners.analysis.op_traits import Traits, traits_of
from trtsplit.partitioners.analysis.recurrent import RECURRENT_OPS

#: A value for each symbol of the dynamic sizes.
Point = Mapping[Any, Any]

#: One step of a recurrent layer takes as long to evaluate as this many elements do.
_STEP = 2048

traits: Callable[[Any], Traits] = cache(traits_of)


def word_of(node: fx.Node) -> str:
    """The op's name without namespace, overload or outer underscores: "add"."""
    return traits(node.target).word.strip("_")


def is_aten(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", "") in ("aten", "prims")


@cache
def argument_names(op: Any) -> tuple[str, ...]:
    is_op = isinstance(op, private.OpOverload)
    return tuple(argument.name for argument in private.schema(op).arguments) if is_op else ()


def arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments that a call is given, by their names in the op's schema."""
    return {**dict(zip(argument_names(node.target), node.args)), **node.kwargs}


def tensor_of(item: Any) -> torch.Tensor | None:
    value = item.meta.get("val") if isinstance(item, fx.Node) else None
    return value if isinstance(value, torch.Tensor) else None


def selects(node: fx.Node) -> bool:
    """Whether ``node`` reads one of the several results of a call."""
    source: Any = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and isinstance(source.meta.get("val"), tuple | list)


def size_at(size: Any, point: Point) -> int:
    return size if isinstance(size, int) else int(private.expression(size).xreplace(point))


def shape_at(node: fx.Node, point: Point) -> list[int]:
    return [size_at(size, point) for size in node.meta["val"].shape]


def read(result: Any) -> Any:
    """Stands for the next call in the engine: validators are stricter with a call that gives an output."""
    return result


@dataclass
class Piece:
    """``call`` and the nodes that must be converted with it, which have the names of their originals."""

    graph: fx.Graph
    call: fx.Node
    constants: dict[str, torch.Tensor]

    @property
    def inputs(self) -> list[fx.Node]:
        return self.graph.find_nodes(op="placeholder")

    @property
    def results(self) -> list[fx.Node]:
        return [reader.all_input_nodes[0] for reader in self.graph.output_node().all_input_nodes]

    def tensors(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if tensor_of(node) is not None]

    def largest(self, point: Point) -> int:
        """The elements of the largest tensor that running it makes, but for those whose size depends on data."""
        counts = [1]
        for node in self.tensors():
            try:
                counts.append(math.prod(shape_at(node, point)))
            except TypeError:
                continue
        if "attention" in word_of(self.call) and is_aten(self.call):  # it holds all its scores at once
            query, key = (shape_at(node, point) for node in self.call.args[:2])  # type: ignore[arg-type]
            counts.append(math.prod(query[:-1]) * key[-2])
        if self.call.target in RECURRENT_OPS:
            steps = shape_at(self.call.all_input_nodes[0], point)[arguments(self.call)["batch_first"]]
            counts.append(steps * _STEP)
        return max(counts)

    def run(self, inputs: Sequence[Any], device: torch.device, widen: bool = False) -> dict[fx.Node, Any]:
        """Each node's value in PyTorch. With ``widen``, float32 takes the place of the 16-bit floats."""

        def adapted(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                return item.to(device, adapted(item.dtype), copy=writes)
            if widen and (item is torch.float16 or item is torch.bfloat16):
                return torch.float32
            return device if isinstance(item, torch.device) else item

        writes = any(sandbox.mutates(node.target) for node in self.graph.nodes)
        values = dict(zip(self.inputs, map(adapted, inputs)))
        for node in self.graph.nodes:
            if node.op == "get_attr":
                values[node] = adapted(self.constants[node.name])
            elif node.op == "call_function":
                args, kwargs = fx.node.map_aggregate(
                    (node.args, node.kwargs), lambda x: values[x] if isinstance(x, fx.Node) else adapted(x)
                )
                values[node] = node.target(*args, **kwargs)
        return values


def cut(
    call: fx.Node,
    along: Collection[fx.Node],
    constant: Callable[[fx.Node], torch.Tensor | None],
    reads_size: Callable[[fx.Node], bool],
) -> Piece:
    """``call`` with the producers in ``along``. Whatever else they read is an input or a constant.

    ``constant`` gives a constant's value, or None where the caller will fill in another. A size for which
    ``reads_size`` holds is read from an input, as the engine does.
    """
    writer = private.GraphWriter()
    copies: dict[fx.Node, fx.Node] = {}
    constants: dict[str, torch.Tensor] = {}
    inside: dict[fx.Node, None] = {}
    outside: dict[fx.Node, None] = {}

    def visit(node: fx.Node) -> None:
        if node in inside:
            return
        for used in node.all_input_nodes:
            if used in along or (selects(used) and used.args[0] in along):
                visit(used)
            else:
                outside[used] = None
        inside[node] = None
        inside.update((user, None) for user in node.users if selects(user))

    def source(name: str, op: str, value: Any) -> fx.Node:
        node = writer.add(name, op, name, (), {})
        sandbox.annotate(node, value)
        return node

    visit(call)
    sizes = [node for node in outside if reads_size(node)]
    for node in outside:
        if node.op == "get_attr":
            copies[node] = source(node.name, "get_attr", node.meta["val"])
            if (value := constant(node)) is not None:
                constants[node.name] = value
        elif node not in sizes:
            copies[node] = source(node.name, "placeholder", node.meta["val"])
    for node in sizes:
        size = node.meta["val"]
        place = _holder(writer.graph, size)
        if place is None:
            like = node.all_input_nodes[0].meta["val"]
            with sandbox.faking(like):
                place = (
                    source(f"{node.name}_holder", "placeholder", torch.empty([size], device=like.device)),
                    0,
                )
        copies[node] = writer.add(node.name, "call_function", torch.ops.aten.sym_size.int, place, {})
        copies[node].meta["val"] = size
    for node in inside:
        copies[node] = writer.copy(node, copies.__getitem__)
        copies[node].meta.pop("nn_module_stack", None)  # converters take entries out of it
    items = [user for user in call.users if selects(user)] or [call]
    results: tuple[fx.Node, ...] = ()
    for item in (copies[item] for item in items if tensor_of(item) is not None):
        results += (writer.add(writer.unused_name(f"{item.name}_read"), "call_function", read, (item,), {}),)
        results[-1].meta["val"] = item.meta["val"]
    writer.add(writer.unused_name("output"), "output", "output", (results,), {})
    return Piece(writer.graph, copies[call], constants)


def _holder(graph: fx.Graph, size: Any) -> tuple[fx.Node, int] | None:
    """An input of ``graph`` that has ``size``, and in which dimension."""
    for node in graph.find_nodes(op="placeholder"):
        for dim, own in enumerate(getattr(tensor_of(node), "shape", ())):
            if type(own) is type(size) and str(own) == str(size):
                return node, dim
    return None
