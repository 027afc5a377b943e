"""One model's compile: the stages, in order."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from trtsplit.common.process import paused_gc
from trtsplit.common.torch_sandbox import without_autocast
from trtsplit.converters.engines.builder import Builder
from trtsplit.converters.engines.cache import EngineCache
from trtsplit.converters.torch_trt import host, internals
from trtsplit.pipeline import stages, target
from trtsplit.pipeline.cache.entries import Entry
from trtsplit.pipeline.stages import Request, Source, Stopwatch
from trtsplit.pipeline.training import warn_if_training
from trtsplit.pipeline.weights import with_weights
from trtsplit.runtime.bodies import engine_segments
from trtsplit.runtime.parts import Parts

log = logging.getLogger("trtsplit")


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
        self._replaced: dict[str, Any] = {}  # also on the compiled model, where the source doesn't show them
        examples = (model, args, kwargs, dynamic_shapes)
        with self.clock.timed("export", "Exporting"):
            self.program, build = target.export_for(request.build, *examples)
        # A model that was offloaded no longer shows which GPU it is for, so later exports are told.
        self._export = partial(target.export_for, replace(request.build, trt=build.trt), *examples)
        self.request = replace(request, build=build)
        self.builder = Builder(build, cache, steps.build_workers, steps.progress)

    def run(self) -> Parts:
        request, builder = self.request, self.builder
        builder.built = builder.cached = 0
        warn_if_training(self.source, self.program)
        with request.peers.sharing_errors(), host.session(), internals.registry_settings(request.build.trt):
            source = stages.locate(self.program, request)
            with (
                target.compiling(self.program, request.build),
                torch.inference_mode(source.is_inference),
                torch.no_grad(),
            ):
                with self.clock.timed("cache"), paused_gc():
                    entry = Entry(builder.cache, source, request)
                with without_autocast():
                    recalled = self._recalled(entry)
                parts = recalled or self._compiled(source, entry)
        request.peers.agree(parts.plan.layout_digest)
        self.state = {name: parts.weights[name] for name in parts.state}
        return replace(parts, stats={"built": builder.built, "cached": builder.cached, **self.clock.take()})

    def _compiled(self, source: Source, entry: Entry) -> Parts:
        request, clock = self.request, self.clock
        with entry.listening():
            with clock.timed("lower", "Lowering"):
                lowered = stages.lower(source, request)
                state = stages.own_state(lowered.gm, self.state)
            with without_autocast():
                placed = stages.place(source, lowered, request, self.builder, clock)
            parts = stages.assemble(source, lowered, placed, request, state)
        with clock.timed("cache"), paused_gc():
            entry.keep(parts, lowered)
        return parts

    def _recalled(self, entry: Entry) -> Parts | None:
        """The result of an earlier compile of this program, with engines for the current weights."""
        with self.clock.timed("cache"), paused_gc():
            found = entry.recall(self.state)
        if found is None:
            return None
        if not self.request.steps.dryrun:
            with self.clock.timed("build", "Fetching the engines of an earlier compile"):
                if self.builder.build(engine_segments(found.parts)):
                    return None  # the new weights make something fail, so it must be placed anew
        for warning in found.warnings:
            log.warning("%s", warning)
        return replace(found.parts, engines=dict(self.builder.engines))

    def rerun(self, replacements: dict[str, Any]) -> Parts:
        """Compile again, with ``replacements`` in place of the weights of those names.

        A module is exported again, since any of its attributes may have changed what it computes.
        """
        program, state = with_weights(self.program, self.state, replacements)  # which checks them
        if self.source is not None:
            with self.request.peers.sharing_errors(), host.session(), self.clock.timed("export", "Exporting"):
                fresh, build = self._export()
                self._replaced |= replacements
                program, state = with_weights(fresh, state, self._replaced)
            self.request, self.builder.settings = replace(self.request, build=build), build
        self.program, self.state = program, state
        return self.run()
