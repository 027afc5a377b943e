"""Reads a plan of module globs and parallel styles into placements on an exported graph."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase

import torch
from torch.distributed.tensor import Placement, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
)
from torch.fx import Graph, Node

from trtsplit.distributed.sharding.rules import REPLICATE, SUM
from trtsplit.errors import SettingsError

aten = torch.ops.aten

# The dimension of a weight that holds its module's output features, by the op that reads it.
_FEATURE_DIM = {
    **dict.fromkeys((aten.linear, aten.t, aten.numpy_T, aten.mT, aten.permute, aten.transpose), 0),
    **dict.fromkeys((aten.embedding, aten.addmm, aten.mm, aten.matmul), 1),
}
_CASTS = (aten.to, aten._to_copy)


@dataclasses.dataclass
class Demands:
    """What a plan asks for. Each placement comes with the name of the module that asks."""

    weights: dict[str, tuple[Placement, str]] = dataclasses.field(default_factory=dict)
    # (node, one of its arguments): how the node must see that argument
    inputs: dict[tuple[Node, Node], tuple[Placement, str]] = dataclasses.field(default_factory=dict)
    outputs: dict[Node, tuple[Placement, str]] = dataclasses.field(default_factory=dict)


def modules_of(node: Node) -> dict[str, str]:
    """The names of the modules that ``node`` was called in, outermost first, by a key for the call."""
    return {key: name for key, (name, _) in (node.meta.get("nn_module_stack") or {}).items()}


def check_plan(plan: Mapping[str, ParallelStyle]) -> None:
    if not isinstance(plan, Mapping):
        raise SettingsError(f"The plan must map module globs to parallel styles, not {type(plan).__name__}.")
    for glob, style in plan.items():
        if not isinstance(glob, str):
            raise SettingsError(f"The plan's keys must be module globs, not {glob!r}.")
        if not isinstance(style, ColwiseParallel | RowwiseParallel | SequenceParallel):
            raise SettingsError(
                f"The plan gives {glob!r} {style!r}. Use ColwiseParallel(), RowwiseParallel() or "
                "SequenceParallel()."
            )


def matches(glob: str, name: str) -> bool:
    """Whether ``glob`` matches ``name`` part by part between the dots, as in parallelize_module."""
    if not name:  # the model itself
        return not glob
    return glob.count(".") == name.count(".") and all(map(fnmatchcase, name.split("."), glob.split(".")))


def read_plan(graph: Graph, weights: Mapping[Node, str], plan: Mapping[str, ParallelStyle]) -> Demands:
    """``weights`` gives the name of each placeholder that isn't one of the model's inputs."""
    calls: dict[str, dict[str, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in graph.nodes:
        if node.op == "call_function":
            for key, name in modules_of(node).items():
                calls[name][key].append(node)
    named = {name: node for node, name in weights.items()}
    demands = Demands()
    # Outer modules first, so that an inner one has the last word on its own input.
    for name, style in sorted(_resolve(plan, list(calls)).items(), key=lambda item: len(item[0])):
        for nodes in calls[name].values():
            entry = _entry(nodes, weights)
            if isinstance(style, SequenceParallel):
                wanted: Placement = style.sequence_sharding[0]
            else:
                wanted = _shard_weights(name, style, nodes, named, weights, demands)
                (output,) = style.output_layouts  # type: ignore[attr-defined]
                last = next(node for node in reversed(nodes) if _is_tensor(node))
                demands.outputs[last] = _normalized(output, last, name), name
            if entry is not None:
                wanted = _normalized(wanted, entry, name)
                demands.inputs.update({(n, entry): (wanted, name) for n in nodes if n in entry.users})
    return demands


def _resolve(plan: Mapping[str, ParallelStyle], names: list[str]) -> dict[str, ParallelStyle]:
    globs: dict[str, str] = {}
    for glob, style in plan.items():
        found = [name for name in names if matches(glob, name)]
        found = found or [name for name in names if name and fnmatchcase(name, glob)]
        if not found:
            tail = glob.rsplit(".", 1)[-1]
            near = next((name for name in names if name and name.rsplit(".", 1)[-1] == tail), None)
            hint = f"There is {near!r}." if near else f"Its modules have names like {names[-1:]}."
            raise SettingsError(f"The plan's glob {glob!r} matches no module that the graph calls. {hint}")
        for name in found:
            earlier = globs.setdefault(name, glob)
            if repr(plan[earlier]) != repr(style):
                raise SettingsError(f"The globs {earlier!r} and {glob!r} give module {name!r} two styles.")
    return {name: plan[glob] for name, glob in globs.items()}


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _entry(nodes: list[Node], weights: Mapping[Node, str]) -> Node | None:
    """The first tensor from outside that a module's call reads."""
    inside = set(nodes)
    arguments = (argument for node in nodes for argument in node.all_input_nodes)
    return next((a for a in arguments if a not in inside and a not in weights and _is_tensor(a)), None)


def _shard_weights(
    name: str,
    style: ParallelStyle,
    nodes: list[Node],
    named: Mapping[str, Node],
    weights: Mapping[Node, str],
    demands: Demands,
) -> Placement:
    """Place a linear layer's or an embedding's weights, and return the placement of its input."""
    prefix = f"{name}." if name else ""
    weight = named.get(prefix + "weight")
    # A tied weight may be read through the placeholder of another of its names, so go by shape.
    sources: set[Node] = set()
    reader = None
    for node in nodes if weight is not None and weight.meta["val"].ndim == 2 else ():
        family = getattr(node.target, "overloadpacket", None)
        reads = any(
            a in sources or (a in weights and a.meta["val"].shape == weight.meta["val"].shape)  # type: ignore[union-attr]
            for a in node.all_input_nodes
        )
        if reads and family in _CASTS:
            sources.add(node)
        elif reads and family in _FEATURE_DIM:
            reader = family
            break
    if reader is None:
        raise SettingsError(
            f"{type(style).__name__} needs a linear layer or an embedding, and module {name!r} doesn't "
            "pass its weight straight to one. Name the layers inside it, and remove any max_norm or parametrization."
        )
    by_column = isinstance(style, ColwiseParallel)
    features = _FEATURE_DIM[reader]
    demands.weights[prefix + "weight"] = Shard(features if by_column else 1 - features), name
    bias = named.get(prefix + "bias")
    if by_column and bias is not None and bias.meta["val"].ndim == 1:
        demands.weights[prefix + "bias"] = Shard(0), name
    return REPLICATE if by_column or reader is aten.embedding else Shard(-1)


def _normalized(placement: Placement, node: Node, name: str) -> Placement:
    ndim = node.meta["val"].ndim
    if type(placement) is Shard and -ndim <= placement.dim < ndim:
        return Shard(placement.dim % ndim)
    if placement in (REPLICATE, SUM):
        return placement
    raise SettingsError(f"Module {name!r} can't place a tensor of {ndim} dimensions as {placement!r}.")
