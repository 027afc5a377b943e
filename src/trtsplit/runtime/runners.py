"""What runs each segment, and the program that calls them in turn."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from trtsplit.common import torch_private as private
from trtsplit.common.torch_sandbox import without_autocast
from trtsplit.converters.engines.boundary import Boundary, current
from trtsplit.converters.engines.engine import Engine
from trtsplit.errors import SettingsError
from trtsplit.partitioners.plan import Segment
from trtsplit.runtime.bodies import bodies_in
from trtsplit.runtime.devices import call_with_copies
from trtsplit.runtime.parts import Parts

# Inductor would reorder these or draw other numbers than eager, so their segments stay eager.
_EAGER_ONLY = frozenset(("random", "collective", "side_effect", "mode", "higher_order"))


#: The one interface for running a segment: given it, a module with the segment's inputs and outputs.
Runner = Callable[[Parts, Segment], nn.Module]


def runner(parts: Parts, segment: Segment, backend: str | None, inside: Runner | None = None) -> nn.Module:
    """What runs ``segment`` on this host: a module that is called like the segment's own.

    The segments of its bodies are run by what ``inside`` gives, or else in the same way.
    """
    child = private.fetch(parts.split, segment.name)
    if segment.engine and parts.runs_engines and parts.device is not None:
        from trtsplit.converters.engines.engine_module import EngineModule

        boundary = boundary_of(parts, segment, parts.engines[segment.name])
        return EngineModule(boundary, parts.runtime_flags, in_body=bool(parts.prefix))
    child = parts.on_device(child)
    if found := list(bodies_in(parts, segment)):
        child, make = private.copy_module(child), inside or partial(runner, backend=backend)
        for path, body in found:
            private.attach(child, path, link(body, {s.name: make(body, s) for s in body.plan.segments}))
        return child
    nodes = [parts.plan.node(name) for name in segment.nodes]
    causes = {cause.kind for node in nodes for cause in node.causes}
    unrolls = any(node.counts_as > 1 for node in nodes)  # Inductor would trace a recurrent layer step by step
    if backend == "inductor" and not segment.engine and causes.isdisjoint(_EAGER_ONLY) and not unrolls:
        return _Inductor(child)
    return child


def boundary_of(parts: Parts, segment: Segment, engine: Engine) -> Boundary:
    twin = private.fetch(parts.split, segment.name)
    in_pytorch = partial(parts.on_device, twin) if parts.engine_weights else None
    return Boundary(parts.plan, segment, engine, parts.device or torch.device("cpu"), twin, in_pytorch)


class _Inductor(nn.Module):
    def __init__(self, segment: Any) -> None:
        super().__init__()
        segment.real_recompile()
        self.run = torch.compile(segment.forward, backend="inductor")

    def forward(self, *inputs: Any) -> Any:
        return self.run(*inputs)


def link(parts: Parts, children: Mapping[str, nn.Module]) -> fx.GraphModule:
    """The split graph with flat inputs and outputs, calling ``children`` for its segments."""
    program = private.copy_module(parts.on_device(parts.split, children=False))
    private.use_flat_calls(program.graph)
    for name, child in children.items():
        private.attach(program, name, child)
    return program


def run_on(parts: Parts, program: Callable[..., Any], inputs: list[Any]) -> Any:
    """Run on the model's GPU. If no input is there, the results come back to where the inputs are."""
    device, on_cpu = parts.device, parts.plan.on_cpu
    if device is None:
        with without_autocast():
            return program(*inputs)
    places = {i: x.device for i, x in enumerate(inputs) if torch.is_tensor(x) and i not in on_cpu.inputs}
    home = device if device in places.values() else next(iter(places.values()), device)
    with current(device), without_autocast():
        results = call_with_copies(program, inputs, {i: device for i in places if places[i] != device})
    if home == device and not on_cpu.outputs:
        return results
    return [
        x.to("cpu" if i in on_cpu.outputs else home) if torch.is_tensor(x) and x.device == device else x
        for i, x in enumerate(results)
    ]


def check_backend(backend: Any) -> None:
    if backend not in (None, "eager", "inductor"):
        raise SettingsError(f'fallback_backend must be "eager" or "inductor", not {backend!r}.')
