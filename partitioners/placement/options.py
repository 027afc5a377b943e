"""The settings that decide a placement. A Plan records them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from trtsplit.errors import SettingsError


@dataclass(frozen=True)
class Options:
    """Checked settings, with ops and modules as text (see ``selectors`` for the spellings)."""

    use_fast_partitioner: bool = True
    min_block_size: int = 5
    require_full_compilation: bool = False
    torch_executed_ops: tuple[str, ...] = ()
    torch_executed_modules: tuple[str, ...] = ()
    keep_whole_modules: tuple[str, ...] = ()
    max_engines: int | None = None
    max_engine_bytes: int | None = None

    def __post_init__(self) -> None:
        check_flag("use_fast_partitioner", self.use_fast_partitioner)
        check_flag("require_full_compilation", self.require_full_compilation)
        check_count("min_block_size", self.min_block_size, 0)
        if self.max_engines is not None:
            check_count("max_engines", self.max_engines, 0)
        if self.max_engine_bytes is not None:
            check_count("max_engine_bytes", self.max_engine_bytes, 1)
        if self.require_full_compilation and self.max_engines == 0:
            raise SettingsError("max_engines=0 contradicts require_full_compilation=True; drop one of them.")

    @property
    def block_size(self) -> int:
        """The fewest computing ops that an engine may have."""
        return 0 if self.require_full_compilation else max(self.min_block_size, 1)


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise SettingsError(f"{name} must be True or False, not {value!r}.")


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise SettingsError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def unknown_setting(name: str, known: Iterable[str]) -> SettingsError:
    close = difflib.get_close_matches(name, sorted(known), n=1)
    return SettingsError(f"Unknown setting {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
