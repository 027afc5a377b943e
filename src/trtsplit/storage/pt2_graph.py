"""Writes the one flat graph of a ``.pt2``: plain ops, each with a fake value, and every weight as an input."""

from __future__ import annotations

import contextlib
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.cache_ops import WRITE_AT, WRITE_RUN
from trtsplit.common.torch_archive import Shapes
from trtsplit.common.torch_tracing import MODE_WRAPPERS
from trtsplit.converters.lowering.recurrent import for_shapes
from trtsplit.errors import FolderError, summary
from trtsplit.partitioners.plan_records import PlanNode
from trtsplit.runtime.devices import Mover

log = logging.getLogger("trtsplit")
aten, higher_order = torch.ops.aten, torch.ops.higher_order
CPU = torch.device("cpu")
_LOOPS_AND_BRANCHES = (higher_order.cond, higher_order.while_loop, higher_order.scan, higher_order.map_impl)


def value_of(item: Any) -> Any:
    """``item``, with each node's fake value in its place."""
    return fx.map_arg(item, lambda node: node.meta["val"])


class Writer:
    """Appends to one graph. ``known`` are the Plan's nodes, for the shapes that can't be worked out again."""

    def __init__(self, shapes: Shapes, mover: Mover, known: Mapping[str, PlanNode]) -> None:
        self.shapes, self.mover, self.known, self.device = shapes, mover, known, mover.device
        self.graph = fx.Graph()
        #: The input that stands for each weight, with the weight's name and the weight.
        self.weights: dict[fx.Node, tuple[str, torch.Tensor]] = {}
        self._held: dict[int, fx.Node] = {}
        self._bodies: dict[str, fx.GraphModule] = {}

    def input(self, name: str, value: Any, first: bool = False) -> fx.Node:
        with self.graph.inserting_before(None) if first else contextlib.nullcontext():
            node = self.graph.placeholder(name)
        node.target, node.meta["val"] = node.name, value
        return node

    def weight(self, path: str, tensor: torch.Tensor) -> fx.Node:
        if id(tensor) not in self._held:
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
                raise FolderError(f"its weight {path} is a {tensor.layout} {type(tensor).__name__}.")
            value = self.shapes.moved(tensor, CPU if path in self.mover.on_cpu.weights else self.device)
            node = self._held[id(tensor)] = self.input(f"b_{len(self.weights)}", value, first=True)
            self.weights[node] = (path, tensor)
        return self._held[id(tensor)]

    def add(self, value: Any, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(op, args, kwargs)
        node.meta["val"] = value
        return node

    def call(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Arithmetic on plain numbers is done at once."""
        if not isinstance(op, private.OpOverload) and not any(isinstance(a, fx.Node) for a in args):
            return op(*args)
        with self.shapes.inferring():
            value = op(*value_of(args), **value_of(kwargs))
        return self.add(value, op, *args, **kwargs)

    def size(self, tensor: fx.Node, dim: int) -> fx.Node:
        return self.call(aten.sym_size.int, tensor, dim)

    def require(self, message: str, *conditions: Any) -> None:
        """Make a call fail with ``message`` unless all ``conditions`` hold."""
        for condition in conditions:
            if condition is not True:
                self.add(None, aten._assert_scalar.default, condition, message)

    def require_within(self, message: str, number: Any, least: int, most: int) -> None:
        self.require(message, self.call(operator.ge, number, least), self.call(operator.le, number, most))

    def to(self, item: Any, device: torch.device) -> Any:
        """``item``, with each of its tensors on ``device``."""
        if isinstance(item, list | tuple):
            return type(item)(self.to(part, device) for part in item)
        value = item.meta["val"] if isinstance(item, fx.Node) else None
        if isinstance(value, list | tuple):
            parts = [x if x is None else self.call(operator.getitem, item, i) for i, x in enumerate(value)]
            return self.to(parts, device)
        if isinstance(value, torch.Tensor) and value.device != device:
            return self.call(aten._to_copy.default, item, device=device)
        return item

    def paste(
        self,
        gm: fx.GraphModule,
        inputs: Sequence[Any],
        engines: Mapping[str, Callable[..., Any]] | None = None,
    ) -> Any:
        """Write the calls of ``gm`` and of its children, and give its results. ``engines`` write their own."""
        copies = dict(zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self.copy(gm, (node for node in gm.graph.nodes if node.op != "output"), copies, engines)
        return fx.map_arg(gm.graph.output_node().args[0], copies.__getitem__)

    def copy(
        self,
        gm: fx.GraphModule,
        nodes: Iterable[fx.Node],
        copies: dict[fx.Node, Any],
        engines: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        """Write those of ``gm``'s ``nodes`` that aren't in ``copies``, and put them there."""
        for node in nodes:
            if node in copies:
                continue
            arguments: Any = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            args, kwargs = fx.node.map_aggregate(arguments, self._at_home)
            if node.op == "call_function" and node.target not in private.MODE_SWITCHES:
                copies[node] = self._function(node, args, kwargs)
                continue
            path = str(node.target)
            found = private.fetch(gm, path) if node.op in ("get_attr", "call_module") else None
            if engines and path in engines:
                copies[node] = engines[path](*args)
            elif isinstance(found, torch.Tensor):
                copies[node] = self.weight(path, found)
            elif isinstance(found, fx.GraphModule):
                copies[node] = found if node.op == "get_attr" else self.paste(found, args)
            else:
                raise FolderError(f"its graph uses {path}, which that format can't hold.")

    def finish(self, results: Any) -> fx.GraphModule:
        self.graph.output(results)
        return fx.GraphModule(self._bodies, self.graph)

    def stated(self, name: str) -> torch.Tensor | None:
        """A fake tensor of the shape that the Plan gives a node, with a new symbol for each dynamic size."""
        node = self.known.get(name)
        if node is None or node.shape is None:
            return None
        sizes = [size if isinstance(size, int) else self.shapes.unknown() for size in node.shape]
        return self.shapes.empty(sizes, getattr(torch, node.dtype), self.device)

    def _at_home(self, item: Any) -> Any:
        return self.device if self.mover.traced_on_cpu and isinstance(item, torch.device) else item

    def _function(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op = node.target
        if op is operator.getitem and not isinstance(args[0], fx.Node):
            return args[0][args[1]]
        if op is WRITE_AT or op is WRITE_RUN:
            return self._cache_write(op, *args)
        if op is aten._assert_scalar.default:
            self.shapes.assume(value_of(args[0]))
            return self.add(None, op, *args, **kwargs)
        if any(isinstance(arg, fx.GraphModule) for arg in args):
            args = self._with_bodies(op, list(args))
        ops = [x for x in (op, *args[:2]) if isinstance(x, private.OpOverload)]
        if ops and self.mover.needs_cpu(ops[0]):
            return self._on_cpu(node, args, kwargs)
        return self.add(self._infer(node, args, kwargs), op, *args, **kwargs)

    def _infer(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op = for_shapes(node.target)

        def value(used: fx.Node) -> Any:
            return self._bodies[str(used.target)] if used.op == "get_attr" else used.meta["val"]

        args, kwargs = fx.map_arg((args, kwargs), value)
        try:
            try:
                with self.shapes.inferring():
                    return op(*args, **kwargs)
            except (RuntimeError, AssertionError):  # a few ops ask the GPU even for fake tensors
                args, kwargs = self.shapes.moved((args, dict(kwargs)), CPU)
                with self.shapes.inferring():
                    return self.shapes.moved(op(*args, **kwargs), self.device)
        except Exception as error:
            log.debug("The shape of %s is taken from the Plan:", node.name, exc_info=True)
            if (stated := self.stated(node.name)) is None:
                raise FolderError(f"the shape of {node.name} can't be found ({summary(error)}).") from error
            return stated

    def _cache_write(self, op: Any, cache: fx.Node, values: fx.Node, dim: int, *where: Any) -> fx.Node:
        if op is WRITE_RUN:
            self.call(aten.copy_.default, self.call(aten.narrow.default, cache, dim, *where), values)
        elif where[1]:
            self.add(value_of(cache), aten.index_put_.default, cache, [*[None] * dim, where[0]], values)
        else:
            self.add(value_of(cache), aten.index_copy_.default, cache, dim, where[0], values)
        return cache

    def _on_cpu(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Call an op that has no CUDA kernel on copies of its tensors, and bring back its results and writes."""
        given: list[fx.Node] = []
        fx.map_arg((args, kwargs), given.append)
        moved = {used: self.to(used, CPU) for used in dict.fromkeys(given)}
        on_cpu: Any = fx.map_arg((args, kwargs), moved.__getitem__)
        result = self.add(self._infer(node, *on_cpu), node.target, *on_cpu[0], **on_cpu[1])
        if all(copy is used for used, copy in moved.items()):
            return result
        parameters = (
            private.schema(node.target).arguments if isinstance(node.target, private.OpOverload) else ()
        )
        for index, parameter in enumerate(parameters):
            if parameter.alias_info and parameter.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs.get(parameter.name)
                fx.map_arg(written, lambda used: self.call(aten.copy_.default, used, moved[used]))
        return self.to(result, self.device)

    def _with_bodies(self, op: Any, args: list[Any]) -> list[Any]:
        """The arguments of a higher-order op. Its graphs can't hold weights, so those become more operands."""
        bodies = {i: arg for i, arg in enumerate(args) if isinstance(arg, fx.GraphModule)}
        weights = {id(t): (path, t) for body in bodies.values() for path, t in _weights_in(body)}
        extra = [self.weight(*entry) for entry in weights.values()]
        if op in MODE_WRAPPERS:
            args += extra
            values = list(value_of(args[MODE_WRAPPERS[op] + 1 :]))
        elif op in _LOOPS_AND_BRANCHES:
            args[-1] = (*args[-1], *extra)
            values = self._body_inputs(op, args)
        else:
            raise FolderError(f"it calls the higher-order op {op}, which trtsplit can't write there.")
        for index, body in bodies.items():
            inner = Writer(self.shapes, self.mover, {})
            inputs = [inner.input(f"arg{i}", value) for i, value in enumerate(values)]
            own = len(inputs) - len(extra)
            inner._held = dict(zip(weights, inputs[own:]))
            name = f"body_{len(self._bodies)}"
            self._bodies[name] = inner.finish(inner.paste(body, inputs[:own]))
            args[index] = self.graph.get_attr(name)
        return args

    def _body_inputs(self, op: Any, args: list[Any]) -> list[Any]:
        def rows(tensors: Any) -> list[Any]:
            return [self.shapes.empty(t.shape[1:], t.dtype, t.device) for t in value_of(tensors)]

        first: list[Any] = []
        if op is higher_order.while_loop:
            first = [x if torch.is_tensor(x) else self.shapes.unknown(False) for x in value_of(args[2])]
        elif op is higher_order.scan:
            first = [*value_of(args[1]), *rows(args[2])]
        elif op is higher_order.map_impl:
            first = rows(args[1])
        return [*first, *value_of(args[-1])]


def _weights_in(gm: fx.GraphModule) -> Iterator[tuple[str, torch.Tensor]]:
    for node in gm.graph.nodes:
        found = private.fetch(gm, node.target) if node.op in ("get_attr", "call_module") else None
        if isinstance(found, torch.Tensor):
            yield node.target, found
        elif isinstance(found, fx.GraphModule):
            yield from _weights_in(found)
