"""A numeric check that a replacement computes what the op it replaces does.

Inputs come from a private, seeded generator and never from the model's weights, so the verdict is the same
in every process and after a refit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from trtsplit.converters.healing.sandbox import Point, Sandbox, Unusable, evaluate
from trtsplit.partitioners.analysis.draws import draws_undone

FULL_SIZE = 1 << 21
"""A call with a larger tensor than this is checked on smaller ones, if the op takes them."""
MAX_SIZE = 1 << 25
"""No check runs on a tensor with more elements than this."""

_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.float32: 1e-4, torch.float64: 1e-7}
_SPECIAL = (math.inf, -math.inf, math.nan, 0.0)
_KINDS = ("ordinary values", "values in (0, 1)", "ties and zeros", "large values", "infinities and NaN")


class Unchecked(Exception):
    """The original op couldn't be run, so nothing is known about the replacement."""


def largest(module: fx.GraphModule, point: Point) -> int:
    """The element count of the largest tensor in ``module``."""
    values = (node.meta.get("val") for node in module.graph.nodes)
    counts = (math.prod(evaluate(n, point) for n in v.shape) for v in values if isinstance(v, torch.Tensor))
    return max(counts, default=0)


def smaller_sizes(sandbox: Sandbox) -> dict[int, int]:
    """A small stand-in for each large static size. Sizes that differ still differ."""
    tensors = [value for value in sandbox.inputs if isinstance(value, torch.Tensor)]
    sizes = sorted({n for tensor in tensors for n in tensor.shape if isinstance(n, int) and n > 16})
    return {size: min(size, 16 + 2 * rank) for rank, size in enumerate(sizes, 1)}


def check(sandbox: Sandbox, replacement: fx.GraphModule) -> None:
    """Raise Unusable if the two disagree on a sample, and Unchecked if no sample could be tried."""
    sized = [(point, largest(replacement, point)) for point in sandbox.points()]
    points = [p for p, size in sized if size <= FULL_SIZE][:3] or [
        p for p, size in sized if size <= MAX_SIZE
    ][:1]
    # The CPU comes first: a bad index raises there, while on a GPU it poisons the context.
    for device in dict.fromkeys([torch.device("cpu"), sandbox.results[0].device]):
        generator = torch.Generator().manual_seed(0)
        compared = False
        for point in points:
            for kind in _KINDS:
                inputs = _inputs(sandbox, point, kind, device, generator)
                try:
                    expected = _run(sandbox.module, inputs, device)
                except Exception:
                    continue  # outside the op's domain
                try:
                    actual = _run(replacement, inputs, device)
                except Exception as error:
                    raise Unusable(f"raises {type(error).__name__} on {kind} that the op takes") from error
                if not all(map(_agree, actual, expected)):
                    raise Unusable(f"gives other results than the op on {kind}")
                compared = True
        if compared:
            return
    raise Unchecked


def _inputs(
    sandbox: Sandbox, point: Point, kind: str, device: torch.device, rng: torch.Generator
) -> list[Any]:
    def shape_of(tensor: torch.Tensor) -> list[int]:
        return [evaluate(n, point) for n in tensor.shape]

    shapes = [shape_of(value) for value in sandbox.inputs if isinstance(value, torch.Tensor)]
    elementwise = torch.Tag.pointwise in sandbox.op.tags or (
        sandbox.op.namespace != "aten" and len(shapes) == 1 and shapes[0] == shape_of(sandbox.results[0])
    )
    # Any other op may use its integers as indices, and not every kernel checks them.
    limit = min((n for shape in shapes for n in shape if n > 1), default=1)
    safe = [(0, limit), (0, 1), (0, min(limit, 2)), (0, limit), (0, limit)]
    free = [(-9, 10), (1, 8), (-1, 2), (-(1 << 30), 1 << 30), (0, 100)]
    bounds = (free if elementwise else safe)[_KINDS.index(kind)]

    def sample(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return evaluate(value, point)
        shape, dtype = shape_of(value), value.dtype
        if dtype == torch.bool:
            return (torch.rand(shape, generator=rng, device="cpu") < 0.5).to(device)
        if dtype.is_floating_point or dtype.is_complex:
            return _floats(shape, kind, rng).to(device, dtype)
        return torch.randint(*bounds, shape, generator=rng, device="cpu").to(device, dtype)

    return [sample(value) for value in sandbox.inputs]


def _floats(shape: list[int], kind: str, rng: torch.Generator) -> torch.Tensor:
    def draw(distribution: Callable[..., torch.Tensor]) -> torch.Tensor:
        return distribution(shape, generator=rng, dtype=torch.float32, device="cpu")

    if kind == "values in (0, 1)":
        return draw(torch.rand) * 0.98 + 0.01
    values = draw(torch.randn) * (60 if kind == "large values" else 2)
    if kind == "ties and zeros":
        return (values * 2).round() / 2
    if kind == "infinities and NaN" and values.numel():
        # Few enough that a reduction still has finite results to compare.
        count = 4 * min(max(values.numel() // 64, 1), 16)
        places = torch.randint(values.numel(), (count,), generator=rng, device="cpu")
        for i, place in enumerate(places.tolist()):
            values.view(-1)[place] = _SPECIAL[-1 - i % 4]
    return values


def _run(module: fx.GraphModule, inputs: list[Any], device: torch.device) -> Any:
    def moved(value: Any) -> Any:
        if isinstance(value, torch.device):
            return device
        return value.to(device) if isinstance(value, torch.Tensor) else value

    class OnDevice(fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            args, kwargs = fx.node.map_aggregate((args, kwargs), moved)
            return target(*args, **kwargs)

    with draws_undone(module, [device]):
        return OnDevice(module).run(*inputs)


def _agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if expected.dtype not in _TOLERANCE:
        return torch.equal(actual, expected)
    tolerance = _TOLERANCE[expected.dtype]
    # A sum that cancels is only as exact as its terms, so errors count against a typical result too.
    sizes = expected[expected.isfinite() & (expected != 0)].abs()
    typical = float(sizes.float().median()) if sizes.numel() else 0.0
    slack = tolerance * typical + 4 * torch.finfo(expected.dtype).eps * min(
        float(sizes.max()) if typical else 0, 1
    )
    return bool(torch.isclose(actual, expected, rtol=tolerance, atol=slack, equal_nan=True).all())
