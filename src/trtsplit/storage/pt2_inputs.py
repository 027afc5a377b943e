"""The inputs of a ``.pt2``, and assertions in its graph for what ``Signature`` checks at each call."""

from __future__ import annotations

import ast
import functools
import itertools
import math
import operator
import re
from typing import Any

import torch
from torch import fx

from trtsplit.errors import FolderError, ModelError
from trtsplit.runtime.guards import check_guards
from trtsplit.runtime.signature import Signature, Size
from trtsplit.storage.pt2_graph import CPU, Writer

aten = torch.ops.aten
_MOST_TRIES = 4096
#: What a guard may use, by the name of its syntax or function, as the calls that an exported graph may hold.
_CALLS: dict[str, Any] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Div": operator.truediv},
    **{"FloorDiv": operator.floordiv, "Mod": operator.mod, "Pow": operator.pow, "USub": operator.neg},
    **{"BitAnd": operator.and_, "And": operator.and_, "BitOr": operator.or_, "Or": operator.or_},
    **{"Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le},
    **{"Gt": operator.gt, "GtE": operator.ge, "Not": torch.sym_not, "abs": operator.abs},
    **{"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "sqrt": torch.sym_sqrt},
    **{"min": torch.sym_min, "max": torch.sym_max, "int": torch.sym_int, "float": torch.sym_float},
}


def write_inputs(w: Writer, signature: Signature) -> list[fx.Node]:
    symbols = {
        name: w.shapes.symbol(f"size{index}", example, span.start, span.stop - 1)
        for index, (name, (example, span)) in enumerate(_examples(signature).items())
    }
    nodes = []
    for index, entry in enumerate(signature.inputs):
        sizes = _sizes(entry.sizes, symbols)
        if entry.dtype is None:
            nodes.append(w.input(entry.name, sizes[0] if sizes else entry.constant))
        else:
            device = CPU if index in w.mover.on_cpu.inputs else w.device
            nodes.append(w.input(entry.name, w.shapes.empty(sizes, entry.dtype, device)))
    _require_sizes(w, signature, nodes)
    for guard in signature.guards:
        shown = re.sub(r"\bx(\d+)", lambda match: signature.inputs[int(match[1])].name, guard)
        w.require(
            f"Export assumed {shown}.", _expression(w, ast.parse(guard.strip(), mode="eval").body, nodes)
        )
    return nodes


def _sizes(sizes: tuple[int | Size, ...], symbols: dict[str, Any]) -> list[Any]:
    return [s if isinstance(s, int) else symbols[s.symbol] * s.scale + s.offset for s in sizes]


def _examples(signature: Signature) -> dict[str, tuple[int, range]]:
    """A value for each symbol, and its range. The values are large, and if possible meet export's assumptions."""
    spans: dict[str, range] = {}
    for size in (size for entry in signature.inputs for size in entry.sizes if isinstance(size, Size)):
        least, most = sorted((end - size.offset) // size.scale for end in (size.least, size.most))
        spans.setdefault(size.symbol, range(least, most + 1))
    each = int(_MOST_TRIES ** (1 / max(len(spans), 1)))
    for values in itertools.product(*(span[::-1][:each] for span in spans.values())):
        inputs = []
        for entry in signature.inputs:
            sizes = _sizes(entry.sizes, dict(zip(spans, values)))
            plain = sizes[0] if sizes else entry.constant
            inputs.append(torch.empty(sizes, device="meta") if entry.dtype else plain)
        try:
            check_guards(signature.guards, inputs, [entry.name for entry in signature.inputs])
        except ModelError:
            continue
        return {name: (value, spans[name]) for name, value in zip(spans, values)}
    return {name: (span[-1], span) for name, span in spans.items()}


def _require_sizes(w: Writer, signature: Signature, nodes: list[fx.Node]) -> None:
    """A loaded program checks ranks, fixed sizes and constants itself, but no dtype and no least size under 3."""
    roots: dict[str, tuple[Any, str]] = {}
    for entry, node in zip(signature.inputs, nodes):
        if entry.dtype is not None:
            w.add(None, aten._assert_tensor_metadata.default, node, dtype=entry.dtype)
        for dim, size in enumerate(entry.sizes):
            if not isinstance(size, Size):
                continue
            what = f"{entry.name}.shape[{dim}]" if entry.dtype else entry.name
            number = w.size(node, dim) if entry.dtype else node
            w.require_within(
                f"{what} must be from {size.least} to {size.most}.", number, size.least, size.most
            )
            root: Any = w.call(operator.sub, number, size.offset) if size.offset else number
            if size.scale != 1:
                form = w.call(operator.eq, w.call(operator.mod, root, size.scale), 0)
                w.require(f"{what} must be {size.scale} * n + {size.offset}.", form)
                root = w.call(operator.floordiv, root, size.scale)
            first, source = roots.setdefault(size.symbol, (root, what))
            if first is not root:
                w.require(f"{what} is tied to {source}.", w.call(operator.eq, root, first))


def _expression(w: Writer, tree: ast.expr, inputs: list[fx.Node]) -> Any:
    def call(kind: ast.AST | str, *terms: Any) -> Any:
        name = kind.removeprefix("_").removeprefix("sym_") if isinstance(kind, str) else type(kind).__name__
        if name not in _CALLS:
            raise FolderError(f"export assumed {ast.unparse(tree)}, which that format can't check.")
        if len(terms) == 1:
            return w.call(_CALLS[name], *terms)
        return functools.reduce(functools.partial(w.call, _CALLS[name]), terms)

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return inputs[int(node.id[1:])]
            case ast.Subscript(value=ast.Call(func=ast.Attribute(attr="size", value=tensor))):
                return w.size(value(tensor), value(node.slice))
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                return call(name, *map(value, node.args))
            case ast.UnaryOp():
                return call(node.op, value(node.operand))
            case ast.BinOp():
                return call(node.op, value(node.left), value(node.right))
            case ast.BoolOp():
                return call(node.op, *map(value, node.values))
            case ast.IfExp():
                return w.call(torch.sym_ite, *map(value, (node.test, node.body, node.orelse)))
            case ast.Compare():
                terms = [value(term) for term in (node.left, *node.comparators)]
                pairs = [call(op, a, b) for op, a, b in zip(node.ops, terms, terms[1:])]
                return call("And", *pairs) if len(pairs) > 1 else pairs[0]
        return call(node)

    return value(tree)
