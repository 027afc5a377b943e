"""A fast, correct and explainable graph partitioner for Torch-TensorRT.

Names load on first use, so that importing this package imports neither torch nor TensorRT.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from trtsplit.partitioners.errors import (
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
    from trtsplit.converters.healing import register_rewrite
    from trtsplit.partitioners.plan import Plan

    from ._compiled import CompiledModel
    from ._folder import load
    from ._partition import fast_partition, global_partition, partition
    from ._pipeline import compile
    from ._toggle import disable, enable, enabled
    from ._verify import verify

__all__ = [
    "BuildError",
    "CompiledModel",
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
    "register_rewrite",
    "verify",
]

_HOMES = {
    "CompiledModel": "._compiled",
    "Plan": ".partitioners.plan",
    "compile": "._pipeline",
    "load": "._folder",
    "register_rewrite": ".converters.healing",
    "verify": "._verify",
    **dict.fromkeys(("partition", "fast_partition", "global_partition"), "._partition"),
    **dict.fromkeys(("enable", "disable", "enabled"), "._toggle"),
}


def __getattr__(name: str) -> Any:
    if name == "distributed":
        return importlib.import_module(".distributed", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "distributed"]
