"""A graph from ``torch.compile``, made into a module that exports.

Such a graph takes weights, sizes and Python floats as inputs, and its caller relies on which outputs
share memory. Here weights become attributes, sizes are read from tensors, floats are fixed, and views
that must stay views are left to a tail that PyTorch runs.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import Dim

from trtsplit.common import torch_dynamo
from trtsplit.common import torch_private as private

#: A size with no upper bound gets this many times the example's, and at least the second number.
_HEADROOM, _LEAST_MAX = 4, 64

#: A result's device and, if views are taken of it, its dimensions in their order in memory.
Layout = tuple[torch.device, list[int] | None]


def _value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _memory(node: fx.Node) -> int | None:
    return private.storage_id(_value(node)) if isinstance(_value(node), torch.Tensor) else None


class Traced:
    """What is known of one graph, whatever its weights. Inputs are named by position."""

    def __init__(self, gm: fx.GraphModule) -> None:
        self.gm = gm
        self.inputs = inputs = gm.graph.find_nodes(op="placeholder")
        tensors = [i for i, node in enumerate(inputs) if isinstance(_value(node), torch.Tensor)]
        #: Python floats, which come as tensors that are only unwrapped.
        self.floats = [i for i in tensors if _is_wrapped_float(inputs[i])]
        #: Parameters and buffers that the graph doesn't plainly write.
        self.weights = [
            i
            for i in tensors
            if torch_dynamo.is_module_state(inputs[i])
            and not private.is_symbolic(_value(inputs[i]))
            and not any(_writes(user, inputs[i]) for user in inputs[i].users)
        ]
        dims: dict[Any, tuple[int, int]] = {}
        for i in tensors:
            for dim, size in enumerate(_value(inputs[i]).shape):
                if isinstance(size, torch.SymInt):
                    dims.setdefault(private.expression(size), (i, dim))
        self._sizes = {
            i: dims[private.expression(_value(node))]
            for i, node in enumerate(inputs)
            if isinstance(_value(node), torch.SymInt) and private.expression(_value(node)) in dims
        }
        switches = gm.graph.find_nodes(op="call_function", target=torch_dynamo.SET_GRAD)
        #: The grad mode that the graph leaves behind, if it sets one.
        self.grad_mode = bool(switches[-1].args[0]) if switches else None
        self._tail, self._results = self._cut_tail()
        given = self._tail.graph.find_nodes(op="placeholder")[len(inputs) :]
        self._layouts = [
            _layout(_value(node), viewed=any(user.op != "output" for user in copy.users))
            for node, copy in zip(self._results, given)
        ]

    def outputs(self, args: Sequence[Any], results: Sequence[Any]) -> Any:
        """The graph's outputs, from its inputs and from the results of ``module``."""
        return self._tail(*args, *map(_laid_out, results, self._layouts))

    def passed(self, constant: Collection[int]) -> list[int]:
        """The inputs that the module takes, if those in ``constant`` are its attributes."""
        fixed = {*constant, *self.floats, *self._sizes}
        needed = {i for i, _ in self._sizes.values()}
        return [i for i, node in enumerate(self.inputs) if i not in fixed and (node.users or i in needed)]

    def module(
        self, args: Sequence[Any], constant: Collection[int], autocast: Sequence[tuple[str, torch.dtype]]
    ) -> fx.GraphModule:
        """Takes the inputs that ``passed`` lists, and gives what ``outputs`` needs."""
        graph, attributes = fx.Graph(), {}
        copies: dict[fx.Node, Any] = {
            self.inputs[i]: graph.placeholder(self.inputs[i].name) for i in self.passed(constant)
        }
        for i in constant:
            attributes[self.inputs[i].name] = args[i]
            copies[self.inputs[i]] = graph.get_attr(self.inputs[i].name)
        for i, (source, dim) in self._sizes.items():
            copies[self.inputs[i]] = graph.call_method("size", (copies[self.inputs[source]], dim))
        for i in self.floats:
            copies.update(dict.fromkeys(self.inputs[i].users, args[i].item()))
        regions = [graph.call_function(torch_dynamo.ENTER_AUTOCAST, (*mode, True, None)) for mode in autocast]
        for node in self.gm.graph.nodes:
            if (
                node.op not in ("placeholder", "output")
                and node not in copies
                and node.target is not torch_dynamo.SET_GRAD
            ):
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta.pop("example_value", None)
                if node.op in ("get_attr", "call_module"):
                    attributes[node.target] = operator.attrgetter(node.target)(self.gm)
        for region in reversed(regions):
            graph.call_function(torch_dynamo.EXIT_AUTOCAST, (region,))
        graph.output([copies[node] for node in self._results])
        return private.new_module(graph, attributes, lazy=False).eval()

    def dynamic_shapes(self, args: Sequence[Any], constant: Collection[int]) -> list[Any]:
        def hint(size: Any, example: int) -> Any:
            if not isinstance(size, torch.SymInt) or example < 2:
                return Dim.STATIC
            low, high = private.bounds(size)
            return Dim.AUTO(min=max(low or 2, 2), max=high or max(_HEADROOM * example, _LEAST_MAX))

        return [
            list(map(hint, _value(self.inputs[i]).shape, args[i].shape))
            if isinstance(args[i], torch.Tensor)
            else hint(_value(self.inputs[i]), args[i])
            if isinstance(_value(self.inputs[i]), torch.SymInt)
            else None
            for i in self.passed(constant)
        ]

    def _cut_tail(self) -> tuple[fx.GraphModule, list[fx.Node]]:
        """The graph that makes the outputs from the inputs and from the results of the nodes listed."""
        output = self.gm.graph.output_node()
        owners = Counter(map(_memory, {*self.inputs, *output.all_input_nodes}))
        shared = {memory for memory, count in owners.items() if count > 1 and memory is not None}
        first: dict[int, fx.Node] = {}  # an op in place gives the very tensor that it took
        for node in self.gm.graph.nodes:
            if _memory(node) is not None:
                first.setdefault(id(_value(node)), node)
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in self.inputs}
        inputs_end = graph.call_function(tuple)  # a marker, before which further inputs go
        results: list[fx.Node] = []

        def make(node: fx.Node) -> fx.Node:
            node = first.get(id(_value(node)), node)
            if node not in copies:
                sources = node.all_input_nodes
                picks = node.target is operator.getitem and isinstance(_value(sources[0]), tuple | list)
                memories = {_memory(node)} | {_memory(user) for user in node.users if _memory(node) is None}
                reads = sources[0].all_input_nodes if picks else sources
                if any(_memory(used) in memories & shared for used in reads):
                    copies[node] = graph.node_copy(node, make)
                else:
                    results.append(node)
                    with graph.inserting_before(inputs_end):
                        copies[node] = graph.placeholder(f"result_{len(results)}")
            return copies[node]

        graph.output(fx.map_arg(output.args[0], make))
        graph.erase_node(inputs_end)
        return private.new_module(graph, {}, lazy=False), results


def _layout(value: Any, viewed: bool) -> Layout | None:
    if not isinstance(value, torch.Tensor):
        return None
    strides = (
        [private.hint(n) if isinstance(n, torch.SymInt) else n for n in value.stride()] if viewed else []
    )
    if not strides or None in strides:
        return value.device, None
    return value.device, sorted(range(value.ndim), key=lambda dim: -(strides[dim] or 0))


def _laid_out(result: Any, layout: Layout | None) -> Any:
    """An engine's result is contiguous and on the GPU, whatever eager's would be."""
    if layout is None:
        return result
    result, order = result.to(layout[0]), layout[1]
    if order is None or result.permute(order).is_contiguous():
        return result
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)


def _writes(call: fx.Node, tensor: fx.Node) -> bool:
    name = getattr(call.target, "__name__", str(call.target))
    in_place = name in ("setitem", "iadd", "isub", "imul", "itruediv") or (
        name[-1:] == "_" and name[-2:] != "__"
    )
    return in_place and call.args[:1] == (tensor,)


def _is_wrapped_float(node: fx.Node) -> bool:
    value = _value(node)
    unwrapped = bool(node.users) and all(user.target == "item" for user in node.users)
    return value.ndim == 0 and value.dtype == torch.float64 and value.device.type == "cpu" and unwrapped
