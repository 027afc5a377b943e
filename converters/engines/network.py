"""One segment to a TensorRT network, through Torch-TensorRT's converters, and on to an engine."""

from __future__ import annotations

import contextlib
import logging
import math
import operator
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.cache_ops import cache_writes
from trtsplit.converters.engines import caches, padding, profiles
from trtsplit.converters.engines.boundary import current
from trtsplit.converters.engines.engine import Engine, Fault
from trtsplit.converters.engines.streaming import serialized
from trtsplit.converters.evaluator.weights import noting_weights
from trtsplit.converters.layers import catalog
from trtsplit.converters.torch_trt import internals, runtime
from trtsplit.converters.torch_trt.internals import trt
from trtsplit.converters.torch_trt.settings import BuildSettings
from trtsplit.errors import BuildError, summary

log = logging.getLogger("trtsplit")


class ConversionFailed(Exception):
    def __init__(self, faults: list[Fault]) -> None:
        super().__init__("; ".join(f"{fault.node}: {fault.error}" for fault in faults))
        self.faults = faults


class BuilderRefused(Exception):
    pass


@contextlib.contextmanager
def _tensorrt_errors() -> Iterator[list[str]]:
    """Collects what TensorRT reports on this thread. It has no other way to say why it failed."""
    errors: list[str] = []
    thread = threading.get_ident()

    def divert(record: logging.LogRecord) -> bool:
        if record.thread != thread or record.levelno < logging.WARNING:
            return True
        log.debug("TensorRT: %s", record.getMessage())
        if record.levelno >= logging.ERROR:
            errors.append(_ERROR_PREFIX.sub("", record.getMessage()))
        return False

    with _filters_lock:  # a new list each time, since other threads may be reading the old one
        internals.BUILD_LOG.filters = [*internals.BUILD_LOG.filters, divert]
    try:
        yield errors
    finally:
        with _filters_lock:
            internals.BUILD_LOG.filters = [f for f in internals.BUILD_LOG.filters if f is not divert]


_TENSOR_LIKE = (trt.ITensor, torch.Tensor, np.ndarray, np.generic, int, float)
_ARITHMETIC = {
    dtype: internals.trt_dtype(dtype)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int64, torch.bool)
}
_ERROR_PREFIX = re.compile(r"^(\S+: )?Error Code \d+: ")
_filters_lock = threading.Lock()
_timing_cache_lock = threading.Lock()


def _shape(tensor: Any) -> tuple[int, ...] | None:
    """None for the output of a layer that TensorRT has rejected."""
    try:
        return tuple(tensor.shape[i] for i in range(len(tensor.shape)))
    except Exception:
        return None


def _static(value: torch.Tensor) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in value.shape]


class Network(internals.TRTInterpreter):
    """Converts a segment, checking each result against the graph's metadata.

    After a fault it stands a dummy input in for the node and goes on, so one pass finds them all.
    With ``as_stock`` it also faults the outputs that Torch-TensorRT's own interpreter can't mark.
    """

    def __init__(self, segment: fx.GraphModule, settings: BuildSettings, as_stock: bool = False) -> None:
        segment = caches.as_bound(segment)
        self.settings, self.as_stock = settings, as_stock
        self.bindings = profiles.bindings(segment, settings.trt.truncate_double, settings.spans)
        self._sealed: Engine | None = None
        self.results: list[fx.Node] = private.pytree.tree_leaves(segment.graph.output_node().args[0])
        self.faults: dict[str, Fault] = {}
        self.suspects: dict[fx.Node, tuple[fx.Node, str]] = {}  # an odd result -> who began it, and how
        if not as_stock:
            for node in segment.graph.nodes:
                node.meta[internals.NO_ALIAS_KEY] = True
        with private.real_tensors(), _tensorrt_errors() as self.errors:
            super().__init__(
                segment,
                [self._spec(binding) for binding in self.bindings],
                output_dtypes=[self._dtype(node.meta["val"]) for node in self.results],
                compilation_settings=settings.trt,
                input_binding_names=[f"input{i}" for i in range(len(self.bindings))],
            )
            self.extra_traceback = False
            with noting_weights(self.ctx.net) as self.noted_weights:
                internals.define_network(self)
        for write in cache_writes(segment.graph) if self.ctx.requires_output_allocator else ():
            self._fault(write, "an engine whose output sizes depend on data can't write in place")
        if self.faults:
            raise ConversionFailed(list(self.faults.values()))
        self._check_bindings()

    def validate_conversion(self) -> set[str]:
        return set()  # a missing converter shows as a fault, without a second lookup of every node

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if self.settings.own_converters:
            return catalog.call_function(self, target, args, kwargs)
        return super().call_function(target, args, kwargs)

    @staticmethod
    def _spec(binding: profiles.Binding) -> Any:
        whole = (binding.least, binding.example, binding.most)
        return runtime.input_spec(binding.dtype, whole, binding.profiles, binding.is_integer)

    def _dtype(self, value: torch.Tensor) -> torch.dtype:
        return torch.float32 if value.dtype == torch.float64 else value.dtype

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = private.fetch(self.module, target)
        return found if isinstance(found, fx.GraphModule) else super().get_attr(target, args, kwargs)

    def run_node(self, node: fx.Node) -> Any:
        internals.set_current_node(self, node)
        if node.op == "output":
            return self._mark_outputs()
        if node.op != "call_function":
            return fx.Interpreter.run_node(self, node)
        result, error = self._convert(node)
        odd = [used for used in node.all_input_nodes if used in self.suspects]
        if error and odd:  # perhaps this converter is only the victim of a bad tensor
            for used in odd:
                self.env[used] = self._dummy(used.meta["val"])
            culprits = [self.suspects.pop(used) for used in odd]
            result, own_error = self._convert(node)
            for culprit, how in culprits if not own_error else ():
                self._fault(culprit, f"{how}, on which {node.name} failed with {error}", node)
            error, odd = own_error, []
        if error:
            self._fault(node, error)
            return self._dummy(node.meta.get("val"))
        if how := self._oddity(result, node.meta.get("val")):
            self.suspects[node] = self.suspects[odd[0]] if odd else (node, how)
        if isinstance(result, trt.ITensor):
            internals.mark_scalar(self.ctx, result, node.meta.get("val"))
        return result

    def _call(self, node: fx.Node) -> Any:
        """What the node's converter gives, in the node's own dtype where the engine is ours to build."""
        result = fx.Interpreter.run_node(self, node)
        if self.as_stock:
            return result
        value = node.meta.get("val")
        if isinstance(result, trt.ITensor) and isinstance(value, torch.Tensor) and _shape(result) is not None:
            wanted = _ARITHMETIC.get(self._dtype(value))
            if wanted is not None and result.dtype != wanted and result.dtype in _ARITHMETIC.values():
                return self.ctx.net.add_cast(result, wanted).get_output(0)
        return result

    def _convert(self, node: fx.Node) -> tuple[Any, str]:
        self.errors.clear()
        try:
            result = self._call(node)
        except Exception as error:
            log.debug("Converting %s failed:", node.name, exc_info=True)
            return None, " ".join([summary(error), *self.errors[:1]])
        expected: Any = node.meta.get("val")
        if isinstance(expected, torch.Tensor) and not isinstance(result, _TENSOR_LIKE):
            return None, f"the converter returned {type(result).__name__} for a tensor"
        pairs = (
            zip(result, expected) if all(isinstance(x, tuple | list) for x in (result, expected)) else None
        )
        for tensor, value in pairs or [(result, expected)]:
            if not isinstance(tensor, trt.ITensor):
                continue
            shape = _shape(tensor)
            if shape is None:
                return None, " ".join(["TensorRT rejected the converter's layer.", *self.errors[:1]])
            wanted = _static(value) if isinstance(value, torch.Tensor) and pairs is None else [-1]
            if -1 not in (*shape, *wanted) and math.prod(shape) != math.prod(wanted):
                return None, f"the converter gave shape {list(shape)} for {wanted}"
        return result, ""

    def _oddity(self, tensor: Any, value: Any) -> str:
        """How a result differs from its node's metadata. Converters often get away with that."""
        if not (isinstance(tensor, trt.ITensor) and isinstance(value, torch.Tensor)):
            return ""
        shape, wanted = _shape(tensor) or (), _static(value)
        if len(shape) != len(wanted) or any(
            -1 not in pair and pair[0] != pair[1] for pair in zip(shape, wanted)
        ):
            return f"the converter gave shape {list(shape)} for {wanted}"
        if tensor.dtype != internals.trt_dtype(self._dtype(value)):
            return f"the converter gave {tensor.dtype} for {value.dtype}"
        return ""

    def _fault(self, node: fx.Node, error: str, victim: fx.Node | None = None) -> None:
        context: tuple[str, ...] = (node.name, victim.name) if victim else ()
        if node.target is operator.getitem:  # it only hands on what the tuple's converter made
            node = node.all_input_nodes[0]
            context = context and (node.name, *context)
        self.faults.setdefault(node.name, Fault(node.name, "converter", error[:600], context))

    def _dummy(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self._dummy(item) for item in value]
        if value is None:
            return None
        is_tensor = isinstance(value, torch.Tensor)
        dtype = internals.trt_dtype(self._dtype(value) if is_tensor else torch.int64)
        name = f"dummy{self.ctx.net.num_inputs}"
        return self.ctx.net.add_input(name, dtype, tuple(_static(value)) if is_tensor else (1,))

    def _mark_outputs(self) -> None:
        net, tensors = self.ctx.net, []
        taken = {net.get_input(i).name for i in range(net.num_inputs)}
        for node in self.results if not self.faults else ():
            try:
                tensor = internals.get_trt_tensor(self.ctx, self.env[node], f"{node.name}_output")
            except Exception as error:
                self._fault(node, summary(error))
                continue
            wanted = _static(node.meta["val"])
            how = self._oddity(tensor, node.meta["val"])
            reshape = "shape" in how and all(size == 1 for size in (*wanted, *(_shape(tensor) or ())))
            if "shape" in how and (self.as_stock or not reshape):
                self._fault(*self.suspects.get(node, (node, how)))
            elif reshape:
                layer = net.add_shuffle(tensor)
                layer.reshape_dims = wanted
                tensor = layer.get_output(0)
            elif tensor.name in taken and not how:  # a converter passed its input on; a binding needs its own
                if self.as_stock:
                    self._fault(node, "its result is the same TensorRT tensor as another input or output")
                tensor = net.add_identity(tensor).get_output(0)
            taken.add(tensor.name)
            tensors.append(tensor)
        if not self.faults:
            self.output("output", (tuple(tensors),), {})

    def _check_bindings(self) -> None:
        net = self.ctx.net
        found = [net.get_input(i) for i in range(net.num_inputs)] + [
            net.get_output(i) for i in range(net.num_outputs)
        ]
        wanted = [(f"input{i}", b.dtype, len(b.example)) for i, b in enumerate(self.bindings)]
        wanted += [
            (f"output{i}", self._dtype(n.meta["val"]), n.meta["val"].ndim) for i, n in enumerate(self.results)
        ]
        have = [(tensor.name, tensor.dtype, len(_shape(tensor) or ())) for tensor in found]
        want = [(name, internals.trt_dtype(dtype), rank) for name, dtype, rank in wanted]
        if have[: len(want)] != want or (len(have) != len(want) and not self.ctx.aliased_outputs):
            raise BuilderRefused(f"the network's inputs and outputs are {have}, but its segment's are {want}")

    def seal(self) -> Engine:
        """Give the outputs the form that ``Boundary`` expects. Returns the engine's record, without data."""
        if self._sealed is None:
            aliases = runtime.aliases_of(self)
            dims = profiles.empty_dims(self.module, self.settings.spans)
            dims = tuple(() if i in dict(aliases) else d for i, d in enumerate(dims))  # a cache can't grow
            if any(0 in binding.least for binding in self.bindings) or any(dims):
                padding.take_zeros_literally(self.ctx.net)
            if any(dims):
                with private.real_tensors():
                    padding.pad_outputs(self.ctx, dims)
            allocator = bool(self.ctx.requires_output_allocator)
            self._sealed = Engine(b"", allocator, dims if any(dims) else (), aliases)
        return self._sealed

    def build(self) -> Engine:
        """Safe on any thread; TensorRT releases the GIL while it works."""
        record = self.seal()
        weights = sum(tensor.nbytes for tensor in (*self.module.parameters(), *self.module.buffers()))
        with current(self.settings.gpu), _tensorrt_errors() as errors:
            try:
                with _timing_cache_lock:
                    config = internals.builder_config(self)
                if internals.IS_RTX and (targets := self.settings.targets):
                    config.num_compute_capabilities = len(targets)
                    for index, (major, minor) in enumerate(targets):
                        config.set_compute_capability(
                            getattr(
                                trt.ComputeCapability, f"SM{major}{minor}", trt.ComputeCapability.CURRENT
                            ),
                            index,
                        )
            except Exception as error:
                raise BuildError(f"TensorRT refuses the build settings: {summary(error)}") from error
            try:
                data = serialized(self.builder, self.ctx.net, config, weights)
            except Exception as error:
                raise BuilderRefused(summary(error)) from error
        if data is None:
            raise BuilderRefused(errors[0][:600] if errors else "TensorRT gave no reason")
        with _timing_cache_lock:
            internals.save_timing_cache(self, config)
        return record._replace(data=data)
