"""Nodes that must share a segment: tuples read whole, quantized ops, and modules kept whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from trtsplit.partitioners.analysis import selectors
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import INPUT, OUTPUT, PLACED, Cause, Group

_WEIGHTED = ("conv", "linear", "matmul", "mm", "attention")


def gather(
    reading: Reading,
    tuples: dict[int, list[int]],
    special: list[int],
    options: Options,
    confined: Collection[Any] = (),
) -> Reading:
    """``reading`` with the Table's ``groups`` filled."""
    reading = reading.copy()
    table = reading.table

    def add(kind: str, subject: str, rows: list[int]) -> None:
        placed = sorted({row for row in rows if table.roles[row] in PLACED})
        if len(placed) > (kind != "module"):
            table.groups.append(Group(kind, subject, tuple(placed)))

    for row, readers in tuples.items():
        add("tuple", table.names[row], [row, *readers])
    quantizers = [
        row for row in special if (t := reading.traits[row]) and t.quantizes and table.roles[row] in PLACED
    ]
    if quantizers:
        users = defaultdict(list)
        for row, inputs in enumerate(table.inputs):
            for used in inputs if table.roles[row] in PLACED else ():
                users[used].append(row)
        for row in quantizers:
            add("quantized", table.names[row], [row, *_quantized_readers(reading, users, row)])
    for row, readers in _confined_values(reading, confined).items():
        if table.roles[row] == INPUT or any(table.roles[reader] == OUTPUT for reader in readers):
            name = str(reading.values[row].dtype).removeprefix("torch.")
            for member in (row, *readers):
                if table.roles[member] in PLACED:
                    reading.refuse(
                        member, Cause("dtype", name, f"an engine can't take in or give out {name}")
                    )
        add("quantized", table.names[row], [row, *readers])
    if options.keep_whole_modules:
        placed = [row for row, role in enumerate(table.roles) if role in PLACED]
        for name, found in selectors.match_modules(options.keep_whole_modules, reading.nodes, placed).items():
            for (_, path), rows in found.items():
                add("module", path or name, rows)
            if not found:
                reading.unmatched.append(f"keep_whole_modules: {name!r}")
    return reading


def _confined_values(reading: Reading, dtypes: Collection[Any]) -> dict[int, list[int]]:
    """The inputs and computed tensors of ``dtypes``, each with the nodes that read it."""
    table = reading.table
    readers: dict[int, list[int]] = {}
    for row, value in enumerate(reading.values if dtypes else ()):
        for used in table.inputs[row]:
            if used in readers:
                readers[used].append(row)
        if getattr(value, "dtype", None) in dtypes and table.roles[row] in (INPUT, *PLACED):
            readers[row] = []
    return readers


def _quantized_readers(reading: Reading, users: dict[int, list[int]], row: int) -> list[int]:
    """The nodes that a quantize or dequantize is there for, looking through views.

    Of several readers only the matrix products and dequantizes count: tying a skip connection in
    too would chain every block of a network into one unit.
    """
    readers, pending = [], list(users[row])
    for user in pending:
        traits = reading.traits[user]
        if traits is not None and traits.view:
            pending += users[user]
        elif traits is not None:
            readers.append((user, traits))
    chosen = [user for user, t in readers if t.quantizes or any(word in t.word for word in _WEIGHTED)]
    return chosen or sorted(user for user, _ in readers)[:1]
