"""A compiled model's networks: converting its segments again, and running the evaluator in an engine's place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from trtsplit.common import torch_private as private
from trtsplit.converters.engines.boundary import Boundary
from trtsplit.converters.engines.network import Network
from trtsplit.converters.evaluator.evaluate import Evaluator
from trtsplit.converters.torch_trt import host, internals
from trtsplit.converters.torch_trt.settings import BuildSettings
from trtsplit.partitioners.plan_records import Segment
from trtsplit.runtime.parts import Parts
from trtsplit.runtime.runners import boundary_of


@contextlib.contextmanager
def converting(build: BuildSettings) -> Iterator[None]:
    """What the converters need around them, outside a compile."""
    with host.session(), internals.registry_settings(build.trt), host.working_on_cpu(), torch.no_grad():
        yield


class EvaluatedSegment(nn.Module):
    """Called like an engine's segment. Its network is made on the first call, and evaluated on the CPU."""

    def __init__(self, parts: Parts, segment: Segment, build: BuildSettings) -> None:
        super().__init__()
        self.parts, self.segment, self.build = parts, segment, build
        self.runs = 0
        self._made: tuple[Boundary, Evaluator] | None = None

    def forward(self, *inputs: Any) -> Any:
        if self._made is None:
            graph: fx.GraphModule = private.fetch(self.parts.split, self.segment.name)
            with converting(self.build):
                network = Network(graph, self.build)
                record = network.seal()
            self._made = boundary_of(self.parts, self.segment, record), Evaluator(network)
        return self._made[0].call(self._execute, inputs)

    def _execute(self, inputs: list[torch.Tensor], profile: int) -> Sequence[torch.Tensor]:
        assert self._made is not None
        boundary, evaluator = self._made
        outputs = evaluator(inputs, profile)
        self.runs += 1
        return [output.to(boundary.device) for output in outputs]
