"""A compiled model as one ``.pt2`` with its engines, which Torch-TensorRT loads without trtsplit."""

from __future__ import annotations

import collections
import os
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs

from trtsplit.common import torch_archive
from trtsplit.common import torch_private as private
from trtsplit.common.files import temporary_beside
from trtsplit.common.torch_private import pytree
from trtsplit.converters.torch_trt import host
from trtsplit.errors import FolderError, summary
from trtsplit.runtime.devices import Mover
from trtsplit.runtime.parts import Parts
from trtsplit.storage.manifest import check_pt2_destination
from trtsplit.storage.pt2_engine import EngineCall
from trtsplit.storage.pt2_graph import CPU, Writer, value_of
from trtsplit.storage.pt2_inputs import write_inputs

_ARGUMENTS: tuple[tuple[Any, Any], ...] = (
    (torch.Tensor, specs.TensorArgument),
    (torch.SymBool | bool, specs.SymBoolArgument),
    (torch.SymInt | int, specs.SymIntArgument),
    (torch.SymFloat | float, specs.SymFloatArgument),
)


def save(parts: Parts, file: str | os.PathLike[str]) -> None:
    """A failure or a crash leaves what was at that path."""
    if parts.plan.all_engines and not parts.engines:
        raise FolderError("A dry run has no engines to save. Use compiled.plan.save(path) for its Plan.")
    check_pt2_destination(Path(file))
    path = Path(file).resolve()
    temporary = temporary_beside(path)
    try:
        _check_fits(parts)
        with torch.inference_mode(False):
            program, places = _program(parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "wb") as stream:
            torch_archive.save(program, stream, places)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise FolderError(f"Can't save to {file}: {error.strerror or error}.") from error
    except Exception as error:
        why = error if isinstance(error, FolderError) else f"torch can't write it ({summary(error)})."
        raise FolderError(
            f"This model can't be saved as a .pt2: {why} Try compiled.save(folder) instead."
        ) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def _check_fits(parts: Parts) -> None:
    plan = parts.plan
    if parts.ranks is not None:
        raise FolderError("it is one rank of a sharded model.")
    if inner := next((name for name, (owner, _) in plan.all_engines.items() if owner is not plan), None):
        raise FolderError(
            f"the engine {inner} is inside a branch or loop that PyTorch runs, and torch can't store it there."
        )
    if several := next((entry.segment for entry in plan.profiles if entry.number), None):
        raise FolderError(
            f"the engine {several} has several profiles, and Torch-TensorRT would use only the first. "
            "Compile with one range for each size."
        )
    if parts.device is None and (plan.on_cpu.inputs or plan.on_cpu.weights):
        raise FolderError("it works on both the GPU and the CPU, which only a host with a GPU tells apart.")
    if parts.engines and "tensorrt_rtx" not in parts.versions and parts.platform != host.platform_name():
        raise FolderError(f"its engines are for {parts.platform}, so write the file on that platform.")


def _program(parts: Parts) -> tuple[ExportedProgram, dict[str, torch.device]]:
    """The program, with its weights on the CPU, and the device that each is to be loaded on."""
    plan, signature = parts.plan, parts.signature
    mover = Mover(parts.device or torch.device("cuda", 0), parts.home is None, plan.on_cpu)
    w = Writer(torch_archive.Shapes(), mover, {node.name: node for node in plan.nodes})
    inputs = write_inputs(w, signature)
    engines = {segment.name: EngineCall(w, parts, segment) for segment in plan.engines}
    results = w.paste(parts.split, inputs, engines)
    results = [w.to(x, CPU) if i in plan.on_cpu.outputs else x for i, x in enumerate(results)]
    gm = w.finish(tuple(results))

    weights: dict[str, torch.Tensor] = {}
    described, places, constants = {}, {}, {}
    for node in inputs:
        fixed = not isinstance(value_of(node), torch.Tensor | torch.SymInt)
        argument = specs.ConstantArgument(node.name, value_of(node)) if fixed else _argument(node)
        described[node] = specs.InputSpec(specs.InputKind.USER_INPUT, argument, None)
    for node, (path, tensor) in w.weights.items():
        name = path if parts.weights.get(path) is tensor else f"_constant{len(weights)}"
        while name in weights:
            name += "_"
        weights[name], places[name] = _own_memory(tensor), value_of(node).device
        described[node] = specs.InputSpec(specs.InputKind.BUFFER, _argument(node), name, persistent=True)
    for name, call in engines.items():
        assert call.node is not None
        constants[f"{name}_engine"] = call.stored
        described[call.node] = specs.InputSpec(
            specs.InputKind.CUSTOM_OBJ, value_of(call.node), f"{name}_engine"
        )
    calling = ModuleCallSignature(
        [], [], _plain(signature.in_spec), _plain(signature.out_spec), list(signature.names)
    )
    program = torch_archive.program_that_may_write(
        root=gm,
        graph=gm.graph,
        graph_signature=specs.ExportGraphSignature(
            [described[node] for node in gm.graph.find_nodes(op="placeholder")],
            [specs.OutputSpec(specs.OutputKind.USER_OUTPUT, _argument(x), None) for x in results],
        ),
        state_dict=weights,
        range_constraints=w.shapes.ranges(gm),
        module_call_graph=[ModuleCallEntry("", calling)],
        constants=constants,
    )
    return program, places


def _argument(item: Any) -> Any:
    if isinstance(item, fx.Node):
        for kinds, argument in _ARGUMENTS:
            if isinstance(value_of(item), kinds):
                return argument(item.name)
        return specs.ConstantArgument(item.name, value_of(item))
    return specs.ConstantArgument("", item)


def _own_memory(tensor: torch.Tensor) -> torch.Tensor:
    """torch writes all the memory that a tensor is a view of, and loads the view at the same offset."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor if whole else tensor.clone()


def _plain(spec: Any) -> Any:
    """``spec`` with a tuple for each named tuple and a dict for each other class, so that loading needs none."""
    if spec.is_leaf():
        return spec
    kind, context = spec.type, spec.context
    if kind is collections.namedtuple:
        kind, context = tuple, None
    elif kind not in (tuple, list, dict, collections.OrderedDict):
        kind, context = dict, private.describe_container(spec)[2]
    return pytree.TreeSpec(kind, context, [_plain(child) for child in spec.children()])
