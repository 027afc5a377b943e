"""The records that builds give. Importing this imports no TensorRT."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_type_hints

from trtsplit.common import records
from trtsplit.common.files import Buffer

#: The stage of a node that did not fail itself, but goes to PyTorch with a segment that keeps failing.
BYSTANDER = "bystander"


class Engine(NamedTuple):
    data: Buffer
    requires_output_allocator: bool = False
    #: For each output, the dimensions that have one element too many, since they might otherwise be empty.
    padded: tuple[tuple[int, ...], ...] = ()
    #: Pairs of an output binding and the input binding that it is written into, as numbers.
    aliases: tuple[tuple[int, ...], ...] = ()


def facts_of(engine: Engine) -> dict[str, Any]:
    """All of ``engine`` but its data, as JSON data."""
    facts: dict[str, Any] = records.dump(engine._replace(data=b""))
    del facts["data"]
    return facts


def engine_from(data: Buffer, facts: Mapping[str, Any]) -> Engine:
    kinds = get_type_hints(Engine)
    return Engine(data, **{name: records.load(kinds[name], value) for name, value in facts.items()})


class EngineBytes(Mapping[str, bytes]):
    """Serialized engines by name. Each is read from disk when it is asked for."""

    def __init__(self, engines: Mapping[str, Engine]) -> None:
        self._engines = engines

    def __getitem__(self, name: str) -> bytes:
        return bytes(self._engines[name].data)

    def __contains__(self, name: object) -> bool:
        return name in self._engines

    def __iter__(self) -> Iterator[str]:
        return iter(self._engines)

    def __len__(self) -> int:
        return len(self._engines)

    def __repr__(self) -> str:
        return (
            "{" + ", ".join(f"{name!r}: <{len(e.data):,} bytes>" for name, e in self._engines.items()) + "}"
        )


class Fault(NamedTuple):
    """``stage`` is a key of ``table.FAILED``. ``context`` has the nodes that it takes to fail, if more than one."""

    node: str
    stage: str
    error: str
    context: tuple[str, ...] = ()
