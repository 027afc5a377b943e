"""Smaller versions of a huge call that keep what a converter may get wrong.

That is: rank, parity and small divisors, which sizes are equal, the dimension that the op works along,
a convolution's kernel, stride and grouping, and the ratios of pooling and resizing.
"""

from __future__ import annotations

import contextlib
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from trtsplit.common import process
from trtsplit.common import torch_private as private
from trtsplit.converters.checking.pieces import Piece, argument_names, arguments, is_aten, tensor_of, word_of
from trtsplit.converters.healing import sandbox
from trtsplit.partitioners.analysis.recurrent import RECURRENT_OPS

#: Sizes up to this stay as they are.
_KEPT = 8
_MAX_RUN = 1 << 22
_RESHAPES = frozenset(("view", "view_copy", "reshape", "reshape_copy", "unsafe_view"))
_SHAPE_ARGUMENTS = ("size", "shape", "normalized_shape")
#: Arguments that count along the op's dimension, which can then not shrink.
_POSITIONS = frozenset(
    ("start", "end", "index", "k", "length", "split_size", "split_sizes", "chunks", "shifts")
)
_SPATIAL = re.compile(r"(?:pool|upsample)\w*(\d)d")


class _Change(NamedTuple):
    shapes: Mapping[fx.Node, list[Any]]  # for inputs and constants
    arguments: Mapping[str, Any]  # for the call
    results: Sequence[list[Any]] = ()  # the shapes of the call's results, where tracing it would be slow


def smaller(piece: Piece, traceable: bool = False) -> Iterator[Piece]:
    """Ever smaller versions of ``piece`` that the op accepts. If ``traceable``, their metadata is fake tensors."""
    call, word = piece.call, word_of(piece.call) if is_aten(piece.call) else ""
    is_fed = all(node.op != "call_function" or tensor_of(node) is None for node in call.all_input_nodes)
    changes: Iterable[_Change]
    if word in _RESHAPES:
        changes = _reshape(call) if is_fed else ()
    elif call.target in RECURRENT_OPS:
        changes = _recurrent(call) if is_fed else ()
    elif word == "convolution":
        changes = _convolution(call) if is_fed else ()
    elif word == "native_group_norm":
        changes = _group_norm(call) if is_fed else ()
    elif spatial := _SPATIAL.search(word):
        changes = _window(call, int(spatial[1])) if is_fed else ()
    else:
        changes = () if "as_strided" in word else _any_op(piece)
    # A small call runs much faster than its fake does.
    is_static = not any(private.is_symbolic(node.meta["val"]) for node in piece.tensors())
    can_run = (
        not traceable
        and bool(word)
        and call.target not in RECURRENT_OPS
        and is_static
        and piece.largest({}) <= _MAX_RUN
    )
    for change in changes:
        changed = None
        for is_real in (True, False) if can_run else (False,):
            with contextlib.suppress(Exception), process.quiet(logging.ERROR):  # it may refuse these sizes
                changed = changed or _changed(piece, change, is_real)
        if changed is not None:
            yield changed


def _small(size: Any, above: int = _KEPT, modulus: int = 6) -> Any:
    """The first size past ``above`` that leaves the same remainder; a small or dynamic size as it is."""
    return min(size, above + 1 + (size - above - 1) % modulus) if isinstance(size, int) else size


def _few(size: Any) -> Any:
    return _small(size, 1, 2)


def _shape(node: Any) -> list[Any]:
    return list(node.meta["val"].shape)


def _any_op(piece: Piece) -> Iterator[_Change]:
    """Equal sizes stay equal, and others stay in their order. The op's own dimension shrinks last."""
    given = arguments(piece.call)
    sources = [node for node in piece.tensors() if node.op != "call_function"]
    lists = {name: given[name] for name in _SHAPE_ARGUMENTS if isinstance(given.get(name), list | tuple)}
    found = [size for shape in (*map(_shape, sources), *lists.values()) for size in shape]
    dims = given.get("dim", given.get("dims", 0 if "dim" in argument_names(piece.call.target) else None))
    dims = [dim for dim in (dims if isinstance(dims, list | tuple) else [dims]) if isinstance(dim, int)]
    first = tensor_of(next(iter(piece.call.all_input_nodes), None))
    rank = first.ndim if first is not None else 0
    own = {dim % rank for dim in dims} if rank else set()
    counts = any(name in _POSITIONS and tensor_of(value) is None for name, value in given.items())

    def change(kept: set[int], above: int, modulus: int) -> _Change:
        to: dict[int, int] = {}
        for size in sorted({size for size in found if isinstance(size, int) and size > above}):
            to[size] = above = _small(size, above, modulus)

        def mapped(shape: Iterable[Any], kept: set[int]) -> list[Any]:
            return [to.get(n, n) if isinstance(n, int) and i not in kept else n for i, n in enumerate(shape)]

        shapes = {n: mapped(_shape(n), kept if len(_shape(n)) == rank else set()) for n in sources}
        return _Change(shapes, {name: mapped(sizes, set()) for name, sizes in lists.items()})

    for kept in [own] if counts or not own else [own, set()]:
        if "attention" in word_of(piece.call):  # heads stay, as their groups must divide them
            yield change({rank - 3}, _KEPT, 8)
        else:
            yield change(kept, _KEPT, 6)


def _reshape(call: fx.Node) -> Iterator[_Change]:
    """Takes common factors out of a size before and a size after."""
    source: Any = call.args[0]
    given = call.args[1]
    if not isinstance(given, list | tuple):
        return
    before, after = _shape(source), _shape(call)
    pairs = [
        (i, j) for i, a in enumerate(before) for j, b in enumerate(after) if type(a) is int and type(b) is int
    ]
    for i, j in sorted(pairs, key=lambda pair: (before[pair[0]] != after[pair[1]], -after[pair[1]])):
        common = math.gcd(before[i], after[j])
        if common > _KEPT:
            before[i], after[j] = (size // common * _small(common) for size in (before[i], after[j]))
    sizes = [
        new if type(old) is int and old >= 0 and type(new) is int else old for old, new in zip(given, after)
    ]
    yield _Change({source: before}, {argument_names(call.target)[1]: sizes})


def _convolution(call: fx.Node) -> Iterator[_Change]:
    given = arguments(call)
    x, weight, groups = given["input"], given["weight"], given["groups"]
    (batch, _, *image), (first, second, *kernel) = _shape(x), _shape(weight)
    if not isinstance(first, int):
        return
    fewer = _few(groups)
    first, second = _small(first // groups, 2, 2), _small(second, 4, 2)
    inputs, outputs = (first, second) if given["transposed"] else (second, first)
    for i, size in enumerate(image):
        stride, dilation = (given[name][i % len(given[name])] for name in ("stride", "dilation"))
        image[i] = _small(size, dilation * (kernel[i] - 1) + (1 + i) * stride + 2, 2 * stride)
    shapes = {x: [_few(batch), inputs * fewer, *image], weight: [first * fewer, second, *kernel]}
    if given["bias"] is not None:
        shapes[given["bias"]] = [outputs * fewer]
    yield _Change(shapes, {"groups": fewer})


def _group_norm(call: fx.Node) -> Iterator[_Change]:
    given = arguments(call)
    batch, channels, *image = _shape(given["input"])
    groups = _few(given["group"])
    batch, channels = _few(batch), groups * _few(channels // given["group"])
    changes = {"C": channels, "group": groups} | ({"N": batch} if isinstance(batch, int) else {})
    if isinstance(given["HxW"], int):
        image = [_small(size) for size in image]
        changes["HxW"] = math.prod(image)
    shapes = {given[name]: [channels] for name in ("weight", "bias") if given[name] is not None}
    yield _Change({**shapes, given["input"]: [batch, channels, *image]}, changes)


def _recurrent(call: fx.Node) -> Iterator[_Change]:
    """Few steps of few rows. Without a projection, the hidden size and its multiples shrink too."""
    given = arguments(call)
    states = given["hx"] if isinstance(given["hx"], list | tuple) else [given["hx"]]
    hidden = _shape(states[0])[-1]
    fewer = _small(hidden) if _shape(states[-1])[-1] == hidden else hidden

    def width(size: int) -> int:
        return size // hidden * fewer if size % hidden == 0 else size

    *lead, features = _shape(given["input"])
    batch = lead[not given["batch_first"]]
    lead = [
        _few(size) if dim != given["batch_first"] else _small(size, 3, 2) for dim, size in enumerate(lead)
    ]
    shapes = {weight: list(map(width, _shape(weight))) for weight in given["params"]}
    shapes |= {state: [_shape(state)[0], _few(batch), width(_shape(state)[-1])] for state in states}
    results = [[*lead, width(call.meta["val"][0].shape[-1])], *(shapes[state] for state in states)]
    yield _Change({**shapes, given["input"]: [*lead, width(features)]}, {}, results)


def _window(call: fx.Node, rank: int) -> Iterator[_Change]:
    """Pooling and resizing: first fewer images, then smaller ones."""
    x: Any = call.args[0]
    lead, image = [_few(size) for size in _shape(x)[:-rank]], _shape(x)[-rank:]
    yield _Change({x: [*lead, *image]}, {})
    wanted = arguments(call).get("output_size")
    if not wanted:  # 120 is a multiple of the usual strides, and of the denominators of the usual scales
        yield _Change({x: [*lead, *(_small(size, 32, 120) for size in image)]}, {})
        return
    wanted = list(wanted)
    for i, (size, result) in enumerate(zip(image, wanted)):
        if type(size) is int and type(result) is int:
            common = math.gcd(size, result)
            size, wanted[i] = (n // common * _small(common) for n in (size, result))
            # Adaptive windows are even or not by the remainder alone.
            image[i] = _small(size, _KEPT * wanted[i], wanted[i]) if "adaptive" in word_of(call) else size
    yield _Change({x: [*lead, *image]}, {"output_size": wanted})


def _changed(piece: Piece, change: _Change, is_real: bool) -> Piece:
    """A copy with ``change`` made, and the metadata that follows from it."""
    writer = private.GraphWriter()
    copies: dict[fx.Node, fx.Node] = {}
    constants = dict(piece.constants)
    with contextlib.nullcontext() if is_real else sandbox.faking([n.meta["val"] for n in piece.tensors()]):
        for node in piece.graph.nodes:
            copy = copies[node] = writer.copy(node, copies.__getitem__)
            value: Any = node.meta.get("val")
            for name, given in change.arguments.items() if node is piece.call else ():
                given = fx.map_arg(given, copies.__getitem__)
                if name in node.kwargs:
                    copy.update_kwarg(name, given)
                else:
                    copy.update_arg(argument_names(node.target).index(name), given)
            if node.op != "call_function" and isinstance(value, torch.Tensor):
                shape = change.shapes.get(node, value.shape)
                make, device = (torch.zeros, "cpu") if is_real else (torch.empty, value.device)
                sandbox.annotate(copy, make(shape, dtype=value.dtype, device=device))
            elif node is piece.call and change.results:
                copy.meta["val"] = tuple(
                    torch.empty(shape, dtype=old.dtype, device=old.device)
                    for shape, old in zip(change.results, value)
                )
            elif node.op == "call_function" and isinstance(value, torch.Tensor | tuple | list):
                args, kwargs = fx.map_arg((copy.args, copy.kwargs), lambda used: used.meta["val"])
                sandbox.annotate(copy, node.target(*args, **kwargs))
    for node in change.shapes:
        if node.name in constants:
            constants[node.name] = constants[node.name][tuple(map(slice, change.shapes[node]))].contiguous()
    return Piece(writer.graph, copies[piece.call], constants)
