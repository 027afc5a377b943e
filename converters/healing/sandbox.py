"""Tracing a rewrite rule for one node, without disturbing the graph that the node lives in."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any, cast

import sympy
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from trtsplit.common import torch_private as private
from trtsplit.common import torch_sandbox
from trtsplit.common.torch_sandbox import composite_kernel, faking, isolated, torch_rule

__all__ = ["composite_kernel", "faking", "isolated", "torch_rule"]

aten = torch.ops.aten
Op = private.OpOverload
Point = dict[sympy.Symbol, int]

_PLAIN_MAX_POOL = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
}


class Declined(Exception):
    """A rule doesn't apply to this node."""


class Unusable(Exception):
    """A rule applies, but its result can't stand in for the node. The message completes "the rule ..."."""


def overloads(op: object) -> list[Op]:
    """The overloads that an overload, a packet or a ``torch.library.custom_op`` stands for."""
    op = torch_sandbox.op_of(op)
    if isinstance(op, private.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, Op) else []


def mutates(target: object) -> bool:
    return isinstance(target, Op) and private.schema(target).is_mutable


def blank(value: Any) -> Any:
    """An uninitialised contiguous tensor like ``value``; anything else as it is."""
    if isinstance(value, torch.Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device=value.device)
    return value


def annotate(node: fx.Node, value: Any) -> None:
    """Record ``value`` in both of the places where Torch-TensorRT's validators look."""
    node.meta["val"] = value
    if isinstance(value, torch.Tensor):
        node.meta["tensor_meta"] = torch_sandbox.tensor_meta(value)


def is_data_for(value: Any, fake: Any) -> bool:
    """Whether ``value`` is a real tensor of the dtype and on the device that the graph expects."""
    if not isinstance(value, torch.Tensor) or not isinstance(fake, torch.Tensor):
        return False
    real = not torch_sandbox.is_fake(value) and not value.is_meta
    return real and (value.dtype, value.device) == (fake.dtype, fake.device)


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return private.expression(size) if isinstance(size, torch.SymInt) else sympy.Integer(size)


def evaluate(size: int | torch.SymInt, point: Point) -> int:
    return int(expression(size).xreplace({symbol: sympy.Integer(n) for symbol, n in point.items()}))


def results_used(node: fx.Node) -> tuple[int, ...] | None:
    """Which of a node's several results are read, or None if it has just one."""
    value = node.meta["val"]
    if not isinstance(value, tuple | list):
        return None
    if any(user.target is not operator.getitem for user in node.users):
        raise Declined
    return tuple(sorted({cast(int, user.args[1]) % len(value) for user in node.users}))


def _dynamic_sizes(node: fx.Node) -> list[torch.SymInt]:
    values = [source.meta["val"] for source in node.all_input_nodes]
    sizes = [size for v in values for size in (v.shape if isinstance(v, torch.Tensor) else [v])]
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def _symbols(node: fx.Node) -> dict[sympy.Symbol, tuple[Any, Any, int | None]]:
    """The least, greatest and example value of each symbol in the sizes of a node's inputs."""
    found: dict[sympy.Symbol, tuple[Any, Any, int | None]] = {}
    for size in _dynamic_sizes(node):
        found.update(sorted(private.symbol_ranges(size).items(), key=lambda item: str(item[0])))
    return found


def guards(node: fx.Node) -> tuple[sympy.Basic, ...]:
    """What the graph already assumes about the sizes of a node's inputs."""
    sizes, symbols = _dynamic_sizes(node), set(_symbols(node))
    known = torch_sandbox.guards_known_to(sizes[0]) if sizes else []
    return tuple(guard for guard in known if guard.free_symbols <= symbols)


def call_key(node: fx.Node) -> str:
    """Equal for two nodes with the same op, literals, shapes and dtypes."""
    inputs = node.all_input_nodes

    def describe(source: fx.Node) -> str:
        value = source.meta["val"]
        if isinstance(value, torch.Tensor):
            value = (value.shape, value.dtype, value.device, value.layout)
        return f"{inputs.index(source)}:{value}"

    arguments: Any = fx.map_arg((node.args, node.kwargs), describe)
    if isinstance(node.target, Op):
        arguments = _with_defaults(node.target, *arguments)
    return repr((str(node.target), arguments, _symbols(node)))


def _with_defaults(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    positional, named = list(args), {}
    for argument in private.schema(op).arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        enum = any(kind in str(argument.real_type) for kind in ("ScalarType", "Layout", "MemoryFormat"))
        if enum and isinstance(value, int):  # the schema gives these defaults as bare numbers
            return list(args), kwargs
        if argument.kwarg_only:
            named[argument.name] = value
        else:
            positional.append(value)
    return positional, named


class Sandbox:
    """A module that holds a copy of one node, with fake tensors and a shape environment of its own.

    ``module`` takes the node's input nodes, in order, and returns a tuple of the results that are read.
    ``resize`` maps static sizes to others, to study a large call on small tensors.
    """

    def __init__(self, node: fx.Node, resize: Mapping[int, int] | None = None) -> None:
        self.symbols = _symbols(node)
        results = [
            leaf for leaf in private.pytree.tree_leaves(node.meta["val"]) if isinstance(leaf, torch.Tensor)
        ]
        if not results or any(not set(free_symbols(list(r.shape))) <= set(self.symbols) for r in results):
            raise Declined  # a scalar, or a shape that depends on the data
        self.used = results_used(node)
        self._resize = resize or {}
        self._fakery = torch_sandbox.Fakery(self.symbols, guards(node))

        graph = fx.Graph()
        copies = {source: graph.placeholder(f"x{i}") for i, source in enumerate(node.all_input_nodes)}
        self.node = graph.create_node(
            "call_function", node.target, *fx.map_arg((node.args, node.kwargs), copies.__getitem__), name="op"
        )
        with self._fakery.active():
            self.inputs = [self._fake(source.meta["val"]) for source in copies]
            for copy, value in zip(copies.values(), self.inputs):
                annotate(copy, value)
            args, kwargs = self._arguments(self.inputs)
            annotate(self.node, self.op(*args, **kwargs))
        outputs = [self.node] if self.used is None else []
        for index in self.used or ():
            outputs.append(graph.call_function(operator.getitem, (self.node, index)))
            annotate(outputs[-1], self.node.meta["val"][index])
        graph.output(tuple(outputs))
        self.results = [output.meta["val"] for output in outputs]
        self.module = fx.GraphModule({}, graph)
        self._given = self._fakery.assumptions()  # what the op itself needs, the whole graph already assumes

    @property
    def op(self) -> Op:
        return self.node.target  # type: ignore[return-value]

    def _fake(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            shape = [self._resize.get(n, n) if isinstance(n, int) else self._fake(n) for n in value.shape]
            return torch.empty(shape, dtype=value.dtype, device=value.device)
        if isinstance(value, torch.SymInt):
            return self._fakery.size_like(value)
        if isinstance(value, int):
            return value
        raise Declined

    def _arguments(self, inputs: Any) -> Any:
        values = dict(zip(self.node.graph.find_nodes(op="placeholder"), inputs))
        return fx.map_arg((self.node.args, self.node.kwargs), values.__getitem__)

    def points(self) -> list[Point]:
        """Legal values for the symbols: the example's first, then some near the low end of each range."""
        points: list[Point] = []
        for step in (None, *range(8)):
            point = {}
            for i, (symbol, (lower, upper, hint)) in enumerate(self.symbols.items()):
                near = int(min(max(lower, 2) + (3 if step is None else step * (i + 1)), upper))
                point[symbol] = hint if step is None and hint is not None else near
            exact = {symbol: sympy.Integer(n) for symbol, n in point.items()}
            if point not in points and all(given.xreplace(exact) == sympy.true for given in self._given):
                points.append(point)
        if not points:
            raise Declined
        return points

    def trace(self, rule: Callable[..., Any], table: Mapping[Any, Any]) -> fx.GraphModule:
        """``rule`` as a functional graph that is called like ``module``."""

        def run(*inputs: Any) -> tuple[Any, ...]:
            given = self._arguments(inputs)
            args, kwargs = _with_defaults(self.op, *given)
            try:
                inspect.signature(rule).bind(*args, **kwargs)
            except TypeError:  # it leaves out arguments that it doesn't expect to meet
                args, kwargs = given
            except ValueError:  # a built-in function has no signature
                pass
            result = rule(*args, **kwargs)
            if result is NotImplemented:
                raise Declined
            if self.used is not None and not isinstance(result, tuple | list):
                raise Unusable("returns one value where the op returns several")
            results = (result,) if self.used is None else tuple(result[i] for i in self.used)
            if any(r is None for r in results):
                raise Declined
            return results

        with self._fakery.active():
            traced = make_fx(run, table)(*self.inputs)
            if any(mutates(node.target) for node in traced.graph.nodes):
                traced = make_fx(torch.func.functionalize(traced), table)(*self.inputs)
        if any(mutates(node.target) for node in traced.graph.nodes):
            raise Unusable("changes one of its arguments in place")
        if self._fakery.has_sizes_from_data():
            raise Unusable("reads a tensor's values to decide a size")
        if extra := [e for e in self._fakery.assumptions() if e not in self._given]:
            raise Unusable(f"holds only for some of the dynamic sizes ({extra[0]})")
        traced.graph.eliminate_dead_code()
        self._check_results(traced)
        _drop_pool_indices(traced.graph)
        return traced

    def _check_results(self, traced: fx.GraphModule) -> None:
        for output, expected in zip(
            private.pytree.tree_leaves(traced.graph.output_node().args), self.results, strict=True
        ):
            value = output.meta.get("val") if isinstance(output, fx.Node) else None
            if not isinstance(value, torch.Tensor):
                raise Unusable("doesn't return a tensor")
            same = (value.dtype, value.device, value.ndim) == (expected.dtype, expected.device, expected.ndim)
            # Two expressions for one size can differ in form, so compare their values.
            if not same or any(
                evaluate(a, point) != evaluate(b, point)
                for a, b in zip(value.shape, expected.shape)
                if expression(a) != expression(b)
                for point in self.points()
            ):
                got, wanted = (f"{t.dtype}{list(t.shape)} on {t.device}" for t in (value, expected))
                raise Unusable(f"returns {got} where the op returns {wanted}")


def _drop_pool_indices(graph: fx.Graph) -> None:
    """Tracing turns max pooling into its two-result form, which has no converter. Turn it back."""
    for node in list(graph.nodes):
        if node.target in _PLAIN_MAX_POOL and results_used(node) == (0,):
            node.target = _PLAIN_MAX_POOL[node.target]
            node.meta["val"] = node.meta["val"][0]
            for user in list(node.users):
                user.replace_all_uses_with(node)
                graph.erase_node(user)
