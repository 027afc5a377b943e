"""Writes a placement down as a Plan."""

from __future__ import annotations

import hashlib
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import fx

from trtsplit.common.cache_ops import is_cache_write
from trtsplit.partitioners.analysis import selectors
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.place import Placement, fewest_engines
from trtsplit.partitioners.plan import EDITION, Plan, segment_name
from trtsplit.partitioners.plan_records import InPlace, PlanNode, Segment, Together
from trtsplit.partitioners.stitching.boundaries import Boundary

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n +(?!File ")(.+))?')
_TORCH = re.compile(r"[\\/]torch[\\/](nn|_\w+|fx|export|utils|autograd|amp|functional\.py|overrides\.py)\b")


def describe(reading: Reading, placement: Placement, boundaries: list[Boundary], options: Options) -> Plan:
    table = reading.table
    names = table.names

    def named(rows: Any) -> tuple[str, ...]:
        return tuple([names[row] for row in rows])

    nodes = []
    for row, (node, traits) in enumerate(zip(reading.nodes, reading.traits)):
        stack = selectors.module_stack(node)
        _, module, module_class = stack[-1] if stack else ("", "", "")
        nodes.append(
            PlanNode(
                node.name,
                traits.name if traits else node.op,
                table.roles[row],
                named(table.inputs[row]),
                *_type(reading, row),
                table.nbytes[row],
                table.flops.get(row, 0),
                module,
                module_class,
                *_source(node.meta.get("stack_trace") or ""),
                placement.reasons.get(row),
                table.causes.get(row, ()),
                named(table.after.get(row, ())),
                names[table.owner[row]] if row in table.owner else None,
                row in table.inputless,
                table.counts_as.get(row, 1),
            )
        )
    segments = [
        Segment(segment_name(i, b.engine), b.engine, named(b.nodes), named(edge.inputs), named(edge.outputs))
        for i, (b, edge) in enumerate(zip(placement.blocks, boundaries))
    ]
    return Plan(
        placement.partitioner,
        options,
        graph_digest(reading),
        fewest_engines(table, placement.blocks, options),
        placement.proven,
        tuple(segments),
        tuple(nodes),
        tuple(Together(group.kind, group.subject, named(group.nodes)) for group in table.groups),
        edition=EDITION,
        in_place=tuple(_in_place(reading, placement)),
    )


def _in_place(reading: Reading, placement: Placement) -> list[InPlace]:
    """The writes that engines do. A cache write's first two arguments are the cache and what is written."""
    nodes: list[Any] = [reading.nodes[row] for row in sorted(reading.writers) if row not in placement.reasons]
    return [
        InPlace(node.name, node.args[0].name, reading.table.nbytes[reading.row[node.args[1]]])
        for node in nodes
        if is_cache_write(node)
    ]


def _type(reading: Reading, row: int) -> tuple[str, tuple[int | str, ...] | None]:
    value = reading.values[row]
    if not isinstance(value, torch.Tensor):
        return "" if reading.nodes[row].op == "output" else reading.kinds[row], None
    shape = tuple([size if type(size) is int else str(size) for size in value.shape])
    return str(value.dtype).removeprefix("torch."), shape


@lru_cache(maxsize=4096)
def _source(trace: str) -> tuple[str, str]:
    """The innermost frame that isn't torch's own: ("file:line", its text)."""
    frames = [frame for frame in _FRAME.findall(trace) if "runtime_assert" not in frame[0]]
    frames = [frame for frame in frames if not frame[0].startswith("<eval_with_key>")] or frames
    if not frames:
        return "", ""
    path, line, code = next((frame for frame in reversed(frames) if not _TORCH.search(frame[0])), frames[-1])
    return f"{portable_path(path)}:{line}", code.strip()


@lru_cache(maxsize=1024)
def portable_path(path: str) -> str:
    """A source file's name from its top package down, which is the same wherever the code is checked out."""
    if path.startswith("<"):  # generated code, like <eval_with_key>.12, is numbered by the process
        return path.partition(">")[0] + ">"
    *outer, inner = re.split(r"/(?:site|dist)-packages/", path.replace("\\", "/"))
    if outer:
        return inner
    parts = [inner.rpartition("/")[2]]
    for folder in Path(os.path.abspath(path)).parents:
        # A checkout's own folder may have any name, even if it is a package too.
        if not os.path.isfile(folder / "__init__.py") or os.path.exists(folder / ".git"):
            break
        parts.append(folder.name)
    return "/".join(reversed(parts))


def graph_digest(reading: Reading) -> str:
    """A hash of the graph's ops, edges, literals, shapes and dtypes; not of weight values or devices."""

    def literal(item: Any) -> Any:
        if isinstance(item, torch.device):
            return "device"
        text = repr(item)
        return type(item).__name__ if " at 0x" in text else text

    digest = hashlib.sha256()
    for row, (node, traits) in enumerate(zip(reading.nodes, reading.traits)):
        arguments = fx.node.map_aggregate((node.args, node.kwargs), literal)
        line = (node.name, traits.name if traits else node.op, arguments, _type(reading, row))
        digest.update(repr(line).encode())
    return digest.hexdigest()
