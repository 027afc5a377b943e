"""Saving a compiled model as one folder, and loading it. The format is in docs/formats.md."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch

from trtsplit.common.files import pieces
from trtsplit.converters.torch_trt import host
from trtsplit.errors import FolderError, summary
from trtsplit.partitioners.plan import Plan
from trtsplit.runtime.parts import Parts
from trtsplit.storage import graph_json as codec
from trtsplit.storage import manifest as files
from trtsplit.storage.bindings import describe_bindings
from trtsplit.storage.description import assemble, describe
from trtsplit.storage.weights_file import WeightsFile, write_weights


def save(parts: Parts, folder: str | os.PathLike[str], engine_weights: bool) -> None:
    if parts.plan.all_engines and not parts.engines:
        raise FolderError("A dry run has no engines to save. Use compiled.plan.save(path) for its Plan.")
    engine_weights = engine_weights and parts.engine_weights
    bare = () if engine_weights else {segment.name for _, segment in parts.plan.all_engines.values()}
    description, tensors = describe(parts, bare)
    with files.replacing(Path(folder)) as temporary:
        for name, engine in parts.engines.items():
            with open(temporary / f"{name}.engine", "wb") as file:
                file.writelines(pieces(engine.data))
        (temporary / files.PLAN).write_text(parts.plan.to_json())
        (temporary / files.GRAPH).write_text(json.dumps(description))
        (temporary / files.BINDINGS).write_text(json.dumps(describe_bindings(parts), indent=1) + "\n")
        write_weights(tensors, temporary / files.WEIGHTS)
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
    if plan.all_engines and device is not None:
        from trtsplit.converters.engines.cache_key import versions

        check_compatible(manifest, versions(), torch.cuda.get_device_capability(device))
    engines = {name: file(f"{name}.engine").toreadonly() for name in plan.all_engines}
    try:
        description = _migrated(json.loads(bytes(file(files.GRAPH))))
        with torch.inference_mode(False):
            weights = WeightsFile(file(files.WEIGHTS))
            tensors = {
                key: weights.tensor(key, codec.decode(entry["dtype"]), entry["shape"])
                for key, entry in description["tensors"].items()
            }
            return assemble(
                description,
                plan,
                tensors,
                engines,
                device,
                versions=dict(manifest.libraries),
                platform=manifest.platform,
                targets=manifest.target_compute_capabilities,
                engine_weights=manifest.engine_weights,
            )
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
    # Standard TensorRT records no target where its engines suit many GPUs.
    if not (here in targets if targets else by_default or library == "tensorrt"):
        raise FolderError(
            f"its engines are for compute capability {', '.join(targets) or '8.0, 8.6, 8.9, 12.0 and later'}, "
            f"and this GPU has {here}. Compile again on a host that has such a GPU."
        )
