"""Running engines, through Torch-TensorRT's own runtime module. Only this needs a GPU."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from trtsplit.converters.engines.boundary import Boundary, current
from trtsplit.converters.torch_trt import internals, runtime
from trtsplit.errors import BuildError, SettingsError, summary

#: The build settings that the runtime needs too, so a saved folder keeps them.
RUNTIME_SETTINGS = (
    "hardware_compatible",
    "dynamically_allocate_resources",
    "enable_weight_streaming",
    "lazy_engine_init",
)


class EngineModule(internals.TorchTensorRTModule):
    """Called like the segment that it replaces. Torch-TensorRT's runtime helpers know it as their own."""

    engine: Any
    # The base class would put the serialized engine into every state dict.
    get_extra_state, set_extra_state = nn.Module.get_extra_state, nn.Module.set_extra_state

    def __init__(self, boundary: Boundary, flags: Sequence[str], in_body: bool = False) -> None:
        """``in_body`` is true inside a loop or a branch, where one call of the model may run it many times."""
        segment, engine = boundary.segment, boundary.engine
        outputs = max([len(segment.outputs), *(output + 1 for output, _ in engine.aliases)])
        settings = internals.CompilationSettings(
            device=internals.torch_tensorrt.Device(gpu_id=boundary.device.index or 0),
            **dict.fromkeys([*flags, "lazy_engine_init"], True),
        )
        super().__init__(
            input_binding_names=[f"input{i}" for i in range(len(segment.inputs))],
            output_binding_names=[f"output{i}" for i in range(outputs)],
            name=segment.name,
            settings=settings,
            requires_output_allocator=engine.requires_output_allocator,
            aliased_io=runtime.aliased_io(engine.aliases),
        )
        self.training = False
        self.boundary, self._in_body = boundary, in_body
        #: How often the engine has run.
        self.runs = 0
        self._active = 0
        self._recorded: list[int] | None = None  # where the caches were when a CUDA graph was recorded
        self._loading = threading.Lock()
        self._takes_integers = any(boundary.plan.node(name).shape is None for name in segment.inputs)
        if "lazy_engine_init" not in flags:
            # Engines may be built here for another GPU, only to be saved. A call tries again, and raises.
            with contextlib.suppress(BuildError):
                self.setup_engine()

    def setup_engine(self) -> None:
        with self._loading:
            if self.engine is not None:
                return
            self.serialized_engine: bytes | None = bytes(self.boundary.engine.data)
            try:
                with current(self.boundary.device):
                    super().setup_engine()
            except Exception as error:
                self.engine = None
                raise BuildError(
                    f"TensorRT can't load the engine {self.name} on this GPU ({summary(error)}). "
                    "Compile again with this host's TensorRT version and target_compute_capabilities."
                ) from error
            finally:
                self.serialized_engine = None  # as large as the weights, and the GPU has it now

    def get_engine(self) -> Any:
        if self.engine is None:
            self.setup_engine()
        return self.engine

    def set_optimization_profile(self, profile: Any) -> None:
        """Pin a profile by its number. With None or "auto", each call picks one."""
        count = len(self.boundary.profiles)
        if profile not in (None, "auto") and (
            type(profile) is not int or (count and not 0 <= profile < count)
        ):
            raise SettingsError(
                f"The engine {self.name} has profiles 0 to {max(count - 1, 0)}, not {profile!r}."
            )
        self.boundary.pinned = None if profile == "auto" else profile

    def get_optimization_profile_state(self) -> tuple[int | None]:
        return (self.boundary.pinned,)

    def restore_optimization_profile_state(self, state: tuple[int | None]) -> None:
        (self.boundary.pinned,) = state

    def set_pre_allocated_outputs(self, enable: bool) -> None:
        """The runtime writes into the same outputs until an input's shape changes.

        But an integer may resize them too, and a loop still needs the outputs of its earlier steps.
        """
        super().set_pre_allocated_outputs(enable and not (self._takes_integers or self._in_body))

    def _activate(self, profile: int) -> None:
        if profile != self._active:
            super().set_optimization_profile(profile)
            self._active = profile

    # Each of the next five makes a new execution context. That starts in profile 0, while the runtime still
    # believes the earlier profile to be active, and would skip a switch to it. So they go back to 0 first.

    @property
    def runtime_settings(self) -> Any:
        return super().runtime_settings

    @runtime_settings.setter
    def runtime_settings(self, settings: Any) -> None:
        self._activate(0)
        internals.TorchTensorRTModule.runtime_settings.fset(self, settings)

    def set_device_memory_budget(self, budget_bytes: int) -> Any:
        self._activate(0)
        return super().set_device_memory_budget(budget_bytes)

    def use_dynamically_allocated_resources(self, dynamically_allocate_resources: bool = False) -> None:
        self._activate(0)
        super().use_dynamically_allocated_resources(dynamically_allocate_resources)

    def enable_profiling(self, *args: Any, **kwargs: Any) -> None:
        self._activate(0)
        super().enable_profiling(*args, **kwargs)

    def disable_profiling(self) -> None:
        self._activate(0)
        super().disable_profiling()

    def forward(self, *inputs: Any) -> Any:
        return self.boundary.call(self._execute, inputs)

    def _check_recorded(self, inputs: list[torch.Tensor]) -> None:
        """A CUDA graph keeps writing to the memory that it was recorded with."""
        addresses = [inputs[index].data_ptr() for _, index in self.boundary.engine.aliases]
        if not internals.torch_tensorrt.runtime.get_cudagraphs_mode():
            self._recorded = None
        elif self._recorded in (None, addresses):
            self._recorded = addresses
        else:
            raise SettingsError(
                f"A cache of the engine {self.name} has moved since its CUDA graph was recorded. "
                "Pass the same contiguous tensor each time, or make one call without CUDA graphs."
            )

    def _execute(self, inputs: list[torch.Tensor], profile: int) -> Sequence[torch.Tensor]:
        self.get_engine()
        if (
            self._takes_integers
            and not internals.IS_RTX
            and internals.torch_tensorrt.runtime.get_cudagraphs_mode()
        ):
            raise SettingsError(
                f"The engine {self.name} takes a size as an integer, which a CUDA graph would freeze. "
                "Run this model without CUDA graphs, or compile it for static shapes."
            )
        if self.boundary.engine.aliases and not internals.IS_RTX:
            self._check_recorded(inputs)
        self._activate(profile)
        results = super().forward(*inputs)
        self.runs += 1
        return results if isinstance(results, tuple) else (results,)
