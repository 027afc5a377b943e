"""Shared by the runtime's tests."""

from dataclasses import replace

import torch

import trtsplit
from tests.networks import _Counted, through_engines
from tests.support import assert_same
from trtsplit.converters.engines.boundary import Boundary, BoundEngine
from trtsplit.converters.torch_trt import host
from trtsplit.model import CompiledModel
from trtsplit.pipeline.peers import Peers
from trtsplit.runtime.runners import link, runner

# Engines may compute float32 in TF32.
TOLERANCE = {"rtol": 2e-2, "atol": 2e-2} if torch.cuda.is_available() else {"rtol": 1e-4, "atol": 1e-4}


def assert_close(actual, expected, **tolerance):
    assert_same(actual, expected, **TOLERANCE | tolerance)


def eager(model):
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def with_profiles(model, args, dynamic_shapes, profiles, **settings):
    """``trtsplit.compile``, with a list of Choices for each optimization profile."""
    with host.session():
        from trtsplit.pipeline.job import Job
        from trtsplit.pipeline.stages import Request

        request = Request.of({"min_block_size": 1, **settings}, Peers(model))
        request = replace(request, build=replace(request.build, profiles=profiles))
        job = Job(request, model, args, None, dynamic_shapes)
    return CompiledModel(job.run(), None, job)


def through_stored(through, stored, fresh):
    """``stored``, from a folder or the cache, through its engines or through the networks of ``fresh``.

    Only the arithmetic is borrowed from ``fresh``: the boundary is made from what was stored.
    """
    if through is through_engines:
        return through(stored)
    from trtsplit.converters.engines.network import Network
    from trtsplit.converters.evaluator.evaluate import Evaluator
    from trtsplit.pipeline.networks import converting

    parts, build, cpu = stored._parts, fresh._job.request.build, torch.device("cpu")

    class Borrowed(BoundEngine):
        runs = 0

        def __init__(self, segment):
            with converting(build):
                network = Network(getattr(fresh._parts.split, segment.name), build)
                network.seal()
            twin, evaluator = getattr(parts.split, segment.name), Evaluator(network)

            def execute(inputs, profile):
                self.runs += 1
                return [output.to(parts.device or cpu) for output in evaluator(inputs, profile)]

            engine = parts.engines[segment.name]
            super().__init__(Boundary(parts.plan, segment, engine, parts.device or cpu, twin), execute)

    class Stored(_Counted):
        what = "network"

        def _link(self):
            segments = parts.plan.segments
            return link(
                parts, {s.name: Borrowed(s) if s.engine else runner(parts, s, None) for s in segments}
            )

    return Stored(stored, replace(parts, engines={}))


def saved_and_loaded(compiled, folder, **options):
    compiled.save(folder, **options)
    return trtsplit.load(folder)
