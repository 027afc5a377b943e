"""Every change that trtsplit makes to process-wide state. Each is undone. Free of torch.

torch's tracer and Torch-TensorRT's registry are global too, so whatever uses them holds ``exclusive``.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import logging
import os
import re
import sys
import tempfile
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

log = logging.getLogger("trtsplit")

_turn = threading.RLock()
_books = threading.RLock()  # guards the records below; never held while other code runs
_ABSENT = object()
#: For each replaced attribute: its owner's own value, then each replacement that is still in force.
_replacements: dict[tuple[int, str], list[list[Any]]] = {}
_pauses = 0
_collecting = False
_MICROSECOND = 1e-6
_QUICK_SWITCH = 20 * _MICROSECOND

# Graphs are cycles, so only a full collection frees them and the weights that they hold. Python
# starts one by the number of objects, whatever their size; we also start one by size.
_COLLECT_AFTER = 32 << 20  # bytes
_MANY_OBJECTS, _OBJECT_BYTES = 2_000, 100
_owed = 0  # bytes that may have become garbage since...
_owed_since = 0  # ...the full collection of this number


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """One thread at a time traces, lowers or converts. A thread may enter again."""
    with _turn:
        yield


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of the block. Blocks may end in any order."""
    key, entry = (id(owner), name), [value]
    with _books:
        layers = _replacements.setdefault(key, [[None]])
        # Read anew, since other code may have set it since the last replacement.
        layers[-1][0] = vars(owner).get(name, _ABSENT) if isinstance(owner, type) else getattr(owner, name)
        layers.append(entry)
        setattr(owner, name, value)
    try:
        yield
    finally:
        with _books:
            was_in_force = layers[-1] is entry
            layers[:] = [layer for layer in layers if layer is not entry]
            if was_in_force and layers[-1][0] is _ABSENT:
                delattr(owner, name)
            elif was_in_force:
                setattr(owner, name, layers[-1][0])
            if len(layers) == 1:
                del _replacements[key]


@contextlib.contextmanager
def paused_gc() -> Iterator[None]:
    """We allocate many objects and free few, so collections would only rescan the user's graph."""
    global _pauses, _collecting
    with _books:
        if not _pauses:
            _collecting = gc.isenabled()
            gc.disable()
        _pauses += 1
    try:
        yield
    finally:
        with _books:
            _pauses -= 1
            if not _pauses and _collecting:
                if (made := gc.get_count()[0]) > _MANY_OBJECTS and not gc.get_freeze_count():
                    gc.freeze()  # files them as long-lived, which the collector would scan twice to find out
                    gc.unfreeze()
                    owe_collection(made * _OBJECT_BYTES)
                gc.enable()


@contextlib.contextmanager
def quick_switches() -> Iterator[None]:
    """A thread that wants the GIL gets it at once, not after Python's usual 5 ms."""
    with exclusive():
        usual = sys.getswitchinterval()
        sys.setswitchinterval(min(usual, _QUICK_SWITCH))
        try:
            yield
        finally:
            sys.setswitchinterval(usual + _MICROSECOND / 2)  # it is rounded down to whole microseconds


def owe_collection(nbytes: int) -> None:
    """Note that graphs which hold ``nbytes`` have been made, and may be dropped."""
    global _owed, _owed_since
    with _books:
        collections = gc.get_stats()[-1]["collections"]
        _owed, _owed_since = nbytes + (_owed if collections == _owed_since else 0), collections


def collect_if_owed() -> None:
    """Free the models that were dropped, before making another."""
    owe_collection(0)
    if _owed >= _COLLECT_AFTER and gc.isenabled():
        gc.collect()


@contextlib.contextmanager
def import_put_off(name: str) -> Iterator[None]:
    """Inside the block, ``import name`` loads nothing until something in that module is used."""

    def remove() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def load(attribute: str) -> Any:
        if attribute.startswith("__"):  # the import system, or inspect, looking the module over
            raise AttributeError(attribute)
        remove()
        return getattr(importlib.import_module(name), attribute)

    stand_in = types.ModuleType(name)
    vars(stand_in)["__getattr__"] = load
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        remove()


@contextlib.contextmanager
def quiet(level: int) -> Iterator[None]:
    """Drop this thread's log messages up to ``level``, unless trtsplit's debug log is on."""
    if log.isEnabledFor(logging.DEBUG):
        yield
        return
    thread, handle = threading.get_ident(), logging.Logger.handle

    def filtered(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.levelno > level or threading.get_ident() != thread:
            handle(logger, record)

    with (
        exclusive(),
        replaced(logging.Logger, "handle", filtered),
    ):  # it wraps what it finds, so blocks must nest
        yield


@contextlib.contextmanager
def filtering_log(keep: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Pass this thread's messages to trtsplit's log through ``keep``."""
    thread = threading.get_ident()

    def own(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread or keep(record)

    log.addFilter(own)
    try:
        yield
    finally:
        log.removeFilter(own)


@contextlib.contextmanager
def ignoring_warning(message: str) -> Iterator[None]:
    """Ignore warnings that match ``message``. Unlike ``catch_warnings``, this keeps filters added meanwhile."""
    entry = ("ignore", re.compile(message), Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        current: Any = warnings.filters  # another thread's catch_warnings may have made a copy
        for found in (filters, current):
            found[:] = [other for other in found if other is not entry]


@contextlib.contextmanager
def stderr_to_debug_log(what: str) -> Iterator[None]:
    """Catch what native code prints."""
    with tempfile.TemporaryFile() as captured:
        original = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            if text := captured.read().decode(errors="replace").strip():
                log.debug("%s printed: %s", what, text)
