"""The visualizer's page: one file that needs no network. Its summary reads with scripts off too."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from string import Template

from trtsplit.partitioners.placement.table import COMPUTE
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import PlanNode
from trtsplit.tools import heavy, wording
from trtsplit.tools.advice.fixes import snippet
from trtsplit.tools.advice.ranking import Advice, Suggestion, advise, effect, side_effects
from trtsplit.tools.reports import diagram, notes, overview, page_data
from trtsplit.tools.reports.diagram import escape
from trtsplit.tools.reports.overview import Work
from trtsplit.tools.reports.text import headline
from trtsplit.tools.whole import flatten, parts_of
from trtsplit.tools.wording import count, share, size

_STRIP_CELLS = 300
_MOST_REASONS, _MOST_PLACES = 40, 3
#: Joined into one module, in this order.
_SCRIPTS = ("page_base.js", "page_panel.js", "page_search.js", "page_tree.js", "page.js")


def to_html(plan: Plan, title: str = "", advice: Advice | None = None) -> str:
    page = _Page(plan, advice or advise(plan))
    files = resources.files(__package__)
    setup = [overview.partitioner(plan), *overview.changed_settings(plan)]
    return Template(files.joinpath("page.html").read_text("utf-8")).substitute(
        style=files.joinpath("page.css").read_text("utf-8"),
        script="\n".join(files.joinpath(name).read_text("utf-8") for name in _SCRIPTS),
        title=escape(title or "Partition plan"),
        setup="".join(f"<li>{escape(text)}</li>" for text in setup),
        figures="".join(page.figures()),
        strip="".join(page.strip()),
        legend=page.legend(),
        segments=page.diagram_title(),
        diagram="".join(page.diagrams()),
        method=" <small>from partitioning again with each change made</small>"
        * bool(page.advice.suggestions),
        advice="".join(page.suggestions()),
        fallbacks=_card("fallbacks", "Left in PyTorch", page.fallbacks()),
        topics="".join(_card(topic.name, topic.title, page.topic(topic)) for topic in page.topics),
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


def _figure(name: str, markup: str, caption: str) -> str:
    return f'<div class="figure"><h2>{name}</h2><b>{markup}</b><p>{escape(caption)}</p></div>'


def _share_figure(name: str, fraction: float | None, caption: str) -> str:
    meter = "" if fraction is None else f'<span class="meter" style="--share:{fraction:.2%}"></span>'
    return _figure(name, escape(share(fraction)) + meter, caption)


def _place(source: str, code: str, note: str) -> str:
    line = f'<div class="source">{escape(source)}</div>' * bool(source)
    line += f'<div class="line">{escape(code)}</div>' * bool(code)
    return f'<div class="place">{line}<div class="note">{escape(note)}</div></div>'


class _Page:
    def __init__(self, plan: Plan, advice: Advice) -> None:
        self.whole, self.advice, self.topics = plan, advice, notes.topics(plan)
        self.plan = flat = flatten(plan)
        self.work: list[Work] = [overview.work_of(flat, segment) for segment in flat.segments]
        self.drawings = list(diagram.drawings(plan, flat, self.work))
        self.row = {node.name: row for row, node in enumerate(flat.nodes)}
        self.lists: list[tuple[str, list[int]]] = []

    def link(self, title: str, nodes: Sequence[PlanNode], text: str = "") -> str:
        """A button that lists ``nodes`` in the side panel."""
        if not nodes:
            return ""
        text = text or count(len(nodes), "node")
        self.lists.append((wording.clean(title), [self.row[node.name] for node in nodes]))
        return f'<button class="link" data-list="{len(self.lists) - 1}">{text}</button>'

    def figures(self) -> Iterator[str]:
        plan, now = self.plan, self.advice.now
        ops = sum(w.ops for w in self.work)
        bound = f" <small>lower bound {plan.min_engines:,}</small>" * bool(now.engines)
        yield _figure("Engines", f"{now.engines:,}{bound}", self.engines_caption())
        inside = (
            f"{ops - now.ops_left:,} of {count(ops, 'computing op')}" if ops else "there is no computing op"
        )
        yield _share_figure("Ops in TensorRT", now.op_coverage if ops else None, inside)
        left = sum(node.role == COMPUTE and not node.flops for node in plan.fallbacks)
        flops = f"of {wording.flops(sum(w.flops for w in self.work))}"
        flops += f"; {count(left, 'fallback op')} not counted" if left else " counted"
        known = now.flop_coverage is not None
        yield _share_figure(
            "FLOPs in TensorRT", now.flop_coverage, flops if known else heavy.why_unknown(plan)
        )
        values = count(sum(len(s.inputs) + len(s.outputs) for s in plan.engines), "value")
        proof = {True: ", proven least", False: ", not proven least", None: ""}[plan.proven]
        crossing = (
            f"{values} in and out, each call{proof}" if now.engines else "there is no engine to cross into"
        )
        yield _figure("Engine I/O", size(now.engine_io_bytes), crossing)
        wrong, unchecked = notes.wrong_calls(plan), notes.unchecked_calls(plan)
        if wrong or (plan.checked and now.engines):
            caption = f"{count(unchecked, 'call')} went unchecked" if unchecked else "no call went unchecked"
            yield _figure("Wrong conversions caught", f"{wrong:,}", caption * plan.checked)

    def engines_caption(self) -> str:
        plan, engines = self.plan, self.advice.now.engines
        if not engines:
            return "everything runs in PyTorch" if plan.segments else "the graph computes nothing"
        if not plan.fallbacks:
            return "the whole graph is one engine" if engines == 1 else "cut to fit max_engine_bytes"
        if engines > plan.min_engines:
            return f"{engines - plan.min_engines:,} above the bound for these fallbacks"
        return (
            "no plan with these fallbacks has fewer"
            if engines > 1
            else "it holds all that TensorRT was given"
        )

    def legend(self) -> str:
        kinds = {w.kind for w in self.work}
        keys = [f'<i class="{kind}"></i>{name}' for kind, name in overview.SIDES.items() if kind in kinds]
        return "".join(keys) + "<span>in run order, by op count</span>" * (len(self.work) > 1)

    def diagram_title(self) -> str:
        measure = "FLOPs" if any(w.flops for w in self.work) else "ops"
        hints = [f"wider box: more {measure}", "thicker line: more bytes"] * (len(self.work) > 1)
        hints += ["click a box for its nodes"] * bool(self.work)
        return f"{count(len(self.work), 'segment')} <small>{' · '.join(hints)}</small>"

    def diagrams(self) -> Iterator[str]:
        numbers = {part.prefix: number for number, part in enumerate(parts_of(self.whole))}
        for part, drawing in self.drawings:
            if part.prefix:
                times = f", counted {part.runs:,} times" * (part.runs != 1)
                yield f"<h3><code>{escape(part.prefix[:-1])}</code> <small>a body of control flow{times}</small></h3>"
            yield f'<div data-graph="{numbers[part.prefix]}">{drawing.svg()}</div>'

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
                f'<span class="{kind}" style="{style}" title="{escape(names)}: {count(ops, "op")}" '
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
            link = self.link(text, group.nodes, group.amount if kind == "collective" else "")
            yield (
                f'<div class="entry"><div class="head">'
                f'<span class="tag {colour}">{escape(overview.label(kind))}'
                f'</span><span class="title">{escape(text)}</span>{link}</div>'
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

    def topic(self, topic: notes.Topic) -> Iterator[str]:
        yield from (f'<p class="note remark">{escape(text)}</p>' for text in topic.remarks)
        for tag, subject, text, nodes in topic.notes[:_MOST_REASONS]:
            colour = {"wrong values": "wrong", "unchecked": "pytorch"}.get(tag, "noted")
            yield (
                f'<div class="entry"><div class="head"><span class="tag {colour}">{tag}</span>'
                f'<span class="title"><code>{escape(subject)}</code></span>'
                f'{self.link(f"{subject}, {tag}", nodes)}</div><p class="note">{escape(text)}</p>'
            )
            if nodes and (nodes[0].source or nodes[0].module) and topic.name != "profiles":
                modules = wording.listing(wording.module_patterns(node.module for node in nodes), 2)
                yield _place(nodes[0].source, nodes[0].code, modules and f"in {modules}")
            yield "</div>"
        if rest := topic.notes[_MOST_REASONS:]:
            link = self.link(topic.title, [node for note in rest for node in note.nodes])
            yield f'<p class="note">and {len(rest):,} more {link}</p>'

    def sweep(self) -> Iterator[str]:
        sweep, current = self.advice.sweep, self.plan.settings.min_block_size
        if not (sweep and self.plan.fallbacks):
            return
        most = max(then.engines for _, then in sweep) or 1
        yield "<table><tr><th>Value<th>Engines<th>Ops<th>FLOPs<th>Engine I/O</tr>"
        for sizes, then in sweep:
            values = ", ".join(f"<b>{n} (now)</b>" if n == current else str(n) for n in sizes)
            yield (
                f'<tr title="{escape(then.caveat)}"><td>{values}<td><span class="bar" style="--share:'
                f'{then.engines / most:.3f}"></span>{"about " * bool(then.doubt)}{then.engines:,}'
                f"<td>{escape(share(then.op_coverage))}<td>{escape(share(then.flop_coverage))}"
                f"<td>{size(then.engine_io_bytes)}</tr>"
            )
        yield (
            '</table><p class="note">Set it with <code>min_block_size=N</code> or '
            "<code>--min-block-size N</code>.</p>"
        )

    def data(self) -> str:
        return page_data.pack(
            page_data.node_data(self.plan, self.topics)
            | page_data.segment_data(self.plan, parts_of(self.whole), self.work, self.row)
            | {"lists": self.lists, "narrow": [drawing.svg(diagram.NARROW) for _, drawing in self.drawings]}
        )
