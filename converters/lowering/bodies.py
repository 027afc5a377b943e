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
from trtsplit.converters.lowering.editing import Editor, value
from trtsplit.errors import ModelError
from trtsplit.partitioners.analysis import bodies
from trtsplit.partitioners.analysis.op_traits import traits_of

aten = torch.ops.aten

#: Each constant node, with the path of the module that owns it if it is a weight.
Constants = Mapping[fx.Node, str]


def prepare(program: ExportedProgram) -> None:
    """Ready ``program``'s bodies for decomposition, which fails on one that holds a tensor or shares memory."""
    gm = program.graph_module
    if bodies.holders(gm):
        _prepare(gm)
        program.constants.update({str(n.target): private.fetch(gm, str(n.target)) for n in _tensors(gm)})


def _prepare(gm: fx.GraphModule) -> bool:
    """Returns whether a body, at any depth, now gives a copy where the model gives shared memory."""
    any_copied = False
    for node in bodies.holders(gm):
        copied = False
        for body in bodies.bodies_of(gm, node).values():
            copied |= _prepare(body)
            shielding.anchor_draws(body)
            for copy in body.graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
                retarget(copy, aten.clone.default)  # or a write to the copy would count as one to the input
            held = _tensors(body)
            paths = {str(read.target) for read in held}
            _hoist(gm, node, body, held)
            for path in paths:
                registry, name = private.slots(body, path)[-1]
                del registry[name]
            copied |= _separate_results(body)
        if copied:
            any_copied = True
            _refuse_later_writes(gm, node)
        _separate_inputs(gm, node)
        if "true" in bodies.readers_of(node):
            _return_writes(gm, node)
        for changed in (gm, *bodies.bodies_of(gm, node).values()):
            changed.recompile()
    return any_copied


def _separate_results(body: fx.GraphModule) -> bool:
    """Copy each result that shares memory with an input or another result. Returns whether there was one."""
    taken = set(map(_memory, body.graph.find_nodes(op="placeholder")))
    before = bodies.results_of(body)
    results = [_unshared(result, taken) for result in before]
    output = body.graph.output_node()
    if results != before:
        output.args = (tuple(results) if isinstance(output.args[0], tuple | list) else results[0],)
    return results != before


def _separate_inputs(gm: fx.GraphModule, holder: fx.Node) -> None:
    """Copy each input that shares memory with a later one, as a loop's first value often does."""
    inner = bodies.bodies_of(gm, holder)
    if any(map(_written, inner.values())):  # a write to one would have to show in the other
        return
    args: Any = holder.args
    is_scan = holder.target is torch.ops.higher_order.scan
    if is_scan and any([*args[1], *args[-1]].count(first) > 1 for first in args[1]):
        raise ModelError(
            f"{holder.name} starts a carry from a tensor that it is also given otherwise, which torch.export "
            "traces wrongly. Clone that tensor, or pass the nn.Module."
        )
    _hand_in_once(gm, holder)
    # The sequences of a scan or map are left out, since torch copies their rows.
    carried = [1] if is_scan else [2] if "condition" in inner else []
    taken: set[Any] = set()
    for position in (len(args) - 1, *carried):
        given: Any = holder.args[position]
        found = [_unshared(item, taken, holder) for item in reversed(given)]
        holder.update_arg(position, type(given)(reversed(found)))


def _hand_in_once(gm: fx.GraphModule, holder: fx.Node) -> None:
    """Leave the bodies one input for a tensor that ``holder`` hands them several times."""
    repeated = False
    for body in bodies.bodies_of(gm, holder).values():
        first: dict[fx.Node, fx.Node] = {}
        for outer, inner in bodies.shared_inputs(holder, body):
            if isinstance(value(outer), torch.Tensor) and first.setdefault(outer, inner) is not inner:
                inner.replace_all_uses_with(first[outer])
                repeated = True
    if repeated:
        bodies.drop_unread_inputs(gm, holder)


def _unshared(item: Any, taken: set[Any], reader: fx.Node | None = None) -> Any:
    """``item``, or if its memory is ``taken``, a copy made just before ``reader`` or the output."""
    if not isinstance(value(item), torch.Tensor):
        return item
    if _memory(item) not in taken:
        taken.add(_memory(item))
        return item
    copy = Editor(item)(aten.clone.default, item)
    (reader or item.graph.output_node()).prepend(copy)
    return copy


def _refuse_later_writes(gm: fx.GraphModule, holder: fx.Node) -> None:
    """Whether the results of ``holder`` share memory depends on the data, and only a write could tell."""
    near = set(map(_memory, (*holder.all_input_nodes, *holder.users)))
    for write, targets in shielding.effectful(gm).items():
        if write > holder and not near.isdisjoint(map(_memory, targets)):
            raise ModelError(
                f"A body of {holder.name} returns one of its inputs, or one tensor twice, and the model later "
                f"writes to an input or a result of it ({write.target}). Return a clone from the body."
            )


def _written(gm: fx.GraphModule) -> list[int]:
    """The positions of the inputs that ``gm`` writes to."""
    targets = {_memory(target) for found in shielding.effectful(gm).values() for target in found}
    return [i for i, node in enumerate(gm.graph.find_nodes(op="placeholder")) if _memory(node) in targets]


def _return_writes(gm: fx.GraphModule, holder: fx.Node) -> None:
    """Let the branches of a cond write to copies of their inputs, and ``gm`` write those back."""
    inner = bodies.bodies_of(gm, holder)
    for position in sorted({position for body in inner.values() for position in _written(body)}):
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
        # Under its usual name, this would be taken for export's assignment to a buffer.
        _after(result, aten.copy_.default, (target, result), target, "write_back")


def _memory(node: fx.Node) -> Any:
    held = value(node)
    return private.storage_id(held) or node if isinstance(held, torch.Tensor) else node


def _after(place: fx.Node, op: Any, args: tuple[Any, ...], like: fx.Node, name: str | None = None) -> fx.Node:
    with place.graph.inserting_after(place):
        node = place.graph.call_function(op, args, name=name)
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
    fixed = all(isinstance(held, torch.Tensor) and not private.is_symbolic(held) for held in values)
    return sum(held.numel() for held in values) if fixed else 0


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


def _hand_in(gm: fx.GraphModule, holder: fx.Node, given: fx.Node) -> dict[fx.GraphModule, fx.Node]:
    """Give every body of ``holder`` one more input."""
    shared: Any = holder.args[-1]
    holder.update_arg(len(holder.args) - 1, type(shared)([*shared, given]))
    found = {}
    for body in bodies.bodies_of(gm, holder).values():
        inputs = body.graph.find_nodes(op="placeholder")
        with body.graph.inserting_after(inputs[-1]) if inputs else body.graph.inserting_before(None):
            found[body] = added = body.graph.placeholder(given.name)
        added.target, added.meta["val"] = added.name, value(given)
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
