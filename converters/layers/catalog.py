"""All of our converters. Import ``find`` from here, so that each module has registered its own first."""

from __future__ import annotations

import contextlib
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trtsplit.common import process
from trtsplit.converters.layers.table import code_digest, convert, find, is_built_in
from trtsplit.converters.torch_trt import internals

__all__ = ["call_function", "code_digest", "find", "in_stock_interpreter", "is_built_in", "is_in_stock"]

for _module in sorted(found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)])):
    importlib.import_module(f"{__package__}.{_module}")

_STOCK: Callable[..., Any] = internals.TRTInterpreter.call_function


def call_function(interpreter: Any, target: Any, args: Any, kwargs: Any) -> Any:
    """``TRTInterpreter.call_function``, with our converters ahead of Torch-TensorRT's."""
    node = internals.current_node(interpreter)
    if found := find(node, interpreter.compilation_settings):
        return convert(found, interpreter, node)
    return _STOCK(interpreter, target, args, kwargs)


@contextlib.contextmanager
def in_stock_interpreter() -> Iterator[None]:
    """Torch-TensorRT's own compiles use our converters for the length of the block."""
    with (
        process.replaced(internals.TRTInterpreter, "call_function", call_function),
        # This only warns, of the ops that its registry lacks.
        process.replaced(internals.TRTInterpreter, "validate_conversion", lambda self: set()),
    ):
        yield


def is_in_stock() -> bool:
    return internals.TRTInterpreter.call_function is call_function
