"""Engines on disk, one file each, shared safely between processes.

An entry is a checksum, a JSON header and the engine. It appears by rename, so a reader sees all
of it or none; one that fails its checksum is a miss. The least recently used entries go first.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import re
import time
from pathlib import Path

from trtsplit.common.files import TEMPORARY_SUFFIX, write_atomically
from trtsplit.converters.engines.engine import Engine

log = logging.getLogger("trtsplit")

DEFAULT_SIZE = 5 << 30
_VERSION = 1
_ENTRY = re.compile(r"[0-9a-f]{64}\.trtsplit-engine")
_ABANDONED_AFTER = 3600  # seconds until a temporary file counts as a killed writer's


class EngineCache:
    def __init__(self, folder: str | os.PathLike[str], max_bytes: int = DEFAULT_SIZE) -> None:
        self.folder, self.max_bytes = Path(folder).expanduser(), max_bytes
        self._warned = False

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.trtsplit-engine"

    def get(self, key: str) -> Engine | None:
        try:
            with open(self._path(key), "rb") as file:
                checksum, header, data = file.readline(80), file.readline(1024), file.read()
            if checksum != _checksum(key, header, data):
                return None
            fields = json.loads(header)
            engine = (
                Engine(data, fields["requires_output_allocator"]) if fields["version"] == _VERSION else None
            )
        except OSError:
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(self._path(key))
        return engine

    def put(self, key: str, engine: Engine) -> None:
        if len(engine.data) > self.max_bytes:
            return
        fields = {"version": _VERSION, "requires_output_allocator": engine.requires_output_allocator}
        header = json.dumps(fields).encode() + b"\n"
        try:
            write_atomically(self._path(key), _checksum(key, header, engine.data), header, engine.data)
        except OSError as error:
            if not self._warned:
                log.warning(
                    "Can't write to the engine cache %s (%s); going on without.", self.folder, error.strerror
                )
            self._warned = True

    def trim(self) -> None:
        """Bring the cache under its size limit. Files that aren't ours are left alone."""
        entries = []
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                with contextlib.suppress(OSError):  # another process may be trimming too
                    if _ENTRY.fullmatch(path.name):
                        entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
                    elif (
                        path.name.endswith(TEMPORARY_SUFFIX)
                        and path.stat().st_mtime < time.time() - _ABANDONED_AFTER
                    ):
                        path.unlink()
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total <= self.max_bytes:
                break
            with contextlib.suppress(OSError):
                path.unlink()
            total -= size


def _checksum(key: str, header: bytes, data: bytes) -> bytes:
    digest = hashlib.sha256(key.encode() + header)
    digest.update(data)
    return digest.hexdigest().encode() + b"\n"
