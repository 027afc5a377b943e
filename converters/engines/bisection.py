"""Narrows a failure down to a few nodes, and writes them out for a bug report."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.converters.engines.engine import Fault
from trtsplit.converters.engines.network import BuilderRefused, ConversionFailed, Network
from trtsplit.converters.torch_trt.settings import BuildSettings
from trtsplit.errors import BuildError
from trtsplit.partitioners.analysis import values
from trtsplit.partitioners.analysis.reader import Support, read
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import PLACED, Block
from trtsplit.partitioners.stitching.boundaries import find_boundaries
from trtsplit.partitioners.stitching.stitch import segment_module


def likeness(node: fx.Node) -> str:
    """Equal for nodes that a converter can't tell apart: the same call in another layer."""

    def describe(used: fx.Node) -> str:
        value = used.meta.get("val")
        kind = (
            f"{value.dtype}{tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
        )
        return f"{kind}, constant" if used.op == "get_attr" else kind

    return f"{node.op} {node.target}{fx.map_arg((node.args, node.kwargs), describe)}"


class Slices:
    """Cuts parts out of a graph. A tuple's getitems go with it, and sizes are worked out anew."""

    def __init__(self, gm: fx.GraphModule) -> None:
        self.reading = read(gm, Support(), Options())
        table = self.reading.table
        self._placed = [row for row, role in enumerate(table.roles) if role in PLACED]
        self.steps = [table.names[row] for row in self._placed if row not in table.owner]

    def part(self, names: Collection[str]) -> fx.GraphModule:
        table, chosen = self.reading.table, set(names)
        inside: set[int] = set()
        for row in self._placed:
            if table.names[row] in chosen or table.owner.get(row) in inside:
                inside.add(row)
        blocks = [
            Block(True, sorted(inside)),
            Block(False, [row for row in self._placed if row not in inside]),
        ]
        return segment_module(self.reading, blocks[0], find_boundaries(self.reading, blocks)[0])


def smallest_refusal(segment: fx.GraphModule, settings: BuildSettings, error: str) -> Fault:
    """The shortest run of nodes that the builder refuses. Its last node takes the blame."""
    _check_builder(settings)
    slices = Slices(segment)
    steps, errors = slices.steps, {(0, len(slices.steps)): error}

    def fails(start: int, end: int) -> bool:
        part = slices.part(steps[start:end])
        if not part.graph.find_nodes(op="placeholder") or not part.graph.output_node().all_input_nodes:
            return False
        try:
            Network(part, settings).build()
        except BuilderRefused as refusal:
            errors[start, end] = str(refusal)
        except ConversionFailed:
            pass  # a result of the cut, not the fault that we are after
        return (start, end) in errors

    end = 1 + bisect_left(range(1, len(steps)), True, key=lambda end: fails(0, end))
    start = (
        end - 1 if fails(end - 1, end) else bisect_left(range(1, end), True, key=lambda s: not fails(s, end))
    )
    return Fault(steps[end - 1], "builder", errors.get((start, end), error), tuple(steps[start:end]))


def _check_builder(settings: BuildSettings) -> None:
    """If even one ReLU won't build, no node is to blame."""
    graph = fx.Graph()
    source = graph.placeholder("x")
    result = graph.call_function(torch.ops.aten.relu.default, (source,))
    source.meta["val"] = result.meta["val"] = torch.empty(2, 2, device="meta")
    graph.output(result)
    try:
        Network(private.new_module(graph, {}), settings).build()
    except BuilderRefused as error:
        raise BuildError(
            f"TensorRT can't build any engine with these settings on this host: {error}"
        ) from None
    except ConversionFailed:
        pass  # the user's own converter for ReLU, which says nothing about the builder


def write_reproducer(part: fx.GraphModule, path: Path) -> None:
    """Save ``part`` as a .pt2, with zeros at the example shapes for inputs."""

    def example(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.zeros(
                [values.example_size(s) for s in value.shape], dtype=value.dtype, device=value.device
            )
        return values.example_size(value)

    def dynamic(value: Any) -> Any:
        sizes = value.shape if isinstance(value, torch.Tensor) else ()
        return {i: torch.export.Dim.AUTO for i, size in enumerate(sizes) if not isinstance(size, int)} or None

    inputs = [node.meta["val"] for node in part.graph.find_nodes(op="placeholder")]
    with private.real_tensors():
        module = fx.GraphModule(part, part.graph)
        program = torch.export.export(
            module, tuple(map(example, inputs)), dynamic_shapes=[*map(dynamic, inputs)]
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.export.save(program, path)
