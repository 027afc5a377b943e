"""Recognises a functional update: a node whose value is an earlier tensor with a part of it changed.

Export turns ``cache[1, :, 4:8] = x`` into views of the cache, a copy, and one op for each view that puts
the result back into a new whole tensor. This reads that pattern backwards.
"""

from __future__ import annotations

import contextlib
import logging
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true as surely

from trtsplit.common import process
from trtsplit.common import torch_private as private
from trtsplit.partitioners.analysis.bodies import readers_of
from trtsplit.partitioners.analysis.op_traits import traits_of

aten = torch.ops.aten

#: A view op, and its arguments after the tensor.
Step = tuple[Any, tuple[Any, ...]]

_RESHAPES = (aten._reshape_copy.default, aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_PARTIAL = "index_put index_copy index_add index_fill index_reduce scatter scatter_add scatter_reduce put"
_IN_PLACE = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for name in (*_PARTIAL.split(), "masked_scatter")
    for overload in getattr(aten, f"{name}_").overloads()
    if overload in getattr(aten, name).overloads()
} | {aten._unsafe_index_put.default: aten.index_put_.default}
_MAX_DEPTH = 32


class Update(NamedTuple):
    """Calling ``op`` on the view of ``old`` that ``steps`` give makes ``old`` equal to the updated tensor."""

    old: fx.Node
    steps: tuple[Step, ...]
    op: Any
    args: tuple[Any, ...]  # after the tensor written
    kwargs: dict[str, Any]
    #: The node that does the work in the functional graph.
    source: fx.Node
    #: The ``copy`` that reads the values there, if ``source`` gets them through one.
    reader: fx.Node | None = None


def value(item: Any) -> Any:
    """``item`` with fake tensors and symbolic sizes in place of nodes."""
    return fx.map_arg(item, lambda node: node.meta["val"])


def same_sizes(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(surely(a == b) for a, b in zip(first, second))


@contextlib.contextmanager
def unrecorded(shapes: Any) -> Iterator[None]:
    """What is tried on fake tensors in this context adds no assumptions about their sizes."""
    with contextlib.ExitStack() as stack:
        if shapes is not None:
            stack.enter_context(shapes.suppress_guards())
            stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
        yield


def find_update(new: fx.Node) -> Update | None:
    """How ``new`` is an earlier tensor of the same shape with a part changed; None if it isn't."""
    try:
        whole = value(new)
        with whole.fake_mode, unrecorded(whole.fake_mode.shape_env), process.quiet(logging.ERROR):
            return _Search(whole).peel(new, (), None, _MAX_DEPTH)
    except Exception:  # metadata is missing, or a view's shape depends on data
        return None


class _Search:
    """Two views are the same if they have the same layout on one dense stand-in for the whole tensor."""

    def __init__(self, whole: torch.Tensor) -> None:
        self.whole = whole.new_empty(whole.shape)

    def peel(self, node: Any, steps: tuple[Step, ...], old: fx.Node | None, depth: int) -> Update | None:
        """``node`` holds the new contents of the view ``steps`` of ``old``, which may not be known yet."""
        if node.op != "call_function" or not depth:
            return None
        if node.target is aten.copy.default:
            return self.peel(node.args[1], steps, old, depth - 1) if _is_plain_copy(node) else None
        if undo := _inverse(node):
            return self.peel(node.args[0], (*steps, undo), old, depth - 1)
        if found := _put_back(node):
            base, more, part = found
            if not (old := self.origin(base, steps, old)):
                return None
            steps = (*steps, *more)
            return self.peel(part, steps, old, depth - 1) or _copying(old, steps, part, node)
        if node.target in _IN_PLACE and (old := self.origin(node.args[0], steps, old)):
            # In copy(view, x) the view gives only a shape. Taking x itself leaves the old contents unread.
            reader: Any = next(filter(_is_plain_copy, node.args[1:]), None)
            args = tuple(arg.args[1] if reader and arg is reader else arg for arg in node.args[1:])
            return Update(old, steps, _IN_PLACE[node.target], args, node.kwargs, node, reader)
        return None

    def origin(self, node: Any, steps: tuple[Step, ...], old: fx.Node | None) -> fx.Node | None:
        """The whole tensor of which ``node`` is the view ``steps``. It must be ``old``, if that is given."""
        wanted = self.view(steps)
        taken: list[Step] = []
        for _ in range(_MAX_DEPTH if wanted is not None else 0):
            fits = node is old or (old is None and _alike(value(node), self.whole))
            if fits and _same_place(self.view(tuple(taken)), wanted):
                return node
            if node.op != "call_function" or node is old:
                break
            if node.target in _RESHAPES:
                taken.insert(0, (aten.view.default, node.args[1:]))
            elif (traits := traits_of(node.target)).view and traits.aliases and not node.kwargs:
                taken.insert(0, (node.target, node.args[1:]))
            else:
                break
            node = node.args[0]
        return None

    def view(self, steps: tuple[Step, ...]) -> Any:
        tensor = self.whole
        for op, args in steps:
            try:
                tensor = op(tensor, *value(args))
            except (RuntimeError, ValueError):  # a reshape that has to copy
                return None
        return tensor


def _alike(a: Any, b: torch.Tensor) -> bool:
    return isinstance(a, torch.Tensor) and a.dtype == b.dtype and same_sizes(a.shape, b.shape)


def _is_plain_copy(node: Any) -> bool:
    """Whether it is a ``copy`` that neither casts nor broadcasts."""
    return getattr(node, "target", None) is aten.copy.default and _alike(value(node.args[1]), value(node))


def _same_place(a: Any, b: torch.Tensor) -> bool:
    if not (_alike(a, b) and surely(a.storage_offset() == b.storage_offset())):
        return False
    return all(surely(size == 1) or surely(x == y) for size, x, y in zip(a.shape, a.stride(), b.stride()))


def _copying(old: fx.Node, steps: tuple[Step, ...], part: Any, source: fx.Node) -> Update:
    """A plain copy of ``part``. In ``copy(view, x)`` the view gives only a shape, so ``x`` is copied directly."""
    inner = part
    more: list[Step] = []
    while inner.op == "call_function" and inner.target not in _RESHAPES and (undo := _inverse(inner)):
        inner, more = inner.args[0], [*more, undo]
    if inner.target is aten.copy.default and isinstance(inner.args[1], fx.Node):
        return Update(old, (*steps, *more), aten.copy_.default, (inner.args[1],), {}, source, inner)
    return Update(old, steps, aten.copy_.default, (part,), {}, source)


def _inverse(node: Any) -> Step | None:
    """For an op that only relabels every element of its input, the view that undoes it."""
    op, args = node.target, node.args
    if op is aten.permute.default:
        order = [dim % len(args[1]) for dim in args[1]]
        return op, ([order.index(dim) for dim in range(len(order))],)
    if op is aten.transpose.int or op is aten.t.default or op is aten.alias.default:
        return op, args[1:]
    if op is aten.unsqueeze.default:
        return aten.squeeze.dim, (args[1] % value(node).ndim,)
    if op in _RESHAPES or op in (aten.squeeze.dim, aten.squeeze.dims):
        sizes = [size if isinstance(size, int) else -1 for size in value(args[0]).shape]
        return (aten.view.default, (sizes,)) if sizes.count(-1) <= 1 else None
    return None


def _put_back(node: Any) -> tuple[fx.Node, tuple[Step, ...], fx.Node] | None:
    """If ``node`` is a tensor with one view of it replaced: that tensor, the view, and the replacement."""
    op, args = node.target, node.args
    if op is aten.slice_scatter.default and not node.kwargs:
        return args[0], (_slice(*args[2:]),), args[1]
    if op is aten.select_scatter.default and not node.kwargs:
        return args[0], ((aten.select.int, args[2:]),), args[1]
    if op is aten.diagonal_scatter.default and not node.kwargs:
        return args[0], ((aten.diagonal.default, args[2:]),), args[1]
    if op is aten.scatter.src:
        return _scattered_slice(node)
    return _joined_slice(node) if op is aten.cat.default and not node.kwargs else None


def _slice(dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Step:
    return aten.slice.Tensor, (dim, start or 0, end, step)


def scattered_positions(cache: Any, dim: int, index: Any, part: Any) -> Any:
    """For a ``scatter`` that writes whole slices along ``dim``, the vector of their positions."""
    shape, sizes = list(value(cache).shape), value(index).shape
    shape[dim] = sizes[dim]
    if not (same_sizes(shape, sizes) and same_sizes(shape, value(part).shape)):
        return None
    column = index.args[0] if index.target is aten.expand.default else index
    shape = [1] * len(shape)
    shape[dim] = sizes[dim]
    if not same_sizes(value(column).shape, shape):
        return None
    while column.target in (*_RESHAPES, aten.unsqueeze.default) and value(column).ndim != 1:
        column = column.args[0]
    return column if value(column).ndim == 1 else None


def _scattered_slice(node: Any) -> tuple[fx.Node, tuple[Step, ...], fx.Node] | None:
    """Torch-TensorRT writes a slice with a dynamic bound as a scatter at ``arange(count) * step + start``."""
    base, dim, _, part = node.args
    shifted = scattered_positions(*node.args)
    if shifted is None or shifted.target is not aten.add.Tensor or shifted.kwargs:
        return None
    scaled, start = shifted.args
    if getattr(scaled, "target", None) is not aten.mul.Tensor:
        return None
    counted, step = scaled.args
    if getattr(counted, "target", None) is not aten.arange.start_step or counted.args[::2] != (0, 1):
        return None
    if not all(isinstance(number, int | torch.SymInt) for number in value((start, step))):
        return None
    steps = (_slice(dim, start, None, step), (aten.narrow.default, (dim, 0, counted.args[1])))
    if not surely(value(step) > 0):
        return None
    return base, ((aten.narrow.default, (dim, start, counted.args[1])),) if step == 1 else steps, part


def _joined_slice(node: Any) -> tuple[fx.Node, tuple[Step, ...], fx.Node] | None:
    """An open slice of a dynamic dimension is written as ``cat([x[:start], part])``."""
    pieces, dim = node.args[0], node.args[1] if len(node.args) > 1 else 0
    if len(pieces) != 2 or pieces[0].target is not aten.slice.Tensor or pieces[0].kwargs:
        return None
    base, *bounds = pieces[0].args
    along, start, end, step = _slice(*bounds)[1]
    whole = value(node)
    if (along - dim) % whole.ndim or (start, step) != (0, 1) or end is None or not _alike(value(base), whole):
        return None
    return base, (_slice(dim, end),), pieces[1]


def is_size_read(node: fx.Node) -> bool:
    return isinstance(node.target, private.OpOverload) and traits_of(node.target).size


def may_alias(node: fx.Node) -> bool:
    """Whether the node's value may share memory with one of its inputs."""
    if readers_of(node):  # torch refuses a branch or a loop that returns a view of its input
        return False
    return node.op == "call_function" and (node.target is operator.getitem or traits_of(node.target).aliases)
