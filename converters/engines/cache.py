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
_CHECKSUM_BYTES = 33


class EngineCache:
    """Holds engines, and entries of other kinds. A key is 64 hexadecimal digits."""

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int = DEFAULT_SIZE) -> None:
        self.folder, self.max_bytes = Path(os.path.expanduser(folder)), max_bytes
        self._warned = False
        self._added: set[Path] = set()
        self._engine_bytes = 0  # of the model's engines, as entries
        self._other_bytes: dict[Path, int] = {}  # of its entries of other kinds
        self._too_large = False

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
        if kind != "engine":
            self._other_bytes[path] = start + len(data)
        return json.loads(header), data

    def write(self, key: str, kind: str, header: Any, data: Buffer) -> bool:
        if len(data) > self.max_bytes:
            return False
        path, line = self._path(key, kind), _line(header)
        try:
            write_atomically(path, _checksum(path, line, pieces(data)), line, data)
        except OSError as error:
            if not self._warned:
                log.warning(
                    "Can't write to the engine cache %s (%s); going on without.", self.folder, error.strerror
                )
            self._warned = True
            return False
        self._added.add(path)
        if kind != "engine":
            self._other_bytes[path] = _entry_bytes(header, data)
        return True

    def trim(self, engines: Collection[Engine] | None = None) -> None:
        """Bring the cache under its size limit. Files that aren't ours are left alone.

        ``engines`` are those of one model, and stand until others are given. If they and the model's other
        entries pass the limit by themselves, the new ones stay only where there is room: the model then
        hits in part, and pushes out no other.
        """
        if engines is not None:
            self._engine_bytes = sum(_entry_bytes(facts_of(engine), engine.data) for engine in engines)
        needed = self._engine_bytes + sum(self._other_bytes.values())
        said = self._too_large and engines is None
        self._too_large = needed > self.max_bytes > 0
        if self._too_large and not said:
            log.warning(
                "This model needs at least %s bytes of cache, over engine_cache_size=%s, so the cache keeps only "
                "the engines that it has room for and the rest will be built again. Raise engine_cache_size.",
                f"{needed:,}",
                f"{self.max_bytes:,}",
            )
        sizes = self._entries()
        spare = self._added & sizes.keys() if self._too_large else set()
        room = self.max_bytes - sum(size for path, size in sizes.items() if path not in spare)
        for path, size in sizes.items():
            if room < 0 and path not in spare:
                _remove(path)
                room += size
        latest_first = (path for path in reversed(sizes) if path in spare)
        for path in sorted(latest_first, key=lambda path: (path not in self._other_bytes, -sizes[path])):
            if sizes[path] <= room:
                room -= sizes[path]
            else:
                _remove(path)

    def _entries(self) -> dict[Path, int]:
        """The size of each entry, the least recently used first. Deletes what killed writers have left."""
        found = []
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                with contextlib.suppress(OSError):  # another process may be trimming too
                    status = path.stat()
                    if _ENTRY.fullmatch(path.name):
                        found.append((status.st_mtime_ns, path, status.st_size))
                    elif (
                        path.name.endswith(TEMPORARY_SUFFIX)
                        and status.st_mtime < time.time() - _ABANDONED_AFTER
                    ):
                        path.unlink()
        return {path: size for _, path, size in sorted(found)}


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _line(header: Any) -> bytes:
    return json.dumps(header).encode() + b"\n"


def _entry_bytes(header: Any, data: Buffer) -> int:
    return _CHECKSUM_BYTES + len(_line(header)) + len(data)


def _checksum(path: Path, header: bytes, data: Iterable[Buffer]) -> bytes:
    digest = xxhash.xxh3_128(path.name.encode() + header)
    for part in data:
        digest.update(part)
    return digest.hexdigest().encode() + b"\n"
