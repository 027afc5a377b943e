"""Running a compiled model through its networks here, and through its engines on a GPU.

    @on_networks_and_engines
    def test_something(through):
        assert_matches(through(trtsplit.compile(model, args)), model, args)

A dry run is enough for ``through_networks``; ``through_engines`` builds its engines.
"""

from dataclasses import replace

import pytest

from trtsplit.model import CompiledModel
from trtsplit.runtime.runners import link, runner


class _Counted(CompiledModel):
    """Shares the weights and state of a compiled model. A call in which nothing of TensorRT's ran fails."""

    what = ""

    def __init__(self, compiled, parts):
        super().__init__(parts, compiled._backend, compiled._job)

    @property
    def runs(self):
        """How many networks or engines have run so far."""
        modules = self._program[0].modules() if self._program else ()
        return sum(getattr(module, "runs", 0) for module in modules)

    def forward(self, *args, **kwargs):
        result = super().forward(*args, **kwargs)
        assert self.runs, f"no {self.what} ran: {self.plan!r}"
        return result


class _Networks(_Counted):
    what = "network"

    def _link(self):
        from trtsplit.pipeline.networks import EvaluatedSegment

        parts, build = self._parts, self._job.request.build

        def make(parts, s):
            return EvaluatedSegment(parts, s, build) if s.engine else runner(parts, s, self._backend, make)

        return link(parts, {s.name: make(parts, s) for s in parts.plan.segments})


class _Engines(_Counted):
    what = "engine"


def through_networks(compiled):
    """Like ``compiled``, with the evaluator in place of each engine."""
    return _Networks(compiled, replace(compiled._parts, engines={}))


def through_engines(compiled):
    """Like ``compiled``, on a GPU."""
    job = compiled._job
    if job is not None and job.request.steps.dryrun:
        job.request = replace(job.request, steps=replace(job.request.steps, dryrun=False))
        compiled.rebuild()
    return _Engines(compiled, compiled._parts)


#: Runs a test twice, giving it one of the two functions above as ``through``.
on_networks_and_engines = pytest.mark.parametrize(
    "through",
    [
        pytest.param(through_networks, id="networks"),
        pytest.param(through_engines, id="engines", marks=pytest.mark.gpu),
    ],
)
