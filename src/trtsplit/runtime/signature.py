"""How a compiled model is called: the structure of its inputs and outputs, and the inputs it takes."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram

from trtsplit.common import torch_private as private
from trtsplit.common.overlap import first_overlap
from trtsplit.common.torch_private import pytree
from trtsplit.converters.lowering.shielding import effectful
from trtsplit.converters.spans import DEFAULT_MAX_SIZE, Spans, declared_spans, extremes, linear
from trtsplit.errors import ModelError
from trtsplit.runtime.guards import check_guards, guards_of

log = logging.getLogger("trtsplit")


class Size(NamedTuple):
    """A dynamic size: ``scale * symbol + offset``, from ``least`` to ``most``. Export allows no other form."""

    symbol: str
    scale: int
    offset: int
    least: int
    most: int
    bounded: bool = True
    #: Why a smaller size is refused, though it may have been declared.
    why: str = ""
    #: The least and greatest size in each profile, if there are several.
    profiles: tuple[tuple[int, int], ...] = ()


class Input(NamedTuple):
    """A tensor has a dtype and sizes; a dynamic integer has one Size; anything else must equal ``constant``."""

    name: str
    dtype: torch.dtype | None
    sizes: tuple[int | Size, ...]
    constant: Any = None
    written: bool = False


@dataclass(frozen=True)
class Signature:
    """An engine gives wrong values, or none, outside what it was built for; so each call is checked."""

    names: tuple[str, ...]  # of the arguments
    in_spec: Any
    out_spec: Any
    inputs: tuple[Input, ...]
    guards: tuple[str, ...] = ()

    @staticmethod
    def of(gm: fx.GraphModule, program: ExportedProgram, spans: Sequence[Spans] = ()) -> Signature:
        """``gm`` is ``program``'s module, lowered or not. Without ``spans``, all that torch takes is taken."""
        spans = spans or [
            {
                name: s._replace(least=0) if 0 < s.least <= 2 else s
                for name, s in declared_spans(program).items()
            }
        ]
        inputs = []
        for node in gm.graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            if isinstance(value, torch.Tensor):
                inputs.append(Input(node.name, value.dtype, tuple(_size(n, spans) for n in value.shape)))
            elif isinstance(value, torch.SymInt) and isinstance(size := _size(value, spans), Size):
                inputs.append(Input(node.name, None, (size,)))
            else:
                inputs.append(
                    Input(node.name, None, (), int(value) if isinstance(value, torch.SymInt) else value)
                )
        written = {target.name for targets in effectful(gm).values() for target in targets}
        inputs = [entry._replace(written=entry.name in written) for entry in inputs]
        names, in_spec, out_spec = private.calling_convention(gm.graph)
        return Signature(names, in_spec, out_spec, tuple(inputs), guards_of(program, names, in_spec))

    def warn_unbounded(self) -> None:
        loose = [i.name for i in self.inputs if any(isinstance(s, Size) and not s.bounded for s in i.sizes)]
        if loose:
            log.warning(
                "A dynamic size of %s has no upper bound, so engines take it up to %d or the example's size. "
                "Set one with torch.export.Dim(name, max=...).",
                ", ".join(loose),
                DEFAULT_MAX_SIZE,
            )

    def flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """The inputs in the graph's order. An argument may come by position or by name."""
        positional, named = self.in_spec.children()
        names = [*self.names[: positional.num_children], *named.context]
        given = dict(zip(names, args))
        problem = ""
        if len(args) > len(names) or given.keys() & kwargs.keys() or {*given, *kwargs} != set(names):
            problem = f"got {len(args)} positional" + "".join(f", {name}=" for name in kwargs)
        else:
            given.update(kwargs)
            values = [given[name] for name in names]
            count = positional.num_children
            try:
                flat = self.in_spec.flatten_up_to(
                    (tuple(values[:count]), dict(zip(names[count:], values[count:])))
                )
            except ValueError as error:
                problem = f"their nesting differs from the example's ({str(error)[:200]})"
        if problem:
            raise ModelError(f"The model was compiled for the arguments ({', '.join(names)}), but {problem}.")
        self._check(flat)
        if self._profiled:
            self._check_profiles(flat)
        self._check_assumptions(flat)
        return flat

    def unflatten(self, results: Any) -> Any:
        return pytree.tree_unflatten(list(results), self.out_spec)

    @cached_property
    def _profiled(self) -> list[tuple[int, int, Size]]:
        """The sizes that differ between profiles, each after its input's number and its dimension."""
        return [
            (index, dim, size)
            for index, entry in enumerate(self.inputs)
            for dim, size in enumerate(entry.sizes)
            if isinstance(size, Size) and size.profiles
        ]

    def _check_profiles(self, flat: list[Any]) -> None:
        actual = [flat[i].shape[dim] if self.inputs[i].dtype else flat[i] for i, dim, _ in self._profiled]
        profiles = list(zip(*(size.profiles for _, _, size in self._profiled)))
        if not any(all(low <= n <= high for n, (low, high) in zip(actual, ends)) for ends in profiles):
            places = ", ".join(f"{self.inputs[i].name}[{dim}]" for i, dim, _ in self._profiled)
            allowed = " or ".join(f"({', '.join(f'{a}..{b}' for a, b in ends)})" for ends in profiles)
            raise ModelError(f"No profile fits: the sizes ({places}) must be {allowed}, not {tuple(actual)}.")

    def _check_assumptions(self, flat: list[Any]) -> None:
        if self.guards:
            check_guards(self.guards, flat, [entry.name for entry in self.inputs])
        if pair := first_overlap(flat, {i for i, entry in enumerate(self.inputs) if entry.written}):
            written, other = (self.inputs[index].name for index in pair)
            raise ModelError(
                f"The model writes to the input {written}, which shares memory with {other}. "
                "Export assumed that they don't; pass a clone."
            )

    def _check(self, flat: list[Any]) -> None:
        symbols: dict[str, tuple[int, str]] = {}
        for value, (name, dtype, sizes, constant, _) in zip(flat, self.inputs):
            if dtype is None and not sizes:
                if isinstance(value, torch.Tensor) or (value != constant and repr(value) != repr(constant)):
                    raise ModelError(
                        f"Export fixed the input {name} at {constant!r}; compile again for {value!r}."
                    )
                continue
            actual: tuple[int, ...] | None
            if dtype is None:
                actual = (value,) if type(value) is int else None
            else:
                actual = (
                    tuple(value.shape) if isinstance(value, torch.Tensor) and value.dtype == dtype else None
                )
            if actual is None or len(actual) != len(sizes) or not all(map(_fits, actual, sizes)):
                found = (
                    f"{value.dtype}{list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
                )
                whys = [
                    s.why
                    for n, s in zip(actual or (), sizes)
                    if isinstance(s, Size) and s.why and n < s.least
                ]
                raise ModelError(
                    f"The input {name} must be {dtype or 'an int in '}[{', '.join(map(_show, sizes))}], not {found}. "
                    + (f"Its declared range was narrowed because {whys[0]}. " if whys else "")
                    + f"Compile again with such an example{'' if whys else ', or with dynamic_shapes'}."
                )
            for number, size in zip(actual, sizes):
                if isinstance(size, Size):
                    root, source = symbols.setdefault(
                        size.symbol, ((number - size.offset) // size.scale, name)
                    )
                    if number != (tied := root * size.scale + size.offset):
                        raise ModelError(
                            f"A size of the input {name} is tied to {source}: it must be {tied}, not {number}."
                        )


def _fits(number: int, size: int | Size) -> bool:
    return size.least <= number <= size.most if isinstance(size, Size) else number == size


def _show(size: int | Size) -> str:
    return f"{size.least}..{size.most}" if isinstance(size, Size) else str(size)


def _size(size: Any, spans: Sequence[Spans]) -> int | Size:
    ranges = {} if isinstance(size, int) else private.symbol_ranges(size)
    if not ranges:
        return int(size)
    expression = private.expression(size)

    def ends(profile: Spans, symbol: Any) -> tuple[int, int]:
        """Lowering may have assumed more of a symbol than export did."""
        (low, high, _), span = ranges[symbol], profile[str(symbol)]
        return int(max(span.least, low)) if low > 2 else span.least, int(min(span.most, high))

    symbols = sorted(ranges, key=str)
    each = [extremes(expression, tuple((s, ends(profile, s)) for s in symbols)) for profile in spans]
    symbol, scale, offset = linear(expression) or (expression, 1, 0)
    return Size(
        str(symbol),
        scale,
        offset,
        min(least for least, _ in each),
        max(most for _, most in each),
        all(
            high.is_Integer or spans[0][str(s)].most < DEFAULT_MAX_SIZE for s, (_, high, _) in ranges.items()
        ),
        next((why for profile in spans for s in symbols if (why := profile[str(s)].why)), ""),
        tuple(each) if len(set(each)) > 1 else (),
    )
