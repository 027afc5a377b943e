"""Partitioning a graph as it is: ``partition``, and the two drop-ins for Torch-TensorRT."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch import fx

from trtsplit.converters import host
from trtsplit.partitioners.errors import ModelError, SettingsError
from trtsplit.partitioners.options import check_flag, unknown_setting
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.reader import Predicate, Reading
from trtsplit.partitioners.split import apply_plan, paused_gc, split_graph

from ._settings import PLACEMENT, take_options, take_plan


def partition(
    gm: fx.GraphModule, is_supported: Callable[[fx.Node], bool] | None = None, **settings: Any
) -> tuple[fx.GraphModule, Plan]:
    """Split ``gm`` into TensorRT and PyTorch segments. Returns the split module and its Plan.

    ``gm`` isn't lowered or changed, and nothing is built. Support comes from Torch-TensorRT's
    converter registry, or from ``is_supported``, a ``node -> bool`` or an ``OperatorSupportBase``,
    with which TensorRT needn't be installed. Writes, draws and side effects stay in PyTorch either way.
    """
    _check_graph(gm)
    plan, options = take_plan(settings, gm.graph)
    heal = settings.pop("heal", False)
    check_flag("heal", heal)
    inline = not options.use_fast_partitioner
    if is_supported is not None:
        if not (callable(is_supported) or hasattr(is_supported, "is_node_supported")):
            raise SettingsError(f"is_supported must be a function of a node, not {is_supported!r}.")
        if heal:
            raise SettingsError(
                "heal=True contradicts is_supported: healing works from TensorRT's own support."
            )
        for name in settings:
            raise unknown_setting(name, [*PLACEMENT, "is_supported", "plan"])
        with paused_gc():
            reading = Reading(gm, Predicate(is_supported, gm), options)
            split = apply_plan(reading, plan, inline) if plan else split_graph(reading, options, inline)
            split.warn()
            return split.module, plan or split.plan()
    for name in settings:
        if callable(settings[name]) and not host.is_installed():
            raise unknown_setting(name, ["is_supported"])
    with host.session():
        from trtsplit.converters import internals
        from trtsplit.converters.planner import Planner
        from trtsplit.converters.settings import build_settings

        build = build_settings(settings, [*PLACEMENT, "is_supported", "plan", "heal"])
        with internals.registry_settings(build.trt):
            planner = Planner(gm, options, build, heal, inline)
            split = planner.replay(plan) if plan else planner.place()
    split.warn()
    return split.module, plan or planner.plan(split)


def fast_partition(
    gm: fx.GraphModule,
    min_block_size: int = 5,
    torch_executed_ops: Collection[Any] | None = None,
    require_full_compilation: bool = False,
    skip_fusion: bool = False,
    *,
    torch_executed_modules: Collection[Any] | None = None,
    assume_full_support: bool = False,
    **controls: Any,
) -> tuple[fx.GraphModule, Any]:
    """A drop-in for ``torch_tensorrt.dynamo.partitioning.fast_partition``.

    ``skip_fusion`` and ``assume_full_support`` are shortcuts there and change nothing here.
    ``controls`` are those of ``enabled``; ``heal`` and ``recover`` are off unless given.
    """
    common = (min_block_size, torch_executed_ops, require_full_compilation, torch_executed_modules)
    return _drop_in(gm, True, *common, controls)


def global_partition(
    gm: fx.GraphModule,
    min_block_size: int = 5,
    torch_executed_ops: Collection[Any] | None = None,
    require_full_compilation: bool = False,
    *,
    torch_executed_modules: Collection[Any] | None = None,
    **controls: Any,
) -> tuple[fx.GraphModule, Any]:
    """A drop-in for ``torch_tensorrt.dynamo.partitioning.global_partition``; see ``fast_partition``."""
    common = (min_block_size, torch_executed_ops, require_full_compilation, torch_executed_modules)
    return _drop_in(gm, False, *common, controls)


CONTROLS = (
    "torch_executed_modules",
    "keep_whole_modules",
    "max_engines",
    "max_engine_bytes",
    "heal",
    "recover",
)


def check_controls(controls: dict[str, Any]) -> None:
    for name, value in controls.items():
        if name not in CONTROLS:
            raise unknown_setting(name, CONTROLS)
        if name in ("heal", "recover"):
            check_flag(name, value)


def _drop_in(
    gm: fx.GraphModule,
    fast: bool,
    block_size: int,
    ops: Any,
    full: bool,
    modules: Any,
    controls: dict[str, Any],
) -> tuple[fx.GraphModule, Any]:
    _check_graph(gm)
    check_controls(controls)
    controls.update(
        use_fast_partitioner=fast,
        min_block_size=block_size,
        torch_executed_ops=ops,
        require_full_compilation=full,
        torch_executed_modules=modules,
    )
    with host.session():  # first, since Torch-TensorRT defines ops that the user may have named
        from trtsplit.converters import dropin

        options = take_options(controls, gm.graph)
        return dropin.partition(gm, options, controls.get("heal", False), controls.get("recover", False))


def _check_graph(gm: Any) -> None:
    if not isinstance(gm, fx.GraphModule):
        raise ModelError(
            f"Partitioning takes a torch.fx.GraphModule, not {type(gm).__name__}. "
            "For a model's plan, use trtsplit.compile(model, args, dryrun=True).plan."
        )
