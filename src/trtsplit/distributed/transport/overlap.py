"""Destinations that share memory: tied weights, or overlapping views of one buffer.

They can take only values that agree where they overlap, and that has to be known before any is written.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor


def is_expanded(tensor: Tensor) -> bool:
    """Whether some of ``tensor``'s own elements may be at one address."""
    reach = 1
    for stride, size in sorted(
        (stride, size) for stride, size in zip(tensor.stride(), tensor.shape) if size > 1
    ):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _extent(tensor: Tensor) -> int:
    """The bytes from ``tensor``'s first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (
        1 + sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape))
    ) * tensor.itemsize


def clusters(tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[list[int]]:
    """The groups of two or more among ``numbers`` whose tensors' ranges of addresses meet."""
    chosen = [tensors[number] for number in numbers]
    starts = np.array([tensor.data_ptr() for tensor in chosen], dtype=np.uint64)
    ends = starts + np.array([_extent(tensor) for tensor in chosen], dtype=np.uint64)
    order = np.argsort(starts, kind="stable")
    order = order[ends[order] > starts[order]]
    meets = starts[order][1:] < np.maximum.accumulate(ends[order])[:-1]
    if not meets.any():
        return []
    groups = defaultdict(list)
    for group, position in zip([0, *np.cumsum(~meets).tolist()], order.tolist()):
        groups[group, chosen[position].device].append(numbers[position])
    return [sorted(group) for group in groups.values() if len(group) > 1]


def conflict(tensors: Sequence[Tensor], cluster: list[int], values: Mapping[int, Tensor]) -> int | None:
    """A member of ``cluster`` that wouldn't hold its value after all were written, if there is one."""
    start = min(tensors[number].data_ptr() for number in cluster) // 16 * 16
    end = max(tensors[number].data_ptr() + _extent(tensors[number]) for number in cluster)
    scratch = torch.empty(end - start, dtype=torch.uint8, device=values[cluster[0]].device)
    trials = []
    for number in cluster:  # as bytes, so that a NaN equals itself
        tensor, value = tensors[number], values[number]
        value = value.conj().resolve_conj() if tensor.is_conj() else value
        shape = (*tensor.shape, tensor.itemsize)
        strides = (*(stride * tensor.itemsize for stride in tensor.stride()), 1)
        place = scratch.as_strided(shape, strides, tensor.data_ptr() - start)
        trials.append((number, place, value.view(-1).view(torch.uint8).view(shape)))
        place.copy_(trials[-1][2])
    return next((number for number, place, data in trials if not torch.equal(place, data)), None)
