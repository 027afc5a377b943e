"""Runs Torch-TensorRT's lowering passes, and users' own, over a decomposed graph."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from trtsplit.common import process
from trtsplit.common import torch_private as private
from trtsplit.common import torch_tracing as tracing
from trtsplit.converters.lowering import folding, shielding
from trtsplit.converters.lowering.shielding import is_complex
from trtsplit.converters.torch_trt import internals
from trtsplit.converters.torch_trt import lowering as stock

log = logging.getLogger("trtsplit")


class PassFailed(Exception):
    """The pass threw (see ``__cause__``), or did no good."""

    def __init__(self, culprit: Any) -> None:
        self.culprit = culprit


class Folding:
    """Our constant folding, in the place of Torch-TensorRT's. Keeps the recipe of each run."""

    __name__ = "constant_fold"

    def __init__(self) -> None:
        self.recipes: list[fx.GraphModule] = []

    def __call__(self, gm: fx.GraphModule, settings: Any) -> fx.GraphModule:
        self.recipes.append(folding.fold(gm))
        gm.graph.eliminate_dead_code()
        return gm


class PassGraph(fx.Graph):
    """A graph that spares the passes their repeated work.

    Each pass formats the whole graph for a debug message, whether or not anybody reads it. Most then check
    it, and ask of every node whether it has an effect before they look whether it is read.
    """

    #: Whether ``lint`` is skipped. It is for Torch-TensorRT's own passes.
    trusted = False

    def __str__(self) -> str:
        debugging = logging.getLogger("torch_tensorrt").isEnabledFor(logging.DEBUG)
        return super().__str__() if debugging else "graph"

    def lint(self) -> None:
        if not self.trusted:
            super().lint()

    def eliminate_dead_code(self, is_impure_node: Callable[[fx.Node], bool] | None = None) -> bool:
        unread = (node for node in self.nodes if not node.users and node.op not in ("placeholder", "output"))
        owner = self.owning_module
        has_bodies = owner is not None and any(isinstance(m, fx.GraphModule) for m in owner.children())
        if not has_bodies and all(
            is_impure_node(n) if is_impure_node else n.is_impure(False) for n in unread
        ):
            return False
        return bool(super().eliminate_dead_code(is_impure_node))


def name_of(lowering_pass: Any) -> str:
    return str(getattr(lowering_pass, "__name__", type(lowering_pass).__name__))


def chosen(gm: fx.GraphModule, skip: Collection[str]) -> list[Any]:
    """The registered passes, less those named in ``skip`` and those that would do ``gm`` harm."""
    unwanted = [*internals.UNWANTED_PASSES, *(() if _suits_complex_pass(gm) else (internals.COMPLEX_PASS,))]
    return [p for p in internals.post_lowering_passes() if p not in unwanted and name_of(p) not in skip]


def reading_weights(passes: list[Any], settings: Any) -> str:
    """What, if anything, might shape the graph by the values of the weights."""
    for step in (*stock.pre_lowering_passes(), *passes, *stock.fold_exclusion_rules()):
        if step is internals.COMPLEX_PASS or not stock.is_stock(step):
            return f"the lowering pass {name_of(step)} may read weights"
    if settings.attn_bias_is_causal:
        return "attn_bias_is_causal looks at the values of a mask"
    return "autocast is calibrated on the weights" if settings.enable_autocast else ""


def run(gm: fx.GraphModule, passes: list[Any], settings: Any) -> fx.GraphModule:
    """Raises PassFailed, after which ``gm`` is of no use."""
    mode, updater = _fake_mode(gm), None
    for lowering_pass in passes:
        if stock.has_nothing_to_do(lowering_pass, gm.graph):
            continue
        # Torch-TensorRT's way to update values is slow, and imports much of Inductor.
        is_known = stock.is_stock(lowering_pass) and lowering_pass not in (
            stock.FOLD_PASS,
            internals.COMPLEX_PASS,
        )
        if isinstance(lowering_pass, Folding):
            _update_values(updater, mode)
            updater = None
        elif updater is None and not is_known:
            updater = internals.FakeTensorUpdater(gm)
        before = {node: node.args for node in gm.graph.nodes} if is_known and updater is None else None
        gm = _run_one(gm, lowering_pass, settings)
        if before is not None and mode is not None:
            _infer_values([n for n in gm.graph.nodes if before.get(n) is not n.args], mode)
    _update_values(updater, mode)
    return gm


def _infer_values(changed: list[fx.Node], mode: Any) -> None:
    """Give a value to each of the nodes that has none, or one of the wrong shape or dtype."""
    for node in changed:
        is_op = isinstance(node.target, private.OpOverload)
        if node.op != "call_function" or ("val" in node.meta and not is_op) or tracing.depends_on_data(node):
            continue
        try:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda used: used.meta["val"])
            with tracing.inferring(mode):
                value = node.target(*args, **kwargs)  # type: ignore[operator]
        except Exception:  # the reader infers any value that is still missing
            log.debug("Inferring the value of %s failed:", node.name, exc_info=True)
            continue
        if "val" not in node.meta or _types(value) != _types(node.meta["val"]):
            node.meta["val"] = value


def _run_one(gm: fx.GraphModule, lowering_pass: Any, settings: Any) -> fx.GraphModule:
    if isinstance(gm.graph, PassGraph):
        gm.graph.trusted = isinstance(lowering_pass, Folding) or stock.is_stock(lowering_pass)
    try:
        before = gm
        retraces = lowering_pass is internals.COMPLEX_PASS and any(map(is_complex, gm.graph.nodes))
        expected = _output_types(gm) if retraces else None
        with process.quiet(logging.ERROR) if retraces else contextlib.nullcontext():
            gm = lowering_pass(gm, settings)
        if not isinstance(gm, fx.GraphModule):
            raise TypeError(f"it returned {type(gm).__name__}, not a GraphModule")
        _check_order(gm.graph)
        if retraces:
            _restore_inputs(before, gm)
            _check_outputs(gm, expected)
    except Exception as error:
        raise PassFailed(lowering_pass) from error
    if retraces and any(map(is_complex, gm.graph.nodes)):
        raise PassFailed(lowering_pass)  # an FFT, say: the graph breaks anyway, and is plainer as it was
    return gm


def _check_order(graph: fx.Graph) -> None:
    """The part of ``lint`` that a pass is likely to fail, at a fraction of its cost."""
    seen: set[fx.Node] = set()
    for node in graph.nodes:
        if not seen.issuperset(private.inputs_of(node)):
            raise ValueError(f"it left {node.name} before a node that it reads")
        seen.add(node)


def _update_values(updater: Any, mode: Any) -> None:
    if updater is not None and mode is not None:
        try:
            updater.incremental_update(mode)
        except Exception:  # the reader infers any value that is still missing
            log.debug("Updating the lowered graph's metadata failed:", exc_info=True)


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
