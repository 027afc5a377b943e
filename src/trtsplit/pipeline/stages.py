"""The stages of a compile. Each takes the values of those before it and gives the next."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trtsplit.common import torch_private as private
from trtsplit.common.process import paused_gc
from trtsplit.converters.checking.checker import Checker
from trtsplit.converters.engines import cache_key, engine_module
from trtsplit.converters.engines.builder import Builder, try_converting
from trtsplit.converters.engines.engine import Engine, Fault
from trtsplit.converters.engines.profiles import with_profiles
from trtsplit.converters.lowering import lower as lowering
from trtsplit.converters.lowering.lower import Lowered
from trtsplit.converters.lowering.shielding import effectful
from trtsplit.converters.lowering.squeezes import keep_dynamic_dims
from trtsplit.converters.torch_trt import host
from trtsplit.converters.torch_trt.settings import BuildSettings, build_settings, check_buildable
from trtsplit.errors import ModelError, SettingsError
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.split import Split
from trtsplit.pipeline.bodies import planner_for
from trtsplit.pipeline.cpu_work import find_cpu_work
from trtsplit.pipeline.export import gpu_of
from trtsplit.pipeline.origins import find_origins
from trtsplit.pipeline.peers import Peers
from trtsplit.pipeline.planner import recovery_ruled_out, refusal, warn_recovered
from trtsplit.pipeline.ranges import warn_narrowed
from trtsplit.pipeline.settings import PLACEMENT, STEPS, Steps, take_plan, take_steps
from trtsplit.pipeline.weights import weights_of
from trtsplit.runtime.parts import Parts
from trtsplit.runtime.signature import Signature

log = logging.getLogger("trtsplit")


@dataclass(frozen=True)
class Request:
    """What the user asked for, checked."""

    options: Options
    steps: Steps
    build: BuildSettings
    plan: Plan | None
    peers: Peers

    @staticmethod
    def of(settings: dict[str, Any], peers: Peers) -> Request:
        plan, options = take_plan(settings)
        steps = take_steps(settings)
        build = build_settings(settings, [*PLACEMENT, *STEPS, "plan"])
        if not steps.dryrun:
            check_buildable(build)
        if options.require_full_compilation and build.trt.fallback_data_dependent_ops:
            raise SettingsError("fallback_data_dependent_ops=True contradicts require_full_compilation=True.")
        return Request(options, steps, replace(build, edition=plan.edition) if plan else build, plan, peers)

    @property
    def strict(self) -> str:
        """The setting, if any, that makes a failure an error."""
        if self.options.require_full_compilation:
            return "require_full_compilation"
        return "pass_through_build_failures" if self.steps.pass_through_build_failures else ""


class Stopwatch:
    """The seconds of each phase, less those of the phases inside it."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def timed(self, phase: str, message: str = "") -> Iterator[None]:
        if message:
            log.info("%s ...", message)
        start, before = time.perf_counter(), sum(self._seconds.values())
        yield
        inner = sum(self._seconds.values()) - before
        self._seconds[phase] = self._seconds.get(phase, 0.0) + time.perf_counter() - start - inner

    def take(self) -> dict[str, float]:
        seconds, self._seconds = self._seconds, {}
        return {f"{phase}_seconds": value for phase, value in seconds.items()}


@dataclass(frozen=True)
class Source:
    """An exported program, with its weights and the GPU that it is compiled for."""

    program: ExportedProgram
    weights: dict[str, torch.Tensor]
    device: torch.device | None
    has_values: bool  # False for a model on the meta device

    @property
    def is_inference(self) -> bool:
        return any(tensor.is_inference() for tensor in self.weights.values())

    def fields(self, state: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """The fields of ``Parts`` that come from here, given the model's own copies of its ``state``."""
        return {
            "device": self.device,
            "traced_on_cpu": gpu_of(self.program) is None,
            "weights": {name: state.get(name, tensor) for name, tensor in self.weights.items()},
            "state": frozenset(state),
            "transient": frozenset(self.weights.keys() - self.program.state_dict.keys()),
        }


@dataclass(frozen=True)
class Placed:
    split: Split
    plan: Plan
    engines: dict[str, Engine]


def locate(program: ExportedProgram, request: Request) -> Source:
    weights = weights_of(program)
    empty = next((name for name, tensor in weights.items() if tensor.is_meta), None)
    if empty and not request.steps.dryrun:
        raise ModelError(f"The weight {empty} is on the meta device. Load the weights, or use dryrun=True.")
    return Source(program, weights, None if empty else request.build.gpu, not empty)


def lower(source: Source, request: Request) -> Lowered:
    recovered = request.plan.recovered if request.plan else ()
    skip = [entry.subject for entry in recovered if entry.stage == "lowering"]
    with paused_gc():
        lowered = lowering.lower(
            source.program,
            request.build.trt,
            request.options,
            skip,
            request.build.edition,
        )
    if lowered.skipped and request.strict:
        first = lowered.skipped[0]
        raise recovery_ruled_out(request.strict, f"the lowering pass {first.subject} failed: {first.error}")
    if request.build.spans and request.build.edition > 1:
        keep_dynamic_dims(lowered.gm)
    return lowered


def own_state(gm: fx.GraphModule, kept: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Give ``gm`` its own copy of each buffer that it writes, or the one in ``kept``. Returns them all."""
    written = (target for targets in effectful(gm).values() for target in targets if target.op == "get_attr")
    buffers = {str(node.target): private.fetch(gm, str(node.target)) for node in written}
    state = state_of(buffers, buffers, kept)
    for path, tensor in state.items():
        private.attach(gm, path, tensor, replace=True)
    return state


def state_of(
    names: Iterable[str], weights: Mapping[str, torch.Tensor], kept: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    with torch.inference_mode(False):
        return {name: kept[name] if name in kept else weights[name].detach().clone() for name in names}


def place(source: Source, lowered: Lowered, request: Request, builder: Builder, clock: Stopwatch) -> Placed:
    """Place the nodes and build the engines, placing again around whatever fails."""
    steps, peers = request.steps, request.peers

    def attempt(segments: Mapping[str, fx.GraphModule]) -> list[Fault]:
        if steps.dryrun:
            with clock.timed("build", "Trying the converters"):
                return try_converting(segments, request.build, as_stock=False) if source.has_values else []
        with clock.timed("build", f"Building {len(segments)} engine(s)"):
            return builder.build(segments)

    planner = planner_for(lowered.gm, request.options, request.build, steps.heal)
    if steps.check_values:
        planner.checker = Checker(
            request.build, builder.cache, timed=lambda: clock.timed("check", "Checking values")
        )
    with clock.timed("partition", "Partitioning"):
        if request.plan is None:
            folder = None if steps.failure_dir is None else Path(steps.failure_dir)
            split = planner.settle(attempt, request.strict, folder, peers.share if peers.link else None)
            plan = replace(planner.plan(split, lowered.skipped), decomposed_ops=lowered.preserved)
        else:
            split, plan = planner.replay(request.plan), request.plan
            if faults := planner.check(split) or attempt(planner.segments(split)):
                raise refusal("A stored plan", faults)
            peers.share([])
    plan = replace(
        with_profiles(plan, planner.segments(split), request.build.spans),
        on_cpu=find_cpu_work(source.program, lowered.gm, gpu_of(source.program) is not None),
    )
    return Placed(split, plan, dict(builder.engines))


def assemble(
    source: Source,
    lowered: Lowered,
    placed: Placed,
    request: Request,
    state: Mapping[str, torch.Tensor],
) -> Parts:
    """Gather what the compiled model needs, and give the compile's warnings."""
    program, plan, trt = source.program, placed.plan, request.build.trt
    signature = Signature.of(lowered.gm, program, request.build.spans)
    if plan.all_engines:
        placed.split.reading.warn_unmatched()
    else:
        placed.split.warn()
    warn_recovered(entry for graph in plan.graphs() for entry in graph.plan.recovered)
    signature.warn_unbounded()
    warn_narrowed(program, request.build.spans)
    origins = find_origins(program, lowered.gm)
    for entry in plan.healed:
        if entry.node in origins and entry.nodes:
            origins[entry.nodes[-1]] = origins[entry.node]
    return Parts(
        plan=plan,
        split=placed.split.module,
        engines=placed.engines,
        signature=signature,
        origins={name: origins[name] for s in plan.segments for name in s.outputs if name in origins},
        versions=cache_key.versions(),
        platform=host.platform_name(),
        targets=tuple(f"{major}.{minor}" for major, minor in request.build.targets),
        runtime_flags=tuple(name for name in engine_module.RUNTIME_SETTINGS if getattr(trt, name)),
        ranks=asdict(request.peers.link) if request.peers.link else None,
        stats={},
        **source.fields(state),
    )
