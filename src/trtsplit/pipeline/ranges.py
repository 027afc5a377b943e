"""Which sizes a compiled model takes: those that were declared, less any at which it would be wrong."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from trtsplit.common import torch_private as private
from trtsplit.common import torch_sizes
from trtsplit.converters.spans import Choice, Span, Spans, declared_spans, dynamic_sizes, linear, user_inputs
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
    if spans:
        spans = _checked(
            program, model, spans, list(comparisons), model is None or _has_hints(dynamic_shapes)
        )
    chosen = tuple(_chosen(program, spans, choices) for choices in profiles)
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
    names = _names(program)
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


def _checked(
    program: ExportedProgram,
    model: nn.Module | None,
    declared: dict[str, Span],
    comparisons: list[Comparison],
    widen: bool,
) -> dict[str, Span]:
    """``declared`` with 0 and 1 only where they are right. With ``widen``, a least size of 2 tries 1 too."""
    names = _names(program)
    places: dict[Any, tuple[str, Any]] = {}
    for index, dim, size in dynamic_sizes(program):
        for symbol in sorted(private.expression(size).free_symbols, key=str):
            places.setdefault(symbol, (f"dimension {dim} of {names[index]}", private.expression(size)))
    example = {symbol: declared[str(symbol)].optimal for symbol in places}
    probe = Probe(program, model, comparisons, example)
    call = program.module_call_graph[0].signature
    guards = guards_of(program, (call and call.forward_arg_names) or (), program.call_spec.in_spec)

    def is_callable(point: dict[Any, int]) -> bool:
        try:
            check_guards(guards, probe.inputs(point), names)
        except (ModelError, RuntimeError):  # the latter for a negative size
            return False
        return True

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
            callable_points = list(filter(is_callable, points))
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
