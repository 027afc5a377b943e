"""Two Plans side by side, and the checks that let CI fail on a worse one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from trtsplit.errors import SettingsError
from trtsplit.partitioners.plan import Plan
from trtsplit.tools import wording
from trtsplit.tools.reports import overview
from trtsplit.tools.reports.text import table
from trtsplit.tools.wording import count, share, size

_MOST = 12


def diff(old: Plan, new: Plan, names: tuple[str, str] = ("old", "new")) -> str:
    same_graph = old.graph_digest == new.graph_digest
    verdict = "The graphs differ, so only totals are compared."
    if same_graph:
        verdict = "The plans are the same." if old.digest == new.digest else "One graph, placed differently."
    sections = {
        "": [f"A: {names[0]}", f"B: {names[1]}", verdict],
        "Figures": list(table([["", "A", "B", ""], *_figures(old, new)])),
        "Settings": list(_settings(old, new)),
        "Nodes in PyTorch, by reason": list(_reasons(old, new)),
        "Nodes that moved": list(_moves(old, new)) if same_graph else [],
    }
    parts = []
    for title, lines in sections.items():
        if lines:
            shown = lines[:_MOST] + [f"and {len(lines) - _MOST:,} more"] * (len(lines) > _MOST)
            parts.append(wording.lines([title, *(f"  {line}" for line in shown)] if title else shown))
    return "\n\n".join(parts)


def _figures(old: Plan, new: Plan) -> Iterator[list[str]]:
    figures: list[tuple[str, Any, Any, int]] = [  # the last says which way is better
        ("engines", lambda plan: len(plan.engines), "{:,}".format, 0),
        ("lower bound", lambda plan: plan.min_engines, "{:,}".format, 0),
        ("ops in TensorRT", lambda plan: plan.op_coverage, share, 1),
        ("FLOPs in TensorRT", lambda plan: plan.flop_coverage, share, 1),
        ("engine I/O", lambda plan: plan.engine_io_bytes, size, 0),
        ("healed nodes", lambda plan: len(plan.healed), "{:,}".format, 0),
        ("recoveries", lambda plan: len(plan.recovered), "{:,}".format, 0),
    ]
    for name, read, show, is_share in figures:
        a, b = read(old), read(new)
        change = ""
        if a != b and a is not None and b is not None:
            amount = f"{abs(b - a) * 100:.2g} points" if is_share else show(abs(b - a))
            change = ("+" if b > a else "-") + amount.replace("1e+02", "100")
        if a or b or name == "engines":
            yield [name, show(a), show(b), change]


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
            found[group.reason[:2]] = len(group.nodes)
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
    for move, names in sorted(moves.items(), key=lambda item: item[0].startswith("_")):
        yield f"{move}: {count(len(names), 'node')} ({wording.listing(names)})"


def failed_checks(
    plan: Plan,
    most_engines: int | None = None,
    least_ops: float | None = None,
    least_flops: float | None = None,
    baseline: Plan | None = None,
) -> list[str]:
    """A sentence for each limit that ``plan`` misses, and each way in which it is worse than ``baseline``."""
    if least_flops is not None and plan.flop_coverage is None:
        raise SettingsError("No op of this model has a FLOP formula; limit the share of ops instead.")
    limits = [("the limit is", most_engines, least_ops, least_flops)]
    if baseline is not None:
        limits.append(
            ("the baseline has", len(baseline.engines), baseline.op_coverage, baseline.flop_coverage)
        )
    failures = []
    for source, engines, ops, flops in limits:
        if engines is not None and len(plan.engines) > engines:
            failures.append(f"{count(len(plan.engines), 'engine')}; {source} {engines:,}")
        for noun, found, least in (("ops", plan.op_coverage, ops), ("FLOPs", plan.flop_coverage, flops)):
            if found is not None and least is not None and found < least:
                digits = next((n for n in range(1, 12) if f"{found:.{n}%}" != f"{least:.{n}%}"), 12)
                failures.append(f"{found:.{digits}%} of {noun} in TensorRT; {source} {least:.{digits}%}")
    return failures
