"""Writes a lowered graph by pasting templates into it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common import torch_tracing as tracing
from trtsplit.converters.lowering.templates import SYMBOLIC, Blank, Layout, Piece, Template, Templates

_INHERITED = ("stack_trace", "torch_fn", "source_fn_stack", "custom")


class Assembly:
    """Each node gets a fake tensor of its own, since whatever traces the graph again tells tensors by identity."""

    def __init__(self, templates: Templates) -> None:
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self._templates, self._fake = templates, templates.tracer.fake
        self._memory: dict[fx.Node, Any] = {}  # the meta tensors behind each node's value
        self._sizes: dict[Any, fx.Node] = {}
        self._inherited: dict[fx.Node, dict[str, Any]] = {}
        self._constants: dict[int, str] = {}
        self._metas: dict[Layout, Any] = {}

    def input(self, source: fx.Node, layout: Layout | None) -> fx.Node:
        node = self.graph.create_node("placeholder", source.target, name=source.name, type_expr=source.type)
        node.meta.update(source.meta)
        if layout is not None:
            self._memory[node] = layout.blank()
            node.meta["val"] = self._fake(self._memory[node], layout.device)
        return node

    def read_sizes(self, node: fx.Node) -> None:
        """Make an input the place where its dynamic sizes are read."""
        value = node.meta.get("val")
        if isinstance(value, SYMBOLIC):
            self._templates.symbols.append(value)
            self._sizes.setdefault(_identity(value), node)
        for dim, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if isinstance(size, torch.SymInt) and _identity(size) not in self._sizes:
                self.size(size, torch.ops.aten.sym_size.int, (node, dim), {}, None)
                self._templates.symbols.append(size)

    def weight(self, path: str, tensor: torch.Tensor, layout: Layout) -> fx.Node:
        node = self.graph.create_node("get_attr", path)
        self.attributes[path], self._memory[node] = tensor, layout.blank()
        node.meta["val"] = value = self._fake(self._memory[node], layout.device)
        if layout not in self._metas:
            self._metas[layout] = tracing.tensor_meta(value)
        node.meta["tensor_meta"] = self._metas[layout]
        return node

    def size(self, value: Any, op: Any, args: Any, kwargs: Any, source: fx.Node | None) -> Any:
        """A number if ``value`` is fixed. Otherwise the node that gives it, which is this call unless there is one."""
        if not isinstance(value, SYMBOLIC):
            return value
        key = _identity(value)
        if not key[1].free_symbols:
            return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[key[0]](key[1])
        if key not in self._sizes:
            self._sizes[key] = self.call(op, args, kwargs, source)
            self._sizes[key].meta["val"] = value
        return self._sizes[key]

    def call(
        self, op: Any, args: Any, kwargs: Any, source: fx.Node | None, name: str | None = None
    ) -> fx.Node:
        node = self.graph.create_node("call_function", op, args, kwargs, name)
        if source is not None:
            if source not in self._inherited:
                self._inherited[source] = {key: source.meta[key] for key in _INHERITED if key in source.meta}
                self._inherited[source]["from_node"] = tracing.source_record(source)
            node.meta.update(self._inherited[source])
            if "nn_module_stack" in source.meta:  # Torch-TensorRT pops from it, so each node needs its own
                node.meta["nn_module_stack"] = dict(source.meta["nn_module_stack"])
        return node

    def paste(
        self, template: Template, inputs: Sequence[fx.Node], sources: Sequence[fx.Node]
    ) -> dict[fx.Node, Any]:
        """Returns the copy of each node of ``template``. ``sources`` are the exported nodes of its steps."""
        copies: dict[fx.Node, Any] = {n: self.size(n.meta["val"], None, (), {}, None) for n in template.sizes}
        memories = {}
        for (placeholder, memory), node in zip(template.inputs, inputs):
            copies[placeholder], memories[memory] = node, self._memory[node]
        for piece in template.pieces:
            node, source = piece.node, sources[piece.step]
            arguments: Any = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            args, kwargs = arguments
            if isinstance(piece.value, SYMBOLIC):
                copies[node] = self.size(piece.value, node.target, args, kwargs, source)
                continue
            if node.op == "get_attr":
                copies[node] = self._constant(template.constants[str(node.target)])
                continue
            copies[node] = copy = self.call(node.target, args, kwargs, source, piece.name)
            self._annotate(copy, piece, sources[piece.line])
            if node.target is operator.getitem:
                memory, value = self._memory[args[0]][args[1]], args[0].meta["val"][args[1]]
            else:
                memory, value = self._value(piece.value, memories)
            self._memory[copy], copy.meta["val"] = memory, value
        return copies

    def _annotate(self, copy: fx.Node, piece: Piece, line: fx.Node) -> None:
        custom = copy.meta.get("custom")
        copy.meta.update(piece.meta)
        if "custom" in copy.meta:
            copy.meta["custom"] = {**(custom or {}), **copy.meta["custom"]}
        if "stack_trace" in line.meta:
            copy.meta["stack_trace"] = line.meta["stack_trace"]

    def _value(self, value: Any, memories: dict[Any, torch.Tensor]) -> tuple[Any, Any]:
        if isinstance(value, Blank):
            meta = value.layout.blank(memories.get(value.memory))
            memories.setdefault(value.memory, meta)
            return meta, self._fake(meta, value.layout.device)
        if isinstance(value, list):
            pairs = [self._value(item, memories) for item in value]
            return [meta for meta, _ in pairs], tuple(fake for _, fake in pairs)
        return None, value

    def _constant(self, tensor: torch.Tensor) -> fx.Node:
        path = self._constants.setdefault(id(tensor), f"_decomposed_constant{len(self._constants)}")
        return self.weight(path, tensor, self._templates.layout(tensor))


def _identity(size: Any) -> tuple[Any, Any]:
    return type(size), private.expression(size)
