"""The fast splitter: torch's ``_SplitterBase`` with its slow parts replaced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.shape_prop import ShapeProp
from torch.fx.passes.splitter_base import Subgraph, _SplitterBase, _SplitterSettingBase

from trtsplit.common import torch_private as private
from trtsplit.common.process import exclusive, paused_gc
from trtsplit.errors import ModelError, PlanError, SettingsError, summary
from trtsplit.partitioners.analysis import values
from trtsplit.partitioners.analysis.draws import draws_undone
from trtsplit.partitioners.analysis.reader import Predicate, read
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.placement.options import Options, check_count
from trtsplit.partitioners.placement.place import Placement, propose
from trtsplit.partitioners.placement.table import PLACED, Block, Cause
from trtsplit.partitioners.placement.validate import validate
from trtsplit.partitioners.stitching.boundaries import Boundary, find_boundaries
from trtsplit.partitioners.stitching.stitch import stitch

_ACC = "_run_on_acc_"


class FastSplitter(_SplitterBase):
    """Splits a graph in O(nodes + edges), wherever torch's or Torch-TensorRT's splitter would be used.

    The arguments and methods are the base class's. ``operator_support`` may also be a ``node -> bool``,
    and ``sample_input`` is run only if the graph has no shapes yet. Writes, random draws and side effects
    stay outside the accelerator's segments, whatever ``operator_support`` says.

    The base constructor isn't called, since it finds fusions in quadratic time. Our analysis stands in for
    that, the walk for its search, and ``stitch`` for ``split_by_tags``.
    """

    placement: Placement
    boundaries: list[Boundary]

    def __init__(
        self,
        module: fx.GraphModule,
        sample_input: Sequence[Any] | None,
        operator_support: Any,
        settings: _SplitterSettingBase | None = None,
        non_acc_submodule_name: str = "_run_on_gpu_",
        return_tuple: bool = False,
        nodes_finder: Any = None,
    ) -> None:
        if not isinstance(module, fx.GraphModule):
            raise ModelError(f"FastSplitter takes a torch.fx.GraphModule, not {type(module).__name__}.")
        if not hasattr(operator_support, "is_node_supported"):
            if not callable(test := operator_support):
                raise SettingsError(f"operator_support must be an OperatorSupportBase, not {test!r}.")
            operator_support = create_op_support(lambda _, node: test(node))
        if not f"{non_acc_submodule_name}0".isidentifier() or non_acc_submodule_name == _ACC:
            raise SettingsError(
                f"non_acc_submodule_name={non_acc_submodule_name!r} can't start a segment's name."
            )
        self.sample_input, self.operator_support = tuple(sample_input or ()), operator_support
        self.settings = settings or _settings(1, allow_non_tensor=False)
        check_count("min_acc_module_size", self.settings.min_acc_module_size, 0)
        _give_shapes(module, self.sample_input)
        verdict = operator_support if nodes_finder is None else set(nodes_finder()).__contains__
        with paused_gc():
            self._start(read(module, Predicate(verdict, module), Options()), Options())
        self.non_acc_submodule_name, self._return_tuple = non_acc_submodule_name, return_tuple

    @classmethod
    def of(cls, reading: Reading, options: Options) -> FastSplitter:
        """For a graph that is already analysed."""
        self = cls.__new__(cls)
        self.sample_input, self.settings = (), _settings(options.min_block_size, allow_non_tensor=True)
        self.operator_support = create_op_support(
            lambda _, node: reading.row[node] not in reading.table.causes
        )
        self._start(reading, options)
        self.non_acc_submodule_name, self._return_tuple = "_run_on_gpu_", False
        return self

    def _start(self, reading: Reading, options: Options) -> None:
        self.module, self.reading, self._options = reading.gm, reading, options
        self.tags: list[str] = []
        self._node_submodule_map: dict[str, str] = {}
        self._walked: list[Block] = []
        self.num_trt_accelerated_subgraphs: int | None = None

    @cached_property
    def acc_nodes(self) -> set[fx.Node]:  # type: ignore[override]
        """The nodes that the accelerator may take. Changing this set changes the next split."""
        return _accepted(self.reading)

    @cached_property
    def fusions(self) -> dict[fx.Node, set[fx.Node]]:  # type: ignore[override]
        """For a node that can't be cut from others, such as a tuple and its getitems, all of them."""
        from networkx.utils import UnionFind

        table, joined = self.reading.table, UnionFind()
        for rows in (*table.owner.items(), *(group.nodes for group in table.groups)):
            joined.union(*(self.reading.nodes[row] for row in rows))
        return {node: group for group in joined.to_sets() for node in group}

    @cached_property
    def deps(self) -> dict[fx.Node, set[fx.Node]]:  # type: ignore[override]
        return self.find_deps()

    def find_reverse_deps(self, tag_id: int | None = None) -> dict[fx.Node, set[fx.Node]]:
        """With the order that data flow doesn't show, so that ``extend_acc_subgraph`` keeps it."""
        deps, nodes = super().find_reverse_deps(tag_id), self.reading.nodes
        for row, earlier in self.reading.table.after.items():
            if tag_id is None or int(vars(nodes[row])["tag"].rpartition("_")[2]) < tag_id:
                for other in earlier:
                    deps[nodes[other]].add(nodes[row])
        return deps

    def put_nodes_into_subgraphs(self) -> list[Subgraph]:
        """The segments in running order. Sizes are in none: each segment works out those that it needs."""
        if "acc_nodes" in vars(self) and self.acc_nodes != _accepted(self.reading):
            self.reading = read(
                self.module, Predicate(self.acc_nodes.__contains__, self.module), self._options
            )
        reading, options = (
            self.reading,
            replace(self._options, min_block_size=self.settings.min_acc_module_size),
        )
        self.placement = propose(reading.table, options)
        while not self.settings.allow_non_tensor and (
            rows := _integer_readers(reading, self.placement.blocks)
        ):
            reading = reading.copy()
            for row in rows:
                reading.refuse(row, Cause("scalar", "", "it reads an integer, and allow_non_tensor is off"))
            self.placement = propose(reading.table, options)
        self._walked, nodes = self.placement.blocks, reading.nodes
        return [Subgraph(block.engine, [nodes[row] for row in block.nodes]) for block in self._walked]

    def remove_small_acc_subgraphs(self, subgraphs: list[Subgraph]) -> list[Subgraph]:
        """The walk's own segments are large enough already; others get the base class's treatment."""
        if [(s.is_acc, len(s.nodes)) for s in subgraphs] == [(b.engine, len(b.nodes)) for b in self._walked]:
            return subgraphs
        return super().remove_small_acc_subgraphs(subgraphs)

    def tag(self, subgraphs: list[Subgraph]) -> None:
        """Name the segments, and give each node the ``tag`` of its own."""
        self.tags = [
            f"{_ACC if s.is_acc else self.non_acc_submodule_name}{i}" for i, s in enumerate(subgraphs)
        ]
        self._node_submodule_map = {
            node.name: tag for tag, s in zip(self.tags, subgraphs) for node in s.nodes
        }
        tags, last = (
            self._node_submodule_map,
            self.tags[-1] if self.tags else f"{self.non_acc_submodule_name}0",
        )
        for node in reversed(self.reading.nodes):
            if node.name in tags:
                vars(node)["tag"] = tags[node.name]
            elif (
                node.op[0] == "c"
            ):  # a size or a dead node, on which the base class's methods expect a tag too
                vars(node)["tag"] = next((vars(u)["tag"] for u in node.users if "tag" in vars(u)), last)

    def split(self, remove_tag: bool = False) -> fx.GraphModule:
        """The split module that the nodes' tags describe, once they are checked."""
        reading = self.reading
        rows: dict[str | None, list[int]] = {tag: [] for tag in self.tags}
        for row, (node, role) in enumerate(zip(reading.nodes, reading.table.roles)):
            tag = vars(node).pop("tag", None) if remove_tag else vars(node).get("tag")
            if role in PLACED:
                rows.setdefault(tag, []).append(row)
        if len(rows) > len(self.tags):
            name = reading.table.names[list(rows.values())[-1][0]]
            raise PlanError(f"Node {name} has none of the segments' tags. Call tag() before split().")
        names = [tag for tag in self.tags if rows[tag]]
        blocks = [Block(tag.startswith(_ACC), rows[tag]) for tag in names]
        least = (
            self.settings.min_acc_module_size if blocks == self._walked else 0
        )  # the caller's own may be small
        validate(reading.table, blocks, replace(self._options, min_block_size=least))
        self.num_trt_accelerated_subgraphs = sum(block.engine for block in blocks)
        self.boundaries = find_boundaries(reading, blocks)
        return stitch(reading, blocks, self.boundaries, False, names, self._return_tuple)

    def __call__(self) -> fx.GraphModule:
        """The split module. The graph is left as it was."""
        with exclusive(), paused_gc():  # the tags are on the caller's own nodes for a moment
            self.tag(self.remove_small_acc_subgraphs(self.put_nodes_into_subgraphs()))
            return self.split(remove_tag=True)

    def partition_graph(self) -> fx.GraphModule:
        """Torch-TensorRT's name for calling the splitter."""
        return self()


def _settings(least: int, allow_non_tensor: bool) -> _SplitterSettingBase:
    """Made without their constructor, which parses the process's command line."""
    settings = _SplitterSettingBase.__new__(_SplitterSettingBase)
    settings.min_acc_module_size, settings.allow_non_tensor, settings.max_acc_splits = (
        least,
        allow_non_tensor,
        -1,
    )
    settings.skip_fusion = settings.move_non_tensor_nodes_on_boundary = False
    return settings


def _give_shapes(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    calls = (node for node in module.graph.nodes if node.op[0] == "c")
    if inputs and all(values.value_of(node) is values.MISSING for node in calls):
        try:
            with torch.no_grad(), draws_undone(module):
                ShapeProp(module).propagate(*private.pytree.tree_map_only(torch.Tensor, torch.clone, inputs))
        except Exception as error:
            raise ModelError(
                f"The graph fails on sample_input: {summary(error.__cause__ or error)}"
            ) from error


def _accepted(reading: Reading) -> set[fx.Node]:
    table = reading.table
    rows = (row for row, role in enumerate(table.roles) if role in PLACED and row not in table.causes)
    return {reading.nodes[row] for row in rows if table.owner.get(row) not in table.causes}


def _integer_readers(reading: Reading, blocks: list[Block]) -> list[int]:
    """The accelerator's nodes that need something other than a tensor from outside their segment."""
    found: list[int] = []
    inputs = reading.table.inputs
    for block, boundary in zip(blocks, find_boundaries(reading, blocks)):
        if block.engine and (outside := {r for r in boundary.inputs if reading.kinds[r] != values.TENSOR}):
            for size in sorted(row for row, source in boundary.sizes.items() if source is None):
                if not outside.isdisjoint(inputs[size]):
                    outside.add(size)
            found += [row for row in block.nodes if not outside.isdisjoint(inputs[row])]
    return found
