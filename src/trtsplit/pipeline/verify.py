"""Comparing a compiled model with eager, segment by segment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from trtsplit.common import torch_private as private
from trtsplit.common.torch_private import pytree
from trtsplit.errors import ModelError, SettingsError, summary
from trtsplit.model import CompiledModel
from trtsplit.partitioners.plan_records import Segment
from trtsplit.pipeline.export import as_args, export, on_device
from trtsplit.pipeline.origins import origin_keys
from trtsplit.runtime.parts import Parts
from trtsplit.runtime.runners import link, runner
from trtsplit.runtime.signature import Signature
from trtsplit.storage.graph_json import encode_spec

# Relative and absolute tolerance. Engines use TF32 for float32 by default, which keeps about three digits.
_TOLERANCE = {"float16": 2e-2, "bfloat16": 5e-2}
_MASK = 5e3
_ENGINE_TOLERANCE, _PYTORCH_TOLERANCE = 5e-3, 1e-4


class Check(NamedTuple):
    """``name`` is a segment's, or "outputs". ``compared`` counts the tensors that had a reference."""

    name: str
    compared: int
    max_error: float
    problem: str


@dataclass(frozen=True)
class Verification:
    """True if the compiled model matches. ``str`` gives the report."""

    ran_engines: bool
    checks: tuple[Check, ...]
    #: The first segment that diverges; "outputs" if only the results show it; None if all is well.
    first_divergence: str | None

    def __bool__(self) -> bool:
        return self.first_divergence is None

    def __str__(self) -> str:
        lines = [
            "Ran the TensorRT engines on the GPU."
            if self.ran_engines
            else "Ran every segment in PyTorch. No TensorRT engine was run, so this checks the split, not the engines."
        ]
        for name, compared, error, problem in self.checks:
            result = (
                f"{compared} compared, max error {error:.1e}"
                if compared
                else "nothing in eager to compare with"
            )
            lines.append(f"  {name:<18} {problem or result}")
        lines.append("Matches eager." if self else f"First divergence: {self.first_divergence}.")
        return "\n".join(lines)


def verify(
    compiled: CompiledModel,
    model: nn.Module | ExportedProgram,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Run ``compiled`` and ``model`` on the same inputs and seed, and name the first segment that differs.

    Each segment's outputs are compared with the ops of ``model`` that they came from, and on a GPU each
    engine also with its segment in PyTorch. Both models' buffers and the inputs are left as they were.
    """
    if any(t is not None and not t >= 0 for t in (rtol, atol)):
        raise SettingsError("rtol and atol must be 0 or more.")
    if isinstance(model, ExportedProgram) and args is None and kwargs is None and model.example_inputs:
        args, kwargs = model.example_inputs
    args, kwargs = as_args(args), dict(kwargs or {})
    parts = compiled._ready()
    parts.signature.flatten(args, kwargs)
    compare = _Comparer(parts, rtol, atol)
    program = on_device(export(model, args, kwargs, None), parts.device)
    reference = private.unlifted(program)
    for name in parts.state:  # both start from the compiled model's state, and leave it as it is
        private.attach(reference, name, parts.weights[name].clone(), replace=True)

    def run(call: Any) -> tuple[Any, list[Any]]:
        """The results, and the inputs afterwards."""
        copies = pytree.tree_map_only(
            torch.Tensor, lambda t: t.detach().to(parts.device, copy=True), (args, kwargs)
        )
        with torch.random.fork_rng(devices=[parts.device] if parts.device else []), torch.no_grad():
            torch.manual_seed(0)
            return pytree.tree_leaves(call(*copies)), parts.signature.flatten(*copies)

    recorder = _Recorder(reference, origin_keys(program.graph), set(parts.origins.values()))
    eager = Signature.of(reference, program)
    try:
        expected = run(lambda a, k: recorder.run(*eager.flatten(a, k), enable_io_processing=False))
        if isinstance(model, nn.Module) and not parts.state and parts.device is None:
            expected = run(lambda a, k: model(*a, **k))  # export itself may have changed it
    except Exception as error:
        raise ModelError(f"The eager model fails on these inputs: {summary(error)}") from error
    checked = {
        s.name: _Checked(parts, s, compiled._backend, recorder.seen, compare) for s in parts.plan.segments
    }
    split = link(parts, checked)
    for name in parts.state:
        private.attach(split, name, parts.weights[name].clone(), replace=True)
    actual = run(lambda a, k: split(*parts.signature.flatten(a, k)))
    pairs = [(f"output {i}", a, b) for i, (a, b) in enumerate(zip(actual[0], expected[0]))]
    pairs += [
        (f"the input {i.name}", a, b) for i, a, b in zip(parts.signature.inputs, actual[1], expected[1])
    ]
    pairs += [
        (f"the buffer {n}", private.fetch(split, n), private.fetch(reference, n)) for n in sorted(parts.state)
    ]
    final = compare("outputs", pairs)._replace(compared=len(actual[0]))
    if (found := _layout(parts.signature.out_spec)) != (wanted := _layout(eager.out_spec)):
        final = final._replace(problem=f"DIVERGES: the outputs are laid out as {found}, not {wanted}")
    checks = (*(module.check for module in checked.values()), final)
    return Verification(parts.runs_engines, checks, next((c.name for c in checks if c.problem), None))


def _layout(spec: Any) -> Any:
    """The nesting and keys of a result, whatever its containers' classes."""

    def plain(data: Any) -> Any:
        items = [plain(item) for item in data["items"]] if data else "*"
        return dict(zip(map(str, data["keys"]), items)) if data and "keys" in data else items

    return str(plain(encode_spec(spec)))


class _Recorder(fx.Interpreter):
    """Runs the exported model, keeping the results that segment outputs correspond to."""

    def __init__(self, gm: fx.GraphModule, keys: dict[str, str], wanted: set[str]) -> None:
        super().__init__(gm)
        self.keys = {name: key for name, key in keys.items() if key in wanted}
        self.seen: dict[str, torch.Tensor] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node.name in self.keys:
            self.seen[self.keys[node.name]] = result.clone()
        return result


class _Comparer:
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
        self.default = max(self.by_node.values(), default=base)

    def note(self, name: str, value: Any) -> None:
        self.by_tensor[id(value)] = (value, self.by_node[name])

    def __call__(self, name: str, pairs: list[tuple[str, Any, Any]]) -> Check:
        worst, problem = 0.0, ""
        for what, actual, expected in pairs:
            error, text = self._difference(actual, expected)
            worst = max(worst, error)
            problem = problem or (text and f"DIVERGES: {what} {text}")
        return Check(name, len(pairs), worst, problem)

    def _difference(self, actual: Any, expected: Any) -> tuple[float, str]:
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
            tolerance = self.by_tensor.get(id(actual), (None, self.default))[1]
            rtol = tolerance if self.rtol is None else self.rtol
            atol = 2 * tolerance * max(typical, 1e-6) if self.atol is None else self.atol
            close = torch.isclose(a, b, rtol=rtol, atol=atol, equal_nan=True)
        else:
            close = actual.cpu() == expected.cpu()
        error = float((a - b).abs().nan_to_num(0).max())
        wrong = int((~close).sum())
        return error, f"differs in {wrong} of {a.numel()} elements, by up to {error:.3g}" if wrong else ""


class _Checked(nn.Module):
    """Runs one segment as the compiled model would, and compares what it gives."""

    def __init__(
        self,
        parts: Parts,
        segment: Segment,
        backend: str | None,
        eager: dict[str, torch.Tensor],
        compare: _Comparer,
    ) -> None:
        super().__init__()
        self.parts, self.segment, self.eager, self.compare = parts, segment, eager, compare
        self.run = runner(parts, segment, backend)
        self.check = Check(segment.name, 0, 0.0, "")

    def forward(self, *inputs: Any) -> Any:
        parts, segment = self.parts, self.segment
        result = self.run(*inputs)
        outputs = dict(zip(segment.outputs, [result] if len(segment.outputs) == 1 else result))
        pairs = []
        for name, actual in outputs.items():
            self.compare.note(name, actual)
        if segment.engine and parts.runs_engines and parts.engine_weights:
            twin = parts.split.get_submodule(segment.name)(*inputs)
            pairs += [
                (f"{name} (against PyTorch)", a, b)
                for (name, a), b in zip(outputs.items(), pytree.tree_leaves(twin))
            ]
        for name, actual in outputs.items():
            expected, node = self.eager.get(parts.origins.get(name, "")), parts.plan.node(name)
            if (
                expected is not None
                and getattr(actual, "shape", None) == expected.shape
                and actual.dtype == expected.dtype
            ):
                pairs.append((f"{name} ({node.module or node.op})", actual, expected))
        self.check = self.compare(segment.name, pairs)
        return result
