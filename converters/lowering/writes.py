"""Turns a partial write to an input or a buffer back into a write in place.

Export computes a whole new tensor for each write, and copies the last one back when the call ends.
For a cache that moves megabytes to change kilobytes.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.cache_ops import WRITE_AT, WRITE_RUN
from trtsplit.converters.lowering import updates
from trtsplit.converters.lowering.updates import Step, Update, is_size_read, may_alias, same_sizes, value
from trtsplit.partitioners.analysis.op_traits import traits_of
from trtsplit.partitioners.analysis.values import example_size

aten = torch.ops.aten

#: The dtypes of TensorRT's cache update layer.
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
#: Positions are computed on the CPU too, before their engine runs, so no tensor on the way may be larger.
_MAX_POSITION_ELEMENTS = 1 << 16


def write_in_place(gm: fx.GraphModule) -> None:
    """Changes ``gm``. A write stays as it was if the old contents are read after the new ones."""
    graph = gm.graph
    copies: list[Any] = graph.find_nodes(op="call_function", target=aten.copy_.default)
    copies = [copy for copy in copies if copy.args[0].op in ("placeholder", "get_attr")]
    if not any(_versions(copy) for copy in copies):
        return
    _read_once(graph, {copy.args[0].target for copy in copies if copy.args[0].op == "get_attr"})
    writer = _Writer(graph, [copy.args[0] for copy in copies])
    for copy in copies:
        if [other.args[0] for other in copies if other.args].count(copy.args[0]) == 1:
            writer.rewrite(copy)


def _read_once(graph: fx.Graph, paths: set[str]) -> None:
    """Leave one node for each of these attributes, so that it has all their readers."""
    first: dict[Any, fx.Node] = {}
    for node in graph.find_nodes(op="get_attr"):
        if node.target in paths and first.setdefault(node.target, node) is not node:
            node.replace_all_uses_with(first[node.target])
            graph.erase_node(node)


def _versions(copy: Any) -> list[fx.Node]:
    """The contents after each partial write, in order. Empty unless those lead from the target to its copy."""
    target, node = copy.args[:2]
    found = []
    while isinstance(node, fx.Node) and (node.op, node.target) != (target.op, target.target):
        if not (update := updates.find_update(node)):
            return []
        found.append(node)
        node = update.old
    return found[::-1]


def _views(roots: Iterable[fx.Node], skip: fx.Node) -> dict[fx.Node, None]:
    """``roots``, and all that may share their memory other than through ``skip``."""
    found = dict.fromkeys(roots)
    pending = list(found)
    for node in pending:  # grows as it is read
        for user in node.users:
            if user in found or user is skip or not may_alias(user):
                continue
            if not traits_of(user.target).writes or user.args[0] is node:
                found[user] = None
                pending.append(user)
    return found


def _is_removable(node: fx.Node) -> bool:
    return node.op == "call_function" and not traits_of(node.target).special and not node.is_impure()


def _unneeded(node: fx.Node, kept: Iterable[fx.Node]) -> dict[fx.Node, None]:
    """``node`` and all that is computed only for it, readers first."""
    found, pending, kept = {node: None}, [node], set(kept)
    for gone in pending:  # grows as it is read
        for used in gone.all_input_nodes:
            spare = used not in found and used not in kept and _is_removable(used)
            if spare and all(user in found for user in used.users):
                found[used] = None
                pending.append(used)
    return found


def _nodes_in(items: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(items, found.append)
    return list(dict.fromkeys(found))


class _Writer:
    def __init__(self, graph: fx.Graph, targets: list[fx.Node]) -> None:
        self.graph, self.targets = graph, targets
        #: For each dynamic size of an input, that input and the dimension.
        self.dims = {
            private.expression(size): (node, dim)
            for node in reversed(graph.find_nodes(op="placeholder"))
            for dim, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
            if isinstance(size, torch.SymInt)
        }
        #: The nodes that positions may be computed from, each with the first node of the same value.
        self.early: dict[fx.Node, fx.Node] = {}
        self._find_early()

    def _find_early(self) -> None:
        """Layers often compute the same positions each for itself. Shared, they are checked once."""
        first: dict[str, fx.Node] = {}
        for node in list(self.graph.nodes):
            if self._is_early(node):
                args = node.args
                if node.target is aten.copy.default:
                    args = (value(node).dtype, tuple(value(node).shape), *args[1:])
                same = fx.map_arg((args, node.kwargs), lambda used: self.early.get(used, used))
                self.early[node] = first.setdefault(repr((node.op, str(node.target), same)), node)
            if node.target is aten.index_copy.default or node.target is aten.index_put.default:
                for used in _nodes_in(node.args[1:-1] if len(node.args) == 4 else node.args[1]):
                    if (twin := self.early.get(used, used)) is not used and twin.op == "call_function":
                        node.replace_input_with(used, twin)

    def _is_early(self, node: Any) -> bool:
        """Whether the node is a size or a small integer tensor, and is computed only from such."""
        held = node.meta.get("val")
        if isinstance(held, torch.Tensor):
            elements = torch.Size(map(example_size, held.shape)).numel()
            if held.is_floating_point() or held.is_complex() or elements > _MAX_POSITION_ELEMENTS:
                return False
        elif not isinstance(held, int | torch.SymInt):
            return False
        if node.op != "call_function" or node.target is aten._local_scalar_dense.default:
            return True  # it is an input of any engine that reads it
        if is_size_read(node):
            of_input = isinstance(held, torch.SymInt) and private.expression(held) in self.dims
            return of_input or node.args[0].op != "call_function" or node.args[0] in self.early
        ours = not isinstance(node.target, private.OpOverload) or node.target.namespace in ("aten", "prims")
        return ours and _is_removable(node) and all(used in self.early for used in node.all_input_nodes)

    def rewrite(self, copy: Any) -> None:
        target = current = copy.args[0]
        versions = _versions(copy)
        for new in versions:
            update = updates.find_update(new)
            if update is None or update.old is not current:
                return
            if not (current := self._replace(new, update, copy)):
                return
        if versions:
            copy.replace_all_uses_with(current if current.op == "call_function" else target)
            self.graph.erase_node(copy)

    def _replace(self, new: fx.Node, update: Update, copy: Any) -> fx.Node | None:
        """Write in place of computing ``new``. Returns the node that now stands for the whole tensor."""
        steps = _without_idle(update)
        if not steps and update.op is aten.copy_.default:
            return None  # it changes everything
        memory = _views([copy.args[0]], copy)
        operands = _nodes_in((steps, update.args, update.kwargs))
        if any("val" not in operand.meta for operand in operands):
            return None
        unneeded = _unneeded(new, [*operands, update.old])
        readers = [user for node in memory for user in node.users if not is_size_read(user)]
        last = max([new, *(user for user in readers if user not in unneeded and user is not copy)])
        if last is not new and any(user <= last for user in new.users):
            return None

        # An operand must keep its value until it is used, and a result its own after the call.
        held = {}
        for operand in filter(_is_tensor, operands):
            reads = (u for u in operand.users if u in unneeded or u in (update.source, update.reader))
            first = min(reads, default=new)
            if operand in memory or (_writes_between(first, last) and operand in _views(self.targets, copy)):
                with self.graph.inserting_before(first):
                    held[operand] = self._add(aten.clone.default, (operand,), update.source.meta)
        steps, args, kwargs = fx.map_arg((steps, update.args, update.kwargs), lambda n: held.get(n, n))
        for view in _views([new], copy):
            for user in [u for u in view.users if u.op == "output" or u.target is aten.copy_.default]:
                if user is not copy and (user.op == "output" or user.args[0] is not view):
                    with self.graph.inserting_before(max(view, last).next):
                        user.replace_input_with(view, self._add(aten.clone.default, (view,), view.meta))

        with self.graph.inserting_before(last.next):
            update = update._replace(steps=tuple(steps), args=args, kwargs=kwargs)
            current = self._for_engine(update) or self._for_pytorch(update)
        new.replace_all_uses_with(current)
        for node in sorted(_unneeded(new, [current]), reverse=True):
            self.graph.erase_node(node)
        return current

    def _add(self, op: Any, args: tuple[Any, ...], meta: dict[str, Any], **kwargs: Any) -> fx.Node:
        node = self.graph.call_function(op, args, kwargs)
        node.meta.update({key: item for key, item in meta.items() if key not in _OF_THE_VALUE})
        source = value(args[0])
        if traits_of(op).writes:
            node.meta["val"] = source
            return node
        mode = private.fake_mode_of([source, meta["val"]])
        with mode, updates.unrecorded(mode.shape_env):
            source = (
                source if private.fake_mode_of([source]) else mode.from_tensor(source, static_shapes=True)
            )
            node.meta["val"] = op(source, *value(args[1:]), **kwargs)
        return node

    def _for_pytorch(self, update: Update) -> fx.Node:
        view, meta = update.old, update.source.meta
        for op, args in update.steps:
            view = self._add(op, (view, *args), meta)
        write = self._add(update.op, (view, *update.args), meta, **update.kwargs)
        return update.old if update.steps else write

    def _for_engine(self, update: Update) -> fx.Node | None:
        """The write as one of our own ops, if TensorRT's layer could do it."""
        cache, meta = value(update.old), update.source.meta
        found = _run(update) if update.op is aten.copy_.default else _positions(update)
        if found is None or cache.dtype not in _DTYPES or update.kwargs:
            return None
        op, part, dim, where, length = found
        dim %= cache.ndim
        shape = [*cache.shape[:dim], length, *cache.shape[dim + 1 :]]
        static = all(isinstance(size, int) and size > 0 for size in cache.shape[1 if dim else 0 :])
        if not static or not all(node in self.early for node in _nodes_in(where)):
            return None
        selected = op is WRITE_RUN and _selects(update.steps)
        wanted = [size for i, size in enumerate(shape) if not (selected and i == dim)]
        fits = same_sizes(value(part).shape, wanted)
        if not fits and (value(part).ndim > len(wanted) or not all(isinstance(n, int) for n in wanted)):
            return None
        if value(part).device != cache.device or value(part).is_complex():
            return None
        if op is WRITE_RUN:
            if (count := self._size_node(length, update.source)) is None:
                return None
            where = (*where, count)
        if value(part).dtype != cache.dtype:
            part = self._add(aten._to_copy.default, (part,), meta, dtype=cache.dtype)
        if not fits:
            part = self._add(aten.expand.default, (part, wanted), meta)
        if selected:
            part = self._add(aten.unsqueeze.default, (part, dim), meta)
        return self._add(op, (update.old, part, dim, *where), meta)

    def _size_node(self, size: Any, before: fx.Node) -> Any:
        """``size`` as an argument: an int, or a node that is known before an engine runs."""
        if isinstance(size, int):
            return size if size > 0 else None
        expression = private.expression(size)
        for node in self.early:
            held = node.meta["val"]
            same = isinstance(held, torch.SymInt) and private.expression(held) == expression
            if same and node.users and node < before:
                return node
        if expression in self.dims:
            return self._add(aten.sym_size.int, self.dims[expression], before.meta)
        return None


_OF_THE_VALUE = ("val", "tensor_meta", "example_value", "unbacked_bindings")


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(value(node), torch.Tensor)


def _writes_between(node: fx.Node, last: fx.Node) -> bool:
    while node is not last:
        node = node.next
        if node.op == "call_function" and traits_of(node.target).writes:
            return True
    return False


def _without_idle(update: Update) -> tuple[Step, ...]:
    """The steps, less the leading and trailing slices that keep everything, as ``cache[:batch]`` often does."""
    kept: list[Step] = []
    shape = list(value(update.old).shape)
    known = True
    for op, args in update.steps:
        if known and op is aten.slice.Tensor:
            dim, start, end, step = args
            to_the_end = end is None or updates.surely(value(end) >= shape[dim])
            if (start, step) == (0, 1) and to_the_end and all(a[0] != dim for _, a in kept):
                continue
        known = known and op in (aten.slice.Tensor, aten.narrow.default)
        kept.append((op, args))
    return tuple(kept)


def _selects(steps: tuple[Step, ...]) -> bool:
    return steps[-1][0] in (aten.select.int, aten.squeeze.dim)


#: The op, the values, the dimension, the arguments that say where, and how many positions are written.
_Found = tuple[Any, fx.Node, int, tuple[Any, ...], Any]


def _run(update: Update) -> _Found | None:
    """A copy into consecutive positions along one dimension."""
    (op, args), *rest = update.steps
    cache, part = value(update.old), update.args[0]
    if op not in (aten.select.int, aten.narrow.default, aten.slice.Tensor):
        return None
    dim, start = args[0] % cache.ndim, args[1]
    if op is aten.select.int:
        length = 1
    elif op is aten.narrow.default:
        length = value(args[2])
    elif args[3] != 1:
        return None
    elif all(isinstance(n, int) for n in (start, args[2] or 0, cache.shape[dim])):
        span = range(cache.shape[dim])[start : args[2]]
        start, length = span.start, len(span)
    else:
        length = _put_back_length(update, dim)
    if rest and (
        rest != [(aten.squeeze.dim, (dim,))] or op is aten.select.int or not updates.surely(length == 1)
    ):
        return None
    return None if length is None else (WRITE_RUN, part, dim, (start,), length)


def _put_back_length(update: Update, dim: int) -> Any:
    source: Any = update.source
    return value(source.args[1]).shape[dim] if source.target is aten.slice_scatter.default else None


def _positions(update: Update) -> _Found | None:
    """A write of whole slices at a vector of positions."""
    op, args = update.op, update.args
    if update.steps:
        return None
    if op is aten.index_copy_.default:
        (dim, positions, part), wraps = args, False
    elif op is aten.scatter_.src:
        dim, part, wraps = args[0], args[2], False
        positions = updates.scattered_positions(update.old, *args)
    elif op is aten.index_put_.default and not any(args[2:]):
        given = [(dim, index) for dim, index in enumerate(args[0]) if index is not None]
        (dim, positions), part, wraps = given[0] if len(given) == 1 else (0, None), args[1], True
    else:
        return None
    if positions is None or value(positions).ndim != 1:
        return None
    if value(positions).dtype != torch.int64 and not (wraps and value(positions).dtype == torch.int32):
        return None
    return WRITE_AT, part, dim, (positions, wraps), value(positions).shape[0]
