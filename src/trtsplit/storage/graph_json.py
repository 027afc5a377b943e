"""Graphs, literals and call structures as JSON data, and back, without pickle or eval.

FX runs a graph by generating Python from it, so whatever reaches that text is checked on the way
in: names are identifiers, and a call is a registered op or one of a fixed list of pure functions.
"""

from __future__ import annotations

import collections
import keyword
import math
import operator
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from trtsplit.common import quantized_ops  # noqa: F401 (a saved graph may call them)
from trtsplit.common import torch_private as private
from trtsplit.common.cache_ops import position_sources
from trtsplit.common.torch_private import pytree
from trtsplit.errors import FolderError

_OPERATORS = (
    "getitem add sub mul truediv floordiv mod pow neg pos abs "
    "eq ne lt le gt ge and_ or_ xor not_ lshift rshift"
)
_FUNCTIONS: dict[str, Any] = {
    **{f"operator.{name}": getattr(operator, name) for name in _OPERATORS.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt", "pow", "log2")},
    **{
        f"torch.{name}": getattr(torch, name)
        for name in dir(torch)
        if re.fullmatch(r"sym_(?!constr|fresh)\w+", name)
    },
    **{f"torch.{name}": getattr(torch, name) for name in dir(torch) if name.startswith("_sym_")},
    "round": round,
}
_FUNCTION_NAMES = {id(function): name for name, function in _FUNCTIONS.items()}
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_PATH_STEP = re.compile(r'[^"\\\x00-\x1f\x7f.]+')


def _op_name(op: Any) -> str:
    if isinstance(op, private.OpOverload):
        return f"ops.{op}"
    if isinstance(op, private.HigherOrderOperator):
        return f"ops.higher_order.{op.name()}"
    if id(op) in _FUNCTION_NAMES:
        return _FUNCTION_NAMES[id(op)]
    raise FolderError(
        f"The graph calls {op!r}, which can't be saved. Register it with torch.library.custom_op."
    )


def _find_op(name: str) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    root, *steps = name.split(".")
    found: Any = torch.ops if root == "ops" and len(steps) in (2, 3) else None
    for step in steps:
        found = getattr(found, step, None) if step.isidentifier() else None
    if not isinstance(found, private.OpOverload | private.HigherOrderOperator):
        raise FolderError(
            f"it uses the op {name.removeprefix('ops.')}, which isn't registered here. "
            "Import the module that defines it before loading."
        )
    return found


def encode(value: Any, home: torch.device | None = None) -> Any:
    """A literal or a node's argument. Tagged values are objects with one key."""
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, fx.Node):
        return {"node": value.name}
    if isinstance(value, list):
        return [encode(item, home) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [encode(item, home) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[encode(key, home), encode(item, home)] for key, item in value.items()]}
    if isinstance(value, float):
        return {"float": repr(float(value))}
    if isinstance(value, complex):
        return {"complex": [repr(value.real), repr(value.imag)]}
    if isinstance(value, _ENUMS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": "home" if value.type == (home.type if home else "cpu") else str(value)}
    if isinstance(value, private.OpOverload | private.HigherOrderOperator):
        return {"op": _op_name(value)}
    raise FolderError(f"The model holds a {type(value).__name__} ({value!r}), which can't be saved.")


def decode(data: Any, home: torch.device | None = None, nodes: dict[str, fx.Node] | None = None) -> Any:
    if isinstance(data, list):
        return [decode(item, home, nodes) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, body),) = data.items()
    if tag == "torch" and isinstance(vars(torch).get(body), _ENUMS):
        return vars(torch)[body]
    readers: dict[str, Callable[[], Any]] = {
        "node": lambda: (nodes or {})[body],
        "tuple": lambda: tuple(decode(body, home, nodes)),
        "dict": lambda: dict(decode(body, home, nodes)),
        "float": lambda: float(body),
        "complex": lambda: complex(*map(float, body)),
        "device": lambda: (home or torch.device("cpu")) if body == "home" else torch.device(body),
        "op": lambda: _find_op(body),
    }
    return readers[tag]()


def encode_graph(
    gm: fx.GraphModule,
    home: torch.device | None,
    store: Callable[[str, torch.Tensor], str],
    bare: Collection[str] = (),
    weights: bool = True,
) -> Any:
    """``store`` names each weight. Without ``weights``, as for the children in ``bare``, it leaves them out."""
    checked = () if weights else position_sources(gm.graph)  # these are read before the engine runs
    nodes = []
    attributes: dict[str, Any] = {}
    for node in gm.graph.nodes:
        target = _op_name(node.target) if node.op == "call_function" else node.target
        if node.op == "call_method":
            raise FolderError(f"The graph calls the method {target}, which can't be saved.")
        kwargs = {key: encode(value, home) for key, value in node.kwargs.items()}
        nodes.append([node.name, node.op, target, encode(list(node.args), home), kwargs])
        if node.op == "get_attr" and not weights and all(n.target != target for n in checked):
            attributes[target] = {"tensor": None}
        elif node.op in ("get_attr", "call_module"):
            value = private.fetch(gm, target)
            if isinstance(value, fx.GraphModule):
                attributes[target] = {
                    "graph": encode_graph(value, home, store, bare, weights and target not in bare)
                }
            elif isinstance(value, torch.Tensor):
                attributes[target] = {"tensor": store(target, value)}
            else:
                raise FolderError(f"The model's {target} is a {type(value).__name__}, which can't be saved.")
    return {"nodes": nodes, "attributes": attributes}


def decode_graph(data: Any, home: torch.device | None, tensors: dict[str, torch.Tensor]) -> fx.GraphModule:
    writer = private.GraphWriter()
    nodes: dict[str, fx.Node] = {}
    for name, op, target, args, kwargs in data["nodes"]:
        if identifier(name) in nodes:
            raise ValueError(f"the node {name} appears twice")
        if op == "call_function":
            target = _find_op(target)
        elif op in ("get_attr", "call_module") and target in data["attributes"]:
            attribute_path(target)
        elif op in ("placeholder", "output"):
            identifier(target)
        else:
            raise ValueError(f"the node {name} is of an unknown kind")
        for key in kwargs:
            identifier(key, keywords=True)
        kwargs = {key: decode(value, home, nodes) for key, value in kwargs.items()}
        nodes[name] = writer.add(name, op, target, tuple(decode(args, home, nodes)), kwargs)
    attributes: dict[str, Any] = {}
    for path, entry in data["attributes"].items():
        if "graph" in entry:
            attributes[attribute_path(path)] = decode_graph(entry["graph"], home, tensors)
        elif entry["tensor"] is not None:
            attributes[attribute_path(path)] = tensors[entry["tensor"]]
    return private.new_module(writer.graph, attributes)


def identifier(name: str, keywords: bool = False) -> str:
    if not name.isidentifier() or (keyword.iskeyword(name) and not keywords):
        raise ValueError(f"{name!r} is not a valid name")
    return name


def attribute_path(path: str) -> str:
    if not all(_PATH_STEP.fullmatch(step) and not step.startswith("__") for step in path.split(".")):
        raise ValueError(f"{path!r} is not a valid attribute path")
    return path


def encode_spec(spec: Any) -> Any:
    """A pytree spec. A class is saved by name, with the field names that stand in for it if it is absent."""
    if spec.is_leaf():
        return None
    kind, context, items = spec.type, spec.context, [encode_spec(child) for child in spec.children()]
    if kind in (tuple, list):
        return {"kind": kind.__name__, "items": items}
    if kind in (dict, collections.OrderedDict):
        return {"kind": kind.__name__, "keys": encode(list(context)), "items": items}
    if kind is collections.namedtuple:
        return {"kind": "namedtuple", "name": context.__name__, "keys": list(context._fields), "items": items}
    name, saved, keys = private.describe_container(spec)
    return {"kind": "class", "name": name, "context": saved, "keys": keys, "items": items}


def decode_spec(data: Any) -> Any:
    if data is None:
        return pytree.treespec_leaf()
    kind, items = data["kind"], [decode_spec(item) for item in data["items"]]
    if kind in ("tuple", "list"):
        return pytree.TreeSpec(tuple if kind == "tuple" else list, None, items)
    if kind == "namedtuple":
        return pytree.TreeSpec(
            collections.namedtuple, collections.namedtuple(data["name"], data["keys"]), items
        )
    if kind == "class" and (found := private.find_container(data["name"], data["context"])):
        return pytree.TreeSpec(*found, items)
    return pytree.TreeSpec(
        collections.OrderedDict if kind == "OrderedDict" else dict, decode(data["keys"]), items
    )
