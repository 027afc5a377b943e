"""When a share of FLOPs can be trusted: only if no op that may be heavy has gone uncounted."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from trtsplit.partitioners.placement.table import COMPUTE
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import PlanNode
from trtsplit.tools import wording
from trtsplit.tools.whole import flatten

_HEAVY = re.compile(
    r"[._]((add|badd|s|hs)?b?mm|matmul|gemm|(bi|tri)?linear|conv(olution|transpose)?(\dd)?|attention|attn"
    r"|transformer|lstm|gru|rnn|fft|[cp]dist|moe|experts?|cholesky|linalg(?!_(vector_norm|cross)))[._]"
)
# Libraries whose heavy ops can all be told by name.
_KNOWN = re.compile(r"(aten|prims?|operator|math|builtins|torch|Tensor|quantized\w*|_?c10d\w*|_dtensor)\.")


@lru_cache(maxsize=4096)
def _is_heavy(op: str) -> bool | None:
    """None if the name doesn't tell."""
    return True if _HEAVY.search(f".{op.lower()}.") else False if _KNOWN.match(op) else None


def uncounted(plan: Plan) -> list[PlanNode]:
    """The computing nodes with no FLOP count that may be heavy.

    Those are products, convolutions, attention and the like, and any custom op that reads two matrices.
    """
    flat, found = flatten(plan), []
    for node in flat.nodes:
        if node.flops or node.role != COMPUTE or (heavy := _is_heavy(node.op)) is False:
            continue
        shapes = [flat.node(name).shape or () for name in node.inputs]
        if (heavy or sum(len(shape) > 1 for shape in shapes) > 1) and not any(0 in shape for shape in shapes):
            found.append(node)
    return found


def trusted(share: float | None, in_pytorch: Sequence[bool]) -> float | None:
    """``share`` of counted FLOPs, if no count for the uncounted nodes could change it.

    ``in_pytorch`` has the side of each of those nodes.
    """
    settled = not in_pytorch or (share == 1 and not any(in_pytorch)) or (share == 0 and all(in_pytorch))
    return share if settled else None


def flop_share(plan: Plan) -> float | None:
    """The share of FLOPs in TensorRT. None if no op has a formula, or if uncounted ops could change it."""
    share = plan.flop_coverage
    return None if share is None else trusted(share, [bool(node.reason) for node in uncounted(plan)])


def why_unknown(plan: Plan) -> str:
    """Why ``flop_share`` is None."""
    nodes = uncounted(plan)
    if not nodes:
        return "no op has a FLOP formula"
    ops = wording.listing((wording.short_op(node.op) for node in nodes), 2)
    return f"{wording.count(len(nodes), 'call')} of {ops} may be heavy, with no FLOP formula"
