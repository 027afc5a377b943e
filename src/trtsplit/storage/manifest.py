"""A saved folder as files: its manifest, its checksums, and putting it in place in one step. Free of torch."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import io
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from trtsplit.common import records
from trtsplit.common.files import TEMPORARY_SUFFIX, mapped, temporary_beside
from trtsplit.errors import FolderError, PlanError
from trtsplit.partitioners.plan import Plan

FORMAT = "trtsplit-folder"
VERSION = 2
MANIFEST, PLAN, GRAPH, WEIGHTS = "manifest.json", "plan.json", "graph.json", "weights.safetensors"
BINDINGS = "bindings.json"
MAX_MANIFEST_BYTES = 64 << 20
_OUR_FILES = re.compile(
    r"manifest\.json|plan\.json|graph\.json|bindings\.json|weights\.safetensors"
    r"|(\w+\.(true|false|condition|body)\.)*_run_on_acc_\d+\.engine"
)
_ABANDONED_AFTER = 24 * 3600  # seconds until a temporary folder counts as a killed save's
_MOST_READS = 100

T = TypeVar("T")


class File(NamedTuple):
    name: str
    size: int
    sha256: str


class Library(NamedTuple):
    name: str
    version: str


class Manifest(NamedTuple):
    libraries: tuple[Library, ...]
    platform: str
    target_compute_capabilities: tuple[str, ...]
    engine_weights: bool
    files: tuple[File, ...]
    #: Of all the other fields, so that a changed manifest is caught like any other file.
    sha256: str

    def checksum(self) -> str:
        return hashlib.sha256(json.dumps(self[:-1]).encode()).hexdigest()


def _describe(path: Path) -> File:
    with open(path, "rb") as file:
        return File(path.name, path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def write_manifest(folder: Path, **fields: Any) -> None:
    manifest = Manifest(**fields, files=tuple(map(_describe, sorted(folder.iterdir()))), sha256="")
    data = {
        "format": FORMAT,
        "version": VERSION,
        **records.dump(manifest._replace(sha256=manifest.checksum())),
    }
    (folder / MANIFEST).write_text(json.dumps(data, indent=1) + "\n")


class Snapshot:
    """One folder's files, as they were at one moment, even if another save takes its place meanwhile."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        if not folder.is_dir():
            raise FolderError("it is not a folder." if folder.exists() else "it doesn't exist.")
        self._folder, self._handle = folder, None
        if os.open in os.supports_dir_fd:
            self._handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, self._handle)

    @cached_property
    def manifest(self) -> Manifest:
        with self._open(MANIFEST, f"it has no {MANIFEST}, so trtsplit didn't save it.") as file:
            if os.fstat(file.fileno()).st_size > MAX_MANIFEST_BYTES:
                raise FolderError(f"{MANIFEST} is over the limit of {MAX_MANIFEST_BYTES:,} bytes.")
            try:
                manifest: Manifest = records.load(Manifest, records.parse(file.read(), FORMAT, VERSION))
            except records.SchemaError as error:
                raise FolderError(f"{MANIFEST}: {error}") from None
        if manifest.sha256 != manifest.checksum() or not all(
            _OUR_FILES.fullmatch(f.name) for f in manifest.files
        ):
            raise FolderError(f"{MANIFEST} was altered: it doesn't match its checksum.")
        return manifest

    def read(self, name: str) -> memoryview:
        """A file that matches the manifest, mapped if it is large."""
        expected = next((file for file in self.manifest.files if file.name == name), None)
        if expected is None:
            raise FolderError(f"{name} is missing.")
        with self._open(name, f"{name} is missing.") as file:
            if (size := os.fstat(file.fileno()).st_size) != expected.size:
                raise FolderError(
                    f"{name} is truncated or altered: it has {size:,} bytes, not {expected.size:,}."
                )
            if hashlib.file_digest(file, "sha256").hexdigest() != expected.sha256:
                raise FolderError(f"{name} was altered: it doesn't match its checksum.")
            return mapped(file)

    def _open(self, name: str, if_missing: str) -> io.BufferedReader:
        path = self._folder / name if self._handle is None else name
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISREG(os.stat(path, dir_fd=self._handle).st_mode):
                return open(
                    os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0), dir_fd=self._handle), "rb"
                )
        raise FolderError(if_missing)

    def was_replaced(self) -> bool:
        return self._handle is not None and not os.path.samestat(os.fstat(self._handle), self._folder.stat())


def read_whole(folder: Path, read: Callable[[Snapshot], T]) -> T:
    """``read`` of ``folder``. It starts again if a save replaces the folder and deletes the old files first."""
    for _ in range(_MOST_READS):
        with contextlib.ExitStack() as stack:
            snapshot = Snapshot(folder, stack)
            try:
                return read(snapshot)
            except FolderError:
                if not snapshot.was_replaced():
                    raise
    raise FolderError(f"it was replaced {_MOST_READS} times while it was being read.")


def read_manifest(folder: Path) -> Manifest:
    return read_whole(folder, lambda snapshot: snapshot.manifest)


@contextlib.contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Names the folder in any refusal."""
    try:
        yield
    except (FolderError, PlanError) as error:
        raise FolderError(f"Can't load {folder}: {error}") from None
    except OSError as error:
        raise FolderError(f"Can't load {folder}: {error.filename}: {error.strerror}.") from None


def read_plan(folder: str | os.PathLike[str]) -> Plan:
    """A saved folder's Plan. Needs neither torch nor TensorRT."""
    path = Path(folder)
    with loading(path):
        return read_whole(path, lambda snapshot: Plan.from_json(bytes(snapshot.read(PLAN))))


def check_destination(folder: Path) -> None:
    """Refuse a path that holds anything but a folder of ours."""
    if not folder.exists():
        blocker = next(parent for parent in folder.absolute().parents if parent.exists())
        if not blocker.is_dir():
            raise FolderError(f"Can't save to {folder}: {blocker} is a file.")
        return
    problem = "it is a file"
    if folder.is_dir():
        names = sorted(path.name for path in folder.iterdir())
        foreign = [name for name in names if not _OUR_FILES.fullmatch(name) or not (folder / name).is_file()]
        problem = f"it holds {foreign[0]}, which trtsplit didn't write" if foreign else ""
        if names and not foreign:
            try:
                listed = {MANIFEST, *(file.name for file in read_manifest(folder).files)}
                problem = next(
                    (f"it holds {n}, which its manifest doesn't list" for n in names if n not in listed), ""
                )
            except FolderError as error:
                problem = str(error).rstrip(".")
        if folder.resolve() == Path.cwd():
            problem = "it is the working directory"
    if problem:
        raise FolderError(
            f"Won't replace {folder}: {problem}. Choose a new folder, or delete this one yourself."
        )


def check_pt2_destination(file: Path) -> None:
    if file.suffix != ".pt2":
        raise FolderError(f"Can't save to {file}: torch wants a name that ends in .pt2.")
    if file.exists() and not file.is_file():
        raise FolderError(f"Can't save to {file}: it is not a file.")


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives a temporary folder that takes ``folder``'s place once the block has ended well."""
    temporary = None
    try:
        check_destination(folder)
        target = folder.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        for path in target.parent.iterdir():
            ours = path.name.startswith(f".{target.name}.") and path.name.endswith(TEMPORARY_SUFFIX)
            if ours and target.exists() and path.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                shutil.rmtree(path, ignore_errors=True)
        temporary = temporary_beside(target)
        temporary.mkdir()
        yield temporary
        for path in temporary.iterdir():
            with open(path, "rb+") as file:
                os.fsync(file.fileno())
        check_destination(folder)
        if not target.exists():
            temporary.rename(target)
        elif not _exchange(temporary, target):
            _swap_by_renames(temporary, target)
    except OSError as error:
        raise FolderError(f"Can't save to {folder}: {error.strerror or error}.") from error
    finally:
        if temporary is not None:
            shutil.rmtree(temporary, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can (Linux's renameat2)."""
    here, exchange = -100, 2
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    return rename is not None and rename(here, os.fsencode(first), here, os.fsencode(second), exchange) == 0


def _swap_by_renames(temporary: Path, target: Path) -> None:
    """A kill between the two renames leaves the old folder whole, under a name ending in ``.previous``."""
    previous = temporary.with_suffix(".previous")
    target.rename(previous)
    try:
        temporary.rename(target)
    except OSError:
        previous.rename(target)
        raise
    previous.rename(temporary)
