"""Support verdicts, from our converters, Torch-TensorRT's registry and what TensorRT can hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.converters.layers.catalog import find, is_built_in
from trtsplit.converters.torch_trt import host, internals
from trtsplit.converters.torch_trt.settings import BuildSettings
from trtsplit.converters.verdicts import known_bugs
from trtsplit.errors import summary
from trtsplit.partitioners.analysis.op_traits import traits_of
from trtsplit.partitioners.analysis.reader import Support
from trtsplit.partitioners.placement.table import Cause

aten = torch.ops.aten

_DTYPES = frozenset(
    (
        *(torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool),
        *(torch.int8, torch.float8_e4m3fn, torch.float4_e2m1fn_x2),
    )
)
# TensorRT holds these, but only casts, moves and dequantizes them.
_STORAGE_DTYPES = frozenset((torch.int8, torch.float8_e4m3fn, torch.float4_e2m1fn_x2))


class TensorRTSupport(Support):
    """Asks each converter's own validator about each node, as the registry does.

    It skips the registry's lookup, which spends most of its time checking every other entry.
    Use one for one pass over one graph. ``failed`` has the nodes that recovery has ruled out.
    """

    def __init__(
        self,
        build: BuildSettings,
        graph: fx.Graph | None = None,
        failed: Mapping[str, Cause] | None = None,
        healing: bool = False,
    ) -> None:
        settings = build.trt
        self._own = build.counts_on_own_converters
        self._settings, self._failed, self._healing = settings, failed or {}, healing
        self._dtypes = _DTYPES | ({torch.float64} if settings.truncate_double else set())
        self._max_rank = internals.trt.Dims.MAX_DIMS
        self._known: dict[int, tuple[Any, list[Any], Any]] = {}
        self._edition = build.edition
        self._narrow = False  # whether any storage-only dtype has been seen
        inputs = {node: node.meta.get("val") for node in graph.find_nodes(op="placeholder")} if graph else {}
        devices = [value.device.type for value in inputs.values() if isinstance(value, torch.Tensor)]
        self._devices = {"cuda"} if graph and host.gpu_in(graph) else {"cuda", *(devices or ["cpu"])}
        #: The tensors that aren't where engines put their results, starting with a GPU model's CPU inputs.
        self._elsewhere = {
            node for node, value in inputs.items() if self._edition > 1 and self._is_off(value) and value.ndim
        }

    def value(self, value: Any) -> Cause | None:
        if not isinstance(value, torch.Tensor):
            return self._unbounded(value)
        dtype = value.dtype
        if dtype not in self._dtypes:
            name = str(dtype).removeprefix("torch.")
            hint = " (truncate_double=True runs it as float32)" if dtype == torch.float64 else ""
            return Cause("dtype", name, f"TensorRT doesn't compute in {name}{hint}")
        if dtype in _STORAGE_DTYPES:
            self._narrow = True
            if dtype.is_floating_point and self._edition > 1:  # Torch-TensorRT's runtime can't bind these
                self.confined |= {dtype}
        if value.ndim > self._max_rank:
            return Cause("rank", "", f"a tensor has rank {value.ndim}; TensorRT's limit is {self._max_rank}")
        if value.layout is not torch.strided:
            return Cause("layout", "sparse", "TensorRT takes only dense tensors")
        if private.is_symbolic(value):
            for size in value.shape:
                if cause := self._unbounded(size):
                    return cause
        return None

    @staticmethod
    def _unbounded(size: Any) -> Cause | None:
        if isinstance(size, torch.SymInt) and private.hint(size) is None and None in private.bounds(size):
            text = (
                "a size depends on data and has no bounds for an engine's profile (torch._check can set them)"
            )
            return Cause("unbounded_size", "", text)
        return None

    def node(self, node: fx.Node, name: str) -> Cause | None:
        if self._failed and node.name in self._failed:
            return self._failed[node.name]
        if (self._elsewhere or "device" in node.kwargs) and self._off_device(node):
            return Cause("device", "", "the model moves this work to another device")
        try:
            if self._own and find(node, self._settings):
                return self._narrow_arithmetic(node) if self._narrow else None
        except Exception as error:
            return Cause("converter_refused", name, f"the validator for {name} failed: {summary(error)}")
        known = self._known.get(id(node.target))
        if known is None:
            converters = internals.converters_for(node.target) if node.op != "call_module" else []
            built_in = converters and is_built_in(converters[0])
            fault = known_bugs.check_for(node.target, self._healing, self._own) if built_in else None
            known = self._known[id(node.target)] = (node.target, converters, fault)
        _, converters, fault = known
        if not converters:
            return Cause("no_converter", name, f"no converter is registered for {name}")
        settings, cause = self._settings, None
        for converter in converters:
            try:
                if not converter.capability_validator(node, settings):
                    continue
                any_shape = converter.supports_dynamic_shapes or settings.assume_dynamic_shape_support
                if not any_shape and internals.has_dynamic_shapes(node):
                    cause = Cause("dynamic_shape", name, f"the converter for {name} takes only static shapes")
                    continue
            except Exception as error:
                cause = Cause("converter_refused", name, f"the validator for {name} failed: {summary(error)}")
                continue
            if converter.requires_output_allocator and settings.fallback_data_dependent_ops:
                return Cause("data_dependent", name, "fallback_data_dependent_ops keeps it in PyTorch")
            if fault is not None and (text := fault(node)):
                return Cause("converter_refused", name, text)
            return self._narrow_arithmetic(node) if self._narrow and is_built_in(converter) else None
        return cause or Cause("converter_refused", name, f"the converter for {name} refuses these arguments")

    def _off_device(self, node: fx.Node) -> bool:
        value = node.meta.get("val")
        reads = not self._elsewhere.isdisjoint(node.all_input_nodes)
        moved = reads or ("device" in node.kwargs and bool(node.all_input_nodes))
        if moved and self._is_off(value):
            self._elsewhere.add(node)
            return True
        if moved and isinstance(value, tuple | list) and self._edition > 1:
            self._elsewhere.update(item for item in node.users if self._is_off(item.meta.get("val")))
        return reads

    def _is_off(self, value: Any) -> TypeGuard[torch.Tensor]:
        return isinstance(value, torch.Tensor) and value.device.type not in self._devices

    @staticmethod
    def _narrow_arithmetic(node: fx.Node) -> Cause | None:
        traits = traits_of(node.target)
        if traits.view or traits.size or traits.quantizes or node.target is aten._to_copy.default:
            return None
        for used in (node, *node.all_input_nodes):
            if (dtype := getattr(used.meta.get("val"), "dtype", None)) in _STORAGE_DTYPES:
                name = str(dtype).removeprefix("torch.")
                return Cause("dtype", name, f"TensorRT doesn't compute in {name}")
        return None
