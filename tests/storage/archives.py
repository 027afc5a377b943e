"""Opening a .pt2 as its user would: with its engines on a GPU, or here with their networks in their place."""

import base64
import importlib
import io
import re
import zipfile
from unittest import mock

import pytest
import torch

from trtsplit.common import torch_private as private
from trtsplit.converters.engines.boundary import ALIGNMENT
from trtsplit.converters.torch_trt import archive, internals

LAYOUT = importlib.import_module("torch_tensorrt.dynamo.runtime._serialized_engine_layout")
ENGINES = importlib.import_module("torch_tensorrt.dynamo.runtime._TRTEngine")


def on_cpu(path):
    """A copy of the file that names the CPU for the GPU. What was meant for the CPU can't be told apart then."""
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith(".json"):
                data = re.sub(rb'"type": "cuda", "index": \d+', b'"type": "cpu", "index": null', data)
            target.writestr(name, data)
    copy.seek(0)
    return copy


def read(source):
    """The program, with each engine as its stored fields. Making a live one would need a GPU."""

    def fields(values):
        found = {i.name.removesuffix("_IDX").lower(): values[i] for i in LAYOUT.SerializedInfoIndex}
        stored = ENGINES.EngineSerializer(values)  # a class that torch takes as a constant
        stored.__dict__ = found | {"engine": base64.b64decode(found["engine"])}
        return stored

    with mock.patch.object(ENGINES, "_reconstruct_trt_engine", fields):
        return torch.export.load(source)


def with_networks(compiled, path):
    """The file's own graph, in which the strict evaluator runs the network of each engine."""
    from trtsplit.converters.engines.network import Network
    from trtsplit.converters.evaluator.evaluate import Evaluator
    from trtsplit.pipeline.networks import converting

    build, evaluators = compiled._job.request.build, {}
    for name, data in compiled.engines.items():
        with converting(build):
            network = Network(private.fetch(compiled._parts.split, name), build)
            network.seal()
        evaluators[f"{name}_engine"] = data, Evaluator(network)

    def execute(inputs, engine):
        data, evaluator = evaluators[engine.name]
        assert engine.engine == data and len(engine.input_binding_names.split("%")) == len(inputs)
        inputs = [x.contiguous() for x in inputs]  # all that the runtime does to them
        assert all(x.storage_offset() * x.itemsize % ALIGNMENT == 0 for x in inputs)
        outputs = evaluator(inputs, 0)
        assert len(engine.output_binding_names.split("%")) == len(outputs)
        assert all(x.numel() for x in outputs), "Torch-TensorRT 2.14 would leave the outputs unset"
        module.runs += 1
        return outputs

    module = read(on_cpu(path)).module()
    module.runs = 0
    for node in module.graph.find_nodes(op="call_function", target=archive.EXECUTE):
        node.target = execute
    module.recompile()

    def call(*args, **kwargs):
        before = module.runs
        with torch.no_grad():
            result = module(*args, **kwargs)
        assert module.runs - before == len(evaluators)
        return result

    return call


def with_engines(compiled, path):
    """The file as Torch-TensorRT loads it. Inputs go to the GPU; results and writes come back."""
    program = internals.torch_tensorrt.load(str(path))
    assert len(program.graph.find_nodes(op="call_function", target=archive.EXECUTE)) == len(compiled.engines)
    module, pytree = program.module(), private.pytree

    def call(*args, **kwargs):
        moved = pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, (args, kwargs))
        with torch.no_grad():
            result = module(*moved[0], **moved[1])
        for ours, theirs in zip(pytree.tree_leaves((args, kwargs)), pytree.tree_leaves(moved)):
            if torch.is_tensor(ours) and not torch.equal(ours, theirs.cpu()):
                ours.copy_(theirs)
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

    return call


on_networks_and_engines = pytest.mark.parametrize(
    "opened",
    [
        pytest.param(with_networks, id="networks"),
        pytest.param(with_engines, id="engines", marks=pytest.mark.gpu),
    ],
)
