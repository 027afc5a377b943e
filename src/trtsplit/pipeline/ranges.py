"""Which sizes a compiled model takes: those that were declared, less any at which it would be wrong."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from trtsplit.common import torch_guards, torch_sizes
from trtsplit.common import torch_private as private
from trtsplit.converters.spans import (
    Choice,
    Span,
    Spans,
    declared_spans,
    dynamic_sizes,
    linear,
    sizes_of,
    user_inputs,
)
from trtsplit.errors import ModelError, SettingsError
from trtsplit.pipeline.small_sizes import Comparison, Probe
from trtsplit.runtime.guards import check_guards, guards_of

log = logging.getLogger("trtsplit")


def find_spans(
    program: ExportedProgram,
    model: nn.Module | None,
    dynamic_shapes: Any,
    comparisons: Iterable[Comparison],
    profiles: Sequence[Sequence[Choice]],
) -> tuple[Spans, ...]:
    """The Spans of each profile; none for a model with static shapes.

    ``model``, ``dynamic_shapes`` and ``comparisons`` are from the export, if it was ours.
    """
    spans = declared_spans(program)
    symbols = {s for _, _, size in dynamic_sizes(program) for s in private.expression(size).free_symbols}
    example = {symbol: spans[str(symbol)].optimal for symbol in sorted(symbols, key=str)}
    probe = Probe(program, model, list(comparisons), example)
    if spans:
        spans = _checked(probe, spans, model is None or _has_hints(dynamic_shapes))
    chosen = tuple(_chosen(program, spans, choices) for choices in profiles)
    if spans and chosen:
        _allow_inner_ones(probe, chosen)
        _warn_of_refused_shapes(probe, chosen)
    return (chosen or (spans,)) if spans else ()


def tracing_as_exported(program: ExportedProgram) -> Any:
    """A context for tracing ``program`` again. One exported under ``backed_size_oblivious`` needs that too."""
    inputs = user_inputs(program)
    return torch_sizes.size_oblivious(
        any(
            example is not None and low < 2 and isinstance(inputs[index], torch.Tensor)
            for index, _, size in dynamic_sizes(program)
            for low, _, example in private.symbol_ranges(size).values()
        )
    )


def warn_narrowed(program: ExportedProgram, spans: Sequence[Spans]) -> None:
    """Say so if lowering has since assumed more of a size than export did."""
    names, declared = _names(program), set(spans[0] if spans else ())
    for name, value in zip(names, user_inputs(program)):
        for dim, size in enumerate(sizes_of(value)):
            is_fixed = isinstance(size, torch.SymInt) and not private.expression(size).free_symbols
            if is_fixed and declared & set(map(str, private.first_expression(size).free_symbols)):
                log.warning(
                    "Lowering holds only where dimension %d of %s is %d, so other sizes are refused. "
                    "torch fixes a size for some writes through a view, such as that of unfold.",
                    *(dim, name, private.expression(size)),
                )
    for index, dim, size in dynamic_sizes(program):
        for symbol, (low, high, _) in private.symbol_ranges(size).items():
            if any(high < s[str(symbol)].most or low > max(s[str(symbol)].least, 2) for s in spans):
                least, most = private.bounds(size)
                log.warning(
                    "Lowering holds only where dimension %d of %s is from %s to %s, so other sizes are refused. "
                    "An example of another size may avoid that.",
                    *(dim, names[index], least, most),
                )


def _has_hints(dynamic_shapes: Any) -> bool:
    """Whether ``Dim.AUTO`` or ``Dim.DYNAMIC`` may be among the sizes. They start at 2 without meaning it."""
    leaves = private.pytree.tree_leaves(dynamic_shapes)
    return not all(leaf is None or isinstance(leaf, int | torch.export.Dim) for leaf in leaves)


def _names(program: ExportedProgram) -> list[str]:
    return [str(name) for name in program.graph_signature.user_inputs]


def _guards(program: ExportedProgram, texts: Sequence[str] | None = None) -> tuple[str, ...]:
    call = program.module_call_graph[0].signature
    return guards_of(program, (call and call.forward_arg_names) or (), program.call_spec.in_spec, texts)


def _refusal(probe: Probe, guards: Sequence[str], point: dict[Any, int]) -> str:
    """Why ``guards`` would refuse a call at ``point``; empty if they wouldn't."""
    try:
        check_guards(guards, probe.inputs(point), _names(probe.program))
    except (ModelError, RuntimeError) as error:  # the latter for a negative size
        return str(error)
    return ""


def _allow_inner_ones(probe: Probe, profiles: Sequence[Spans]) -> None:
    """Export also assumes that no computed size is 1, though a feature map's is for a small enough image.

    Such an assumption is dropped if the model and its graph agree at the least sizes that break it.
    """
    if probe.model is None:  # it may stand for a branch that the program has lost
        return
    least = {s: max(min(profile[str(s)].least for profile in profiles), 1) for s in probe.example}
    points = [least, *({symbol: size} for symbol, size in least.items() if len(least) > 1)]
    is_right = cache(lambda i: probe.problem(points[i], "a computed size is 1 there") is None)
    needless = []
    for text in private.guard_texts(probe.program):
        guards = _guards(probe.program, [text]) if text.endswith(" != 1") else ()
        broken = [i for i, point in enumerate(points) if guards and _refusal(probe, guards, point)]
        if broken and all(map(is_right, broken)):
            needless.append(text)
    torch_guards.drop_guards(probe.program, needless)


def _warn_of_refused_shapes(probe: Probe, profiles: Sequence[Spans]) -> None:
    guards = _guards(probe.program)
    for profile, end in itertools.product(profiles, ("least", "optimal", "most")):
        point = {symbol: getattr(profile[str(symbol)], end) for symbol in probe.example}
        if why := _refusal(probe, guards, point):
            shapes = ", ".join(str(list(x.shape)) for x in probe.inputs(point) if torch.is_tensor(x))
            log.warning("The shapes %s are in a declared profile, but will be refused. %s", shapes, why)
            return


def _checked(probe: Probe, declared: dict[str, Span], widen: bool) -> dict[str, Span]:
    """``declared`` with 0 and 1 only where they are right. With ``widen``, a least size of 2 tries 1 too."""
    program, example = probe.program, probe.example
    names, guards = _names(program), _guards(program)
    places: dict[Any, tuple[str, Any]] = {}
    for index, dim, size in dynamic_sizes(program):
        for symbol in sorted(private.expression(size).free_symbols, key=str):
            places.setdefault(symbol, (f"dimension {dim} of {names[index]}", private.expression(size)))
    spans = dict(declared)
    ones: dict[Any, int] = {}
    for symbol, (place, expression) in places.items():
        span = declared[str(symbol)]
        if not 0 <= span.least <= 2 - (not widen):
            continue
        least, why = min(2, example[symbol]), ""
        for value in range(least - 1, min(span.least, 1) - 1, -1):
            points = [{symbol: value}, *([{**ones, symbol: 1}] if ones and value else [])]
            # Each call is checked against the guards, so a point that breaks one needn't be right.
            callable_points = [point for point in points if not _refusal(probe, guards, point)]
            problem = next(filter(None, map(probe.problem, callable_points)), None)
            if problem:
                size = torch_sizes.value_at(expression, {**example, symbol: value})
                why = f"{place} can't be {size}: {problem.text}"
                if not problem.fails and value >= span.least:
                    log.warning(
                        "Export assumed that no dynamic size is 0 or 1, so %s. Such calls are refused; "
                        "compile the model once more with an example of that size to serve them.",
                        why,
                    )
            if problem or not (callable_points or value):
                break
            least = value
        if least <= 1:
            ones[symbol] = 1
        spans[str(symbol)] = span._replace(least=least, why=why)
    return spans


def _chosen(program: ExportedProgram, whole: dict[str, Span], choices: Sequence[Choice]) -> dict[str, Span]:
    """One profile: ``whole``, narrowed to what the user chose."""
    sizes = {(index, dim): private.expression(size) for index, dim, size in dynamic_sizes(program)}
    names, spans = _names(program), dict(whole)
    optimal: dict[str, int] = {}
    for choice in choices:
        name = names[choice.input] if 0 <= choice.input < len(names) else f"input {choice.input}"
        place = f"dimension {choice.dim} of {name}"
        if (choice.input, choice.dim) not in sizes:
            raise SettingsError(f"A profile gives sizes for {place}, which isn't dynamic.")
        form = linear(sizes[choice.input, choice.dim])
        if form is None:
            continue  # it follows from the other sizes
        symbol, scale, offset = str(form[0]), *form[1:]
        span, known = spans[symbol], whole[symbol]
        low = span.least if choice.least is None else -((offset - choice.least) // scale)
        high = span.most if choice.most is None else (choice.most - offset) // scale
        least, most = max(low, span.least), min(high, span.most)
        if (low < known.least and not known.why) or high > known.most or least > most:
            raise SettingsError(
                f"A profile gives {place} the sizes {low * scale + offset} to {high * scale + offset}, "
                f"but it can be only {span.least * scale + offset} to {span.most * scale + offset}."
                + f" Indeed {known.why}."
                * bool(known.why)
            )
        if choice.optimal is not None:
            value = optimal[symbol] = (choice.optimal - offset) // scale
            if not low <= value <= high:
                raise SettingsError(
                    f"The optimal size of {place} must be from {low * scale + offset} to "
                    f"{high * scale + offset}, not {choice.optimal}."
                )
        usual = min(max(optimal.get(symbol, span.optimal), least), most)
        spans[symbol] = Span(least, usual, most, known.why if least == known.least else "")
    return spans
