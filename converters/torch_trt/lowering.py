"""The private parts of Torch-TensorRT's lowering that trtsplit uses."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trtsplit.converters.torch_trt import host

host.tensorrt_module()
_lowering = importlib.import_module("torch_tensorrt.dynamo.lowering")
#: The module whose ``export`` is the one that ``torch_tensorrt.compile`` calls.
TRACER = importlib.import_module("torch_tensorrt.dynamo._tracer")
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


aten = torch.ops.aten
#: For the passes that look for certain ops and do nothing else, those ops.
SOUGHT: dict[str, tuple[Any, ...]] = {
    "remove_alias": (aten.alias.default,),
    "replace_fused_rms_norm": (aten._fused_rms_norm.default,),
    "fuse_prims_broadcast": (torch.ops.prims.sum.default,),
    "replace_max_pool_with_indices": (
        aten.max_pool1d_with_indices.default,
        aten.max_pool2d_with_indices.default,
        aten.max_pool3d_with_indices.default,
    ),
    "fold_slice_into_constant_pad": (aten.constant_pad_nd.default,),
    "fuse_pad_into_convolution": (aten.constant_pad_nd.default,),
    "remove_assert_nodes": (aten._assert_scalar.default, aten._assert_tensor_metadata.default),
    "force_causal_efficient_attention": (aten._scaled_dot_product_efficient_attention.default,),
    "eliminate_sym_min_int64_max": (torch.sym_min,),
    "normalize_negative_slice_stop": (operator.neg, aten.neg.default),
    "decompose_dynamic_slice_scatter": (aten.slice_scatter.default,),
}
if torch.distributed.is_available():
    SOUGHT["fuse_distributed_ops"] = (torch.ops._c10d_functional.wait_tensor.default,)


def has_nothing_to_do(lowering_pass: Any, graph: fx.Graph) -> bool:
    sought = SOUGHT.get(lowering_pass.__name__) if is_stock(lowering_pass) else None
    return sought is not None and not any(
        graph.find_nodes(op="call_function", target=op, sort=False) for op in sought
    )


def table_for(gm: fx.GraphModule, table: dict[Any, Any]) -> dict[Any, Any]:
    """``table`` less what, since 2.15, Torch-TensorRT knows to be wrong for ``gm``'s dynamic sizes."""
    narrow = getattr(_lowering, "filter_decomposition_table", None)
    return table if narrow is None else dict(narrow(table, gm))


def without_aliases(program: ExportedProgram) -> ExportedProgram:
    """Since 2.15, Torch-TensorRT leaves ``aten.alias`` out of its table and removes it afterwards."""
    remove = getattr(_lowering.passes, "remove_alias_from_exported_program", None)
    return program if remove is None else remove(program)
