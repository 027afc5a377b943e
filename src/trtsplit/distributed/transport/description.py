"""Describes a nested state dict in JSON, and checks one description against another.

A manifest is ``[tree, kinds, ties]``. In the tree a tensor is an index into ``kinds``, the list of
distinct ``[dtype, shape]``, and anything else is ``[type, ...]``. Tensors are numbered in the order of
the tree, and ``[i, j]`` in ``ties`` says that tensor i is the earlier tensor j again and isn't sent.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trtsplit.errors import ModelError, summary

MAX_BYTES = 64 << 20
MAX_DEPTH = 64
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
_PLAIN = (Tensor, nn.Parameter)
_SCALARS = (type(None), bool, int, float, str)

Kind = tuple[torch.dtype, tuple[int, ...]]
Path = tuple[Any, ...]


@dataclasses.dataclass
class Manifest:
    tree: Any
    kinds: list[Kind]
    order: list[int]  # the kind of each tensor
    ties: dict[int, int]

    def encode(self) -> bytes:
        kinds = [[str(dtype), shape] for dtype, shape in self.kinds]
        text = json.dumps([self.tree, kinds, list(self.ties.items())], separators=(",", ":")).encode()
        if len(text) > MAX_BYTES:
            raise ModelError(f"The state dict's description is over {MAX_BYTES >> 20} MB. Send it in parts.")
        return text

    @classmethod
    def decode(cls, text: bytes) -> "Manifest":
        try:
            tree, listed, pairs = json.loads(text)
            kinds = [(_DTYPES[dtype], tuple(shape)) for dtype, shape in listed]
            manifest = cls(tree, kinds, [], dict(pairs))
            order = manifest.order = [leaf for _, leaf in manifest.leaves() if type(leaf) is int]
            valid = (
                all(type(size) is int and 0 <= size < 1 << 62 for _, shape in kinds for size in shape)
                and not any(dtype in _QUANTIZED for dtype, _ in kinds)
                and all(0 <= kind < len(kinds) for kind in order)
                and all(0 <= j < i and order[i] == order[j] and j not in manifest.ties for i, j in pairs)
            )
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise ModelError(f"The sender's manifest is malformed: {summary(error)}") from None
        if not valid:
            raise ModelError("The sender's manifest is malformed: it describes impossible tensors.")
        return manifest

    def leaves(self) -> Iterator[tuple[Path, Any]]:
        """The path of each tensor, with its kind, and of each scalar and empty container, with its node."""
        return _leaves(self.tree, ())

    def paths(self) -> list[Path]:
        return [path for path, leaf in self.leaves() if type(leaf) is int]

    def build(self, tensors: list[Tensor]) -> Any:
        """The state dict, made of ``tensors``."""
        remaining = iter(tensors)

        def build(node: Any) -> Any:
            if type(node) is int:
                return next(remaining)
            if node[0] == "value":
                return node[1]
            if node[0] == "dict":
                return dict(zip(node[1], map(build, node[2])))
            return (list if node[0] == "list" else tuple)(map(build, node[1]))

        return build(self.tree)


def _leaves(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if len(path) > MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if type(node) is int or (node[0] == "value" and type(node[1]) in _SCALARS):
        yield path, node
        return
    if node[0] not in ("dict", "list", "tuple") or type(node[-1]) is not list:
        raise ValueError(f"unknown entry at {name_of(path)}")
    keys = node[1] if node[0] == "dict" else range(len(node[1]))
    if len(set(keys)) != len(node[-1]):
        raise ValueError(f"repeated keys at {name_of(path)}")
    if not keys:
        yield path, node
    for key, child in zip(keys, node[-1], strict=True):
        yield from _leaves(child, (*path, key))


def name_of(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path) or "the top level"


def describe(state: Any) -> tuple[Manifest, list[Tensor]]:
    """The manifest of ``state`` and its tensors. This loop is most of the cost for small tensors."""
    tensors: list[Tensor] = []
    order: list[int] = []
    kinds: dict[Kind, int] = {}
    ties: dict[int, int] = {}
    first_at: dict[Any, int] = {}

    def children(items: Any, path: Path) -> list[Any]:
        if len(path) >= MAX_DEPTH:
            raise ModelError(f"The state dict is nested more than {MAX_DEPTH} deep, or contains itself.")
        nodes = []
        for key, value in items:
            if type(value) not in _PLAIN:
                nodes.append(other(value, (*path, key)))
                continue
            try:
                address, kind = value.data_ptr(), (value.dtype, value.shape)
            except RuntimeError:
                raise ModelError(f"{name_of((*path, key))} is sparse or nested. Make it dense.") from None
            index = kinds.get(kind)
            if index is None:
                if value.is_quantized:
                    raise ModelError(f"{name_of((*path, key))} is quantized. Send its int_repr().")
                index = kinds[kind] = len(kinds)
            if not address:
                if value.is_meta:
                    raise ModelError(
                        f"{name_of((*path, key))} is on the meta device, so it has no values and no storage. "
                        "Module.to_empty gives it storage."
                    )
            elif first_at.setdefault(address, len(order)) != len(order):
                # Views that start at one address are the same tensor only if they read it alike.
                view = _view(value)
                first_at.setdefault((address, _view(tensors[first_at[address]])), first_at[address])
                if (earlier := first_at.setdefault((address, view), len(order))) != len(order):
                    ties[len(order)] = earlier
            tensors.append(value)
            order.append(index)
            nodes.append(index)
        return nodes

    def other(value: Any, path: Path) -> Any:
        if isinstance(value, Mapping):
            keys = list(value)
            if not set(map(type, keys)) <= {str, int}:
                raise ModelError(f"The keys of {name_of(path)} must be strings or ints.")
            return ["dict", keys, children(value.items(), path)]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", children(enumerate(value), path)]
        if type(value) in _SCALARS:
            return ["value", value]
        hint = (
            "Use its to_local()" if hasattr(value, "to_local") else "Use plain tensors, numbers and strings"
        )
        raise ModelError(f"{name_of(path)} is a {type(value).__name__}, which can't be sent. {hint}.")

    if not isinstance(state, Mapping | list | tuple):
        raise ModelError(f"Expected a state dict, such as module.state_dict(), not a {type(state).__name__}.")
    tree = other(state, ())
    return Manifest(tree, list(kinds), order, ties), tensors


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def match(sent: Manifest, own: Manifest) -> list[int]:
    """For each tensor in ``sent``, the number of the tensor in ``own`` with its path, shape and dtype."""
    theirs, ours = dict(sent.leaves()), dict(own.leaves())

    def show(manifest: Manifest, leaf: Any) -> str:
        if type(leaf) is not int:
            return "no tensor" if leaf[0] == "value" else "an empty container"
        dtype, shape = manifest.kinds[leaf]
        return f"{str(dtype).removeprefix('torch.')}{list(shape)}"

    problems = [f"{name_of(path)} wasn't sent" for path in ours if path not in theirs]
    for path, leaf in theirs.items():
        if path not in ours:
            problems.append(f"{name_of(path)} isn't in the destination")
        elif (got := show(sent, leaf)) != (wanted := show(own, ours[path])):
            problems.append(f"{name_of(path)} was sent as {got} but the destination has {wanted}")
    if problems:
        raise ModelError(f"The weights don't fit: {abridge(problems)}.")
    numbers = {path: number for number, path in enumerate(own.paths())}
    return [numbers[path] for path in sent.paths()]


def abridge(problems: list[str], limit: int = 5) -> str:
    return "; ".join(problems[:limit]) + (f"; and {len(problems) - limit} more" * (len(problems) > limit))


def with_scalars(into: Any, sent: Any) -> Any:
    """``into``, with the numbers and strings of ``sent``. A container that can't change is replaced."""
    if isinstance(into, Tensor):
        return into
    if not isinstance(into, Mapping | list | tuple):
        return sent
    keys = list(into) if isinstance(into, Mapping) else range(len(into))
    values = [with_scalars(into[key], sent[key]) for key in keys]
    if isinstance(into, dict | list):
        for key, value in zip(keys, values):
            into[key] = value
    elif any(value is not into[key] for key, value in zip(keys, values)):
        return dict(zip(keys, values)) if isinstance(into, Mapping) else tuple(values)
    return into
