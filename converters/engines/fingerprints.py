"""Text that changes whenever a tensor or a function does, for the keys of caches."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import types
from pathlib import Path
from typing import Any

import torch
import xxhash

from trtsplit import errors
from trtsplit.partitioners.analysis.values import raw_bytes

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype)
# Their versions are in every key.
_LIBRARIES = ("torch", "torch_tensorrt", "trtsplit")
_MAX_DEPTH, _MAX_ITEMS = 4, 1000


def tensor_digest(tensor: torch.Tensor) -> str:
    """Reads the elements in memory order, so that a transposed weight isn't copied."""
    order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    digest = xxhash.xxh3_128_hexdigest(raw_bytes(tensor.permute(order)).numpy().data)
    return f"{tensor.dtype}{tuple(tensor.shape)}{order}{digest}"


@functools.cache
def own_code() -> str:
    """Our source changes between releases of one number."""
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(Path(errors.__file__).parent, followlinks=True):
        folders[:] = sorted(set(folders) - {"tools", "__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


def is_from_library(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    home = getattr(inspect.unwrap(function), "__globals__", {}).get("__name__", None)
    return (home or getattr(function, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def function_text(function: Any, depth: int = 0) -> str:
    """A user's function: its source file and code, and the values and functions that it names."""
    if isinstance(function, functools.partial):
        return _held((function.func, function.args, function.keywords), depth)
    if is_from_library(function):
        return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
    function = inspect.unwrap(function)
    if not isinstance(function, types.FunctionType):
        return repr(function)  # has an address, so it never matches in another process
    code, source = function.__code__, ""
    with contextlib.suppress(OSError):
        source = hashlib.sha256(Path(code.co_filename).read_bytes()).hexdigest()
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            cells.append(cell.cell_contents)
    named = [function.__globals__[name] for name in _names(code) if name in function.__globals__]
    held = [
        _held(item, depth) for item in (code, function.__defaults__, function.__kwdefaults__, *cells, *named)
    ]
    return repr((function.__qualname__, source, held))


def _names(code: types.CodeType) -> list[str]:
    inner = (item for item in code.co_consts if isinstance(item, types.CodeType))
    return [*code.co_names, *(name for item in inner for name in _names(item))]


def _held(item: Any, depth: int) -> str:
    if isinstance(item, _PLAIN) or hasattr(type(item), "__members__"):  # the latter is an enum's member
        return repr(item)
    if isinstance(item, types.CodeType):
        return repr((item.co_code, item.co_names, [_held(constant, depth) for constant in item.co_consts]))
    if isinstance(item, torch.Tensor) and item.layout == torch.strided and not item.is_meta:
        return tensor_digest(item)
    if depth < _MAX_DEPTH and isinstance(item, types.FunctionType | functools.partial):
        return function_text(item, depth + 1)
    if depth < _MAX_DEPTH and isinstance(item, tuple | list | dict) and len(item) <= _MAX_ITEMS:
        return repr([_held(part, depth + 1) for part in (item.items() if isinstance(item, dict) else item)])
    return type(item).__qualname__
