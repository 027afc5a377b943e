"""An engine as Torch-TensorRT keeps it in a ``.pt2``. Importing this imports Torch-TensorRT."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Collection, Sequence
from typing import Any

import torch

from trtsplit.common import torch_private as private
from trtsplit.common.process import quiet
from trtsplit.converters.torch_trt import host, internals, runtime

with host.session(), quiet(logging.WARNING):  # they use names that torch has deprecated
    _layout, _engines, _modules = (
        importlib.import_module(f"torch_tensorrt.dynamo.runtime.{name}")
        for name in ("_serialized_engine_layout", "_TRTEngine", "_TorchTensorRTModule")
    )

#: Takes a list of tensors and an engine, and gives a tensor for each output binding.
EXECUTE = torch.ops.tensorrt.execute_engine.default
ENGINE_CLASS = "__torch__.torch.classes.tensorrt.Engine"


def stored_engine(
    name: str,
    engine: Any,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    device: torch.device,
    targets: Sequence[str],
    flags: Collection[str],
) -> Any:
    """An object that is pickled with no GPU, and unpickled as a live engine of Torch-TensorRT's runtime.

    ``engine`` is an ``engines.engine.Engine``. ``inputs`` and ``outputs`` are fake tensors for its bindings,
    and ``flags`` the runtime settings that are on.
    """
    with host.session() as torch_tensorrt:
        settings = internals.CompilationSettings(
            device=torch_tensorrt.Device(gpu_id=device.index), **dict.fromkeys(flags, True)
        )
        shapes = {"inputs": list(map(_shape, inputs)), "outputs": list(map(_shape, outputs))}
        metadata = {"settings": settings, "inout_symexprs": shapes, "output_tensors_are_unowned": False}
        # Without this flag the runtime wants a GPU of the recorded name. With it, TensorRT decides.
        any_gpu = internals.IS_RTX or not host.has_gpu() or "hardware_compatible" in flags
        fields = {
            "ABI_TARGET": _layout.ABI_VERSION,
            "NAME": f"{name}_engine",
            "DEVICE": _gpu(device, targets),
            "ENGINE": engine.data,
            "INPUT_BINDING_NAMES": _layout.serialize_binding_names([f"input{i}" for i in range(len(inputs))]),
            "OUTPUT_BINDING_NAMES": _layout.serialize_binding_names(
                [f"output{i}" for i in range(len(outputs))]
            ),
            "HW_COMPATIBLE": str(int(any_gpu)),
            "SERIALIZED_METADATA": internals.TorchTensorRTModule(settings=settings).encode_metadata(metadata),
            "TARGET_PLATFORM": torch_tensorrt.Platform.current_platform()._to_serialized_platform(),
            "REQUIRES_OUTPUT_ALLOCATOR": str(int(engine.requires_output_allocator)),
            "RESOURCE_ALLOCATION_STRATEGY": str(int("dynamically_allocate_resources" in flags)),
            "REQUIRES_NATIVE_MULTIDEVICE": "0",
            "ALIASED_IO": _modules.serialize_aliased_io(runtime.aliased_io(engine.aliases)),
        }
    return _engines.EngineSerializer(
        [fields[i.name.removesuffix("_IDX")] for i in _layout.SerializedInfoIndex]
    )


def _shape(value: torch.Tensor) -> dict[str, Any]:
    sizes = [size if isinstance(size, int) else private.expression(size) for size in value.shape]
    return {"shape_exprs": sizes, "dtype": value.dtype}


def _gpu(device: torch.device, targets: Sequence[str]) -> str:
    if host.has_gpu():
        found = torch.cuda.get_device_properties(device)
        major, minor, name = found.major, found.minor, found.name
    else:  # the flag for any GPU admits 8.0 and later, so the oldest target is the one to name
        major, minor = min((tuple(map(int, target.split("."))) for target in targets), default=(8, 0))
        name = "any GPU"
    fields = (device.index, major, minor, int(internals.trt.DeviceType.GPU), name)
    return str(_layout.SERIALIZED_RT_DEVICE_DELIM.join(map(str, fields)))
