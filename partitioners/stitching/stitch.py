"""Segments in, split module out. The graph is copied, never changed; weights are shared."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.torch_private import GraphWriter
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.analysis.strides import needing_dense_input
from trtsplit.partitioners.analysis.values import MISSING
from trtsplit.partitioners.placement.table import CONSTANT, INPUT, SIZE, Block
from trtsplit.partitioners.plan import segment_name
from trtsplit.partitioners.stitching.boundaries import Boundary


def stitch(
    reading: Reading,
    blocks: list[Block],
    boundaries: list[Boundary],
    inline: bool,
    names: Sequence[str] = (),
    as_tuples: bool = False,
) -> fx.GraphModule:
    """The split module. With ``inline``, only engines are children and other nodes stay in its graph.

    ``names`` replace the segments' usual ones. With ``as_tuples`` even one output comes in a tuple.
    """
    gm, nodes, roles = reading.gm, reading.nodes, reading.table.roles
    densify = needing_dense_input(reading, blocks)
    top = _Scope(reading, densify, hide_graphs=inline)
    names = names or [segment_name(position, block.engine) for position, block in enumerate(blocks)]
    top.reserved = set(names)
    for row, role in enumerate(roles):
        if role == INPUT and nodes[row].op == "placeholder":
            top.copy(row)
    for name, block, boundary in zip(names, blocks, boundaries):
        if inline and not block.engine:
            for row in block.nodes:
                top.provide(reading.table.inputs[row])
                top.copy(row)
            continue
        top.provide(boundary.inputs)
        top.attributes[name] = segment_module(reading, block, boundary, densify, as_tuples)
        call = top.writer.add(
            name, "call_module", name, tuple(top.env[nodes[row]] for row in boundary.inputs), {}
        )
        for index, row in enumerate(boundary.outputs):
            item = call
            if len(boundary.outputs) > 1 or as_tuples:
                item = top.writer.add(top.name(row), "call_function", operator.getitem, (call, index), {})
            if item is not call or not block.engine:  # Torch-TensorRT fills in an engine call's value
                top.describe(item, row)
            top.env[nodes[row]] = item
    if nodes and nodes[-1].op == "output":
        top.provide(reading.table.inputs[-1])
        top.copy(len(nodes) - 1)
    else:
        top.writer.graph.output(None)
    private.copy_calling_convention(gm.graph, top.writer.graph)
    split = private.new_module(top.writer.graph, top.attributes, lazy=False)
    split.training = gm.training
    split.meta.update(gm.meta)
    return split


def segment_module(
    reading: Reading, block: Block, boundary: Boundary, densify: Collection[int] = (), as_tuple: bool = False
) -> fx.GraphModule:
    scope, nodes = _Scope(reading, densify), reading.nodes
    env, add = scope.env, scope.writer.add
    for row in boundary.inputs:
        name = nodes[row].name
        env[nodes[row]] = scope.describe(add(name, "placeholder", name, (), {}), row)
    for row in boundary.constants:
        scope.copy(row)
    if boundary.sizes:
        for row in sorted(boundary.sizes):
            if source := boundary.sizes[row]:
                scope.read_size(row, source)
    for row in sorted([*block.nodes, *boundary.sizes]) if boundary.sizes else block.nodes:
        if nodes[row] not in env:
            scope.copy(row)
    results = tuple([env[nodes[row]] for row in boundary.outputs])
    add(
        scope.writer.unused_name("output"),
        "output",
        "output",
        (results[0] if len(results) == 1 and not as_tuple else results,),
        {},
    )
    return private.new_module(scope.writer.graph, scope.attributes)


class _Scope:
    """One graph being written: the copies made so far, and the attributes that they name."""

    def __init__(self, reading: Reading, densify: Collection[int], hide_graphs: bool = False) -> None:
        self.reading, self.densify, self.hide_graphs = reading, densify, hide_graphs
        self.writer = GraphWriter()
        self.env: dict[fx.Node, fx.Node] = {}
        self.attributes: dict[str, Any] = {}
        self.reserved: set[str] = set()

    def name(self, row: int) -> str:
        name = self.reading.nodes[row].name
        return f"inner{name}" if name in self.reserved else name

    def describe(self, node: fx.Node, row: int) -> fx.Node:
        value, meta = self.reading.values[row], self.reading.nodes[row].meta
        if value is not MISSING:
            node.meta["val"] = value
        if "tensor_meta" in meta:
            node.meta["tensor_meta"] = meta["tensor_meta"]
        return node

    def copy(self, row: int) -> None:
        reading = self.reading
        node = reading.nodes[row]
        new = self.env[node] = self.writer.copy(
            node, self.env.__getitem__, self.name(row) if self.reserved else None
        )
        if row in self.densify:
            source = new.all_input_nodes[0]
            with self.writer.graph.inserting_before(new):
                dense = self.writer.graph.create_node(
                    "call_function", torch.ops.aten.contiguous.default, (source,), name=f"{new.name}_dense"
                )
            new.replace_input_with(source, self.describe(dense, reading.table.inputs[row][0]))
        if node.op == "call_function":
            if "val" not in node.meta:
                self.describe(new, row)
        elif node.op in ("get_attr", "call_module"):
            path = str(node.target)
            value = reading.attributes[row] if node.op == "get_attr" else private.fetch(reading.gm, path)
            # In the inline layout Torch-TensorRT takes every child GraphModule for an engine.
            if (self.hide_graphs and isinstance(value, fx.GraphModule)) or path.partition(".")[
                0
            ] in self.reserved:
                new.target = path = f"_subgraphs.{path}"
            self.attributes[path] = value

    def read_size(self, row: int, source: tuple[int, int]) -> None:
        args = (self.env[self.reading.nodes[source[0]]], source[1])
        new = self.writer.add(self.name(row), "call_function", torch.ops.aten.sym_size.int, args, {})
        self.env[self.reading.nodes[row]] = self.describe(new, row)

    def provide(self, rows: Any) -> None:
        """Copy in those of ``rows`` that belong to no segment: attributes and sizes."""
        reading, env = self.reading, self.env
        missing = [row for row in rows if reading.nodes[row] not in env]
        seen = set(missing)
        for row in missing:  # grows as it is read
            if reading.table.roles[row] not in (SIZE, CONSTANT, INPUT):
                raise KeyError(f"{reading.nodes[row].name} is needed before its segment runs")
            for used in reading.table.inputs[row]:
                if used not in seen and reading.nodes[used] not in env:
                    seen.add(used)
                    missing.append(used)
        for row in sorted(missing):
            if row in reading.size_source:
                self.read_size(row, reading.size_source[row])
            else:
                self.copy(row)
