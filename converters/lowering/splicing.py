"""Decomposes a program by tracing each distinct call once, where torch would trace every call.

The result has no writes but those at its end, to buffers and inputs. To get there, each tensor is known
as a view of some *memory*. A write gives that memory a new value, and a view of it that is read afterwards
is taken again from the new value.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from trtsplit.common import torch_private as private
from trtsplit.common import torch_tracing as tracing
from trtsplit.converters.lowering.assembly import Assembly
from trtsplit.converters.lowering.templates import (
    SYMBOLIC,
    Declined,
    Layout,
    Output,
    Slot,
    Step,
    Template,
    Templates,
    has_effect,
)
from trtsplit.partitioners.analysis.op_traits import TraitsCache, draws, written
from trtsplit.partitioners.analysis.strides import MAY_COPY

aten = torch.ops.aten
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_CHECKS = (aten._assert_tensor_metadata.default, aten._assert_scalar.default)
_DROPOUTS = [
    f"aten.{kind}dropout{end}" for kind in ("", "feature_", "alpha_", "feature_alpha_") for end in ("", "_")
]
_SAME_TENSOR = (aten.detach_.default, aten.detach.default)


def decompose(program: ExportedProgram, table: Mapping[Any, Any]) -> fx.GraphModule:
    """What ``program.run_decompositions(table).module()`` computes. Raises Declined if it can't be sure."""
    writes = _survey(program)
    with tracing.tracer(program, table) as tracer:
        splicer = _Splicer(Templates(tracer), writes)
        splicer.finish(splicer.run(program.graph_module, splicer.start(program), ()))
    graph = splicer.out.graph
    _drop_unread(graph)
    tracing.call_like(program, graph)
    paths = [node.target for node in graph.find_nodes(op="get_attr")]
    gm = private.new_module(graph, {path: splicer.out.attributes[path] for path in paths})
    if splicer.templates.symbols:
        tracing.compute_sizes_from_inputs(gm, tracer.mode)
    gm.meta.update(program.graph_module.meta)
    return gm


def decompose_program(program: ExportedProgram, table: Mapping[Any, Any]) -> ExportedProgram:
    """What ``program.run_decompositions(table)`` computes. Raises Declined as ``decompose`` does."""
    gm = decompose(program, table)
    weights = {spec.target for spec in program.graph_signature.input_specs}
    if gm.graph.find_nodes(op="call_function", target=aten.copy_.default):
        raise Declined("it writes to a buffer or input")
    if any(node.target not in weights for node in gm.graph.find_nodes(op="get_attr")):
        raise Declined("a decomposition brings a tensor of its own")
    return tracing.with_graph(program, gm)


def _survey(program: ExportedProgram) -> bool:
    """Decline what can be seen without tracing. Returns whether the program writes to any tensor."""
    signature, writes = program.graph_signature, False
    if any(spec.kind not in (*_WEIGHTS, InputKind.USER_INPUT) for spec in signature.input_specs):
        raise Declined("an input is a token or a script object")
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs):
        raise Declined("its writes are outputs already")
    for gm in program.graph_module.modules():
        traits_of = TraitsCache(gm)
        for node in gm.graph.nodes if isinstance(gm, fx.GraphModule) else ():
            if node.op in ("call_method", "call_module") or tracing.depends_on_data(node):
                raise Declined(f"it calls {node.target}, or a size depends on data")
            if node.op == "call_function" and node.target not in (*tracing.MODE_WRAPPERS, *_SAME_TENSOR):
                traits = traits_of(node)
                if (
                    traits.higher_order
                    or traits.opaque
                    or traits.reshapes_in_place
                    or traits.effect == "mode"
                ):
                    raise Declined(f"it calls {traits.name}")
                writes |= traits.writes and isinstance(node.target, private.OpOverload)
    return writes


def _drop_unread(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not (
            node.users or node.op in ("placeholder", "output") or node.target in _CHECKS or has_effect(node)
        ):
            graph.erase_node(node)


class _Call(NamedTuple):
    """An exported node, with a _Tensor in its arguments for each tensor."""

    source: fx.Node
    op: Any
    args: Any
    kwargs: Any
    autocast: tuple[Any, ...]


@dataclass(eq=False)
class _Memory:
    writes: int = 0
    #: Why a write to it can't be followed, if it can't.
    read_only: str = ""


@dataclass(eq=False)
class _Tensor:
    """A tensor of the exported program, and the lowered node that holds its value."""

    node: fx.Node
    layout: Layout
    memory: _Memory
    #: For a view: the tensor that it was taken of, by which call, and which of that call's results it is.
    view: tuple[_Tensor, _Call, int | None] | None = None
    #: How many writes to its memory ``node`` reflects.
    writes: int = 0


class _Splicer:
    def __init__(self, templates: Templates, writes: bool) -> None:
        self.templates, self.out, self._writes = templates, Assembly(templates), writes
        self._state: list[tuple[fx.Node, _Tensor]] = []  # the buffers and inputs, each with its first node

    def start(self, program: ExportedProgram) -> list[Any]:
        """Add the inputs and weights. Returns the values of the program's placeholders."""
        weights = {**program.constants, **program.state_dict}
        pairs = list(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs))
        examples = {
            source: weights[spec.target] if spec.kind in _WEIGHTS else source.meta.get("val")
            for source, spec in pairs
        }
        tensors = {source: t for source, t in examples.items() if isinstance(t, torch.Tensor)}
        if any(
            type(t) not in (torch.Tensor, nn.Parameter) and not private.fake_mode_of([t])
            for t in tensors.values()
        ):
            raise Declined("a weight or input is of a subclass of Tensor")
        layouts = {source: self.templates.layout(t, t.requires_grad) for source, t in tensors.items()}
        sharing = Counter(map(private.storage_id, tensors.values()))
        nodes = {s: self.out.input(s, layouts.get(s)) for s, spec in pairs if spec.kind not in _WEIGHTS}
        for source, spec in pairs:
            if spec.kind in _WEIGHTS and source.users:
                tensor = tensors[source]
                detach = spec.kind == InputKind.CONSTANT_TENSOR and tensor.requires_grad
                nodes[source] = self.out.weight(
                    spec.target, tensor.detach() if detach else tensor, layouts[source]
                )
        values = []
        for source, spec in pairs:
            value: Any = nodes.get(source)
            if spec.kind not in _WEIGHTS:
                self.out.read_sizes(value)
            if value is not None and source in tensors:
                value = _Tensor(value, layouts[source], _Memory())
                self._state.append((value.node, value))
                if sharing[private.storage_id(tensors[source])] > 1:
                    value.memory.read_only = "shares its memory with another"
                elif spec.kind in (InputKind.PARAMETER, InputKind.CONSTANT_TENSOR):
                    value.memory.read_only = "is a parameter or constant"
            elif not isinstance(examples[source], SYMBOLIC):
                value = examples[source]
            values.append(value)
        return values

    def run(self, gm: fx.GraphModule, inputs: list[Any], autocast: tuple[Any, ...]) -> Any:
        """Lower ``gm``'s calls. Returns its outputs."""
        values = dict(zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True))
        traits_of = TraitsCache(gm)
        for node in gm.graph.nodes:
            if node.op == "get_attr":
                values[node] = private.fetch(gm, node.target)
                if not isinstance(values[node], fx.GraphModule):
                    raise Declined(f"it reads the attribute {node.target}")
            if node.op != "call_function":
                continue
            op, (args, kwargs) = node.target, fx.map_arg((node.args, node.kwargs), values.__getitem__)
            call, example, traits = (
                _Call(node, op, args, kwargs, autocast),
                node.meta.get("val"),
                traits_of(node),
            )
            if op is operator.getitem and isinstance(args[0], tuple | list):
                values[node] = args[0][args[1]]
            elif op in tracing.MODE_WRAPPERS:
                at = tracing.MODE_WRAPPERS[op]
                inner = (*autocast, args[:at]) if op is tracing.AUTOCAST else autocast
                values[node] = self.run(args[at], list(args[at + 1 :]), inner)
            elif op in _SAME_TENSOR:
                values[node] = args[0]
            elif op in _CHECKS:
                self.out.call(op, self._nodes(args), self._nodes(kwargs), node).meta["val"] = None
            elif isinstance(example, (*SYMBOLIC, int, float)) and (
                traits.size or not isinstance(op, private.OpOverload)
            ):
                values[node] = self.out.size(example, op, self._nodes(args), self._nodes(kwargs), node)
            elif traits.packet in _DROPOUTS and not draws(node, traits):
                values[node] = args[0] if traits.writes else self._dropout_off(call)
            elif isinstance(op, private.OpOverload):
                targets = written(node, traits, gm) if traits.writes else ()
                values[node] = self._lower(call, [values[target] for target in targets], traits.word)
            else:
                raise Declined(f"it calls {traits.name}")
        return fx.map_arg(gm.graph.output_node().args[0], values.__getitem__)

    def finish(self, outputs: Any) -> None:
        """Write the buffers and inputs back, and return ``outputs``."""
        results = self._nodes(outputs)
        changed = {node: tensor for node, tensor in self._state if tensor.memory.writes}
        stored = {}
        for first, tensor in changed.items():
            value = tensor.node
            if first.op == "get_attr" and _is_needless_copy(value, changed):
                value.replace_all_uses_with(value := value.args[1])  # type: ignore[arg-type,assignment]
            stored[tensor] = self.out.call(aten.copy_.default, (first, value), {}, None)
        results = [
            stored.get(out, node) if isinstance(out, _Tensor) else node for out, node in zip(outputs, results)
        ]
        self.out.graph.output(tuple(results))

    def _nodes(self, values: Any) -> Any:
        return fx.node.map_aggregate(values, lambda v: self._current(v).node if isinstance(v, _Tensor) else v)

    def _current(self, tensor: _Tensor) -> _Tensor:
        """``tensor``, taken again if it is a view whose memory has been written since."""
        if tensor.view is not None and tensor.writes != tensor.memory.writes:
            _, call, pick = tensor.view
            template, copies, _ = self._paste(call, [])
            output = template.outputs if pick is None else template.outputs[pick]
            tensor.node, tensor.layout, tensor.writes = (
                copies[output.node],
                output.layout,
                tensor.memory.writes,
            )
        return tensor

    def _lower(self, call: _Call, targets: list[_Tensor], word: str) -> Any:
        template, copies, slots = self._paste(call, targets)
        for index, (node, layout) in template.written.items():
            tensor = slots[index]
            if tensor.view is not None or tensor.memory.read_only:
                raise Declined(
                    f"{call.source.name} writes to a tensor that {tensor.memory.read_only or 'is a view'}"
                )
            tensor.node, tensor.layout = copies[node], layout
            tensor.memory.writes += 1
        if {tensor.memory for tensor in targets if tensor.view} - {slots[i].memory for i in template.written}:
            raise Declined(f"{call.source.name} writes through a view that has become a copy")
        views = self._views_in_eager(call, template) if self._writes and word in MAY_COPY else None

        def result(output: Output | None, pick: int | None) -> _Tensor | None:
            if output is None:
                return None
            if output.same_as is not None and views is not False:
                return slots[output.same_as]
            if output.view_of is not None and views is not False:
                if template.written:
                    raise Declined(f"{call.source.name} both writes and gives a view")
                base = slots[output.view_of]
                return _Tensor(
                    copies[output.node], output.layout, base.memory, (base, call, pick), base.memory.writes
                )
            memory = _Memory()
            if output.shared or views:
                memory.read_only = "may be in another's memory"
            if views:
                slots[0].memory.read_only = memory.read_only
            return _Tensor(copies[output.node], output.layout, memory)

        if isinstance(template.outputs, list):
            return [result(output, i) for i, output in enumerate(template.outputs)]
        return result(template.outputs, None)

    def _dropout_off(self, call: _Call) -> _Tensor:
        """It decomposes to a copy, but in eager it gives its very input, which a later write must reach."""
        base, result = call.args[0], self._lower(call, [], "")
        if result.memory is base.memory:
            return result
        view = (base, call._replace(op=aten.alias.default, args=(base,), kwargs={}), None)
        return _Tensor(result.node, result.layout, base.memory, view, base.memory.writes)

    def _views_in_eager(self, call: _Call, template: Template) -> bool:
        """Whether a call like ``reshape`` gives a view in eager, where its input may have other strides."""
        steps, tensors, _ = self._steps(call, [])
        layouts = [tensor.layout for tensor in tensors]
        layouts[0] = self.templates.layout(call.source.args[0].meta["val"], layouts[0].requires_grad)  # type: ignore[union-attr]
        return self.templates.get(steps, layouts, call.autocast).outputs.view_of is not None

    def _paste(
        self, call: _Call, targets: list[_Tensor]
    ) -> tuple[Template, dict[fx.Node, Any], list[_Tensor]]:
        """Returns the call's template, the copies of its nodes, and the tensor in each of its slots."""
        steps, inputs, views = self._steps(call, targets)
        template = self.templates.get(steps, [tensor.layout for tensor in inputs], call.autocast)
        sources = [*(view.view[1].source for view in views if view.view), call.source]
        return template, self.out.paste(template, [tensor.node for tensor in inputs], sources), inputs + views

    def _steps(self, call: _Call, targets: list[_Tensor]) -> tuple[list[Step], list[_Tensor], list[_Tensor]]:
        """``call``, after the calls that take its ``targets`` from their memory; its inputs; and those views."""
        views: dict[_Tensor, None] = {}
        for tensor in targets:
            chain = []
            while tensor.view is not None:
                chain.append(tensor)
                tensor = tensor.view[0]
            views.update(dict.fromkeys(reversed(chain)))
        slots: dict[_Tensor, Slot] = {}

        def slot(item: Any) -> Any:
            if not isinstance(item, _Tensor):
                return item
            return slots.get(item) or slots.setdefault(item, Slot(0))

        calls = [*(view.view[1:] for view in views if view.view), (call, None)]
        steps = [Step(c.op, *fx.node.map_aggregate((c.args, c.kwargs), slot), pick) for c, pick in calls]
        inputs = [self._current(tensor) for tensor in slots if tensor not in views]
        for index, tensor in enumerate([*inputs, *views]):
            slot(tensor).index = index
        return steps, inputs, list(views)


def _is_needless_copy(node: fx.Node, changed: Mapping[fx.Node, Any]) -> bool:
    """Whether ``node`` gives a tensor as it is, from memory that no write-back will change."""
    source = node.args[1] if node.target is aten.copy.default else None
    if not isinstance(source, fx.Node):
        return False
    old, new = node.meta["val"], source.meta["val"]
    written_memory = {private.storage_id(first.meta["val"]) for first in changed}
    same = (old.dtype, old.device, str(old.shape)) == (new.dtype, new.device, str(new.shape))
    return same and private.storage_id(new) not in written_memory
