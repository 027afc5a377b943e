"""The least, optimal and greatest shapes of an engine's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.torch_sizes import value_at
from trtsplit.converters.spans import Span, Spans, default_span, extremes, sizes_of
from trtsplit.partitioners.plan import Plan, body_prefix
from trtsplit.partitioners.plan_records import Profile

Shape = tuple[int, ...]


class Shapes(NamedTuple):
    least: Shape
    optimal: Shape
    most: Shape


class Binding(NamedTuple):
    """An engine's input. For an integer, each shape holds its one value.

    ``least`` and ``most`` cover all the ``profiles``, and ``example`` is the first one's optimal shape.
    """

    dtype: torch.dtype
    least: Shape
    example: Shape
    most: Shape
    is_integer: bool
    profiles: tuple[Shapes, ...] = ()

    @property
    def is_dynamic(self) -> bool:
        return self.is_integer or self.least != self.most


def bindings(segment: fx.GraphModule, truncate_double: bool, spans: Sequence[Spans] = ()) -> list[Binding]:
    """``spans`` has an entry for each profile. With none there is one profile, from what tracing knows."""
    symbols = _symbols(segment, spans)
    result = []
    for value in _inputs(segment):
        profiles = tuple(_shapes(value, profile) for profile in symbols)
        least = tuple(map(min, zip(*(profile.least for profile in profiles))))
        most = tuple(map(max, zip(*(profile.most for profile in profiles))))
        is_integer = not isinstance(value, torch.Tensor)
        dtype = torch.int64 if is_integer else value.dtype
        dtype = torch.float32 if truncate_double and dtype == torch.float64 else dtype
        result.append(Binding(dtype, least, profiles[0].optimal, most, is_integer, profiles))
    return result


def empty_dims(segment: fx.GraphModule, spans: Sequence[Spans] = ()) -> tuple[tuple[int, ...], ...]:
    """For each output, the dimensions whose size may be 0 when the engine runs."""
    symbols = _symbols(segment, spans)
    return tuple(
        tuple(
            dim
            for dim, size in enumerate(value.shape)
            if any(_span(size, profile).least <= 0 for profile in symbols)
        )
        for value in _outputs(segment)
    )


def with_profiles(
    plan: Plan, segments: Mapping[str, fx.GraphModule], spans: Sequence[Spans], prefix: str = ""
) -> Plan:
    """``plan`` with the profiles of its engines, whose graphs are in ``segments``."""
    found = [
        Profile._make((segment.name, number, name, *shapes))
        for segment in plan.engines
        if prefix + segment.name in segments
        for name, binding in zip(segment.inputs, bindings(segments[prefix + segment.name], False, spans))
        if binding.is_dynamic
        for number, shapes in enumerate(binding.profiles)
    ]
    bodies = [
        body._replace(
            plan=with_profiles(body.plan, segments, spans, body_prefix(prefix, body.node, body.role))
        )
        for body in plan.bodies
    ]
    return replace(plan, profiles=tuple(found), bodies=tuple(bodies))


def _inputs(segment: fx.GraphModule) -> list[Any]:
    return [node.meta["val"] for node in segment.graph.find_nodes(op="placeholder")]


def _outputs(segment: fx.GraphModule) -> list[torch.Tensor]:
    values = [node.meta.get("val") for node in private.pytree.tree_leaves(segment.graph.output_node().args)]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _symbols(segment: fx.GraphModule, spans: Sequence[Spans]) -> list[dict[Any, Span]]:
    """For each profile, the Span of each symbol in the segment's inputs and outputs."""
    defaults = {
        symbol: default_span(size, symbol)
        for value in (*_inputs(segment), *_outputs(segment))
        for size in sizes_of(value)
        if isinstance(size, torch.SymInt)
        for symbol in private.expression(size).free_symbols
    }
    found = []
    for given in spans or [{}]:
        profile = {symbol: given.get(str(symbol), span) for symbol, span in defaults.items()}
        for symbol, span in profile.items():
            if span.least == 0 < span.most and str(symbol) in given and _idle_at_zero(segment, symbol):
                profile[symbol] = Span(1, max(span.optimal, 1), span.most)
        found.append(profile)
    return found


def _idle_at_zero(segment: fx.GraphModule, symbol: Any) -> bool:
    """Whether there is nothing to compute when ``symbol`` is 0, as with an empty batch.

    Such a call is answered without the engine, so that the usual engine needn't allow for it.
    """

    def vanishes(value: Any) -> bool:
        sizes = [private.expression(size) for size in sizes_of(value) if isinstance(size, torch.SymInt)]
        try:
            return any(value_at(size, {symbol: 0}) == 0 for size in sizes)
        except ZeroDivisionError:
            return False

    ops = {node.target for node in segment.graph.nodes if isinstance(node.target, private.OpOverload)}
    writes = any(private.schema(op).is_mutable for op in ops)
    return not writes and any(map(vanishes, _inputs(segment))) and all(map(vanishes, _outputs(segment)))


def _shapes(value: Any, symbols: dict[Any, Span]) -> Shapes:
    spans = [_span(size, symbols) for size in sizes_of(value)]
    if isinstance(value, torch.Tensor):
        spans = [Span(max(span.least, 0), max(span.optimal, 0), max(span.most, 0)) for span in spans]
    return Shapes(*(tuple(int(span[i]) for span in spans) for i in range(3)))


def _span(size: Any, symbols: dict[Any, Span]) -> Span:
    if isinstance(size, int):
        return Span(size, size, size)
    expression = private.expression(size)
    if expression in symbols:
        return symbols[expression]
    used = sorted(expression.free_symbols, key=str)
    least, most = extremes(expression, tuple((s, (symbols[s].least, symbols[s].most)) for s in used))
    try:
        optimal = int(value_at(expression, {symbol: symbols[symbol].optimal for symbol in used}))
    except (ZeroDivisionError, TypeError):
        optimal = least
    return Span(least, min(max(optimal, least), most), most)
