"""A compiled model's parts as JSON data, and back: all but its Plan and the bytes of its tensors and engines."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from trtsplit.common import torch_private as private
from trtsplit.converters.engines.engine import engine_from, facts_of
from trtsplit.errors import FolderError
from trtsplit.partitioners.plan import Plan
from trtsplit.runtime.parts import Parts
from trtsplit.runtime.signature import Input, Signature, Size
from trtsplit.storage import graph_json as codec


def describe(parts: Parts, bare: Collection[str] = ()) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The data, and the tensors that it names. The weights of the segments in ``bare`` are left out."""
    tensors: dict[int, tuple[str, str, torch.Tensor]] = {}

    def store(path: str, tensor: torch.Tensor) -> str:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise FolderError(
                f"The model holds a {tensor.layout} {type(tensor).__name__}, which can't be saved."
            )
        return tensors.setdefault(id(tensor), (f"t{len(tensors)}", path, tensor))[0]

    graph = codec.encode_graph(parts.split, parts.home, store, bare)
    initial = {name: store("", tensor) for name, tensor in parts.initial.items()}
    signature = parts.signature
    description = {
        "graph": graph,
        "tensors": {
            key: {
                "dtype": codec.encode(t.dtype),
                "shape": list(t.shape),
                "name": path if path in parts.weights else None,
            }
            for key, path, t in tensors.values()
        },
        "state": sorted(parts.state),
        "initial": initial,
        "guards": list(signature.guards),
        "arguments": list(signature.names),
        "in_spec": codec.encode_spec(signature.in_spec),
        "out_spec": codec.encode_spec(signature.out_spec),
        "inputs": [codec.encode(list(entry)) for entry in signature.inputs],
        "origins": parts.origins,
        "ranks": parts.ranks,
        "engines": {name: facts_of(engine) for name, engine in parts.engines.items()},
        "runtime_flags": list(parts.runtime_flags),
    }
    return description, {key: tensor for key, _, tensor in tensors.values()}


def assemble(
    data: Any,
    plan: Plan,
    tensors: dict[str, torch.Tensor],
    engines: dict[str, memoryview],
    device: torch.device | None,
    **built_with: Any,
) -> Parts:
    """The parts that ``describe`` gave ``data`` for. ``built_with`` are their remaining fields."""
    initial = {name: tensors[key].to("cpu", copy=True) for name, key in data.get("initial", {}).items()}
    tensors = {key: t for key, t in tensors.items() if key not in data.get("initial", {}).values()}
    split = codec.decode_graph(data["graph"], device, tensors)
    inputs = []
    for name, dtype, sizes, *rest in codec.decode(data["inputs"]):
        inputs.append(Input(name, dtype, tuple(s if isinstance(s, int) else Size(*s) for s in sizes), *rest))
    names = tuple(map(codec.identifier, data["arguments"]))
    signature = Signature(
        names,
        codec.decode_spec(data["in_spec"]),
        codec.decode_spec(data["out_spec"]),
        tuple(inputs),
        tuple(data["guards"]),
    )
    for key in signature.in_spec.child(1).context:
        codec.identifier(key)
    private.use_nested_calls(split.graph, names, signature.in_spec, signature.out_spec)
    return Parts(
        plan=plan,
        split=split,
        engines={
            name: engine_from(engine, data["engines"].get(name, {})) for name, engine in engines.items()
        },
        signature=signature,
        device=device,
        weights={
            codec.attribute_path(data["tensors"][key]["name"] or f"_{key}"): t for key, t in tensors.items()
        },
        state=frozenset(data["state"]),
        transient=frozenset(f"_{key}" for key, entry in data["tensors"].items() if not entry["name"]),
        origins=data["origins"],
        runtime_flags=tuple(data["runtime_flags"]),
        stats={},
        initial=initial,
        ranks=data["ranks"],
        **built_with,
    )
