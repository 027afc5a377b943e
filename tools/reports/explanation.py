"""Why a node, or the nodes that a name stands for, are where they are."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase

from trtsplit.errors import PlanError
from trtsplit.partitioners.placement.table import CONSTANT, DEAD, INPUT, OUTPUT, SIZE
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import PlanNode
from trtsplit.tools import wording
from trtsplit.tools.advice.fixes import LASTING, Fix, find_fixes
from trtsplit.tools.advice.ranking import Suggestion, advise, block_size_fix
from trtsplit.tools.advice.whatif import WhatIf
from trtsplit.tools.reports import notes, overview
from trtsplit.tools.reports.text import advice_lines, fallback_lines, note_lines, titled
from trtsplit.tools.whole import flatten
from trtsplit.tools.wording import count

_UNPLACED = {
    INPUT: "is an input of the graph",
    CONSTANT: "is a constant: each segment that reads it holds a copy",
    SIZE: "is a size: each segment that needs it computes it or is handed it",
    DEAD: "is left out: nothing reads it and it has no effect",
    OUTPUT: "is the graph's output",
}


def explain(plan: Plan, name: str) -> str:
    """Why the nodes that ``name`` stands for are where they are, and what would move them."""
    flat, topics = flatten(plan), notes.topics(plan)
    title, nodes = _find(flat, name, topics)
    home, names = overview.homes(flat), {node.name for node in nodes}
    where = _node_lines(flat, nodes[0], home) if len(nodes) == 1 else _group_lines(flat, title, nodes, home)
    sections = [list(where)]
    for topic in topics:
        own = [note for note in topic.notes if any(node.name in names for node in note.nodes)]
        if topic.name == "profiles" and title.startswith("Segment"):
            segments = {flat.segments[home[name]].name for name in names}
            own = list(notes.profiles(flat, [entry for entry in flat.profiles if entry.segment in segments]))
        sections.append(titled(topic.title, note_lines(own)))
    if any(node.reason for node in nodes):
        sections.append(titled("What would change it", _remedy_lines(plan, nodes)))
    return "\n\n".join(wording.lines(section) for section in sections if section)


def _find(plan: Plan, name: str, topics: list[notes.Topic]) -> tuple[str, list[PlanNode]]:
    """The first reading of ``name`` that matches anything. The page's search has the same readings."""
    op = name.replace("::", ".").removeprefix("torch.").removeprefix("ops.")
    side, _, number = name.partition(" ")
    box = (
        f"_run_on_{'acc' if side == 'TensorRT' else 'gpu'}_{number}"
        if side in overview.SIDES.values()
        else ""
    )
    in_segment = {n for segment in plan.segments if segment.name in (name, box) for n in segment.nodes}
    replacing = {n for entry in plan.healed if entry.node == name for n in entry.nodes}
    noted = [note for topic in topics for note in topic.notes]
    in_body = {
        node.name for note in noted if (note.tag, note.subject) == ("body", name) for node in note.nodes
    }
    tagged = {node.name for note in noted if note.tag == name for node in note.nodes}
    rewritten = {n for entry in plan.healed if _is_op(entry.op, op) for n in entry.nodes}
    paths = {node.module for node in plan.nodes if node.module}
    modules = {p for p in paths if f"{p}.".startswith(f"{name}.") or _fits(p, name)}
    inner = {p for p in paths if name and (f".{name}." in f".{p}." or _fits(p, f"*.{name}"))}
    roots = tuple({f"{n.module}." for n in plan.nodes if name and f".{n.module_class}".endswith(f".{name}")})
    place = "/" + name.replace("\\", "/")

    def is_source(node: PlanNode) -> bool:
        own = "/" + node.source.replace("\\", "/")
        return bool(name and node.source) and (own.endswith(place) or place.endswith(own))

    def has_tag(node: PlanNode) -> bool:
        kinds = [cause.kind for cause in (node.reason, *node.causes) if cause]
        return node.name in tagged or name in (*kinds, *map(overview.label, kinds))

    readings: dict[str, Callable[[PlanNode], bool]] = {
        "Node": lambda node: node.name == name,
        "Segment": lambda node: node.name in in_segment,
        "Healed node": lambda node: node.name in replacing,
        "Body": lambda node: node.name in in_body,
        "Module": lambda node: node.module in modules,
        "Op": lambda node: _is_op(node.op, op) or node.name in rewritten,
        "Module class": lambda node: "." in roots or f"{node.module}.".startswith(roots),
        "Source": is_source,
        "Tagged": has_tag,
        "Modules under": lambda node: node.module in inner,
        "Nodes called": lambda node: node.name.endswith(f".{name}"),
    }
    for title, matches in readings.items():
        if nodes := list(filter(matches, plan.nodes)):
            return f"{title} {name}", nodes
    known = {text for node in plan.nodes for text in (node.module, wording.short_op(node.op))}
    known.update(node.name for node in plan.nodes[:5000])
    close = difflib.get_close_matches(name[:200], sorted(known)[:20_000], n=3)
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise PlanError(f"The Plan has no node, segment, module, op, reason or file:line called {name!r}.{hint}")


def _fits(path: str, glob: str) -> bool:
    """Whether the module at ``path``, or one around it, matches."""
    return fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*")


def _is_op(op: str, name: str) -> bool:
    """With or without its namespace and its overload."""
    parts = op.split(".")
    return name in (op, ".".join(parts[:2]), ".".join(parts[1:]), *parts[1:2]) and bool(name)


def _node_lines(plan: Plan, node: PlanNode, home: dict[str, int]) -> Iterator[str]:
    if node.name not in home:
        yield f"{node.name} {_UNPLACED[node.role]}."
    else:
        side = "PyTorch" if node.reason else "TensorRT"
        yield f"{node.name} ({node.op}) runs in {side}, in {plan.segments[home[node.name]].name}."
    if node.reason:
        yield f"  why:    {node.reason.text}"
        yield from (f"  also:   {cause.text}" for cause in node.causes if cause != node.reason)
    elif node.name in home:
        yield from _engine_lines(plan, node, home)
    module = node.module and f"{node.module} ({node.module_class})".removesuffix(" ()")
    source = node.source and f"{node.source}: {node.code}".removesuffix(": ")
    facts = {"value:": wording.value_type(node), "module:": module, "source:": source}
    yield from (f"  {key:<8}{text}" for key, text in facts.items() if text)


def _engine_lines(plan: Plan, node: PlanNode, home: dict[str, int]) -> Iterator[str]:
    """The PyTorch nodes on either side that fence a node in, and the engines that it could join."""
    earlier, later = {node.name}, {node.name}
    for other in reversed(plan.nodes):
        if other.name in earlier:
            earlier.update(other.inputs, other.after)
    for other in plan.nodes:
        if not (later.isdisjoint(other.inputs) and later.isdisjoint(other.after)):
            later.add(other.name)
    before = [n for n in plan.fallbacks if n.name in earlier]
    after = [n for n in plan.fallbacks if n.name in later]
    graph = plan.segments[home[node.name]].name.rpartition(".")[0]
    low = max((home[n.name] for n in before), default=-1)
    high = min((home[n.name] for n in after), default=len(plan.segments))
    yield "  why:    TensorRT supports it"
    for word, fence, position in (("after:", before, low), ("before:", after, high)):
        for other in overview.culprits([n for n in fence if home[n.name] == position])[:1]:
            why = other.reason.text if other.reason else ""
            yield f"  {word:<8}{other.name}, in {plan.segments[position].name} ({why})"
    others = [s.name for s in plan.segments[low + 1 : high] if s.engine and node.name not in s.nodes]
    others = [name for name in others if name.rpartition(".")[0] == graph]
    if others and node.name.rpartition(".")[0] == graph:
        yield f"  free:   PyTorch's work doesn't keep it from {wording.listing(others)}"


def _group_lines(plan: Plan, title: str, nodes: list[PlanNode], home: dict[str, int]) -> Iterator[str]:
    yield f"{title}: {count(len(nodes), 'node')}"
    for side, engine in (("TensorRT", True), ("PyTorch", False)):
        inside = [home[node.name] for node in nodes if node.name in home and (not node.reason) == engine]
        if inside:
            segments = wording.listing(plan.segments[position].name for position in sorted(set(inside)))
            yield f"  {len(inside):,} in {side}, in {segments}"
    if unplaced := sum(node.name not in home for node in nodes):
        yield f"  {unplaced:,} in no segment: constants, sizes, inputs or dead code"
    if reasons := titled("In PyTorch", fallback_lines(nodes)):
        yield from ["", *reasons]


def _remedy_lines(plan: Plan, nodes: list[PlanNode]) -> Iterator[str]:
    """The advice that bears on ``nodes``; failing that, their own fixes, however little those gain."""
    keys = {cause[:2] for node in nodes for cause in (*node.causes, node.reason) if cause}
    bodies = tuple(f"{node.name}." for node in nodes if node.reason and node.reason.kind == "higher_order")
    keys |= {
        cause[:2] for node in flatten(plan).nodes if node.name.startswith(bodies) for cause in node.causes
    }
    kinds, advice = {kind for kind, _ in keys}, advise(plan)

    def bears(fix: Fix) -> bool:
        lifted = (cause[:2] for causes in fix.lifts.values() for cause in causes)
        return not (kinds.isdisjoint(fix.settings) and keys.isdisjoint(lifted))

    def movable(node: PlanNode) -> bool:
        return bool(node.reason) and not any(cause.kind in LASTING for cause in node.causes)

    own = [suggestion for suggestion in advice.suggestions if any(map(bears, suggestion.fixes))]
    if not any(map(movable, nodes)):
        own = []
    elif not own and (fixes := tuple(filter(bears, [*find_fixes(plan), block_size_fix(1)]))):
        outcome = WhatIf(plan).outcome(fixes)
        own = [Suggestion(fixes, outcome)] if outcome else []
    if own:
        yield from advice_lines(plan, advice._replace(suggestions=tuple(own), everything=None, untried=0))
    elif kinds == {"no_compute"}:
        yield "It follows the ops next to it."
    elif kinds == {"gave_up"}:
        yield "It didn't fail itself. Keep the ops that did out with torch_executed_ops, and compile again."
    else:
        yield "No converter or setting moves it."
