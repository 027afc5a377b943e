"""Keeps a tensor apart from the buffer that it is stored in, where torch's export would merge the two."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from trtsplit.common import torch_private as private

aten = torch.ops.aten
#: How export names the write that stands for ``self.buffer = value``. It puts these last in the graph.
_ASSIGNMENT = "copy__default"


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


def _memory(node: Any) -> int | None:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return private.storage_id(value) if isinstance(value, torch.Tensor) else None
