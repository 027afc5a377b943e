"""An exported program to the ATen graph that Torch-TensorRT's converters know."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trtsplit.common import process
from trtsplit.common import torch_private as private
from trtsplit.converters.lowering import folding, shielding
from trtsplit.converters.lowering.decompositions import corrected
from trtsplit.converters.lowering.shielding import is_complex
from trtsplit.converters.torch_trt import internals
from trtsplit.converters.torch_trt import lowering as stock
from trtsplit.errors import BuildError, ModelError, summary
from trtsplit.partitioners.analysis import selectors
from trtsplit.partitioners.analysis.op_traits import TraitsCache, traits_of
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.plan import EDITION
from trtsplit.partitioners.plan_records import Recovered

log = logging.getLogger("trtsplit")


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


def decomposition_table(settings: Any, options: Options) -> tuple[dict[Any, Any], tuple[str, ...]]:
    """Torch-TensorRT's table less the forced ops, which must stay recognisable; and which of them it had."""
    table = internals.get_decompositions(
        settings.enable_experimental_decompositions,
        settings.decompose_attention,
        settings.use_distributed_mode_trace,
        use_fp32_acc=settings.use_fp32_acc,
    )
    table = corrected(table)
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
) -> Lowered:
    """Leaves ``program`` as it is. A pass that throws is left out, and the rest start again without it."""
    skipped: list[Recovered] = []

    def note(name: str, error: BaseException) -> None:
        log.debug("The lowering pass %s failed:", name, exc_info=error)
        skipped.append(Recovered("lowering", name, summary(error), "skipped"))

    try:
        prepared = internals.pre_export_lowering(private.copy_program(program), settings)
    except Exception as error:
        note("pre_export_lowering", error)
        prepared = private.copy_program(program)
    private.forget_guards(prepared)  # the compiled model checks them; torch fails on those of **kwargs
    shielding.anchor_draws(prepared.graph_module)
    try:
        table, preserved = decomposition_table(settings, options)
        source = private.unlifted(prepared.run_decompositions(table))
    except Exception as error:
        shared = "expected compiled_fn" in str(error)
        hint = " It writes to a buffer or input that shares memory with another; clone one of them." * shared
        raise ModelError(
            f"The exported model can't be decomposed into ATen ops: {summary(error)}.{hint}"
        ) from error
    weights = {name: t for name, t in source.state_dict(keep_vars=True).items() if not t.is_inference()}
    versions = {name: private.version_of(tensor) for name, tensor in weights.items()}

    passes = [
        p
        for p in internals.post_lowering_passes()
        if p not in internals.UNWANTED_PASSES and _name(p) not in skip
    ]
    if not _suits_complex_pass(source):
        passes = [p for p in passes if p is not internals.COMPLEX_PASS]
    recipes: list[fx.GraphModule] = []

    def constant_fold(gm: fx.GraphModule, settings: Any) -> fx.GraphModule:
        recipes.append(folding.fold(gm))
        return gm

    doubt = _reads_weights(passes, settings) if edition > 1 else "the Plan is of the first edition"
    if edition > 1:
        passes = [constant_fold if p is stock.FOLD_PASS else p for p in passes]
    while True:
        recipes.clear()
        gm = private.copy_module(source, _QuietGraph())
        private.use_flat_calls(gm.graph)  # so that a pass which traces it again keeps the outputs flat
        try:
            gm = shielding.shielded(gm, lambda gm: _run(gm, passes, settings), _forced(gm, options))  # noqa: B023
            break
        except _PassFailed as failure:
            for name, tensor in weights.items():
                if private.version_of(tensor) != versions[name]:
                    raise BuildError(
                        f"The lowering pass {_name(failure.culprit)} failed after the weight {name} was changed "
                        "in place, so the model is damaged. Load it again."
                    ) from failure.__cause__
            if failure.__cause__ is not None:
                note(_name(failure.culprit), failure.__cause__)
            passes = [p for p in passes if p is not failure.culprit]
    shielding.fresh_outputs(
        gm, {str(node.target) for node in source.graph.find_nodes(op="get_attr")}, edition > 1
    )
    private.copy_calling_convention(source.graph, gm.graph)
    if skipped or len(recipes) > 1:
        doubt = "a lowering pass failed" if skipped else "constants were folded twice"
    own = {name: t for name, t in {**program.constants, **program.state_dict}.items() if torch.is_tensor(t)}
    recipe = doubt or folding.completed(recipes[0] if recipes else None, gm, own)
    if isinstance(recipe, str):
        return Lowered(private.copy_module(gm), skipped, preserved, None, recipe)
    return Lowered(private.copy_module(gm), skipped, preserved, recipe)


def _reads_weights(passes: list[Any], settings: Any) -> str:
    """What, if anything, might shape the graph by the values of the weights."""
    for step in (*stock.pre_lowering_passes(), *passes, *stock.fold_exclusion_rules()):
        if step is internals.COMPLEX_PASS or not stock.is_stock(step):
            return f"the lowering pass {_name(step)} may read weights"
    if settings.attn_bias_is_causal:
        return "attn_bias_is_causal looks at the values of a mask"
    return "autocast is calibrated on the weights" if settings.enable_autocast else ""


class _QuietGraph(fx.Graph):
    """Each pass formats the whole graph for a debug message, whether or not anybody reads it."""

    def __str__(self) -> str:
        return (
            super().__str__() if logging.getLogger("torch_tensorrt").isEnabledFor(logging.DEBUG) else "graph"
        )


class _PassFailed(Exception):
    """The pass threw (see ``__cause__``), or did no good."""

    def __init__(self, culprit: Any) -> None:
        self.culprit = culprit


def _name(lowering_pass: Any) -> str:
    return str(getattr(lowering_pass, "__name__", type(lowering_pass).__name__))


def _run(gm: fx.GraphModule, passes: list[Any], settings: Any) -> fx.GraphModule:
    updater, mode = internals.FakeTensorUpdater(gm), _fake_mode(gm)
    for lowering_pass in passes:
        try:
            before = gm
            retraces = lowering_pass is internals.COMPLEX_PASS and any(map(is_complex, gm.graph.nodes))
            expected = _output_types(gm) if retraces else None
            with process.quiet(logging.ERROR) if retraces else contextlib.nullcontext():
                gm = lowering_pass(gm, settings)
            if not isinstance(gm, fx.GraphModule):
                raise TypeError(f"it returned {type(gm).__name__}, not a GraphModule")
            if retraces:
                _restore_inputs(before, gm)
                _check_outputs(gm, expected)
        except Exception as error:
            raise _PassFailed(lowering_pass) from error
        if retraces and any(map(is_complex, gm.graph.nodes)):
            raise _PassFailed(lowering_pass)  # an FFT, say: the graph breaks anyway, and is plainer as it was
    if mode is not None:
        try:
            updater.incremental_update(mode)
        except Exception:  # the reader infers any value that is still missing
            log.debug("Updating the lowered graph's metadata failed:", exc_info=True)
    return gm


def _forced(gm: fx.GraphModule, options: Options) -> list[fx.Node]:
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


def _suits_complex_pass(gm: fx.GraphModule) -> bool:
    """That pass traces the graph again, which changes complex inputs and outputs and loses shields."""
    ends = [*gm.graph.find_nodes(op="placeholder"), *gm.graph.output_node().all_input_nodes]
    return (
        any(map(is_complex, gm.graph.nodes))
        and not any(map(is_complex, ends))
        and not shielding.effectful(gm)
    )


def _fake_mode(gm: fx.GraphModule) -> Any:
    return private.fake_mode_of(node.meta.get("val") for node in gm.graph.nodes)


def _output_types(gm: fx.GraphModule) -> Any:
    return _types(fx.map_arg(gm.graph.output_node().args[0], lambda node: node.meta.get("val")))


def _types(values: Any) -> list[str]:
    return [
        f"{v.dtype}{list(v.shape)}" for v in private.pytree.tree_leaves(values) if isinstance(v, torch.Tensor)
    ]


def _restore_inputs(before: fx.GraphModule, after: fx.GraphModule) -> None:
    inputs = (gm.graph.find_nodes(op="placeholder") for gm in (before, after))
    for old, new in zip(*inputs, strict=True):
        new.meta.update(old.meta)


def _check_outputs(gm: fx.GraphModule, expected: Any) -> None:
    """Run the graph on fake inputs: the complex pass can leave one that fails only when it runs."""
    from torch.fx.passes.fake_tensor_prop import FakeTensorProp

    probe = private.copy_module(gm)
    private.use_flat_calls(probe.graph)
    inputs = [node.meta["val"] for node in probe.graph.find_nodes(op="placeholder")]
    found = _types(FakeTensorProp(probe, _fake_mode(gm)).propagate_dont_convert_inputs(*inputs))
    if found != expected:
        raise ValueError(f"it changed the outputs from {expected} to {found}")
