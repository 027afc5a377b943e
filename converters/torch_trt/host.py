"""Importing Torch-TensorRT, and using it on a host that has no GPU.

Torch-TensorRT asks the device questions at import and while lowering, though TensorRT-RTX builds
without one. On a host without CUDA, four stand-ins answer them while trtsplit is at work.
Other code that asks meanwhile gets torch's own answers.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import logging
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trtsplit.common.process import exclusive, import_put_off, paused_gc, quiet, replaced, stderr_to_debug_log
from trtsplit.errors import BuildError, MissingExtraError, summary

_INSTALL = 'pip install ".[rtx]" (builds without a GPU) or pip install ".[tensorrt]" in the trtsplit checkout'
# Torch-TensorRT imports this, and with it most of Inductor, for code that imports it again when it runs.
_INDUCTOR = "torch._inductor.fx_passes.reinplace"
_ANSWERS: dict[str, Callable[..., Any]] = {
    "get_device_capability": lambda device=None: (8, 6),
    "current_device": lambda: 0,
    "mem_get_info": lambda device=None: (1 << 40, 1 << 40),
}

_owner: int | None = None  # the thread that is in a session


def has_gpu() -> bool:
    return torch.cuda.is_available()


def gpu_in(graph: torch.fx.Graph) -> torch.device | None:
    """The GPU that ``graph`` was traced on. Its inputs may all be on the CPU, and it may have none."""
    nodes = graph.nodes if has_gpu() else graph.find_nodes(op="placeholder")
    values = (node.meta.get("val") for node in nodes)
    return next((value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda), None)


def platform_name() -> str:
    return f"{platform.system()}-{platform.machine()}"


def is_installed() -> bool:
    try:
        return importlib.util.find_spec("torch_tensorrt") is not None
    except (ImportError, ValueError):
        return False


@contextlib.contextmanager
def session() -> Iterator[Any]:
    """Gives the module ``torch_tensorrt``, usable on this host. Threads take turns; sessions may nest."""
    global _owner
    with exclusive():
        if _owner is not None:
            yield sys.modules["torch_tensorrt"]
            return
        _owner = threading.get_ident()
        try:
            with contextlib.ExitStack() as stack:
                _open(stack)
                yield sys.modules["torch_tensorrt"]
        finally:
            _owner = None


def tensorrt_module() -> Any:
    """The module ``torch_tensorrt``. Without a GPU, most of it works only inside ``session``."""
    with session() as module:
        return module


@contextlib.contextmanager
def stand_ins() -> Iterator[None]:
    """The answers alone, for as long as Torch-TensorRT's own entry points may run. Threads don't wait."""
    with contextlib.ExitStack() as stack:
        with session():
            _open(stack)
        yield


def _standing_in(real: Callable[..., Any], answer: Callable[..., Any]) -> Callable[..., Any]:
    """``answer`` for Torch-TensorRT and for the thread in a session, ``real`` for all other callers."""

    real = getattr(real, "real", real)

    @functools.wraps(real)
    def query(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        ours = _owner == threading.get_ident() or caller.partition(".")[0] == "torch_tensorrt"
        return (answer if ours else real)(*args, **kwargs)

    vars(query)["real"] = real
    return query


def _open(stack: contextlib.ExitStack) -> None:
    if has_gpu():
        _import()
        return
    for name, answer in _ANSWERS.items():
        stack.enter_context(replaced(torch.cuda, name, _standing_in(getattr(torch.cuda, name), answer)))
    stack.enter_context(working_on_cpu())


def working_on_cpu() -> contextlib.AbstractContextManager[None]:
    """Torch-TensorRT's passes and converters make their tensors on the CPU, not on the target GPU."""
    device, thread = _import().Device, threading.get_ident()
    convert = device.to

    def to(self: Any, kind: type, *args: Any, **kwargs: Any) -> Any:
        if kind is torch.device and (threading.get_ident() == thread or not has_gpu()):
            return torch.device("cpu")
        return convert(self, kind, *args, **kwargs)

    return replaced(device, "to", to)


def _import() -> Any:
    if module := sys.modules.get("torch_tensorrt"):
        return module
    if not is_installed():
        raise MissingExtraError(f"This needs Torch-TensorRT, which isn't installed. Run {_INSTALL}.")
    try:
        # It warns of optional packages that most models don't need, and from C++ of the missing GPU.
        with (
            quiet(logging.WARNING),
            paused_gc(),
            import_put_off(_INDUCTOR),
            contextlib.nullcontext() if has_gpu() else stderr_to_debug_log("Importing Torch-TensorRT"),
        ):
            return importlib.import_module("torch_tensorrt")
    except ImportError as error:
        raise MissingExtraError(
            f"Torch-TensorRT can't be imported ({summary(error)}). Run {_INSTALL}."
        ) from error
    except Exception as error:
        raise BuildError(f"Torch-TensorRT can't be imported ({summary(error)}).") from error
