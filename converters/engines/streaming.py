"""Builds a large engine straight into a file, so that it is never whole in memory beside TensorRT's own copy."""

from __future__ import annotations

import contextlib
import tempfile
from typing import IO, Any

from trtsplit.common.files import Buffer, mapped
from trtsplit.converters.torch_trt.internals import trt

#: The bytes of weights from which an engine is streamed.
LARGE = 16 << 20


class _Writer(getattr(trt, "IStreamWriter", object)):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        self.file = file
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            return self.file.write(data)
        except OSError as error:  # it must not pass through TensorRT
            self.error = error
            return 0


def serialized(builder: Any, network: Any, config: Any, weight_bytes: int) -> Buffer | None:
    """The engine; None if the builder refuses. With no room for a temporary file, it is built in memory."""
    if weight_bytes >= LARGE and hasattr(builder, "build_serialized_network_to_stream"):
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            writer = _Writer(file)
            built = builder.build_serialized_network_to_stream(network, config, writer)
            if writer.error is None:
                file.flush()
                return mapped(file).toreadonly() if built else None
    data = builder.build_serialized_network(network, config)
    return None if data is None else memoryview(data)
