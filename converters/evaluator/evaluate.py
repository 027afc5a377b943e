"""The evaluator: a network's outputs, computed with torch on the CPU by the documented meaning of each layer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from trtsplit.common import torch_private as private
from trtsplit.converters.evaluator.bindings import bound_dtype, check_bindings
from trtsplit.converters.evaluator.errors import BadBinding, EvaluationError, NotChecked, Undefined, WouldFail
from trtsplit.converters.evaluator.run import CONTROL_FLOW, Run
from trtsplit.converters.evaluator.steps import HELD_AS, Step, Steps, Wire
from trtsplit.converters.evaluator.values import RULES
from trtsplit.converters.evaluator.weights import Noted

__all__ = ["BadBinding", "Definition", "EvaluationError", "Evaluator", "NotChecked", "Undefined", "WouldFail"]


class Definition(NamedTuple):
    """A network that was made by hand: TensorRT's own object, its profiles, and its noted weights."""

    net: Any
    profiles: Sequence[Any]
    noted: Noted


class Evaluator:
    """Called like an engine: on a list of tensors, one for each input binding, it gives one for each output.

    ``network`` is our ``Network`` or a ``Definition``. Making the evaluator raises ``NotChecked`` for a
    plugin or an unknown layer. A call raises ``BadBinding`` for inputs that an engine would refuse, and
    ``Undefined`` if an output depends on something that TensorRT leaves undefined.

    The outputs are new, dense tensors on the CPU. The output of a cache update is the exception: as in an
    engine, it is the input itself, written in place.

    ``watched`` are tensors inside the network whose values can be taken from a run, see ``running``.
    """

    def __init__(self, network: Any, watched: Iterable[Wire] = ()) -> None:
        self.network = network  # it owns the memory of the weights
        if not isinstance(network, Definition):
            network = Definition(network.ctx.net, network.optimization_profiles or (), network.noted_weights)
        self.profiles = list(network.profiles)
        self.steps = steps = Steps(network.net, network.noted, watched)
        for step in steps.live:
            if step.kind not in RULES and step.kind not in CONTROL_FLOW:
                what = "a plugin" if "PLUGIN" in step.kind else "of a kind that the evaluator doesn't know"
                raise NotChecked(f"{step} is {what}")
            if step.kind == "FILL" and step.layer.operation.name != "LINSPACE":
                raise NotChecked(f"{step} draws random numbers")
        self._updates = [step for step in steps.live if step.kind == "KV_CACHE_UPDATE"]

    def __call__(self, inputs: Sequence[torch.Tensor], profile: int | None = None) -> list[torch.Tensor]:
        """``profile`` is the optimization profile to use; by default, any that the inputs fit."""
        with self.running(inputs, profile) as run:
            return self.finish(run, inputs)

    @contextlib.contextmanager
    def running(self, inputs: Sequence[torch.Tensor], profile: int | None = None) -> Iterator[Run]:
        """A run in which nothing is computed yet. ``take`` watched tensors from it, then ``finish`` it."""
        if profile is not None and not 0 <= profile < max(len(self.profiles), 1):
            raise BadBinding(f"The network has no optimization profile {profile}.")
        profiles = self.profiles if profile is None else self.profiles[profile : profile + 1]
        with private.real_tensors(), torch.no_grad(), torch.autocast("cpu", enabled=False), _on_cpu():
            wires = self.steps.inputs
            check_bindings(wires, inputs, profiles)
            yield Run(
                self.steps, [x.detach().to("cpu", HELD_AS[w.dtype.name]) for w, x in zip(wires, inputs)]
            )

    def finish(self, run: Run, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The outputs of ``run``. Caches among ``inputs`` are written only once all of them are known."""
        caches = {step.outputs[0]: self._cache(step, inputs) for step in self._updates}
        run.check_assertions()
        outputs = {
            wire: run.take(wire)
            .defined()
            .to(bound_dtype(wire), memory_format=torch.contiguous_format, copy=True)
            .contiguous()
            for wire in self.steps.outputs
        }
        return [caches[wire].copy_(x) if wire in caches else x for wire, x in outputs.items()]

    def _cache(self, update: Step, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """The input that a cache update writes."""
        steps, wire = self.steps, update.inputs[0]
        position = next((i for i, known in enumerate(steps.inputs) if known is wire), None)
        if position is None or not update.outputs[0].is_network_output:
            raise WouldFail(f"{update} must read an input of the network and give one of its outputs")
        readers = {s for s in steps.live if s.kind != "SHAPE" and any(w is wire for w in s.inputs)} - {update}
        if readers and (late := readers - steps.needed_by([update])):
            first = min(late, key=lambda step: step.index)
            raise Undefined(f"{first} reads a cache that {update} may or may not have written by then")
        if not inputs[position].is_contiguous():
            raise BadBinding(f"{steps.inputs[position].name} is written in place, so it must be contiguous.")
        return inputs[position]


def _on_cpu() -> contextlib.AbstractContextManager[Any]:
    """New tensors go to the CPU, whatever the user's default. Saying so slows each op, so only if needed."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
