"""The segments as a picture: SVG, with repeats folded."""

from __future__ import annotations

import html
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from trtsplit.partitioners.placement.table import COMPUTE
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import PlanNode
from trtsplit.tools import wording
from trtsplit.tools.reports import overview
from trtsplit.tools.reports.overview import INPUTS, Run, Work
from trtsplit.tools.whole import Part, flatten, parts_of

MAX_ROWS = 240
MAX_ARCS = 300

# The page's style sheet overrides these by class, for its dark theme.
FILLS = {"engine": "#0b7f72", "pytorch": "#c8530e", "collective": "#7048c8", "rest": "#5f6b7a"}
_INK, _MUTED, LINE = "#1a2230", "#5f6b7a", "#9aa6b5"
_SANS = "system-ui, 'Segoe UI', Roboto, Helvetica, Arial, sans-serif"
_MONO = "ui-monospace, Menlo, Consolas, 'Liberation Mono', monospace"

_NARROWEST, _WIDEST, _HEIGHT, _GAP, _PAD = 120, 206, 28, 19, 9


class Layout(NamedTuple):
    """Where a row's parts go, in pixels."""

    width: int
    left: int  # of a box
    spine: int
    label: int  # of the two lines of text
    drop: int  # how far those are below the top of their box
    size: int  # of the first line's letters
    columns: int


WIDE = Layout(width=660, left=66, spine=88, label=286, drop=0, size=12, columns=42)
#: For a phone: the text goes under its box.
NARROW = Layout(width=346, left=30, spine=40, label=52, drop=31, size=11, columns=42)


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


def _text(x: float, y: float, text: str, style: str, font: str = _SANS, more: str = "", size: int = 0) -> str:
    fill, usual = {"ink": (_INK, 12), "muted": (_MUTED, 11), "on": ("#fff", 12)}[style]
    size = size or usual
    family = f' font-family="{font}"' if font != _SANS else ""
    where = f'x="{x:g}" y="{y:g}"'
    return (
        f'<text class="{style}" {where} fill="{fill}" font-size="{size}"{family}{more}>{escape(text)}</text>'
    )


class Drawing:
    """One graph's segments. Rows run down the page, so no two labels can meet, and values that skip a row arc
    around the left. ``work`` has an entry for each segment."""

    def __init__(self, plan: Plan, work: Sequence[Work]) -> None:
        self.plan, self.work, self.rows = plan, work, rows_of(work)
        self.by_flops = any(w.flops for w in work)
        modules = {node.module for w in work for node in w.nodes if node.module}
        steps = zip(*(re.sub(r"\.\d.*", "", module).split(".")[:-1] for module in modules))
        self.root = len(list(takewhile(lambda names: len(set(names)) == 1, steps)))  # shared, so not shown
        self.flows = self._flows()

    def svg(self, layout: Layout = WIDE) -> str:
        *tops, height = self.tops(layout)
        return _svg(layout.width, height, self.parts(layout, tops))

    def tops(self, layout: Layout) -> list[float]:
        """The top of the inputs, of each row and of the outputs; then the bottom of the drawing."""
        tops, y = [6.0], 6.0 + _HEIGHT + layout.drop // 2 + _GAP
        for row in self.rows:
            folded, first = row.run.times > 1, row.members[0] - row.run.start
            y += _PAD * (folded and first == 0)
            tops.append(y)
            y += _HEIGHT + layout.drop + _GAP + _PAD * (folded and first == row.run.period - 1)
        return [*tops, y, y + _HEIGHT + layout.drop // 2 + 6]

    def parts(self, layout: Layout, tops: list[float]) -> Iterator[str]:
        for row, top in zip(self.rows, tops[1:]):
            if row.run.times > 1 and row.members[0] == row.run.start:
                yield self.frame(layout, row.run, top)
        yield from self.edges(layout, tops)
        yield self.end(layout, "Inputs", tops[0], [n for n in self.plan.nodes if n.role == "input"])
        returned = [name for node in self.plan.nodes if node.role == "output" for name in node.inputs]
        yield self.end(layout, "Outputs", tops[-1], [self.plan.node(name) for name in returned])
        weights = [0 if row.kind == "rest" else self.mean(row, self.by_flops) for row in self.rows]
        for row, top, weight in zip(self.rows, tops[1:], weights):
            yield self.box(
                layout, row, top, _NARROWEST + (_WIDEST - _NARROWEST) * weight / (max(weights) or 1)
            )

    def mean(self, row: Row, flops: bool) -> float:
        return sum(self.work[i].flops if flops else self.work[i].ops for i in row.members) / len(row.members)

    def frame(self, layout: Layout, run: Run, top: float) -> str:
        height = run.period * (_HEIGHT + layout.drop + _GAP) - _GAP + 2 * _PAD
        y = top + 18 if layout.drop else top - _PAD + height / 2 + 5
        return (
            f'<rect class="fold" x="{layout.left - 8}" y="{top - _PAD:g}" width="{layout.width - layout.left + 6}" '
            f'height="{height}" rx="10" fill="#f2f5f9" stroke="{LINE}" stroke-dasharray="4 3"/>'
        ) + _text(
            layout.width - 12,
            y,
            f"× {run.times:,}",
            "ink",
            more=' text-anchor="end" font-weight="700"',
            size=15,
        )

    def _flows(self) -> dict[tuple[int, int], list[int]]:
        """For each pair of rows, the bytes that pass between their segments."""
        place = {i: n for n, row in enumerate(self.rows, 1) for i in row.members}
        place |= {INPUTS: 0, len(self.work): len(self.rows) + 1}
        found = defaultdict(list)
        for (source, target), values in overview.crossings(self.plan).items():
            # Of the values that go on to a later repeat, only those for the next segment are drawn.
            a, b = place[source], place[target]
            if a < b or (a > b and target == source + 1):
                found[a, b].append(sum(value.nbytes for value in values))
        return found

    def edges(self, layout: Layout, tops: list[float]) -> Iterator[str]:
        left, spine = layout.left, layout.spine
        means = {pair: sum(sizes) / len(sizes) for pair, sizes in self.flows.items()}
        most = max(means.values(), default=0) or 1
        arcs = sorted((pair for pair in means if pair[1] != pair[0] + 1), key=lambda pair: -means[pair])
        for a, b in [*arcs[:MAX_ARCS], *(pair for pair in means if pair[1] == pair[0] + 1)]:
            weight, text = math.sqrt(means[a, b] / most), wording.size(means[a, b])
            if b == a + 1:
                path, width = f"M{spine} {tops[a] + _HEIGHT:g}V{tops[b]:g}", 1.5 + 14 * weight
                padded = a < len(self.rows) and self.rows[a].run.times > 1
                padded = padded and self.rows[a].members[0] == self.rows[a].run.start
                arrow = "↓ " * bool(layout.drop)  # or it would read as a third line of the box's text
                yield _text(spine + 12, tops[b] - 5.5 - _PAD * padded, arrow + text, "muted")
            else:
                reach = min(10 + 17 * math.sqrt(abs(b - a) + 0.5), 78)
                start, stop = tops[a] + _HEIGHT - 8, tops[b] + 8
                if a > b:
                    reach, start, stop = 16, tops[a] + _HEIGHT / 2, tops[b] + _HEIGHT / 2
                x = left - reach * left / WIDE.left
                path, width = (
                    f"M{left} {start:g}C{x:.0f} {start:g} {x:.0f} {stop:g} {left} {stop:g}",
                    1 + 6 * weight,
                )
            note = f" on average, {times:,} times" if (times := len(self.flows[a, b])) > 1 else ""
            yield (
                f'<path class="edge" d="{path}" fill="none" stroke="{LINE}" stroke-width="{width:.1f}" '
                f'stroke-opacity="{0.9 if b == a + 1 else 0.5}"><title>{text}{note}</title></path>'
            )

    def end(self, layout: Layout, name: str, top: float, values: list[PlanNode]) -> str:
        types = _listed([wording.value_type(value) for value in values], layout.columns)
        return (
            f'<rect class="end" x="{layout.left}" y="{top:g}" width="{_NARROWEST}" height="{_HEIGHT}" rx="14" '
            f'fill="#fff" stroke="{LINE}"/>'
            + _text(layout.left + 14, top + 18, name, "ink")
            + _text(layout.label, top + (layout.drop + 10 if layout.drop else 18), types, "muted", _MONO)
        )

    def box(self, layout: Layout, row: Row, top: float, width: float) -> str:
        members, left, y = row.members, layout.left, top + layout.drop
        if row.kind == "rest":
            name, what = "The rest", f"{wording.count(len(members), 'more segment')} with no room here"
            detail = wording.count(sum(self.work[i].kind == "engine" for i in members), "engine")
        else:
            name = overview.box_name(self.plan.segments[members[0]], row.kind)
            if len(members) > 1:
                name += f", {members[1]}…" if members[1] < 100 and row.kind != "collective" else "…"
            what, detail = self.labels(row, layout.columns)
        names = wording.listing(self.plan.segments[i].name for i in members)
        clickable = layout.width - left - (3 if layout.drop else 56)  # up to a fold's count
        fold = f' data-fold="{row.run.start}"' * (row.run.times > 1)
        return (
            f'<g class="segment" tabindex="0" role="button" aria-label="{escape(f"{name}: {what}")}" '
            f'data-segments="{members.start} {members.stop} {members.step}"{fold}><title>{names}</title>'
            f'<rect class="hit" x="{left - 3}" y="{top - 3:g}" width="{clickable}" '
            f'height="{_HEIGHT + layout.drop + 6}" rx="8" fill="none"/>'
            f'<rect class="{row.kind}" x="{left}" y="{top:g}" width="{width:.0f}" height="{_HEIGHT}" rx="6" '
            f'fill="{FILLS[row.kind]}"/>'
            + _text(left + 8, top + 18, name, "on", more=' font-weight="600"', size=12 - (len(name) > 14))
            + _text(layout.label, y + 11, wording.fit(what, layout.columns), "ink", _MONO, size=layout.size)
            + _text(layout.label, y + 25, wording.fit(detail, layout.columns + 1), "muted", _MONO)
            + "</g>"
        )

    def labels(self, row: Row, columns: int) -> tuple[str, str]:
        """Two lines on the row's first segment, which stands for its repeats."""
        first = self.work[row.members[0]]
        detail = wording.count(first.ops, "op")
        if row.kind == "engine":
            flops = self.mean(row, True)
            detail += (f" · {wording.flops(flops)}" if flops else "") + " each" * (len(row.members) > 1)
            return self.span(first, columns), detail
        nodes = overview.culprits(first.nodes)
        if nodes[0].reason:
            detail = f"{detail} · " * bool(first.ops) + overview.label(nodes[0].reason.kind)
        file = nodes[0].source.replace("\\", "/").rpartition("/")[2]
        if file and (room := columns - 2 - len(detail)) > 8:
            detail += f" · {file if len(file) <= room else '…' + file[1 - room :]}"
        return _listed([wording.short_op(node.op) for node in nodes], columns), detail

    def span(self, work: Work, columns: int) -> str:
        """The modules that an engine starts and ends in, or else its commonest ops."""
        paths = [node.module for node in work.nodes if node.module and node.role == COMPUTE]
        if not paths:
            ops = Counter(wording.short_op(node.op) for node in work.nodes if node.role == COMPUTE)
            return _listed([op.removeprefix("aten.") for op, _ in ops.most_common()], columns, 3)
        ends = [path.split(".")[self.root :] for path in (paths[0], paths[-1])]
        while True:
            shared = len(list(takewhile(lambda names: names[0] == names[1], zip(ends[0][:-1], ends[1][:-1]))))
            shared -= bool(shared) and ends[0][shared].isdigit()  # a number stays with its list's name
            texts = [" → ".join(dict.fromkeys(".".join(end[cut:]) for end in ends)) for cut in (0, shared)]
            texts[1] = f"{'.'.join(ends[0][:shared])}: " * bool(shared) + texts[1]
            longest = max(ends, key=lambda end: (len(end) > 1, len(".".join(end))))
            if fitting := [text for text in texts if len(text) <= columns]:
                return fitting[0]
            if len(longest) < 2:
                return texts[0]
            longest.pop()


def _listed(names: list[str], columns: int, most: int = 2) -> str:
    """As many of ``names`` as fit."""
    texts = [wording.listing(names, shown) for shown in range(most, 0, -1)]
    return wording.fit(next((text for text in texts if len(text) <= columns), texts[-1]), columns)


def drawings(plan: Plan, flat: Plan, work: Sequence[Work]) -> Iterator[tuple[Part, Drawing]]:
    """One for the model's graph, and one for each body with segments. ``work`` is by segment of ``flat``."""
    by_name = {segment.name: found for segment, found in zip(flat.segments, work)}
    for part in parts_of(plan):
        if not part.plan.inlined or part.holder < 0:
            yield part, Drawing(part.plan, [by_name[part.prefix + s.name] for s in part.plan.segments])


def to_svg(plan: Plan) -> str:
    """The model's graph, and under it each body of control flow that has segments of its own."""
    flat = flatten(plan)
    found = list(drawings(plan, flat, [overview.work_of(flat, segment) for segment in flat.segments]))
    if len(found) == 1:
        return found[0][1].svg()
    pieces, y = [], 0.0
    for part, drawing in found:
        if part.prefix:
            pieces.append(_text(WIDE.left, y + 30, wording.fit(part.prefix[:-1], 80), "ink", _MONO))
            y += 38
        pieces.append(f'<g transform="translate(0 {y:g})">{drawing.svg()}</g>')
        y += drawing.tops(WIDE)[-1]
    return _svg(WIDE.width, y, pieces)


def _svg(width: int, height: float, parts: Iterable[str]) -> str:
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height:g}" '
        f'width="{width}" height="{height:g}" font-family="{_SANS}">'
    )
    return "\n".join(
        [start, '<rect class="paper" width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"]
    )
