"""The private parts of Torch-TensorRT's lowering that trtsplit uses."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from trtsplit.converters.torch_trt import host

host.tensorrt_module()
_passes = importlib.import_module("torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass")
_exclusions = importlib.import_module("torch_tensorrt.dynamo.lowering.constant_fold_exclusions")

FOLD_PASS = _passes.constant_fold
#: Set on a node by Torch-TensorRT's rules, and users' own, to keep it from being folded.
NO_FOLD_KEY: str = _exclusions.CONSTANT_FOLD_EXCLUSION_META_KEY


def pre_lowering_passes() -> list[Callable[..., Any]]:
    return list(_passes.ATEN_PRE_LOWERING_PASSES.passes)


def fold_exclusion_rules() -> list[Callable[..., Any]]:
    return list(_exclusions._core._CONSTANT_FOLD_EXCLUSION_RULES.values())


def is_stock(function: Any) -> bool:
    """Whether a pass or rule is Torch-TensorRT's own. A user's wrapper that took its name is not."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return function is FOLD_PASS or home.startswith("torch_tensorrt.")
