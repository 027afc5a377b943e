"""Turns an expanded graph's gathers and scatters into collectives, with no copy around them.

A collective joins or splits dimension 0 of a contiguous tensor. For any other dimension, the plain way
is to shuffle the data through a copy. Instead the producer writes the operand with that dimension
outermost, a matmul next to the collective works on it in that order, and everything else sees a
permuted view.
"""

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from trtsplit.common import torch_private
from trtsplit.distributed.sharding import local_ops
from trtsplit.distributed.sharding.rules import argument
from trtsplit.distributed.torch_private import collectives

aten = torch.ops.aten
_MATMULS = {aten.linear.default, aten.matmul.default, aten.mm.default, aten.addmm.default, aten.bmm.default}
_NORMS = {aten.layer_norm.default, aten.rms_norm.default}
_CASTS = {aten.to.dtype, aten._to_copy.default}


def gather(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Stands in a graph for an all-gather along ``dim``, until :func:`lower_collectives`."""
    raise NotImplementedError


def scatter(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Stands in a graph for a summing reduce-scatter along ``dim``, until :func:`lower_collectives`."""
    raise NotImplementedError


def lower_collectives(graph: Graph, whole: dict[Node, Any], group: str, ranks: int, layout: bool) -> None:
    """Replace each gather and scatter in ``graph``. ``whole`` has the nodes' unsharded fake values."""
    rewriter = _Rewriter(graph, whole)
    for node in list(graph.nodes):
        if node.target is not gather and node.target is not scatter:
            continue
        operand, dim = node.args
        gathers = node.target is gather
        op, rest = (
            (collectives.all_gather_into_tensor.default, (ranks, group))
            if gathers
            else (collectives.reduce_scatter_tensor.default, ("sum", ranks, group))
        )
        matmuls = [user for user in node.users if user.target in _MATMULS] if gathers else []
        reorder = layout and dim and (matmuls or not gathers or rewriter.views.get(operand) == dim)
        if reorder:
            operand = rewriter.outermost(operand, dim, node)
        elif dim and not gathers:
            operand = rewriter.before(node, local_ops.chunks_to_rows, operand, dim, ranks)
        result = rewriter.before(node, op, operand, *rest)
        if not dim or not (reorder or gathers):
            node.target, node.args = collectives.wait_tensor.default, (result,)
            continue
        result = rewriter.before(node, collectives.wait_tensor.default, result)
        if not reorder:
            node.target, node.args = local_ops.rows_to_chunks, (result, dim, ranks)
            continue
        rewriter.turn_into_view(node, result, dim)
        for matmul in matmuls:
            if rewriter.rowwise(matmul, dim) and matmul.args[0] is node:
                rewriter.outermost(matmul, dim, matmul.next)
    for view in rewriter.views:
        if not view.users:
            graph.erase_node(view)


class _Rewriter:
    def __init__(self, graph: Graph, whole: dict[Node, Any]) -> None:
        self.graph, self.whole = graph, whole
        self.views: dict[Node, int] = {}  # permutes of a tensor that has this dimension outermost

    def before(self, node: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        with self.graph.inserting_before(node):
            new = self.graph.call_function(op, args, kwargs)
        new.meta.update(node.meta)
        return new

    def turn_into_view(self, node: Node, source: Node, dim: int) -> None:
        node.target, node.args, node.kwargs = aten.movedim.int, (source, 0, dim), {}
        self.views[node] = dim

    def outermost(self, node: Node, dim: int, user: Node) -> Node:
        """A node for ``node.movedim(dim, 0)``, contiguous if its producer can write it that way."""
        if self.views.get(node) != dim:
            rewritten = self._rewrite(node, dim) if node in self.whole and node not in self.views else None
            if rewritten is None:
                return self.before(user, aten.movedim.int, node, dim, 0)
            self.turn_into_view(node, rewritten, dim)
        return node.args[0]  # type: ignore[return-value]

    def rowwise(self, node: Node, dim: int) -> bool:
        """Whether ``node`` maps the last dimensions of its first argument, and ``dim`` isn't one."""
        if node.target in _NORMS:
            mapped = len(argument(node.target, node.args, node.kwargs, "normalized_shape"))
        elif node.target in (aten.linear.default, aten.matmul.default) and self._ndim(node.args[1]) == 2:
            mapped = 1
        else:
            return False
        return dim < self._ndim(node) - mapped

    def _ndim(self, node: Any) -> int:
        return self.whole[node].ndim if node in self.whole else -1

    def _rewrite(self, node: Node, dim: int) -> Node | None:
        op: Any = node.target
        args: Any = node.args
        if node.op != "call_function":
            return None
        if self.rowwise(node, dim):
            return self.before(node, op, self.outermost(args[0], dim, node), *args[1:], **node.kwargs)
        if op in (aten.linear.default, aten.matmul.default, aten.mm.default) and self._ndim(args[1]) == 2:
            if op is aten.linear.default:
                biased = argument(op, args, node.kwargs, "bias") is not None
                if biased and self._ndim(argument(op, args, node.kwargs, "bias")) != 1:
                    return None
                return self.before(node, local_ops.linear_features_first, *args, **node.kwargs)
            weight = self.before(node, aten.t.default, args[1])
            return self.before(node, local_ops.linear_features_first, args[0], weight)
        if op in (aten.embedding.default, local_ops.look_up_rows) and dim < self._ndim(node) - 1:
            return self.before(
                node, op, args[0], self.outermost(args[1], dim, node), *args[2:], **node.kwargs
            )
        if op is local_ops.take_shard and args[1:3] == (dim, 1):
            return self.before(node, op, self.outermost(args[0], dim, node), 0, *args[2:])
        if op is aten.clone.default:
            return (
                self.before(node, op, self.outermost(args[0], dim, node)) if args[0] in self.views else None
            )
        dtype = self.whole[node].dtype
        if op in _CASTS and node.kwargs.get("device") is None:
            moved = self.before(node, aten.movedim.int, args[0], dim, 0)
            dense = torch.contiguous_format
            return self.before(node, aten._to_copy.default, moved, dtype=dtype, memory_format=dense)
        if op is aten.relu.default:  # its out= form copies
            op, args = aten.clamp_min.default, (args[0], 0)
        into = _out_form(op)
        if op in (aten.bmm.default, aten.matmul.default):
            a, b = (self.whole.get(operand) for operand in args[:2])
            if (
                a is not None
                and b is not None
                and a.ndim == b.ndim == 3
                and str(a.shape[0]) == str(b.shape[0])
            ):
                into = aten.bmm.out
        if into is None:
            return None
        return self.before(node, local_ops.write_outermost, op, into, dim, dtype, *args, **node.kwargs)


@functools.cache
def _out_form(op: Any) -> Any:
    """The overload of a pointwise op that takes the same arguments and writes to ``out``."""
    if torch.Tag.pointwise not in getattr(op, "tags", ()) or op.namespace != "aten":
        return None
    wanted = [(a.name, str(a.type)) for a in torch_private.schema(op).arguments] + [("out", "Tensor")]
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next(
        (
            o
            for o in overloads
            if [(a.name, str(a.type)) for a in torch_private.schema(o).arguments] == wanted
        ),
        None,
    )
