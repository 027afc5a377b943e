"""Verdicts that have been reached before: in this process, and in the cache on disk."""

from __future__ import annotations

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from trtsplit.converters.checking.trial import Verdict
from trtsplit.converters.engines.cache import EngineCache

#: The most verdicts kept in a process, and in one entry on disk. The oldest go first.
MAX_VERDICTS = 8192
_KIND = "verdicts"

#: By key and the ids of the user's own functions, which each entry holds so that the ids stay theirs.
_in_process: dict[tuple[Any, ...], tuple[Verdict, tuple[Any, ...]]] = {}


@cache
def _code_digest() -> str:
    """Our own code, from the converters to the evaluator, which changes between releases of one number."""
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def forget() -> None:
    """Drop this process's verdicts, as before timing a cold compile."""
    _in_process.clear()


class Memory:
    """The verdicts for one ``setup``: a text that names the libraries and the settings.

    On disk they share one entry, since they are small and many. When two processes write at once, the new
    verdicts of one are lost, and will be reached again.
    """

    def __init__(self, setup: str, disk: EngineCache | None) -> None:
        self._setup, self._disk = setup, disk
        self._entry = _hash(setup + _code_digest()) if disk else ""
        self._stored = self._read()
        self._new: dict[str, Verdict] = {}

    def get(self, call: str, functions: tuple[Any, ...]) -> Verdict | None:
        """``functions`` are the user's. Two with the same code may hold different objects."""
        key = _hash(self._setup + call)
        if known := _in_process.get((key, *map(id, functions))):
            if key not in self._stored:
                self._new[key] = known[0]
            return known[0]
        is_replaced = functions and any(other[0] == key for other in _in_process)
        return None if is_replaced else self._stored.get(key)

    def put(self, call: str, functions: tuple[Any, ...], verdict: Verdict) -> None:
        key = _hash(self._setup + call)
        self._new[key] = verdict
        _in_process[key, *map(id, functions)] = verdict, functions
        if len(_in_process) > MAX_VERDICTS:
            del _in_process[next(iter(_in_process))]

    def save(self) -> None:
        if self._disk and self._new:
            self._stored = dict(list((self._read() | self._new).items())[-MAX_VERDICTS:])
            self._disk.write(self._entry, _KIND, {}, json.dumps(self._stored).encode())
        self._new = {}

    def _read(self) -> dict[str, Verdict]:
        entry = self._disk.read(self._entry, _KIND) if self._disk else None
        try:
            found = json.loads(bytes(entry[1])) if entry else {}
            return {key: Verdict(*map(str, fields)) for key, fields in found.items()}
        except (ValueError, TypeError, AttributeError):
            return {}


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
