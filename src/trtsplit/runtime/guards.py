"""Conditions on input sizes that export assumed, such as the side of a branch on ``x.shape[0] % 2``.

Export gives them as Python text. They are kept as text over the flat inputs ``x0``, ``x1``, ... and
read by a small interpreter, since a saved folder's text is never executed.
"""

from __future__ import annotations

import ast
import logging
import math
import operator
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram

from trtsplit.common import torch_private as private
from trtsplit.common.torch_private import pytree
from trtsplit.errors import ModelError

log = logging.getLogger("trtsplit")

_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: math.pow, ast.USub: operator.neg},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.Not: operator.not_},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_FUNCTIONS: dict[str, Any] = {
    **{
        f.__name__: f
        for f in (min, max, abs, round, int, float, math.floor, math.ceil, math.trunc, math.sqrt)
    },
    **{"sym_min": min, "sym_max": max, "sym_float": float, "sym_int": int, "_sym_sqrt": math.sqrt},
}


def guards_of(
    program: ExportedProgram, names: Sequence[str], in_spec: Any, texts: Sequence[str] | None = None
) -> tuple[str, ...]:
    """``names`` and ``in_spec`` are the program's calling convention. ``texts`` picks some of its guards."""
    args, kwargs = pytree.tree_unflatten(list(range(in_spec.num_leaves)), in_spec)
    patterns = []
    for path, index in pytree.tree_leaves_with_path({**dict(zip(names, args)), **kwargs}):
        name, rest = pytree.keystr(path[:1])[2:-2], re.escape(pytree.keystr(path[1:]))
        spellings = [rf"\['{name}'\]", rf"\['\w+'\]\['{name}'\]"]  # by name, or in **kwargs
        if starred := re.fullmatch(r"(\w+)_(\d+)", name):
            spellings.append(rf"\['{starred[1]}'\]\[{starred[2]}\]")
        patterns.append((rf"L(?:(?:{'|'.join(spellings)}){rest}|\['flat_args'\]\[{index}\])", f"x{index}"))
    guards = []
    for guard in private.guard_texts(program) if texts is None else texts:
        if ".stride()" in guard or ".storage_offset()" in guard:
            continue  # an input may have any layout
        for pattern, name in patterns:
            guard = re.sub(pattern, name, guard)
        if all(map(_is_known, ast.walk(_parse(guard)))):
            guards.append(guard)
        else:
            log.warning("Export assumed %s, which trtsplit can't check at each call.", guard)
    return tuple(dict.fromkeys(guards))


@cache
def _parse(guard: str) -> ast.expr:
    return ast.parse(guard.strip(), mode="eval").body


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _is_known(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id in (*_FUNCTIONS, "math", "torch") or bool(re.fullmatch(r"x\d+", node.id))
    if isinstance(node, ast.Call):
        return _callee(node) in (*_FUNCTIONS, "size")
    return type(node) in _OPERATORS or not isinstance(node, ast.operator | ast.unaryop | ast.cmpop)


def check_guards(guards: Sequence[str], inputs: Sequence[Any], names: Sequence[str]) -> None:
    for guard in guards:
        if not _holds(guard, inputs):
            shown = re.sub(r"\bx(\d+)", lambda match: names[int(match[1])], guard)
            raise ModelError(
                f"Export assumed {shown}, which these inputs break. Use them as the example instead."
            )


def _holds(guard: str, inputs: Sequence[Any]) -> bool:
    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float()):
                return node.value
            case ast.Name():
                return inputs[int(node.id[1:])]
            case ast.Call(func=ast.Attribute(attr="size", value=tensor)):
                return torch.Tensor.size(value(tensor))
            case ast.Call():
                return _FUNCTIONS[_callee(node)](*map(value, node.args))
            case ast.Subscript():
                return value(node.value)[value(node.slice)]
            case ast.UnaryOp():
                return _OPERATORS[type(node.op)](value(node.operand))
            case ast.BinOp():
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            case ast.BoolOp():
                return (all if isinstance(node.op, ast.And) else any)(map(value, node.values))
            case ast.IfExp():
                return value(node.body if value(node.test) else node.orelse)
            case ast.Compare():
                terms = [value(term) for term in (node.left, *node.comparators)]
                return all(_OPERATORS[type(op)](a, b) for op, a, b in zip(node.ops, terms, terms[1:]))
        raise ValueError(f"{guard!r} is not a condition on sizes")

    try:
        return bool(value(_parse(guard)))
    except ArithmeticError:
        return False
