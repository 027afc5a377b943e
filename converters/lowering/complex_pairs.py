"""Complex arithmetic on a pair of real tensors. Each rule takes an Editor, then its op's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from trtsplit.converters.lowering.editing import Editor, dtype_of, value

aten = torch.ops.aten


class Pair(NamedTuple):
    """Two float32 nodes of one shape. ``imag`` is None if it is all zeros."""

    real: Any
    imag: Any = None


def pair(edit: Editor, x: Any) -> Pair:
    """Any operand as a Pair. The parts of a number are numbers."""
    if isinstance(x, Pair):
        return x
    if not isinstance(x, fx.Node):
        return Pair(complex(x).real, complex(x).imag or None)
    return Pair(edit.cast(x, torch.float32) if dtype_of(x) else x)


def filled(edit: Editor, z: Pair) -> Pair:
    if z.imag is not None:
        return z
    return Pair(
        z.real, edit.full([edit.size(z.real, d) for d in range(value(z.real).ndim)], 0, torch.float32)
    )


def plus(edit: Editor, a: Any, b: Any, sign: int = 1) -> Any:
    """Either may be None, for zero."""
    if a is None or b is None:
        return a if b is None else b if sign > 0 else edit(aten.neg.default, b)
    return edit(aten.add.Tensor if sign > 0 else aten.sub.Tensor, a, b)


def product(op: Any, edit: Editor, a: Any, b: Any) -> Pair:
    """For any ``op`` that is linear in each operand."""
    a, b = pair(edit, a), pair(edit, b)

    def term(x: Any, y: Any) -> Any:
        return None if x is None or y is None else edit(op, x, y)

    real = plus(edit, term(a.real, b.real), term(a.imag, b.imag), -1)
    return Pair(real, plus(edit, term(a.real, b.imag), term(a.imag, b.real)))


times = partial(product, aten.mul.Tensor)


def _each(op: Any, edit: Editor, z: Pair, *args: Any, **kwargs: Any) -> Pair:
    """An op that only moves or adds up the elements of one tensor."""
    kwargs.pop("dtype", None)
    return Pair(*(part and edit(op, part, *args, **kwargs) for part in z))


def _each_of_two(op: Any, edit: Editor, a: Any, b: Any, *args: Any) -> Pair:
    return Pair(*(edit(op, x, y, *args) for x, y in zip(*(filled(edit, pair(edit, z)) for z in (a, b)))))


def _sum(sign: int, edit: Editor, a: Any, b: Any, *, alpha: Any = 1) -> Pair:
    a, b = pair(edit, a), pair(edit, b)
    if not isinstance(value(a.real), torch.Tensor):  # as in 1 - z
        return _sum(1, edit, times(edit, b, sign * alpha), a)
    a = filled(edit, a)
    if not isinstance(value(b.real), torch.Tensor):
        b = Pair(b.real * alpha, b.imag and b.imag * alpha) if alpha != 1 else b
    else:
        b = filled(edit, b if alpha == 1 else times(edit, b, alpha))
    return Pair(*(plus(edit, x, y, sign) for x, y in zip(a, b)))


def _magnitude(edit: Editor, z: Pair) -> fx.Node:
    return edit(aten.abs.default, z.real) if z.imag is None else edit(aten.hypot.default, *z)


def _quotient(edit: Editor, a: Any, b: Any) -> Pair:
    if isinstance(b, complex):
        return times(edit, a, 1 / b)
    a, b = pair(edit, a), pair(edit, b)
    if b.imag is None:
        return _each(aten.div.Tensor, edit, a, b.real)
    size = _magnitude(edit, b)  # divided by twice, since its square may overflow
    return _each(aten.div.Tensor, edit, times(edit, a, _conjugate(edit, _quotient(edit, b, size))), size)


def _conjugate(edit: Editor, z: Pair) -> Pair:
    return Pair(z.real, plus(edit, None, z.imag, -1))


def _polar(edit: Editor, size: fx.Node, angle: fx.Node) -> Pair:
    return Pair(*(edit(aten.mul.Tensor, size, edit(f, angle)) for f in (aten.cos.default, aten.sin.default)))


def _exp(edit: Editor, z: Pair) -> Pair:
    size = edit(aten.exp.default, z.real)
    return Pair(size) if z.imag is None else _polar(edit, size, z.imag)


def _complex(edit: Editor, *parts: fx.Node) -> Pair:
    shape = value(edit.node).shape
    if any(str(value(part).shape) != str(shape) for part in parts):
        ones = edit(aten.add.Tensor, *(edit(aten.eq.Tensor, part, part) for part in parts))
        sizes = [edit.size(ones, dim) for dim in range(len(shape))]
        parts = tuple(edit(aten.expand.default, part, sizes) for part in parts)
    return Pair(*parts)


def split(edit: Editor, x: fx.Node) -> Pair:
    """From a real tensor whose last dimension holds the two parts."""
    return Pair(*(edit(aten.select.int, x, value(x).ndim - 1, part) for part in (0, 1)))


def _stacked(edit: Editor, z: Pair) -> fx.Node:
    """``view_as_real``. Those readers that only pick one part are given it, so the other may go unused."""
    z, last = filled(edit, z), value(z.real).ndim
    for user in list(edit.node.users):
        if user.target is aten.select.int and user.args[1] in (last, -1) and isinstance(user.args[2], int):
            user.replace_all_uses_with(z[user.args[2]])
    return edit(aten.cat.default, [edit(aten.unsqueeze.default, part, last) for part in z], last)


def _converted(edit: Editor, x: Any, **_: Any) -> Any:
    z = pair(edit, x)
    return z if value(edit.node).is_complex() else edit.cast(z.real, value(edit.node).dtype)


def _full(edit: Editor, shape: Sequence[Any], fill: Any, **_: Any) -> Pair:
    return Pair(
        *(None if part is None else edit.full(shape, part, torch.float32) for part in pair(edit, fill))
    )


def _cat(edit: Editor, tensors: Sequence[Any], dim: int = 0) -> Pair:
    parts = zip(*(filled(edit, pair(edit, x)) for x in tensors))
    return Pair(*(edit(aten.cat.default, list(part), dim) for part in parts))


def _padded(edit: Editor, z: Pair, amounts: Sequence[Any], fill: Any = 0) -> Pair:
    parts = zip(filled(edit, z) if complex(fill).imag else z, (complex(fill).real, complex(fill).imag))
    return Pair(*(part and edit(aten.constant_pad_nd.default, part, amounts, n) for part, n in parts))


def _where(edit: Editor, condition: fx.Node, a: Any, b: Any) -> Pair:
    parts = zip(*(filled(edit, pair(edit, z)) for z in (a, b)))
    return Pair(*(edit(aten.where.self, condition, x, y) for x, y in parts))


def _power(edit: Editor, z: Pair, exponent: float) -> Pair:
    if exponent == 2:
        return times(edit, z, z)
    size = edit(aten.pow.Tensor_Scalar, _magnitude(edit, z), exponent)
    return _polar(edit, size, edit(aten.mul.Tensor, _angle(edit, z), exponent))


def _angle(edit: Editor, z: Pair) -> fx.Node:
    return edit(aten.atan2.default, *reversed(filled(edit, z)))


def is_plain(node: fx.Node) -> bool:
    """Whether the rule for ``node``'s op takes these arguments."""
    if node.target is aten._to_copy.default:
        moves = value(node).device != value(node.args[0]).device
        return not moves and (value(node).is_complex() or value(node).is_floating_point())
    if node.target is aten.pow.Tensor_Scalar:
        return isinstance(node.args[1], int | float) and 0 < node.args[1] < math.inf
    if node.target in (aten.full.default, aten.scalar_tensor.default):
        return not isinstance(node.args[-1], fx.Node)
    is_real = isinstance(node.kwargs.get("alpha", 1), int | float)
    return is_real and node.kwargs.get("dtype") in (None, torch.complex64)


_MOVES = (
    *(aten.permute.default, aten.reshape.default, aten._reshape_copy.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze.default),
    *(aten.slice.Tensor, aten.select.int, aten.index.Tensor, aten.index_select.default, aten.gather.default),
    *(aten.roll.default, aten.flip.default, aten.repeat.default, aten.clone.default, aten.alias.default),
    *(aten.neg.default, aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim),
    *(aten.cumsum.default, aten.split_with_sizes.default, aten.split.Tensor),
)
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.matmul.default)

#: A rule gives a Pair for a complex result, and a node for a real one.
RULES: dict[Any, Callable[..., Any]] = {
    **{op: partial(_each, op) for op in _MOVES},
    **{op: partial(product, op) for op in _PRODUCTS},
    **{op: partial(_each_of_two, op) for op in (aten.slice_scatter.default, aten.copy.default)},
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), times),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), _quotient),
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), partial(_sum, 1)),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), partial(_sum, -1)),
    **dict.fromkeys((aten._conj.default, aten._conj_physical.default), _conjugate),
    aten.abs.default: _magnitude,
    aten.angle.default: _angle,
    aten.exp.default: _exp,
    aten.pow.Tensor_Scalar: _power,
    aten.polar.default: _polar,
    aten.complex.default: _complex,
    aten.view_as_complex.default: split,
    aten.view_as_real.default: _stacked,
    aten._neg_view.default: partial(_each, aten.neg.default),
    aten._to_copy.default: _converted,
    aten.full.default: _full,
    aten.scalar_tensor.default: lambda edit, fill, **_: _full(edit, [], fill),
    aten.cat.default: _cat,
    aten.constant_pad_nd.default: _padded,
    aten.where.self: _where,
}
