"""The graphs that cond, while_loop, scan and map run. We call them *bodies*, and such a node their *holder*.

A holder's last argument lists the values that all its bodies share. They are each body's last inputs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.partitioners.analysis import values

#: For each op, the position of each body among its arguments, and how many arguments it has.
_FORMS = {
    "cond": ({"true": 1, "false": 2}, 4),
    "while_loop": ({"condition": 0, "body": 1}, 4),
    "scan": ({"body": 0}, 4),
    "map_impl": ({"body": 0}, 3),
}
#: The key of a ``Verdict`` in the meta of a holder and of the nodes that name its bodies.
VERDICT = "trtsplit_bodies"


class Verdict(NamedTuple):
    """What placing a holder needs to know of its bodies. A holder without one stays in PyTorch."""

    #: Why no engine can take the bodies whole; empty if one can.
    refusal: str
    ops: int
    weight_bytes: int


def readers_of(node: fx.Node) -> dict[str, fx.Node]:
    """For a holder, the get_attr node of each body, by role. Empty for any other node."""
    if not isinstance(node.target, private.HigherOrderOperator) or any(node.kwargs.values()):
        return {}
    positions, count = _FORMS.get(node.target.name(), ({}, 0))
    if len(node.args) != count:
        return {}
    found: dict[str, Any] = {role: node.args[position] for role, position in positions.items()}
    return found if all(getattr(item, "op", "") == "get_attr" for item in found.values()) else {}


def bodies_of(gm: fx.GraphModule, node: fx.Node) -> dict[str, fx.GraphModule]:
    """The bodies of ``gm``'s ``node``, by role. Empty unless it is a holder."""
    found = {role: private.fetch(gm, str(reader.target)) for role, reader in readers_of(node).items()}
    return found if all(isinstance(body, fx.GraphModule) for body in found.values()) else {}


def holders(gm: fx.GraphModule) -> list[fx.Node]:
    """The holders of ``gm`` itself, in order."""
    ops = filter(None, (getattr(torch.ops.higher_order, name, None) for name in _FORMS))
    calls = (node for op in ops for node in gm.graph.find_nodes(op="call_function", target=op))
    return sorted(node for node in calls if bodies_of(gm, node))


def graphs_in(gm: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """``gm``, and its bodies at any depth."""
    yield gm
    for body in dict.fromkeys(body for node in holders(gm) for body in bodies_of(gm, node).values()):
        yield from graphs_in(body)


def runs_of(node: fx.Node) -> tuple[int, bool]:
    """How often to count each body of a holder, and whether that is only an assumption."""
    args: Any = node.args
    if len(readers_of(node)) > 1:
        return 1, True
    value = values.value_of(args[-2][0]) if args[-2] else None
    if not isinstance(value, torch.Tensor):
        return 1, True
    length = value.shape[0]
    return values.example_size(length), not isinstance(length, int) and private.hint(length) is None


def shared_inputs(node: fx.Node, body: fx.GraphModule) -> list[tuple[Any, fx.Node]]:
    """Each value that the holder ``node`` hands to all its bodies, with ``body``'s placeholder for it."""
    shared: Any = node.args[-1]
    inputs = body.graph.find_nodes(op="placeholder")
    return list(zip(shared, inputs[len(inputs) - len(shared) :], strict=True))


def results_of(body: fx.GraphModule) -> list[Any]:
    results: Any = body.graph.output_node().args[0]
    return list(results) if isinstance(results, tuple | list) else [results]


def set_body(gm: fx.GraphModule, node: fx.Node, role: str, body: fx.GraphModule) -> None:
    """Make ``body`` that of ``node`` in this role, and of no other node."""
    old, name = readers_of(node)[role], f"{node.name}_{role}"
    if old.target != name:
        while hasattr(gm, name):
            name += "_"
        with gm.graph.inserting_before(node):
            new = gm.graph.create_node("get_attr", name)
        new.meta.update(old.meta)
        node.update_arg(_FORMS[node.target.name()][0][role], new)  # type: ignore[union-attr]
        if not old.users:
            gm.graph.erase_node(old)
    private.attach(gm, name, body)


def drop_unread_inputs(gm: fx.GraphModule, node: fx.Node) -> None:
    """Stop handing a holder's bodies the shared values that none of them reads. Changes the bodies."""
    kept = []
    for pairs in zip(*(shared_inputs(node, body) for body in bodies_of(gm, node).values())):
        given = pairs[0][0]
        if any(placeholder.users for _, placeholder in pairs):
            kept.append(given)
        else:
            for _, placeholder in pairs:
                placeholder.graph.erase_node(placeholder)
    before, container = node.all_input_nodes, list if isinstance(node.args[-1], list) else tuple
    node.update_arg(len(node.args) - 1, container(kept))
    for used in before:
        if used.op == "get_attr" and not used.users:
            gm.graph.erase_node(used)
