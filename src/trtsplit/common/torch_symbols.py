"""torch's private API for making symbolic sizes and fake tensors anew, outside any trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

_PLAIN = (
    "Add Mul Pow Abs Equality Unequality LessThan StrictLessThan GreaterThan StrictGreaterThan And Or Not"
)
#: What the expression of a size may be made of, by name.
FUNCTIONS: dict[str, Any] = {
    **{name: getattr(sympy, name) for name in _PLAIN.split()},
    **{
        name: kind
        for name, kind in vars(functions).items()
        if isinstance(kind, type) and issubclass(kind, sympy.Basic) and kind.__module__ == functions.__name__
    },
}


def shape_facts(mode: Any) -> str:
    """All that a fake mode knows of its symbols, as text."""
    env = getattr(mode, "shape_env", None)
    if env is None:
        return ""
    tables = (env.var_to_range, env.backed_var_to_val, env.replacements, env.axioms)
    return repr([sorted(map(str, table.items())) for table in tables])


class Fakes:
    """Makes sizes and tensors in a fake mode of its own."""

    def __init__(self) -> None:
        self._env = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)

    def symbol(
        self, name: str, facts: dict[str, bool], low: int | None, high: int | None, hint: int | None
    ) -> Any:
        symbol = sympy.Symbol(name, **facts)
        self._env.var_to_range[symbol] = ValueRanges(
            -int_oo if low is None else low, int_oo if high is None else high
        )
        if hint is None:  # it depends on data; later ones must get other names
            self._env.unbacked_symint_counter = max(self._env.unbacked_symint_counter, int(name[1:]) + 1)
        else:
            self._env.add_backed_var_to_val(symbol, hint)
        return symbol

    def size(self, kind: str, expression: Any, hint: Any) -> Any:
        """A SymInt, SymFloat or SymBool; ``kind`` is that name."""
        if kind == "SymBool":
            return self._env.create_symboolnode(expression)
        make = self._env.create_symintnode if kind == "SymInt" else self._env.create_symfloatnode
        return make(expression, hint=hint)

    def tensor(
        self,
        dtype: torch.dtype,
        device: torch.device,
        shape: Sequence[Any],
        strides: Sequence[Any],
        offset: Any,
    ) -> torch.Tensor:
        if all(type(number) is int for number in (*shape, *strides, offset)) and not offset:
            return FakeTensor(
                self._mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device
            )
        with self._mode, self._env.suppress_guards():
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            return tensor if type(offset) is int and not offset else tensor.as_strided(shape, strides, offset)
