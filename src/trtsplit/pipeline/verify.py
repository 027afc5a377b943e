"""Comparing a compiled model with eager, segment by segment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, TypeGuard

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from trtsplit.common import torch_private as private
from trtsplit.common.torch_private import pytree
from trtsplit.errors import ModelError, SettingsError, TrtsplitError, summary
from trtsplit.model import CompiledModel
from trtsplit.partitioners.analysis.draws import draws_undone
from trtsplit.partitioners.placement.options import check_flag
from trtsplit.partitioners.plan_records import Segment
from trtsplit.pipeline.export import as_args, export, gpu_of
from trtsplit.pipeline.origins import origin_keys
from trtsplit.pipeline.verify_networks import Networks
from trtsplit.pipeline.verify_result import Check, Verification
from trtsplit.pipeline.verify_values import Comparer, copies_of
from trtsplit.runtime.devices import Mover
from trtsplit.runtime.parts import Parts
from trtsplit.runtime.runners import link, runner
from trtsplit.runtime.signature import Signature
from trtsplit.storage.graph_json import encode_spec


def verify(
    compiled: CompiledModel,
    model: nn.Module | ExportedProgram,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    networks: bool = True,
) -> Verification:
    """Run ``compiled`` and ``model`` on the same inputs and seed, and name the first segment that differs.

    Each segment's outputs are compared with the ops of ``model`` that they came from, and on a GPU each
    engine also with its segment in PyTorch. With ``networks``, each engine's network is evaluated on the
    CPU and compared op by op: that checks its conversion, not TensorRT's kernels. Both models' buffers
    and the inputs are left as they were.
    """
    if not isinstance(compiled, CompiledModel):
        raise ModelError(
            "verify(compiled, model, args) takes the result of trtsplit.compile or trtsplit.load first, "
            f"not {type(compiled).__name__}."
        )
    if any(t is not None and not (isinstance(t, Real) and t >= 0) for t in (rtol, atol)):
        raise SettingsError("rtol and atol must be numbers, 0 or more.")
    check_flag("networks", networks)
    if isinstance(model, ExportedProgram) and args is None and kwargs is None and model.example_inputs:
        args, kwargs = model.example_inputs
    args, kwargs = as_args(args), dict(kwargs or {})
    parts = compiled._ready()
    flat = parts.signature.flatten(args, kwargs)
    on_cpu = [flat[index] for index in parts.plan.on_cpu.inputs]
    program = export(model, args, kwargs, None)
    reference = private.unlifted(program)
    if parts.device and not gpu_of(program):
        reference = Mover(parts.device, True, parts.plan.on_cpu._replace(weights=())).module(reference)
    for name, copy in _buffer_copies(reference).items():
        private.attach(reference, name, copy, replace=True)
    for name in parts.state:  # both start from the compiled model's state, and leave it as it is
        private.attach(reference, name, parts.weights[name].clone(), replace=True)

    def run(call: Any) -> tuple[Any, list[Any]]:
        """The results, and the inputs afterwards."""
        copies = copies_of((args, kwargs), parts.device, on_cpu)
        with draws_undone(program.graph_module, [parts.device], seed=0), torch.no_grad():
            return pytree.tree_leaves(call(*copies)), parts.signature.flatten(*copies)

    recorder = _Recorder(reference, origin_keys(program.graph), set(parts.origins.values()))
    eager = Signature.of(reference, program)
    try:
        expected = run(lambda a, k: recorder.run(*eager.flatten(a, k), enable_io_processing=False))
        if isinstance(model, nn.Module) and not parts.state and parts.device is None:
            # Export itself may have changed what it computes.
            expected = run(lambda a, k: torch.func.functional_call(model, _buffer_copies(model), a, k))
    except Exception as error:
        raise ModelError(f"The eager model fails on these inputs: {summary(error)}") from error
    found = Networks(compiled, model, args, kwargs, rtol, atol) if networks else None
    session = _Session(parts, compiled._backend, recorder.seen, Comparer(parts, rtol, atol), found)
    split = link(parts, {s.name: session.checked(parts, s) for s in parts.plan.segments})
    for name in parts.state:
        private.attach(split, name, parts.weights[name].clone(), replace=True)
    try:
        actual = run(lambda a, k: split(*parts.signature.flatten(a, k)))
    except _SegmentFailed:
        return _explained(session.result(), parts, model, expected[0])
    request = getattr(compiled._job, "request", None)
    results = expected[0]
    if request and request.build.trt.enable_autocast:  # it asks for other float types than eager's
        results = list(map(_in_precision_of, actual[0], results))
    pairs = [(f"output {i}", a, b) for i, (a, b) in enumerate(zip(actual[0], results))]
    pairs += [
        (f"the input {i.name}", a, b) for i, a, b in zip(parts.signature.inputs, actual[1], expected[1])
    ]
    pairs += [
        (f"the buffer {n}", private.fetch(split, n), private.fetch(reference, n)) for n in sorted(parts.state)
    ]
    final = session.compare("outputs", pairs)._replace(compared=len(actual[0]))
    if (layout := _layout(parts.signature.out_spec)) != (wanted := _layout(eager.out_spec)):
        final = final._replace(problem=f"DIVERGES: the outputs are laid out as {layout}, not {wanted}")
    session.record(final)
    return _explained(session.result(), parts, model, expected[0])


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _in_precision_of(actual: Any, expected: Any) -> Any:
    return expected.to(actual.dtype) if _is_float(actual) and _is_float(expected) else expected


def _explained(
    result: Verification, parts: Parts, model: nn.Module | ExportedProgram, outputs: list[Any]
) -> Verification:
    """``result`` with what the model or the inputs given, rather than the compile, may have to do with it."""
    hints = [
        f"Output {i} is all NaN in eager, so it says little: try other inputs."
        for i, value in enumerate(outputs)
        if _is_float(value) and _is_plain(value) and value.numel() and (value != value).all()
    ]
    if not result and not result.first_wrong_op:
        if other := _other_weights(parts, model):
            more = f" and {len(other) - 1} more" if len(other) > 1 else ""
            hints.append(f"The model given has other weights than the compiled one: {other[0]}{more}.")
        if isinstance(model, nn.Module) and model.training:
            hints.append("The model given is in training mode. If it was compiled after eval(), call that.")
    return replace(result, hints=tuple(hints))


def _other_weights(parts: Parts, model: nn.Module | ExportedProgram) -> list[str]:
    """Of those that the compiled model holds under the model's own names."""
    return [
        name
        for name, given in (*model.named_parameters(), *model.named_buffers())
        if name not in parts.state
        and _is_plain(given)
        and _is_plain(own := parts.weights.get(name))
        and (own.dtype, own.shape) == (given.dtype, given.shape)
        and not _same_bits(own, given)
    ]


def _is_plain(value: Any) -> TypeGuard[torch.Tensor]:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(*(t.detach().contiguous().view(-1).view(torch.uint8).cpu() for t in (a, b)))


def _buffer_copies(module: nn.Module) -> dict[str, torch.Tensor]:
    """The model given may write buffers that the compiled model doesn't, as after ``train()``."""
    copies = {id(held): held.detach().clone() for held in module.buffers() if _is_plain(held)}
    named = module.named_buffers(remove_duplicate=False)
    return {name: copies[id(held)] for name, held in named if id(held) in copies}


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


class _SegmentFailed(TrtsplitError):
    """A segment raised an error where eager didn't, so the run can't go on."""


class _Session:
    """What the segments of one verification share, and what they have found, in the order that they ended."""

    def __init__(
        self,
        parts: Parts,
        backend: str | None,
        eager: dict[str, torch.Tensor],
        compare: Comparer,
        networks: Networks | None,
    ) -> None:
        self.parts, self.backend, self.eager = parts, backend, eager
        self.compare, self.networks = compare, networks
        self.checks: dict[str, Check] = {}

    def checked(self, parts: Parts, segment: Segment) -> nn.Module:
        return _Checked(self, parts, segment)

    def record(self, check: Check) -> None:
        """A segment in a loop runs many times. Its first problem is the one that is kept."""
        before = self.checks.get(check.name, check)
        worst = max(before.max_error, check.max_error)
        self.checks[check.name] = check._replace(max_error=worst, problem=before.problem or check.problem)

    def result(self) -> Verification:
        checks = tuple(self.checks.values())
        return Verification(
            self.parts.runs_engines,
            checks,
            next((check.name for check in checks if check.problem), None),
            self.networks.results() if self.networks else (),
            self.networks.note if self.networks else "",
        )


class _Checked(nn.Module):
    """Runs one segment as the compiled model would, and compares what it gives."""

    def __init__(self, session: _Session, parts: Parts, segment: Segment) -> None:
        super().__init__()
        self.session, self.parts, self.segment = session, parts, segment
        self.name = parts.prefix + segment.name
        self.run = runner(parts, segment, session.backend, session.checked)

    def forward(self, *inputs: Any) -> Any:
        session, parts, segment = self.session, self.parts, self.segment
        network = None
        if segment.engine and session.networks:
            network = session.networks.check(self.name, parts.plan, segment, inputs)
        twin = None
        try:
            if segment.engine and parts.runs_engines and parts.engine_weights:
                graph = parts.on_device(private.fetch(parts.split, segment.name), engines=True)
                twin = graph(*copies_of(inputs))  # first, and on copies: the engine may write its inputs
            result = self.run(*inputs)
        except TrtsplitError:
            raise
        except Exception as error:
            session.record(Check(self.name, 0, 0.0, f"FAILS where eager doesn't: {summary(error)}"))
            raise _SegmentFailed from error
        outputs = dict(zip(segment.outputs, [result] if len(segment.outputs) == 1 else result or ()))
        for name, actual in outputs.items():
            session.compare.note(parts.prefix + name, actual)
        twins = zip(outputs.items(), [] if twin is None else pytree.tree_leaves(twin))
        own = session.compare(self.name, [(f"{name} (against PyTorch)", a, b) for (name, a), b in twins])
        check = session.compare(self.name, self._against_eager(outputs))
        problem = own.problem or check.problem
        if network and network.wrong:
            problem = f"DIVERGES: its network is wrong at {network.wrong.node}, a fault of the conversion"
        elif network and own.problem and not network.unchecked:
            problem += ". Its network is right, so this comes from TensorRT's rounding or kernels"
        worst = max(own.max_error, check.max_error)
        session.record(Check(self.name, own.compared + check.compared, worst, problem))
        return result

    def _against_eager(self, outputs: dict[str, Any]) -> list[tuple[str, Any, Any]]:
        pairs = []
        for name, actual in outputs.items():
            expected, node = (
                self.session.eager.get(self.parts.origins.get(name, "")),
                self.parts.plan.node(name),
            )
            if (
                expected is not None
                and getattr(actual, "shape", None) == expected.shape
                and actual.dtype == expected.dtype
            ):
                pairs.append((f"{name} ({node.module or node.op})", actual, expected))
        return pairs
