"""Lets a compiled model stand in for its source inside a larger one, such as a pipeline."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

_PLAIN = (type(None), bool, int, float, str)
# Hugging Face models take the defaults of these from their config, and generate() always passes them.
_FROM_CONFIG = ("output_attentions", "output_hidden_states", "return_dict")


class Mirror(nn.Module):
    """A module whose missing public attributes are read from the module that it stands for."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            source = vars(self).get("_mirrored")
            if source is None or name.startswith("_") or not hasattr(source, name):
                raise
        value = getattr(source, name)
        if inspect.ismethod(value) and value.__self__ is source:
            raise AttributeError(
                f"{name} is a method of the source {type(source).__name__}, and would run it in PyTorch. "
                "Only forward is compiled."
            )
        return value


class _ListMirror(Mirror):
    """For a container. Its children that hold no weight exist only in the source."""

    def __getitem__(self, key: Any) -> Any:
        return vars(self)["_mirrored"][key]

    def __len__(self) -> int:
        return len(vars(self)["_mirrored"])

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self)["_mirrored"])


def mirror(module: nn.Module, source: nn.Module) -> None:
    """Make ``module``, and the plain modules that hold its weights, read through to those of ``source``."""
    vars(module)["_mirrored"] = source
    for name, child in module.named_children():
        theirs = getattr(source, name, None)
        if type(child) is nn.Module and isinstance(theirs, nn.Module):
            child.__class__ = _ListMirror if hasattr(theirs, "__getitem__") else Mirror
            mirror(child, theirs)


def defaults_of(source: nn.Module) -> set[tuple[str, str]]:
    """The keyword arguments that mean the same to ``source`` as leaving them out: each name and value's repr."""
    try:
        parameters = inspect.signature(source.forward).parameters
    except (TypeError, ValueError):
        return set()
    found = {(name, repr(p.default)) for name, p in parameters.items() if isinstance(p.default, _PLAIN)}
    config = getattr(source, "config", None)
    for name in _FROM_CONFIG:
        if hasattr(config, name) and (name not in parameters or parameters[name].default is None):
            found |= {(name, "None"), (name, repr(getattr(config, name)))}
    return found


def without_defaults(
    kwargs: Mapping[str, Any], defaults: set[tuple[str, str]], known: Collection[str]
) -> dict[str, Any]:
    """``kwargs``, less those that the example left out and that only repeat a default."""
    return {
        name: value
        for name, value in kwargs.items()
        if name in known or not isinstance(value, _PLAIN) or (name, repr(value)) not in defaults
    }
