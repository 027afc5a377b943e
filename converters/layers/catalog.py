"""All of our converters. Import ``find`` from here, so that each module has registered its own first.

Where two converters take a node, that of the module imported first gets it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from trtsplit.common import process
from trtsplit.converters.layers import (  # noqa: F401
    cache_update,
    control_flow,
    elementwise,
    functions,
    indexing,
    norms,
    overlaps,
    products,
    quantization,
    recurrent,
    reductions,
    scans,
    selecting,
    slicing,
    special,
    windows,
)
from trtsplit.converters.layers.table import convert, find, is_built_in
from trtsplit.converters.torch_trt import internals
from trtsplit.converters.torch_trt.converting import call_stock_converter

__all__ = ["call_function", "find", "in_stock_interpreter", "is_built_in", "is_in_stock"]


def call_function(interpreter: Any, target: Any, args: Any, kwargs: Any) -> Any:
    """``TRTInterpreter.call_function``, with our converters ahead of Torch-TensorRT's."""
    node = internals.current_node(interpreter)
    if found := find(node, interpreter.compilation_settings):
        return convert(found, interpreter, node)
    return call_stock_converter(interpreter, target, args, kwargs)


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
