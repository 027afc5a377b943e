"""A compiled model's state: the buffers that it writes, such as a key-value cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtsplit.common.overlap import first_overlap
from trtsplit.errors import ModelError
from trtsplit.partitioners.analysis.values import raw_bytes
from trtsplit.runtime.parts import Parts


def note_initial(parts: Parts) -> None:
    """Keep what each buffer holds now, unless its first contents are known. One number stands for a cache of zeros."""
    for name in sorted(parts.state - parts.initial.keys()):
        tensor = parts.weights[name]
        with torch.inference_mode(False):
            kept = tensor.detach()
            if tensor.layout == torch.strided and tensor.numel() and not tensor.is_meta:
                elements = raw_bytes(tensor).view(tensor.numel(), -1)
                uniform = torch.equal(elements, elements[:1].expand_as(elements))
                kept = (kept[(0,) * kept.ndim] if uniform else kept).cpu()
            parts.initial[name] = kept.clone()


def check_apart(parts: Parts, inputs: Sequence[Any]) -> None:
    """Export orders a read of an input against no write to a buffer, so it might see the old contents."""
    names = list(parts.state)
    tensors = [*(parts.weights[name] for name in names), *inputs]
    if (pair := first_overlap(tensors, range(len(names)))) and pair[1] >= len(names):
        raise ModelError(
            f"The model writes to its buffer {names[pair[0]]}, which shares memory with the input "
            f"{parts.signature.inputs[pair[1] - len(names)].name}. Export assumed that they don't; pass a clone."
        )


def reset(parts: Parts) -> None:
    with torch.no_grad():
        for name in parts.state:
            tensor = parts.weights[name]
            tensor.copy_(parts.initial[name].to(tensor.device))


def share(ours: Parts, theirs: Parts, names: Mapping[str, str] | None) -> None:
    """Point our buffers at the memory of theirs. Nothing changes unless all of them fit."""
    if names is None:
        written = ours.state | theirs.state
        names = {name: name for name in sorted(written & ours.weights.keys() & theirs.weights.keys())}
    elif not isinstance(names, Mapping):
        raise ModelError(
            f"names must map this model's buffers to the other's, not be a {type(names).__name__}."
        )
    if not names:
        raise ModelError(
            f"There is no buffer to share. This model writes {_listed(ours)}, and the other {_listed(theirs)}. "
            "If they differ only in name, pair them with names={ours: theirs}."
        )
    for own, other in names.items():
        a, b = _buffer(ours, own, "This model"), _buffer(theirs, other, "The other model")
        if (a.dtype, a.shape, a.device) != (b.dtype, b.shape, b.device):
            raise ModelError(f"Can't share {own}, which is {_kind(a)}, with {other}, which is {_kind(b)}.")
    if len(set(names.values())) < len(names):
        raise ModelError("Two buffers of one model can't share the same buffer of the other.")
    with torch.no_grad():
        for own, memory in [(own, theirs.weights[other].detach()) for own, other in names.items()]:
            ours.weights[own].set_(memory)  # type: ignore[call-overload]


def _buffer(parts: Parts, name: str, whose: str) -> torch.Tensor:
    if name in parts.state:
        return parts.weights[name]
    if name in parts.weights:
        raise ModelError(
            f"{whose} never writes {name}, so it was compiled in as a constant and can't be shared. "
            "Pass it as an input, or list the other buffers with names=."
        )
    raise ModelError(f"{whose} has no buffer {name!r}. It writes {_listed(parts)}.")


def _kind(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"


def _listed(parts: Parts) -> str:
    names = sorted(parts.state)
    return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4) or "no buffer"
