"""Two Plans side by side, and the checks that let CI fail on a worse one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from trtsplit.errors import SettingsError
from trtsplit.partitioners.plan import Plan
from trtsplit.tools import heavy, wording
from trtsplit.tools.reports import notes, overview
from trtsplit.tools.reports.text import table
from trtsplit.tools.whole import flatten
from trtsplit.tools.wording import count, share, size

_MOST = 14


def diff(old: Plan, new: Plan, names: tuple[str, str] = ("old", "new")) -> str:
    same_graph = old.graph_digest == new.graph_digest
    verdict = "The graphs differ, so only totals are compared."
    if same_graph:
        verdict = "One graph, placed differently."
    if old.digest == new.digest:
        verdict = (
            "The placement is the same, but not all else." if differ(old, new) else "The plans are the same."
        )
    a, b = flatten(old), flatten(new)
    sections = {
        "": [f"A: {names[0]}", f"B: {names[1]}", verdict],
        "Figures": list(table([["", "A", "B", ""], *_figures(old, new)])),
        "Settings": list(_settings(old, new)),
        "Nodes in PyTorch, by reason": list(_reasons(a, b)),
        "Nodes that moved": list(_moves(a, b)) if same_graph else [],
        **_notes(old, new),
    }
    parts = []
    for title, lines in sections.items():
        if lines:
            shown = lines[:_MOST] + [f"and {len(lines) - _MOST:,} more"] * (len(lines) > _MOST)
            parts.append(wording.lines([title, *(f"  {line}" for line in shown)] if title else shown))
    return "\n\n".join(parts)


def differ(old: Plan, new: Plan) -> bool:
    """Whether the graphs or segments differ, or what the engines take, write in place or leave unchecked."""
    if old.digest != new.digest:
        return True
    a, b = flatten(old), flatten(new)
    recorded = old.edition > 1 and new.edition > 1
    unchecked = [{name for entry in plan.unchecked for name in entry.nodes} for plan in (a, b)]
    checks = (a.checked, unchecked[0]) != (b.checked, unchecked[1])
    return recorded and (checks or (a.in_place, a.profiles) != (b.in_place, b.profiles))


def _figures(old: Plan, new: Plan) -> Iterator[list[str]]:
    whole = "{:,}".format
    figures: list[tuple[str, Callable[[Plan], Any], Callable[[Any], str]]] = [
        ("engines", lambda plan: len(plan.all_engines), whole),
        ("lower bound", lambda plan: flatten(plan).min_engines, whole),
        ("ops in TensorRT", lambda plan: plan.op_coverage, share),
        ("FLOPs in TensorRT", heavy.flop_share, share),
        ("heavy ops with no FLOP count", lambda plan: len(heavy.uncounted(plan)), whole),
        ("engine I/O", lambda plan: plan.engine_io_bytes, size),
        ("healed nodes", lambda plan: len(flatten(plan).healed), whole),
        ("recoveries", lambda plan: len(flatten(plan).recovered), whole),
        ("wrong conversions caught", lambda plan: notes.wrong_calls(flatten(plan)), whole),
        ("unchecked calls", _unchecked, lambda calls: "all" if calls is None else whole(calls)),
        ("writes in place", lambda plan: len(flatten(plan).in_place), whole),
        ("profiles", lambda plan: len({entry.number for entry in flatten(plan).profiles}), whole),
        ("bodies of control flow", lambda plan: len(list(plan.graphs())) - 1, whole),
    ]
    for name, read, show in figures:
        a, b = read(old), read(new)
        change = ""
        if a != b and a is not None and b is not None:
            amount = f"{abs(b - a) * 100:.2g} points" if show is share else show(abs(b - a))
            change = ("+" if b > a else "-") + amount.replace("1e+02", "100")
        if a or b or a != b or name == "engines":
            yield [name, show(a), show(b), change]


def _unchecked(plan: Plan) -> int | None:
    """None if the plan has engines, and no call in them was checked."""
    return notes.unchecked_calls(flatten(plan)) if plan.checked or not plan.all_engines else None


def _notes(old: Plan, new: Plan) -> dict[str, list[str]]:
    """By topic, what only one of the plans says."""
    said: list[dict[tuple[str, str], None]] = [
        {(t.title, f"{n.tag}: {n.subject}: {n.text}"): None for t in notes.topics(plan) for n in t.notes}
        for plan in (old, new)
    ]
    found = defaultdict(list)
    for name, own, other in (("A", said[0], said[1]), ("B", said[1], said[0])):
        for title, line in own:
            if (title, line) not in other:
                found[title].append(f"only {name}: {line}")
    return found


def _settings(old: Plan, new: Plan) -> Iterator[str]:
    a, b = ({"partitioner": plan.partitioner, **vars(plan.settings)} for plan in (old, new))
    for name in a:
        if a[name] != b[name] and name != "use_fast_partitioner":
            before, after = (list(v) if isinstance(v, tuple) else v for v in (a[name], b[name]))
            yield f"{name}: {before} -> {after}"


def _reasons(old: Plan, new: Plan) -> Iterator[str]:
    counts: list[Counter[tuple[str, str]]] = [Counter(), Counter()]
    texts = {}
    for plan, found in zip((old, new), counts):
        for group in overview.fallbacks(plan.fallbacks):
            collective = group.reason.kind == "collective"
            found[group.reason[:2]] = len(overview.culprits(group.nodes) if collective else group.nodes)
            source = overview.culprits(group.nodes)[0].source
            texts[group.reason[:2]] = group.reason.text + (f" ({source})" if source else "")
    a, b = counts
    for key in sorted(texts, key=lambda key: -abs(b[key] - a[key])):
        if a[key] != b[key]:
            yield f"{a[key]:,} -> {b[key]:,}: {texts[key]}"


def _moves(old: Plan, new: Plan) -> Iterator[str]:
    """Changes of side, and changes of segment where the two plans have the same segments."""
    before, after = overview.homes(old), overview.homes(new)
    aligned = [s.name for s in old.segments] == [s.name for s in new.segments]
    moves = defaultdict(list)
    for name in (name for name in before if name in after):
        a, b = old.segments[before[name]], new.segments[after[name]]
        if a.engine != b.engine:
            moves["PyTorch -> TensorRT" if b.engine else "TensorRT -> PyTorch"].append(name)
        elif aligned and a.name != b.name:
            moves[f"{a.name} -> {b.name}"].append(name)
    for move, names in sorted(moves.items(), key=lambda item: "_run_on_" in item[0]):
        yield f"{move}: {count(len(names), 'node')} ({wording.listing(names)})"


def failed_checks(
    plan: Plan,
    most_engines: int | None = None,
    least_ops: float | None = None,
    least_flops: float | None = None,
    baseline: Plan | None = None,
    most_unchecked: int | None = None,
) -> list[str]:
    """A sentence for each limit that ``plan`` misses, and each way in which it is worse than ``baseline``."""
    if least_flops is not None and plan.flop_coverage is None:
        raise SettingsError("No op of this model has a FLOP formula; limit the share of ops instead.")
    # Heavy ops with no count can only raise the share while they are all in engines.
    unknown = any(node.reason for node in heavy.uncounted(plan))
    flops = None if unknown else plan.flop_coverage
    failures = []
    if unknown and least_flops:
        failures.append(f"the share of FLOPs in TensorRT is unknown: {heavy.why_unknown(plan)}")
    limits = [("the limit is", most_engines, least_ops, least_flops, most_unchecked)]
    if baseline is not None:
        shares = baseline.op_coverage, heavy.flop_share(baseline)
        unchecked = _unchecked(baseline) if baseline.checked else None
        limits.append(("the baseline has", len(baseline.all_engines), *shares, unchecked))
    for source, engines, least_ops, least_flops, most_unchecked in limits:
        if engines is not None and len(plan.all_engines) > engines:
            failures.append(f"{count(len(plan.all_engines), 'engine')}; {source} {engines:,}")
        for noun, found, least in (("ops", plan.op_coverage, least_ops), ("FLOPs", flops, least_flops)):
            if found is not None and least is not None and found < least:
                digits = next((n for n in range(1, 12) if f"{found:.{n}%}" != f"{least:.{n}%}"), 12)
                failures.append(f"{found:.{digits}%} of {noun} in TensorRT; {source} {least:.{digits}%}")
        if most_unchecked is not None and ((calls := _unchecked(plan)) is None or calls > most_unchecked):
            amount = "all calls" if calls is None else count(calls, "call")
            failures.append(f"{amount} in engines unchecked; {source} {most_unchecked:,}")
    if baseline is not None:
        failures += _regressions(flatten(plan), flatten(baseline))
    return failures


def _regressions(flat: Plan, baseline: Plan) -> Iterator[str]:
    if baseline.checked and (wrong := notes.wrong_calls(flat)) > notes.wrong_calls(baseline):
        yield f"{count(wrong, 'wrong conversion')} caught; the baseline has {notes.wrong_calls(baseline):,}"
    if len(flat.in_place) < len(baseline.in_place):
        yield f"{count(len(flat.in_place), 'write')} in place; the baseline has {len(baseline.in_place):,}"
