"""``partition``: a graph as it is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx

from trtsplit.common.process import collect_if_owed, paused_gc
from trtsplit.converters.torch_trt import host
from trtsplit.errors import ModelError, SettingsError
from trtsplit.partitioners.analysis.reader import Predicate, read
from trtsplit.partitioners.placement.options import check_flag, unknown_setting
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.split import apply_plan, split_graph
from trtsplit.pipeline.settings import PLACEMENT, take_plan


def partition(
    gm: fx.GraphModule, is_supported: Callable[[fx.Node], bool] | None = None, **settings: Any
) -> tuple[fx.GraphModule, Plan]:
    """Split ``gm`` into TensorRT and PyTorch segments. Returns the split module and its Plan.

    ``gm`` isn't lowered or changed, and nothing is built. Support comes from Torch-TensorRT's
    converter registry, or from ``is_supported``, a ``node -> bool`` or an ``OperatorSupportBase``,
    with which TensorRT needn't be installed. Writes, draws and side effects stay in PyTorch either way.
    """
    check_graph(gm)
    collect_if_owed()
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
            reading = read(gm, Predicate(is_supported, gm), options)
            split = apply_plan(reading, plan, inline) if plan else split_graph(reading, options, inline)
            split.warn()
            return split.module, plan or split.plan()
    for name in settings:
        if callable(settings[name]) and not host.is_installed():
            raise unknown_setting(name, ["is_supported"])
    with host.session():
        from trtsplit.converters.torch_trt import internals
        from trtsplit.converters.torch_trt.settings import build_settings
        from trtsplit.pipeline.planner import Planner

        build = build_settings(settings, [*PLACEMENT, "is_supported", "plan", "heal"])
        build = replace(build, edition=plan.edition) if plan else build
        with internals.registry_settings(build.trt):
            planner = Planner(gm, options, build, heal, inline)
            split = planner.replay(plan) if plan else planner.place()
    split.warn()
    return split.module, plan or planner.plan(split)


def check_graph(gm: Any) -> None:
    if not isinstance(gm, fx.GraphModule):
        raise ModelError(
            f"Partitioning takes a torch.fx.GraphModule, not {type(gm).__name__}. "
            "For a model's plan, use trtsplit.compile(model, args, dryrun=True).plan."
        )
