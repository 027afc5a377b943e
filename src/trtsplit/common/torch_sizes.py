"""torch's private API for symbolic sizes: their ranges, and what was assumed of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import _config
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy


def interval(expression: Any, box: Mapping[Any, tuple[int, int]]) -> tuple[float, float]:
    """Bounds on ``expression`` while each symbol stays in its range. They may be wider than need be."""
    found = bound_sympy(expression, {symbol: ValueRanges(*ends) for symbol, ends in box.items()})
    return float(found.lower), float(found.upper)


def value_at(expression: Any, point: Mapping[Any, int]) -> Any:
    """``expression`` with numbers in place of the symbols in ``point``."""
    return expression.xreplace({s: sympy.Integer(point[s]) for s in expression.free_symbols if s in point})


def checked_conditions(size: Any, symbol: Any) -> list[Any]:
    """What ``torch._check`` demands of the data-dependent ``symbol``, which is part of ``size``."""
    checks = size.node.shape_env.deferred_runtime_asserts
    return [check.expr for group in checks.values() for check in group if check.expr.free_symbols == {symbol}]


def size_oblivious(on: bool) -> Any:
    """A context in which, if ``on``, tracing doesn't assume that a dynamic size is never 0 or 1."""
    return _config.patch(backed_size_oblivious=on or _config.backed_size_oblivious)  # type: ignore[attr-defined]


def output_shapes(
    gm: fx.GraphModule, inputs: Sequence[Any], weights: Mapping[str, tuple[Any, str]]
) -> list[tuple[int, ...]]:
    """The shapes of ``gm``'s results, found without computing them; none if it fails on ``inputs``.

    ``weights`` has the shape and dtype of each ``get_attr`` node by name, so that ``gm`` needn't hold them.
    """

    class Shapes(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            shape, dtype = weights.get(node.name, (None, "")) if node.op == "get_attr" else (None, "")
            if shape is not None:
                return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            return super().run_node(node)

        def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            return target(*args, **({**kwargs, "device": "cpu"} if "device" in kwargs else kwargs))

    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = [
                torch.empty(x.shape, dtype=x.dtype, device="cpu") if isinstance(x, torch.Tensor) else x
                for x in inputs
            ]
            results = Shapes(gm).run(*fakes)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        return []
    return [tuple(result.shape) for result in (results if isinstance(results, tuple | list) else [results])]
