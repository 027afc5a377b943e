"""The values that each dynamic size may take, and the extremes of a size that is computed from them."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from trtsplit.common import torch_private as private
from trtsplit.common import torch_sizes

#: The greatest value of a dynamic size that has no upper bound, as in Torch-TensorRT.
DEFAULT_MAX_SIZE = 4096
_LIMIT = (1 << 31) - 1
_MAX_SPLITS = 200


class Span(NamedTuple):
    """The values of one symbol. ``why`` says why a smaller value than ``least`` is refused."""

    least: int
    optimal: int
    most: int
    why: str = ""


#: One optimization profile: a Span for each symbol of the model's inputs, by its name.
Spans = Mapping[str, Span]
Box = tuple[tuple[Any, tuple[int, int]], ...]


class Choice(NamedTuple):
    """What a user wants of one dynamic size in one profile. None leaves that value as export has it.

    ``input`` counts the model's flattened inputs. For an integer input, ``dim`` is 0.
    """

    input: int
    dim: int
    least: int | None = None
    optimal: int | None = None
    most: int | None = None


def sizes_of(value: Any) -> tuple[Any, ...]:
    """A tensor's sizes, or an integer as its one size."""
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    return (value,) if isinstance(value, int | torch.SymInt) else ()


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The value that export traced for each flattened input."""
    nodes, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
    return [node.meta.get("val") for node, spec in zip(nodes, specs) if spec.kind == InputKind.USER_INPUT]


def dynamic_sizes(program: ExportedProgram) -> Iterator[tuple[int, int, torch.SymInt]]:
    """Each dynamic size of the inputs, after the number of its input and its dimension."""
    for index, value in enumerate(user_inputs(program)):
        for dim, size in enumerate(sizes_of(value)):
            if isinstance(size, torch.SymInt) and private.expression(size).free_symbols:
                yield index, dim, size


def linear(expression: Any) -> tuple[Any, int, int] | None:
    """``(symbol, scale, offset)`` if ``expression`` is ``scale * symbol + offset``."""
    offset, term = expression.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    whole = symbol.is_Symbol and scale.is_Integer and offset.is_Integer and scale > 0
    return (symbol, int(scale), int(offset)) if whole else None


def default_span(size: torch.SymInt, symbol: Any) -> Span:
    """The Span of a symbol in ``size``, from what tracing knows of it."""
    low, high, example = private.symbol_ranges(size)[symbol]
    bounded = high.is_Integer and high <= _LIMIT
    if example is not None:
        least = int(low) if low.is_Integer else min(example, 0)
        most = int(high) if bounded else max(DEFAULT_MAX_SIZE, example, least)
        return Span(1 if least in (0, 2) and example else least, example, most)
    least, most = int(low) if low.is_Integer else -_LIMIT, int(high) if bounded else _LIMIT
    if least == 2:  # some ops, such as NMS, claim that of a count that may well be 0 or 1
        checks = torch_sizes.checked_conditions(size, symbol)
        least = next(
            n for n in (0, 1, 2) if n == 2 or all(torch_sizes.value_at(c, {symbol: n}) for c in checks)
        )
    usual = (max(least, -DEFAULT_MAX_SIZE) + min(most, DEFAULT_MAX_SIZE) + 1) // 2
    return Span(least, min(max(usual, least), most), most)


def declared_spans(program: ExportedProgram) -> dict[str, Span]:
    """The range that each symbol of the inputs was exported for. Tracing itself raises 0 and 1 to 2."""
    sizes = [size for _, _, size in dynamic_sizes(program)]
    used = {private.expression(size) for size in sizes}
    declared: dict[Any, list[int]] = {}
    for expression, span in program.range_constraints.items():
        if expression in used and span.lower.is_Integer and (form := linear(expression)):
            symbol, scale, offset = form
            declared.setdefault(symbol, []).append(math.ceil((int(span.lower) - offset) / scale))
    spans = {}
    for size in sizes:
        for symbol, (low, _, _) in private.symbol_ranges(size).items():
            span = default_span(size, symbol)
            if low.is_Integer and 0 <= low <= 2:
                span = span._replace(least=max(0, *declared.get(symbol, [int(low)])))
            spans[str(symbol)] = span
    return dict(sorted(spans.items()))


@lru_cache(maxsize=4096)
def extremes(expression: Any, box: Box) -> tuple[int, int]:
    """The least and greatest value of ``expression`` in ``box``, or bounds a little outside them."""
    return _least(expression, dict(box)), -_least(-expression, dict(box))


def _least(expression: Any, whole: dict[Any, tuple[int, int]]) -> int:
    """Interval arithmetic is loose where a symbol occurs twice, so the most promising box is halved."""
    order = itertools.count()
    queue: list[tuple[float, int, dict[Any, tuple[int, int]]]] = []

    def add(box: dict[Any, tuple[int, int]]) -> None:
        try:
            bound = torch_sizes.interval(expression, box)[0]
        except ZeroDivisionError:
            bound = -math.inf
        if all(low == high for low, high in box.values()):
            bound = _at_corners(expression, box)
        heapq.heappush(queue, (bound, -next(order), box))

    add(whole)
    for _ in range(_MAX_SPLITS):
        bound, _, box = queue[0]
        if _at_corners(expression, box) <= bound:
            break
        heapq.heappop(queue)
        symbol, (low, high) = max(box.items(), key=lambda item: item[1][1] - item[1][0])
        add({**box, symbol: (low, (low + high) // 2)})
        add({**box, symbol: ((low + high) // 2 + 1, high)})
    return math.floor(min(max(queue[0][0], -_LIMIT), _LIMIT))


def _at_corners(expression: Any, box: dict[Any, tuple[int, int]]) -> float:
    """The least value at the first few corners of ``box``; infinite if each divides by zero."""
    least = math.inf
    for corner in itertools.islice(itertools.product(*map(dict.fromkeys, box.values())), 16):
        try:
            least = min(least, float(torch_sizes.value_at(expression, dict(zip(box, corner)))))
        except (ZeroDivisionError, TypeError):
            continue
    return least
