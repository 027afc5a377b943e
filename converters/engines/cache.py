"""What compiles keep on disk, one file an entry, shared safely between processes.

An entry is a checksum, a JSON header and its data. It appears by rename, so a reader sees all
of it or none; one that fails its checksum is a miss. The least recently used entries go first.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import xxhash

from trtsplit.common.files import TEMPORARY_SUFFIX, Buffer, mapped, pieces, read_through, write_atomically
from trtsplit.converters.engines.engine import Engine, engine_from, facts_of

log = logging.getLogger("trtsplit")

DEFAULT_SIZE = 5 << 30
_ENTRY = re.compile(r"[0-9a-f]{64}\.trtsplit-[a-z]+")
_ABANDONED_AFTER = 3600  # seconds until a temporary file counts as a killed writer's
_MAX_HEADER = 1 << 20


class EngineCache:
    """Holds engines, and entries of other kinds. A key is 64 hexadecimal digits."""

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int = DEFAULT_SIZE) -> None:
        self.folder, self.max_bytes = Path(os.path.expanduser(folder)), max_bytes
        self._warned = False
        self._added: list[Path] = []  # since the last trim
        self._expendable: set[Path] = set()

    def _path(self, key: str, kind: str) -> Path:
        return self.folder / f"{key}.trtsplit-{kind}"

    def get(self, key: str) -> Engine | None:
        entry = self.read(key, "engine")
        return None if entry is None else engine_from(entry[1], entry[0])

    def put(self, key: str, engine: Engine) -> Engine | None:
        """Returns the engine as mapped from its entry; None if it wasn't stored."""
        return self.get(key) if self.write(key, "engine", facts_of(engine), engine.data) else None

    def read(self, key: str, kind: str) -> tuple[Any, memoryview] | None:
        """An entry's header and data."""
        path = self._path(key, kind)
        try:
            with open(path, "rb") as file:
                checksum, header = file.readline(80), file.readline(_MAX_HEADER)
                start = file.tell()
                if checksum != _checksum(path, header, read_through(file)):
                    return None
                data = mapped(file, start).toreadonly()
        except OSError:
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(path)
        return json.loads(header), data

    def write(self, key: str, kind: str, header: Any, data: Buffer) -> bool:
        if len(data) > self.max_bytes:
            return False
        path, line = self._path(key, kind), json.dumps(header).encode() + b"\n"
        try:
            write_atomically(path, _checksum(path, line, pieces(data)), line, data)
        except OSError as error:
            if not self._warned:
                log.warning(
                    "Can't write to the engine cache %s (%s); going on without.", self.folder, error.strerror
                )
            self._warned = True
            return False
        self._added.append(path)
        return True

    def trim(self, engines: Collection[Engine] = ()) -> None:
        """Bring the cache under its size limit. Files that aren't ours are left alone.

        If ``engines``, those of one model, pass the limit by themselves, the new ones give way first:
        the model then hits as far as there is room, and pushes out no other.
        """
        added, self._added = set(self._added), []
        needed = sum(len(engine.data) for engine in engines)
        if needed > self.max_bytes > 0:
            self._expendable.update(path for path in added if path.suffix == ".trtsplit-engine")
            log.warning(
                "This model's engines take %s bytes, over engine_cache_size=%s, so the cache keeps only those that "
                "it has room for and the rest will be built again. Raise engine_cache_size.",
                f"{needed:,}",
                f"{self.max_bytes:,}",
            )
        entries = []
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                with contextlib.suppress(OSError):  # another process may be trimming too
                    status = path.stat()
                    if _ENTRY.fullmatch(path.name):
                        entries.append(
                            (path not in self._expendable, status.st_mtime_ns, status.st_size, path)
                        )
                    elif (
                        path.name.endswith(TEMPORARY_SUFFIX)
                        and status.st_mtime < time.time() - _ABANDONED_AFTER
                    ):
                        path.unlink()
        total = sum(size for _, _, size, _ in entries)
        for _, _, size, path in sorted(entries):
            if total <= self.max_bytes:
                break
            with contextlib.suppress(OSError):
                path.unlink()
            total -= size


def _checksum(path: Path, header: bytes, data: Iterable[Buffer]) -> bytes:
    digest = xxhash.xxh3_128(path.name.encode() + header)
    for part in data:
        digest.update(part)
    return digest.hexdigest().encode() + b"\n"
