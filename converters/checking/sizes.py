"""The values of the dynamic sizes at which a call is tried."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from trtsplit.common import torch_guards
from trtsplit.common import torch_private as private
from trtsplit.converters.checking.pieces import Piece, Point, size_at, tensor_of
from trtsplit.converters.spans import Span, Spans, default_span

#: How many values are tried in search of sizes that the trace allows, such as a multiple of 32.
_SEARCH = 65


class Sizes:
    """The symbols of one piece, with their ranges and what the trace assumes of them."""

    def __init__(self, piece: Piece, profiles: Sequence[Spans]) -> None:
        given = [node for node in piece.graph.nodes if node.op in ("placeholder", "get_attr")]
        values = [node.meta["val"] for node in given]
        sizes = [size for value in values for size in getattr(value, "shape", [value])]
        sizes = [size for size in sizes if isinstance(size, torch.SymInt)]
        ranges = {symbol: size for size in sizes for symbol in private.expression(size).free_symbols}
        self._spans = {
            symbol: _covering([spans.get(str(symbol)) for spans in profiles])
            or default_span(ranges[symbol], symbol)
            for symbol in sorted(ranges, key=str)
        }
        conditions = torch_guards.assumptions(sizes[0]) if sizes else []
        self._conditions = [c for c in conditions if c.free_symbols and c.free_symbols <= ranges.keys()]
        self._dims = [
            size
            for node in piece.graph.nodes
            for size in getattr(tensor_of(node), "shape", ())
            if isinstance(size, torch.SymInt) and private.expression(size).free_symbols <= ranges.keys()
        ]
        self.example = self._point([span.optimal for span in self._spans.values()])

    def __repr__(self) -> str:
        return repr((self._spans, sorted(set(map(str, self._conditions)))))

    @property
    def profile(self) -> Spans:
        """One optimization profile that takes all the points."""
        return {str(symbol): span for symbol, span in self._spans.items()}

    def points(self) -> list[Point]:
        """The example, then small odd sizes, the least, small even ones if the example's aren't, and the greatest."""
        if not self._spans:
            return [self.example]
        least, _, most, _ = zip(*self._spans.values())
        searches = (
            self._near(5, 2),
            ([min(low + step, high) for low, high in zip(least, most)] for step in range(_SEARCH)),
            self._near(6, 2)
            if any(span.optimal % 2 or span.optimal > _SEARCH for span in self._spans.values())
            else (),
            ([max(high - step, low) for low, high in zip(least, most)] for step in range(_SEARCH)),
        )
        points: list[Point] = [self.example]
        for search in searches:
            point = next(filter(self._is_allowed, map(self._point, search)), None)
            if point is not None and point not in points:
                points.append(point)
        return points

    def _near(self, start: int, step: int) -> Iterator[list[int]]:
        """Sizes from ``start`` up, of its parity and different from each other, as far as their ranges allow."""
        for offset in range(0, _SEARCH, step):
            values = []
            for number, (least, _, most, _) in enumerate(self._spans.values()):
                value = max(start, least + (least - start) % 2) + offset + 2 * number
                values.append(max(min(value, most - (most - start) % 2), least))
            yield values

    def _point(self, values: list[int]) -> dict[Any, Any]:
        return {symbol: sympy.Integer(value) for symbol, value in zip(self._spans, values)}

    def _is_allowed(self, point: Point) -> bool:
        try:
            holds = all(condition.xreplace(point) == sympy.true for condition in self._conditions)
            return holds and all(size_at(size, point) > 0 for size in self._dims)
        except (ArithmeticError, AssertionError, TypeError):  # as in a division by a size that is 0 here
            return False


def _covering(spans: Sequence[Span | None]) -> Span | None:
    """One Span for those of all profiles."""
    given = [span for span in spans if span is not None]
    return Span(min(s.least for s in given), given[0].optimal, max(s.most for s in given)) if given else None
