"""Hides from Torch-TensorRT's lowering passes the nodes that they would break.

The passes assume a pure graph: they drop a write or a draw that nothing reads, fold a mutated
buffer or a collective into a constant, and fuse an op that the user forced out into its neighbour.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.partitioners.analysis.op_traits import TraitsCache, draws, inner_effects, traits_of, written
from trtsplit.partitioners.analysis.values import value_of

_TOKEN = "_trtsplit_token"
_STATE = "_trtsplit_state"
# Checks on shapes and dtypes, which Torch-TensorRT removes so that they don't cut engines.
_REMOVABLE = (
    "_assert_scalar",
    "_assert_tensor_metadata",
    "sym_constrain_range",
    "sym_constrain_range_for_size",
)


def effectful(gm: fx.GraphModule) -> dict[fx.Node, list[fx.Node]]:
    """The nodes that must run at each call, with the nodes that each writes to, or through a view of."""
    traits_of, found = TraitsCache(gm), {}
    for node in gm.graph.nodes:
        if (
            node.op == "call_function"
            and (traits := traits_of(node)).special
            and traits.word not in _REMOVABLE
        ):
            targets = written(node, traits, gm) if traits.writes else []
            inner = traits.higher_order and (
                any(inner_effects(node, gm)) or private.has_side_effect(node.target)
            )
            if targets or inner or traits.effect or (traits.random and draws(node, traits)):
                found[node] = list(dict.fromkeys([*targets, *map(_viewed, targets)]))
    return found


def written_input(gm: fx.GraphModule) -> str | None:
    """The name of an input that a Dynamo or ATen graph writes to, directly or through a view."""

    def memory(node: Any) -> int | None:
        value = value_of(node) if isinstance(node, fx.Node) else None
        return private.storage_id(value) if isinstance(value, torch.Tensor) else None

    inputs, cache = (
        {memory(node): node.name for node in gm.graph.find_nodes(op="placeholder")},
        TraitsCache(gm),
    )
    inputs.pop(None, None)
    for node in gm.graph.nodes:
        if node.op.startswith("call_") and (traits := cache(node)).writes:
            for target in written(node, traits, gm):
                if memory(target) in inputs:
                    return inputs[memory(target)]
    return None


def is_complex(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.is_complex()


class _Shield:
    """Stands for an op. With ``pinned``, its first argument is an input that no pass can know."""

    def __init__(self, op: Any, pinned: bool) -> None:
        self.op, self.pinned = op, pinned
        self.__name__, self.__module__ = "shield", __name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args[self.pinned :], **kwargs)


def unshielded(target: Any) -> Any:
    """The op that a forced node's ``target`` stands for; any other target as it is."""
    return target.op if isinstance(target, _Shield) and not target.pinned else target


def shielded(
    gm: fx.GraphModule,
    lower: Callable[[fx.GraphModule], fx.GraphModule],
    forced: Collection[fx.Node] = (),
    inputs_only: bool = False,
) -> fx.GraphModule:
    """``lower(gm)``, with every effect and ``forced`` node kept as it is. Changes ``gm``.

    With ``inputs_only``, writes to buffers and collectives are left to ``lower``.
    """
    graph, effects = gm.graph, effectful(gm)
    if inputs_only:
        effects = {
            node: targets
            for node, targets in effects.items()
            if all(t.op != "get_attr" for t in targets) and traits_of(node.target).effect != "collective"
        }
        if not effects or any(map(is_complex, graph.nodes)):  # the complex pass would trace through shields
            return lower(gm)
    for node in forced:
        if node not in effects and isinstance(node.target, private.OpOverload):
            node.target = _Shield(node.target, pinned=False)
    output: Any = graph.output_node()
    if not isinstance(output.args[0], tuple | list):
        effects = {}
    state, convention = {}, fx.Graph()
    if effects:
        private.copy_calling_convention(graph, convention)
        private.use_flat_calls(graph)  # the extra input and outputs fit no pytree spec
        paths = {t.target for targets in effects.values() for t in targets if t.op == "get_attr"}
        body = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(body):
            token = graph.placeholder(_TOKEN)
        token.meta["val"] = 0
        for node in graph.find_nodes(op="get_attr"):
            if node.target in paths:
                state[node.target] = private.fetch(gm, node.target)
                node.meta[_STATE] = node.target
                node.op, node.target = "placeholder", node.name
                token.prepend(node)
        for node in effects:
            node.target, node.args = _Shield(node.target, pinned=True), (token, *node.args)
        output.args = ((*output.args[0], *effects),)

    gm = lower(gm)

    graph = gm.graph
    if effects:
        output = graph.output_node()
        output.args = (tuple(output.args[0][: -len(effects)]),)
        private.copy_calling_convention(convention, graph)
    for node in list(graph.nodes):
        if isinstance(shield := node.target, _Shield):
            node.target, node.args = shield.op, node.args[shield.pinned :]
        elif node.op == "placeholder" and _STATE in node.meta:
            node.op, node.target = "get_attr", node.meta.pop(_STATE)
            private.attach(gm, node.target, state[node.target])
    for node in graph.find_nodes(op="placeholder"):
        if node.target == _TOKEN:
            graph.erase_node(node)
    gm.recompile()
    return gm


def anchor_draws(gm: fx.GraphModule) -> None:
    """Give each random draw a reader, since decomposition drops unread ones and so shifts later draws.

    The reader is an empty check, which the lowering passes remove again.
    """
    for node in effectful(gm):
        if isinstance(node.meta.get("val"), torch.Tensor) and traits_of(node.target).random:
            with gm.graph.inserting_after(node):
                check = gm.graph.call_function(torch.ops.aten._assert_tensor_metadata.default, (node,))
            check.meta.update(node.meta, val=None)


def fresh_outputs(gm: fx.GraphModule, weights: Collection[str], views: bool = True) -> bool:
    """Copy each output that folding made a constant, so that a caller may write to it.

    With ``views``, also each output that is a view of such a constant. Returns whether there was any.
    """
    output, count = gm.graph.output_node(), len(gm.graph.nodes)
    for node in output.all_input_nodes:
        base = _viewed(node) if views else node
        if base.op == "get_attr" and base.target not in weights:
            with gm.graph.inserting_before(output):
                copy = gm.graph.call_function(torch.ops.aten.clone.default, (node,))
            copy.meta.update(node.meta)
            output.replace_input_with(node, copy)
    return len(gm.graph.nodes) > count


def _viewed(node: fx.Node) -> fx.Node:
    """The node whose memory ``node``'s tensor is in."""
    base = node
    while base.op == "call_function" and base.args and isinstance(base.args[0], fx.Node):
        traits = traits_of(base.target)
        if not (traits.view and traits.aliases):
            break
        base = base.args[0]
    return base if isinstance(node.meta.get("val"), torch.Tensor) else node
