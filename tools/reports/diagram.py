"""The segments as a picture: SVG with repeats folded, DOT, and a networkx graph."""

from __future__ import annotations

import html
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from trtsplit.partitioners.placement.table import COMPUTE
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import PlanNode
from trtsplit.tools import wording
from trtsplit.tools.reports import overview
from trtsplit.tools.reports.overview import INPUTS, Run, Work

if TYPE_CHECKING:
    import networkx

MAX_ROWS = 240
MAX_ARCS = 300

_NAMES = {"engine": "TensorRT", "pytorch": "PyTorch", "collective": "Collective"}
# The page's style sheet overrides these by class, for its dark theme.
_FILLS = {"engine": "#0b7f72", "pytorch": "#c8530e", "collective": "#7048c8", "rest": "#5f6b7a"}
_INK, _MUTED, _LINE = "#1a2230", "#5f6b7a", "#9aa6b5"
_SANS = "system-ui, 'Segoe UI', Roboto, Helvetica, Arial, sans-serif"
_MONO = "ui-monospace, Menlo, Consolas, 'Liberation Mono', monospace"

_WIDTH, _LEFT, _SPINE, _LABEL = 660, 66, 88, 286
_NARROWEST, _WIDEST, _HEIGHT, _GAP, _PAD = 120, 206, 28, 19, 9
_COLUMNS = 44


def escape(text: str) -> str:
    return html.escape(wording.clean(text))


class Row(NamedTuple):
    """One box: a segment, one segment of each repeat in ``run``, or all that didn't fit."""

    kind: str
    members: range
    run: Run


def rows_of(work: Sequence[Work]) -> list[Row]:
    rows: list[Row] = []
    for run in overview.fold(work):
        if len(rows) + run.period > MAX_ROWS:
            return [*rows, Row("rest", range(run.start, len(work)), Run(run.start, 1, 1))]
        end = run.start + run.period * run.times
        rows += [
            Row(work[i].kind, range(i, end, run.period), run) for i in range(run.start, end)[: run.period]
        ]
    return rows


def _text(x: float, y: float, text: str, style: str, font: str = _SANS, more: str = "") -> str:
    fill, size = {"ink": (_INK, 12), "muted": (_MUTED, 11), "on": ("#fff", 12)}[style]
    family = f' font-family="{font}"' if font != _SANS else ""
    where = f'x="{x:g}" y="{y:g}"'
    return (
        f'<text class="{style}" {where} fill="{fill}" font-size="{size}"{family}{more}>{escape(text)}</text>'
    )


class _Drawing:
    """Rows run down the page, so no two labels can meet. Values that skip a row arc around the left."""

    def __init__(self, plan: Plan, work: Sequence[Work]) -> None:
        self.plan, self.work, self.rows = plan, work, rows_of(work)
        self.by_flops = any(w.flops for w in work)
        modules = {node.module for w in work for node in w.nodes if node.module}
        steps = zip(*(re.sub(r"\.\d.*", "", module).split(".")[:-1] for module in modules))
        self.root = len(list(takewhile(lambda names: len(set(names)) == 1, steps)))  # shared, so not shown
        # The top of each row; the inputs' is first and the outputs' last.
        self.tops, y = [6.0], 6.0 + _HEIGHT + _GAP
        for row in self.rows:
            folded, first = row.run.times > 1, row.members[0] - row.run.start
            y += _PAD * (folded and first == 0)
            self.tops.append(y)
            y += _HEIGHT + _GAP + _PAD * (folded and first == row.run.period - 1)
        self.tops.append(y)
        self.height = y + _HEIGHT + 6

    def parts(self) -> Iterator[str]:
        for row, top in zip(self.rows, self.tops[1:]):
            if row.run.times > 1 and row.members[0] == row.run.start:
                yield self.frame(row.run, top)
        yield from self.edges()
        yield self.end("Inputs", self.tops[0], [n for n in self.plan.nodes if n.role == "input"])
        returned = [name for node in self.plan.nodes if node.role == "output" for name in node.inputs]
        yield self.end("Outputs", self.tops[-1], [self.plan.node(name) for name in returned])
        weights = [0 if row.kind == "rest" else self.mean(row, self.by_flops) for row in self.rows]
        for row, top, weight in zip(self.rows, self.tops[1:], weights):
            yield self.box(row, top, _NARROWEST + (_WIDEST - _NARROWEST) * weight / (max(weights) or 1))

    def mean(self, row: Row, flops: bool) -> float:
        return sum(self.work[i].flops if flops else self.work[i].ops for i in row.members) / len(row.members)

    def frame(self, run: Run, top: float) -> str:
        height = run.period * (_HEIGHT + _GAP) - _GAP + 2 * _PAD
        bold = ' text-anchor="end" font-weight="700" style="font-size:15px"'
        return (
            f'<rect class="fold" x="{_LEFT - 8}" y="{top - _PAD:g}" width="{_WIDTH - _LEFT + 6}" '
            f'height="{height}" rx="10" fill="#f2f5f9" stroke="{_LINE}" stroke-dasharray="4 3"/>'
            + _text(_WIDTH - 12, top - _PAD + height / 2 + 5, f"× {run.times:,}", "ink", more=bold)
        )

    def edges(self) -> Iterator[str]:
        place = {i: n for n, row in enumerate(self.rows, 1) for i in row.members}
        place |= {INPUTS: 0, len(self.work): len(self.rows) + 1}
        found = defaultdict(list)
        for (source, target), values in overview.crossings(self.plan).items():
            # Of the values that go on to a later repeat, only those for the next segment are drawn.
            a, b = place[source], place[target]
            if a < b or (a > b and target == source + 1):
                found[a, b].append(sum(value.nbytes for value in values))
        means = {pair: sum(sizes) / len(sizes) for pair, sizes in found.items()}
        most = max(means.values(), default=0) or 1
        arcs = sorted((pair for pair in means if pair[1] != pair[0] + 1), key=lambda pair: -means[pair])
        for a, b in [*arcs[:MAX_ARCS], *(pair for pair in means if pair[1] == pair[0] + 1)]:
            weight, times, text = math.sqrt(means[a, b] / most), len(found[a, b]), wording.size(means[a, b])
            if b == a + 1:
                path, width = f"M{_SPINE} {self.tops[a] + _HEIGHT:g}V{self.tops[b]:g}", 1.5 + 14 * weight
                padded = a < len(self.rows) and self.rows[a].run.times > 1
                padded = padded and self.rows[a].members[0] == self.rows[a].run.start
                yield _text(_SPINE + 14, self.tops[b] - 5.5 - _PAD * padded, text, "muted")
            else:
                reach = _LEFT - min(10 + 17 * math.sqrt(abs(b - a) + 0.5), 78)
                start, stop = self.tops[a] + _HEIGHT - 8, self.tops[b] + 8
                if a > b:
                    reach, start, stop = _LEFT - 16, self.tops[a] + _HEIGHT / 2, self.tops[b] + _HEIGHT / 2
                path = f"M{_LEFT} {start:g}C{reach:.0f} {start:g} {reach:.0f} {stop:g} {_LEFT} {stop:g}"
                width = 1 + 6 * weight
            note = f" on average, {times:,} times" if times > 1 else ""
            yield (
                f'<path class="edge" d="{path}" fill="none" stroke="{_LINE}" stroke-width="{width:.1f}" '
                f'stroke-opacity="{0.9 if b == a + 1 else 0.5}"><title>{text}{note}</title></path>'
            )

    def end(self, name: str, top: float, values: list[PlanNode]) -> str:
        types = wording.fit(wording.listing(map(wording.value_type, values), 2), _COLUMNS + 6)
        return (
            f'<rect class="end" x="{_LEFT}" y="{top:g}" width="{_NARROWEST}" height="{_HEIGHT}" rx="14" '
            f'fill="#fff" stroke="{_LINE}"/>'
            + _text(_LEFT + 14, top + 18, name, "ink")
            + _text(_LABEL, top + 18, types, "muted", _MONO)
        )

    def box(self, row: Row, top: float, width: float) -> str:
        members, many = row.members, len(row.members) > 1
        if row.kind == "rest":
            name, what = "The rest", f"{wording.count(len(members), 'more segment')} with no room here"
            detail = wording.count(sum(self.work[i].kind == "engine" for i in members), "engine")
        else:
            name = _NAMES[row.kind] + ("" if many or members[0] > 999 else f" {members[0]}")
            what, detail = self.labels(row)
        names = wording.listing(self.plan.segments[i].name for i in members)
        return (
            f'<g class="segment" tabindex="0" role="button" aria-label="{escape(f"{names}: {what}")}" '
            f'data-segments="{members.start} {members.stop} {members.step}"><title>{names}</title>'
            f'<rect class="hit" x="{_LEFT - 3}" y="{top - 3:g}" width="{_WIDTH - _LEFT - 56}" '
            f'height="{_HEIGHT + 6}" rx="8" fill="none"/>'
            f'<rect class="{row.kind}" x="{_LEFT}" y="{top:g}" width="{width:.0f}" height="{_HEIGHT}" rx="6" '
            f'fill="{_FILLS[row.kind]}"/>'
            + _text(_LEFT + 10, top + 18, name, "on", more=' font-weight="600"')
            + _text(_LABEL, top + 11, wording.fit(what, _COLUMNS - 2), "ink", _MONO)
            + _text(_LABEL, top + 25, wording.fit(detail, _COLUMNS + 2), "muted", _MONO)
            + "</g>"
        )

    def labels(self, row: Row) -> tuple[str, str]:
        first, last = self.work[row.members[0]], self.work[row.members[-1]]
        detail = wording.count(first.ops, "op")
        if row.kind == "engine":
            flops = self.mean(row, True)
            detail += (f" · {wording.flops(flops)}" if flops else "") + (" each" if first is not last else "")
            return self.span(first, last), detail
        nodes = overview.culprits(first.nodes)
        if nodes[0].reason:
            detail += f" · {overview.label(nodes[0].reason.kind)}"
        if nodes[0].source:
            file = nodes[0].source.replace("\\", "/").rpartition("/")[2]
            room = _COLUMNS - 1 - len(detail)
            detail += f" · {file if len(file) <= room else '…' + file[1 - max(room, 8) :]}"
        return wording.listing((wording.short_op(node.op) for node in nodes), 2), detail

    def span(self, first: Work, last: Work) -> str:
        """The modules that an engine starts and ends in, or else its commonest ops."""
        paths = [node.module for node in (*first.nodes, *last.nodes) if node.module and node.role == COMPUTE]
        if not paths:
            ops = Counter(wording.short_op(node.op) for node in first.nodes if node.role == COMPUTE)
            return ", ".join(op.removeprefix("aten.") for op, _ in ops.most_common(3))
        ends = [path.split(".")[self.root :] for path in dict.fromkeys((paths[0], paths[-1]))]
        while len(text := " → ".join(map(".".join, ends))) > _COLUMNS - 2:
            longest = max(
                (end for end in ends if len(end) > 1), key=lambda end: len(".".join(end)), default=[]
            )
            if not longest:
                break
            longest.pop()
        return text


def draw(plan: Plan, work: Sequence[Work]) -> str:
    drawing = _Drawing(plan, work)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {drawing.height:g}" '
            f'width="{_WIDTH}" height="{drawing.height:g}" font-family="{_SANS}">',
            '<rect class="paper" width="100%" height="100%" fill="#fff"/>',
            *drawing.parts(),
            "</svg>\n",
        ]
    )


def to_svg(plan: Plan) -> str:
    return draw(plan, [overview.work_of(plan, segment) for segment in plan.segments])


def to_networkx(plan: Plan) -> networkx.DiGraph:
    import networkx

    graph, names = networkx.DiGraph(), [segment.name for segment in plan.segments]
    for segment in plan.segments:
        work = overview.work_of(plan, segment)
        graph.add_node(
            segment.name,
            engine=segment.engine,
            kind=work.kind,
            ops=work.ops,
            flops=work.flops,
            nodes=segment.nodes,
        )
    for (a, b), values in overview.crossings(plan).items():
        if a != INPUTS and b < len(names):
            nbytes = sum(value.nbytes for value in values)
            graph.add_edge(names[a], names[b], bytes=nbytes, values=tuple(value.name for value in values))
    return graph


def _quoted(*lines: str) -> str:
    """A DOT label. Graphviz reads backslash escapes and HTML entities even inside quotes."""
    escaped = (
        wording.fit(x, 72).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in lines
    )
    return '"' + "\\n".join(filter(None, escaped)) + '"'


def to_dot(plan: Plan) -> str:
    """Every segment, with nothing folded."""
    lines = [
        "digraph plan {",
        '  node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=11, fillcolor=white];',
        f'  edge [fontname=Helvetica, fontsize=10, color="{_LINE}"];',
        "  inputs; outputs;",
    ]
    for segment in plan.segments:
        work = overview.work_of(plan, segment)
        nodes = work.nodes if segment.engine else overview.culprits(work.nodes)
        label = _quoted(
            f"{segment.name} ({_NAMES[work.kind]})",
            wording.count(work.ops, "op") + (f", {wording.flops(work.flops)}" if work.flops else ""),
            "" if segment.engine else wording.listing((wording.short_op(node.op) for node in nodes), 2),
            wording.listing(wording.module_patterns(node.module for node in nodes), 1),
        )
        lines.append(f'  {segment.name} [label={label}, fillcolor="{_FILLS[work.kind]}", fontcolor=white];')
    names = [*(segment.name for segment in plan.segments), "outputs", "inputs"]  # INPUTS is -1
    sizes = {pair: sum(value.nbytes for value in values) for pair, values in overview.crossings(plan).items()}
    most = max(sizes.values(), default=0) or 1
    for (a, b), nbytes in sizes.items():
        width = 1 + 4 * math.sqrt(nbytes / most)
        lines.append(f'  {names[a]} -> {names[b]} [label=" {wording.size(nbytes)}", penwidth={width:.1f}];')
    return "\n".join([*lines, "}\n"])
