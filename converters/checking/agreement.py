"""Whether a network's results are eager's, allowing for rounding, ties and NaN."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from trtsplit.converters.checking.pieces import Piece, arguments, is_aten, word_of

#: The relative error that is put down to rounding, for the coarsest dtype in a call.
_TOLERANCE = {torch.float32: 5e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}
#: Their results jump at values that floats hold exactly, so rounding is no excuse.
_EXACT = frozenset(
    [
        "round",
        "floor",
        "ceil",
        "trunc",
        "sign",
        "sgn",
        "signbit",
        "to_copy",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "any",
        "all",
    ]
)
#: The result that holds positions, which may be those of any equal values.
_POSITIONS = {"argmax": 0, "argmin": 0, "argsort": 0} | dict.fromkeys(
    ["max", "min", "topk", "sort", "kthvalue", "median", "mode", "cummax", "cummin"], 1
)
_RESAMPLING = ("upsample", "grid_sampler")
_NUDGES = 6


class NotComparable(Exception):
    """Eager's results say nothing: they are all NaN."""


def difference(
    piece: Piece,
    inputs: Sequence[Any],
    eager: Mapping[fx.Node, Any],
    actual: Sequence[torch.Tensor],
    lenient: bool = False,
) -> str:
    """How ``actual`` differs from the results in ``eager``, which has each node's value; empty if it doesn't.

    ``lenient`` allows the rounding of the next coarser dtype, for inputs that amplify it.
    """
    dtypes = {node.meta["val"].dtype for node in piece.tensors()}
    coarsest = max(dtypes & _TOLERANCE.keys(), key=_TOLERANCE.__getitem__, default=torch.float32)
    if lenient:
        coarsest = torch.float16 if coarsest == torch.float32 else torch.bfloat16
    says_something = False
    for result, got in zip(piece.results, actual):
        wanted = eager[result].cpu()
        if got.shape != wanted.shape:
            return f"its network gives shape {list(got.shape)} where eager gives {list(wanted.shape)}"
        if got.dtype == wanted.dtype and got.dtype.itemsize > 1 and torch.equal(got, wanted):
            says_something = True
            continue
        shown = got, wanted
        got, wanted = (_without_ties(piece, result, eager, values) for values in shown)
        says_something |= not wanted.numel() or not bool(_plain(wanted).isnan().all())
        wrong = _outside(got, wanted, wanted, coarsest)
        if wrong.any() and got is shown[0] and word_of(piece.call) not in _EXACT:
            wrong &= _outside(got, *_nudged(piece, inputs, result, wanted, coarsest), coarsest)
        if wrong.any() and word_of(piece.call) in ("remainder", "fmod") and wanted.is_floating_point():
            wrong &= ~_rounded_remainder(piece.call, eager, got, wanted, coarsest)
        if wrong.any() and word_of(piece.call).startswith(_RESAMPLING) and wanted.is_floating_point():
            wrong &= ~((got.float() - wanted.float()).abs() <= _resampling_error(piece.call, eager))
        if wrong.any():
            return _describe(piece, eager, *shown, wrong)
    if not says_something:
        raise NotComparable
    return ""


def _plain(values: torch.Tensor) -> torch.Tensor:
    """In a dtype that every op takes."""
    return values.float() if values.is_floating_point() else values.long()


def _outside(got: torch.Tensor, low: torch.Tensor, high: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Where ``got`` lies outside ``low`` to ``high`` by more than rounding. Where those are NaN, it doesn't."""
    if not low.is_floating_point():
        got, low, high = map(_plain, (got, low, high))
        return (got < low) | (got > high)
    most = min(torch.finfo(low.dtype).max, torch.finfo(got.dtype).max, torch.finfo(torch.float32).max)
    # An infinity and the greatest finite value are one rounding apart.
    got, low, high = (values.float().clamp(-most, most) for values in (got, low, high))
    # A sum that cancels is only as exact as its terms, so an error counts against a typical result too.
    sizes = low.flatten()[:: 1 + low.numel() // 512].abs()
    sizes = sizes[(sizes > 0) & (sizes < most / 2)]
    typical = float(sizes.median()) if sizes.numel() else 0.0
    info = torch.finfo(dtype)
    floor = _TOLERANCE[dtype] * typical + 2 * info.eps * (min(float(sizes.max()), 1) if typical else 1)
    slack = torch.maximum(low.abs(), high.abs()) * _TOLERANCE[dtype] + (floor + info.tiny * info.eps)
    slack += (high - low) / 4  # a few nudges don't find the very ends
    return ~((got >= low - slack) & (got <= high + slack)) & ~low.isnan()


def _nudged(
    piece: Piece, inputs: Sequence[Any], result: fx.Node, wanted: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The least and greatest result of eager when its inputs move by a few roundings, or it works in float32.

    They lie far apart near a pole or a jump, and where large terms cancel.
    """
    low = high = _plain(wanted)
    generator, step = torch.Generator().manual_seed(0), 2 * torch.finfo(dtype).eps

    def moved(value: Any, direction: int) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype.itemsize > 1):
            return value
        random = torch.randint(2, value.shape, generator=generator, device="cpu") * 2 - 1
        return (value.float() * (1 + step * (direction or random))).to(value.dtype)

    for number in range(_NUDGES + 1):
        directions = [(1, -1)[(number + i) % 2] * (number < 3) for i in range(len(inputs))]
        given = list(map(moved, inputs, directions)) if number else inputs
        try:
            values = piece.run(given, torch.device("cpu"), widen=number % 2 == 0)[result]
        except Exception:
            break
        if values.shape == wanted.shape:
            low, high = torch.minimum(low, _plain(values)), torch.maximum(high, _plain(values))
    return low.to(wanted.dtype), high.to(wanted.dtype)


def _resampling_error(call: fx.Node, eager: Mapping[fx.Node, Any]) -> float:
    """What the rounding of a sample's coordinate in float32 can do, which grows with the image."""
    image = eager[call.all_input_nodes[0]]
    return 2 * torch.finfo(torch.float32).eps * max(image.shape[2:]) * float(image.abs().max())


def _rounded_remainder(
    call: fx.Node, eager: Mapping[fx.Node, Any], got: torch.Tensor, wanted: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Where a rounding of the operands explains the error, or decides between almost 0 and almost the divisor."""
    x, divisor = (
        torch.as_tensor(eager[a] if isinstance(a, fx.Node) else a).cpu().float().abs() for a in call.args[:2]
    )
    gap = torch.minimum(wanted.float().abs(), divisor - wanted.float().abs())
    gap = torch.minimum(gap, (got.float() - wanted.float()).abs())
    return gap <= 2 * torch.finfo(dtype).eps * (x + divisor)


def _without_ties(
    piece: Piece, result: fx.Node, eager: Mapping[fx.Node, Any], values: torch.Tensor
) -> torch.Tensor:
    """For positions, the elements at them. For results in no promised order, those sorted."""
    call, word = piece.call, word_of(piece.call) if is_aten(piece.call) else ""
    given, number = arguments(call), 0 if result is call else result.args[1]
    is_pool = "max_pool" in word
    if (word not in _POSITIONS and not is_pool) or given.get("stable") or "other" in given:
        return values
    source, dim = eager[call.all_input_nodes[0]].cpu(), given.get("dim", None if "argm" in word else -1)
    found = values
    if number == _POSITIONS.get(word, 1):
        if is_pool:
            dim = source.ndim - int(word.partition("pool")[2][0])
            source, found = source.flatten(dim), values.flatten(dim)
        elif dim is None or not source.ndim:
            source, found, dim = source.flatten(), values.flatten(), 0
        elif values.ndim < source.ndim:
            found = values.unsqueeze(dim)
        inside = (found >= 0) & (found < source.shape[dim])
        picked = source.gather(dim, torch.where(inside, found, 0).long())
        # As ranks, so that no tolerance applies.
        ranks = torch.searchsorted(_plain(source).unique(), _plain(picked).contiguous())
        found = torch.where(inside, ranks, -1).view(values.shape)
    return found.sort(dim or 0).values if given.get("sorted") is False and found.ndim else found


def _describe(
    piece: Piece, eager: Mapping[fx.Node, Any], got: torch.Tensor, wanted: torch.Tensor, wrong: torch.Tensor
) -> str:
    errors = (got.double() - wanted.double()).abs() / (wanted.double().abs() + 1)
    worst = int(torch.where(wrong, errors.nan_to_num(math.inf), -1).flatten().argmax())

    def show(values: Any) -> str:
        value = (
            values.broadcast_to(wrong.shape).flatten()[worst].item() if torch.is_tensor(values) else values
        )
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    text = f"its network gives {show(got)} where eager gives {show(wanted)}"
    if torch.Tag.pointwise in getattr(piece.call.target, "tags", ()) and piece.call.all_input_nodes:
        operands = [eager[x] if isinstance(x, fx.Node) else x for x in piece.call.args]
        text += f", for {' and '.join(show(x) for x in operands if x is not None)}"
    dtype = str(wanted.dtype).removeprefix("torch.")
    return f"{text} ({int(wrong.sum())} of {wrong.numel()} {dtype} values differ on a sample input)"
