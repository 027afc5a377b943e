"""Our partitioners under Torch-TensorRT's calling contract, and the patches that put them in its place."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import fx

from trtsplit.partitioners import selectors
from trtsplit.partitioners import torch_private as private
from trtsplit.partitioners.errors import BuildError
from trtsplit.partitioners.options import Options
from trtsplit.partitioners.split import Split, paused_gc
from trtsplit.partitioners.table import PLACED

from . import host, internals, shielding
from .builder import try_converting
from .planner import Planner, warn_recovered
from .settings import BuildSettings

log = logging.getLogger("trtsplit")

# 2.14 drops torch_executed_modules. It carries torch_executed_ops to every partition, refit's too.
_MODULE_PREFIX = "trtsplit-module:"


class SupportSummary:
    """What Torch-TensorRT reads from a partitioner's second result: counts and reasons by op."""

    def __init__(self, split: Split) -> None:
        reading, reasons = split.reading, split.placement.reasons
        table = reading.table

        def qualified(name: str) -> str:
            kind = name.partition(".")[0]
            if kind == "operator":
                return f"_{name}"
            return f"torch.ops.{name}" if selectors.is_registered(name) else name

        def counted(names: Any) -> dict[str, int]:
            return {qualified(name): count for name, count in Counter(names).items()}

        placed = [(row, t.name) for row, t in enumerate(reading.traits) if t and table.roles[row] in PLACED]
        self.supported_operators = counted([name for row, name in placed if row not in table.causes])
        self.unsupported_operators = counted([name for row, name in placed if row in table.causes])
        self.fallback_operators = counted([name for row, name in placed if row in reasons])
        texts = defaultdict(set)
        for row, name in placed:
            if row in reasons:
                texts[name].add(reasons[row].text)
        self.fallback_reasons = {qualified(name): found for name, found in texts.items()}

    def print_support_overview(
        self, num_trt_blocks: int | None = None, print_node_support: bool = False
    ) -> None:
        log.debug("Supported: %s\nUnsupported: %s", self.supported_operators, self.unsupported_operators)


def current_settings() -> BuildSettings:
    """The settings of the Torch-TensorRT compile in progress, or the defaults. Needs a session."""
    return BuildSettings(internals.REGISTRY.compilation_settings or internals.CompilationSettings())


def partition(
    gm: fx.GraphModule, options: Options, heal: bool, recover: bool
) -> tuple[fx.GraphModule, SupportSummary]:
    with host.session():
        settings = current_settings()
        planner = Planner(gm, options, settings, heal, inline=not options.use_fast_partitioner)
        if recover:
            # Converting resets the registry's forced ops from these settings; the verdicts have seen to those.
            plain = BuildSettings(dataclasses.replace(settings.trt, torch_executed_ops=set()))
            with internals.registry_settings(plain.trt):
                split = planner.settle(
                    lambda segments: try_converting(segments, plain, as_stock=True),
                    strict="require_full_compilation" if options.require_full_compilation else "",
                )
            warn_recovered(planner.recovered())
        else:
            split = planner.place()
    with paused_gc():
        split.warn()
        return split.module, SupportSummary(split)


@contextlib.contextmanager
def patched(
    fast: Callable[..., Any], global_: Callable[..., Any], extra: Mapping[str, Any]
) -> Iterator[None]:
    """Torch-TensorRT calls ``fast`` and ``global_``, with ``extra`` added to its own arguments."""

    def adapt(partitioner: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(partitioner)
        def call(gm: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(partitioner).bind(gm, *args, **kwargs).arguments
            given = {**given.pop("controls", {}), **given}
            ops = list(given.get("torch_executed_ops") or ())
            carried = [op for op in ops if isinstance(op, str) and op.startswith(_MODULE_PREFIX)]
            given["torch_executed_ops"] = [op for op in ops if not (isinstance(op, str) and op in carried)]
            given["torch_executed_modules"] = [
                *(given.get("torch_executed_modules") or ()),
                *extra.get("torch_executed_modules", ()),
                *(op.removeprefix(_MODULE_PREFIX) for op in carried),
            ]
            return partitioner(**{**extra, **given})

        return call

    with contextlib.ExitStack() as stack:

        def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
            stack.enter_context(host.replaced(owner, name, wrapper(getattr(owner, name))))

        stack.enter_context(host.session())
        wrap(internals.PARTITIONING, "fast_partition", lambda _: adapt(fast))
        wrap(internals.PARTITIONING, "global_partition", lambda _: adapt(global_))
        for module in internals.LOWERING_CALLERS:
            wrap(module, "post_lowering", _keeping_effects)
        compiler, refit, backend = internals.LOWERING_CALLERS
        for module in (compiler, refit):
            wrap(module, "pre_export_lowering", _keeping_draws)
        wrap(backend, "repair_input_aliasing", _refusing_lost_writes)
        for module, name in internals.COMPILE_NAMES:
            wrap(module, name, _carrying_modules)
        # Torch-TensorRT leaves its last settings in the registry, where they would steer later calls.
        stack.enter_context(internals.registry_settings(internals.REGISTRY.compilation_settings))
        yield


def _keeping_effects(post_lowering: Callable[..., fx.GraphModule]) -> Callable[..., fx.GraphModule]:
    @functools.wraps(post_lowering)
    def call(gm: fx.GraphModule, *args: Any, **kwargs: Any) -> fx.GraphModule:
        # Torch-TensorRT has its own ways with mutated buffers and with collectives; those stay its own.
        if lost := gm.meta.get(internals.UNWRITTEN_BUFFERS_KEY):
            log.warning(
                "Torch-TensorRT doesn't write back the buffers %s between calls; trtsplit.compile does.", lost
            )
        return shielding.shielded(gm, lambda gm: post_lowering(gm, *args, **kwargs), inputs_only=True)

    return call


def _keeping_draws(pre_export_lowering: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(pre_export_lowering)
    def call(*args: Any, **kwargs: Any) -> Any:
        program = private.copy_program(pre_export_lowering(*args, **kwargs))
        shielding.anchor_draws(program.graph_module)
        return program

    return call


def _refusing_lost_writes(clone_inputs: Callable[..., Any]) -> Callable[..., Any]:
    """The torch.compile backend clones every input, which loses writes. On an error it runs the graph in PyTorch."""

    @functools.wraps(clone_inputs)
    def call(gm: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if name := shielding.written_input(gm):
            raise BuildError(
                f"The graph writes to {name} in place, which Torch-TensorRT's torch.compile backend would lose. "
                "Use trtsplit.compile for this model."
            )
        return clone_inputs(gm, *args, **kwargs)

    return call


def _carrying_modules(compile_: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile_)
    def call(*args: Any, **kwargs: Any) -> Any:
        modules = selectors.module_names("torch_executed_modules", kwargs.pop("torch_executed_modules", None))
        ops = selectors.op_names(kwargs.get("torch_executed_ops"))  # a bad name fails before the slow part
        if modules or ops:
            given = selectors.as_list("torch_executed_ops", kwargs.get("torch_executed_ops"))
            kwargs["torch_executed_ops"] = {*given, *(_MODULE_PREFIX + name for name in modules)}
        return compile_(*args, **kwargs)

    return call
