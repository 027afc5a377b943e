"""``compile``: export, lower, place, build."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from trtsplit.common import process
from trtsplit.converters.spans import Choice
from trtsplit.converters.torch_trt import host
from trtsplit.errors import SettingsError
from trtsplit.model import CompiledModel
from trtsplit.pipeline.peers import Peers


def compile(
    model: nn.Module | ExportedProgram | None = None,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **settings: Any,
) -> CompiledModel:
    """Cut ``model`` into segments and build a TensorRT engine for each that TensorRT takes.

    ``args``, ``kwargs`` and ``dynamic_shapes`` are as for ``torch.export.export``; an ExportedProgram
    needs none of them. The arguments of ``torch_tensorrt.compile`` work too: ``inputs``, ``arg_inputs``,
    ``kwarg_inputs``, ``ir``, and ``Input`` for a tensor. ``model`` isn't changed. The settings are listed
    in docs/settings.md.
    """
    model = settings.pop("module", None) if model is None else model
    if isinstance(args, str):  # Torch-TensorRT's second and third arguments are ir and inputs
        settings["ir"], args, kwargs = args, kwargs, None
    ir = settings.pop("ir", "dynamo")
    if ir == "torch_compile":
        for name in ("inputs", "arg_inputs", "kwarg_inputs"):
            settings.pop(name, None)
        compiled: Any = torch.compile(
            model, backend="trtsplit", dynamic=settings.pop("dynamic", None), options=settings
        )
        return compiled
    if ir not in ("dynamo", "default"):
        raise SettingsError(
            f'ir must be "dynamo" or "torch_compile", not {ir!r}: trtsplit works on FX graphs.'
        )
    return compile_for(model, args, kwargs, dynamic_shapes, settings)


def compile_for(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    settings: dict[str, Any],
    profiles: tuple[tuple[Choice, ...], ...] = (),
) -> CompiledModel:
    """``compile``, with the optimization ``profiles`` given outright."""
    process.collect_if_owed()
    peers = Peers(model)
    with peers.sharing_errors(), host.session():
        # Imported here, since importing them imports Torch-TensorRT, which needs the session.
        from trtsplit.pipeline.job import Job
        from trtsplit.pipeline.porting import Examples, take_examples
        from trtsplit.pipeline.stages import Request

        examples = take_examples(model, Examples(args, kwargs, dynamic_shapes, profiles), settings)
        request = Request.of(settings, peers)
        request = replace(request, build=replace(request.build, profiles=examples.profiles))
        job = Job(request, model, examples.args, examples.kwargs, examples.dynamic_shapes)
    return CompiledModel(job.run(), request.steps.fallback_backend, job)
