"""A Plan as text for a terminal: its summary, and why a node is where it is."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from trtsplit.errors import PlanError
from trtsplit.partitioners.placement.table import CONSTANT, DEAD, INPUT, OUTPUT, SIZE
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import PlanNode
from trtsplit.tools import wording
from trtsplit.tools.advice.fixes import LASTING, Fix, find_fixes, snippet
from trtsplit.tools.advice.ranking import Advice, Suggestion, advise, block_size_fix, effect, side_effects
from trtsplit.tools.advice.whatif import WhatIf
from trtsplit.tools.reports import overview
from trtsplit.tools.wording import count, share, size

_MOST_REASONS, _MOST_PLACES, _MOST_SNIPPETS = 10, 3, 3
_UNPLACED = {
    INPUT: "is an input of the graph",
    CONSTANT: "is a constant: each segment that reads it holds a copy",
    SIZE: "is a size: each segment that needs it computes it or is handed it",
    DEAD: "is left out: nothing reads it and it has no effect",
    OUTPUT: "is the graph's output",
}


def headline(plan: Plan) -> str:
    flops = "" if plan.flop_coverage is None else f" and {share(plan.flop_coverage)} of counted FLOPs"
    return (
        f"{count(len(plan.engines), 'engine')}, lower bound {plan.min_engines}; "
        f"{share(plan.op_coverage)} of ops{flops} in TensorRT; {size(plan.engine_io_bytes)} of engine I/O"
    )


def summary(plan: Plan, advice: Advice) -> str:
    setup = ", ".join([overview.partitioner(plan), *overview.changed_settings(plan)])
    sections = [
        [headline(plan), f"{count(len(plan.segments), 'segment')}; {setup}"],
        _titled("In PyTorch", _fallback_lines(plan.fallbacks)),
        _titled("Healed and recovered", _repair_lines(overview.repairs(plan))),
        _titled("What to fix first", _advice_lines(plan, advice)),
        _titled("Other values of min_block_size", _sweep_lines(plan, advice)),
    ]
    return "\n\n".join(wording.lines(section) for section in sections if section)


def _titled(title: str, body: Iterator[str]) -> list[str]:
    lines = [f"  {line}" for line in body]
    return [title, *lines] if lines else []


def _more(items: Sequence[object], shown: int, noun: str) -> list[str]:
    return [f"and {count(len(items) - shown, f'more {noun}')}"] if items[shown:] else []


def _fallback_lines(nodes: Sequence[PlanNode]) -> Iterator[str]:
    groups = overview.fallbacks(nodes)
    for group in groups[:_MOST_REASONS]:
        yield f"{group.amount}: {group.reason.text}"
        places = group.places() if group.reason.kind != "no_compute" else []
        for place in places[:_MOST_PLACES]:
            yield f"    {place.ops}" + (f" in {place.modules}" if place.modules else "")
            if place.source:
                yield f"      {place.source}: {place.code}".removesuffix(": ")
        yield from (f"    {line}" for line in _more(places, _MOST_PLACES, "source line"))
    yield from _more(groups, _MOST_REASONS, "reason")


def _repair_lines(repairs: Sequence[overview.Repair]) -> Iterator[str]:
    for repair in repairs[:_MOST_REASONS]:
        yield f"{repair.subject}: {repair.text}"
    yield from _more(repairs, _MOST_REASONS, "repair")


def _advice_lines(plan: Plan, advice: Advice) -> Iterator[str]:
    now = advice.now
    for number, suggestion in enumerate(advice.suggestions, 1):
        fixes, then = suggestion
        yield f"{number}. {suggestion.title}{' (together)' * (len(fixes) > 1)}: {effect(now, then)}"
        if changes := side_effects(now, then):
            yield f"   {changes}"
        if then.caveat:
            yield f"   {then.caveat}."
        if number <= _MOST_SNIPPETS or not any(fix.code.startswith("@") for fix in fixes):
            yield from ["", *(f"       {line}" for line in snippet(plan, fixes).split("\n")), ""]
    if advice.everything:
        yield f"With every cause fixed: {effect(now, advice.everything)}."
    if advice.untried:
        yield f"Not tried alone, for the graph's size: {count(advice.untried, 'rarer cause')}."
    if plan.fallbacks and not advice.suggestions:
        yield "No converter or setting was found that improves this plan."


def _sweep_lines(plan: Plan, advice: Advice) -> Iterator[str]:
    rows = [
        [
            ", ".join(f"{n} (now)" if n == plan.settings.min_block_size else str(n) for n in sizes),
            f"{'about ' * bool(then.doubt)}{then.engines:,}",
            share(then.op_coverage),
            share(then.flop_coverage),
            size(then.engine_io_bytes),
        ]
        for sizes, then in advice.sweep
    ]
    if len(rows) > 1 and plan.fallbacks:
        yield from table([["--min-block-size", "engines", "ops", "FLOPs", "engine I/O"], *rows])


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Aligned columns: the first to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for first, *rest in rows:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])


def explain(plan: Plan, name: str) -> str:
    """Why the nodes that ``name`` stands for are where they are, and what would move them."""
    title, nodes = _find(plan, name)
    home, names = overview.homes(plan), {node.name for node in nodes}
    where = _node_lines(plan, nodes[0], home) if len(nodes) == 1 else _group_lines(plan, title, nodes, home)
    repairs = [r for r in overview.repairs(plan) if any(node.name in names for node in r.nodes)]
    sections = [list(where), _titled("Healed and recovered", _repair_lines(repairs))]
    if any(node.reason for node in nodes):
        sections.append(_titled("What would change it", _remedy_lines(plan, nodes)))
    return "\n\n".join(wording.lines(section) for section in sections if section)


def _find(plan: Plan, name: str) -> tuple[str, list[PlanNode]]:
    """The first reading of ``name`` that matches anything."""
    op = name.replace("::", ".").removeprefix("torch.").removeprefix("ops.")
    listed = {entry.node: entry.nodes for entry in plan.healed} | {s.name: s.nodes for s in plan.segments}
    members = set(listed.get(name, ()))
    rewritten = {n for entry in plan.healed if _is_op(entry.op, op) for n in entry.nodes}
    modules = {
        path
        for path in {node.module for node in plan.nodes if node.module}
        if f"{path}.".startswith(f"{name}.") or fnmatchcase(path, name) or fnmatchcase(path, f"{name}.*")
    }
    roots = tuple({f"{n.module}." for n in plan.nodes if name and f".{n.module_class}".endswith(f".{name}")})
    readings = {
        "Node": lambda node: node.name == name,
        "Segment" if name.startswith("_run_on_") else "Healed node": lambda node: node.name in members,
        "Module": lambda node: node.module in modules,
        "Op": lambda node: _is_op(node.op, op) or node.name in rewritten,
        "Module class": lambda node: "." in roots or f"{node.module}.".startswith(roots),
        "Source": lambda node: name and f"/{node.source}".replace("\\", "/").endswith(f"/{name}"),
        "Modules under": lambda node: name and f".{name}." in f".{node.module}.",
    }
    for title, matches in readings.items():
        if nodes := list(filter(matches, plan.nodes)):
            return f"{title} {name}", nodes
    known = {text for node in plan.nodes for text in (node.module, wording.short_op(node.op))}
    known.update(node.name for node in plan.nodes[:5000])
    close = difflib.get_close_matches(name[:200], sorted(known)[:20_000], n=3)
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise PlanError(f"The Plan has no node, segment, module, op or file:line called {name!r}.{hint}")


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
    low = max((home[n.name] for n in before), default=-1)
    high = min((home[n.name] for n in after), default=len(plan.segments))
    yield "  why:    TensorRT supports it"
    for word, fence, position in (("after:", before, low), ("before:", after, high)):
        for other in overview.culprits([n for n in fence if home[n.name] == position])[:1]:
            why = other.reason.text if other.reason else ""
            yield f"  {word:<8}{other.name}, in {plan.segments[position].name} ({why})"
    others = [s.name for s in plan.segments[low + 1 : high] if s.engine and node.name not in s.nodes]
    if others:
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
    if reasons := _titled("In PyTorch", _fallback_lines(nodes)):
        yield from ["", *reasons]


def _remedy_lines(plan: Plan, nodes: list[PlanNode]) -> Iterator[str]:
    """The advice that bears on ``nodes``; failing that, their own fixes, however little those gain."""
    keys = {cause[:2] for node in nodes for cause in (*node.causes, node.reason) if cause}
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
        yield from _advice_lines(plan, advice._replace(suggestions=tuple(own), everything=None, untried=0))
    elif kinds == {"no_compute"}:
        yield "It follows the ops next to it."
    else:
        yield "No converter or setting moves it."
