"""Nodes that must share a segment: tuples read whole, quantized ops, and modules kept whole."""

from __future__ import annotations

from collections import defaultdict

from trtsplit.partitioners.analysis import selectors
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import PLACED, Group

_WEIGHTED = ("conv", "linear", "matmul", "mm", "attention")


def gather(reading: Reading, tuples: dict[int, list[int]], special: list[int], options: Options) -> Reading:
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
    if options.keep_whole_modules:
        placed = [row for row, role in enumerate(table.roles) if role in PLACED]
        for name, found in selectors.match_modules(options.keep_whole_modules, reading.nodes, placed).items():
            for (_, path), rows in found.items():
                add("module", path or name, rows)
            if not found:
                reading.unmatched.append(f"keep_whole_modules: {name!r}")
    return reading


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
