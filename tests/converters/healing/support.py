"""Small graphs, and the real converter registry and builder, for the tests of healing."""

import functools
import math

import pytest
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trtsplit.converters.healing.healer import Healer, apply
from trtsplit.converters.healing.sandbox import annotate
from trtsplit.converters.lowering.decompositions import corrected
from trtsplit.converters.torch_trt.host import has_gpu, is_installed, session

aten = torch.ops.aten
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 2e-5, torch.float64: 1e-10}


@pytest.fixture(autouse=True)
def tensorrt():
    if not is_installed():
        pytest.skip("needs Torch-TensorRT")
    with session():
        from torch_tensorrt.dynamo import CompilationSettings
        from torch_tensorrt.dynamo.conversion import DYNAMO_CONVERTERS

        DYNAMO_CONVERTERS.set_compilation_settings(CompilationSettings())
        torch.manual_seed(0)
        yield


class Call(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


def stock_table(**options):
    from torch_tensorrt.dynamo.lowering import get_decompositions

    return get_decompositions(**options)


@functools.cache
def table():
    return corrected(stock_table())


def accepts(node):
    from torch_tensorrt.dynamo.conversion import DYNAMO_CONVERTERS

    return node in DYNAMO_CONVERTERS


def healer():
    return Healer(accepts, table())


def export(fn, *args, dynamic=None):
    """``dynamic`` gives each argument's dynamic dimensions."""
    shapes = dynamic and (tuple({dim: torch.export.Dim.DYNAMIC(max=64) for dim in dims} for dims in dynamic),)
    return torch.export.export(Call(fn), args, dynamic_shapes=shapes)


def lowered(fn, *args, dynamic=None):
    from torch_tensorrt.dynamo import CompilationSettings
    from torch_tensorrt.dynamo.lowering import post_lowering

    program = export(fn, *args, dynamic=dynamic).run_decompositions(table())
    return post_lowering(program.module(check_guards=False), CompilationSettings())


def one_node(op, *args, read=None, **kwargs):
    """A graph of one call, far quicker than an export. ``read`` picks among several results."""
    graph, mode, inputs = fx.Graph(), FakeTensorMode(), []

    def placeholder(tensor):
        node = graph.placeholder(f"arg{len(inputs)}")
        inputs.append(tensor)
        annotate(node, mode.from_tensor(tensor))
        return node

    node = graph.call_function(op, *tree_map_only(torch.Tensor, placeholder, (args, kwargs)))
    annotate(node, tree_map_only(torch.Tensor, mode.from_tensor, op(*args, **kwargs)))
    results = [node]
    if read is not None:
        results = [fx.Proxy(node)[i].node for i in read]
        for i, result in zip(read, results):
            annotate(result, node.meta["val"][i])
    graph.output(tuple(results))
    return fx.GraphModule({}, graph), node, inputs


def heal(gm, also=()):
    """Replace the nodes and targets in ``also``, and all that the registry refuses. None may remain."""
    finder = healer()
    calls = [node for node in gm.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    rewrites = {
        node: finder.rewrite(node)
        for node in calls
        if node in also or node.target in also or not accepts(node)
    }
    assert rewrites
    assert all(rewrites.values()), rewrites
    healed, _ = apply(gm, rewrites)
    healed.graph.lint()
    assert all(accepts(node) for node in healed.graph.nodes if node.op == "call_function")
    return healed


def assert_same(actual, expected):
    for a, e in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        tolerance = TOLERANCE.get(e.dtype, 1e-5 if e.is_complex() else 0)
        torch.testing.assert_close(a, e, rtol=tolerance, atol=tolerance, equal_nan=True)


def with_specials(x):
    """``x`` with infinities and NaN in a few places."""
    x = x.clone()
    places = torch.randperm(x.numel())[: 3 * max(x.numel() // 60, 1)]
    for i, place in enumerate(places):
        x.view(-1)[place] = (-math.inf, math.inf, math.nan)[i % 3]
    return x


def check(op, *args, read=None, special=(0,), **kwargs):
    """Heal one call and compare it with eager, also with special values in the tensors at ``special``."""
    gm, _, inputs = one_node(op, *args, read=read, **kwargs)
    healed = heal(gm, also=[op])
    assert_same(healed(*inputs), gm(*inputs))
    for position in special:
        if inputs[position].is_floating_point():
            odd = [with_specials(x) if i == position else x for i, x in enumerate(inputs)]
            assert_same(healed(*odd), gm(*odd))
    return healed


def build(gm):
    """Convert all of ``gm`` and build it as one engine, whose outputs must have the right shapes."""
    from torch_tensorrt.dynamo import CompilationSettings
    from torch_tensorrt.dynamo.conversion._TRTInterpreter import TRTInterpreter
    from torch_tensorrt.dynamo.partitioning import construct_submodule_inputs

    gm.graph.set_codegen(fx.graph.CodeGen())
    gm.recompile()
    results = [node.meta["val"] for node in tree_leaves(gm.graph.output_node().args)]
    interpreter = TRTInterpreter(
        gm, construct_submodule_inputs(gm), compilation_settings=CompilationSettings()
    )
    interpreter._construct_trt_network_def()
    network = interpreter.ctx.net
    for i, result in enumerate(results):
        for built, size in zip(network.get_output(i).shape, result.shape, strict=True):
            assert built == -1 or built == size
    config = interpreter._populate_trt_builder_config()
    if not has_gpu():
        from trtsplit.converters.torch_trt.internals import trt

        config.num_compute_capabilities = 1  # in place of "this host's"
        config.set_compute_capability(trt.ComputeCapability.SM86, 0)
    engine = interpreter.builder.build_serialized_network(network, config)
    assert engine is not None
    assert engine.nbytes > 0
