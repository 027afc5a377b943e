"""Matrix products, attention and rotary embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from trtsplit.converters.evaluator.errors import NotChecked
from trtsplit.converters.evaluator.steps import Step
from trtsplit.converters.evaluator.values import Value, layer, partly, require, require_broadcast, wide


@layer("MATRIX_MULTIPLY")
def matrix_multiply(step: Step, a: Tensor, b: Tensor) -> Tensor:
    first, second = step.layer.op0.name, step.layer.op1.name
    left = a.unsqueeze(-2) if first == "VECTOR" else a.mT if first == "TRANSPOSE" else a
    right = b.unsqueeze(-1) if second == "VECTOR" else b.mT if second == "TRANSPOSE" else b
    require(left.shape[-1] == right.shape[-2], f"it can't multiply {list(left.shape)} by {list(right.shape)}")
    require_broadcast(left.shape[:-2], right.shape[:-2])
    if right.ndim > 2 and all(size == 1 for size in right.shape[:-2]):
        right = right.reshape(right.shape[-2:])  # one product, and no copy of a weight for each item
    result = (wide(left) @ wide(right)).to(a.dtype)
    return result.squeeze([axis for axis, op in ((-2, first), (-1, second)) if op == "VECTOR"])


@layer("EINSUM")
def einsum(step: Step, *operands: Tensor) -> Tensor:
    return torch.einsum(step.layer.equation, *map(wide, operands)).to(operands[0].dtype)


@layer("ATTENTION_INPUT", data=(0, 1, 2, 3))
def attention(step: Step, query: Tensor, key: Tensor, value: Tensor, *others: Tensor | None) -> Value:
    """The layer applies no scale of its own: a converter has to scale the query."""
    settings = step.layer.attention
    given = dict(zip(step.inputs[3:], others))
    mask, lengths = (_optional(settings, name, given) for name in ("mask", "key_value_lengths"))
    forms = {
        getattr(settings, name).name for name in ("query_form", "key_value_form") if hasattr(settings, name)
    }
    if forms - {"PADDED_BHND"} or sum(t is not None for t in others) > (mask is not None) + (
        lengths is not None
    ):
        raise NotChecked("packed or quantized attention is unknown to the evaluator")
    heads, shared = query.shape[1], key.shape[1]
    require(
        shared
        and heads % shared == 0
        and key.shape[1:3] == value.shape[1:3]
        and query.shape[3] == key.shape[3],
        f"its query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)} don't fit",
    )
    require_broadcast(query.shape[:1], key.shape[:1], value.shape[:1])
    key, value = (wide(t).repeat_interleave(heads // shared, 1) for t in (key, value))
    scores = wide(query) @ key.mT
    rows, columns = torch.arange(scores.shape[2])[:, None], torch.arange(scores.shape[3])
    ends = torch.tensor(scores.shape[3]) if lengths is None else lengths.reshape(-1, 1, 1, 1)
    allowed = (columns < ends) & (rows >= 0)
    causal = (
        settings.causal_kind.name if hasattr(settings, "causal_kind") else settings.causal and "UPPER_LEFT"
    )
    if causal in ("UPPER_LEFT", "LOWER_RIGHT"):
        allowed = allowed & (columns <= rows + (ends - scores.shape[2] if causal == "LOWER_RIGHT" else 0))
    if mask is not None:
        require_broadcast(mask.shape, scores.shape)
        allowed = allowed & (mask if mask.dtype == torch.bool else mask != -torch.inf)
        scores = scores if mask.dtype == torch.bool else scores + wide(mask)
    if settings.norm_op.name == "SOFTMAX":
        scores = scores.masked_fill(~allowed, -torch.inf).softmax(-1)
    elif not allowed.all():
        raise NotChecked("a mask without a softmax has no documented meaning")
    empty = ~allowed.any(-1, keepdim=True)
    return partly((scores @ value).to(query.dtype), empty, "an attention row in which every key is masked")


def _optional(settings: object, name: str, given: dict[object, Tensor | None]) -> Tensor | None:
    wire = getattr(settings, name, None)
    return None if wire is None else given[wire]


@layer("ROTARY_EMBEDDING", data=(0, 1, 2))
def rotary_embedding(
    step: Step, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None
) -> Value:
    bad = torch.tensor(False)
    if positions is not None:
        outside = (positions < 0) | (positions >= len(cos))
        cos, sin = (table[positions.masked_fill(outside, 0)] for table in (cos, sin))
        bad = outside[:, None, :, None]
    width = step.layer.rotary_embedding_dim or x.shape[-1]
    cos, sin, turned = wide(cos).unsqueeze(1), wide(sin).unsqueeze(1), wide(x[..., :width])
    pair = -1 if step.layer.interleaved else -2
    a, b = turned.unflatten(-1, (-1, 2) if step.layer.interleaved else (2, -1)).unbind(pair)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair).flatten(-2).to(x.dtype)
    return partly(torch.cat([turned, x[..., width:]], -1), bad, "a position that is out of range")
