"""Importing Torch-TensorRT, and using it on a host that has no GPU.

Torch-TensorRT asks the device questions at import and while lowering, though TensorRT-RTX builds
without one. On a host without CUDA, and only inside ``session``, four stand-ins answer them.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import logging
import os
import platform
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import torch

from trtsplit.partitioners.errors import BuildError, MissingExtraError, summary

_INSTALL = 'pip install ".[rtx]" (builds without a GPU) or pip install ".[tensorrt]" in the trtsplit checkout'
_ANSWERS = {
    "get_device_capability": lambda device=None: (8, 6),
    "current_device": lambda: 0,
    "mem_get_info": lambda device=None: (1 << 40, 1 << 40),
}

_lock = threading.RLock()
_sessions = 0
_undo = contextlib.ExitStack()


def has_gpu() -> bool:
    return torch.cuda.is_available()


def platform_name() -> str:
    return f"{platform.system()}-{platform.machine()}"


def is_installed() -> bool:
    try:
        return importlib.util.find_spec("torch_tensorrt") is not None
    except (ImportError, ValueError):
        return False


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def quiet(level: int) -> Iterator[None]:
    """Drop log messages up to ``level``, unless trtsplit's debug log is on."""
    before = logging.root.manager.disable
    if not logging.getLogger("trtsplit").isEnabledFor(logging.DEBUG):
        logging.disable(max(level, before))
    try:
        yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def session() -> Iterator[Any]:
    """Gives the module ``torch_tensorrt``, usable on this host until the outermost session ends."""
    global _sessions
    with _lock:
        if not _sessions:
            with contextlib.ExitStack() as stack:
                _open(stack)
                _undo.push(stack.pop_all())
        _sessions += 1
    try:
        yield sys.modules["torch_tensorrt"]
    finally:
        with _lock:
            _sessions -= 1
            if not _sessions:
                _undo.close()


def tensorrt_module() -> Any:
    """The module ``torch_tensorrt``. Without a GPU, most of it works only inside ``session``."""
    with session() as module:
        return module


def _open(stack: contextlib.ExitStack) -> None:
    if has_gpu():
        _import()
        return
    for name, answer in _ANSWERS.items():
        stack.enter_context(replaced(torch.cuda, name, answer))
    device = _import().Device
    convert = device.to

    def to(self: Any, kind: type, *args: Any, **kwargs: Any) -> Any:
        return torch.device("cpu") if kind is torch.device else convert(self, kind, *args, **kwargs)

    stack.enter_context(replaced(device, "to", to))


@contextlib.contextmanager
def _stderr_to_debug_log() -> Iterator[None]:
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
                logging.getLogger("trtsplit").debug("Importing Torch-TensorRT printed: %s", text)


def _import() -> Any:
    if module := sys.modules.get("torch_tensorrt"):
        return module
    if not is_installed():
        raise MissingExtraError(f"This needs Torch-TensorRT, which isn't installed. Run {_INSTALL}.")
    try:
        # It warns of optional packages that most models don't need, and from C++ of the missing GPU.
        with quiet(logging.WARNING), contextlib.nullcontext() if has_gpu() else _stderr_to_debug_log():
            return importlib.import_module("torch_tensorrt")
    except ImportError as error:
        raise MissingExtraError(
            f"Torch-TensorRT can't be imported ({summary(error)}). Run {_INSTALL}."
        ) from error
    except Exception as error:
        raise BuildError(f"Torch-TensorRT can't be imported ({summary(error)}).") from error
