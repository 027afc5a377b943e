"""A graph reduced to what placement needs: plain columns, one row a node, free of torch.

``reader`` fills a Table from an FX graph, and a Plan gives back the Table it was made from, so a
stored Plan can be placed again with no model and no TensorRT.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# A node's role. Only COMPUTE and VIEW nodes are placed in a segment.
INPUT = "input"  # a placeholder, or a buffer that the graph writes
CONSTANT = "constant"  # a weight: copied into each segment that reads it
SIZE = "size"  # a size, or arithmetic on sizes: computed again wherever it is needed
COMPUTE = "compute"
VIEW = "view"  # doesn't count towards min_block_size: views, getitems, work on constants alone
DEAD = "dead"  # unused and free of effects: left out
OUTPUT = "output"
ROLES = (INPUT, CONSTANT, SIZE, COMPUTE, VIEW, DEAD, OUTPUT)
PLACED = frozenset((COMPUTE, VIEW))


#: Every kind of Cause. A Plan with any other is refused.
Kind = Literal[
    # No converter takes the call, or the one that does has failed.
    "no_converter", "converter_refused", "dynamic_shape", "converter_failed", "values_failed", "builder_failed",
    # TensorRT can't hold a value.
    "dtype", "rank", "layout", "unbounded_size", "device", "scalar", "tuple",
    # The call has an effect, or shares memory with one that does.
    "random", "collective", "side_effect", "mode", "write", "alias", "higher_order",
    # The user's settings.
    "forced_op", "forced_module", "predicate", "data_dependent", "min_block_size", "max_engines", "max_engine_bytes",
    # The node follows others.
    "no_compute", "gave_up",
]  # fmt: skip
#: The kinds that a converter or a rewrite for the op does away with.
CONVERTIBLE: frozenset[Kind] = frozenset(
    (
        "no_converter",
        "converter_refused",
        "dynamic_shape",
        "converter_failed",
        "values_failed",
        "builder_failed",
    )
)
#: The kind for a failure at each stage of a build.
FAILED: dict[str, Kind] = {
    "converter": "converter_failed",
    "values": "values_failed",
    "builder": "builder_failed",
    "bystander": "gave_up",  # the node didn't fail, but its segment did, round after round
}
FORCED: frozenset[Kind] = frozenset(("forced_op", "forced_module"))


class Cause(NamedTuple):
    """Why a node stays in PyTorch. Nodes with the same ``kind`` and ``subject`` share one fix."""

    kind: Kind
    subject: str
    text: str


class Group(NamedTuple):
    """Nodes that must share a segment. ``kind`` is "tuple", "quantized" or "module"."""

    kind: str
    subject: str
    nodes: tuple[int, ...]


class Block(NamedTuple):
    """A segment before it has a name or a boundary: its rows, in graph order."""

    engine: bool
    nodes: list[int]


@dataclass
class Table:
    """Rows are in graph order, so every index in a row is below the row's own."""

    names: list[str]
    roles: list[str]
    #: The values that a node reads, with the tensors that its sizes are taken from.
    inputs: list[Sequence[int]]
    #: The size of a node's value, at the example shapes.
    nbytes: list[int]
    #: What keeps a node out of TensorRT, wherever the others go.
    causes: dict[int, tuple[Cause, ...]] = field(default_factory=dict)
    #: Nodes that must run earlier, though no value flows from them.
    after: dict[int, Sequence[int]] = field(default_factory=dict)
    #: For a getitem, the node whose tuple it reads.
    owner: dict[int, int] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    #: Placed nodes that depend on no input of the graph.
    inputless: set[int] = field(default_factory=set)
    #: Filled only for a Plan and for ``max_engines``.
    flops: dict[int, int] = field(default_factory=dict)
    #: The computing nodes that count as several ops towards ``min_block_size``.
    counts_as: dict[int, int] = field(default_factory=dict)
