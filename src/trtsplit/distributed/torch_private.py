"""The private parts of torch that only ``distributed`` uses. tests/distributed/test_private.py pins each."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor._ops.single_dim_strategy import _ShardingPlaceholder
from torch.distributed.tensor.placement_types import _StridedShard

collectives = torch.ops._c10d_functional
concatenate_flat = torch._C._nn.flatten_dense_tensors


def copy_from_flat(tensors: list[torch.Tensor], flat: torch.Tensor) -> None:
    """The inverse of concatenate_flat, in place. A Python loop takes four times as long."""
    parts = torch._C._nn.unflatten_dense_tensors(flat, tensors)
    try:
        torch._foreach_copy_(tensors, parts)
    except RuntimeError:  # it refuses lazily conjugated or negated views
        for tensor, part in zip(tensors, parts):
            tensor.copy_(part)


def shard(dim: int, blocks: int = 1) -> Placement:
    """``dim`` is ``blocks`` equal blocks, and each rank holds its part of every block."""
    return Shard(dim) if blocks == 1 else _StridedShard(dim, split_factor=blocks)


def split_of(placement: Placement | None) -> tuple[int, int] | None:
    """The arguments of :func:`shard` that give ``placement``, or None if it isn't a shard."""
    if isinstance(placement, _StridedShard):
        return placement.dim, int(placement.split_factor)
    return (placement.dim, 1) if isinstance(placement, Shard) else None


def describe(shape: Sequence[int], dtype: torch.dtype) -> TensorMeta:
    """A contiguous tensor, as DTensor's rules take it."""
    return TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), dtype)


def dtensor_rule(op: Any) -> Callable[..., list[list[Any]]] | None:
    """DTensor's rule for ``op`` on a 1-D mesh, if it has one.

    Given ``(op, args, kwargs)`` with tensors described, the rule lists the ways to run the op: a
    placement for each output, then for each input. An int stands for any shard of that dimension.
    """
    entry = DTensor._op_dispatcher.sharding_propagator.op_single_dim_strategy_funcs.get(op)
    if entry is None:
        return None
    return lambda *call: [
        [p.dim if isinstance(p, _ShardingPlaceholder) else p for p in row] for row in entry.func(*call)
    ]


def group_named(name: str) -> dist.ProcessGroup:
    return _resolve_process_group(name)  # type: ignore[arg-type]


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    """The timeout that ``group`` was made with."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):  # a third party's backend may have no options
        return dist.default_pg_timeout
