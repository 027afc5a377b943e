"""The two ops for a write to a cache that an engine may do in place. Importing this registers them.

Lowering uses them only where TensorRT's cache update layer could do the write: ``values`` has the cache's
dtype, and its shape but for ``dim``; and the positions follow from small integer inputs and sizes.
In PyTorch they are ordinary writes in place, right for any positions. Each returns the cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx


def _write_at(cache: Tensor, values: Tensor, dim: int, positions: Tensor, wraps: bool) -> Tensor:
    """With ``wraps``, a negative position counts from the end. Without, it is an error."""
    if wraps:
        return torch.ops.aten.index_put_.default(cache, [*[None] * dim, positions], values)
    return cache.index_copy_(dim, positions, values)


def _write_run(cache: Tensor, values: Tensor, dim: int, start: int, length: int) -> Tensor:
    cache.narrow(dim, start, length).copy_(values)
    return cache


_LIBRARY = torch.library.Library("trtsplit", "FRAGMENT")
_LIBRARY.define(
    "write_at_(Tensor(a!) cache, Tensor values, int dim, Tensor positions, bool wraps) -> Tensor(a!)"
)
_LIBRARY.define(
    "write_run_(Tensor(a!) cache, Tensor values, int dim, SymInt start, SymInt length) -> Tensor(a!)"
)
_LIBRARY.impl("write_at_", _write_at, "CompositeImplicitAutograd")
_LIBRARY.impl("write_run_", _write_run, "CompositeImplicitAutograd")

WRITE_AT = torch.ops.trtsplit.write_at_.default
WRITE_RUN = torch.ops.trtsplit.write_run_.default


def is_cache_write(node: fx.Node) -> bool:
    return node.target is WRITE_AT or node.target is WRITE_RUN


def cache_writes(graph: fx.Graph) -> list[Any]:
    """The graph's calls of the two ops, in order."""
    return sorted(n for op in (WRITE_AT, WRITE_RUN) for n in graph.find_nodes(op="call_function", target=op))


def position_sources(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that the positions of the graph's cache writes are computed from, in order."""
    found = dict.fromkeys(
        n for write in cache_writes(graph) for n in write.args[3:] if isinstance(n, fx.Node)
    )
    pending = list(found)
    for node in pending:  # grows as it is read
        pending += [used for used in node.all_input_nodes if used not in found]
        found.update(dict.fromkeys(node.all_input_nodes))
    return sorted(found)


def four_dimensions(shape: Sequence[Any], dim: int) -> list[Any]:
    """The shape of the same memory that TensorRT's layer takes, in which ``dim`` is dimension 2.

    >>> four_dimensions([2, 100, 8, 64], 1)
    [2, 1, 100, 512]
    """
    return [shape[0] if dim else 1, math.prod(shape[1:dim]), shape[dim], math.prod(shape[dim + 1 :])]
