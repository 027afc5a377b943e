"""A user's model to an ExportedProgram on the device that it will run on."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from trtsplit.common import torch_export
from trtsplit.common import torch_private as private
from trtsplit.common.process import exclusive, paused_gc
from trtsplit.common.torch_bodies import failed_in_a_body, traced_with_sources
from trtsplit.common.torch_subclasses import with_plain_weights
from trtsplit.converters.lowering import recurrent
from trtsplit.converters.torch_trt import host
from trtsplit.errors import ModelError, SettingsError, summary
from trtsplit.pipeline.buffers import warning_of_counters, with_plain_buffers


def export(model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise SettingsError(
                "An ExportedProgram's shapes are fixed: give dynamic_shapes to torch.export.export."
            )
        return with_plain_buffers(with_plain_weights(model))
    if not isinstance(model, nn.Module):
        raise ModelError(f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}.")
    if args is None and not kwargs:
        raise ModelError("An nn.Module needs example inputs: trtsplit.compile(model, (x,)).")
    args, kwargs = as_args(args), dict(kwargs or {})
    try:
        if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows tensors by identity
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
        with (
            exclusive(),
            paused_gc(),
            recurrent.kept_whole(model),
            traced_with_sources(model),
            warning_of_counters(model),
            _mode(model),
        ):
            program = _trace(model, *_distinct((args, kwargs)), dynamic_shapes=dynamic_shapes)
        recurrent.reveal(program.graph_module)
        return with_plain_buffers(with_plain_weights(program))
    except ModelError:
        raise
    except Exception as error:
        if failed_in_a_body(error) and torch.is_grad_enabled():  # torch can't differentiate every loop
            with torch.no_grad():
                return export(model, args, kwargs, dynamic_shapes)
        hint = "Check that the model runs on these inputs; torch.export.draft_export shows what stops the export."
        if "data-dependent" in str(error):
            hint = "It branches on a tensor's value: use torch.cond or torch.where there."
        elif "__obj_flatten__" in str(error):
            hint = "It holds a TorchScript object, as quantize_dynamic's modules do. Quantize with torchao instead."
        elif "Constraints violated" in str(error):
            hint = " ".join(str(error).partition("\n")[2].partition("The error above")[0].split())[:600]
        elif failed_in_a_body(error) and (
            cause := str(error).partition("\n")[2].partition("Hint:")[0].split()
        ):
            hint = " ".join(cause)[:600]  # the first line says only that a body couldn't be traced
        raise ModelError(f"{type(model).__name__} can't be exported: {summary(error)}\n{hint}") from error


def _trace(*args: Any, **kwargs: Any) -> ExportedProgram:
    """Only a strict export follows a tensor that is given as a size, as OPT gives its cache's position."""
    try:
        return torch_export.export(*args, **kwargs)
    except RuntimeError as error:
        if "get value out of a tracing tensor" in str(error):
            with contextlib.suppress(Exception):  # the first error says more
                return torch.export.export(*args, **kwargs, strict=True)
        raise


def _mode(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Parameters that were made in inference mode can be traced only in it."""
    made_there = any(weight.requires_grad and weight.is_inference() for weight in model.parameters())
    return torch.inference_mode() if made_there else contextlib.nullcontext()


def _distinct(examples: Any) -> Any:
    """Export would take one tensor, given twice as in ``attention(x, x, x)``, for one input."""
    leaves, spec = private.pytree.tree_flatten(examples)
    seen: set[int] = set()
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            leaves[i] = leaf.clone() if id(leaf) in seen else leaf
            seen.add(id(leaf))
    return private.pytree.tree_unflatten(leaves, spec)


def as_args(args: Any) -> tuple[Any, ...]:
    return () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)


def gpu_of(program: ExportedProgram) -> torch.device | None:
    return host.gpu_in(program.graph)
