"""What the page's script reads: every node and segment, as columns of gzipped JSON."""

from __future__ import annotations

import base64
import gzip
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from trtsplit.partitioners.placement.table import COMPUTE, PLACED, VIEW
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import PlanNode
from trtsplit.tools import wording
from trtsplit.tools.reports import notes, overview
from trtsplit.tools.reports.overview import Work
from trtsplit.tools.whole import Part


def pack(data: dict[str, Any]) -> str:
    """Being base64, no name in it can end its element."""
    packed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)
    return base64.b64encode(packed).decode()


def node_data(flat: Plan, topics: Sequence[notes.Topic]) -> dict[str, Any]:
    nodes, home = flat.nodes, overview.homes(flat)
    noted = defaultdict(list)
    for note in (note for topic in topics for note in topic.notes):
        for node in note.nodes:
            noted[node.name].append(note)

    def why(node: PlanNode) -> str:
        texts = [cause.text for cause in dict.fromkeys([node.reason, *node.causes]) if cause]
        # A body or a profile says nothing of why one node is where it is.
        own = (n for n in noted.get(node.name, ()) if not n.tag.startswith(("body", "profile")))
        texts += [f"{n.tag}: {n.subject}, {n.text}" for n in own]
        return "; ".join(texts)

    def tags(node: PlanNode) -> str:
        """The first is the reason's label, or empty."""
        kinds = [cause.kind for cause in (node.reason, *node.causes) if cause]
        others = [note.tag for note in noted.get(node.name, ())]
        return "|".join([*(map(overview.label, kinds) if kinds else [""]), *kinds, *others])

    plain = [not (node.reason or node.causes or node.name in noted) for node in nodes]
    return {
        "names": [wording.clean(node.name) for node in nodes],
        "homes": _steps(home.get(node.name, -1) for node in nodes),
        "roles": [0 if node.role == COMPUTE else 1 if node.role == VIEW else 2 for node in nodes],
        # Whether the node itself is at fault, and not only next to one that is.
        "culprits": [int(bool(n.causes) and any(c.kind != "gave_up" for c in n.causes)) for n in nodes],
        "op": _column(node.op for node in nodes),
        "type": _column(map(wording.value_type, nodes)),
        "module": _column(node.module for node in nodes),
        "class": _column(node.module_class.rpartition(".")[2] for node in nodes),
        "source": _column(node.source and f"{node.source}: {node.code}".removesuffix(": ") for node in nodes),
        "why": _column("" if skip else why(node) for node, skip in zip(nodes, plain)),
        "tags": _column("" if skip else tags(node) for node, skip in zip(nodes, plain)),
    }


def segment_data(
    flat: Plan, parts: Sequence[Part], work: Sequence[Work], row: dict[str, int]
) -> dict[str, Any]:
    graph = {part.prefix + s.name: number for number, part in enumerate(parts) for s in part.plan.segments}
    unplaced = {node.name for node in flat.nodes if node.role not in PLACED}
    profiles = defaultdict(list)
    for entry in flat.profiles:
        profiles[entry.segment].append(f"Profile {entry.number}: {entry.input} is {notes.shapes(entry)}")
    segments = []
    for segment, found in zip(flat.segments, work):
        held = unplaced.intersection([name for node in found.nodes for name in node.inputs])
        ends = (segment.inputs, segment.outputs)
        segments.append(
            [
                *(segment.name, graph[segment.name], found.kind, found.ops),
                wording.flops(found.flops) if found.flops else "",
                *([row[name] for name in names] for names in ends),
                *(wording.size(sum(flat.moved_bytes(segment, name) for name in names)) for names in ends),
                sorted(row[name] for name in held.difference(segment.inputs)),
                [wording.clean(text) for text in profiles.get(segment.name, ())],
            ]
        )
    graphs = [
        [
            part.prefix,
            part.holder,
            [row[part.prefix + name] for n in part.plan.nodes[-1:] for name in n.inputs],
        ]
        for part in parts
    ]
    return {"segments": segments, "graphs": graphs}


def _column(texts: Iterable[str]) -> dict[str, Any]:
    """Each distinct text once, and for each node the position of its own."""
    codes: dict[str, int] = {}
    rows = [codes.setdefault(text, len(codes)) for text in texts]
    return {"texts": [wording.clean(text) for text in codes], "rows": _steps(rows)}


def _steps(numbers: Iterable[int]) -> list[int]:
    """Each number less the one before, which packs far better."""
    found = list(numbers)
    return [new - old for old, new in zip([0, *found], found)]
