"""The visualizer's page: one file that needs no network. Its summary reads with scripts off too."""

from __future__ import annotations

import base64
import gzip
import html
import json
from collections.abc import Hashable, Iterable, Iterator, Sequence
from importlib import resources
from string import Template
from typing import Any

from trtsplit.partitioners.placement.table import COMPUTE
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import PlanNode
from trtsplit.tools import wording
from trtsplit.tools.advice.fixes import snippet
from trtsplit.tools.advice.ranking import Advice, Suggestion, advise, effect, side_effects
from trtsplit.tools.reports import diagram, overview
from trtsplit.tools.reports.diagram import escape
from trtsplit.tools.reports.overview import Work
from trtsplit.tools.reports.text import headline
from trtsplit.tools.wording import count, share, size

_STRIP_CELLS = 300
_MOST_REASONS, _MOST_PLACES = 40, 3


def to_html(plan: Plan, title: str = "", advice: Advice | None = None) -> str:
    page = _Page(plan, advice or advise(plan))
    files = resources.files(__package__)
    setup = [overview.partitioner(plan), *overview.changed_settings(plan)]
    return Template(files.joinpath("page.html").read_text("utf-8")).substitute(
        style=files.joinpath("page.css").read_text("utf-8"),
        script=files.joinpath("page.js").read_text("utf-8"),
        title=escape(title or "Partition plan"),
        setup="".join(f'<li title="{escape(text)}">{escape(text)}</li>' for text in setup),
        figures="".join(page.figures()),
        strip="".join(page.strip()),
        segments=count(len(plan.segments), "segment"),
        measure="FLOPs" if any(w.flops for w in page.work) else "ops",
        legend='<i class="collective"></i>Collective' * any(w.kind == "collective" for w in page.work),
        diagram=diagram.draw(plan, page.work),
        advice="".join(page.suggestions()),
        fallbacks=_card("fallbacks", "Left in PyTorch", page.fallbacks()),
        repairs=_card("repairs", "Healed and recovered", page.repairs()),
        sweep=_card("sweep", "Other values of <code>min_block_size</code>", page.sweep()),
        data=page.data(),  # last: the cards above add their lists of nodes to it
    )


def to_notebook(plan: Plan) -> str:
    """The page in a frame of its own, under a line that survives where a viewer strips frames."""
    return (
        f'<p>{escape(headline(plan))}</p><iframe title="Partition plan" sandbox="allow-scripts" '
        f'style="width:100%;height:760px;border:0" srcdoc="{html.escape(to_html(plan))}"></iframe>'
    )


def _card(name: str, title: str, parts: Iterable[str]) -> str:
    body = "".join(parts)
    return body and f'<section class="card" id="{name}"><h2>{title}</h2>{body}</section>'


def _meter(fraction: float | None) -> str:
    return "" if fraction is None else f'<span class="meter" style="--share:{fraction:.2%}"></span>'


def _place(source: str, code: str, note: str) -> str:
    line = f'<div class="source">{escape(source)}</div>' * bool(source)
    line += f'<div class="line">{escape(code)}</div>' * bool(code)
    return f'<div class="place">{line}<div class="note">{escape(note)}</div></div>'


class _Page:
    def __init__(self, plan: Plan, advice: Advice) -> None:
        self.plan, self.advice = plan, advice
        self.work: list[Work] = [overview.work_of(plan, segment) for segment in plan.segments]
        self.row = {node.name: row for row, node in enumerate(plan.nodes)}
        self.lists: list[tuple[str, list[int]]] = []

    def link(self, title: str, nodes: Sequence[PlanNode]) -> str:
        """A button that lists ``nodes`` in the side panel."""
        if not nodes:
            return ""
        self.lists.append((wording.clean(title), [self.row[node.name] for node in nodes]))
        return f'<button class="link" data-list="{len(self.lists) - 1}">{count(len(nodes), "node")}</button>'

    def figures(self) -> Iterator[str]:
        plan, ops = self.plan, sum(w.ops for w in self.work)
        flops, engines = sum(w.flops for w in self.work), len(self.plan.engines)
        tensors = sum(len(s.inputs) + len(s.outputs) for s in plan.engines)
        bound = "no plan with these fallbacks has fewer"
        if engines > plan.min_engines:
            bound = f"{engines - plan.min_engines:,} above the bound for these fallbacks"
        left = sum(node.role == COMPUTE and not node.flops for node in plan.fallbacks)
        uncounted = f"; {count(left, 'fallback op')} not counted" if left else " counted"
        figures = [
            ("Engines", f"{engines:,} <small>lower bound {plan.min_engines:,}</small>", "", bound),
            (
                "Ops in TensorRT",
                escape(share(plan.op_coverage)),
                _meter(plan.op_coverage),
                f"{ops - self.advice.now.ops_left:,} of {count(ops, 'computing op')}",
            ),
            (
                "FLOPs in TensorRT",
                escape(share(plan.flop_coverage)),
                _meter(plan.flop_coverage),
                f"of {wording.flops(flops)}{uncounted}" if flops else "no op has a FLOP formula",
            ),
            (
                "Engine I/O",
                size(plan.engine_io_bytes),
                "",
                f"{count(tensors, 'value')} in and out, each call" + ", proven least" * bool(plan.proven),
            ),
        ]
        for name, value, meter, note in figures:
            yield f'<div class="figure"><h2>{name}</h2><b>{value}{meter}</b><p>{note}</p></div>'

    def strip(self) -> Iterator[str]:
        """The whole run on one line. Past ``_STRIP_CELLS`` segments, a cell stands for several."""
        step = -(-len(self.work) // _STRIP_CELLS)
        for start in range(0, len(self.work), step or 1):
            part = self.work[start : start + step]
            ops, inside = sum(w.ops for w in part), sum(w.ops for w in part if w.kind == "engine")
            kind, style = part[0].kind, f"flex-grow:{ops or 1}"
            if len(part) > 1:
                kind, style = "mixed", f"{style};--share:{inside / (ops or 1):.0%}"
            names = wording.listing((s.name for s in self.plan.segments[start : start + step]), 1)
            yield (
                f'<span class="{kind}" style="{style}" title="{names}: {count(ops, "op")}" '
                f'data-segments="{start} {start + len(part)} 1"></span>'
            )

    def suggestions(self) -> Iterator[str]:
        advice = self.advice
        if advice.suggestions:
            yield f"<ol>{''.join(self.suggestion(s, i == 0) for i, s in enumerate(advice.suggestions))}</ol>"
        elif self.plan.fallbacks:
            yield "<p>No converter or setting was found that improves this plan.</p>"
        elif self.plan.engines:
            yield '<p class="done">Nothing: every op runs in TensorRT.</p>'
        else:
            yield "<p>Nothing: the graph computes nothing.</p>"
        if advice.everything:
            yield f'<p class="note">With every cause fixed: {effect(advice.now, advice.everything)}.</p>'
        if advice.untried:
            rarer = count(advice.untried, "rarer cause")
            yield f'<p class="note">Not tried alone, for the graph\'s size: {rarer}.</p>'

    def suggestion(self, suggestion: Suggestion, opened: bool) -> str:
        (fixes, then), now = suggestion, self.advice.now
        titles = [
            f"{fix.action} <code>{escape(fix.subject)}</code>".replace("<code></code>", "") for fix in fixes
        ]
        titles[4:] = [f"and {len(fixes) - 4:,} more"] * (len(fixes) > 4)
        notes = [side_effects(now, then), then.caveat]
        nodes = [self.plan.nodes[row] for row in sorted({row for fix in fixes for row in fix.lifts})]
        return (
            f'<li><details{" open" * opened}><summary><span class="title">{"<br>".join(titles)}'
            + ' <span class="tag">together</span>' * (len(fixes) > 1)
            + f'</span><span class="gain{" saves" * (then.engines < now.engines)}">{effect(now, then)}</span>'
            + f'</summary><p class="note">{escape(". ".join(filter(None, notes)))}. '
            + f"{self.link(suggestion.title, nodes)}</p>"
            + f'<div class="paste"><pre>{html.escape(snippet(self.plan, fixes))}</pre>'
            + '<button class="copy">Copy</button></div></details></li>'
        )

    def fallbacks(self) -> Iterator[str]:
        groups = overview.fallbacks(self.plan.fallbacks)
        for group in groups[:_MOST_REASONS]:
            kind, _, text = group.reason
            follows = not any(node.causes for node in group.nodes)
            colour = "collective" if kind == "collective" else "" if follows else "pytorch"
            yield (
                f'<div class="entry"><div class="head">'
                f'<span class="tag {colour}">{escape(overview.label(kind))}'
                f'</span><span class="title">{escape(text)}</span>{self.link(text, group.nodes)}</div>'
            )
            places = group.places() if kind != "no_compute" else []
            for place in places[:_MOST_PLACES]:
                where = f" in {place.modules}" if place.modules else ""
                yield _place(place.source, place.code, f"{place.ops}{where}")
            if places[_MOST_PLACES:]:
                yield f'<p class="note">and {count(len(places) - _MOST_PLACES, "more source line")}</p>'
            yield "</div>"
        if rest := groups[_MOST_REASONS:]:
            nodes = [node for group in rest for node in group.nodes]
            link = self.link("Other reasons", nodes)
            yield f'<p class="note">and {count(len(rest), "more reason")}: {link}</p>'

    def repairs(self) -> Iterator[str]:
        repairs = overview.repairs(self.plan)
        for kind, subject, text, nodes in repairs[:_MOST_REASONS]:
            yield (
                f'<div class="entry"><div class="head"><span class="tag {kind}">{kind}</span>'
                '<span class="title">'
                f"<code>{escape(subject)}</code></span>{self.link(f'{subject}, {kind}', nodes)}</div>"
                f'<p class="note">{escape(text)}</p>'
            )
            if nodes and (nodes[0].source or nodes[0].module):
                modules = wording.listing(wording.module_patterns(node.module for node in nodes), 2)
                yield _place(nodes[0].source, nodes[0].code, modules and f"in {modules}")
            yield "</div>"
        if rest := repairs[_MOST_REASONS:]:
            yield f'<p class="note">and {len(rest):,} more: search for "healed" or "recovered"</p>'

    def sweep(self) -> Iterator[str]:
        sweep, current = self.advice.sweep, self.plan.settings.min_block_size
        if not (sweep and self.plan.fallbacks):
            return
        most = max(then.engines for _, then in sweep) or 1
        yield "<table><tr><th>Value<th>Engines<th>Ops<th>FLOPs<th>Engine I/O</tr>"
        for sizes, then in sweep:
            values = ", ".join(f"<b>{n} (now)</b>" if n == current else str(n) for n in sizes)
            yield (
                f'<tr title="{escape(then.caveat)}"><td>{values}<td><span class="bar" style="width:'
                f'{90 * then.engines / most:.0f}px"></span>{"about " * bool(then.doubt)}{then.engines:,}'
                f"<td>{escape(share(then.op_coverage))}<td>{escape(share(then.flop_coverage))}"
                f"<td>{size(then.engine_io_bytes)}</tr>"
            )
        yield (
            '</table><p class="note">Set it with <code>min_block_size=N</code> or '
            "<code>--min-block-size N</code>.</p>"
        )

    def data(self) -> str:
        """Every node, as columns of gzipped JSON. Being base64, no name in it can end its element."""
        plan, home = self.plan, overview.homes(self.plan)
        nodes = plan.nodes
        marks: dict[str, list[str]] = {}
        for repair in overview.repairs(plan):
            for node in repair.nodes:
                marks.setdefault(node.name, []).append(f"{repair.kind}: {repair.subject}, {repair.text}")

        def why(node: PlanNode) -> list[str]:
            texts = [cause.text for cause in dict.fromkeys([node.reason, *node.causes]) if cause]
            return texts + marks.get(node.name, [])

        data = {
            "names": [wording.clean(node.name) for node in nodes],
            "homes": [home.get(node.name, -1) for node in nodes],
            "computes": [int(node.role == COMPUTE) for node in nodes],
            "op": _column(node.op for node in nodes),
            "type": _column(map(wording.value_type, nodes)),
            "module": _column(node.module for node in nodes),
            "class": _column(node.module_class.rpartition(".")[2] for node in nodes),
            "source": _column(
                node.source and f"{node.source}: {node.code}".removesuffix(": ") for node in nodes
            ),
            "why": _column("; ".join(why(node)) for node in nodes),
            "segments": [
                [segment.name, work.kind, work.ops, wording.flops(work.flops) if work.flops else ""]
                + [[self.row[name] for name in names] for names in (segment.inputs, segment.outputs)]
                + [
                    size(sum(plan.node(n).nbytes for n in names))
                    for names in (segment.inputs, segment.outputs)
                ]
                for segment, work in zip(plan.segments, self.work)
            ],
            "lists": self.lists,
        }
        packed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)
        return base64.b64encode(packed).decode()


def _column(texts: Iterable[str]) -> dict[str, Any]:
    """Each distinct text once, and for each node the position of its own."""
    codes: dict[Hashable, int] = {}
    rows = [codes.setdefault(text, len(codes)) for text in texts]
    return {"texts": [wording.clean(str(text)) for text in codes], "rows": rows}
