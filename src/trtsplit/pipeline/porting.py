"""The arguments of ``torch_tensorrt.compile``, as ours."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from trtsplit.common.torch_private import pytree
from trtsplit.converters.spans import Choice
from trtsplit.converters.torch_trt.inputs import Declared, declared
from trtsplit.errors import SettingsError
from trtsplit.pipeline.export import as_args

Profiles = tuple[tuple[Choice, ...], ...]


class Examples(NamedTuple):
    args: Any
    kwargs: Mapping[str, Any] | None
    dynamic_shapes: Any
    profiles: Profiles = ()


def take_examples(model: Any, given: Examples, settings: dict[str, Any]) -> Examples:
    """Remove ``inputs``, ``arg_inputs`` and ``kwarg_inputs``, and turn each ``Input`` into an example."""
    theirs = any(name in settings for name in ("inputs", "arg_inputs", "kwarg_inputs"))
    args = _one_of(
        {"args": given.args, **{name: settings.pop(name, None) for name in ("inputs", "arg_inputs")}}
    )
    kwargs = _one_of({"kwargs": given.kwargs, "kwarg_inputs": settings.pop("kwarg_inputs", None)})
    if not isinstance(kwargs, Mapping | None):
        raise SettingsError(f"The keyword inputs must be a dict, not {type(kwargs).__name__}.")
    named = dict(kwargs or {})
    if isinstance(model, ExportedProgram):  # its inputs are counted in its own order
        named = {name: named[name] for name in model.call_spec.in_spec.child(1).context if name in named}
    leaves, spec = pytree.tree_flatten((as_args(args), named))
    inputs = {i: found for i, leaf in enumerate(leaves) if (found := declared(leaf))}
    if not (inputs or theirs):
        return given
    for i, entry in inputs.items():
        _check(i, entry)
    if isinstance(model, ExportedProgram):
        return Examples(None, None, given.dynamic_shapes, _profiles(inputs))
    device = _device_of(model, leaves)
    shapes, names = torch.export.ShapesCollection(), _shared_dims(inputs)
    for i, leaf in enumerate(leaves):
        if i in inputs:
            leaves[i] = leaf = _example(i, inputs[i])
        if isinstance(leaf, torch.Tensor) and device is not None and (i in inputs or leaf.ndim):
            leaves[i] = leaf.to(device)  # as Torch-TensorRT moves them
        if i in inputs and (ranges := _ranges(inputs[i])):
            # A hint lets export find out which sizes are equal; a Dim would have to say so.
            shapes[leaves[i]] = {
                dim: names.get(inputs[i].shared.get(dim, "")) or Dim.DYNAMIC(**_bounds(*ends))
                for dim, ends in ranges.items()
            }
    args, kwargs = pytree.tree_unflatten(leaves, spec)
    dynamic = shapes if len(shapes) and given.dynamic_shapes is None else given.dynamic_shapes
    return Examples(args or None, kwargs, dynamic, _profiles(inputs))


def _device_of(model: Any, leaves: list[Any]) -> torch.device | None:
    """Where the parameters are. With none, where the buffers are, or else the given tensors."""
    held = itertools.chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    given = (leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.ndim)
    return next((tensor.device for tensor in itertools.chain(held, given)), None)


def _one_of(spellings: Mapping[str, Any]) -> Any:
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(given) > 1:
        raise SettingsError(f"{' and '.join(given)} mean the same. Give one of them.")
    return next(iter(given.values()), None)


def _check(index: int, entry: Declared) -> None:
    for least, optimal, most in entry.profiles:
        if not len(least) == len(optimal) == len(most) or not all(
            0 <= a <= b <= c for a, b, c in zip(least, optimal, most)
        ):
            raise SettingsError(
                f"The shapes of input {index} must have one rank and rise from min_shape to max_shape, "
                f"but they are {least}, {optimal} and {most}."
            )


def _ranges(entry: Declared) -> dict[int, tuple[int, int]]:
    """The least and greatest size of each dimension that varies."""
    sizes = zip(*(shape for profile in entry.profiles for shape in profile))
    return {dim: (min(found), max(found)) for dim, found in enumerate(sizes) if min(found) < max(found)}


def _bounds(least: int, most: int) -> dict[str, int]:
    """Export takes sizes to start at 2, so it would fix one that ends there. The profiles narrow it again."""
    return {"min": least, "max": max(most, 3)}


def _shared_dims(inputs: Mapping[int, Declared]) -> dict[str, Any]:
    found: dict[str, tuple[int, int]] = {}
    for entry in inputs.values():
        for dim, ends in _ranges(entry).items():
            if (name := entry.shared.get(dim)) and found.setdefault(name, ends) != ends:
                raise SettingsError(
                    f"The shared dimension {name!r} has two ranges, {found[name]} and {ends}."
                )
    return {name: Dim(f"shared{i}", **_bounds(*ends)) for i, (name, ends) in enumerate(found.items())}


def _example(index: int, entry: Declared) -> torch.Tensor:
    """At the first profile's optimal shape, but for dynamic sizes of 0 and 1, which export would fix."""
    if entry.is_integer:
        raise SettingsError(
            f"Input {index} is a shape tensor. Export the model with that integer dynamic, and compile the program."
        )
    dynamic = _ranges(entry)
    shape = [max(size, 2) if dim in dynamic else size for dim, size in enumerate(entry.profiles[0][1])]
    own = entry.example
    if isinstance(own, torch.Tensor) and (list(own.shape), own.dtype) == (shape, entry.dtype):
        return own.clone()
    low, high = entry.domain
    return (
        low + (high - low) * torch.rand(shape, generator=torch.Generator().manual_seed(index), device="cpu")
    ).to(entry.dtype)


def _profiles(inputs: Mapping[int, Declared]) -> Profiles:
    """An input with one profile has it in each of the others' profiles."""
    counts = {len(entry.profiles) for entry in inputs.values()} - {1}
    if len(counts) > 1:
        raise SettingsError(
            f"The inputs have {' and '.join(map(str, sorted(counts)))} profiles; each needs as many."
        )
    found = tuple(
        tuple(
            Choice(i, dim, *(shape[dim] for shape in entry.profiles[number % len(entry.profiles)]))
            for i, entry in inputs.items()
            for dim in _ranges(entry)
        )
        for number in range(max(counts, default=1))
    )
    return found if any(found) else ()
