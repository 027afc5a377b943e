"""What ``enabled`` patches in Torch-TensorRT."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from trtsplit.common import process, torch_export
from trtsplit.common import torch_private as private
from trtsplit.converters.layers import catalog
from trtsplit.converters.lowering import shielding, splicing
from trtsplit.converters.torch_trt import host, internals
from trtsplit.converters.torch_trt import lowering as stock
from trtsplit.errors import BuildError, summary
from trtsplit.partitioners.analysis import selectors

log = logging.getLogger("trtsplit")

# 2.14 drops torch_executed_modules. It carries torch_executed_ops to every partition, refit's too.
_MODULE_PREFIX = "trtsplit-module:"


@contextlib.contextmanager
def patched(
    fast: Callable[..., Any], global_: Callable[..., Any], extra: Mapping[str, Any]
) -> Iterator[None]:
    """Torch-TensorRT calls ``fast`` and ``global_``, with ``extra`` added to its own arguments."""

    def adapt(partitioner: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(partitioner)
        def call(gm: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(partitioner).bind(gm, *args, **kwargs).arguments
            given = {**given.pop("controls", {}), **given}
            ops = list(given.get("torch_executed_ops") or ())
            carried = [op for op in ops if isinstance(op, str) and op.startswith(_MODULE_PREFIX)]
            given["torch_executed_ops"] = [op for op in ops if not (isinstance(op, str) and op in carried)]
            given["torch_executed_modules"] = [
                *(given.get("torch_executed_modules") or ()),
                *extra.get("torch_executed_modules", ()),
                *(op.removeprefix(_MODULE_PREFIX) for op in carried),
            ]
            return partitioner(**{**extra, **given})

        return call

    with contextlib.ExitStack() as stack:

        def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
            stack.enter_context(process.replaced(owner, name, wrapper(getattr(owner, name))))

        stack.enter_context(host.stand_ins())
        stack.enter_context(catalog.in_stock_interpreter())
        wrap(internals.PARTITIONING, "fast_partition", lambda _: adapt(fast))
        wrap(internals.PARTITIONING, "global_partition", lambda _: adapt(global_))
        for module in internals.LOWERING_CALLERS:
            wrap(module, "post_lowering", _keeping_effects)
        compiler, refit, backend = internals.LOWERING_CALLERS
        for module in (compiler, refit):
            wrap(module, "pre_export_lowering", _keeping_draws)
        wrap(stock.TRACER, "export", lambda _: torch_export.export)
        wrap(backend, "repair_input_aliasing", _refusing_lost_writes)
        for module, name in internals.COMPILE_NAMES:
            wrap(module, name, _carrying_modules)
        # Torch-TensorRT leaves its last settings in the registry, where they would steer later calls.
        stack.enter_context(internals.registry_settings(internals.REGISTRY.compilation_settings))
        yield


def _keeping_effects(post_lowering: Callable[..., fx.GraphModule]) -> Callable[..., fx.GraphModule]:
    @functools.wraps(post_lowering)
    def call(gm: fx.GraphModule, *args: Any, **kwargs: Any) -> fx.GraphModule:
        # Torch-TensorRT has its own ways with mutated buffers and with collectives; those stay its own.
        if lost := gm.meta.get(internals.UNWRITTEN_BUFFERS_KEY):
            log.warning(
                "Torch-TensorRT doesn't write back the buffers %s between calls; trtsplit.compile does.", lost
            )
        weights = {str(node.target) for node in gm.graph.find_nodes(op="get_attr")}
        with process.paused_gc():
            gm = shielding.shielded(gm, lambda gm: post_lowering(gm, *args, **kwargs), inputs_only=True)
        if shielding.fresh_outputs(gm, weights):
            gm.recompile()
        return gm

    return call


def _keeping_draws(pre_export_lowering: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(pre_export_lowering)
    def call(*args: Any, **kwargs: Any) -> Any:
        program = private.copy_program(pre_export_lowering(*args, **kwargs))
        shielding.anchor_draws(program.graph_module)
        # Torch-TensorRT decomposes this copy next, and then drops it.
        vars(program)["run_decompositions"] = functools.partial(_decomposed, copy.copy(program))
        return program

    return call


def _decomposed(program: ExportedProgram, table: Mapping[Any, Any]) -> ExportedProgram:
    with process.exclusive(), process.paused_gc():
        try:
            return splicing.decompose_program(program, table)
        except Exception as error:
            log.debug("Tracing the whole program: %s", summary(error))
        return program.run_decompositions(dict(table))


def _refusing_lost_writes(clone_inputs: Callable[..., Any]) -> Callable[..., Any]:
    """The torch.compile backend clones every input, which loses writes. On an error it runs the graph in PyTorch."""

    @functools.wraps(clone_inputs)
    def call(gm: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if name := shielding.written_input(gm):
            raise BuildError(
                f"The graph writes to {name} in place, which Torch-TensorRT's torch.compile backend would lose. "
                "Use trtsplit.compile for this model."
            )
        return clone_inputs(gm, *args, **kwargs)

    return call


def _carrying_modules(compile_: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile_)
    def call(*args: Any, **kwargs: Any) -> Any:
        modules = selectors.module_names("torch_executed_modules", kwargs.pop("torch_executed_modules", None))
        ops = selectors.op_names(kwargs.get("torch_executed_ops"))  # a bad name fails before the slow part
        if modules or ops:
            given = selectors.as_list("torch_executed_ops", kwargs.get("torch_executed_ops"))
            kwargs["torch_executed_ops"] = {*given, *(_MODULE_PREFIX + name for name in modules)}
        return compile_(*args, **kwargs)

    return call
