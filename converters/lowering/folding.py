"""Constant folding that can be replayed.

What to fold is decided from shapes and ops alone. The work is written down as a *recipe*: a graph that
reads the model's weights and returns each folded constant by name. Running it on other weights of the
same shapes gives the constants that lowering those weights would have given.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import fx, nn

from trtsplit.common import torch_private as private
from trtsplit.converters.lowering.shielding import unshielded
from trtsplit.converters.torch_trt.lowering import NO_FOLD_KEY
from trtsplit.partitioners.analysis import values
from trtsplit.partitioners.analysis.op_traits import Traits, traits_of

aten = torch.ops.aten

#: A constant that only repeats smaller data is left to the engine from this many elements on.
MAX_REPEATED = 1 << 20
#: No result of this many elements is computed at all, unless its inputs are about as large.
MAX_GROWN = 1 << 26
_MAX_SPELLED_OUT = 64
_REPEATS = (aten.expand.default, aten.repeat.default, aten.full.default)
_COPIES = (aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
_UNSET = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


def must_stay(node: fx.Node, traits: Traits) -> bool:
    """Whether ``node`` stays in the graph though its inputs are constant. All that reads it stays too."""
    keeps_quantized = traits.quantizes and traits.name.startswith(("tensorrt.", "torchao", "trtsplit."))
    return keeps_quantized or bool(node.meta.get(NO_FOLD_KEY))


def fold(gm: fx.GraphModule) -> fx.GraphModule:
    """Replace what ``gm`` computes from constants alone with the results. Returns the recipe."""
    graph, constant = gm.graph, _constant_nodes(gm)
    folded = _outermost(graph, constant)
    writer, names = _RecipeWriter(gm), {}
    needed = set(folded)
    for node in reversed(constant):
        if node in needed:
            needed.update(private.inputs_of(node))
    for node in constant:
        if node in needed:
            writer.add(node)
    free = (name for i in itertools.count() if not hasattr(gm, name := f"_frozen_param{i}"))
    for node in folded:
        if writer.steps[node] not in names:
            names[writer.steps[node]] = next(free)
    writer.graph.output({name: step for step, name in names.items()})
    recipe = private.new_module(writer.graph, writer.weights)

    for name, tensor in run(recipe, writer.weights).items():
        private.attach(gm, name, tensor)
    for node in folded:
        with graph.inserting_before(node):
            read = graph.create_node("get_attr", names[writer.steps[node]])
        read.meta.update(node.meta)
        node.replace_all_uses_with(read)
    for node in reversed(constant):
        if not node.users:
            graph.erase_node(node)
    return recipe


def run(recipe: fx.GraphModule, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The constants of ``recipe`` for ``weights``. Those that only relabel a weight are views of it."""
    held: dict[fx.Node, Any] = {}
    readers = {node: len(node.users) for node in recipe.graph.nodes}
    with private.real_tensors(), torch.no_grad():
        for node in recipe.graph.nodes:
            if node.op == "get_attr":
                held[node] = weights[node.target]
            elif node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), held.__getitem__)
                held[node] = node.target(*args, **kwargs)
                del args, kwargs
                if getattr(node.target, "overloadpacket", None) in _UNSET:
                    held[node].zero_()  # or whatever was in that memory would go into engines and their keys
                for used in private.inputs_of(node):
                    readers[used] -= 1
                    if not readers[used]:
                        del held[used]
        results: Any = recipe.graph.output_node().args[0]
        return {name: nn.Parameter(held[step], requires_grad=False) for name, step in results.items()}


def completed(
    recipe: fx.GraphModule | None, gm: fx.GraphModule, weights: Mapping[str, torch.Tensor]
) -> fx.GraphModule | str:
    """A recipe that reads only ``weights`` and gives every other tensor of ``gm``; or why there is none.

    Decompositions bring small tensors of their own, which the recipe then spells out.
    """
    graph = fx.Graph()
    steps: dict[fx.Node, fx.Node] = {}
    known: dict[str, fx.Node] = {}
    read: dict[str, torch.Tensor] = {}

    def source(name: str, tensor: torch.Tensor) -> fx.Node | None:
        if name in weights and _same_view(tensor, weights[name]):
            read[name] = weights[name]
            return graph.create_node("get_attr", name)
        return _spelled_out(graph, tensor)

    for node in recipe.graph.nodes if recipe is not None else ():
        if node.op == "call_function":
            steps[node] = graph.node_copy(node, steps.__getitem__)
        elif node.op == "output":
            known = {name: steps[step] for name, step in node.args[0].items()}
        elif step := source(node.target, private.fetch(recipe, node.target)):
            steps[node] = step
        else:
            return f"the constant {node.target} is not one of the model's weights"
    results = {}
    for node in gm.graph.find_nodes(op="get_attr"):
        name, tensor = node.target, private.fetch(gm, node.target)
        if isinstance(tensor, fx.GraphModule) or (name in weights and _same_view(tensor, weights[name])):
            continue
        if not isinstance(tensor, torch.Tensor) or not (step := known.get(name) or source(name, tensor)):
            return f"the constant {name} is not one of the model's weights"
        if isinstance(value := node.meta.get("val"), torch.Tensor) and private.is_symbolic(value):
            return f"the shape of the constant {name} depends on the weights' values"
        results[name] = known[name] = step
    graph.output(results)
    for node in reversed(graph.nodes):
        if not node.users and node.op != "output":
            graph.erase_node(node)
    return private.new_module(
        graph, {node.target: read[node.target] for node in graph.find_nodes(op="get_attr")}
    )


def _same_view(a: Any, b: torch.Tensor) -> bool:
    if a is b or not isinstance(a, torch.Tensor) or torch.strided not in (a.layout, b.layout):
        return a is b
    return all(f(a) == f(b) for f in (private.storage_id, torch.Tensor.storage_offset, _layout))


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def _spelled_out(graph: fx.Graph, tensor: torch.Tensor) -> fx.Node | None:
    if not 0 < tensor.numel() <= _MAX_SPELLED_OUT or tensor.is_meta or tensor.is_complex():
        return None
    like: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    with private.real_tensors():
        items = [graph.call_function(aten.full.default, ([1], x), like) for x in tensor.flatten().tolist()]
    joined = graph.call_function(aten.cat.default, (items,))
    return graph.call_function(aten.reshape.default, (joined, list(tensor.shape)))


def _constant_nodes(gm: fx.GraphModule) -> dict[fx.Node, bool]:
    """The nodes that can be computed now, in order, and whether each is a large repetition of little data."""
    found: dict[fx.Node, bool] = {}
    known: dict[Any, Traits] = {}
    for node in gm.graph.nodes:
        inputs = private.inputs_of(node)
        if node.op == "get_attr" and isinstance(private.fetch(gm, node.target), torch.Tensor):
            found[node] = False
        if node.op != "call_function" or not all(used in found for used in inputs):
            continue
        op = unshielded(node.target)
        traits = known.get(op) or known.setdefault(op, traits_of(op))
        if traits.random or traits.higher_order or traits.opaque or must_stay(node, traits):
            continue
        if op is aten._efficientzerotensor.default:  # it has no memory to read
            continue
        if "val" not in node.meta and not traits.effect:
            value = values.infer(node, [values.value_of(used) for used in inputs])
            if value is not values.MISSING:
                node.meta["val"] = value
        size = _elements(node)
        grows = size >= MAX_REPEATED and size > 2 * sum(map(_elements, inputs))
        if not (grows and size >= MAX_GROWN):
            relabels = (traits.view or op in _COPIES) and size >= MAX_REPEATED
            found[node] = (grows and op in _REPEATS) or (relabels and any(found[used] for used in inputs))
    return found


def _elements(node: fx.Node) -> int:
    value = node.meta.get("val")
    parts = value if isinstance(value, tuple | list) else (value,)
    return sum(t.numel() for t in parts if isinstance(t, torch.Tensor) and not private.is_symbolic(t))


def _outermost(graph: fx.Graph, constant: Mapping[fx.Node, bool]) -> list[fx.Node]:
    """The constant calls whose tensors the rest of the graph reads."""
    staying: set[fx.Node] = set()
    found = []
    for node in reversed(graph.nodes):
        if node not in constant:
            staying.add(node)
        elif node.op == "call_function" and not staying.isdisjoint(node.users):
            if constant[node] or not isinstance(node.meta.get("val"), torch.Tensor):
                staying.add(node)
            else:
                found.append(node)
    return found[::-1]


class _RecipeWriter:
    """Copies constant nodes into a recipe. Equal calls become one, and needless copies become views."""

    def __init__(self, gm: fx.GraphModule) -> None:
        self._gm, self._writer = gm, private.GraphWriter()
        self._seen: dict[Any, fx.Node] = {}
        self.graph = self._writer.graph
        self.steps: dict[fx.Node, fx.Node] = {}
        self.weights: dict[str, torch.Tensor] = {}

    def add(self, node: fx.Node) -> None:
        op = unshielded(node.target)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.steps.__getitem__)
        if node.op == "get_attr":
            self.weights[op] = private.fetch(self._gm, op)
        elif op in _COPIES or op is aten._reshape_copy.default:
            before, after = (n.meta.get("val") for n in (node.args[0], node))  # type: ignore[union-attr]
            if _is_plain(before) and _is_plain(after) and _layout(before)[:2] == _layout(after)[:2]:
                op, args, kwargs = aten.reshape.default, (args[0], list(after.shape)), {}
        key = op, repr((args, kwargs))
        if key not in self._seen:
            self._seen[key] = self._writer.add(node.name, node.op, op, args, kwargs)
        self.steps[node] = self._seen[key]


def _is_plain(value: Any) -> TypeGuard[torch.Tensor]:
    if not isinstance(value, torch.Tensor) or private.is_symbolic(value) or value.layout != torch.strided:
        return False
    return value.is_contiguous() and not (value.storage_offset() or value.is_conj() or value.is_neg())
