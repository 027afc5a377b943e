"""Putting our partitioners behind Torch-TensorRT's own entry points, and taking them out again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from trtsplit.converters import host

from ._partition import check_controls, fast_partition, global_partition
from ._settings import take_options

_patches = contextlib.ExitStack()
_active: dict[str, Any] | None = None


def enable(**controls: Any) -> None:
    """Make Torch-TensorRT's compile, refit and ``torch.compile`` backend use our partitioners.

    Its ``use_fast_partitioner`` picks between them. ``controls`` are the settings that it has no
    argument for: ``torch_executed_modules``, ``keep_whole_modules``, ``max_engines``,
    ``max_engine_bytes``, ``heal`` (off) and ``recover`` (on). Another call replaces them.
    """
    global _active
    check_controls(controls)
    modules = take_options(dict(controls)).torch_executed_modules
    extra = {"recover": True, **controls, "torch_executed_modules": modules}
    with host.session():
        from trtsplit.converters.dropin import patched

        disable()
        _patches.enter_context(patched(fast_partition, global_partition, extra))
    _active = controls


def disable() -> None:
    """Undo ``enable``. Nothing stays patched."""
    global _active
    _patches.close()
    _active = None


@contextlib.contextmanager
def enabled(**controls: Any) -> Iterator[None]:
    """``enable`` for the length of a ``with`` block, after which things are as they were before it."""
    before = _active
    enable(**controls)
    try:
        yield
    finally:
        if before is None:
            disable()
        else:
            enable(**before)
