"""The ``meta`` of a module's nodes as JSON data, and back: shapes, dtypes, source lines and marks."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.torch_symbols import FUNCTIONS, Fakes
from trtsplit.common.torch_tracing import tensor_meta
from trtsplit.errors import FolderError
from trtsplit.partitioners.analysis import bodies
from trtsplit.storage import graph_json

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What tracing left for its own use.
_DROPPED = frozenset(("from_node", "unbacked_bindings", "source_fn_stack", "seq_nr", "original_aten"))
_RECORDS = {bodies.VERDICT: bodies.Verdict}


def _nodes(gm: fx.GraphModule) -> Iterator[fx.Node]:
    """Those of ``gm`` and of the graphs that it names, in an order that the graphs alone decide."""
    for node in gm.graph.nodes:
        yield node
        if node.op in ("get_attr", "call_module"):
            child = private.fetch(gm, node.target)
            if isinstance(child, fx.GraphModule):
                yield from _nodes(child)


def encode(gm: fx.GraphModule) -> Any:
    """Each distinct entry is listed once, and each node lists the numbers of its own."""
    symbols: dict[str, Any] = {}
    numbers: dict[str, int] = {}
    seen: dict[tuple[str, int], int | None] = {}

    def number(key: str, item: Any) -> int | None:
        if key == "tensor_meta":  # validators read it; it is worked out again from "val"
            item = None
        try:
            data = _value(item, symbols) if key == "val" else graph_json.encode(item)
        except FolderError:
            if key == "val" or key.startswith("trtsplit"):
                raise
            return None
        return numbers.setdefault(json.dumps([key, data]), len(numbers))

    nodes = []
    for node in _nodes(gm):
        for key, item in node.meta.items():
            if key not in _DROPPED and (key, id(item)) not in seen:
                seen[key, id(item)] = number(key, item)
        found = (seen.get((key, id(item))) for key, item in node.meta.items())
        nodes.append([entry for entry in found if entry is not None])
    return {"symbols": symbols, "entries": list(map(json.loads, numbers)), "nodes": nodes}


def restore(gm: fx.GraphModule, data: Any) -> None:
    reader = _Reader(data["symbols"])
    entries = [
        (key, reader.value(item) if key == "val" else graph_json.decode(item))
        for key, item in data["entries"]
    ]
    entries = [(key, _RECORDS[key](*item) if key in _RECORDS else item) for key, item in entries]
    layouts: dict[int, Any] = {}
    for node, numbers in zip(_nodes(gm), data["nodes"], strict=True):
        for key, item in map(entries.__getitem__, numbers):
            node.meta[key] = dict(item) if type(item) is dict else item  # Torch-TensorRT pops from these
        value = node.meta.get("val")
        if "tensor_meta" in node.meta and isinstance(value, torch.Tensor):
            node.meta["tensor_meta"] = layouts.get(id(value)) or layouts.setdefault(
                id(value), tensor_meta(value)
            )
        else:
            node.meta.pop("tensor_meta", None)


def _value(value: Any, symbols: dict[str, Any]) -> Any:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            raise FolderError("The graph holds a tensor that isn't dense.")
        sizes = _value([list(value.shape), list(value.stride()), value.storage_offset()], symbols)
        return {"tensor": [graph_json.encode(value.dtype), str(value.device), *sizes]}
    if isinstance(value, _SYMBOLIC):
        for symbol, (low, high, hint) in private.symbol_ranges(value).items():
            if not symbol.is_integer:
                raise FolderError("The graph holds a number that depends on data.")
            ends = [int(end) if end.is_Integer else None for end in (low, high)]
            symbols[symbol.name] = [symbol.assumptions0, *ends, hint]
        hint = private.hint(value)
        hint = hint if type(hint) in (int, float, bool) else None
        return {"size": [type(value).__name__, _expression(private.expression(value)), hint]}
    if isinstance(value, list | tuple):
        items = [item if type(item) is int else _value(item, symbols) for item in value]
        return items if isinstance(value, list) else {"items": items}
    return {"literal": graph_json.encode(value)}


def _expression(term: Any) -> Any:
    if term.is_Symbol:
        return term.name
    if term.is_Integer or term.is_Float:
        return int(term) if term.is_Integer else float(term)
    if term in (sympy.true, sympy.false):
        return bool(term)
    if FUNCTIONS.get(type(term).__name__) is not type(term):
        raise FolderError(f"The graph holds the size {term}.")
    return [type(term).__name__, *map(_expression, term.args)]


class _Reader:
    def __init__(self, symbols: dict[str, Any]) -> None:
        self._fakes = Fakes()
        self._symbols = {name: self._fakes.symbol(name, *facts) for name, facts in symbols.items()}
        self._sizes: dict[str, Any] = {}

    def value(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return [self.value(item) for item in data] if isinstance(data, list) else data
        ((tag, body),) = data.items()
        if tag == "tensor":
            return self._fakes.tensor(
                graph_json.decode(body[0]), torch.device(body[1]), *self.value(body[2:])
            )
        if tag == "size":
            if (key := repr(body)) not in self._sizes:
                self._sizes[key] = self._fakes.size(body[0], self._expression(body[1]), body[2])
            return self._sizes[key]
        return tuple(self.value(body)) if tag == "items" else graph_json.decode(body)

    def _expression(self, data: Any) -> Any:
        if isinstance(data, list):
            return FUNCTIONS[data[0]](*map(self._expression, data[1:]))
        return self._symbols[data] if isinstance(data, str) else sympy.S(data)
