"""Every segment and edge, with nothing folded: as a networkx graph, and as DOT."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import PlanNode
from trtsplit.tools import wording
from trtsplit.tools.reports import overview
from trtsplit.tools.reports.diagram import FILLS, LINE
from trtsplit.tools.whole import flatten, parts_of

if TYPE_CHECKING:
    import networkx


def _edges(plan: Plan) -> Iterator[tuple[str, str, list[PlanNode]]]:
    """The values that pass between segments. Each graph also has ``inputs`` and ``outputs``."""
    for prefix, graph, *_ in parts_of(plan):
        names = [*(segment.name for segment in graph.segments), "outputs", "inputs"]  # INPUTS is -1
        for (a, b), values in () if graph.inlined else overview.crossings(graph).items():
            yield prefix + names[a], prefix + names[b], values


def to_networkx(plan: Plan) -> networkx.DiGraph:
    import networkx

    graph, flat = networkx.DiGraph(), flatten(plan)
    for segment in flat.segments:
        work = overview.work_of(flat, segment)
        graph.add_node(
            segment.name,
            engine=segment.engine,
            kind=work.kind,
            ops=work.ops,
            flops=work.flops,
            nodes=segment.nodes,
        )
    for a, b, values in _edges(plan):
        if a in graph and b in graph:
            nbytes = sum(value.nbytes for value in values)
            graph.add_edge(a, b, bytes=nbytes, values=tuple(value.name for value in values))
    return graph


def _id(name: str) -> str:
    """A checked Plan's segment names have only letters, digits, underscores and dots."""
    return f'"{name}"' if "." in name else name


def _quoted(*lines: str) -> str:
    """A DOT label. Graphviz reads backslash escapes and HTML entities even inside quotes."""
    escaped = (
        wording.fit(x, 72).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in lines
    )
    return '"' + "\\n".join(filter(None, escaped)) + '"'


def to_dot(plan: Plan) -> str:
    flat = flatten(plan)
    lines = [
        "digraph plan {",
        '  node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=11, fillcolor=white];',
        f'  edge [fontname=Helvetica, fontsize=10, color="{LINE}"];',
        "  inputs; outputs;",
    ]
    for segment in flat.segments:
        work = overview.work_of(flat, segment)
        nodes = work.nodes if segment.engine else overview.culprits(work.nodes)
        label = _quoted(
            f"{segment.name} ({overview.SIDES[work.kind]})",
            wording.count(work.ops, "op") + (f", {wording.flops(work.flops)}" if work.flops else ""),
            "" if segment.engine else wording.listing((wording.short_op(node.op) for node in nodes), 2),
            wording.listing(wording.module_patterns(node.module for node in nodes), 1),
        )
        lines.append(
            f'  {_id(segment.name)} [label={label}, fillcolor="{FILLS[work.kind]}", fontcolor=white];'
        )
    home = overview.homes(flat)
    for part in parts_of(plan)[1:]:
        if not part.plan.inlined:
            holder = flat.segments[home[flat.nodes[part.holder].name]].name
            lines.append(f"  {_id(holder)} -> {_id(part.prefix + 'inputs')} [style=dashed];")
    sizes = {(a, b): sum(value.nbytes for value in values) for a, b, values in _edges(plan)}
    most = max(sizes.values(), default=0) or 1
    for (a, b), nbytes in sizes.items():
        width = 1 + 4 * math.sqrt(nbytes / most)
        lines.append(f'  {_id(a)} -> {_id(b)} [label=" {wording.size(nbytes)}", penwidth={width:.1f}];')
    return "\n".join([*lines, "}\n"])
