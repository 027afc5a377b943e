"""Gives each tensor that an exported model writes one name, as a buffer, and warns of state that isn't a tensor."""

from __future__ import annotations

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from trtsplit.common import torch_private as private
from trtsplit.converters.lowering.shielding import effectful

log = logging.getLogger("trtsplit")


@contextlib.contextmanager
def warning_of_counters(model: nn.Module) -> Iterator[None]:
    """Export ``model`` in this block. torch silently undoes its changes to numbers, such as ``self.offset += 1``."""
    before = [
        (module, name, number, f"{path}.{name}".lstrip("."))
        for path, module in model.named_modules()
        for name, number in vars(module).items()
        if type(number) in (int, float)
    ]
    changed: dict[str, None] = {}

    def compare(*_: Any) -> None:
        for module, name, number, path in before:
            now = vars(module).get(name)
            if type(now) is not type(number) or (now is not number and now != number):
                changed[path] = None

    with model.register_forward_hook(compare) if before else contextlib.nullcontext():
        yield
    if changed:
        log.warning(
            "A call of the model changes %s, but the compiled model always starts from the value at compile time. "
            "If it counts from call to call, keep it in a buffer or pass it as an input.",
            next(iter(changed)) + f" and {len(changed) - 1} more" * (len(changed) > 1),
        )


def with_plain_buffers(program: ExportedProgram) -> ExportedProgram:
    """``program``, or a copy that can be decomposed.

    Hugging Face registers its caches as buffers, but reaches them through an object that isn't a module.
    Export then sees each twice, and torch refuses a write to either.
    """
    written = {
        private.storage_id(value)
        for gm in program.graph_module.modules()
        if isinstance(gm, fx.GraphModule)
        for targets in effectful(gm).values()
        for target in targets
        if isinstance(value := target.meta.get("val"), torch.Tensor)
    }
    groups = _names_by_tensor(program, written) if written else []
    if all(len(specs) == 1 and specs[0].kind == InputKind.BUFFER for specs in groups):
        return program
    program = private.copy_program(program)
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    for specs in _names_by_tensor(program, written):
        kept, *others = sorted(specs, key=lambda s: (s.kind != InputKind.BUFFER, not nodes[s.arg.name].users))
        for spec in others:
            for user in list(nodes[spec.arg.name].users):
                swap = {nodes[spec.arg.name]: nodes[kept.arg.name]}
                user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda n: swap.get(n, n))  # noqa: B023
            for output in program.graph_signature.output_specs:
                if output.arg.name == spec.arg.name:
                    output.arg.name = kept.arg.name
            program.graph.erase_node(nodes[spec.arg.name])
            program.graph_signature.input_specs.remove(spec)
            for table in (program.state_dict, program.constants):
                table.pop(spec.target, None)
        if kept.kind != InputKind.BUFFER:
            _make_buffer(program, kept, nodes)
    return program


def _names_by_tensor(program: ExportedProgram, written: set[int | None]) -> list[list[Any]]:
    """The input specs of the buffers and constants, in a list for each tensor that is written."""
    tensors = {**program.constants, **program.state_dict}
    groups, changed = defaultdict(list), set()
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs):
        tensor = tensors.get(spec.target or "")
        held = spec.kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
        if held and isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
            key = (
                private.storage_id(tensor),
                tensor.storage_offset(),
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
            )
            groups[key].append(spec)
            if private.storage_id(node.meta["val"]) in written:
                changed.add(key)
    return [specs for key, specs in groups.items() if key in changed]


def _make_buffer(program: ExportedProgram, spec: Any, nodes: dict[str, fx.Node]) -> None:
    """A signature lists its buffers before its constants."""
    specs = program.graph_signature.input_specs
    first = next(s for s in specs if s.kind == InputKind.CONSTANT_TENSOR)
    if first is not spec:
        specs.remove(spec)
        specs.insert(specs.index(first), spec)
        nodes[first.arg.name].prepend(nodes[spec.arg.name])
    spec.kind, spec.persistent = InputKind.BUFFER, False
