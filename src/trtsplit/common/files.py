"""Writing files so that a crash leaves the old content or the new, never a mix; and mapping them."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

TEMPORARY_SUFFIX = ".trtsplit-tmp"
#: Bytes in memory, or mapped from a file.
Buffer = bytes | memoryview

_CHUNK = 1 << 20
# A mapping holds a file descriptor, so small files are read, and so are all past a count.
_LEAST_MAPPED, _MOST_MAPPINGS = 1 << 20, 256
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}{TEMPORARY_SUFFIX}")


def write_atomically(path: Path, *chunks: Buffer) -> None:
    if path.exists() and not path.is_file() and not path.is_dir():  # a pipe or a device: /dev/stdout
        path.write_bytes(b"".join(chunks))
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_beside(path)
    try:
        with open(temporary, "wb") as file:
            file.writelines(piece for chunk in chunks for piece in pieces(chunk))
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def mapped(file: IO[bytes], start: int = 0) -> memoryview:
    """``file`` from ``start`` on. It takes no memory until it is read, and writes to it never reach the file.

    It stays valid when the file is closed, deleted or replaced by a rename.
    """
    size = os.fstat(file.fileno()).st_size
    if size >= _LEAST_MAPPED and len(_mappings) < _MOST_MAPPINGS:
        with contextlib.suppress(OSError):  # not every file system maps
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            _mappings.add(mapping)
            return memoryview(mapping)[start:]
    data = bytearray(size - start)
    file.seek(start)
    file.readinto(data)  # type: ignore[attr-defined]
    return memoryview(data)


def spooled(data: Buffer) -> Buffer:
    """``data``, moved to a nameless temporary file if it is large and there is room."""
    if isinstance(memoryview(data).obj, mmap.mmap):
        return data
    if len(data) >= _LEAST_MAPPED:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            file.write(data)
            file.flush()
            return mapped(file).toreadonly()
    return bytes(data)


def pieces(data: Buffer) -> Iterator[memoryview]:
    """``data`` in parts. Those of a read-only mapping leave the process's memory again once they are used."""
    view = memoryview(data)
    for start in range(0, len(view), 16 * _CHUNK):
        yield view[start : start + 16 * _CHUNK]
        if view.readonly and isinstance(view.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            view.obj.madvise(mmap.MADV_DONTNEED)


def read_through(file: IO[bytes]) -> Iterator[bytes]:
    """The rest of ``file``, in parts."""
    while part := file.read(_CHUNK):
        yield part
