"""What a Plan records beside its placement: repairs, checks, writes in place, CPU work, profiles and bodies."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trtsplit.partitioners.placement.table import COMPUTE, PLACED
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import PlanNode, Profile
from trtsplit.tools import wording
from trtsplit.tools.whole import flatten, parts_of
from trtsplit.tools.wording import count

_AFTER = {
    "lowering": "after the lowering pass failed",
    "values": "because the converter's network computed other values than eager",
    "bystander": "with a segment that kept failing",
}


class Note(NamedTuple):
    """One fact about ``nodes``. ``tag`` is a word or two that the search and ``explain`` take."""

    tag: str
    subject: str
    text: str
    nodes: list[PlanNode]


class Topic(NamedTuple):
    name: str
    title: str
    notes: list[Note]
    #: Sentences that hold for the whole Plan.
    remarks: tuple[str, ...] = ()


def topics(plan: Plan) -> list[Topic]:
    """The topics on which ``plan`` has something to say. Their nodes are those of the flat Plan."""
    flat = flatten(plan)
    found = [
        Topic("repairs", "Healed and recovered", list(_repairs(flat))),
        Topic("checks", "Checked against eager", list(_unchecked(flat)), _checked(flat)),
        Topic("in-place", "Updated in place", list(_in_place(flat))),
        Topic("on-cpu", "Kept on the CPU beside a GPU", list(_on_cpu(flat))),
        Topic("profiles", "Shapes that the engines take", list(profiles(flat, flat.profiles))),
        Topic("bodies", "Control flow", list(_bodies(plan, flat)), plan.assumptions),
    ]
    return [topic for topic in found if topic.notes or topic.remarks]


def wrong_calls(flat: Plan) -> int:
    """How many calls were caught being converted wrongly."""
    return sum(len(entry.nodes) for entry in flat.recovered if entry.stage == "values")


def unchecked_calls(flat: Plan) -> int:
    return sum(len(entry.nodes) for entry in flat.unchecked)


def _known(flat: Plan, names: Iterable[str]) -> list[PlanNode]:
    nodes = []
    for name in dict.fromkeys(names):
        with contextlib.suppress(KeyError):
            nodes.append(flat.node(name))
    return nodes


def _repairs(flat: Plan) -> Iterator[Note]:
    """Wrong conversions come first: they are what a reader must not miss."""
    made = {entry.node: entry.nodes for entry in flat.healed}
    recovered = []
    for stage, subject, error, action, names in flat.recovered:
        outcome = {"healed": "rewritten", "pytorch": "left in PyTorch"}.get(action, action)
        calls = f"{count(len(names), 'call')} " if names else ""
        text = f"{calls}{outcome} {_AFTER.get(stage, f'after the {stage} failed')}: {error}"
        nodes = _known(flat, (name for old in names for name in made.get(old, [old])))
        tag = "wrong values" if stage == "values" else "recovered"
        recovered.append(Note(tag, wording.short_op(subject), text, nodes))
    yield from (note for note in recovered if note.tag != "recovered")
    by_rule = defaultdict(list)
    for entry in flat.healed:
        by_rule[entry.op, entry.rule].append(entry.nodes)
    for (op, rule), rewrites in by_rule.items():
        text = f"{count(len(rewrites), 'call')} rewritten by the rule {rule}"
        yield Note(
            "healed", wording.short_op(op), text, _known(flat, (n for names in rewrites for n in names))
        )
    yield from (note for note in recovered if note.tag == "recovered")


def _checked(flat: Plan) -> tuple[str, ...]:
    if not (flat.checked and flat.engines):
        return ()
    but = f", but for {count(left, 'call')}" if (left := unchecked_calls(flat)) else ""
    return (
        f"The network of each distinct call in an engine was evaluated on the CPU and matched eager{but}. "
        "That checks the converters, not TensorRT's kernels.",
    )


def _unchecked(flat: Plan) -> Iterator[Note]:
    for op, why, names in flat.unchecked:
        text = f"{count(len(names), 'call')} not compared with eager: {why}"
        yield Note("unchecked", wording.short_op(op), text, _known(flat, names))


def _in_place(flat: Plan) -> Iterator[Note]:
    """Targets that differ only in their numbers, like the caches of all layers, share a note."""
    alike = defaultdict(list)
    for entry in flat.in_place:
        alike[re.sub(r"\d+", "", entry.target)].append(entry)
    for entries in alike.values():
        written = wording.size(sum(entry.nbytes for entry in entries))
        text = f"{count(len(entries), 'write')} of {written} in all, with no copy of the whole tensor"
        targets = wording.listing(wording.module_patterns(entry.target for entry in entries))
        yield Note("in place", targets, text, _known(flat, (entry.node for entry in entries)))


def _on_cpu(flat: Plan) -> Iterator[Note]:
    kept = flat.on_cpu
    for op in kept.ops:
        nodes = [node for node in flat.nodes if node.op == op]
        text = "follows a move to the CPU, so it runs there unless it has a CUDA kernel"
        yield Note("on CPU", wording.short_op(op), text, nodes)
    if kept.weights:
        paths = wording.listing(wording.module_patterns(kept.weights))
        yield Note("on CPU", paths, f"{count(len(kept.weights), 'constant')} not moved to the GPU", [])
    for side, positions, text in (("input", kept.inputs, "taken"), ("output", kept.outputs, "returned")):
        if positions:
            subject = wording.listing(f"{side} {position}" for position in positions)
            yield Note(
                "on CPU", subject, f"{text} on the CPU; positions count the flattened {side}s from 0", []
            )


def shapes(profile: Profile) -> str:
    """Like "[2, 1..256], tuned for [2, 16]"."""
    spans = ", ".join(str(a) if a == b else f"{a}..{b}" for a, b in zip(profile.least, profile.most))
    tuned = f", tuned for {list(profile.optimal)}" * (profile.least != profile.most)
    return f"[{spans}]{tuned}"


def profiles(flat: Plan, entries: Iterable[Profile]) -> Iterator[Note]:
    alike = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.number):
        alike[entry.number, shapes(entry)].append(entry)
    for (number, text), found in alike.items():
        names = [entry.input for entry in found]
        where = f"{wording.listing(names, 2)}, in {wording.listing((entry.segment for entry in found), 2)}"
        yield Note(f"profile {number}", text, where, _known(flat, names))


def _bodies(plan: Plan, flat: Plan) -> Iterator[Note]:
    for prefix, body, runs, first_row, holder in parts_of(plan)[1:]:
        nodes = [node for node in flat.nodes[first_row : first_row + len(body.nodes)] if node.role in PLACED]
        left = sum(node.role == COMPUTE and bool(node.reason) for node in nodes)
        text = "inside the engine that runs it"
        if not body.inlined:
            text = f"run from PyTorch, with {count(len(body.engines), 'engine')} and {count(left, 'op')} in PyTorch"
        times = f"; counted {runs:,} times" * (runs != 1)
        yield Note("body", prefix[:-1], text + times, [flat.nodes[holder], *nodes])
