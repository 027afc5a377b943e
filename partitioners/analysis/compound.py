"""Nodes that stand for many ops: recurrent layers, and the holders of bodies."""

from __future__ import annotations

from collections.abc import Iterable

from trtsplit.partitioners.analysis import recurrent
from trtsplit.partitioners.analysis.bodies import VERDICT
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.placement.table import Cause


def weigh(reading: Reading, rows: Iterable[int]) -> Reading:
    """``reading`` with the size of each such node among ``rows``, and with each holder's verdict applied."""
    reading = reading.copy()
    table = reading.table
    table.counts_as = {}
    for row in rows:
        node, traits = reading.nodes[row], reading.traits[row]
        if node.target in recurrent.RECURRENT_OPS:
            table.counts_as[row] = recurrent.work(node)[0]
        elif traits and (verdict := node.meta.get(VERDICT)):
            table.counts_as[row] = verdict.ops
            for cause in table.causes.pop(row, ()):
                if cause.kind != "higher_order":
                    reading.refuse(row, cause)
            if verdict.refusal:
                reading.refuse(row, Cause("higher_order", traits.name, verdict.refusal), first=True)
    return reading
