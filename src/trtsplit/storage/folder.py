"""Saving a compiled model as one folder, and loading it. The format is in docs/formats.md."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trtsplit.common import torch_private as private
from trtsplit.converters.engines.engine import Engine
from trtsplit.converters.torch_trt import host
from trtsplit.errors import FolderError, summary
from trtsplit.partitioners.analysis.values import raw_bytes
from trtsplit.partitioners.plan import Plan
from trtsplit.runtime.parts import Parts
from trtsplit.runtime.signature import Input, Signature, Size
from trtsplit.storage import graph_json as codec
from trtsplit.storage import manifest as files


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
        "output_allocators": [
            name for name, engine in parts.engines.items() if engine.requires_output_allocator
        ],
        "runtime_flags": list(parts.runtime_flags),
    }
    with files.replacing(Path(folder)) as temporary:
        for name, engine in parts.engines.items():
            (temporary / f"{name}.engine").write_bytes(engine.data)
        (temporary / files.PLAN).write_text(parts.plan.to_json())
        (temporary / files.GRAPH).write_text(json.dumps(description))
        _write_weights({key: t for key, _, t in tensors.values()}, temporary / files.WEIGHTS)
        files.write_manifest(
            temporary,
            libraries=tuple(files.Library(*item) for item in parts.versions.items()),
            platform=parts.platform,
            target_compute_capabilities=parts.targets,
            engine_weights=engine_weights,
        )


def _write_weights(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """As plain bytes, which suits every dtype. safetensors refuses tensors that share memory."""
    data, seen = {}, set()
    for key, tensor in tensors.items():
        raw = raw_bytes(tensor)
        storage = raw.untyped_storage()
        data[key] = raw.clone() if storage.data_ptr() in seen or storage.nbytes() != raw.numel() else raw
        seen.add(storage.data_ptr())
    try:
        safetensors.torch.save_file(data, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.with_name(files.PLAN).stat().st_mode)  # it is written for its owner alone


def load(folder: str | os.PathLike[str]) -> Parts:
    path = Path(folder)
    with files.loading(path):
        manifest = files.read_manifest(path)
        plan = Plan.from_json(files.read_file(path, manifest, files.PLAN))
        device = torch.device("cuda", torch.cuda.current_device()) if host.has_gpu() else None
        if plan.engines and device is not None:
            from trtsplit.converters.engines.cache_key import versions

            check_compatible(manifest, versions(), torch.cuda.get_device_capability(device))
        engines = {s.name: files.read_file(path, manifest, f"{s.name}.engine") for s in plan.engines}
        description = files.read_file(path, manifest, files.GRAPH)
        weights = files.read_file(path, manifest, files.WEIGHTS)
        try:
            with torch.inference_mode(False):
                parts = _assemble(manifest, plan, json.loads(description), weights, engines, device)
        except FolderError:
            raise
        except Exception as error:
            raise FolderError(f"{files.GRAPH} doesn't describe a valid model ({summary(error)}).") from error
    return parts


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
    weights: bytes,
    engines: dict[str, bytes],
    device: torch.device | None,
) -> Parts:
    raw = safetensors.torch.load(weights)
    tensors = {}
    for key, entry in data["tensors"].items():
        tensor = torch.empty(entry["shape"], dtype=codec.decode(entry["dtype"]))
        raw_bytes(tensor).copy_(raw.pop(key).view(tensor.nbytes))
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
        engines={name: Engine(engine, name in data["output_allocators"]) for name, engine in engines.items()},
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
