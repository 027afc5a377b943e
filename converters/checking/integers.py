"""Which values an integer tensor can hold, as far as its graph shows.

Positions, counts and the results of argmax are never negative or huge, so a converter that is wrong
only for such values is right for them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.converters.checking.pieces import arguments, is_aten, selects, tensor_of, traits, word_of

#: float32 holds every integer up to this.
EXACT = 1 << 24
#: Taken for the greatest value of a size with no upper bound.
_LONG = 1 << 20
_ANY = (-math.inf, math.inf)
_POSITIONS = frozenset(("argmax", "argmin", "argsort", "nonzero"))
_VALUES_AND_POSITIONS = frozenset(("max", "min", "topk", "sort", "kthvalue", "cummax", "cummin"))
#: Their results are elements of their first argument.
_PICKS = frozenset(
    [
        "to_copy",
        "repeat",
        "flip",
        "roll",
        "index",
        "gather",
        "index_select",
        "embedding",
        "amax",
        "amin",
        "cat",
        "split_with_sizes",
    ]
)


class Reach(NamedTuple):
    negative: bool = True
    large: bool = True  # past EXACT


class Integers:
    """The least and greatest value of each integer tensor in a graph."""

    def __init__(self, graph: fx.Graph, constant: Callable[[fx.Node], torch.Tensor | None]) -> None:
        self._spans: dict[fx.Node, tuple[float, float]] = {}
        for node in graph.nodes:
            value = tensor_of(node)
            if value is None or value.is_floating_point() or value.is_complex():
                continue
            if value.dtype == torch.bool:
                self._spans[node] = (0, 1)
            elif node.op == "get_attr" and (data := constant(node)) is not None and data.numel():
                self._spans[node] = (int(data.long().min()), int(data.long().max()))
            elif node.op == "call_function":
                low, high = self._of_call(node)
                limits = torch.iinfo(value.dtype)
                if limits.min <= low and high <= limits.max:  # or else it may wrap around
                    self._spans[node] = (low, high)

    def reach(self, node: fx.Node) -> Reach:
        low, high = self._spans.get(node, _ANY)
        return Reach(low < 0, max(-low, high) > EXACT)

    def _span(self, item: Any) -> tuple[float, float]:
        if isinstance(item, list | tuple):
            spans = [self._span(each) for each in item] or [_ANY]
            return min(low for low, _ in spans), max(high for _, high in spans)
        if isinstance(item, fx.Node) and tensor_of(item) is None:
            item = item.meta.get("val")
        if isinstance(item, torch.SymInt):
            low, high = private.bounds(item)
            usual = max(_LONG, private.hint(item) or 0)
            return _ANY if low is None else (min(low, 0), usual if high is None else high)
        return (item, item) if isinstance(item, int) else self._spans.get(item, _ANY)

    def _of_call(self, node: fx.Node) -> tuple[float, float]:
        call: Any = node.args[0] if selects(node) else node
        if call.op != "call_function" or not is_aten(call) or not call.args:
            return _ANY
        word, given, first = word_of(call), arguments(call), call.args[0]
        is_second = call is not node and node.args[1] == 1
        if word in _POSITIONS or (is_second and word in _VALUES_AND_POSITIONS):
            return 0, self._count(first, given.get("dim"))
        if word in _PICKS or (traits(call.target).view and "dtype" not in given):
            return self._span(first)
        if word == "arange":
            return self._span([given.get("start", 0), given["end"]])
        if word in ("full", "full_like", "scalar_tensor"):
            return self._span(call.args[word != "scalar_tensor"])
        if word in ("where", "maximum", "minimum"):
            return self._span(call.args[-2:])
        low, high = self._span(first)
        if word in ("sum", "cumsum"):
            count = self._count(first, given.get("dim"))
            return min(low, 0) * count, max(high, 0) * count
        least, most = self._span(given.get("other"))
        if math.inf in (-low, high, -least, most) or given.get("alpha", 1) != 1:
            return _ANY
        if word in ("add", "sub"):
            return (low + least, high + most) if word == "add" else (low - most, high - least)
        if word == "mul":
            products = [a * b for a in (low, high) for b in (least, most)]
            return min(products), max(products)
        if word in ("div", "floor_divide", "remainder", "fmod") and low >= 0 and least >= 0:
            return 0, high
        return _ANY

    def _count(self, node: Any, dim: Any) -> float:
        """How many elements of ``node`` lie along ``dim``, at most."""
        shape = list(node.meta["val"].shape)
        dims = [dim] if isinstance(dim, int) else dim
        sizes = [shape[i] for i in dims] if dims and shape else shape
        return max(math.prod(max(self._span(size)[1], 1) for size in sizes), 1)
