"""A Plan as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import PlanNode
from trtsplit.tools import heavy, wording
from trtsplit.tools.advice.fixes import snippet
from trtsplit.tools.advice.ranking import Advice, effect, side_effects
from trtsplit.tools.reports import notes, overview
from trtsplit.tools.whole import flatten
from trtsplit.tools.wording import count, share, size

_MOST_REASONS, _MOST_PLACES, _MOST_SNIPPETS = 10, 3, 3


def headline(plan: Plan) -> str:
    flat, flops = flatten(plan), heavy.flop_share(plan)
    of_flops = "" if flops is None else f" and {share(flops)} of counted FLOPs"
    parts = [
        f"{count(len(flat.engines), 'engine')}, lower bound {flat.min_engines}",
        f"{share(plan.op_coverage)} of ops{of_flops} in TensorRT",
        f"{size(plan.engine_io_bytes)} of engine I/O" + ", not proven least" * (flat.proven is False),
    ]
    if wrong := notes.wrong_calls(flat):
        parts.append(f"{count(wrong, 'wrong conversion')} caught")
    if unchecked := notes.unchecked_calls(flat):
        parts.append(f"{count(unchecked, 'call')} unchecked")
    return "; ".join(parts)


def summary(plan: Plan, advice: Advice) -> str:
    flat = flatten(plan)
    setup = ", ".join([overview.partitioner(plan), *overview.changed_settings(plan)])
    top = [headline(plan), f"{count(len(flat.segments), 'segment')}; {setup}"]
    if heavy.flop_share(plan) is None and heavy.uncounted(flat):
        top.append(f"The share of FLOPs is unknown: {heavy.why_unknown(flat)}.")
    sections = [
        top,
        titled("In PyTorch", fallback_lines(flat.fallbacks)),
        *(titled(t.title, [*t.remarks, *note_lines(t.notes)]) for t in notes.topics(plan)),
        titled("What to fix first", advice_lines(flat, advice)),
        titled("Other values of min_block_size", _sweep_lines(flat, advice)),
    ]
    return "\n\n".join(wording.lines(section) for section in sections if section)


def titled(title: str, body: Iterable[str]) -> list[str]:
    lines = [f"  {line}" for line in body]
    return [title, *lines] if lines else []


def _more(items: Sequence[object], shown: int, noun: str) -> list[str]:
    return [f"and {count(len(items) - shown, f'more {noun}')}"] if items[shown:] else []


def fallback_lines(nodes: Sequence[PlanNode]) -> Iterator[str]:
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


def note_lines(found: Sequence[notes.Note]) -> Iterator[str]:
    for tag, subject, text, _ in found[:_MOST_REASONS]:
        yield f"{tag}: " * tag.startswith("profile") + f"{subject}: {text}"
    if rest := found[_MOST_REASONS:]:
        yield f"and {len(rest):,} more"


def advice_lines(plan: Plan, advice: Advice) -> Iterator[str]:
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
