"""Weights that wrap other tensors, as torchao's do, which torch has only private means to take apart."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from trtsplit.common import torch_private as private
from trtsplit.errors import ModelError, summary


def _is_wrapper(tensor: Any) -> bool:
    """A DTensor is one too, but is sharded before it comes here or left whole on purpose."""
    return is_traceable_wrapper_subclass(tensor) and not type(tensor).__module__.startswith(
        "torch.distributed"
    )


def with_plain_weights(program: ExportedProgram) -> ExportedProgram:
    """``program``, or a copy whose weights are the wrapped tensors, under names like ``fc.weight.qdata``."""
    if not (name := _first_wrapper(program)):
        return program
    program = private.copy_program(program)
    specs = program.graph_signature.input_specs
    pending = list(zip(program.graph.find_nodes(op="placeholder"), specs))
    for node, spec in pending:  # grows as it is read, since a wrapped tensor may wrap others
        table = program.state_dict if spec.target in program.state_dict else program.constants
        if _is_wrapper(table.get(spec.target or "")) and all(map(_only_unwraps, node.users)):
            pending += _unwrap(program, table, node, spec)
    program.graph_module.recompile()
    if not (name := _first_wrapper(program)):
        return program
    try:  # ops are called on the wrapper itself, and only tracing shows what they do
        return program.run_decompositions({})
    except Exception as error:
        kind = type({**program.constants, **program.state_dict}[name]).__name__
        raise ModelError(
            f"The weight {name} is a {kind}, which can't be traced down to plain tensors: {summary(error)}"
        ) from error


def _first_wrapper(program: ExportedProgram) -> str:
    return next(
        (name for name, t in {**program.constants, **program.state_dict}.items() if _is_wrapper(t)), ""
    )


def _only_unwraps(node: fx.Node) -> bool:
    return str(node.target) == "export.access_subclass_inner_tensor.default"


def _unwrap(
    program: ExportedProgram, table: Any, node: fx.Node, spec: Any
) -> list[tuple[fx.Node, InputSpec]]:
    """Put an input for each wrapped tensor that is read in the place of the wrapper's."""
    wrapper, specs = table.pop(spec.target), program.graph_signature.input_specs
    added: dict[Any, tuple[fx.Node, InputSpec]] = {}
    for read in list(node.users):
        field = read.args[1]
        if field not in added:
            with program.graph.inserting_before(node):
                inner = program.graph.placeholder(f"{node.name}_{field}")
            inner.target, inner.meta["val"] = inner.name, read.meta["val"]
            path, tensor = f"{spec.target}.{field}", getattr(wrapper, str(field))
            is_parameter = spec.kind == InputKind.PARAMETER
            table[path] = torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
            added[field] = inner, InputSpec(spec.kind, TensorArgument(inner.name), path, spec.persistent)
            specs.insert(specs.index(spec), added[field][1])
        read.replace_all_uses_with(added[field][0])
        program.graph.erase_node(read)
    specs.remove(spec)
    program.graph.erase_node(node)
    return list(added.values())
