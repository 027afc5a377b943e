"""Keeps what eager does with memory, where decomposing would merge two tensors or lay one out anew."""

from __future__ import annotations

from operator import getitem
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtsplit.common import torch_private as private
from trtsplit.converters.lowering.editing import Editor, value
from trtsplit.converters.lowering.shielding import effectful
from trtsplit.partitioners.analysis.op_traits import traits_of
from trtsplit.partitioners.analysis.values import example_size

aten = torch.ops.aten
#: How export names the write that stands for ``self.buffer = value``. It puts these last in the graph.
_ASSIGNMENT = "copy__default"
_STRIDED = (aten.as_strided.default, aten.as_strided_copy.default)


def keep_replaced_values(program: ExportedProgram) -> None:
    """Assigning to a buffer leaves its old tensor as it was, so copy that wherever it is returned or stored."""
    graph = program.graph
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    assignments: list[Any] = [node for node in copies if node.name.startswith(_ASSIGNMENT)]
    replaced = {_memory(node.args[0]) for node in assignments} - {None}
    if not replaced:
        return

    def kept(node: Any) -> Any:
        if _memory(node) not in replaced or node in assignments:
            return node
        with graph.inserting_before(assignments[0]):
            copy = graph.call_function(aten.clone.default, (node,))
        with private.fake_mode_of([node.meta["val"]]):
            copy.meta.update(assignments[0].meta, val=node.meta["val"].clone())
        copy.meta.pop("tensor_meta", None)
        return copy

    for node in assignments:
        node.update_arg(1, kept(node.args[1]))
    output: Any = graph.output_node()
    output.args = (tuple(map(kept, output.args[0])),)
    for spec, result in zip(program.graph_signature.output_specs, output.args[0], strict=True):
        if isinstance(result, fx.Node):
            spec.arg = type(spec.arg)(result.name)


def return_stored_values(program: ExportedProgram, gm: fx.GraphModule) -> None:
    """Where ``gm``, traced from ``program``, returns a buffer or input in place of what it stored there, undo that.

    The next call would overwrite such a result.
    """
    held = {_memory(node) for node in program.graph.find_nodes(op="placeholder")}
    given: Any = program.graph.output_node().args[0]
    specs = program.graph_signature.output_specs
    sources = [node for node, spec in zip(given, specs) if spec.kind == OutputKind.USER_OUTPUT]
    output: Any = gm.graph.output_node()
    results = list(output.args[0])
    for i, (source, result) in enumerate(zip(sources, results, strict=True)):
        if (
            isinstance(result, fx.Node)
            and result.target is aten.copy_.default
            and _memory(source) not in held
        ):
            results[i] = result.args[1]
    output.args = (tuple(results),)


def keep_memory_order(program: ExportedProgram) -> None:
    """Give each ``as_strided`` a flat tensor in the order of eager's memory.

    Its strides are meant for that order, but lowering turns views into copies and changes other strides too.
    """
    for gm in program.graph_module.modules():
        if not isinstance(gm, fx.GraphModule):
            continue
        calls = [node for op in _STRIDED for node in gm.graph.find_nodes(op="call_function", target=op)]
        if not calls or any(map(_reshapes_in_place, gm.graph.nodes)):
            continue
        # torch can follow a write through as_strided only if that is the first view.
        written = {view for targets in effectful(gm).values() for t in targets for view in _bases(t)}
        for node in calls:
            if node not in written and not node.kwargs:
                _read_flat(node)
        if gm is not program.graph_module:
            gm.recompile()


def select_written_rows(program: ExportedProgram) -> None:
    """Take the rows of an ``unbind`` with ``select`` if one is written. torch would fix each dynamic size."""
    for gm in program.graph_module.modules():
        if not isinstance(gm, fx.GraphModule):
            continue
        calls: list[Any] = gm.graph.find_nodes(op="call_function", target=aten.unbind.int)
        calls = [node for node in calls if private.is_symbolic(value(node.args[0]))]
        written = {_memory(t) for targets in effectful(gm).values() for t in targets} if calls else ()
        for node in calls:
            if _memory(node.args[0]) not in written or any(u.target is not getitem for u in node.users):
                continue
            edit, dim = Editor(node), (*node.args, node.kwargs.get("dim", 0))[1]
            for row in list(node.users):
                row.replace_all_uses_with(edit(aten.select.int, node.args[0], dim, row.args[1]))
                gm.graph.erase_node(row)
            gm.graph.erase_node(node)
        if calls and gm is not program.graph_module:
            gm.recompile()


def _reshapes_in_place(node: fx.Node) -> bool:
    is_call = isinstance(node.target, private.OpOverload) and node.target is not aten.detach_.default
    return is_call and traits_of(node.target).reshapes_in_place


def _bases(node: Any) -> list[fx.Node]:
    """``node``, what it is a view of, and so on."""
    chain = [node]
    while node.op == "call_function" and node.args and isinstance(node := node.args[0], fx.Node):
        if not isinstance(value(node), tuple | list):  # as split gives
            if _memory(node) is None or _memory(node) != _memory(chain[0]):
                break
            chain.append(node)
    return chain


def _read_flat(node: Any) -> None:
    """Read from the largest tensor that fills all of the memory that ``node`` covers, if there is one."""
    source, sizes, strides = node.args[:3]
    offset = node.args[3] if len(node.args) > 3 else None
    start = value(source).storage_offset() if offset is None else value(offset)
    reach = sum((example_size(value(n)) - 1) * example_size(value(s)) for n, s in zip(sizes, strides))
    for base in reversed(_bases(source)):
        held = value(base)
        order, skip = _memory_order(held), start - held.storage_offset()
        if isinstance(offset, fx.Node) and statically_known_true(skip == start):
            argument: fx.Node | int = offset
        elif statically_known_true(skip == example_size(skip)):
            argument = example_size(skip)
        else:
            continue
        fits = 0 <= example_size(skip) < example_size(held.numel()) - reach
        if order is not None and fits and held.dtype == value(source).dtype:
            edit = Editor(node)
            ordered = base if order == sorted(order) else edit(aten.permute.default, base, order)
            node.args = (edit(aten.reshape.default, ordered, [-1]), sizes, strides, argument)
            return


def _memory_order(tensor: torch.Tensor) -> list[int] | None:
    """The dimensions from the outermost to the innermost. None if there are gaps or overlaps."""
    order = sorted(range(tensor.ndim), key=lambda dim: -example_size(tensor.stride(dim)))
    step: Any = 1
    for dim in reversed(order):
        if not (
            statically_known_true(tensor.shape[dim] == 1) or statically_known_true(tensor.stride(dim) == step)
        ):
            return None
        step = step * tensor.shape[dim]
    return order


def _memory(node: Any) -> int | None:
    held = value(node)
    return private.storage_id(held) if isinstance(held, torch.Tensor) else None
