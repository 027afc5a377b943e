"""Text that changes whenever a tensor or a function does, for the keys of caches."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from trtsplit import errors
from trtsplit.common import torch_private as private
from trtsplit.partitioners.analysis.values import raw_bytes

_PLAIN = (bool, int, float, complex, str, bytes, type(None), range, torch.dtype, torch.device)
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
    """A wrapper is, only if both it and what it wraps are."""
    while isinstance(function, functools.partial):
        function = function.func
    home = getattr(function, "__globals__", {}).get("__name__", None)
    if not _is_library(home or getattr(function, "__module__", None) or ""):
        return False
    return not hasattr(function, "__wrapped__") or is_from_library(function.__wrapped__)


def function_text(function: Any, depth: int = 0) -> str:
    """A user's function: its source file and code, and the values and functions that it names."""
    if function is None:
        return ""
    if isinstance(function, functools.partial):
        return _held((function.func, function.args, function.keywords), depth)
    if isinstance(function, types.MethodType):
        code = getattr(function.__func__, "__code__", None)
        return _held((function.__func__, function.__self__), depth, _names(code) if code else ())
    if is_from_library(function):
        return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', function)}"
    if not isinstance(function, types.FunctionType):
        if hasattr(function, "__wrapped__"):
            return function_text(function.__wrapped__, depth)
        is_python = isinstance(type(function).__call__, types.FunctionType)
        return function_text(function.__call__, depth) if is_python else repr(function)
    if hasattr(function, "__wrapped__") and _is_library(function.__globals__.get("__name__", "")):
        return function_text(function.__wrapped__, depth)
    code, source = function.__code__, ""
    with contextlib.suppress(OSError):
        source = hashlib.sha256(Path(code.co_filename).read_bytes()).hexdigest()
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            cells.append(cell.cell_contents)
    names = _names(code)
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    items = (code, function.__defaults__, function.__kwdefaults__, *cells, *named)
    return repr((function.__qualname__, source, [_held(item, depth, names) for item in items]))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _names(code: types.CodeType) -> list[str]:
    inner = (item for item in code.co_consts if isinstance(item, types.CodeType))
    return [*dict.fromkeys([*code.co_names, *(name for item in inner for name in _names(item))])]


def _held(item: Any, depth: int, names: Sequence[str] = ()) -> str:
    """Of a user's module, class or object, only the attributes in ``names`` count."""
    if isinstance(item, _PLAIN) or hasattr(type(item), "__members__"):  # the latter is an enum's member
        return repr(item)
    if isinstance(item, types.CodeType):
        return repr((item.co_code, item.co_names, [_held(constant, depth) for constant in item.co_consts]))
    if isinstance(item, torch.Tensor) and item.layout == torch.strided and not item.is_meta:
        return tensor_digest(item)
    if isinstance(item, np.ndarray | np.generic) and not item.dtype.hasobject:
        return f"{item.dtype}{item.shape}{xxhash.xxh3_128_hexdigest(item.tobytes())}"
    if isinstance(item, private.OpOverload | type(torch.ops.aten.add)):
        return str(item)
    if isinstance(item, types.BuiltinFunctionType | types.MethodDescriptorType | np.ufunc):
        return f"{getattr(item, '__module__', '')}.{item.__name__}"
    if depth >= _MAX_DEPTH:
        return type(item).__qualname__
    if isinstance(item, types.FunctionType | types.MethodType | functools.partial):
        return function_text(item, depth + 1)
    if isinstance(item, tuple | list | dict | set | frozenset):
        items = item.items() if isinstance(item, dict) else item
        many = len(item) > _MAX_ITEMS  # those are followed only one level down
        parts = [_held(part, max(depth + 1, _MAX_DEPTH - 1 if many else 0), names) for part in items]
        return repr(sorted(parts) if isinstance(item, set | frozenset) else parts)
    is_module = isinstance(item, types.ModuleType)
    kind = item if isinstance(item, type) else type(item)
    home = (item.__name__ if is_module else kind.__module__).partition(".")[0]
    label = home if is_module else kind.__qualname__
    is_standard = home in sys.stdlib_module_names and kind is not types.SimpleNamespace
    if is_standard or _is_library(home) or home.startswith(("tensorrt", "numpy")):
        return label
    found = collections.ChainMap(
        dict(getattr(item, "__dict__", {})), *(dict(vars(c)) for c in kind.__mro__[:-1])
    )
    wanted = [name for name in (*names, "__call__", "forward") if name in found]
    values = [getattr(found[name], "__func__", found[name]) for name in wanted]  # a static or class method
    return repr((label, wanted, [_held(value, depth + 1, names) for value in values]))
