"""An operator's arguments, read from its schema, which torch keeps private."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch


def with_defaults(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Every argument of a call: by position, but for keyword-only ones. Unchanged if ``op`` has no schema."""
    if not isinstance(op, torch._ops.OpOverload):
        return list(args), dict(kwargs)
    positional, named = _defaults(op)
    rest = [kwargs.get(name, default) for name, default in positional[len(args) :]]
    return [*args, *rest], {name: kwargs.get(name, default) for name, default in named}


@cache
def _defaults(op: Any) -> tuple[list[tuple[str, Any]], list[tuple[str, Any]]]:
    arguments = op._schema.arguments
    return (
        [(argument.name, argument.default_value) for argument in arguments if not argument.kwarg_only],
        [(argument.name, argument.default_value) for argument in arguments if argument.kwarg_only],
    )
