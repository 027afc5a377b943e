"""JSON to and from annotated records (NamedTuples and dataclasses), with errors that give the place."""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any

_REQUIRED = dataclasses.MISSING
#: A whole number that may be negative. A plain ``int`` in a record may not.
Signed = typing.NewType("Signed", int)
_WORDS = {str: "text", int: "a whole number, 0 or more", bool: "true or false", type(None): "null"}


class SchemaError(ValueError):
    def __init__(self, problem: str, where: str = "") -> None:
        super().__init__(f"{where.lstrip('.') or 'the file'} {problem}.")
        self.problem, self.where = problem, where


def parse(text: str | bytes, name: str, version: int) -> dict[str, Any]:
    """The fields of a versioned JSON file, as any editor may have saved it."""
    try:
        data = json.loads(text.lstrip("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_object)
    except SchemaError:
        raise
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"is not JSON ({error})") from None
    if not isinstance(data, dict) or data.pop("format", None) != name:
        raise SchemaError(f'has no "format": "{name}"')
    found = data.pop("version", None)
    if type(found) is not int or found < 1:
        raise SchemaError("has no valid version")
    if found > version:
        raise SchemaError(
            f"has format version {found}, newer than this release's {version}; upgrade trtsplit"
        )
    return data


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        keys = [key for key, _ in pairs]
        raise SchemaError(f"repeats the key {next(key for key in found if keys.count(key) > 1)!r}")
    return found


@cache
def _defaults(kind: Any) -> dict[str, Any] | None:
    """A record's fields with their defaults; None for any other type."""
    if dataclasses.is_dataclass(kind):
        return {field.name: field.default for field in dataclasses.fields(kind)}
    if hasattr(kind, "_fields"):
        return {name: kind._field_defaults.get(name, _REQUIRED) for name in kind._fields}
    return None


def dump(value: Any) -> Any:
    """Plain data for a record. A NamedTuple leaves out the fields that have their default."""
    kind: Any = type(value)
    if kind is tuple:
        return [dump(item) for item in value]
    fields = _defaults(kind)
    if fields is None:
        return value
    if isinstance(value, tuple):
        return {name: dump(item) for (name, default), item in zip(fields.items(), value) if item != default}
    return {name: dump(getattr(value, name)) for name in fields}


def load(kind: Any, data: Any) -> Any:
    return _loader(kind)(data)


@cache
def _loader(kind: Any) -> Callable[[Any], Any]:
    def plain(data: Any) -> Any:
        if type(data) is not kind or (kind is int and not 0 <= data < 1 << 128):
            raise SchemaError(f"must be {_WORDS[kind]}, not {json.dumps(data)[:40]}")
        return data

    def signed(data: Any) -> Any:
        return data if type(data) is int and -1 << 63 <= data < 0 else _loader(int)(data)

    def choice(data: Any) -> Any:
        if type(data) is not str or data not in typing.get_args(kind):
            raise SchemaError(f"has the unknown value {json.dumps(data)[:40]}")
        return data

    if typing.get_origin(kind) is typing.Literal:
        return choice
    if kind is Signed:
        return signed
    if kind in _WORDS:
        return plain
    if isinstance(kind, types.UnionType) or typing.get_origin(kind) is typing.Union:
        return _union_loader([_loader(choice) for choice in typing.get_args(kind)])
    if typing.get_origin(kind) is tuple:
        return _list_loader(_loader(typing.get_args(kind)[0]))
    return _record_loader(kind)


def _union_loader(choices: list[Callable[[Any], Any]]) -> Callable[[Any], Any]:
    def read(data: Any) -> Any:
        errors = []
        for choice in choices:
            try:
                return choice(data)
            except SchemaError as error:
                errors.append(error)
        raise errors[0]

    return read


def _list_loader(read_item: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def read(data: Any) -> Any:
        if type(data) is not list:
            raise SchemaError("must be a list")
        items: list[Any] = []
        try:
            for item in data:
                items.append(read_item(item))
        except SchemaError as error:
            raise SchemaError(error.problem, f"[{len(items)}]{error.where}") from None
        return tuple(items)

    return read


def _record_loader(kind: Any) -> Callable[[Any], Any]:
    fields = _defaults(kind) or {}
    hints = typing.get_type_hints(kind)
    required = [name for name, default in fields.items() if default is _REQUIRED]

    def read(data: Any) -> Any:
        if type(data) is not dict:
            raise SchemaError("must be an object")
        values = {}
        for name, item in data.items():
            if name not in fields:
                raise SchemaError(f"has the unknown key {name!r}")
            try:
                values[name] = _loader(hints[name])(item)  # not sooner: a record may hold its own kind
            except SchemaError as error:
                raise SchemaError(error.problem, f".{name}{error.where}") from None
        for name in required:
            if name not in values:
                raise SchemaError(f"lacks the key {name!r}")
        return kind(**values)

    return read
