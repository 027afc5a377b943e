"""Saving a compiled model as one folder, and loading it. The format is in docs/formats.md."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch

from trtsplit.common import torch_private as private
from trtsplit.common.files import pieces
from trtsplit.converters.engines.engine import engine_from, facts_of
from trtsplit.converters.torch_trt import host
from trtsplit.errors import FolderError, summary
from trtsplit.partitioners.plan import Plan
from trtsplit.runtime.parts import Parts
from trtsplit.runtime.signature import Input, Signature, Size
from trtsplit.storage import graph_json as codec
from trtsplit.storage import manifest as files
from trtsplit.storage.weights_file import WeightsFile, write_weights


def save(parts: Parts, folder: str | os.PathLike[str], engine_weights: bool) -> None:
    if parts.plan.engines and not parts.engines:
        raise FolderError("A dry run has no engines to save. Use compiled.plan.save(path) for its Plan.")
    engine_weights = engine_weights and parts.engine_weights
    tensors: dict[int, tuple[str, str, torch.Tensor]] = {}

    def store(path: str, tensor: torch.Tensor) -> str:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise FolderError(
                f"The model holds a {tensor.layout} {type(tensor).__name__}, which can't be saved."
            )
        return tensors.setdefault(id(tensor), (f"t{len(tensors)}", path, tensor))[0]

    bare = () if engine_weights else [segment.name for segment in parts.plan.engines]
    graph = codec.encode_graph(parts.split, parts.device, store, bare)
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
    with files.replacing(Path(folder)) as temporary:
        for name, engine in parts.engines.items():
            with open(temporary / f"{name}.engine", "wb") as file:
                file.writelines(pieces(engine.data))
        (temporary / files.PLAN).write_text(parts.plan.to_json())
        (temporary / files.GRAPH).write_text(json.dumps(description))
        write_weights({key: t for key, _, t in tensors.values()}, temporary / files.WEIGHTS)
        files.write_manifest(
            temporary,
            libraries=tuple(files.Library(*item) for item in parts.versions.items()),
            platform=parts.platform,
            target_compute_capabilities=parts.targets,
            engine_weights=engine_weights,
        )


def load(folder: str | os.PathLike[str]) -> Parts:
    path = Path(folder)
    with files.loading(path):
        return files.read_whole(path, _read)


def _read(snapshot: files.Snapshot) -> Parts:
    manifest = snapshot.manifest
    # All the files come first, so that there is little time for another save to take them away.
    data = {file.name: snapshot.read(file.name) for file in manifest.files}

    def file(name: str) -> memoryview:
        if name not in data:
            raise FolderError(f"{name} is missing.")
        return data[name]

    plan = Plan.from_json(bytes(file(files.PLAN)))
    device = torch.device("cuda", torch.cuda.current_device()) if host.has_gpu() else None
    if plan.engines and device is not None:
        from trtsplit.converters.engines.cache_key import versions

        check_compatible(manifest, versions(), torch.cuda.get_device_capability(device))
    engines = {s.name: file(f"{s.name}.engine").toreadonly() for s in plan.engines}
    try:
        description = _migrated(json.loads(bytes(file(files.GRAPH))))
        with torch.inference_mode(False):
            return _assemble(manifest, plan, description, WeightsFile(file(files.WEIGHTS)), engines, device)
    except FolderError:
        raise
    except Exception as error:
        raise FolderError(f"{files.GRAPH} doesn't describe a valid model ({summary(error)}).") from error


def _migrated(description: dict[str, Any]) -> dict[str, Any]:
    """The graph file of a version 1 folder, as version 2 has it."""
    if "output_allocators" in description:
        description["engines"] = {
            name: {"requires_output_allocator": True} for name in description["output_allocators"]
        }
    return description


def check_compatible(
    manifest: files.Manifest, installed: dict[str, str], capability: tuple[int, int]
) -> None:
    """Refuse engines that this host's TensorRT or GPU can't run, before TensorRT fails on them."""
    built = dict(manifest.libraries)
    library = "tensorrt_rtx" if "tensorrt_rtx" in built else "tensorrt"
    wanted, found = built.get(library, "?"), installed.get(library)
    if found is None or found.split(".")[:3] != wanted.split(".")[:3]:
        raise FolderError(
            f"its engines need {library} {wanted}, and this host has {found or 'the other TensorRT flavour'}. "
            "Install that version, or compile again."
        )
    if library == "tensorrt" and manifest.platform != host.platform_name():
        raise FolderError(f"its engines were built for {manifest.platform}, not {host.platform_name()}.")
    here, targets = f"{capability[0]}.{capability[1]}", manifest.target_compute_capabilities
    by_default = capability in ((8, 0), (8, 6), (8, 9)) or capability >= (12, 0)
    if library == "tensorrt_rtx" and not (here in targets if targets else by_default):
        raise FolderError(
            f"its engines are for compute capability {', '.join(targets) or '8.0, 8.6, 8.9, 12.0 and later'}, "
            f"and this GPU has {here}. Compile again for it, with target_compute_capabilities or standard TensorRT."
        )


def _assemble(
    manifest: files.Manifest,
    plan: Plan,
    data: Any,
    weights: WeightsFile,
    engines: dict[str, memoryview],
    device: torch.device | None,
) -> Parts:
    tensors = {}
    for key, entry in data["tensors"].items():
        tensor = weights.tensor(key, codec.decode(entry["dtype"]), entry["shape"])
        tensors[key] = tensor.to(device)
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
        versions=dict(manifest.libraries),
        platform=manifest.platform,
        targets=manifest.target_compute_capabilities,
        runtime_flags=tuple(data["runtime_flags"]),
        stats={},
        ranks=data["ranks"],
        engine_weights=manifest.engine_weights,
    )
