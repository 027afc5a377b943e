"""Lowers the bodies of cond, while_loop, scan and map.

All constants end up in the model's own graph, which hands them to the bodies. They are folded there,
once, like any other.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trtsplit.common import torch_private as private
from trtsplit.common.torch_bodies import retarget
from trtsplit.converters.lowering import counters, folding, shielding
from trtsplit.partitioners.analysis import bodies
from trtsplit.partitioners.analysis.op_traits import traits_of

aten = torch.ops.aten

#: Each constant node, with the path of the module that owns it if it is a weight.
Constants = Mapping[fx.Node, str]


def prepare(program: ExportedProgram) -> None:
    """Ready ``program``'s bodies for decomposition, which fails on one that holds a tensor."""
    gm = program.graph_module
    if bodies.holders(gm):
        _prepare(gm)
        program.constants.update({str(n.target): private.fetch(gm, str(n.target)) for n in _tensors(gm)})


def _prepare(gm: fx.GraphModule) -> None:
    for node in bodies.holders(gm):
        for body in bodies.bodies_of(gm, node).values():
            _prepare(body)
            shielding.anchor_draws(body)
            for copy in body.graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
                retarget(copy, aten.clone.default)  # or a write to the copy would count as one to the input
            held = _tensors(body)
            paths = {str(read.target) for read in held}
            _hoist(gm, node, body, held)
            for path in paths:
                registry, name = private.slots(body, path)[-1]
                del registry[name]
        if "true" in bodies.readers_of(node):
            _return_writes(gm, node)
        for changed in (gm, *bodies.bodies_of(gm, node).values()):
            changed.recompile()


def _return_writes(gm: fx.GraphModule, holder: fx.Node) -> None:
    """Let the branches of a cond write to copies of their inputs, and ``gm`` write those back."""
    inner = bodies.bodies_of(gm, holder)
    written: set[int] = set()
    for body in inner.values():
        targets = {_memory(target) for found in shielding.effectful(body).values() for target in found}
        inputs = body.graph.find_nodes(op="placeholder")
        written.update(i for i, node in enumerate(inputs) if _memory(node) in targets)
    for position in sorted(written):
        for body in inner.values():
            inputs = body.graph.find_nodes(op="placeholder")
            users = list(inputs[position].users)
            copy = _after(inputs[-1], aten.clone.default, (inputs[position],), inputs[position])
            for user in users:
                user.replace_input_with(inputs[position], copy)
            body.graph.output_node().args = ((*bodies.results_of(body), copy),)
        target = bodies.shared_inputs(holder, body)[position][0]
        result = _after(holder, operator.getitem, (holder, len(holder.meta["val"])), target)
        holder.meta["val"] = (*holder.meta["val"], target.meta["val"])
        _after(result, aten.copy_.default, (target, result), target)


def _memory(node: fx.Node) -> Any:
    value = node.meta.get("val")
    return private.storage_id(value) or node if isinstance(value, torch.Tensor) else node


def _after(place: fx.Node, op: Any, args: tuple[Any, ...], like: fx.Node) -> fx.Node:
    with place.graph.inserting_after(place):
        node = place.graph.call_function(op, args)
    node.meta.update(place.meta, val=like.meta["val"])
    return node


def lower(
    gm: fx.GraphModule, run_passes: Callable[[fx.GraphModule], fx.GraphModule], given: Constants | None = None
) -> None:
    """Give ``gm`` lowered copies of its bodies. ``given`` has those of its inputs that are constant."""
    found = bodies.holders(gm)
    for node in found:
        for role, body in bodies.bodies_of(gm, node).items():
            bodies.set_body(gm, node, role, private.copy_module(body))
        counters.carry_as_tensors(gm, node)
    if found or given is not None:
        counters.use_tensors(gm)
    constants = _constants(gm, given or {}) if found else {}
    for node in found:
        known = {}
        for role, body in bodies.bodies_of(gm, node).items():
            inputs = _constant_inputs(node, body, constants)
            _inherit_modules(node, body, inputs)
            lower(body, run_passes, inputs)
            body = _passed(body, run_passes)
            bodies.set_body(gm, node, role, body)
            known[body] = _constants(body, _constant_inputs(node, body, constants))
        for body, inside in known.items():
            _hoist(gm, node, body, inside)
        bodies.drop_unread_inputs(gm, node)


def _passed(body: fx.GraphModule, run_passes: Callable[[fx.GraphModule], fx.GraphModule]) -> fx.GraphModule:
    """The passes expect a tuple of results, and a while_loop a bare one from its condition."""
    output = body.graph.output_node()
    bare = not isinstance(output.args[0], tuple | list)
    output.args = (tuple(bodies.results_of(body)),)
    body = private.copy_module(run_passes(body))
    if bare:
        body.graph.output_node().args = (bodies.results_of(body)[0],)
    return body


def _constant_inputs(node: fx.Node, body: fx.GraphModule, constants: Constants) -> Constants:
    pairs = bodies.shared_inputs(node, body)
    return {inner: constants[outer] for outer, inner in pairs if outer in constants}


def _tensors(gm: fx.GraphModule) -> Constants:
    reads = {node: str(node.target) for node in gm.graph.find_nodes(op="get_attr")}
    return {
        node: path.rpartition(".")[0]
        for node, path in reads.items()
        if isinstance(private.fetch(gm, path), torch.Tensor)
    }


def _constants(gm: fx.GraphModule, given: Constants) -> Constants:
    """``given``, the tensors that ``gm`` holds, and what folding would compute from both."""
    written = {target.target for targets in shielding.effectful(gm).values() for target in targets}
    found = {node: path for node, path in {**given, **_tensors(gm)}.items() if node.target not in written}
    for node in gm.graph.nodes:
        if node.op == "call_function" and all(used in found for used in node.all_input_nodes):
            traits, size = traits_of(node.target), _elements(node)
            small = size < max(folding.MAX_REPEATED, 2 * sum(map(_elements, node.all_input_nodes)))
            if size and small and not traits.special and not folding.must_stay(node, traits):
                found[node] = ""
    return found


def _elements(node: fx.Node) -> int:
    """0 unless its values are all tensors of fixed shapes."""
    values = private.pytree.tree_leaves(node.meta.get("val"))
    fixed = all(isinstance(value, torch.Tensor) and not private.is_symbolic(value) for value in values)
    return sum(value.numel() for value in values) if fixed else 0


def _hoist(gm: fx.GraphModule, holder: fx.Node, body: fx.GraphModule, constants: Constants) -> None:
    """Move the ``constants`` of ``body`` out into ``gm``, which then hands them in."""
    outside = {inner: outer for outer, inner in bodies.shared_inputs(holder, body)}
    moved = [node for node in body.graph.nodes if node in constants and node.op != "placeholder"]
    for node in moved:
        with gm.graph.inserting_before(holder):
            outside[node] = gm.graph.node_copy(node, outside.__getitem__)
        if node.op == "get_attr":
            name = next(free for i in itertools.count() if not hasattr(gm, free := f"_body_constant{i}"))
            private.attach(gm, name, private.fetch(body, str(node.target)))
            outside[node].target = name
    output = body.graph.output_node()
    for node in reversed(moved):
        if output in node.users:  # a caller may write to a result
            with body.graph.inserting_before(output):
                copy = body.graph.call_function(aten.clone.default, (node,))
            copy.meta.update(node.meta)
            output.replace_input_with(node, copy)
        if node.users:
            node.replace_all_uses_with(_hand_in(gm, holder, outside[node])[body])
        body.graph.erase_node(node)


def _hand_in(gm: fx.GraphModule, holder: fx.Node, value: fx.Node) -> dict[fx.GraphModule, fx.Node]:
    """Give every body of ``holder`` one more input."""
    shared: Any = holder.args[-1]
    holder.update_arg(len(holder.args) - 1, type(shared)([*shared, value]))
    found = {}
    for body in bodies.bodies_of(gm, holder).values():
        inputs = body.graph.find_nodes(op="placeholder")
        with body.graph.inserting_after(inputs[-1]) if inputs else body.graph.inserting_before(None):
            found[body] = added = body.graph.placeholder(value.name)
        added.target, added.meta["val"] = added.name, value.meta.get("val")
    return found


def _inherit_modules(holder: fx.Node, body: fx.GraphModule, constants: Constants) -> None:
    """Put each call of ``body`` inside the holder's modules.

    In a program that the user exported, a body's calls may name no module. One that reads a weight is then
    taken to be in that weight's module.
    """
    outer = dict(holder.meta.get("nn_module_stack") or {})
    paths = {"", *(path for path, _ in outer.values())}
    for node in body.graph.nodes:
        if node.op == "call_function":
            own = [
                (call, path.removeprefix("_export_root").lstrip("."), kind)  # as strict export leaves it
                for call, (path, kind) in (node.meta.get("nn_module_stack") or {}).items()
            ]
            owners = [(path, path, "") for used in node.all_input_nodes if (path := constants.get(used))]
            inner = {call: (path, kind) for call, path, kind in own or owners[:1] if path not in paths}
            node.meta["nn_module_stack"] = outer | inner
