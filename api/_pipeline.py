"""``compile``: export, lower, place, build."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from trtsplit.converters import host
from trtsplit.converters.cache import EngineCache
from trtsplit.partitioners import torch_private as private
from trtsplit.partitioners.errors import (
    ModelError,
    SettingsError,
    StaleWeightsError,
)
from trtsplit.partitioners.options import Options
from trtsplit.partitioners.origins import find_origins
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.split import Split, paused_gc

from ._calling import Signature
from ._compiled import CompiledModel, Parts
from ._export import export, gpu_of, on_device
from ._peers import Peers
from ._settings import PLACEMENT, STEPS, Steps, take_plan, take_steps

if TYPE_CHECKING:
    from trtsplit.converters.builder import Builder
    from trtsplit.converters.settings import BuildSettings

log = logging.getLogger("trtsplit")


def compile(
    model: nn.Module | ExportedProgram,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **settings: Any,
) -> CompiledModel:
    """Cut ``model`` into segments and build a TensorRT engine for each that TensorRT takes.

    ``args``, ``kwargs`` and ``dynamic_shapes`` are as for ``torch.export.export``; an ExportedProgram
    needs none of them. ``model`` isn't changed. The settings are listed in docs/settings.md.
    """
    peers = Peers(model)
    with peers.sharing_errors(), host.session():
        from trtsplit.converters.builder import Builder
        from trtsplit.converters.settings import build_settings

        plan, options = take_plan(settings)
        steps = take_steps(settings)
        build = build_settings(settings, [*PLACEMENT, *STEPS, "plan"])
        if options.require_full_compilation and build.trt.fallback_data_dependent_ops:
            raise SettingsError("fallback_data_dependent_ops=True contradicts require_full_compilation=True.")
        cache = None if steps.cache_dir is None else EngineCache(steps.cache_dir, steps.engine_cache_size)
        builder = Builder(build, cache, steps.build_workers, steps.progress)
        job = Job(
            options, steps, build, builder, plan, peers, model if isinstance(model, nn.Module) else None
        )
        with job.timed("export", "Exporting"):
            job.program = export(model, args, kwargs, dynamic_shapes)
    return CompiledModel(job.run(), steps.fallback_backend, job)


@dataclass
class Job:
    """One model's compile. Running it again builds only the engines whose weights have changed."""

    options: Options
    steps: Steps
    settings: BuildSettings
    builder: Builder
    plan: Plan | None
    peers: Peers
    source: nn.Module | None
    program: ExportedProgram = field(init=False)
    seconds: dict[str, float] = field(default_factory=dict)
    state: dict[str, torch.Tensor] = field(default_factory=dict)

    @contextlib.contextmanager
    def timed(self, phase: str, message: str = "") -> Iterator[None]:
        if message:
            log.info("%s ...", message)
        start = time.perf_counter()
        yield
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start

    def replace_weights(self, tensors: dict[str, Any]) -> None:
        program = private.copy_program(self.program)
        names = program.graph_signature
        paths = {
            **names.inputs_to_parameters,
            **names.inputs_to_buffers,
            **names.inputs_to_lifted_tensor_constants,
        }
        state = dict(self.state)
        for node in program.graph.find_nodes(op="placeholder"):
            if (path := paths.get(node.name)) is not None:
                table = (
                    state
                    if path in state
                    else program.state_dict
                    if path in program.state_dict
                    else program.constants
                )
                tensor, old = tensors.get(path, table[path]), node.meta["val"]
                if not isinstance(tensor, torch.Tensor) or (tensor.dtype, tensor.shape) != (
                    old.dtype,
                    old.shape,
                ):
                    raise StaleWeightsError(
                        f"{path} is no longer {old.dtype}{list(old.shape)}. Compile the model again."
                    )
                table[path] = tensor
        self.program, self.state = program, state

    def run(self) -> Parts:
        from trtsplit.converters import internals, keys, lowering, runtime
        from trtsplit.converters.planner import recovery_ruled_out, warn_recovered

        builder, trt = self.builder, self.settings.trt
        builder.built = builder.cached = 0
        weights = {
            name: t
            for name, t in {**self.program.constants, **self.program.state_dict}.items()
            if torch.is_tensor(t)
        }
        frozen = torch.inference_mode(any(tensor.is_inference() for tensor in weights.values()))
        with (
            self.peers.sharing_errors(),
            host.session(),
            internals.registry_settings(trt),
            frozen,
            torch.no_grad(),
        ):
            empty = next((name for name, tensor in weights.items() if tensor.is_meta), None)
            if empty and not self.steps.dryrun:
                raise ModelError(
                    f"The weight {empty} is on the meta device. Load the weights, or use dryrun=True."
                )
            device = None
            if host.has_gpu() and not empty:
                device = gpu_of(self.program) or torch.device("cuda", trt.device.gpu_id)
                trt.device.gpu_id = device.index
            with self.timed("lower", "Lowering"), paused_gc():
                skip = (
                    [entry.subject for entry in self.plan.recovered if entry.stage == "lowering"]
                    if self.plan
                    else []
                )
                lowered = lowering.lower(on_device(self.program, device), trt, self.options, skip)
                self._own_state(lowered.gm)
            if lowered.skipped and self.strict:
                first = lowered.skipped[0]
                raise recovery_ruled_out(
                    self.strict, f"the lowering pass {first.subject} failed: {first.error}"
                )
            split, plan = self._place(lowered, convert=not empty)
        self.peers.agree(plan.layout_digest)
        split.warn()
        warn_recovered(plan.recovered)
        signature = Signature.of(lowered.gm, self.program)
        signature.warn_unbounded()
        origins = find_origins(self.program, lowered.gm)
        for entry in plan.healed:
            if entry.node in origins and entry.nodes:
                origins[entry.nodes[-1]] = origins[entry.node]
        seconds, self.seconds = self.seconds, {}
        return Parts(
            plan=plan,
            split=split.module,
            engines=dict(builder.engines),
            signature=signature,
            device=device,
            weights={name: self.state.get(name, tensor) for name, tensor in weights.items()},
            state=frozenset(self.state),
            transient=frozenset(weights.keys() - self.program.state_dict.keys()),
            origins={name: origins[name] for s in plan.segments for name in s.outputs if name in origins},
            versions=keys.versions(),
            platform=host.platform_name(),
            targets=tuple(f"{major}.{minor}" for major, minor in self.settings.targets),
            runtime_flags=tuple(name for name in runtime.RUNTIME_SETTINGS if getattr(trt, name)),
            ranks=asdict(self.peers.link) if self.peers.link else None,
            stats={"built": builder.built, "cached": builder.cached}
            | {f"{k}_seconds": v for k, v in seconds.items()},
        )

    @property
    def strict(self) -> str:
        """The setting, if any, that makes a failure an error."""
        if self.options.require_full_compilation:
            return "require_full_compilation"
        return "pass_through_build_failures" if self.steps.pass_through_build_failures else ""

    def _own_state(self, gm: fx.GraphModule) -> None:
        """Give the compiled model its own copy of each buffer that it writes."""
        from trtsplit.converters.shielding import effectful

        for targets in effectful(gm).values():
            for path in (str(target.target) for target in targets if target.op == "get_attr"):
                if path not in self.state:
                    with torch.inference_mode(False):
                        self.state[path] = private.fetch(gm, path).detach().clone()
                private.attach(gm, path, self.state[path], replace=True)

    def _place(self, lowered: Any, convert: bool) -> tuple[Split, Plan]:
        from trtsplit.converters.builder import try_converting
        from trtsplit.converters.planner import Planner, engine_segments, refusal

        def attempt(segments: Mapping[str, fx.GraphModule]) -> list[Any]:
            if self.steps.dryrun:
                with self.timed("build", "Trying the converters"):
                    return try_converting(segments, self.settings, as_stock=False) if convert else []
            with self.timed("build", f"Building {len(segments)} engine(s)"):
                return self.builder.build(segments)

        planner = Planner(lowered.gm, self.options, self.settings, self.steps.heal, inline=False)
        with self.timed("partition", "Partitioning"):
            if self.plan is None:
                folder = None if self.steps.failure_dir is None else Path(self.steps.failure_dir)
                split = planner.settle(
                    attempt, self.strict, folder, self.peers.share if self.peers.link else None
                )
                plan = replace(planner.plan(split, lowered.skipped), decomposed_ops=lowered.preserved)
            else:
                split, plan = planner.replay(self.plan), self.plan
                if faults := attempt(engine_segments(split)):
                    raise refusal("A stored plan", faults)
                self.peers.share([])
        self.seconds["partition"] -= self.seconds["build"]
        return split, plan
