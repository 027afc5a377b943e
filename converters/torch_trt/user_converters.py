"""Registers a user's converter with Torch-TensorRT, with or without a GPU, and before or after its op exists."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from trtsplit.common import torch_private as private
from trtsplit.converters.torch_trt import host
from trtsplit.errors import SettingsError

Converter = TypeVar("Converter", bound=Callable[..., Any])

#: Converters whose op isn't defined yet: its name, and what registers the converter for it.
_waiting: list[tuple[str, Callable[[Any], Any]]] = []


def register_converter(op: Any, **options: Any) -> Callable[[Converter], Converter]:
    """A decorator that makes a function the first choice of converter for ``op``.

    ``op`` is an overload, or its name like ``"mylib.fused.default"``. An op given by name may be defined
    later, when the model's code is imported. ``options`` are those of Torch-TensorRT's
    ``dynamo_tensorrt_converter``, with ``priority`` high and ``supports_dynamic_shapes`` true unless given.

    >>> @trtsplit.register_converter("mylib.identity.default")
    ... def convert_identity(ctx, target, args, kwargs, name):
    ...     return ctx.net.add_identity(args[0]).get_output(0)
    """
    name = str(op).replace("::", ".").removeprefix("torch.ops.")
    parts = name.split(".")
    if (
        not isinstance(op, str | private.OpOverload)
        or len(parts) != 3
        or not all(map(str.isidentifier, parts))
    ):
        raise SettingsError(f"register_converter takes one overload, like 'aten.add.Tensor', not {op!r}.")
    with host.session():
        from torch_tensorrt.dynamo.conversion import ConverterPriority, dynamo_tensorrt_converter

    options = {"priority": ConverterPriority.HIGH, "supports_dynamic_shapes": True} | options
    try:
        inspect.signature(dynamo_tensorrt_converter).bind(op, **options)
    except TypeError as error:
        raise SettingsError(f"register_converter {error}.") from None

    def decorate(converter: Converter) -> Converter:
        with host.session():
            _waiting.append((name, lambda found: dynamo_tensorrt_converter(found, **options)(converter)))
            register_waiting()
        return converter

    return decorate


def register_waiting() -> None:
    """Register each converter whose op has been defined by now."""
    if all(_packet(name) is None for name, _ in _waiting):
        return
    with host.session():
        for entry in list(_waiting):
            name, register = entry
            if (packet := _packet(name)) is None:
                continue
            _waiting.remove(entry)
            if (overload := name.rpartition(".")[2]) not in packet.overloads():
                known = ", ".join(packet.overloads())
                raise SettingsError(f"register_converter names {name}, but that op's overloads are {known}.")
            register(getattr(packet, overload))


def _packet(name: str) -> Any:
    namespace, word, _ = name.split(".")
    return getattr(getattr(torch.ops, namespace), word, None)
