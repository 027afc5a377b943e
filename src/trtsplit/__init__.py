"""A fast, correct and explainable graph partitioner for Torch-TensorRT.

Names load on first use, so that importing this package imports neither torch nor TensorRT.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trtsplit.errors import (
    BuildError,
    FolderError,
    FullCompilationError,
    MissingExtraError,
    ModelError,
    PlanError,
    SettingsError,
    StaleWeightsError,
    TrtsplitError,
)

if TYPE_CHECKING:
    from trtsplit.converters.healing.healer import register_rewrite
    from trtsplit.converters.torch_trt.user_converters import register_converter
    from trtsplit.model import CompiledModel, load
    from trtsplit.partitioners.plan import Plan
    from trtsplit.partitioners.splitter import FastSplitter
    from trtsplit.pipeline.compile import compile
    from trtsplit.pipeline.dropin import disable, enable, enabled, fast_partition, global_partition
    from trtsplit.pipeline.partition import partition
    from trtsplit.pipeline.verify import verify

__all__ = [
    "BuildError",
    "CompiledModel",
    "FastSplitter",
    "FolderError",
    "FullCompilationError",
    "MissingExtraError",
    "ModelError",
    "Plan",
    "PlanError",
    "SettingsError",
    "StaleWeightsError",
    "TrtsplitError",
    "compile",
    "disable",
    "enable",
    "enabled",
    "fast_partition",
    "global_partition",
    "load",
    "partition",
    "register_converter",
    "register_rewrite",
    "verify",
]


def __getattr__(name: str) -> Any:
    home: Any
    if name == "distributed":
        import trtsplit.distributed as home

        return home
    if name == "Plan":
        import trtsplit.partitioners.plan as home
    elif name == "FastSplitter":
        import trtsplit.partitioners.splitter as home
    elif name in ("CompiledModel", "load"):
        import trtsplit.model as home
    elif name == "compile":
        import trtsplit.pipeline.compile as home
    elif name == "verify":
        import trtsplit.pipeline.verify as home
    elif name == "register_rewrite":
        import trtsplit.converters.healing.healer as home
    elif name == "register_converter":
        import trtsplit.converters.torch_trt.user_converters as home
    elif name == "partition":
        import trtsplit.pipeline.partition as home
    elif name in ("fast_partition", "global_partition", "enable", "disable", "enabled"):
        import trtsplit.pipeline.dropin as home
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "distributed"]
