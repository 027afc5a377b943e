"""``compile``: export, lower, place, build."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from trtsplit.common import process
from trtsplit.converters.torch_trt import host
from trtsplit.model import CompiledModel
from trtsplit.pipeline.peers import Peers


def compile(
    model: nn.Module | ExportedProgram,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **settings: Any,
) -> CompiledModel:
    """Cut ``model`` into segments and build a TensorRT engine for each that TensorRT takes.

    ``args``, ``kwargs`` and ``dynamic_shapes`` are as for ``torch.export.export``; an ExportedProgram
    needs none of them. ``model`` isn't changed. The settings are listed in docs/settings.md.
    """
    process.collect_if_owed()
    peers = Peers(model)
    with peers.sharing_errors(), host.session():
        # Imported here, since importing them imports Torch-TensorRT, which needs the session.
        from trtsplit.pipeline.job import Job
        from trtsplit.pipeline.stages import Request

        request = Request.of(settings, peers)
        job = Job(request, model, args, kwargs, dynamic_shapes)
    return CompiledModel(job.run(), request.steps.fallback_backend, job)
