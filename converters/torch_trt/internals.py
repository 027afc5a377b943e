"""The private parts of Torch-TensorRT that trtsplit uses. Importing this imports Torch-TensorRT."""

from __future__ import annotations

import contextlib
import importlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from trtsplit.common import process
from trtsplit.converters.torch_trt import host, user_converters

torch_tensorrt = host.tensorrt_module()


def _from(module: str, name: str = "") -> Any:
    found = importlib.import_module(f"torch_tensorrt.{module}")
    return getattr(found, name) if name else found


trt: Any = importlib.import_module("tensorrt")  # Torch-TensorRT points this name at the flavour installed
IS_RTX: bool = torch_tensorrt.ENABLED_FEATURES.tensorrt_rtx
LIBRARY = "tensorrt_rtx" if IS_RTX else "tensorrt"

REGISTRY = _from("dynamo.conversion._ConverterRegistry", "DYNAMO_CONVERTERS")
has_dynamic_shapes = _from("dynamo.conversion._ConverterRegistry", "node_has_dynamic_shapes")
CompilationSettings = _from("dynamo._settings", "CompilationSettings")
TRTInterpreter = _from("dynamo.conversion._TRTInterpreter", "TRTInterpreter")
get_trt_tensor = _from("dynamo.conversion.converter_utils", "get_trt_tensor")
to_device = _from("dynamo.utils", "to_torch_tensorrt_device")
TorchTensorRTModule = _from("dynamo.runtime", "TorchTensorRTModule")
BUILD_LOG = _from("logging", "_LOGGER")

_lowering = _from("dynamo.lowering.passes._aten_lowering_pass")
get_decompositions = _from("dynamo.lowering", "get_decompositions")
pre_export_lowering = _lowering.pre_export_lowering
FakeTensorUpdater = _lowering.FakeTensorUpdater
COMPLEX_PASS = _lowering.complex_lowering_pass
#: Passes that work around the stock partitioner, at the price of changing what an output aliases.
UNWANTED_PASSES = (_lowering.remove_input_alias_fixing_clones, _lowering.repair_input_as_output)

#: Where ``enabled`` puts the partitioners, the modules that call ``post_lowering``, and ``dynamo.compile``'s names.
PARTITIONING = _from("dynamo.partitioning")
LOWERING_CALLERS = [_from("dynamo._compiler"), _from("dynamo._refit"), _from("dynamo.backend.backends")]
COMPILE_NAMES = [(_from("dynamo"), "compile"), (_from("_compile"), "dynamo_compile")]

#: Set on a node, this stops its converter from updating an engine's input in place.
NO_ALIAS_KEY = "_trt_no_kv_alias"
#: In a module's meta, the mutated buffers that ``dynamo.compile`` won't write back.
UNWRITTEN_BUFFERS_KEY = "_copyback_mutation_buffers"


def post_lowering_passes() -> list[Callable[[fx.GraphModule, Any], fx.GraphModule]]:
    """Includes those that users have registered."""
    return list(_lowering.ATEN_POST_LOWERING_PASSES.passes)


def converted_ops() -> set[Any]:
    user_converters.register_waiting()
    return {op for registry in REGISTRY.registries for op in registry}


def converters_for(target: Any) -> list[Any]:
    """The registry's candidates for ``target``, in the order that it tries them."""
    user_converters.register_waiting()
    found: list[Any] = []
    for registry in REGISTRY.registries:
        entry = registry.get(target, ())
        support = (
            _from("dynamo.conversion._ConverterRegistry", "ConverterSupport") if callable(entry) else None
        )
        found += [support(entry)] if support else entry
    return found


@contextlib.contextmanager
def registry_settings(settings: Any) -> Iterator[None]:
    """Validators read their settings from the registry; put the previous ones back afterwards."""
    with (
        process.replaced(REGISTRY, "compilation_settings", settings),
        process.replaced(REGISTRY, "disallowed_targets", set()),
        _registry_checked_once(),
    ):
        yield


@contextlib.contextmanager
def _registry_checked_once() -> Iterator[None]:
    """The registry checks every converter's type at each look-up. Do so only when an op has been added."""
    kind: Any = type(REGISTRY)
    check, checked = kind.validate_invariants, set()

    def check_if_changed(registry: Any) -> None:
        state = (id(registry), *map(len, registry.registries))
        if state not in checked:
            check(registry)
            checked.add(state)

    with process.replaced(kind, "validate_invariants", check_if_changed):
        yield


def define_network(interpreter: Any) -> None:
    """The half of ``TRTInterpreter.run`` that calls the converters."""
    interpreter._construct_trt_network_def()


def set_current_node(interpreter: Any, node: fx.Node) -> None:
    interpreter._cur_node, interpreter._cur_node_name = node, node.name


def current_node(interpreter: Any) -> fx.Node:
    return interpreter._cur_node


def mark_scalar(context: Any, tensor: Any, value: Any) -> None:
    """Tell the converters that ``tensor`` stands for a Python number, if ``value`` is one. 2.14 has no such marks."""
    for marks, kinds in (("python_floats", (float, torch.SymFloat)), ("python_ints", (int, torch.SymInt))):
        if isinstance(value, kinds) and hasattr(context, marks):
            getattr(context, marks).add(tensor)


@contextlib.contextmanager
def cheap_logging() -> Iterator[None]:
    """The builder logs a few lines for each layer, and Torch-TensorRT's logger is slow to drop them."""
    kind = type(_from("logging", "TRT_LOGGER"))
    usual, verbose = kind.log, int(trt.ILogger.Severity.VERBOSE)

    def log(logger: Any, severity: Any, message: str) -> None:
        if int(severity) != verbose or BUILD_LOG.isEnabledFor(logging.DEBUG):
            usual(logger, severity, message)

    with process.exclusive(), process.replaced(kind, "log", log):
        yield


def builder_config(interpreter: Any) -> Any:
    config = interpreter._populate_trt_builder_config()
    interpreter._create_timing_cache(config, interpreter.compilation_settings.timing_cache_path)
    return config


def save_timing_cache(interpreter: Any, config: Any) -> None:
    interpreter._save_timing_cache(config, interpreter.compilation_settings.timing_cache_path)


def trt_dtype(dtype: Any) -> Any:
    return torch_tensorrt.dtype._from(dtype).to(trt.DataType)


def engine_capability(value: Any) -> Any:
    kinds = torch_tensorrt.EngineCapability
    return kinds[value.upper()] if isinstance(value, str) else kinds._from(value)
