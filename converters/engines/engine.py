"""The records that builds give. Importing this imports no TensorRT."""

from __future__ import annotations

from typing import NamedTuple


class Engine(NamedTuple):
    data: bytes
    requires_output_allocator: bool = False


class Fault(NamedTuple):
    """``stage`` is "converter" or "builder". ``context`` has the nodes that it takes to fail, if more than one."""

    node: str
    stage: str
    error: str
    context: tuple[str, ...] = ()
