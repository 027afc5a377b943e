"""Text that changes whenever a tensor or a function does, for the keys of caches."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import hashlib
import importlib.util
import io
import logging
import os
import sys
import threading
import types
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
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
# No result depends on their state.
_INERT = (logging.Logger, logging.LoggerAdapter, io.IOBase, type(threading.Lock()), type(threading.RLock()))
_MAX_OBJECTS = 50_000

logger = logging.getLogger(__name__)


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


def function_text(function: Any) -> str:
    """A user's function: its source file and code, and all that it can reach by name.

    If some of that can't be read, the text is one that never comes again, so that no cache hits.
    """
    if function is None:
        return ""
    names = {"forward"}
    try:
        while True:  # a function found late may name an attribute of a module found early
            known, text = len(names), _Walk(names).text(function)
            if len(names) == known:
                return text
    except Exception as error:
        logger.debug("Nothing that depends on %r will be found in the cache: %s", function, error)
        return uuid.uuid4().hex


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _is_installed(module: str) -> bool:
    """Code that a key needn't read."""
    top = module.partition(".")[0]
    return top in _LIBRARIES or top in sys.stdlib_module_names or top.startswith(("tensorrt", "numpy"))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _imports(code: types.CodeType, package: str | None) -> Iterator[types.ModuleType]:
    """The user's modules that a function imports in its body."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            name = importlib.util.resolve_name("." * level.argval + step.argval, package)
            if not _is_installed(name):
                if name not in sys.modules:
                    raise LookupError(f"it imports {name} only when it runs")
                yield sys.modules[name]


class _Walk:
    """An object counts with all its state; a module or class with the attributes that any function names."""

    def __init__(self, names: set[str]) -> None:
        self._names = names
        self._seen: dict[int, tuple[int, Any]] = {}  # holds each object, so that its id stays its own
        self._sources: dict[str, str] = {}

    def text(self, item: Any) -> str:
        if isinstance(item, _PLAIN) or hasattr(type(item), "__members__"):  # the latter is an enum's member
            return repr(item)
        if isinstance(item, private.OpOverload | type(torch.ops.aten.add)):
            return str(item)
        if id(item) in self._seen:
            return f"#{self._seen[id(item)][0]}"
        if len(self._seen) >= _MAX_OBJECTS:
            raise OverflowError(f"it reaches more than {_MAX_OBJECTS} objects")
        self._seen[id(item)] = len(self._seen), item
        if isinstance(item, torch.Tensor):
            return str(item.shape) if item.is_meta else tensor_digest(item.to_dense())
        if isinstance(item, np.ndarray | np.generic) and not item.dtype.hasobject:
            return f"{item.dtype}{item.shape}{xxhash.xxh3_128_hexdigest(item.tobytes())}"
        if isinstance(item, set | frozenset):
            return repr(sorted(map(self.text, sorted(item, key=repr))))
        return f"{type(item).__qualname__}({','.join(map(self.text, self._parts(item)))})"

    def _parts(self, item: Any) -> tuple[Any, ...]:
        if type(item) in (tuple, list, deque):
            return tuple(item)
        if type(item) in (dict, types.MappingProxyType):
            return tuple(part for pair in item.items() for part in pair)
        if isinstance(item, types.CodeType):
            return item.co_code, item.co_names, *item.co_consts
        if isinstance(item, types.FunctionType):
            return self._function(item)
        if isinstance(item, types.MethodType):
            return item.__func__, item.__self__
        if isinstance(item, types.BuiltinFunctionType):
            return item.__name__, item.__self__
        if isinstance(item, staticmethod | classmethod):
            return (item.__func__,)
        if isinstance(item, property):
            return (item.fget,)
        if isinstance(item, functools.cached_property):
            return (item.func,)
        if isinstance(item, types.ModuleType):
            return (item.__name__,) if _is_installed(item.__name__) else self._attributes(item)
        if isinstance(item, type):
            if _is_installed(item.__module__):
                return item.__module__, item.__qualname__
            return item.__qualname__, *self._attributes(item), *item.__bases__
        return self._instance(item)

    def _function(self, function: types.FunctionType) -> tuple[Any, ...]:
        scope, code = function.__globals__, function.__code__
        if is_from_library(function):
            return function.__module__, function.__qualname__
        if _is_installed(scope.get("__name__", "")):  # what it wraps is among its attributes
            return function.__module__, function.__qualname__, vars(function)
        if code.co_filename not in self._sources:
            self._sources[code.co_filename] = ""
            with contextlib.suppress(OSError):
                source = Path(code.co_filename).read_bytes()
                self._sources[code.co_filename] = hashlib.sha256(source).hexdigest()
        parts = [self._sources[code.co_filename], code, function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                parts.append(cell.cell_contents)
        for inner in _codes(code):
            self._names.update(inner.co_names, (c for c in inner.co_consts if isinstance(c, str)))
            parts += [scope[name] for name in inner.co_names if name in scope]
            parts += _imports(inner, scope.get("__package__"))
        return function.__qualname__, vars(function), *parts

    def _attributes(self, owner: Any) -> tuple[Any, ...]:
        """Special methods are called without being named."""
        return tuple(
            (name, value)
            for name, value in vars(owner).items()
            if (isinstance(value, types.FunctionType) if name.startswith("__") else name in self._names)
        )

    def _instance(self, item: Any) -> tuple[Any, ...]:
        kind = type(item)
        if isinstance(item, _INERT):
            return ()
        if hasattr(kind, "__get__") and not hasattr(item, "__dict__") and kind.__module__ == "builtins":
            return (repr(item),)  # a slot, or a method of a built-in type
        if callable(item) and "__wrapped__" in getattr(item, "__dict__", ()):
            return kind, vars(item)
        holds_values = isinstance(item, torch.nn.Module | Mapping | tuple | np.ndarray)
        is_foreign = (
            _is_installed(kind.__module__)
            and kind.__module__.partition(".")[0] not in sys.stdlib_module_names
        )
        if is_foreign and not holds_values and not dataclasses.is_dataclass(item):
            return kind, repr(item).partition(" at 0x")[0]
        state = item.__reduce_ex__(4)  # what copying it would keep
        if isinstance(state, str):
            return kind, state
        return kind, *(list(part) if isinstance(part, Iterator) else part for part in state)
