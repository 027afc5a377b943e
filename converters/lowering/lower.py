"""An exported program to the ATen graph that Torch-TensorRT's converters know."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trtsplit.common import torch_private as private
from trtsplit.common.torch_sandbox import without_autocast
from trtsplit.common.torch_tracing import forget_calls
from trtsplit.converters.lowering import (
    aliases,
    bodies,
    folding,
    fourier,
    passes,
    quantized,
    recurrent,
    reshapes,
    shielding,
    splicing,
)
from trtsplit.converters.lowering.decompositions import corrected
from trtsplit.converters.lowering.editing import drop_unread
from trtsplit.converters.lowering.templates import Declined
from trtsplit.converters.lowering.writes import write_in_place
from trtsplit.converters.torch_trt import internals
from trtsplit.converters.torch_trt import lowering as stock
from trtsplit.errors import BuildError, ModelError, summary
from trtsplit.partitioners.analysis import selectors
from trtsplit.partitioners.analysis.bodies import graphs_in, holders
from trtsplit.partitioners.analysis.op_traits import TraitsCache, traits_of
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.plan import EDITION
from trtsplit.partitioners.plan_records import Recovered

log = logging.getLogger("trtsplit")

#: What the lowering of bodies is called among the passes.
_BODIES = "lower_bodies"


@dataclass
class Lowered:
    gm: fx.GraphModule
    skipped: list[Recovered]
    #: The forced ops that would have been decomposed.
    preserved: tuple[str, ...]
    #: Computes, with ``folding.run``, every tensor of ``gm`` that isn't one of the program's weights.
    #: None if there is no such recipe, or if other weights might have been lowered to another graph.
    recipe: fx.GraphModule | None = None
    #: Why there is no recipe.
    unrepeatable: str = ""
    #: Why the whole program had to be traced, if it had.
    traced_whole: str = ""


def decomposition_table(
    settings: Any, options: Options, edition: int = EDITION
) -> tuple[dict[Any, Any], tuple[str, ...]]:
    """Torch-TensorRT's table less the forced ops, which must stay recognisable; and which of them it had."""
    table = internals.get_decompositions(
        settings.enable_experimental_decompositions,
        settings.decompose_attention,
        settings.use_distributed_mode_trace,
        use_fp32_acc=settings.use_fp32_acc,
    )
    table = corrected(table, edition)
    kept = _preservable(*options.torch_executed_ops)
    preserved = tuple(name for name in options.torch_executed_ops if _preservable(name) & table.keys())
    return {op: rule for op, rule in table.items() if op not in kept}, preserved


def _preservable(*names: str) -> set[Any]:
    """An op that may alias can't survive functionalisation; its pieces are matched by their source."""
    return {op for op in selectors.overloads_of(names) if not traits_of(op).aliases}


def lower(
    program: ExportedProgram,
    settings: Any,
    options: Options,
    skip: Collection[str] = (),
    edition: int = EDITION,
    *,
    splice: bool = True,
) -> Lowered:
    """Leaves ``program`` as it is. A pass that throws is left out, and the rest start again without it.

    Without ``splice``, torch traces the whole program. That is slower, and the reference in tests.
    """
    skipped: list[Recovered] = []
    prepared = _prepare(program, settings, skipped)
    table, preserved = decomposition_table(settings, options, edition)
    first_edition = "the Plan is of the first edition" if edition == 1 else ""
    if not first_edition:
        recurrent.hide(prepared.graph_module)
        bodies.prepare(prepared)
        aliases.keep_replaced_values(prepared)
        aliases.keep_memory_order(prepared)
        aliases.select_written_rows(prepared)
    source, traced_whole = _decompose(
        prepared,
        stock.table_for(prepared.graph_module, table),
        first_edition or ("" if splice else "asked for"),
        edition == 1,
    )
    if traced_whole and not first_edition:
        aliases.return_stored_values(prepared, source)

    for graph in graphs_in(source) if not first_edition else ():
        reshapes.state_known_sizes(graph)
        if fourier.transforms_in(graph):
            _rewrite("fourier", fourier.as_products, graph, options, skipped)
    steps, fold = passes.chosen(source, skip), passes.Folding()
    doubt = first_edition or passes.reading_weights(steps, settings)
    if not first_edition:
        if _BODIES not in skip:
            source = _lower_bodies(source, steps, settings, options, skipped)
        if quantized.is_present(source):
            _rewrite("quantization", quantized.keep, source, options, skipped)
        steps = [fold if step is stock.FOLD_PASS else step for step in steps]
    gm = _run_passes(source, steps, settings, options, skipped)
    recurrent.reveal(gm)
    read = {str(node.target) for node in source.graph.find_nodes(op="get_attr")}
    if not first_edition:
        write_in_place(gm)
    shielding.fresh_outputs(gm, read, views=not first_edition)
    private.copy_calling_convention(source.graph, gm.graph)

    if skipped or len(fold.recipes) > 1:
        doubt = doubt or "a lowering pass failed or was left out"
    weights = {
        name: t for name, t in {**program.constants, **program.state_dict}.items() if torch.is_tensor(t)
    }
    recipe = doubt or folding.completed(fold.recipes[0] if fold.recipes else None, gm, weights)
    if isinstance(recipe, str):
        return Lowered(private.copy_module(gm), skipped, preserved, None, recipe, traced_whole)
    return Lowered(private.copy_module(gm), skipped, preserved, recipe, "", traced_whole)


def _failed(name: str, error: BaseException) -> Recovered:
    log.debug("The lowering pass %s failed:", name, exc_info=error)
    return Recovered("lowering", name, summary(error), "skipped")


def _rewrite(name: str, step: Any, gm: fx.GraphModule, options: Options, skipped: list[Recovered]) -> None:
    """Such a step swaps one value at a time for an equal one, so the graph is right wherever it stops."""
    try:
        with without_autocast():
            step(gm, _forced(gm, options))
    except Exception as error:
        skipped.append(_failed(name, error))
        drop_unread(gm)


def _prepare(program: ExportedProgram, settings: Any, skipped: list[Recovered]) -> ExportedProgram:
    """A copy of ``program`` after the passes that come before decomposition."""
    try:
        graph = passes.PassGraph()
        graph.trusted = all(map(stock.is_stock, stock.pre_lowering_passes()))
        prepared: ExportedProgram = internals.pre_export_lowering(
            private.copy_program(program, graph), settings
        )
    except Exception as error:
        skipped.append(_failed("pre_export_lowering", error))
        prepared = private.copy_program(program)
    private.forget_guards(prepared)  # the compiled model checks them; torch fails on those of **kwargs
    shielding.anchor_draws(prepared.graph_module)
    return prepared


def _decompose(
    program: ExportedProgram, table: dict[Any, Any], trace_whole: str, is_first_edition: bool
) -> tuple[fx.GraphModule, str]:
    """Splices, unless ``trace_whole`` gives a reason not to or one turns up. Returns that reason too."""
    if not trace_whole:
        try:
            return splicing.decompose(program, table), ""
        except Exception as error:  # if the program is at fault, the other way fails too and says why
            trace_whole = summary(error)
            log.debug("Tracing the whole program: %s", trace_whole, exc_info=not isinstance(error, Declined))
    if not is_first_edition:
        forget_calls(program)
    try:
        decomposed = program.run_decompositions(table)
        return private.unlifted(
            decomposed if is_first_edition else stock.without_aliases(decomposed)
        ), trace_whole
    except Exception as error:
        shared = "expected compiled_fn" in str(error)
        hint = " It writes to a buffer or input that shares memory with another; clone one of them." * shared
        if "copy_.default' is not functional" in str(error):
            hint = (
                " If a loop writes to a buffer, carry that tensor through the loop and return its new value."
            )
        raise ModelError(
            f"The exported model can't be decomposed into ATen ops: {summary(error)}.{hint}"
        ) from error


def _lower_bodies(
    source: fx.GraphModule, steps: list[Any], settings: Any, options: Options, skipped: list[Recovered]
) -> fx.GraphModule:
    """``source`` with its bodies lowered. If that fails they are placed as they are, like after any pass."""
    if not holders(source):
        return source
    gm = private.copy_module(source)
    inner = [step for step in steps if step not in (stock.FOLD_PASS, internals.COMPLEX_PASS)]
    try:
        bodies.lower(gm, lambda body: _run_passes(body, inner, settings, options, skipped))
    except BuildError:
        raise
    except Exception as error:
        skipped.append(_failed(_BODIES, error))
        return source
    return gm


def _run_passes(
    source: fx.GraphModule, steps: list[Any], settings: Any, options: Options, skipped: list[Recovered]
) -> fx.GraphModule:
    """Runs ``steps`` on a copy of ``source``, and again without each that fails."""
    weights = {name: t for name, t in source.state_dict(keep_vars=True).items() if not t.is_inference()}
    versions = {name: private.version_of(tensor) for name, tensor in weights.items()}
    while True:
        gm = private.copy_module(source, passes.PassGraph())
        private.use_flat_calls(gm.graph)  # so that a pass which traces it again keeps the outputs flat
        try:
            with without_autocast():
                run = functools.partial(passes.run, passes=steps, settings=settings)
                return shielding.shielded(gm, run, _forced(gm, options))
        except passes.PassFailed as failure:
            name = passes.name_of(failure.culprit)
            for weight, tensor in weights.items():
                if private.version_of(tensor) != versions[weight]:
                    raise BuildError(
                        f"The lowering pass {name} failed after the weight {weight} was changed "
                        "in place, so the model is damaged. Load it again."
                    ) from failure.__cause__
            if failure.__cause__ is not None:
                skipped.append(_failed(name, failure.__cause__))
            steps = [step for step in steps if step is not failure.culprit]


def _forced(gm: fx.GraphModule, options: Options) -> list[fx.Node]:
    if not (options.torch_executed_ops or options.torch_executed_modules):
        return []
    nodes, cache = list(gm.graph.nodes), TraitsCache(gm)
    traits = [cache(node) if node.op == "call_function" else None for node in nodes]
    rows = (
        set(selectors.match_ops(options.torch_executed_ops, nodes, traits))
        if options.torch_executed_ops
        else set()
    )
    if options.torch_executed_modules:
        for found in selectors.match_modules(
            options.torch_executed_modules, nodes, range(len(nodes))
        ).values():
            rows.update(row for members in found.values() for row in members)
    return [nodes[row] for row in sorted(rows) if (t := traits[row]) and not t.special]
