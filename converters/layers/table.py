"""The table of our own converters.

Torch-TensorRT's registry is never changed. Our interpreter asks this table first, and a converter here
takes a node unless the registry would give that node to a user's own converter.

    @converter(aten.cumsum.default, when=lambda node, x, dim, **_: x.ndim > 0)
    def cumsum(net, x, dim, *, dtype): ...
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.torch_schemas import with_defaults
from trtsplit.converters.layers.toolkit import Layers, known_value
from trtsplit.converters.torch_trt import internals

_F = TypeVar("_F", bound=Callable[..., Any])


class Converter(NamedTuple):
    convert: Callable[..., Any]
    when: Callable[..., Any] | None


TABLE: dict[Any, list[Converter]] = {}


def converter(*ops: Any, when: Callable[..., Any] | None = None) -> Callable[[_F], _F]:
    """Register a converter for ``ops``: ATen overloads, higher-order ops or Python functions.

    It is called as ``convert(net, *args, **kwargs)``, where ``net`` is a ``Layers``. Every argument of the
    op's schema is given, defaults included: by position, or by name if it is keyword-only. A tensor comes as
    a TensorRT tensor of the graph's rank and dtype, or as a torch tensor if it is a constant. A dynamic
    size comes as a TensorRT tensor of rank 0. The converter must handle dynamic shapes, or decline them.

    ``when(node, *args, **kwargs)`` says whether to take a node. It gets the same arguments, with fake
    tensors and symbolic sizes for values. Where it declines, Torch-TensorRT's converter is asked.
    """

    def register(convert: _F) -> _F:
        for op in ops:
            TABLE.setdefault(op, []).append(Converter(convert, when))
        return convert

    return register


def find(node: fx.Node, settings: Any) -> Converter | None:
    """Our converter for ``node``, if one takes it. ``settings`` are Torch-TensorRT's."""
    candidates = TABLE.get(node.target)
    if not candidates or any(
        "val" not in n.meta and n.op != "get_attr" for n in (node, *node.all_input_nodes)
    ):
        return None
    args, kwargs = with_defaults(node.target, *fx.map_arg((node.args, node.kwargs), known_value))
    for candidate in candidates:
        if candidate.when is None or candidate.when(node, *args, **kwargs):
            return None if _is_a_users(node, settings) else candidate
    return None


def convert(found: Converter, interpreter: Any, node: fx.Node) -> Any:
    """Add ``node``'s layers to the network that ``interpreter`` is building, and give its result."""
    net = Layers(interpreter, node)
    with private.real_tensors():
        given = fx.map_arg(
            (node.args, node.kwargs), lambda used: net.like(interpreter.env[used], known_value(used))
        )
        args, kwargs = with_defaults(node.target, *given)
        return net.result(found.convert(net, *args, **kwargs), known_value(node))


def is_built_in(registered: Any) -> bool:
    """Whether an entry of Torch-TensorRT's registry is its own, not a user's."""
    function = registered.converter_implementation
    module = getattr(function, "__module__", None) or ""
    home = getattr(function, "__globals__", {}).get("__name__", module)  # functools.wraps hides a wrapper's
    return all(name.startswith("torch_tensorrt.") for name in (module, home))


def stock_takes(node: fx.Node) -> bool:
    """For a validator whose converter calls ``net.stock``."""
    return any(
        entry.capability_validator(node, _settings()) for entry in internals.converters_for(node.target)
    )


def _settings() -> Any:
    return internals.REGISTRY.compilation_settings or internals.CompilationSettings()


def _is_a_users(node: fx.Node, settings: Any) -> bool:
    registered = internals.converters_for(node.target)
    if all(map(is_built_in, registered)):
        return False
    fits = settings.assume_dynamic_shape_support or not internals.has_dynamic_shapes(node)
    for entry in registered:
        if (fits or entry.supports_dynamic_shapes) and entry.capability_validator(node, settings):
            return not is_built_in(entry)
    return False


def _reads_ours(node: fx.Node, *_: Any) -> bool:
    """Torch-TensorRT takes a ``getitem`` only after an op that is in its own registry."""
    source = node.args[0]
    return isinstance(source, fx.Node) and find(source, _settings()) is not None


@converter(operator.getitem, when=_reads_ours)
def _getitem(net: Layers, results: Any, index: Any) -> Any:
    return results[index]
