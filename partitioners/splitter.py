"""The fast splitter: torch's ``_SplitterBase`` with its slow parts replaced."""

from __future__ import annotations

from functools import cached_property

from torch import fx
from torch.fx.passes.splitter_base import Subgraph, _SplitterBase, _SplitterSettingBase

from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.place import Placement, propose
from trtsplit.partitioners.placement.table import PLACED, Block
from trtsplit.partitioners.placement.validate import validate
from trtsplit.partitioners.plan import segment_name
from trtsplit.partitioners.stitching.boundaries import find_boundaries
from trtsplit.partitioners.stitching.stitch import stitch


class FastSplitter(_SplitterBase):
    """Splits a graph in O(nodes + edges), with no recursion and without changing it.

    The base constructor isn't called: it runs the model for shapes, finds fusions in quadratic
    time and parses ``sys.argv``. The Reading stands in for its support and fusion finders, the
    walk for its search, and ``stitch`` for ``split_by_tags``.
    """

    placement: Placement

    def __init__(self, reading: Reading, options: Options) -> None:
        self.module = reading.gm
        self.reading, self.options = reading, options
        self.non_acc_submodule_name = "_run_on_gpu_"
        self.tags: list[str] = []
        self.blocks: list[Block] = []

    @cached_property
    def acc_nodes(self) -> set[fx.Node]:  # type: ignore[override]
        table = self.reading.table
        rows = (row for row, role in enumerate(table.roles) if role in PLACED and row not in table.causes)
        return {self.reading.nodes[row] for row in rows}

    @cached_property
    def settings(self) -> _SplitterSettingBase:  # type: ignore[override]
        settings = _SplitterSettingBase.__new__(_SplitterSettingBase)
        settings.min_acc_module_size, settings.max_acc_splits = self.options.min_block_size, -1
        return settings

    def put_nodes_into_subgraphs(self) -> list[Subgraph]:
        self.placement = propose(self.reading.table, self.options)
        nodes = self.reading.nodes
        return [
            Subgraph(block.engine, [nodes[row] for row in block.nodes]) for block in self.placement.blocks
        ]

    def remove_small_acc_subgraphs(self, subgraphs: list[Subgraph]) -> list[Subgraph]:
        return subgraphs  # the walk makes none

    def tag(self, subgraphs: list[Subgraph]) -> None:
        """Check the segments and name them. Unlike the base class, this marks no node."""
        row = self.reading.row
        self.blocks = [Block(part.is_acc, [row[node] for node in part.nodes]) for part in subgraphs]
        validate(self.reading.table, self.blocks, self.options)
        self.placement.blocks = self.blocks
        self.tags = [segment_name(position, block.engine) for position, block in enumerate(self.blocks)]

    def get_node_submodule_map(self) -> dict[str, str]:
        names = self.reading.table.names
        return {names[row]: tag for tag, block in zip(self.tags, self.blocks) for row in block.nodes}

    def split(self, remove_tag: bool = False) -> fx.GraphModule:
        self.boundaries = find_boundaries(self.reading, self.blocks)
        return stitch(self.reading, self.blocks, self.boundaries, inline=False)

    def __call__(self) -> fx.GraphModule:
        self.tag(self.remove_small_acc_subgraphs(self.put_nodes_into_subgraphs()))
        return self.split()
