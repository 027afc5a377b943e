"""Narrows a failure down to a few nodes, and writes them out for a bug report."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Mapping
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
from trtsplit.partitioners.analysis.bodies import readers_of
from trtsplit.partitioners.analysis.reader import Support, read
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import PLACED, Block
from trtsplit.partitioners.stitching.boundaries import find_boundaries
from trtsplit.partitioners.stitching.stitch import segment_module

#: The most times that one segment is bisected in one round. Any further faults show in the next.
MAX_BISECTIONS = 16


def likeness(node: fx.Node) -> str:
    """Equal for nodes that a converter can't tell apart: the same call in another layer."""

    def describe(used: fx.Node) -> str:
        value = used.meta.get("val")
        kind = (
            f"{value.dtype}{tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
        )
        return f"{kind}, constant" if used.op == "get_attr" else kind

    if readers_of(node):  # no two have the same bodies
        return node.name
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


class Blame:
    """The faults found so far, and the nodes that would fail in the same way."""

    def __init__(self) -> None:
        self._alone: dict[str, Fault] = {}
        self._in_company: dict[tuple[str, ...], Fault] = {}

    def add(self, node: fx.Node, fault: Fault) -> None:
        if len(fault.context) > 1:  # it fails only next to others, so its like must have like neighbours
            self._in_company.setdefault(self._company(node), fault)
        else:
            self._alone.setdefault(likeness(node), fault)

    def of(self, node: fx.Node) -> Fault | None:
        """The fault of a node like ``node``, in the name of ``node``."""
        fault = self._alone.get(likeness(node)) if self._alone else None
        if fault is None and self._in_company:
            fault = self._in_company.get(self._company(node))
        return fault and fault._replace(node=node.name)

    @staticmethod
    def _company(node: fx.Node) -> tuple[str, ...]:
        return tuple(map(likeness, (node, *node.all_input_nodes)))


def explain_refusals(
    segments: Mapping[str, fx.GraphModule], refused: Mapping[str, str], settings: BuildSettings
) -> list[Fault]:
    """The nodes to blame in the segments that the builder ``refused``, which has each one's error."""
    if not refused:
        return []
    _check_builder(settings)
    blame = Blame()
    names = [name for name in segments if name in refused]  # in run order, not the order of the builds
    return [fault for name in names for fault in _Search(segments[name], settings, blame).run(refused[name])]


class _Search:
    """Takes the nodes at fault out of one segment, until what is left of it builds."""

    def __init__(self, segment: fx.GraphModule, settings: BuildSettings, blame: Blame) -> None:
        self.slices, self.settings, self.blame = Slices(segment), settings, blame
        self.nodes = {node.name: node for node in segment.graph.nodes}
        self.faults: dict[str, Fault] = {}
        self._errors: dict[tuple[str, ...], str] = {}

    def run(self, error: str) -> list[Fault]:
        self._errors[tuple(self.slices.steps)] = error
        for _ in range(MAX_BISECTIONS):
            steps = self._unblamed()
            if not self._error(steps):
                break
            fault = self._shortest_run(steps)
            self._add(fault)
            if len(fault.context) == 1:
                self._try_alone(self.nodes[fault.node].target)
        return list(self.faults.values())

    def _add(self, fault: Fault) -> None:
        self.faults[fault.node] = fault
        self.blame.add(self.nodes[fault.node], fault)

    def _unblamed(self) -> list[str]:
        for name in self.slices.steps:
            if name not in self.faults and (fault := self.blame.of(self.nodes[name])):
                self.faults[name] = fault
        return [name for name in self.slices.steps if name not in self.faults]

    def _shortest_run(self, steps: list[str]) -> Fault:
        """The first run of ``steps`` that fails and can't be shortened. Its last node takes the blame."""
        end = 1 + bisect_left(range(1, len(steps)), True, key=lambda end: bool(self._error(steps[:end])))
        start = end - 1
        if not self._error(steps[start:end]):
            start = bisect_left(range(1, end), True, key=lambda start: not self._error(steps[start:end]))
        run = steps[start:end]
        return Fault(run[-1], "builder", self._error(run) or self._error(steps), tuple(run))

    def _try_alone(self, op: Any) -> None:
        """An op that fails at one shape tends to fail at others, and one node builds faster than half a segment."""
        passed: set[str] = set()
        for name in self._unblamed():
            node = self.nodes[name]
            if node.target is op and not self.blame.of(node) and likeness(node) not in passed:
                if error := self._error([name]):
                    self._add(Fault(name, "builder", error, (name,)))
                else:
                    passed.add(likeness(node))
                    if len(passed) > 2 + len(self.faults):
                        return

    def _error(self, steps: list[str]) -> str:
        """Why the builder refuses ``steps``; empty if it doesn't."""
        key = tuple(steps)
        if key not in self._errors:
            self._errors[key], part = "", self.slices.part(steps)
            if part.graph.find_nodes(op="placeholder") and part.graph.output_node().all_input_nodes:
                try:
                    Network(part, self.settings).build()
                except BuilderRefused as refusal:
                    self._errors[key] = str(refusal)
                except ConversionFailed:
                    pass  # a result of the cut, not the fault that we are after
        return self._errors[key]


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
