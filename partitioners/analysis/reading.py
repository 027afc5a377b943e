"""What is known of a graph: its Table, and the FX side of each row."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from trtsplit.partitioners.analysis.op_traits import Traits
from trtsplit.partitioners.analysis.values import MISSING, TENSOR
from trtsplit.partitioners.placement.table import (
    COMPUTE,
    Cause,
    Table,
)

log = logging.getLogger("trtsplit")


@dataclass
class Reading:
    """A row is a node's position in the graph. ``reader.read`` makes one; each of its steps changes a copy."""

    gm: fx.GraphModule
    nodes: list[fx.Node]
    row: dict[fx.Node, int]
    table: Table
    values: list[Any]
    kinds: list[str]
    traits: list[Traits | None]
    attributes: dict[int, Any] = field(default_factory=dict)
    #: A size that an input of the graph has too: (that input, its dimension).
    size_source: dict[int, tuple[int, int]] = field(default_factory=dict)
    #: Sizes that an engine can't compute itself.
    host_sizes: set[int] = field(default_factory=set)
    #: The rows that write in place.
    writers: frozenset[int] = frozenset()
    #: The user's selectors that match no node.
    unmatched: list[str] = field(default_factory=list)

    @staticmethod
    def blank(gm: fx.GraphModule) -> Reading:
        nodes = list(gm.graph.nodes)
        count, row = len(nodes), {node: row for row, node in enumerate(nodes)}
        table = Table([node.name for node in nodes], [COMPUTE] * count, [()] * count, [0] * count)
        return Reading(gm, nodes, row, table, [MISSING] * count, [TENSOR] * count, [None] * count)

    def copy(self) -> Reading:
        """A copy whose verdicts, roles, order and groups may be changed."""
        t = self.table
        table = replace(
            t,
            roles=list(t.roles),
            causes=dict(t.causes),
            after=dict(t.after),
            owner=dict(t.owner),
            groups=list(t.groups),
            inputless=set(t.inputless),
        )
        return replace(self, table=table, unmatched=list(self.unmatched))

    def refuse(self, row: int, cause: Cause, first: bool = False) -> None:
        others = tuple(c for c in self.table.causes.get(row, ()) if c != cause)
        self.table.causes[row] = (cause, *others) if first else (*others, cause)

    def warn_unmatched(self) -> None:
        for message in self.unmatched:
            log.warning("%s matches nothing in the graph.", message)
