"""How users name ops and modules, and which nodes those names match."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import torch
from torch import fx, nn

from trtsplit.common import torch_private as private
from trtsplit.common.torch_private import HigherOrderOperator, OpOverload, OpOverloadPacket
from trtsplit.errors import SettingsError
from trtsplit.partitioners.analysis.op_traits import Traits, traits_of


def as_list(setting: str, value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str) or callable(value):
        return [value]
    if not isinstance(value, Iterable):
        raise SettingsError(f"{setting} must be a list, not {value!r}.")
    return list(value)


def op_names(ops: Any, graph: fx.Graph | None = None) -> tuple[str, ...]:
    """``torch_executed_ops`` in one spelling: ``aten.add.Tensor``, or ``aten.add`` for every overload."""
    return tuple(sorted({_op_name(op, graph) for op in as_list("torch_executed_ops", ops)}))


def _op_name(op: Any, graph: fx.Graph | None) -> str:
    target = find_op(op) if isinstance(op, str) else op
    if isinstance(target, OpOverload):
        return str(target)
    if isinstance(target, type | nn.Module):
        raise SettingsError(f"torch_executed_ops takes ops; put the module {op!r} in torch_executed_modules.")
    if callable(target):
        return traits_of(target).packet
    if not isinstance(op, str):
        raise SettingsError(f"torch_executed_ops takes ops or their names, not {op!r}.")
    for node in graph.nodes if graph is not None else ():
        if node.op in ("call_function", "call_method"):
            traits = traits_of(node.target)
            if op in (traits.name, traits.word):
                return traits.packet
    raise SettingsError(f"torch_executed_ops names the unknown op {op!r}.{_suggestion(op)}")


def _parts(name: str) -> list[str]:
    return name.strip().replace("::", ".").removeprefix("torch.").removeprefix("ops.").split(".")


def find_op(name: str) -> Any:
    """The op or function called ``name``, or None. Nothing is imported to find it."""
    parts = _parts(name)
    if not all(part.isidentifier() for part in parts):
        return None
    for path in (parts, ["aten", *parts]):
        if 2 <= len(path) <= 3:
            found = _follow(torch.ops, path)
            if isinstance(found, OpOverload | OpOverloadPacket | HigherOrderOperator):
                return found
    root, *rest = name.strip().replace("_operator.", "operator.").split(".")
    if root in ("F", "Tensor"):
        root, rest = "torch", [*(("nn", "functional") if root == "F" else (root,)), *rest]
    found = _follow(sys.modules.get(root), rest)
    if rest[:1] == ["Tensor"] and found is not None:
        return _follow(torch.ops.aten, rest[1:])
    return found if callable(found) and not isinstance(found, type) else None


@cache
def is_registered(name: str) -> bool:
    """Whether ``name`` is found under ``torch.ops``."""
    return isinstance(
        _follow(torch.ops, name.split(".")), OpOverload | OpOverloadPacket | HigherOrderOperator
    )


def _follow(root: Any, path: Sequence[str]) -> Any:
    for name in path:
        root = getattr(root, name, None)
    return root


def _suggestion(name: str) -> str:
    parts = _parts(name)
    packet = find_op(".".join(parts[:-1]))
    if isinstance(packet, OpOverloadPacket):
        overloads = [f"{packet}.{overload}" for overload in packet.overloads()]
        close = difflib.get_close_matches(f"{packet}.{parts[-1]}", overloads, n=1, cutoff=0)
        return f" Did you mean {close[0]!r}, or {str(packet)!r} for every overload?"
    space, word = parts[:2] if len(parts) > 1 and not name.startswith("torch.nn") else ("aten", parts[-1])
    known = {op.partition(".")[0].replace("::", ".") for op in private.registered_ops()}
    close = difflib.get_close_matches(f"{space}.{word}", sorted(known), n=1, cutoff=0.75)
    if close:
        return f" Did you mean {close[0]!r}?"
    return " Write it like 'aten.tanh', and import the module that defines a custom op first."


def overloads_of(names: Iterable[str]) -> set[OpOverload]:
    found: set[OpOverload] = set()
    for name in names:
        op = find_op(name)
        if isinstance(op, OpOverloadPacket):
            found.update(getattr(op, overload) for overload in op.overloads())
        elif isinstance(op, OpOverload):
            found.add(op)
    return found


def match_ops(
    names: Collection[str], nodes: Sequence[fx.Node], traits: Sequence[Traits | None]
) -> dict[int, str]:
    """The rows that ``names`` match, counting the nodes that a named op was decomposed into."""
    by_name = {name: name for name in names}
    for name in names:  # a graph from symbolic_trace has functions and methods, with no overloads
        op = find_op(name)
        if isinstance(op, OpOverload):
            by_name[f"?{op.overloadpacket}"] = name
    by_origin = {
        str(op): str(op) if str(op) in names else str(op.overloadpacket) for op in overloads_of(names)
    }
    verdicts: dict[int, str | None] = {}  # by the id of a node's traits, or of its original op
    matched: dict[int, str] = {}
    for row, found in enumerate(traits):
        if found is None:
            continue
        if id(found) not in verdicts:
            loose = "" if isinstance(nodes[row].target, OpOverload) else f"?{found.packet}"
            verdicts[id(found)] = by_name.get(found.name) or by_name.get(found.packet) or by_name.get(loose)
        if id(origin := nodes[row].meta.get("original_aten")) not in verdicts:
            verdicts[id(origin)] = by_origin.get(str(origin))
        if hit := verdicts[id(found)] or verdicts[id(origin)]:
            matched[row] = hit
    # Composite and in-place ops leave no "original_aten"; the slower record of sources has them.
    missing = {str(op): name for name in set(names) - set(matched.values()) for op in overloads_of([name])}
    for row, found in enumerate(traits if missing else ()):
        sources = list(nodes[row].meta.get("from_node") or ()) if found else []
        for source in sources:
            sources.extend(getattr(source, "from_node", ()))
            if getattr(source, "target", None) in missing:
                matched.setdefault(row, missing[source.target])
    return matched


def module_names(setting: str, modules: Any) -> tuple[str, ...]:
    """Module selectors as text: a class becomes its qualified name; a glob stays as it is."""
    names = set()
    for module in as_list(setting, modules):
        if isinstance(module, type) and issubclass(module, nn.Module):
            _CLASSES[_class_name(module)] = module
            module = _class_name(module)
        if not isinstance(module, str) or not module:
            raise SettingsError(
                f"{setting} takes module classes, qualified class names or globs on the module path, "
                f"not {type(module).__name__ if isinstance(module, nn.Module) else module!r}."
            )
        names.add(module)
    return tuple(sorted(names))


# Classes that were named by object, which a name alone may not find again (local classes).
_CLASSES: dict[str, type] = {}


def _class_name(kind: Any) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"


def _with_subclasses(name: str) -> set[str]:
    root, *rest = re.sub(r"^nn\.", "torch.nn.", name).split(".")
    kind = _CLASSES.get(name) or (_follow(sys.modules.get(root), rest) if rest else None)
    kinds = [kind] if isinstance(kind, type) and issubclass(kind, nn.Module) else []
    for known in kinds:
        kinds.extend(known.__subclasses__())
    return {name, *map(_class_name, kinds)}


_DYNAMO_ROOT = re.compile(r"^[LG]\['\w+'\]")
_DYNAMO_STEP = re.compile(r"(?:\._modules)?\['?(\w+)'?\]")


def module_stack(node: fx.Node) -> list[tuple[str, str, str]]:
    """The module calls that ``node`` is in, outermost first: (call, path, qualified class name)."""
    stack = []
    for call, (path, kind) in (node.meta.get("nn_module_stack") or {}).items():
        if "[" in path:  # as torch.compile writes it
            path = _DYNAMO_STEP.sub(r".\1", _DYNAMO_ROOT.sub("", path)).lstrip(".")
        if not path.startswith("_empty_nn_module_stack"):  # export's filler, on nodes that it adds itself
            stack.append((call, path, _class_name(kind)))
    return stack


def match_modules(
    names: Sequence[str], nodes: Sequence[fx.Node], rows: Iterable[int]
) -> dict[str, dict[tuple[str, str], list[int]]]:
    """For each selector, the rows in each outermost (call, path) that it matches."""
    classes = {name: _with_subclasses(name) for name in names}
    matches: dict[str, dict[tuple[str, str], list[int]]] = {name: {} for name in names}
    known: dict[Any, list[tuple[str, tuple[str, str]]]] = {}

    def outermost(name: str, stack: list[tuple[str, str, str]]) -> tuple[str, str] | None:
        outer, depth = "", 0
        for call, path, kind in stack:
            steps = path.split(".")
            # A container such as ModuleList is never called, so it shows only in its children's paths.
            for prefix in (".".join(steps[:n]) for n in range(min(depth, len(steps) - 1) + 1, len(steps))):
                if fnmatchcase(prefix, name):
                    return outer, prefix
            if kind in classes[name] or kind.rpartition(".")[2] == name or (path and fnmatchcase(path, name)):
                return call, path
            outer, depth = call, len(steps) if path else 0
        return None

    for row in rows:
        key = tuple((nodes[row].meta.get("nn_module_stack") or {}).items())
        if key not in known:
            stack = module_stack(nodes[row])
            known[key] = [(name, hit) for name in names if (hit := outermost(name, stack))]
        for name, hit in known[key]:
            matches[name].setdefault(hit, []).append(row)
    return matches
