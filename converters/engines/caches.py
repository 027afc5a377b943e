"""The caches that an engine writes in place: how they are bound, and which calls it can take.

TensorRT's layer writes consecutive positions along dimension 2 of a 4-D input, and checks nothing.
Importing this imports no TensorRT.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.cache_ops import WRITE_AT, cache_writes, four_dimensions, position_sources
from trtsplit.common.overlap import first_overlap

aten = torch.ops.aten
_CPU = torch.device("cpu")
_SIZE_READS = (aten.sym_size.int, aten.sym_numel.default)


def as_bound(segment: fx.GraphModule) -> fx.GraphModule:
    """``segment``, or a copy in which each cache enters and leaves in the four dimensions that it is bound in."""
    if all(map(_is_bound_as_is, cache_writes(segment.graph))):
        return segment
    segment = private.copy_module(segment)
    graph = segment.graph
    for write in cache_writes(graph):
        if _is_bound_as_is(write):
            continue
        cache, _, dim = write.args[:3]
        whole = cache.meta["val"]
        sizes = [size if isinstance(size, int) else -1 for size in whole.shape]
        for reader in [user for user in cache.users if user.target is aten.sym_size.int]:
            if (size := sizes[reader.args[1]]) != -1:
                for user in list(reader.users):
                    swap = {reader: size}
                    user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda n: swap.get(n, n))  # noqa: B023
                graph.erase_node(reader)
        if any(user.op != "output" for user in write.users):
            with graph.inserting_after(write):
                restored = graph.call_function(aten.reshape.default, (write, sizes))
            restored.meta.update(write.meta)
            write.replace_all_uses_with(restored, lambda user: user.op != "output" and user is not restored)  # noqa: B023
        cache.meta["val"] = write.meta["val"] = whole.new_empty(four_dimensions(whole.shape, dim))
    return segment


def _is_bound_as_is(write: Any) -> bool:
    return bool(write.args[2] == 2 and write.meta["val"].ndim == 4)


class Run(NamedTuple):
    """The part of a cache that one call writes, as the arguments of ``narrow``."""

    dim: int
    start: int
    length: int


class Irregular(Exception):
    """The call is valid, but not one that TensorRT's layer does right."""


class CacheWrites:
    """Works out on the CPU, from a segment's inputs, where it is about to write."""

    def __init__(self, segment: fx.GraphModule) -> None:
        self._inputs = {node: i for i, node in enumerate(segment.graph.find_nodes(op="placeholder"))}
        self._writes = cache_writes(segment.graph)
        self._sources = position_sources(segment.graph)
        self._constants = {
            node: private.fetch(segment, str(node.target)).cpu()
            for node in self._sources
            if node.op == "get_attr"
        }

    def runs(self, inputs: Sequence[Any]) -> dict[int, Run]:
        """For each cache, by its place in ``inputs``, what is written.

        Raises what PyTorch would for a position outside the cache, and Irregular for other calls to avoid.
        """
        if not self._writes:
            return {}
        known, found, seen = self._evaluate(inputs), {}, {}
        for write in self._writes:
            index, dim = self._inputs[write.args[0]], write.args[2]
            cache, key = inputs[index], (write.target, write.args[3:], inputs[index].shape[dim])
            if not cache.numel():
                raise Irregular("a cache is empty")
            if key not in seen:
                where = fx.map_arg(write.args[3:], known.__getitem__)
                find = _span_of_positions if write.target is WRITE_AT else _span_of_slice
                seen[key] = find(cache, dim, *where)
            found[index] = Run(dim, *seen[key])
        if first_overlap(inputs, found):
            raise Irregular("a cache shares memory with another input")
        return found

    def _evaluate(self, inputs: Sequence[Any]) -> dict[fx.Node, Any]:
        known: dict[fx.Node, Any] = dict(self._constants)

        def on_cpu(node: fx.Node) -> Any:
            if isinstance(known[node], torch.Tensor):
                known[node] = known[node].cpu()
            return known[node]

        for node in self._sources:
            if node.op == "placeholder":
                known[node] = inputs[self._inputs[node]]
            elif node.op == "call_function":
                read = known.__getitem__ if node.target in _SIZE_READS else on_cpu
                args, kwargs = fx.map_arg((node.args, node.kwargs), read)
                kwargs = {**kwargs, "device": _CPU} if "device" in kwargs else kwargs
                known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return known


def _span_of_positions(cache: torch.Tensor, dim: int, vector: torch.Tensor, wraps: bool) -> tuple[int, int]:
    size, positions = cache.shape[dim], vector.tolist()
    for position in (min(positions, default=0), max(positions, default=0)):
        if not -size * wraps <= position < size:
            raise IndexError(f"index {position} is out of bounds for dimension {dim} with size {size}")
    positions = [position % size for position in positions]
    if not positions or positions != list(range(positions[0], positions[0] + len(positions))):
        raise Irregular("the positions written to a cache are not consecutive")
    return positions[0], len(positions)


def _span_of_slice(cache: torch.Tensor, dim: int, start: int, length: int) -> tuple[int, int]:
    if not cache.narrow(dim, start, length).shape[dim]:
        raise Irregular("the part written to a cache is empty")
    return start, length
