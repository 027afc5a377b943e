"""When ``verify`` takes two values for the same."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from trtsplit.common.torch_private import pytree
from trtsplit.pipeline.verify_result import Check
from trtsplit.runtime.parts import Parts

# Relative and absolute tolerance. Engines use TF32 for float32 by default, which keeps about three digits.
_TOLERANCE = {"float16": 2e-2, "bfloat16": 5e-2}
_ENGINE_TOLERANCE, _PYTORCH_TOLERANCE = 5e-3, 1e-4
_MASK = 5e3


def copies_of(values: Any, device: torch.device | None = None, on_cpu: Iterable[Any] = ()) -> Any:
    """``values`` with each tensor copied to ``device``, or to the CPU if it is among ``on_cpu``."""
    places = dict.fromkeys(map(id, on_cpu), torch.device("cpu"))
    return pytree.tree_map_only(
        torch.Tensor, lambda t: t.detach().to(places.get(id(t), device), copy=True), values
    )


def tolerance_for(values: Iterable[Any]) -> float:
    """That of the coarsest dtype among ``values``, when no engine is involved."""
    names = [str(value.dtype).removeprefix("torch.") for value in values if isinstance(value, torch.Tensor)]
    return max((_TOLERANCE.get(name, _PYTORCH_TOLERANCE) for name in names), default=_PYTORCH_TOLERANCE)


def difference(
    actual: Any, expected: Any, tolerance: float, rtol: float | None, atol: float | None
) -> tuple[float, str]:
    """The greatest error, and words for it if it is too great. ``rtol`` and ``atol`` override ``tolerance``."""
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        same = type(actual) is type(expected) and repr(actual) == repr(expected)
        return 0.0, "" if same else f"is {actual!r}, not {expected!r}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return 0.0, f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if not actual.numel():
        return 0.0, ""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    a, b = actual.to("cpu", wide), expected.to("cpu", wide)
    if expected.is_floating_point() or expected.is_complex():
        # Rounding errors grow with a tensor's scale, and show on its smallest elements too.
        # The median, without zeros and masks such as -1e9, is that scale.
        sizes = b.abs().flatten()
        ordinary = sizes[(sizes > 0) & (sizes < _MASK)]
        typical = float(ordinary.median()) if ordinary.numel() else 0.0
        atol = 2 * tolerance * max(typical, 1e-6) if atol is None else atol
        close = torch.isclose(a, b, rtol=tolerance if rtol is None else rtol, atol=atol, equal_nan=True)
    else:
        close = actual.cpu() == expected.cpu()
    errors = (a - b).abs()
    error, wrong = float(errors.nan_to_num(0, torch.inf).max()), int((~close).sum())
    if not wrong:
        return error, ""
    worst = int(torch.where(close, -1, errors.nan_to_num(torch.inf)).argmax())
    got, wanted = (_show(tensor.flatten()[worst].item()) for tensor in (actual, expected))
    return error, f"differs in {wrong} of {a.numel()} elements, by up to {error:.3g}: {got} for {wanted}"


def _show(number: Any) -> str:
    return f"{number:.6g}" if isinstance(number, float | complex) else str(number)


class Comparer:
    """Compares the results of whole segments."""

    def __init__(self, parts: Parts, rtol: float | None, atol: float | None) -> None:
        self.rtol, self.atol = rtol, atol
        base = _ENGINE_TOLERANCE if parts.runs_engines else _PYTORCH_TOLERANCE
        # A value is as precise as the coarsest dtype on the way to it.
        self.by_node: dict[str, float] = {}
        for node in parts.plan.nodes:
            self.by_node[node.name] = max(
                _TOLERANCE.get(node.dtype, base), *map(self.by_node.__getitem__, node.inputs), base
            )
        self.by_tensor: dict[int, tuple[Any, float]] = {}
        self.default = max(
            (_TOLERANCE.get(node.dtype, base) for node, _ in parts.plan.counted()), default=base
        )

    def note(self, name: str, value: Any) -> None:
        """``value`` is the result of the node ``name``. Those of bodies have the default tolerance."""
        if name in self.by_node:
            self.by_tensor[id(value)] = (value, self.by_node[name])

    def __call__(self, name: str, pairs: list[tuple[str, Any, Any]]) -> Check:
        worst, problem = 0.0, ""
        for what, actual, expected in pairs:
            tolerance = self.by_tensor.get(id(actual), (None, self.default))[1]
            error, text = difference(actual, expected, tolerance, self.rtol, self.atol)
            worst = max(worst, error)
            problem = problem or (text and f"DIVERGES: {what} {text}")
        return Check(name, len(pairs), worst, problem)
