"""Running engines, through Torch-TensorRT's own runtime module. Only this needs a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from trtsplit.converters.engines.engine import Engine
from trtsplit.converters.torch_trt import internals
from trtsplit.errors import BuildError, summary
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import Segment

#: The build settings that the runtime needs too, so a saved folder keeps them.
RUNTIME_SETTINGS = ("hardware_compatible", "dynamically_allocate_resources", "enable_weight_streaming")


class EngineModule(nn.Module):
    """Called like the segment that it replaces. The engine is set up on the first call."""

    def __init__(
        self, plan: Plan, segment: Segment, engine: Engine, device: torch.device, flags: Sequence[str]
    ) -> None:
        super().__init__()
        settings = internals.CompilationSettings(
            device=internals.torch_tensorrt.Device(gpu_id=device.index or 0),
            lazy_engine_init=True,
            **dict.fromkeys(flags, True),
        )
        self.runtime = internals.TorchTensorRTModule(
            serialized_engine=engine.data,
            input_binding_names=[f"input{i}" for i in range(len(segment.inputs))],
            output_binding_names=[f"output{i}" for i in range(len(segment.outputs))],
            name=segment.name,
            settings=settings,
            requires_output_allocator=engine.requires_output_allocator,
        )
        self.device = device
        self.doubles = [plan.node(name).dtype == "float64" for name in segment.outputs]

    def bind(self, value: Any) -> torch.Tensor:
        """An integer enters as a vector of one; with ``truncate_double``, float64 enters as float32."""
        if not isinstance(value, torch.Tensor):
            return torch.tensor([value], dtype=torch.int64, device=self.device)
        return value.to(self.device, torch.float32 if value.dtype == torch.float64 else value.dtype)

    def unbind(self, results: Any) -> Any:
        results = results if isinstance(results, tuple) else (results,)
        results = tuple(r.double() if double else r for r, double in zip(results, self.doubles, strict=True))
        return results[0] if len(results) == 1 else results

    def forward(self, *inputs: Any) -> Any:
        if self.runtime.engine is None:
            try:
                self.runtime.setup_engine()
            except Exception as error:
                raise BuildError(
                    f"TensorRT can't load the engine {self.runtime.name} on this GPU ({summary(error)}). "
                    "Compile again with this host's TensorRT version and target_compute_capabilities."
                ) from error
        return self.unbind(self.runtime(*map(self.bind, inputs)))
