"""The GPU that a compile is for, and what must hold while it is compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from trtsplit.common.torch_private import pytree
from trtsplit.converters.engines.boundary import current
from trtsplit.converters.torch_trt import host
from trtsplit.converters.torch_trt.settings import BuildSettings, for_gpu
from trtsplit.pipeline.export import as_args, export, gpu_of
from trtsplit.pipeline.ranges import find_spans, tracing_as_exported
from trtsplit.pipeline.small_sizes import watching_comparisons


def export_for(
    build: BuildSettings, model: Any, args: Any, kwargs: Any, dynamic_shapes: Any
) -> tuple[ExportedProgram, BuildSettings]:
    """The exported program, and ``build`` with its GPU and the ranges of its sizes."""
    source = model if isinstance(model, nn.Module) else None
    gpu = None
    if build.offload and source is not None and not hasattr(source, "_trtsplit_ranks"):
        tensors = [*source.parameters(), *filter(torch.is_tensor, pytree.tree_leaves((args, kwargs)))]
        if gpu := next((tensor.device for tensor in tensors if tensor.is_cuda), None):
            if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows tensors by identity
                dynamic_shapes = dynamic_shapes.dynamic_shapes(source, as_args(args), kwargs)
            source.cpu()
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    with watching_comparisons() as comparisons:
        program = export(model, args, kwargs, dynamic_shapes)
    if host.has_gpu():
        gpu = gpu_of(program) or gpu
        index = gpu.index if gpu else build.trt.device.gpu_id
        build = for_gpu(build, index, torch.cuda.get_device_capability(index))
    spans = find_spans(program, source, dynamic_shapes, comparisons, build.profiles)
    return program, replace(build, spans=spans)


@contextlib.contextmanager
def compiling(program: ExportedProgram, build: BuildSettings) -> Iterator[None]:
    """A program that was exported on the CPU is lowered there too, so its weights stay off the GPU."""
    with (
        current(build.gpu),
        contextlib.nullcontext() if gpu_of(program) else host.working_on_cpu(),
        tracing_as_exported(program) if build.edition > 1 else contextlib.nullcontext(),
    ):
        yield
