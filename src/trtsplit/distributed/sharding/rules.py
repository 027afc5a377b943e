"""The ways to run one op on sharded operands, with no communication.

Most come from DTensor's table. Those here are for ops that export keeps whole but DTensor only sees
decomposed (linear, matmul, attention), and for ops whose DTensor rule is slow or needs a live mesh.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.distributed.tensor import Partial, Placement, Replicate
from torch.fx.node import map_aggregate

from trtsplit.common import torch_private
from trtsplit.distributed.torch_private import describe, dtensor_rule, shard, split_of

aten = torch.ops.aten
REPLICATE, SUM, MEAN = Replicate(), Partial("sum"), Partial("avg")


@dataclasses.dataclass(frozen=True, slots=True)
class Operand:
    """A whole tensor and how the ranks hold it."""

    shape: tuple[int, ...]  # a dynamic size is given by its example
    sizes: tuple[Any, ...]  # a dynamic size is a sympy expression
    dtype: torch.dtype
    placement: Placement = REPLICATE

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclasses.dataclass(frozen=True, slots=True)
class Call:
    """An op and its arguments, with an Operand for each tensor. Equal calls shard alike."""

    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    operands: tuple[Operand, ...]  # those in args and kwargs, in order
    results: tuple[Operand | None, ...]
    dynamic: bool  # some size or scalar is only an example

    def argument(self, name: str) -> Any:
        return argument(self.op, self.args, dict(self.kwargs), name)

    def arguments(self, convert: Callable[[Operand], Any]) -> tuple[Any, dict[str, Any]]:
        """args and kwargs with each operand converted, in order, and each device the meta device."""

        def leaf(value: Any) -> Any:
            if isinstance(value, torch.device):
                return torch.device("meta")
            return convert(value) if isinstance(value, Operand) else value

        args = map_aggregate(self.args, leaf)
        return args, {name: map_aggregate(value, leaf) for name, value in self.kwargs}


class Strategy(NamedTuple):
    """Given operands placed as ``inputs``, each rank's op gives results placed as ``outputs``."""

    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]


class UnevenSplitError(Exception):
    """A reshape splits a sharded dimension into pieces that the ranks can't share equally."""


def argument(op: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Any:
    """The value of ``op``'s parameter ``name``, or None if it has none such."""
    for index, parameter in enumerate(torch_private.schema(op).arguments):
        if parameter.name == name:
            return args[index] if index < len(args) else kwargs.get(name, parameter.default_value)
    return None


def divides(divisor: Any, size: Any) -> bool:
    """Whether ``size`` is a multiple of ``divisor``, whatever the values of the dynamic sizes."""
    if isinstance(divisor, int) and isinstance(size, int):
        return divisor > 0 and size % divisor == 0
    return bool(sympy.cancel(sympy.sympify(size) / divisor).is_integer)


def fits(operand: Operand, placement: Placement, ranks: int) -> bool:
    """Whether every rank would hold an equal part."""
    split = split_of(placement)
    return split is None or (split[0] < operand.ndim and divides(split[1] * ranks, operand.sizes[split[0]]))


def cost(operand: Operand, target: Placement) -> int:
    """The traffic to move ``operand`` to ``target``, where gathering one byte costs 1."""
    source = operand.placement
    if source in (target, REPLICATE):
        return 0
    nbytes = max(1, math.prod(operand.shape)) * operand.dtype.itemsize
    return 2 * nbytes if source.is_partial() and not target.is_shard() else nbytes


# ---- Rules by label. Each dimension has a label, as in einsum, or None if it must stay whole.

Labels = Sequence[Hashable | None]


def _by_label(call: Call, inputs: Sequence[Labels], output: Labels, bias: int = -1) -> Iterator[Strategy]:
    """For each sharded label, shard it wherever it appears. If the output lacks it, that is a sum."""
    for leader, labels in zip(call.operands, inputs):
        split = split_of(leader.placement)
        if split is None or (label := labels[split[0]]) is None:
            continue
        wanted = [
            shard(own.index(label), split[1])
            if label in own and operand.sizes[own.index(label)] != 1
            else REPLICATE
            for operand, own in zip(call.operands, inputs)
        ]
        if label in output:
            yield Strategy(tuple(wanted), (shard(output.index(label), split[1]),) * len(call.results))
        else:
            yield Strategy(tuple(SUM if i == bias else p for i, p in enumerate(wanted)), (SUM,))


def _batch(count: int) -> list[Hashable | None]:
    """Labels that line up from the right, as broadcasting does."""
    return list(range(-count, 0))


def _linear(call: Call, ranks: int) -> Iterator[Strategy]:
    x, weight, *bias = call.operands
    if weight.ndim == 2 and all(b.ndim == 1 for b in bias):
        rows = _batch(x.ndim - 1)
        yield from _by_label(call, [[*rows, "in"], ["out", "in"], ["out"]], [*rows, "out"], bias=2)


def _matmul(call: Call, ranks: int) -> Iterator[Strategy]:
    a, b = call.operands
    rows, columns = ["row"] * (a.ndim > 1), ["column"] * (b.ndim > 1)
    inputs = [[*_batch(a.ndim - 2), *rows, "inner"], [*_batch(b.ndim - 2), "inner", *columns]]
    return _by_label(call, inputs, [*_batch(max(a.ndim, b.ndim) - 2), *rows, *columns])


def _attention(call: Call, ranks: int) -> Iterator[Strategy]:
    """By batch or head. Grouped queries stay with their keys, as each rank has a run of both."""
    tensors = [*call.operands, _result(call)]
    *inputs, output = [[*_batch(tensor.ndim - 2), None, None] for tensor in tensors]
    return _by_label(call, inputs, output)


def _embedding(call: Call, ranks: int) -> Iterator[Strategy]:
    """A table sharded by row gives a sum: expansion has each rank look up only the rows it holds."""
    table, indices = call.operands
    rows = "row" if table.placement == shard(0) else None
    return _by_label(call, [[rows, "column"], _batch(indices.ndim)], [*_batch(indices.ndim), "column"])


def _permute(call: Call, ranks: int) -> Iterator[Strategy]:
    ndim = call.operands[0].ndim
    order = list(range(ndim))
    if call.op is aten.permute.default:
        order = [dim % ndim for dim in call.argument("dims")]
    elif ndim:
        first, second = call.argument("dim0"), call.argument("dim1")
        order[first], order[second] = order[second], order[first]
    return _by_label(call, [range(ndim)], order)


def _broadcast(call: Call, ranks: int) -> Iterator[Strategy]:
    """expand and repeat: a dimension that keeps its size keeps its shard."""
    x, result = call.operands[0], _result(call)
    labels = [dim if x.sizes[dim] == result.sizes[dim] else None for dim in range(-x.ndim, 0)]
    return _by_label(call, [labels], _batch(result.ndim))


def _unbind(call: Call, ranks: int) -> Iterator[Strategy]:
    labels = _batch(call.operands[0].ndim)
    labels[call.argument("dim")] = None
    return _by_label(call, [labels], [label for label in labels if label is not None])


def _new(call: Call, ranks: int) -> Iterator[Strategy]:
    """new_zeros and its like read only their operand's dtype and device."""
    yield Strategy((call.operands[0].placement,), (REPLICATE,))


def _reshape(call: Call, ranks: int) -> Iterator[Strategy]:
    """Flat, a sharded tensor is [outer, ranks, rest]. Find the result's dimension that holds ranks."""
    x, result = call.operands[0], _result(call)
    if (split := split_of(x.placement)) is None or 0 in x.shape:
        return
    outer = math.prod(x.sizes[: split[0]]) * split[1]
    before: Any = 1
    for dim, size in enumerate(result.sizes):
        if divides(before, outer) and not divides(before * size, outer):
            blocks = sympy.cancel(sympy.sympify(outer) / before)
            if blocks.is_number and divides(int(blocks) * ranks, size):
                placement = shard(dim, int(blocks))
                # view_as and reshape_as take their shape from a second operand.
                yield Strategy((x.placement, placement)[: len(call.operands)], (placement,))
            elif blocks == split[1] == 1 and divides(size, x.sizes[split[0]]):
                raise UnevenSplitError(
                    f"splits a sharded dimension of {x.sizes[split[0]]} into {size} groups"
                )
            return
        before *= size


def _join(call: Call, ranks: int) -> Iterator[Strategy]:
    """stack and cat: the one strategy that follows the input which is cheapest to follow.

    There are only a few distinct placements however many inputs there are, so this is linear.
    """
    ndim, stacking = _result(call).ndim, call.op is aten.stack.default
    axis = call.argument("dim") % ndim
    # cat skips an empty 1-D input among tensors of any shape.
    joined = [stacking or operand.ndim == ndim for operand in call.operands]
    held = dict.fromkeys(operand.placement for operand, joins in zip(call.operands, joined) if joins)
    options = []
    for placement in held:
        if split := split_of(placement):
            if stacking or split[0] != axis:
                output = shard(split[0] + (stacking and split[0] >= axis), split[1])
                options.append(Strategy(tuple(placement if j else REPLICATE for j in joined), (output,)))
        elif len(held) == 1 and all(joined) and len({operand.dtype for operand in call.operands}) == 1:
            options.append(Strategy((placement,) * len(joined), (placement,)))
    if options:
        yield min(options, key=lambda option: sum(map(cost, call.operands, option.inputs)))


def _result(call: Call) -> Operand:
    return next(result for result in call.results if result is not None)


RESHAPES = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.view_as.default,
    aten.reshape_as.default,
    aten.flatten.using_ints,
    aten.unflatten.int,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
}
OWN_RULES: dict[Any, Callable[[Call, int], Iterator[Strategy]]] = {
    aten.linear.default: _linear,
    aten.matmul.default: _matmul,
    aten.scaled_dot_product_attention.default: _attention,
    aten.embedding.default: _embedding,
    aten.permute.default: _permute,
    aten.transpose.int: _permute,
    aten.expand.default: _broadcast,
    aten.repeat.default: _broadcast,
    aten.unbind.int: _unbind,
    aten.stack.default: _join,
    aten.cat.default: _join,
    aten.new_empty.default: _new,
    aten.new_full.default: _new,
    aten.new_ones.default: _new,
    aten.new_zeros.default: _new,
    **dict.fromkeys(RESHAPES, _reshape),
}


# ---- Unreduced operands

_CARRY_PARTIAL = RESHAPES | {aten.permute.default, aten.transpose.int, aten.t.default, aten.clone.default}


def partial_strategies(call: Call) -> Iterator[Strategy]:
    """An unreduced sum passes through views and adds to another. Any other op reduces it first."""
    first, *others = call.operands
    if not first.placement.is_partial():
        return
    carries = call.op in _CARRY_PARTIAL and not others
    adds = call.op in (aten.add.Tensor, aten.sub.Tensor) and others == [first]
    if carries or adds:
        yield Strategy((first.placement,) * len(call.operands), (first.placement,))


# ---- DTensor's table

# The ops whose result over a sharded dimension is exactly a sum or mean of the ranks' results.
_SUMMING = {aten.sum, aten.mean, aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.dot}
# Some of their strategies need DTensor to exchange halos, or to change offsets and scales.
_BY_BATCH_ONLY = {aten.convolution}
_UNSAFE = {aten._grouped_mm, aten._scaled_mm, aten.new_empty_strided}


def dtensor_strategies(call: Call) -> list[Strategy] | None:
    """What DTensor offers for ``call`` that plain collectives do exactly. None if it has no rule."""
    rule, family = dtensor_rule(call.op), call.op.overloadpacket
    if rule is None or family in _UNSAFE:
        return None
    try:
        rows = rule(call.op, *call.arguments(lambda operand: describe(operand.shape, operand.dtype)))
    except Exception:  # a rule rejects arguments that it doesn't cover with any type of error
        return []
    tensors = [*call.results, *call.operands]
    kinds = dict.fromkeys(split[1] for o in call.operands if (split := split_of(o.placement)))
    strategies = []
    for row in rows:
        for blocks in kinds if len(row) == len(tensors) else ():
            filled = [
                shard(p % max(1, tensor.ndim), blocks) if isinstance(p, int) and tensor else p or REPLICATE
                for p, tensor in zip(row, tensors)
            ]
            strategy = Strategy(tuple(filled[len(call.results) :]), tuple(filled[: len(call.results)]))
            if _exact(call, strategy):
                strategies.append(strategy)
    return strategies


def _exact(call: Call, strategy: Strategy) -> bool:
    family = call.op.overloadpacket
    outputs = [p for p, result in zip(strategy.outputs, call.results) if result is not None]
    splits = [split_of(p) for p in strategy.inputs]
    if not outputs or not any(splits):
        return False
    if len({str(operand.sizes[split[0]]) for operand, split in zip(call.operands, splits) if split}) > 1:
        return False  # the ranks' parts wouldn't line up, as with gather's smaller index
    if family in _BY_BATCH_ONLY and (splits[0] is None or splits[0][0] != 0 or any(splits[1:])):
        return False
    if call.dynamic and splits[0] and call.operands[0].ndim:
        # The rule saw only examples, for which a slice, say, may happen to cover its dimension.
        dim = call.argument("dim")
        if isinstance(dim, int) and dim % call.operands[0].ndim == splits[0][0]:
            return False
    if all(split_of(p) for p in outputs):
        return not any(p.is_partial() for p in strategy.inputs)
    has_bias = family in (aten.addmm, aten.baddbmm)
    return (
        family in _SUMMING
        and outputs[0] in (SUM, MEAN)
        and not any(p.is_partial() for p in strategy.inputs[has_bias:])
        and (not has_bias or strategy.inputs[0] == SUM)
    )
