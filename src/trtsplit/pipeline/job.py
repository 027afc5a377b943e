"""One model's compile: the stages, in order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from trtsplit.converters.engines.builder import Builder
from trtsplit.converters.engines.cache import EngineCache
from trtsplit.converters.torch_trt import host, internals
from trtsplit.pipeline import stages, target
from trtsplit.pipeline.stages import Request, Stopwatch
from trtsplit.pipeline.weights import with_weights
from trtsplit.runtime.parts import Parts


class Job:
    """Exports when it is made. Running it again builds only the engines whose weights have changed."""

    def __init__(
        self,
        request: Request,
        model: nn.Module | ExportedProgram,
        args: Any,
        kwargs: Mapping[str, Any] | None,
        dynamic_shapes: Any,
    ) -> None:
        steps = request.steps
        self.clock = Stopwatch()
        self.source = model if isinstance(model, nn.Module) else None
        #: The compiled model's own copy of each buffer that it writes.
        self.state: dict[str, torch.Tensor] = {}
        cache = None if steps.cache_dir is None else EngineCache(steps.cache_dir, steps.engine_cache_size)
        with self.clock.timed("export", "Exporting"):
            self.program, build = target.export_for(request.build, model, args, kwargs, dynamic_shapes)
        self.request = replace(request, build=build)
        self.builder = Builder(build, cache, steps.build_workers, steps.progress)

    def run(self) -> Parts:
        request, clock = self.request, self.clock
        self.builder.built = self.builder.cached = 0
        with request.peers.sharing_errors(), host.session(), internals.registry_settings(request.build.trt):
            source = stages.locate(self.program, request)
            with (
                target.compiling(self.program, request.build),
                torch.inference_mode(source.is_inference),
                torch.no_grad(),
            ):
                with clock.timed("lower", "Lowering"):
                    lowered = stages.lower(source, request)
                    self.state = stages.own_state(lowered.gm, self.state)
                placed = stages.place(source, lowered, request, self.builder, clock)
        request.peers.agree(placed.plan.layout_digest)
        stats = {"built": self.builder.built, "cached": self.builder.cached, **clock.take()}
        return stages.assemble(source, lowered, placed, request, self.state, stats)

    def rerun(self, replacements: dict[str, Any]) -> Parts:
        """Compile again, with ``replacements`` in place of the weights of those names."""
        self.program, self.state = with_weights(self.program, self.state, replacements)
        return self.run()
