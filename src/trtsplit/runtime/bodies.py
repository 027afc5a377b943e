"""The bodies that a PyTorch segment runs, each as the parts of a model of its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields

from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.partitioners.analysis.bodies import readers_of
from trtsplit.partitioners.plan import Segment, body_prefix
from trtsplit.runtime.parts import Parts


@dataclass(kw_only=True)
class BodyParts(Parts):
    """``plan``, ``split`` and ``engines`` are the body's. All else is the model's."""

    outer: Parts

    def on_device(self, gm: fx.GraphModule, children: bool = True, engines: bool = False) -> fx.GraphModule:
        return self.outer.on_device(gm, children, engines)

    @property
    def runs_engines(self) -> bool:
        return self.outer.runs_engines


def bodies_in(parts: Parts, segment: Segment) -> Iterator[tuple[str, BodyParts]]:
    """Each body that ``segment`` runs in PyTorch, with its path in the segment's module."""
    found = [b for b in parts.plan.bodies if not segment.engine and b.node in segment.nodes]
    child = private.fetch(parts.split, segment.name)
    nodes = {node.name: node for node in child.graph.nodes} if found else {}
    for body in found:
        path = str(readers_of(nodes[body.node])[body.role].target)
        prefix = body_prefix("", body.node, body.role)
        own = {
            "plan": body.plan,
            "split": private.fetch(child, path),
            "engines": {n.removeprefix(prefix): e for n, e in parts.engines.items() if n.startswith(prefix)},
            "origins": {},
            "prefix": parts.prefix + prefix,
        }
        shared = {field.name: getattr(parts, field.name) for field in fields(Parts)}
        yield path, BodyParts(**shared | own, outer=parts)


def engine_segments(parts: Parts) -> dict[str, fx.GraphModule]:
    """The graph of every engine, by its name in ``Plan.all_engines``."""
    found = {parts.prefix + s.name: private.fetch(parts.split, s.name) for s in parts.plan.engines}
    for segment in parts.plan.segments if parts.plan.bodies else ():
        for _, body in bodies_in(parts, segment):
            found.update(engine_segments(body))
    return found
