"""Layers that move elements without changing them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trtsplit.converters.evaluator.errors import NotChecked
from trtsplit.converters.evaluator.steps import Step, shape_of
from trtsplit.converters.evaluator.values import Value, along, layer, partly, require

_BAD_INDEX = "an index that is out of range, or negative on an axis of dynamic size"


@layer("SHAPE")
def shape(step: Step, x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int64)


@layer("CONDITIONAL_INPUT", "ATTENTION_OUTPUT", spread="element")
def hand_on(step: Step, x: Tensor) -> Tensor:
    return x


@layer("SHUFFLE", data=(0,))
def shuffle(step: Step, x: Tensor, dims: Tensor | None = None) -> Tensor:
    x = _transpose(x, step.layer.first_transpose)
    wanted = _setting(step, "reshape_dims", dims)
    if wanted is not None:
        if step.layer.zero_is_placeholder:
            require(0 not in wanted[x.ndim :], f"a 0 in {wanted} has no size of {list(x.shape)} to copy")
            wanted = [x.shape[i] if size == 0 else size for i, size in enumerate(wanted)]
        known = math.prod(size for size in wanted if size != -1)
        fits = known > 0 and x.numel() % known == 0 if -1 in wanted else known == x.numel()
        valid = wanted.count(-1) < 2 and min(wanted, default=0) >= -1
        require(fits and valid, f"it can't reshape {list(x.shape)} to {wanted}")
        x = x.reshape(wanted)
    return _transpose(x, step.layer.second_transpose)


def _transpose(x: Tensor, permutation: Any) -> Tensor:
    return x.permute([permutation[i] for i in range(x.ndim)])


def _setting(step: Step, field: str, given: Tensor | None) -> Any:
    """A list of integers from the layer's input, else from its field; None if neither is set."""
    if given is not None:
        return given.flatten().tolist()
    dims = getattr(step.layer, field)
    try:
        return None if dims is None else list(dims)
    except ValueError:  # how some versions of TensorRT say that it isn't set
        return None


@layer("SQUEEZE", data=(0,))
def squeeze(step: Step, x: Tensor, axes: Tensor) -> Tensor:
    dropped = axes.flatten().tolist()
    require(all(x.shape[axis] == 1 for axis in dropped), f"it can't squeeze {dropped} of {list(x.shape)}")
    return x.squeeze(dropped)


@layer("UNSQUEEZE", data=(0,))
def unsqueeze(step: Step, x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted((axes.flatten() % (x.ndim + axes.numel())).tolist()):
        x = x.unsqueeze(axis)
    return x


@layer("CONCATENATION")
def concatenation(step: Step, *parts: Tensor) -> Tensor:
    axis = step.layer.axis
    others = {(part.dtype, part.shape[:axis], part.shape[axis:][1:]) for part in parts}
    require(len(others) == 1, f"it can't join {[list(part.shape) for part in parts]} on axis {axis}")
    return torch.cat(parts, axis)


@layer("PADDING")
def padding(step: Step, x: Tensor) -> Tensor:
    (top, left), (bottom, right) = step.layer.pre_padding_nd, step.layer.post_padding_nd
    return F.pad(x, (left, right, top, bottom))


@layer("SLICE", data=(0, 4))
def slice_(step: Step, x: Tensor, *given: Tensor | None) -> Tensor:
    start, size, stride, filler, axes = (given[i] if i < len(given) else None for i in range(5))
    starts, sizes = _setting(step, "start", start), _setting(step, "shape", size)
    strides, chosen = _setting(step, "stride", stride), _setting(step, "axes", axes) or range(x.ndim)
    mode = step.layer.mode.name
    for axis, first, count, by in zip(chosen, starts, sizes, strides, strict=True):
        length, last = x.shape[axis], first + (count - 1) * by
        require(count >= 0, f"it is asked for {count} elements")
        inside = 0 <= first < length and 0 <= last < length
        if not count or 0 in sizes:
            x = x.new_zeros(_with(x.shape, axis, count))
        elif inside and (by == 0 or count == 1):
            x = x.narrow(axis, first, 1).expand(_with(x.shape, axis, count))
        elif inside and by > 0:
            x = x[(slice(None),) * (axis % x.ndim) + (slice(first, last + 1, by),)]
        else:
            require(
                inside or mode == "FILL" or (length and mode != "STRICT_BOUNDS"),
                f"it reads positions {first} to {last} of an axis of size {length}",
            )
            x = _sample(x, axis, first + torch.arange(count) * by, mode, filler)
    return x


def _with(sizes: Sequence[int], axis: int, size: int) -> list[int]:
    return [size if i == axis % len(sizes) else n for i, n in enumerate(sizes)]


def _sample(x: Tensor, axis: int, positions: Tensor, mode: str, filler: Tensor | None) -> Tensor:
    length = x.shape[axis]
    if mode == "FILL":
        value = x.new_zeros(()) if filler is None else filler.reshape(()).to(x.dtype)
        x = torch.cat([x, value.expand(_with(x.shape, axis, 1))], axis)
        positions = torch.where((positions < 0) | (positions >= length), length, positions)
    elif mode == "WRAP":
        positions = positions % length
    elif mode == "REFLECT":
        period = max(2 * length - 2, 1)
        positions = torch.minimum(positions % period, -positions % period)
    else:
        positions = positions.clamp(0, length - 1)
    return x.index_select(axis, positions)


def _positions(step: Step, x: Tensor, axis: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Safe positions on one axis of a gather's data, and which of them are undefined.

    NvInfer.h lets a negative index count from the end only where the size of the axis is static.
    """
    length, indices = x.shape[axis], indices.long()
    static = (shape_of(step.inputs[0]) or x.shape)[axis] != -1
    bad = (indices >= length) | (indices < (-length if static else 0))
    return torch.where(bad, 0, indices % max(length, 1)), bad


@layer("GATHER", data=(0,), indices=1)
def gather(step: Step, x: Tensor, indices: Tensor) -> Value:
    mode, batch = step.layer.mode.name, step.layer.num_elementwise_dims
    if mode == "ND":
        depth = indices.shape[-1]
        require(x.shape[:batch] == indices.shape[:batch], "its data and indices differ in their first sizes")
        found = [_positions(step, x, batch + i, indices[..., i]) for i in range(depth)]
        rows = [along(torch.arange(x.shape[i]), i, indices.ndim - 1) for i in range(batch)]
        result = _not_empty(x, range(batch, batch + depth))[(*rows, *(at for at, _ in found))]
        bad = torch.stack([bad for _, bad in found]).any(0)
        return partly(
            result, bad.reshape(*bad.shape, *[1] * (result.ndim - bad.ndim)) if bad.ndim else bad, _BAD_INDEX
        )
    axis = step.layer.axis % x.ndim
    at, bad = _positions(step, x, axis, indices)
    x = _not_empty(x, [axis])
    if mode == "ELEMENT":
        fits = x.ndim == at.ndim and all(i == axis or at.shape[i] <= x.shape[i] for i in range(x.ndim))
        require(fits, f"indices of shape {list(at.shape)} reach outside data of shape {list(x.shape)}")
        return partly(x.gather(axis, at), bad, _BAD_INDEX)
    if batch:  # each item of the batch has its own indices
        pairs = zip(
            x.expand(max(len(x), len(at)), *x.shape[1:]), at.expand(max(len(x), len(at)), *at.shape[1:])
        )
        result = torch.stack([_take(item, axis - 1, own) for item, own in pairs])
    else:
        result = _take(x, axis, at)
    spread = [*at.shape[:batch], *[1] * (axis - batch), *at.shape[batch:], *[1] * (x.ndim - axis - 1)]
    return partly(result, bad.reshape(spread), _BAD_INDEX)


def _take(x: Tensor, axis: int, at: Tensor) -> Tensor:
    return x.index_select(axis, at.flatten()).reshape((*x.shape[:axis], *at.shape, *x.shape[axis + 1 :]))


def _not_empty(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Something to read at position 0, where every index is out of range."""
    return x if x.numel() else x.new_zeros([max(n, 1) if i in axes else n for i, n in enumerate(x.shape)])


@layer("SCATTER", data=(0, 2), indices=1)
def scatter(step: Step, x: Tensor, indices: Tensor, updates: Tensor) -> Value:
    indices, places = indices.long(), torch.arange(x.numel()).reshape(x.shape)
    by_element = step.layer.mode.name == "ELEMENT"
    axis = step.layer.axis
    wanted = indices.shape if by_element else (*indices.shape[:-1], *x.shape[indices.shape[-1] :])
    require(updates.shape == wanted, f"its updates have shape {list(updates.shape)}, not {list(wanted)}")
    limits = torch.tensor(x.shape[axis] if by_element else x.shape[: indices.shape[-1]])
    if ((indices < 0) | (indices >= limits)).any():  # it might write anywhere
        return partly(x, torch.tensor(True), "an index that is negative or out of range")
    if by_element:
        fits = all(i == axis % x.ndim or indices.shape[i] <= x.shape[i] for i in range(x.ndim))
        require(fits, f"indices of shape {list(indices.shape)} reach outside data of shape {list(x.shape)}")
    targets = (places.gather(axis, indices) if by_element else places[indices.unbind(-1)]).flatten()
    result, new = x.flatten().clone(), updates.flatten()
    result[targets] = new
    kept = result[targets]
    clash = torch.zeros(x.numel(), dtype=torch.bool)
    clash[targets[(kept != new) & ~(kept.isnan() & new.isnan())]] = True
    return partly(result.reshape(x.shape), clash.reshape(x.shape), "different values written to one element")


@layer("KV_CACHE_UPDATE", data=(0, 1))
def cache_update(
    step: Step, cache: Tensor, update: Tensor, starts: Tensor, ends: Tensor | None = None
) -> Value:
    """The new contents. ``Evaluator`` writes them to the input."""
    if step.layer.cache_mode.name != "LINEAR":
        raise NotChecked(f"the mode {step.layer.cache_mode.name} is unknown")
    items = list(update)
    if ends is not None and step.layer.update_form.name == "PACKED_NHD":
        items = [update[a:b].transpose(0, 1) for a, b in zip(ends.tolist(), ends[1:].tolist())]
    require(
        len(items) == len(cache) == starts.numel(), "its cache, update and positions differ in batch size"
    )
    result = cache.clone()
    for row, item, start in zip(result, items, starts.flatten().tolist()):
        require(row.shape[::2] == item.shape[::2], "its cache and update differ in their heads")
        if start < 0 or start + item.shape[1] > row.shape[1]:
            return partly(cache, torch.tensor(True), f"a write at position {start} that leaves the cache")
        row[:, start : start + item.shape[1]] = item
    return Value(result)


@layer("NON_ZERO", data=())
def non_zero(step: Step, x: Tensor) -> Tensor:
    return x.nonzero().T.to(step.dtype)


@layer("ONE_HOT", data=(0, 1), spread="all")
def one_hot(step: Step, indices: Tensor, values: Tensor, depth: Tensor) -> Value:
    at = indices.unsqueeze(step.layer.axis)
    result = torch.where(
        at == along(torch.arange(int(depth)), step.layer.axis, at.ndim), values[1], values[0]
    )
    return partly(result, (at < 0) | (at >= int(depth)), "an index that is negative or out of range")


@layer("REVERSE_SEQUENCE", data=(0,))
def reverse_sequence(step: Step, x: Tensor, lengths: Tensor) -> Value:
    axis = step.layer.sequence_axis
    at, ends = along(torch.arange(x.shape[axis]), axis, x.ndim), along(lengths, step.layer.batch_axis, x.ndim)
    source = torch.where(at < ends, ends - 1 - at, at).clamp(max=x.shape[axis] - 1)
    bad = (ends < 0) | (ends > x.shape[axis])
    return partly(x.gather(axis, source.expand(x.shape)), bad, "a length that is out of range")
