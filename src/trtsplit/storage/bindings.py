"""What each binding of a saved engine is, for whoever runs it without trtsplit. The format is in docs/serving.md."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch import fx

from trtsplit.common.cache_ops import cache_writes, four_dimensions
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import Segment
from trtsplit.runtime.bodies import engine_segments
from trtsplit.runtime.parts import Parts
from trtsplit.storage.graph_json import encode_spec

FORMAT, VERSION = "trtsplit-bindings", 1


def describe_bindings(parts: Parts) -> dict[str, Any]:
    signature, graph = parts.signature, parts.split.graph
    positional, named = encode_spec(signature.in_spec)["items"]
    names = [*signature.names[: len(positional["items"])], *signature.in_spec.child(1).context]
    arguments = zip(names, [*positional["items"], *named["items"]])
    input_names = [path for name, spec in arguments for path in _paths(spec, name)]
    inputs = dict(zip(graph.find_nodes(op="placeholder"), input_names))
    results = list(zip(_paths(encode_spec(signature.out_spec), "output"), graph.output_node().args[0]))  # type: ignore[arg-type]
    calls = {str(node.target): node for node in graph.find_nodes(op="call_module")}
    twins, engines = engine_segments(parts), []
    for name, (plan, segment) in parts.plan.all_engines.items():
        entry = _engine(parts, name, plan, segment, twins[name])
        if name in calls:
            for binding, source in zip(entry["inputs"], calls[name].args):
                binding.update(_source(source, inputs))
            for path, result in results:
                if (index := _output_number(result, calls[name])) is not None:
                    entry["outputs"][index].setdefault("model_outputs", []).append(path)
        engines.append(entry)
    missing = _missing(parts, engines, [path for path, result in results if result is not None])
    return {
        "format": FORMAT,
        "version": VERSION,
        "whole_model": not missing,
        "why_not": missing,
        "conditions": [re.sub(r"\bx(\d+)", lambda m: input_names[int(m[1])], g) for g in signature.guards],
        "engines": engines,
    }


def _paths(spec: Any, name: str) -> list[str]:
    """How Python would name each leaf of an encoded structure that is called ``name``."""
    if spec is None:
        return [name]
    keys = spec.get("keys", range(len(spec["items"])))
    as_field = spec["kind"] in ("namedtuple", "class")
    steps = [f".{key}" if as_field and isinstance(key, str) else f"[{key!r}]" for key in keys]
    return [path for step, item in zip(steps, spec["items"]) for path in _paths(item, name + step)]


def _engine(parts: Parts, name: str, plan: Plan, segment: Segment, twin: fx.GraphModule) -> dict[str, Any]:
    engine = parts.engines[name]
    places = {node: index for index, node in enumerate(twin.graph.find_nodes(op="placeholder"))}
    caches = {places[write.args[0]]: write.args[2] for write in cache_writes(twin.graph)}
    inputs = [_binding(f"input{i}", plan, value) for i, value in enumerate(segment.inputs)]
    outputs = [_binding(f"output{i}", plan, value) for i, value in enumerate(segment.outputs)]
    for entry in plan.profiles:
        if entry.segment == segment.name:
            shapes = {key: list(getattr(entry, key)) for key in ("least", "optimal", "most")}
            inputs[segment.inputs.index(entry.input)].setdefault("profiles", []).append(shapes)
    for index, dim in caches.items():
        cache = inputs[index]
        cache["shape"] = _as_bound(cache["shape"], dim)
        for shapes in cache.get("profiles", ()):
            shapes.update({key: four_dimensions(shape, dim) for key, shape in shapes.items()})
    for output, source in engine.aliases:
        if output == len(outputs):
            outputs.append(_binding(f"output{output}", plan, segment.inputs[source]))
        outputs[output].update(shape=inputs[source]["shape"], written_into=f"input{source}")
    for result, dims in zip(outputs, engine.padded):
        if dims:
            result["shape"] = [_one_more(n) if dim in dims else n for dim, n in enumerate(result["shape"])]
            result["padded"] = list(dims)
    return {
        "file": f"{name}.engine",
        "requires_output_allocator": engine.requires_output_allocator,
        "inputs": inputs,
        "outputs": outputs,
    }


def _binding(name: str, plan: Plan, value: str) -> dict[str, Any]:
    node = plan.node(value)
    if node.shape is None:
        return {"binding": name, "value": value, "dtype": "int64", "shape": [1], "integer": True}
    binding = {"binding": name, "value": value, "dtype": node.dtype, "shape": list(node.shape)}
    return binding | {"dtype": "float32", "model_dtype": "float64"} if node.dtype == "float64" else binding


def _one_more(size: int | str) -> int | str:
    return size + 1 if isinstance(size, int) else f"{size} + 1"


def _as_bound(shape: list[int | str], dim: int) -> list[int | str]:
    """Of a cache, only the first size may be dynamic."""
    sizes = four_dimensions([1, *shape[1:]] if dim else shape, dim)
    return [shape[0], *sizes[1:]] if dim else sizes


def _source(node: Any, inputs: dict[fx.Node, str]) -> dict[str, Any]:
    if node in inputs:
        return {"model_input": inputs[node]}
    if node.op == "get_attr":
        return {"buffer": node.target}
    if node.target is torch.ops.aten.sym_size.int and node.args[0] in inputs:
        return {"size_of": f"{inputs[node.args[0]]}.shape[{node.args[1]}]"}
    return {}


def _output_number(result: Any, call: fx.Node) -> int | None:
    if result is call:
        return 0
    is_part = isinstance(result, fx.Node) and result.target is operator.getitem and result.args[0] is call
    return result.args[1] if is_part else None


def _missing(parts: Parts, engines: list[dict[str, Any]], outputs: list[str]) -> list[str]:
    """In sentences, what the model does beyond running one engine on its inputs."""
    others = sum(not segment.engine for segment in parts.plan.segments)
    if len(engines) != 1 or others:
        return [f"The model runs as {len(engines)} engine(s) and {others} PyTorch segment(s)."]
    found = []
    for binding in (*engines[0]["inputs"], *engines[0]["outputs"]):
        name = binding["binding"]
        if "buffer" in binding:
            found.append(f"{name} is the model's buffer {binding['buffer']}, which is kept between calls.")
        elif name.startswith("input") and "model_input" not in binding:
            found.append(f"{name} is no input of the model, but {binding.get('size_of', binding['value'])}.")
        if "model_dtype" in binding:
            found.append(f"{name} is float32, where the model has float64.")
        if "padded" in binding:
            found.append(f"{name} has one element too many at the end of the dimensions {binding['padded']}.")
        if "written_into" in binding:
            found.append(
                f"{name} must be given the memory of {binding['written_into']}, and is right only if the "
                "positions that are written are consecutive and inside it."
            )
    given = {path for binding in engines[0]["outputs"] for path in binding.get("model_outputs", ())}
    found += [f"The model's {path} doesn't come from the engine." for path in outputs if path not in given]
    return found
