"""What makes two calls the same to a check: all that a converter can see, but for the values of weights."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.converters.checking.integers import Integers
from trtsplit.converters.checking.pieces import is_aten, selects, tensor_of, traits, word_of
from trtsplit.converters.engines.cache_key import Keys
from trtsplit.converters.healing import sandbox
from trtsplit.converters.layers import catalog
from trtsplit.converters.layers.table import TABLE
from trtsplit.converters.torch_trt import internals
from trtsplit.converters.torch_trt.settings import BuildSettings

#: A float constant with a value past this is a mask or a limit, not a weight.
_EXTREME = 1e4
#: Larger constants aren't searched for such values.
_MAX_SEARCHED = 1 << 22
_OWN_MARKS = ("_fp8", "trtsplit")


def is_operand(node: fx.Node) -> bool:
    """Whether ``node`` is read in a way that a mask or a limit would be."""
    return any(traits(user.target).pointwise or "attention" in word_of(user) for user in node.users)


def is_checked_by_value(data: torch.Tensor, operand: bool) -> bool:
    """Whether verdicts depend on the values of a constant. ``operand`` is what ``is_operand`` says of it."""
    if data.numel() <= 1 or data.dtype in (torch.bool, torch.int32, torch.int64):
        return True
    searched = operand and data.numel() <= _MAX_SEARCHED and data.dtype.itemsize > 1
    return searched and not float(data.abs().max()) < _EXTREME


class Calls:
    """Describes the calls of one graph."""

    def __init__(self, gm: fx.GraphModule, settings: BuildSettings, keys: Keys) -> None:
        self.gm, self._settings, self._keys = gm, settings, keys
        self.integers = Integers(gm.graph, self.constant)
        self._texts: dict[Any, str] = {}
        self._users: dict[Any, list[Any]] = {}

    def constant(self, node: fx.Node) -> torch.Tensor | None:
        """The value of a constant if a check must use it. None for a weight, for which seeded values stand in.

        So all layers of a model share a verdict, and a refit with other weights reaches the same one.
        """
        data = self._data(node)
        return data if data is not None and is_checked_by_value(data, is_operand(node)) else None

    def text(self, node: fx.Node, along: Collection[fx.Node]) -> str:
        """Equal for calls that get the same verdict. ``along`` has the producers that are checked with it."""
        numbers: dict[fx.Node, int] = {}

        def of_call(call: fx.Node) -> str:
            marks = [(key, mark) for key, mark in call.meta.items() if key.startswith(_OWN_MARKS)]
            read = sorted(str(user.args[1]) for user in call.users if selects(user))
            given = fx.map_arg((call.args, call.kwargs), of_operand)
            return f"{self._keys.of_op(call.target)}{given}{read}{marks}{self.route(call)}"

        def of_operand(used: fx.Node) -> str:
            if used in numbers:
                return f"%{numbers[used]}"
            numbers[used] = len(numbers)
            if used in along or (selects(used) and used.args[0] in along):
                # Nested as it is, a text would have its quotes escaped again, and double at each depth.
                return hashlib.sha256(of_call(used).encode()).hexdigest()
            if used not in self._texts:
                self._texts[used] = self._describe(used)
            return self._texts[used]

        return of_call(node)

    def route(self, node: fx.Node) -> str:
        """Which converter takes ``node``, if it is one of ours or a user's."""
        trt = self._settings.trt
        if self._settings.own_converters and (found := catalog.find(node, trt)):
            return f"ours {TABLE[node.target].index(found)}"
        for number, converter in enumerate(self._registered(node.target)):
            if converter.capability_validator(node, trt):
                return "" if catalog.is_built_in(converter) else f"user {number}"
        return ""

    def is_users(self, node: fx.Node) -> bool:
        return node.op == "call_function" and self.route(node).startswith("user")

    def functions(self, node: fx.Node) -> list[Any]:
        """The user's own code that a verdict on ``node`` depends on."""
        registered = [c for c in self._registered(node.target) if not catalog.is_built_in(c)]
        is_custom = isinstance(node.target, private.OpOverload) and not is_aten(node)
        return [converter.converter_implementation for converter in registered] + [node.target] * is_custom

    def _registered(self, op: Any) -> list[Any]:
        """The registry's converters for ``op`` if a user has added one, or else none."""
        if op not in self._users:
            found = internals.converters_for(op)
            self._users[op] = [] if all(map(catalog.is_built_in, found)) else found
        return self._users[op]

    def _data(self, node: fx.Node) -> torch.Tensor | None:
        value = private.fetch(self.gm, str(node.target))
        return value.detach() if sandbox.is_data_for(value, value) else None

    def _describe(self, node: fx.Node) -> str:
        value = tensor_of(node)
        if value is None:
            return f"{node.op == 'call_function'} {self._size(node.meta.get('val'))}"
        if node.op == "get_attr" and self.constant(node) is not None:
            return self._keys.of_tensor(private.fetch(self.gm, str(node.target)))
        reach = "" if value.is_floating_point() else tuple(self.integers.reach(node))
        return f"{node.op == 'get_attr'} {value.dtype}{[self._size(size) for size in value.shape]}{reach}"

    def _size(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        expression = private.expression(size)
        if expression not in self._texts:  # printing one is slow
            self._texts[expression] = str(expression)
        return self._texts[expression]
