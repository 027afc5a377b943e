"""What a user can change about each cause, with the setting or the code that does it."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import CONVERTIBLE, FORCED, Cause, Kind
from trtsplit.partitioners.plan import Plan
from trtsplit.tools import wording
from trtsplit.tools.whole import flatten, parts_of

# Kinds that only a change to the model removes: the change's title, and how it is usually made.
_EDITS: dict[Kind, tuple[str, str]] = {
    "dtype": ("Stop computing in", "Use a dtype that TensorRT has: float32, float16, int32, int64 or bool."),
    "rank": ("Lower the rank of the tensors", "Merge neighbouring dimensions with reshape or flatten."),
    "layout": ("Use dense tensors, not", "Call to_dense() ahead of time."),
    "unbounded_size": ("Bound the data-dependent sizes", "Add torch._check(size <= LIMIT) after the op."),
    "device": ("Keep the work on one device", "Drop the .cpu() or .to(device)."),
    "scalar": ("Keep values as tensors", "Drop the .item(), int() or float()."),
    "random": ("Take out the random op", "Call model.eval(), or pass the noise in as an input."),
    "side_effect": ("Take out the call of", "Move it out of forward()."),
    "higher_order": ("Unroll the control flow of", "Use a plain loop, or torch.where on both branches."),
}
#: The kinds that keep a node in PyTorch whatever else is fixed.
LASTING: frozenset[Kind] = frozenset(("collective", "write", "mode", "alias"))

_CONVERTER = """\
@trtsplit.register_converter("{op}")
def convert_{word}(ctx, target, args, kwargs, name):
    raise NotImplementedError  # add layers to ctx.net"""


@dataclass(frozen=True, eq=False)
class Fix:
    """One change. Its title is ``action`` followed by ``subject``, which is a name in the user's code."""

    action: str
    subject: str = ""
    #: By row of the flat Plan, the causes that it does away with.
    lifts: Mapping[int, frozenset[Cause]] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: A setting that is a list, and the entries to take out of it.
    drops: tuple[str, tuple[str, ...]] | None = None
    code: str = ""
    #: Why the Plan alone can't tell its result for sure.
    doubt: str = ""

    @property
    def title(self) -> str:
        return f"{self.action} {self.subject}".rstrip()


def find_fixes(plan: Plan) -> list[Fix]:
    """Every change that might move a node, in graph order. Collectives and writes have none."""
    found: dict[tuple[Kind, str], dict[int, set[Cause]]] = defaultdict(lambda: defaultdict(set))
    # Unrolling doesn't help a cond or a loop that an op in its body keeps out; that op has its own fix.
    blocked = {part.holder for part in parts_of(plan)[1:] if any(node.causes for node in part.plan.nodes)}
    plan = flatten(plan)
    for row, node in enumerate(plan.nodes):
        for cause in node.causes if LASTING.isdisjoint(cause.kind for cause in node.causes) else ():
            if (key := _key(plan, cause)) and not (cause.kind == "higher_order" and row in blocked):
                found[key][row].add(cause)
    fixes = [_fix(plan, kind, subject, rows) for (kind, subject), rows in found.items()]
    options = plan.settings
    for limit in ("max_engines", "max_engine_bytes"):
        if getattr(options, limit) is not None:
            fixes.append(Fix("Lift the limit", limit, settings={limit: None}))
    if options.keep_whole_modules:
        fixes.append(Fix("Do without", "keep_whole_modules", settings={"keep_whole_modules": ()}))
    return fixes


def _key(plan: Plan, cause: Cause) -> tuple[Kind, str] | None:
    """Causes with the same key share a fix."""
    kind, subject, _ = cause
    if kind in CONVERTIBLE:
        return "no_converter", subject
    if kind == "forced_op":  # aten.add.Tensor stays forced for as long as aten.add is
        packet = subject.rpartition(".")[0]
        return kind, packet if packet in plan.settings.torch_executed_ops else subject
    if kind in ("forced_module", "predicate"):
        return kind, subject
    if kind in ("data_dependent", "scalar"):
        return kind, ""
    return (kind, subject) if kind in _EDITS and (kind != "layout" or subject) else None


def _fix(plan: Plan, kind: Kind, subject: str, rows: Mapping[int, set[Cause]]) -> Fix:
    lifts = {row: frozenset(causes) for row, causes in rows.items()}

    def widened(wanted: Any) -> dict[int, frozenset[Cause]]:
        return {row: own.union(filter(wanted, plan.nodes[row].causes)) for row, own in lifts.items()}

    if kind == "no_converter":
        wrong = any(cause.kind == "values_failed" for causes in rows.values() for cause in causes)
        action = "Correct the converter of" if wrong else "Convert"
        return Fix(action, wording.short_op(subject), lifts, code=_converter(subject))
    if kind == "predicate":
        return Fix(
            "Support", wording.short_op(subject), lifts, code=f"# Let is_supported accept {subject!r}."
        )
    if kind == "forced_module":
        return Fix("Stop forcing out", subject, lifts, drops=("torch_executed_modules", (subject,)))
    if kind == "forced_op":
        names = tuple(n for n in plan.settings.torch_executed_ops if subject in (n, n.rpartition(".")[0]))
        doubt = ""
        if set(names) & set(plan.decomposed_ops):
            doubt = "lowering would decompose the op, and the Plan doesn't hold its pieces"
            lifts = widened(lambda cause: cause.kind in CONVERTIBLE)
        drops = ("torch_executed_ops", names)
        return Fix("Stop forcing out", wording.short_op(subject), lifts, drops=drops, doubt=doubt)
    if (kind, subject) == ("dtype", "float64"):
        doubt = "truncate_double also changes lowering and healing"
        return Fix("Run float64 as float32", "", lifts, {"truncate_double": True}, doubt=doubt)
    if kind == "data_dependent":
        return Fix("Let engines take data-dependent ops", "", lifts, {"fallback_data_dependent_ops": False})
    action, how = _EDITS[kind]
    places = list({plan.nodes[row].source: plan.nodes[row].code for row in rows}.items())
    code = [f"# {how}", *(line for at, text in places[:3] if at for line in (f"# {at}", text) if line)]
    return Fix(
        action,
        wording.short_op(subject),
        widened(lambda cause: cause.kind not in FORCED),
        code=wording.lines(code + [f"# and {len(places) - 3} more lines"] * (len(places) > 3)),
        doubt="it depends on the code that you write instead",
    )


def _converter(op: str) -> str:
    parts = op.split(".")
    if len(parts) == 3 and all(re.fullmatch(r"[A-Za-z_]\w*", part, re.ASCII) for part in parts):
        return _CONVERTER.format(op=op, word=parts[1].strip("_"))
    return f"# Register a converter for {op!r} with trtsplit.register_converter."


def settings_for(plan: Plan, fixes: Iterable[Fix]) -> dict[str, Any]:
    """The settings that change when all of ``fixes`` are made."""
    settings: dict[str, Any] = {}
    for fix in fixes:
        settings.update(fix.settings)
        if fix.drops:
            name, gone = fix.drops
            settings[name] = tuple(
                x for x in settings.get(name, getattr(plan.settings, name)) if x not in gone
            )
    return settings


def snippet(plan: Plan, fixes: Sequence[Fix]) -> str:
    """Python that makes all of ``fixes``, with the command line's flags in a comment."""
    parts = [fix.code for fix in fixes if fix.code]
    if any(part.startswith("@") for part in parts):
        parts.insert(0, "import trtsplit")
    if settings := settings_for(plan, fixes):
        defaults = vars(Options())
        kept = {name: value for name, value in vars(plan.settings).items() if value != defaults[name]}
        kept = settings | {name: value for name, value in kept.items() if name not in settings}
        pairs = ", ".join(f"{k}={list(v) if isinstance(v, tuple) else v!r}" for k, v in kept.items())
        given = " ".join(_flag(name, value) for name, value in settings.items() if value not in (None, ()))
        gone = [f"leave out {_dashed(name)}" for name, value in settings.items() if value in (None, ())]
        comment = "; ".join(filter(None, [given, *gone]))
        parts.append(wording.lines([f"trtsplit.compile(model, args, {pairs})", f"# command line: {comment}"]))
    return "\n\n".join(parts)


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return _dashed(name) if value else f"--set {name}=False"
    return f"{_dashed(name)} {shlex.quote(','.join(value) if isinstance(value, tuple) else str(value))}"
