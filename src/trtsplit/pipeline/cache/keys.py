"""The key of a compile: all that its split graph and Plan depend on. Ordinary weights' values don't enter it."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.torch_sandbox import torch_rule
from trtsplit.common.torch_symbols import shape_facts
from trtsplit.converters.engines.cache_key import Keys
from trtsplit.converters.engines.fingerprints import function_text, is_from_library, tensor_digest
from trtsplit.converters.healing.healer import user_rules
from trtsplit.converters.layers.catalog import is_built_in
from trtsplit.converters.torch_trt import internals
from trtsplit.converters.torch_trt import lowering as stock
from trtsplit.pipeline.stages import Request, Source

# Converters and their checks may go by the values of indices, masks and scalars, so those are in the key.
_MAX_SCALARS, _MAX_INDICES = 8, 1 << 20
# These steer how a compile is carried out, not what it gives.
_NOT_IN_RESULT = ("cache_dir", "engine_cache_size", "build_workers", "progress", "fallback_backend")
_NODE_META = ("stack_trace", "nn_module_stack", "torch_fn", "custom")
_GENERATED = re.compile(r"(?<=<eval_with_key>)\.\d+")  # torch numbers the code that it generates


class Uncacheable(Exception):
    """Its text says why."""


def key_of(source: Source, request: Request) -> str:
    digest = hashlib.sha256()
    for part in (_setup(source, request), _extensions(request), _program(source), _weights(source)):
        digest.update(_GENERATED.sub("", "\n".join(map(str, part))).encode(errors="backslashreplace"))
    return digest.hexdigest()


def _setup(source: Source, request: Request) -> Iterator[Any]:
    if request.peers.link is not None:
        raise Uncacheable("ranks compile in step")
    if request.steps.failure_dir is not None:
        raise Uncacheable("failure_dir asks for the failures themselves")
    if not source.has_values:
        raise Uncacheable("the weights are on the meta device")
    yield Keys(request.build).setup, request.build.spans
    yield request.options
    yield [
        (f.name, getattr(request.steps, f.name))
        for f in dataclasses.fields(request.steps)
        if f.name not in _NOT_IN_RESULT
    ]
    yield request.plan and request.plan.to_json()
    yield (
        source.device,
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
    )
    yield logging.getLogger("trtsplit").isEnabledFor(logging.WARNING)  # or there are no warnings to keep


def _extensions(request: Request) -> Iterator[Any]:
    """What users have added to Torch-TensorRT and to us, or taken away."""
    lines = []
    for op in internals.converted_ops():
        for entry in internals.converters_for(op):
            functions = (
                () if is_built_in(entry) else (entry.converter_implementation, entry.capability_validator)
            )
            lines.append(
                (private.qualified_name(op), entry.supports_dynamic_shapes, *map(function_text, functions))
            )
    yield sorted(lines, key=lambda line: line[0])
    yield sorted((str(op), [*map(function_text, rules)]) for op, rules in user_rules().items())
    table = internals.get_decompositions(request.build.trt.enable_experimental_decompositions)
    yield sorted(
        (str(op), "" if is_from_library(rule) else function_text(rule)) for op, rule in table.items()
    )
    for step in (
        *stock.pre_lowering_passes(),
        *internals.post_lowering_passes(),
        *stock.fold_exclusion_rules(),
    ):
        yield function_text(step)


def _program(source: Source) -> Iterator[Any]:
    program = source.program
    signature, call = program.graph_signature, program.module_call_graph[0].signature
    yield [(spec.kind, spec.arg, spec.target) for spec in (*signature.input_specs, *signature.output_specs)]
    yield program.call_spec.in_spec, call and call.forward_arg_names
    yield program.range_constraints, private.guard_texts(program)
    yield shape_facts(private.fake_mode_of(node.meta.get("val") for node in program.graph.nodes))
    yield from _graph(program.graph_module, {})


def _graph(gm: fx.GraphModule, ops: dict[Any, str]) -> Iterator[Any]:
    for node in gm.graph.nodes:
        target, meta = node.target, node.meta
        if node.op == "call_function":
            target = ops.get(target) or ops.setdefault(target, _op(target))
        elif node.op in ("get_attr", "call_module"):
            child = private.fetch(gm, str(target))
            if isinstance(child, fx.GraphModule):
                yield from _graph(child, ops)
            elif type(child) is torch.Tensor and child.layout == torch.strided and not child.is_meta:
                yield tensor_digest(child)  # a literal in a branch or loop
            else:
                raise Uncacheable(f"the graph holds a {type(child).__name__}")
        yield (
            node.name,
            node.op,
            target,
            node.args,
            node.kwargs,
            _value(meta.get("val")),
            *map(meta.get, _NODE_META),
        )


def _op(op: Any) -> str:
    if not isinstance(op, private.OpOverload) or op.namespace in ("aten", "prims"):
        return private.qualified_name(op)
    if private.is_composite(op) and str(op) != "torchao.dequantize_affine.default":  # that one stays whole
        raise Uncacheable(f"lowering runs the code of the custom op {op}")
    rule = None if private.is_composite(op) else torch_rule(op)  # healing would use it
    return f"{private.schema(op)}{op.tags}{private.has_side_effect(op)}{function_text(rule)}"


def _value(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        strides = (value.stride(), value.storage_offset()) if value.layout == torch.strided else value.layout
        return value.dtype, value.device, tuple(value.shape), strides
    return [*map(_value, value)] if isinstance(value, tuple | list) else value


def _weights(source: Source) -> Iterator[Any]:
    signature = source.program.graph_signature
    paths = {
        **signature.inputs_to_parameters,
        **signature.inputs_to_buffers,
        **signature.inputs_to_lifted_tensor_constants,
    }
    read = {paths.get(node.name) for node in source.program.graph.find_nodes(op="placeholder") if node.users}
    memory: dict[Any, int] = {}
    for name, tensor in source.weights.items():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise Uncacheable(f"the weight {name} isn't a plain tensor")
        limit = _MAX_INDICES if tensor.dtype in (torch.int64, torch.int32, torch.bool) else _MAX_SCALARS
        shared = [memory.setdefault(owner, len(memory)) for owner in (id(tensor), private.storage_id(tensor))]
        values = name in read and tensor.numel() <= limit and tensor_digest(tensor)
        yield name, _value(tensor), tensor.requires_grad, shared, values
