"""Numbers and users' names as text for a report."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

from trtsplit.partitioners.plan_records import PlanNode

# Controls, direction overrides and non-characters: they steer a terminal, or are illegal in XML or UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_DIGITS = re.compile(r"(\d+)")


def clean(text: str) -> str:
    """``text`` on one line, with each unprintable character written as its escape."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def lines(parts: Iterable[str]) -> str:
    return "\n".join(clean(part).rstrip() for part in parts)


def fit(text: str, columns: int) -> str:
    """``text`` cut to a width in a monospaced font."""
    text, used, fits = clean(text[: 4 * columns]), 0, 0
    for position, char in enumerate(text):
        used += 2 if unicodedata.east_asian_width(char) in "WF" else 1
        if used < columns:
            fits = position + 1
        elif used > columns:
            return text[:fits] + "…"
    return text


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def share(fraction: float | None) -> str:
    """A percentage that reads 100% only for all, and 0% only for none."""
    if fraction is None:
        return "n/a"
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    return "<0.1%" if fraction < 0.001 else ">99.9%" if fraction > 0.999 else f"{fraction:.1%}"


def _scaled(number: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T", "P"):
        if number < 999.95 or prefix == "P":
            break
        number /= 1000
    return f"{number:.{1 if prefix else 0}f} {prefix}{unit}"


def size(nbytes: float) -> str:
    return _scaled(nbytes, "B")


def flops(number: float) -> str:
    return _scaled(number, "FLOPs")


def short_op(op: str) -> str:
    return op.removesuffix(".default").removeprefix("_c10d_functional.")


def value_type(node: PlanNode) -> str:
    return node.dtype if node.shape is None else f"{node.dtype}[{', '.join(map(str, node.shape))}]"


def listing(names: Iterable[str], most: int = 3) -> str:
    found = list(dict.fromkeys(names))
    return ", ".join(found[:most]) + (f" and {len(found) - most:,} more" if found[most:] else "")


def module_patterns(paths: Iterable[str]) -> list[str]:
    """``paths``, with those that differ only in their numbers as one: ``layers.*.attn``."""
    patterns: dict[tuple[str, ...], list[str]] = {}
    for path in dict.fromkeys(filter(None, paths)):
        parts = _DIGITS.split(path)
        known = patterns.setdefault(tuple(parts[::2]), parts)
        known[:] = [old if old == new else "*" for old, new in zip(known, parts)]
    return ["".join(parts) for parts in patterns.values()]
