"""An exported program's weights, and putting others in their place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from trtsplit.common import torch_private as private
from trtsplit.errors import StaleWeightsError


def weights_of(program: ExportedProgram) -> dict[str, torch.Tensor]:
    return {name: t for name, t in {**program.constants, **program.state_dict}.items() if torch.is_tensor(t)}


def with_weights(
    program: ExportedProgram, state: Mapping[str, torch.Tensor], tensors: Mapping[str, Any]
) -> tuple[ExportedProgram, dict[str, torch.Tensor]]:
    """Copies of ``program`` and ``state`` that hold ``tensors`` in place of their own of the same names."""
    program, state = private.copy_program(program), dict(state)
    names = program.graph_signature
    paths = {
        **names.inputs_to_parameters,
        **names.inputs_to_buffers,
        **names.inputs_to_lifted_tensor_constants,
    }
    for node in program.graph.find_nodes(op="placeholder"):
        if (path := paths.get(node.name)) is not None:
            table = next(table for table in (state, program.state_dict, program.constants) if path in table)
            tensor, old = tensors.get(path, table[path]), node.meta["val"]
            if not isinstance(tensor, torch.Tensor) or (tensor.dtype, tensor.shape) != (old.dtype, old.shape):
                raise StaleWeightsError(
                    f"{path} is no longer {old.dtype}{list(old.shape)}. Compile the model again."
                )
            table[path] = tensor
    return program, state
