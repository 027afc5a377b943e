"""The flags that the commands share, and the settings that they stand for. Free of torch."""

from __future__ import annotations

import argparse
import ast
import re
from typing import Any, NamedTuple

# Exit codes, beside 0 for success and argparse's 2 for a malformed command.
ERROR, CHECK_FAILED = 1, 3


class InputFlag(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str


class DynamicFlag(NamedTuple):
    name: str
    dim: int
    least: int
    most: int
    optimal: int | None = None


def _input(text: str) -> InputFlag:
    match = re.fullmatch(r"(?:(\w+)=)?(\d+(?:[x,]\d+)*)(?::(\w+))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 1x3x224x224 or input_ids=2x16:int64")
    return InputFlag(match[1] or "", tuple(map(int, re.split("[x,]", match[2]))), match[3] or "")


def _dynamic(text: str) -> DynamicFlag:
    match = re.fullmatch(r"(?:(\w+):)?(\d+)=(\d+)(?:\.\.(\d+))?\.\.(\d+)", text)
    if not match or int(match[3]) >= int(match[5]):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 0=1..16, 0=1..4..16 or input_ids:1=2..512")
    least, optimal, most = int(match[3]), int(match[4]) if match[4] else None, int(match[5])
    if optimal is not None and not least <= optimal <= most:
        raise argparse.ArgumentTypeError(f"in {text!r}, the optimal size must be from {least} to {most}")
    return DynamicFlag(match[1] or "", int(match[2]), least, most, optimal)


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", text.lower().replace("_", ""))
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 500MB, 2GiB or 1048576")
    unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return round(float(match[1]) * unit)


def _names(text: str) -> list[str]:
    return [name.strip() for name in re.split(r",(?![^\[]*\])", text) if name.strip()]


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like optimization_level=5")
    try:
        parsed = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        parsed = value
    return name.replace("-", "_"), parsed


_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_LIST: dict[str, Any] = {"action": "extend", "type": _names}
_PLACEMENT: dict[str, tuple[dict[str, Any], str]] = {
    "use_fast_partitioner": (_SWITCH, "the linear walk (default), or else the global partitioner"),
    "min_block_size": ({"type": int, "metavar": "N"}, "the fewest computing ops in an engine (default 5)"),
    "torch_executed_ops": (_LIST | {"metavar": "OP,..."}, "ops to keep in PyTorch, like aten.gelu"),
    "torch_executed_modules": (
        _LIST | {"metavar": "NAME,..."},
        "class names or path globs to keep in PyTorch",
    ),
    "keep_whole_modules": (_LIST | {"metavar": "NAME,..."}, "modules that must each stay in one segment"),
    "max_engines": ({"type": int, "metavar": "N"}, "keep only the N engines with the most compute"),
    "max_engine_bytes": (
        {"type": byte_count, "metavar": "SIZE"},
        "cut engines whose weights pass SIZE, like 2GB",
    ),
    "require_full_compilation": (_SWITCH, "fail unless every op runs in TensorRT"),
    "truncate_double": (_SWITCH, "run float64 as float32 in engines"),
    "heal": (_SWITCH, "rewrite unsupported ops into supported ones (default)"),
    "check_values": (_SWITCH, "compare the conversion of each distinct call with eager (default)"),
    "pass_through_build_failures": (_SWITCH, "fail instead of recovering"),
    "failure_dir": ({"metavar": "DIR"}, "write each failing graph there as a .pt2"),
    "plan": ({"metavar": "FILE"}, "apply a stored Plan instead of placing anew"),
}
_BUILD: dict[str, tuple[dict[str, Any], str]] = {
    "cache_dir": (
        {"metavar": "DIR"},
        "the engine cache (default: $XDG_CACHE_HOME/trtsplit or ~/.cache/trtsplit)",
    ),
    "engine_cache_size": ({"type": byte_count, "metavar": "SIZE"}, "the cache's size limit (default 5GiB)"),
    "build_workers": ({"type": int, "metavar": "N"}, "how many engines to build at once"),
    "target_compute_capabilities": (
        _LIST | {"metavar": "CC,..."},
        "GPUs to build for with TensorRT-RTX, like 7.5,8.9",
    ),
}


def _add(group: Any, flags: dict[str, tuple[dict[str, Any], str]]) -> None:
    for name, (how, text) in flags.items():
        group.add_argument("--" + name.replace("_", "-"), help=text, **how)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """How to get MODEL, and how to place it."""
    group = parser.add_argument_group("model")
    each: dict[str, Any] = {"action": "append", "default": []}
    group.add_argument(
        "--input",
        type=_input,
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="an example input, like 1x3x224x224",
        **each,
    )
    group.add_argument(
        "--dynamic",
        type=_dynamic,
        metavar="[INPUT:]DIM=MIN..[OPT..]MAX",
        help="a dynamic dimension of every input, or of one by name or position, like 0=1..16; it is tuned for OPT",
        **each,
    )
    group.add_argument("--random-weights", action="store_true", help="don't download a hub model's weights")
    group.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        help="a module or file.py with custom ops or converters",
        **each,
    )
    group = parser.add_argument_group("placement")
    _add(group, _PLACEMENT)
    group.add_argument(
        "--set", type=_setting, metavar="NAME=VALUE", help="any other Torch-TensorRT setting", **each
    )


def add_build_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("building")
    _add(group, _BUILD)
    group.add_argument("--no-cache", action="store_true", help="neither read nor write the engine cache")


def settings_from(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given; the rest keep their defaults."""
    given = {
        name: value for name in (*_PLACEMENT, *_BUILD) if (value := getattr(args, name, None)) is not None
    }
    return dict(args.set) | given
