"""What runs each segment, and the program that calls them in turn."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx, nn

from trtsplit.common import torch_private as private
from trtsplit.errors import SettingsError
from trtsplit.partitioners.plan import Segment
from trtsplit.runtime.parts import Parts

# Inductor would reorder these or draw other numbers than eager, so their segments stay eager.
_EAGER_ONLY = frozenset(("random", "collective", "side_effect", "mode", "higher_order"))


#: The one interface for running a segment: given it, a module with the segment's inputs and outputs.
Runner = Callable[[Parts, Segment], nn.Module]


def runner(parts: Parts, segment: Segment, backend: str | None) -> nn.Module:
    """What runs ``segment`` on this host: a module that is called like the segment's own."""
    child = parts.split.get_submodule(segment.name)
    if segment.engine and parts.runs_engines and parts.device is not None:
        from trtsplit.converters.engines.engine_module import EngineModule

        return EngineModule(
            parts.plan, segment, parts.engines[segment.name], parts.device, parts.runtime_flags
        )
    causes = {cause.kind for name in segment.nodes for cause in parts.plan.node(name).causes}
    if backend == "inductor" and not segment.engine and causes.isdisjoint(_EAGER_ONLY):
        return _Inductor(child)
    return child


class _Inductor(nn.Module):
    def __init__(self, segment: Any) -> None:
        super().__init__()
        segment.real_recompile()
        self.run = torch.compile(segment.forward, backend="inductor")

    def forward(self, *inputs: Any) -> Any:
        return self.run(*inputs)


def link(parts: Parts, children: Mapping[str, nn.Module]) -> fx.GraphModule:
    """The split graph with flat inputs and outputs, calling ``children`` for its segments."""
    program = private.copy_module(parts.split)
    private.use_flat_calls(program.graph)
    for name, child in children.items():
        private.attach(program, name, child)
    return program


def run_on(device: torch.device | None, program: Callable[..., Any], inputs: list[Any]) -> Any:
    """Run on ``device``. If the inputs are on the CPU, results and writes to them come back there."""
    visitors = [
        i for i, x in enumerate(inputs) if device and isinstance(x, torch.Tensor) and x.device != device
    ]
    if not visitors or any(isinstance(x, torch.Tensor) and x.device == device for x in inputs):
        return program(*inputs)
    with torch.inference_mode(False), torch.no_grad():
        moved = [x.to(device) if i in visitors else x for i, x in enumerate(inputs)]
    before = [private.version_of(moved[i]) for i in visitors]
    results = program(*moved)
    for i, version in zip(visitors, before):
        if private.version_of(moved[i]) != version:
            inputs[i].copy_(moved[i])
    home = inputs[visitors[0]].device
    return [result.to(home) if isinstance(result, torch.Tensor) else result for result in results]


def check_backend(backend: Any) -> None:
    if backend not in (None, "eager", "inductor"):
        raise SettingsError(f'fallback_backend must be "eager" or "inductor", not {backend!r}.')
