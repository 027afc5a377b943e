"""Fourier transforms as matrix products, where all the complex values around them end up real.

TensorRT has neither a transform nor complex numbers. A *region* is a connected set of calls that make or
read complex tensors. One that holds a transform is rewritten whole, on pairs of real tensors, or not at all.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtsplit.common import torch_private as private
from trtsplit.converters.lowering import complex_pairs
from trtsplit.converters.lowering.complex_pairs import Pair, pair, plus
from trtsplit.converters.lowering.editing import Editor, drop_unread, dtype_of, value
from trtsplit.converters.lowering.shielding import effectful

aten = torch.ops.aten

#: The most points along one dimension. The products take n * n steps where an FFT takes n * log(n).
MAX_POINTS = 1024

_TO_COMPLEX, _TO_REAL = aten._fft_r2c.default, aten._fft_c2r.default
_TRANSFORMS = (_TO_COMPLEX, _TO_REAL, aten._fft_c2c.default)


def as_products(gm: fx.GraphModule, forced: Collection[fx.Node]) -> None:
    """Rewrite each region that can be, unless it has one of the ``forced`` nodes."""
    seen: set[fx.Node] = set()
    transforms = transforms_in(gm)
    effects = effectful(gm)
    barred = {*forced, *effects}
    written = {target.target for targets in effects.values() for target in targets if target.op == "get_attr"}
    for start in transforms:
        if start not in seen:
            region = _region(start)
            seen.update(region)
            if barred.isdisjoint(region) and all(_has_rule(n) and n.target not in written for n in region):
                _rewrite(region)
    for node in list(gm.graph.find_nodes(op="call_function", target=aten._neg_view.default)):
        if not _is_complex(node):  # how the imaginary part of a conjugate is read; it has no converter
            edit = Editor(node)
            edit.replace(edit(aten.neg.default, node.args[0]))
    drop_unread(gm)  # such as an imaginary part that nothing asks for


def transforms_in(gm: fx.GraphModule) -> list[fx.Node]:
    return sorted(n for op in _TRANSFORMS for n in gm.graph.find_nodes(op="call_function", target=op))


def _dtypes(node: fx.Node) -> list[torch.dtype]:
    return [t.dtype for t in private.pytree.tree_leaves(value(node)) if isinstance(t, Tensor)]


def _is_complex(node: fx.Node) -> bool:
    return any(dtype.is_complex for dtype in _dtypes(node))


def _region(start: fx.Node) -> list[fx.Node]:
    found, pending = {start}, [start]
    for node in pending:  # grows as it is read
        for near in (*filter(_is_complex, node.all_input_nodes), *(node.users if _is_complex(node) else ())):
            if near not in found:
                found.add(near)
                pending.append(near)
    return sorted(found)


def _has_rule(node: fx.Node) -> bool:
    if any(dtype.is_complex and dtype != torch.complex64 for dtype in _dtypes(node)):
        return False
    if node.op != "call_function":
        return node.op == "get_attr"
    if node.target in _TRANSFORMS:
        return all(_is_short(size) for size in _lengths(node)) and bool(node.args[1])
    if node.target in (aten.sym_size.int, operator.getitem, aten._assert_tensor_metadata.default):
        return True
    return node.target in complex_pairs.RULES and complex_pairs.is_plain(node)


def _lengths(node: Any) -> Iterator[Any]:
    signal = value(node if node.target is _TO_REAL else node.args[0])
    return (signal.shape[dim] for dim in node.args[1])


def _is_short(size: Any) -> bool:
    most = size if isinstance(size, int) else private.bounds(size)[1]
    return most is not None and 0 < most <= MAX_POINTS


def _rewrite(region: Sequence[fx.Node]) -> None:
    pairs: dict[fx.Node, Any] = {}
    for node in region:
        if node.op == "get_attr":  # a complex weight, which folding takes apart
            edit = Editor(node)
            weight = edit(aten.view_as_real.default, edit(aten.resolve_conj.default, node))
            pairs[node] = complex_pairs.split(edit, weight)
            weight.args[0].prepend(node)  # type: ignore[union-attr]
            continue
        edit = Editor(node)
        args: Any = fx.map_arg(node.args, lambda used: pairs.get(used, used))
        if node.target is aten._assert_tensor_metadata.default:
            continue
        if node.target is aten.sym_size.int:
            result: Any = edit(aten.sym_size.int, args[0].real, args[1])
        elif node.target is operator.getitem:
            result = Pair(*(part and edit(operator.getitem, part, args[1]) for part in args[0]))
        elif node.target in _TRANSFORMS:
            _use_frames(node)
            result = _transform(edit, pairs.get(node.args[0], node.args[0]), *node.args[1:])  # type: ignore[arg-type]
        else:
            result = complex_pairs.RULES[node.target](edit, *args, **node.kwargs)
        if _is_complex(node):
            pairs[node] = result
        else:
            node.replace_all_uses_with(result)
    for node in reversed(region):
        if not node.users:
            node.graph.erase_node(node)


def _transform(edit: Editor, x: Any, dims: Sequence[int], normalization: int, option: Any) -> Any:
    """``option`` is the last argument of each op: whether one-sided, the last size, or whether forward."""
    op, z = edit.node.target, pair(edit, x)
    *others, last = dims

    def along(z: Pair, dim: int, points: Any = None, columns: Any = None) -> Pair:
        rows = edit.size(z.real, dim)
        is_half = points is not None
        points = points if is_half else rows
        if is_half and not statically_known_true(value(rows) == value(points) // 2 + 1):
            rows = _half(edit, points)
            z = Pair(*(part and edit(aten.slice.Tensor, part, dim, 0, rows) for part in z))
        is_forward = op is _TO_COMPLEX or (op is not _TO_REAL and option)
        waves = _waves(edit, rows, columns or points, points, normalization, is_forward, is_half)
        order = list(range(value(z.real).ndim))
        order[dim], order[-1] = order[-1], order[dim]

        def swapped(z: Pair) -> Pair:
            return (
                z
                if order == sorted(order)
                else Pair(*(p and edit(aten.permute.default, p, order) for p in z))
            )

        return swapped(complex_pairs.product(aten.matmul.default, edit, swapped(z), waves))

    if op is not _TO_REAL:
        z = along(
            z, last, columns=_half(edit, edit.size(z.real, last)) if op is _TO_COMPLEX and option else None
        )
    for dim in others:
        z = along(z, dim)
    return along(z, last, points=option).real if op is _TO_REAL else z


def _half(edit: Editor, points: Any) -> Any:
    """How many frequencies describe a real signal."""
    return (
        points // 2 + 1
        if isinstance(points, int)
        else edit(operator.add, edit(operator.floordiv, points, 2), 1)
    )


def _waves(
    edit: Editor, rows: Any, columns: Any, points: Any, normalization: int, forward: bool, is_half: bool
) -> Pair:
    """The matrix of a transform. Folding computes it, in float64, unless its size is dynamic.

    With ``is_half``, a row also stands for its mirror image, which a real signal's spectrum leaves out.
    """
    exact = torch.float64 if isinstance(points, int) else torch.float32
    count = edit.cast(edit(aten.add.Tensor, edit.full([], 0, torch.int64), points), exact)
    down, across = (
        edit.cast(
            edit(aten.arange.start_step, 0, n, dtype=torch.int64, device=value(edit.node).device), exact
        )
        for n in (rows, columns)
    )
    down = edit(aten.unsqueeze.default, down, 1)

    def turns(steps: fx.Node) -> fx.Node:
        """Whole turns are dropped while the numbers are still exact."""
        return edit(aten.div.Tensor, edit(aten.remainder.Tensor, steps, count), count)

    def is_off_axis(turn: fx.Node) -> fx.Node:
        """0 where the sine is: a rounded pi would leave a trace, whose sign decides an angle."""
        return edit.cast(edit(aten.gt.Scalar, edit(aten.remainder.Scalar, turn, 0.5), 1e-5), exact)

    turn = turns(edit(aten.mul.Tensor, down, across))
    angle = edit(aten.mul.Tensor, turn, -2 * math.pi if forward else 2 * math.pi)
    parts = [
        edit(aten.cos.default, angle),
        edit(aten.mul.Tensor, edit(aten.sin.default, angle), is_off_axis(turn)),
    ]
    if is_half:
        copies = plus(edit, is_off_axis(turns(down)), 1)
        parts = [edit(aten.mul.Tensor, part, copies) for part in parts]
    if normalization:
        divisor = edit(aten.sqrt.default, count) if normalization == 1 else count
        parts = [edit(aten.div.Tensor, part, divisor) for part in parts]
    return Pair(*(edit.cast(part, torch.float32) for part in parts))


def _use_frames(transform: fx.Node) -> None:
    """``stft`` cuts its frames with ``as_strided``, which depends on memory layout. Name what it does."""
    node: Any = transform.args[0]
    while node.target in (aten.mul.Tensor, aten._to_copy.default) and isinstance(node.args[0], fx.Node):
        node = node.args[0]
    if node.target is not aten.as_strided.default or any(n is not None for n in node.args[3:]) or node.kwargs:
        return
    x, frames = value(node.args[0]), value(node)
    if frames.ndim != x.ndim + 1 or not x.ndim or dtype_of(node) != torch.float32:
        return
    size, step, stride = frames.shape[-1], frames.stride(-2), x.stride(-1)
    if not all(isinstance(n, int) and n > 0 for n in (size, step, stride)) or step % stride:
        return
    hop = step // stride
    shape = (*x.shape[:-1], (x.shape[-1] - size) // hop + 1, size)
    expected = zip((*frames.shape, *frames.stride()), (*shape, *x.stride()[:-1], step, stride))
    if all(statically_known_true(a == b) for a, b in expected):
        edit = Editor(node)
        edit.replace(edit(aten.unfold_copy.default, node.args[0], x.ndim - 1, size, hop))


def istft(
    x: Tensor,
    n_fft: int,
    hop: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    """A decomposition that adds up the frames in one call. torch's takes a few for each point of a frame."""
    if return_complex:
        return NotImplemented
    hop, width = hop or n_fft // 4, win_length or n_fft
    frames = x.transpose(-1, -2)[..., : n_fft // 2 + 1]
    frames = torch.fft.irfft(frames, n_fft, norm="ortho" if normalized else None)
    window = frames.new_ones(width) if window is None else window
    if width < n_fft:
        window = aten.constant_pad_nd(window, [(n_fft - width) // 2, (n_fft - width + 1) // 2])
    total = n_fft + hop * (x.shape[-1] - 1)
    start = n_fft // 2 if center else 0
    wanted = total - 2 * start if length is None else length
    kept = wanted if length is None else torch.sym_min(length, total - start)

    def added_up(frames: Tensor) -> Tensor:
        signal = aten.unfold_backward(frames, [*frames.shape[:-2], total], frames.ndim - 2, n_fft, hop)
        return signal.narrow(-1, start, kept)

    result = added_up(frames * window) / added_up((window * window).expand(x.shape[-1], n_fft))
    return (
        result if statically_known_true(kept == wanted) else aten.constant_pad_nd(result, [0, wanted - kept])
    )
