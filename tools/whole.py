"""A Plan and the bodies of its control flow, as one list of nodes and one of segments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from trtsplit.partitioners.placement.table import PLACED, VIEW
from trtsplit.partitioners.plan import Plan, body_prefix
from trtsplit.partitioners.plan_records import PlanNode, Segment


class Part(NamedTuple):
    """One graph of a Plan. Its nodes are those of the flat Plan from ``first_row`` on."""

    prefix: str
    plan: Plan
    #: How often it is counted for each call of the model.
    runs: int
    first_row: int
    #: The row of the node that runs it, or -1 for the model's own graph.
    holder: int


def parts_of(plan: Plan) -> list[Part]:
    """Each graph, before its own bodies."""
    parts, first_row, holders = [], 0, {"": -1}
    for prefix, graph, runs in plan.graphs():
        parts.append(Part(prefix, graph, runs, first_row, holders[prefix]))
        rows = {node.name: row for row, node in enumerate(graph.nodes, first_row)} if graph.bodies else {}
        holders.update({body_prefix(prefix, b.node, b.role): rows[b.node] for b in graph.bodies})
        first_row += len(graph.nodes)
    return parts


def flatten(plan: Plan) -> Plan:
    """A Plan with no bodies and the same engines and coverage, for reading only: it can't be placed or saved.

    Names get their graph's prefix, as in ``cond.true.relu``. A body's segments follow the segment that runs it,
    and the nodes of a body inside an engine join that engine. FLOPs are for all trips of a loop.
    """
    if not plan.bodies:
        return plan
    parts = parts_of(plan)
    nodes = [node for part in parts for node in _nodes(part)]
    known = {node.name for node in nodes}
    anywhere = {node.name: part.prefix + node.name for part in reversed(parts) for node in part.plan.nodes}
    held = defaultdict(list)
    for part in parts[1:]:
        held[nodes[part.holder].name].append(part)

    def named(part: Part, names: Iterable[str]) -> tuple[str, ...]:
        """A record of the outer graph may name a node of a body."""
        return tuple(own if (own := part.prefix + n) in known else anywhere.get(n, own) for n in names)

    def inside(names: Iterable[str]) -> Iterator[str]:
        for name in names:
            yield name
            for part in held[name]:
                if part.plan.inlined:
                    yield from inside(part.prefix + n.name for n in part.plan.nodes if n.role in PLACED)

    def segments(part: Part) -> Iterator[Segment]:
        for name, engine, *lists in part.plan.segments:
            own, inputs, outputs = (named(part, names) for names in lists)
            yield Segment(part.prefix + name, engine, tuple(inside(own)), inputs, outputs)
            yield from (segment for node in own for body in held[node] for segment in segments(body))

    def gathered(field: str) -> Iterator[tuple[Part, Any]]:
        return ((part, record) for part in parts for record in getattr(part.plan, field))

    return replace(
        plan,
        min_engines=sum(part.plan.min_engines for part in parts),
        proven=plan.proven and all(part.plan.proven is not False for part in parts),
        segments=tuple(segments(parts[0])),
        nodes=tuple(nodes),
        bodies=(),
        healed=tuple(
            r._replace(node=p.prefix + r.node, nodes=named(p, r.nodes)) for p, r in gathered("healed")
        ),
        recovered=tuple(r._replace(nodes=named(p, r.nodes)) for p, r in gathered("recovered")),
        unchecked=tuple(r._replace(nodes=named(p, r.nodes)) for p, r in gathered("unchecked")),
        in_place=tuple(
            r._replace(node=p.prefix + r.node, target=p.prefix + r.target) for p, r in gathered("in_place")
        ),
        profiles=tuple(
            r._replace(segment=p.prefix + r.segment, input=named(p, [r.input])[0])
            for p, r in gathered("profiles")
        ),
        decomposed_ops=tuple(op for _, op in gathered("decomposed_ops")),
    )


def _nodes(part: Part) -> Iterator[PlanNode]:
    prefix, holders = part.prefix, {body.node for body in part.plan.bodies}
    for node in part.plan.nodes:
        gives_way = node.name in holders  # its bodies' nodes count instead
        yield node._replace(
            name=prefix + node.name,
            role=VIEW if gives_way else node.role,
            flops=0 if gives_way else node.flops * part.runs,
            inputs=tuple(prefix + name for name in node.inputs),
            after=tuple(prefix + name for name in node.after),
        )
