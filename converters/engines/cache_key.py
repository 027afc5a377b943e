"""The key of an engine: a hash of all that it is built from. Node names don't enter it."""

from __future__ import annotations

import hashlib
from importlib import metadata
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.converters.engines import profiles
from trtsplit.converters.engines.fingerprints import function_text, own_code, tensor_digest
from trtsplit.converters.layers.catalog import is_built_in
from trtsplit.converters.torch_trt import host, internals
from trtsplit.converters.torch_trt.settings import BuildSettings


def versions() -> dict[str, str]:
    try:
        own = metadata.version("trtsplit")
    except metadata.PackageNotFoundError:
        own = "unknown"
    return {
        "trtsplit": own,
        "torch": str(torch.__version__),
        "torch_tensorrt": internals.torch_tensorrt.__version__,
        internals.LIBRARY: internals.trt.__version__,
    }


class Keys:
    """Makes the keys of one compile, hashing each weight and each user's converter once."""

    def __init__(self, settings: BuildSettings) -> None:
        self._settings = settings
        gpu = torch.cuda.get_device_name(settings.trt.device.gpu_id) if host.has_gpu() else ""
        #: All that doesn't depend on the segment.
        self.setup = repr((versions(), own_code(), host.platform_name(), settings.fingerprint(), gpu))
        self._known: dict[int, tuple[Any, str]] = {}  # holds each object, so that its id stays its own

    def of(self, segment: fx.GraphModule) -> str:
        spans = self._settings.spans
        lines = [repr(profiles.bindings(segment, self._settings.trt.truncate_double, spans))]
        lines.append(repr(profiles.empty_dims(segment, spans)))
        return hashlib.sha256((self.setup + "\n".join(lines + self._lines(segment))).encode()).hexdigest()

    def _lines(self, segment: fx.GraphModule) -> list[str]:
        position: dict[fx.Node, str] = {}
        lines = []

        def text(item: Any) -> str:
            if isinstance(item, fx.GraphModule):  # the body of a cond or a loop
                return repr(self._lines(item))
            if isinstance(item, fx.Node):
                return position[item]
            return self.of_tensor(item) if isinstance(item, torch.Tensor) else repr(item)

        for node in segment.graph.nodes:
            position[node] = f"%{len(position)}"
            if node.op == "get_attr":
                lines.append(text(private.fetch(segment, str(node.target))))
            else:
                op = self.of_op(node.target) if node.op == "call_function" else node.op
                value = node.meta.get("val")
                kind = f"{value.dtype}{tuple(value.shape)}" if isinstance(value, torch.Tensor) else ""
                marks = [(key, repr(mark)) for key, mark in node.meta.items() if key.startswith("_fp8")]
                lines.append(f"{op}{fx.node.map_aggregate((node.args, node.kwargs), text)}{kind}{marks}")
        return lines

    def of_tensor(self, tensor: torch.Tensor) -> str:
        return self._once(tensor, tensor_digest)

    def of_op(self, op: Any) -> str:
        return self._once(op, _converters)

    def _once(self, item: Any, describe: Any) -> str:
        if id(item) not in self._known:
            self._known[id(item)] = (item, describe(item))
        return self._known[id(item)][1]


def _converters(op: Any) -> str:
    """The op, and each converter that a user registered for it."""
    theirs = (entry for entry in internals.converters_for(op) if not is_built_in(entry))
    functions = (f for entry in theirs for f in (entry.converter_implementation, entry.capability_validator))
    return repr([private.qualified_name(op), *map(function_text, functions)])
