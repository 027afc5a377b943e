"""What to fix first: each change is ranked by placing the graph again with it made."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from trtsplit.partitioners.plan import Plan
from trtsplit.tools import wording
from trtsplit.tools.advice.fixes import Fix, find_fixes, settings_for
from trtsplit.tools.advice.whatif import Outcome, WhatIf, outcome_of

MAX_SUGGESTIONS = 8
BLOCK_SIZES = (1, 2, 3, 5, 10, 20, 50)
# The search is bounded by work, so that a Plan always gets the same advice.
_NODE_VISITS = 600_000
_FEWEST_TRIALS, _MOST_TRIALS = 16, 2_000
# The gain in coverage that is worth more engines or more engine I/O.
_WORTHWHILE, _WORTHWHILE_OPS = 0.05, 5

# A set of fixes is listed if it gains this many times what its parts gain apart.
_SYNERGY = 1.25

#: Plans the model itself with these settings changed. None if it can't or won't.
Replan = Callable[[Mapping[str, Any]], Plan | None]
Choice = frozenset[int]  # positions in the list of fixes


class Suggestion(NamedTuple):
    """Several ``fixes`` gain more together than the sum of what they gain apart."""

    fixes: tuple[Fix, ...]
    outcome: Outcome

    @property
    def title(self) -> str:
        first, *rest = [fix.title for fix in self.fixes]
        return wording.listing([first, *(title[0].lower() + title[1:] for title in rest)], 4)


class Advice(NamedTuple):
    now: Outcome
    suggestions: tuple[Suggestion, ...]
    #: With every fix made, if that beats every suggestion.
    everything: Outcome | None
    #: The values of ``min_block_size``, with neighbours that give the same result as one entry.
    sweep: tuple[tuple[tuple[int, ...], Outcome], ...]
    #: How many fixes the search had no room to try on their own.
    untried: int


def advise(plan: Plan, replan: Replan | None = None) -> Advice:
    """With ``replan``, a result that has a caveat and takes only settings is replaced by the real one."""
    what_if, now, fixes = WhatIf(plan), outcome_of(plan), find_fixes(plan)
    search = _Search(what_if, now, fixes)

    def settled(chosen: Sequence[Fix], outcome: Outcome | None = None) -> Outcome | None:
        if outcome is None or plan.partitioner != "fast":  # the search places with the fast one
            outcome = what_if.outcome(chosen)
        if outcome and outcome.caveat and replan and not any(fix.code for fix in chosen):
            real = replan(settings_for(plan, chosen))
            return outcome if real is None else outcome_of(real)
        return outcome

    def ranked(suggestions: list[Suggestion]) -> list[Suggestion]:
        useful = sorted((s for s in suggestions if _helps(now, s.outcome)), key=lambda s: _rank(now, s))
        crowding = [s for s in useful if len(s.fixes) > 1][MAX_SUGGESTIONS // 2 :]
        return [s for s in useful if s not in crowding][:MAX_SUGGESTIONS]

    found = ranked(search.run())
    found = [Suggestion(s.fixes, outcome) for s in found if (outcome := settled(*s))]
    sweep = _sweep(plan, now, settled)
    smaller = [(sizes[-1], outcome) for sizes, outcome in sweep if sizes[-1] < plan.settings.min_block_size]
    found += ranked([Suggestion((block_size_fix(n),), outcome) for n, outcome in reversed(smaller)])[:1]
    found = ranked(found)
    everything = settled(fixes, search.everything) if len(fixes) > 1 and found else None
    if everything and not all(_beats(everything, s.outcome) for s in found):
        everything = None
    return Advice(now, tuple(found), everything, sweep, search.untried)


def block_size_fix(size: int) -> Fix:
    return Fix("Set", f"min_block_size={size}", settings={"min_block_size": size})


def _sweep(
    plan: Plan, now: Outcome, settled: Callable[[Sequence[Fix]], Outcome | None]
) -> tuple[tuple[tuple[int, ...], Outcome], ...]:
    entries: list[tuple[tuple[int, ...], Outcome]] = []
    current = plan.settings.min_block_size
    for size in () if plan.settings.require_full_compilation else sorted({current, *BLOCK_SIZES}):
        outcome = now if size == current else settled([block_size_fix(size)])
        if outcome is None:
            continue
        if entries and _as_shown(entries[-1][1]) == _as_shown(outcome):
            entries[-1] = ((*entries[-1][0], size), outcome)
        else:
            entries.append(((size,), outcome))
        if size >= current and not outcome.engines:
            break
    return tuple(entries)


def _as_shown(outcome: Outcome) -> tuple[Any, ...]:
    return (*outcome._replace(engine_io_bytes=0, untested=False), wording.size(outcome.engine_io_bytes))


def _beats(new: Outcome, old: Outcome) -> bool:
    return new.ops_left < old.ops_left or (new.ops_left == old.ops_left and new.engines < old.engines)


def _helps(now: Outcome, then: Outcome) -> bool:
    """A little more coverage isn't worth more engines, or more engine I/O."""
    if 0 < then.engines < now.engines:
        return True
    if not now.engines or (then.engines == now.engines and then.engine_io_bytes <= now.engine_io_bytes):
        return _beats(then, now)
    if then.op_coverage - now.op_coverage >= _WORTHWHILE and now.ops_left - then.ops_left >= _WORTHWHILE_OPS:
        return True
    return (then.flop_coverage or 0) - (now.flop_coverage or 0) >= _WORTHWHILE


def _rank(now: Outcome, suggestion: Suggestion) -> tuple[float, ...]:
    """Fewest engines, then fewest changes, then most work in TensorRT. With no engine yet, most work."""
    then = suggestion.outcome
    work = (-(then.flop_coverage or 0), then.ops_left, then.engines, bool(then.doubt))
    return (then.engines, len(suggestion.fixes), *work) if now.engines else (*work, len(suggestion.fixes))


class _Search:
    """Tries each fix alone, then the sets of fixes that would empty a PyTorch segment, then pairs."""

    def __init__(self, what_if: WhatIf, now: Outcome, fixes: list[Fix]) -> None:
        self.what_if, self.now, self.fixes = what_if, now, fixes
        self.limit = min(max(_NODE_VISITS // max(len(what_if.flat.nodes), 1), _FEWEST_TRIALS), _MOST_TRIALS)
        self.tried: dict[Choice, Outcome | None] = {}
        self.everything: Outcome | None = None
        self.untried = 0

    def outcome(self, choice: Choice) -> Outcome | None:
        """None also when the search has no room left."""
        if choice not in self.tried and len(self.tried) < self.limit:
            self.tried[choice] = self.what_if.outcome([self.fixes[i] for i in sorted(choice)], fast=True)
        return self.tried.get(choice)

    def run(self) -> list[Suggestion]:
        if not self.fixes:
            return []
        blockers = self.blockers()
        weight: Counter[int] = Counter()
        for choice, segments in blockers.items():
            weight.update(dict.fromkeys(choice, segments * (2 if len(choice) == 1 else 1)))
        # A fix with no node of its own is a limit, which bears on every segment.
        order = sorted(range(len(self.fixes)), key=lambda i: (bool(self.fixes[i].lifts), -weight[i]))
        self.everything = self.outcome(frozenset(order))
        singles = order[: self.limit * 2 // 3]
        self.untried = len(order) - len(singles)
        kept = [choice for i in singles if self.outcome(choice := frozenset([i]))]
        for candidate in self.candidates(blockers, singles):
            if len(self.tried) >= self.limit:
                break
            choice = self.trimmed(candidate)
            if len(choice) > 1 and choice not in kept and self.needs_all(choice, kept):
                kept.append(choice)
        return [
            Suggestion(tuple(self.fixes[i] for i in sorted(choice)), outcome)
            for choice in kept
            if (outcome := self.tried[choice])
        ]

    def blockers(self) -> Counter[Choice]:
        """How many PyTorch segments each set of fixes would empty."""
        flat, by_node = self.what_if.flat, defaultdict(list)
        for i, fix in enumerate(self.fixes):
            for row in fix.lifts:
                by_node[flat.nodes[row].name].append(i)
        segments = (segment for segment in flat.segments if not segment.engine)
        return Counter(frozenset(i for name in s.nodes for i in by_node.get(name, ())) for s in segments)

    def candidates(self, blockers: Counter[Choice], singles: list[int]) -> Iterator[Choice]:
        yield from (choice for choice, _ in blockers.most_common() if len(choice) > 1)
        yield from map(frozenset, combinations(singles[:12], 2))
        if len(singles) <= 12:
            yield frozenset(singles)

    def gain(self, outcome: Outcome) -> tuple[int, int]:
        return self.now.engines - outcome.engines, self.now.ops_left - outcome.ops_left

    def trimmed(self, choice: Choice) -> Choice:
        """``choice`` without the fixes that it saves as many engines without, or else as many ops."""
        whole = self.outcome(choice)
        if whole is None:
            return frozenset()
        measure = 0 if self.gain(whole)[0] > 0 else 1
        for i in sorted(choice, reverse=True):
            part = self.outcome(choice - {i}) if len(choice) > 1 else None
            if part and self.gain(part)[measure] >= self.gain(whole)[measure]:
                choice -= {i}
        return choice

    def needs_all(self, choice: Choice, kept: list[Choice]) -> bool:
        """Whether ``choice`` gains clearly more than its parts that are known already add up to."""
        whole = self.tried[choice]
        parts, rest = [], choice
        for part in sorted((part for part in kept if part < choice), key=len, reverse=True):
            if part <= rest and (outcome := self.tried[part]):
                parts.append(self.gain(outcome))
                rest -= part
        if whole is None:
            return False
        measure = 0 if self.gain(whole)[0] > 0 else 1
        return self.gain(whole)[measure] > _SYNERGY * sum(max(gain[measure], 0) for gain in parts)


def effect(now: Outcome, then: Outcome) -> str:
    """Like "5 engines become 3"."""
    before, about = wording.count(now.engines, "engine"), "about " if then.doubt else ""
    if then.engines == now.engines:
        moved = now.ops_left - then.ops_left
        return f"still {about}{before}" + (f", {wording.count(moved, 'more op')}" if moved > 0 else "")
    return f"{before} become{'s' if now.engines == 1 else ''} {about}{then.engines:,}"


def side_effects(now: Outcome, then: Outcome) -> str:
    """The other figures that change."""
    figures = [
        ("ops", wording.share(now.op_coverage), wording.share(then.op_coverage)),
        ("FLOPs", wording.share(now.flop_coverage), wording.share(then.flop_coverage)),
        ("engine I/O", wording.size(now.engine_io_bytes), wording.size(then.engine_io_bytes)),
    ]
    return ", ".join(f"{name} {old} to {new}" for name, old, new in figures if old != new)
