"""Calls for which release 0.1.0 built wrong engines, recognised from a Plan alone. Free of torch.

A Plan has each node's op, dtype, shape and line of source, but not its literal arguments or any values. So
most findings say when the call is wrong, not that it is.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping

from trtsplit.partitioners.plan_records import PlanNode, Segment

log = logging.getLogger("trtsplit")

_WHOLE = ("int32", "int64", "bool", "int")
_NUMBER = re.compile(r"(?<![\w.])\d[\d_]*\.?\d*(?:[eE][-+]?\d{1,3})?")
_THROUGH_FLOAT32 = ("neg", "prod", "max", "min", "argmax", "argmin", "ceil", "floor", "round")
_LISTED = 5


def warn_of_wrong_calls(nodes: Iterable[PlanNode], segments: Iterable[Segment]) -> None:
    """One warning for a Plan of edition 1, if its engines hold any such call."""
    by_name = {node.name: node for node in nodes}
    found: dict[tuple[str, str], PlanNode] = {}
    for name in (name for segment in segments if segment.engine for name in segment.nodes):
        if fault := _fault(by_name[name], by_name):
            found.setdefault((by_name[name].op, fault), by_name[name])
    if not found:
        return
    lines = [
        f"\n  {n.name} ({op}{', ' + n.source if n.source else ''}) {how}" for (op, how), n in found.items()
    ]
    log.warning(
        "This Plan is from trtsplit 0.1.0, whose engines can give wrong values for it. Compile the model again.%s%s",
        "".join(lines[:_LISTED]),
        f"\n  and {len(lines) - _LISTED} more" * (len(lines) > _LISTED),
    )


def _fault(node: PlanNode, by_name: Mapping[str, PlanNode]) -> str:
    inputs = [by_name[name] for name in node.inputs if name in by_name]
    if not inputs or not node.op.startswith(("aten.", "operator.")):
        return ""
    word, first = node.op.split(".")[1].lstrip("_"), inputs[0]
    dtypes = [used.dtype for used in inputs]
    if word in ("div", "truediv") and node.dtype not in _WHOLE and set(dtypes) <= set(_WHOLE):
        return "divides as integers" if dtypes != ["int32", "int32"] else ""
    if word.startswith("adaptive_avg_pool") and word[-2] != "1" and not _divides(node, first):
        return "pools over the wrong windows"
    if word.startswith("upsample_") and not _divides(first, node):
        return "misplaces its samples if it was given a scale factor"
    if node.op.endswith("batch_norm_legit.no_stats"):
        return "doesn't normalise"
    if (word == "cumsum" and node.dtype in _WHOLE) or (word in _THROUGH_FLOAT32 and first.dtype == "int32"):
        return "is inexact past 2**24"
    if (word, node.dtype) in (("where", "int64"), ("sum", "int64")) and (
        word == "where" or "int32" in dtypes
    ):
        return "is wrong past 2**31"
    if word == "index_put" or (word == "index_copy" and "index_fill" in node.code):
        return "is wrong for a negative index"
    if word == "index" and sum(dtype in _WHOLE for dtype in dtypes[1:]) > 1:
        return "is wrong for a negative index"
    if word in ("expm1", "log1p"):
        return "loses the digits of a tiny argument"
    if (word, node.dtype) == ("trunc", "bfloat16"):
        return "doesn't truncate"
    if word in ("add", "sub", "mul", "div") and dtypes == ["float16"] and _has_huge_number(node.code):
        return "overflows if its scalar is beyond float16"
    return ""


def _divides(small: PlanNode, large: PlanNode) -> bool:
    """Whether each size of ``small`` is known to divide that of ``large``."""
    return all(
        a in (1, b) or (isinstance(a, int) and isinstance(b, int) and (a == 0 or b % a == 0))
        for a, b in zip(small.shape or (), large.shape or ())
    )


def _has_huge_number(code: str) -> bool:
    return any(float(text.replace("_", "")) > 65504 for text in _NUMBER.findall(code))
