"""torch's private API for a module that must be run, never traced."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import active_fake_mode


def is_being_exported() -> bool:
    """Whether ``torch.export`` is tracing the caller. torch's flag alone is true on every thread meanwhile."""
    return torch.compiler.is_exporting() and (
        torch.compiler.is_dynamo_compiling() or active_fake_mode() is not None
    )


def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function`` as it is, also inside ``torch.compile``. This never imports Dynamo, which takes seconds."""
    return _past_dynamo(function, *args) if "torch._dynamo" in sys.modules else function(*args)


@torch._disable_dynamo
def _past_dynamo(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)
