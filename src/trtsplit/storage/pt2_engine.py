"""One engine in a ``.pt2``: Torch-TensorRT's op, with plain ops around it for what ``Boundary`` does at each call.

Where ``Boundary`` would answer a call without the engine, the graph fails an assertion instead.
"""

from __future__ import annotations

import logging
import operator
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import CustomObjArgument

from trtsplit.common import torch_private as private
from trtsplit.common.cache_ops import WRITE_AT, cache_writes, four_dimensions, position_sources
from trtsplit.common.torch_private import pytree
from trtsplit.converters.lowering.recurrent import for_shapes
from trtsplit.converters.torch_trt import archive
from trtsplit.partitioners.plan_records import Segment
from trtsplit.runtime.parts import Parts
from trtsplit.storage.pt2_graph import CPU, Writer, value_of

log = logging.getLogger("trtsplit")
aten = torch.ops.aten
#: Views that start where their source does.
_SAME_START = ("view", "_unsafe_view", "reshape", "permute", "unsqueeze", "squeeze", "expand", "contiguous")


class EngineCall:
    """Called with a segment's inputs, it writes the nodes that run its engine, and gives the segment's outputs."""

    def __init__(self, writer: Writer, parts: Parts, segment: Segment) -> None:
        self.writer, self.parts, self.segment = writer, parts, segment
        self.engine, self.twin = parts.engines[segment.name], private.fetch(parts.split, segment.name)
        #: Once written: the graph's input for the engine, and what the archive stores under it.
        self.node: fx.Node | None = None
        self.stored: Any = None

    def __call__(self, *inputs: Any) -> Any:
        w, parts, engine = self.writer, self.parts, self.engine
        self._require_profile(inputs)
        caches = self._require_runs(inputs)
        bound = [self._bind(item, caches.get(index)) for index, item in enumerate(inputs)]
        wanted, aliases = self._results(inputs), {pair[0]: pair[1] for pair in engine.aliases}
        padded = dict(enumerate(engine.padded))
        given = [
            value_of(bound[aliases[i]]) if i in aliases else self._as_given(wanted[i], padded.get(i, ()))
            for i in range(max([len(wanted), *(i + 1 for i in aliases)]))
        ]
        name = self.segment.name
        self.stored = archive.stored_engine(
            name, engine, value_of(bound), given, w.device, parts.targets, parts.runtime_flags
        )
        self.node = w.input(f"obj{name}_engine", None, first=True)
        self.node.meta["val"] = CustomObjArgument(self.node.name, archive.ENGINE_CLASS)
        call = w.add(given, archive.EXECUTE, bound, self.node)
        results = [w.add(value, operator.getitem, call, index) for index, value in enumerate(given)]
        self._require_all_set(results)
        for index, source in aliases.items():
            # This copies nothing if the engine wrote to the cache's own memory, and shows torch the write.
            cache = inputs[source]
            shaped = w.add(value_of(cache), aten.reshape_as.default, results[index], cache)
            w.add(value_of(cache), aten.copy_.default, cache, shaped)
            results[index] = cache
        for index, value in enumerate(wanted):
            if index not in aliases:
                results[index] = self._unbind(results[index], value, padded.get(index, ()))
        return results[0] if len(wanted) == 1 else tuple(results[: len(wanted)])

    def _as_given(self, value: torch.Tensor, padded: tuple[int, ...]) -> torch.Tensor:
        sizes = [size + 1 if dim in padded else size for dim, size in enumerate(value.shape)]
        return self.writer.shapes.empty(sizes, _bound_dtype(value), self.writer.device)

    def _bind(self, item: Any, cache_dim: int | None) -> fx.Node:
        w, value = self.writer, value_of(item)
        if not isinstance(value, torch.Tensor):
            return w.call(aten.full.default, [1], item, dtype=torch.int64, device=w.device)
        if value.dtype != _bound_dtype(value) or value.device != w.device or not self._is_aligned(item):
            layout = {"device": w.device, "memory_format": torch.contiguous_format}
            dense = w.shapes.empty(value.shape, _bound_dtype(value), w.device)
            item = w.add(dense, aten._to_copy.default, item, dtype=dense.dtype, **layout)
        if cache_dim is not None and (cache_dim, value.ndim) != (2, 4):
            sizes = [n if isinstance(n, int) else -1 for n in four_dimensions(value.shape, cache_dim)]
            item = w.call(aten.reshape.default, item, sizes)
        return item

    def _is_aligned(self, node: Any) -> bool:
        """Whether ``node`` surely starts a block of memory. The runtime makes inputs dense, but aligns none."""
        op = node.target
        if node.op == "placeholder":
            return node in self.writer.weights
        if op is operator.getitem:
            return self._is_aligned(node.args[0])
        if not isinstance(op, private.OpOverload) or op.namespace != "aten":
            return op is archive.EXECUTE
        name = op.overloadpacket.__name__
        if name in _SAME_START:
            return self._is_aligned(node.args[0])
        is_view = "unsafe" in name or any(result.alias_info for result in private.schema(op).returns)
        return not is_view and not private.is_composite(op)

    def _unbind(self, result: fx.Node, value: torch.Tensor, padded: tuple[int, ...]) -> fx.Node:
        w = self.writer
        for dim in padded:
            sizes = list(value_of(result).shape)
            sizes[dim] = value.shape[dim]
            cut = w.shapes.empty(sizes, _bound_dtype(value), w.device)
            result = w.add(cut, aten.slice.Tensor, result, dim, 0, -1)
        if padded:
            result = w.add(value_of(result), aten.contiguous.default, result)
        if value.dtype != _bound_dtype(value):
            result = w.add(value, aten._to_copy.default, result, dtype=value.dtype)
        return result

    def _results(self, inputs: Any) -> list[torch.Tensor]:
        """Fake tensors for the segment's outputs. Dynamic sizes are followed through its graph."""
        w, names = self.writer, self.segment.outputs
        stated: list[Any] = [w.stated(name) for name in names]
        if not any(map(private.is_symbolic, stated)):
            return stated
        try:
            with w.shapes.inferring():
                found = _Shapes(self.twin, w).run(*w.shapes.moved(list(value_of(inputs)), CPU))
        except Exception:
            log.debug("The shapes of %s are taken from the Plan:", self.segment.name, exc_info=True)
            return stated
        pairs = zip(pytree.tree_leaves(found), stated, strict=True)
        return [w.shapes.empty(value.shape, plain.dtype, w.device) for value, plain in pairs]

    def _require_profile(self, inputs: Any) -> None:
        """Torch-TensorRT's Python runtime goes on after TensorRT has refused a shape."""
        w, name = self.writer, self.segment.name
        for entry in self.parts.plan.profiles:
            if entry.segment != name:
                continue
            item = inputs[self.segment.inputs.index(entry.input)]
            message = f"The engine {name} takes {entry.input} from {list(entry.least)} to {list(entry.most)}."
            shape = self.parts.plan.node(entry.input).shape
            for dim, ends in enumerate(zip(entry.least, entry.most)):
                if shape is None or not isinstance(shape[dim], int):
                    w.require_within(message, item if shape is None else w.size(item, dim), *ends)

    def _require_all_set(self, results: list[fx.Node]) -> None:
        """Engines of release 0.1.0 don't pad their outputs, and after an empty one the others may be unset."""
        w, engine = self.writer, self.engine
        if len(results) > 1 and not (self.parts.plan.profiles or engine.requires_output_allocator):
            message = f"An output of the engine {self.segment.name} is empty. Compile the model again."
            for result in results:
                if private.is_symbolic(value_of(result)):
                    w.require(message, w.call(operator.gt, w.call(aten.sym_numel.default, result), 0))

    def _require_runs(self, inputs: Any) -> dict[int, int]:
        """Check that each cache is written at consecutive positions. Gives each cache's place and dimension."""
        w, graph = self.writer, self.twin.graph
        places = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
        copies = dict(zip(places, inputs))
        w.copy(self.twin, position_sources(graph), copies)
        message = (
            f"The engine {self.segment.name} writes only one or more consecutive positions inside a cache."
        )
        dims, checked = {}, set()
        for write in cache_writes(graph):
            cache, _, dim, *where = write.args
            dims[places[cache]], size = dim, int(value_of(copies[cache]).shape[dim])
            if (key := (write.target, *where, size)) not in checked:
                checked.add(key)
                check = self._require_positions if write.target is WRITE_AT else self._require_slice
                check(message, size, *fx.map_arg(where, copies.__getitem__))
        return dims

    def _require_positions(self, message: str, size: int, positions: fx.Node, wraps: bool) -> None:
        w, count = self.writer, self.writer.size(positions, 0)
        w.require(message, w.call(operator.gt, count, 0))
        positions = w.call(aten._to_copy.default, positions, dtype=torch.int64, device=CPU)
        steps = w.call(aten.arange.default, count, dtype=torch.int64, device=CPU)
        starts = w.call(aten.sub.Tensor, w.call(aten.remainder.Scalar, positions, size), steps)
        least, most, first, last = (
            w.add(w.shapes.unknown(False), aten.item.default, w.call(op, vector))
            for vector in (positions, starts)
            for op in (aten.min.default, aten.max.default)
        )
        inside = w.call(operator.ge, least, -size * wraps), w.call(operator.lt, most, size)
        w.require(message, *inside, w.call(operator.eq, first, last))

    def _require_slice(self, message: str, size: int, start: Any, length: Any) -> None:
        w = self.writer
        w.require_within(message, start, -size, size - 1)
        end = w.call(operator.add, w.call(operator.mod, start, size), length)
        w.require(message, w.call(operator.gt, length, 0), w.call(operator.le, end, size))


class _Shapes(fx.Interpreter):
    """Runs an engine's graph on fake CPU tensors. Its weights needn't be there."""

    def __init__(self, twin: fx.GraphModule, writer: Writer) -> None:
        super().__init__(twin)
        self.writer = writer

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "get_attr":
            return super().run_node(node)
        stated = self.writer.stated(node.name)
        return self.writer.shapes.moved(super().run_node(node) if stated is None else stated, CPU)

    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return for_shapes(target)(*args, **({**kwargs, "device": CPU} if "device" in kwargs else kwargs))


def _bound_dtype(value: torch.Tensor) -> torch.dtype:
    return torch.float32 if value.dtype == torch.float64 else value.dtype
