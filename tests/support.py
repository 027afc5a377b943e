"""Shared by the tests: small graphs, and checks that any split must pass."""

import copy

import torch
from torch import fx
from torch.utils import _pytree as pytree

from trtsplit.converters.torch_trt import host

PARTITIONERS = [True, False]


def children(split, prefix="_run_on_acc_"):
    return {name: child for name, child in split.named_children() if name.startswith(prefix)}


def ops_in(module):
    return [str(n.target).split(".")[1] for n in module.graph.nodes if str(n.target).startswith("aten.")]


def engine_ops(split):
    return [op for child in children(split).values() for op in ops_in(child)]


def assert_same(actual, expected, **tolerance):
    got, got_spec = pytree.tree_flatten(actual)
    want, want_spec = pytree.tree_flatten(expected)
    assert got_spec == want_spec
    for a, b in zip(got, want):
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, equal_nan=True, **tolerance)
        else:
            assert type(a) is type(b) and a == b


def run(model, args, kwargs=None):
    """The outputs, the inputs afterwards, and the generator's state afterwards."""
    args = copy.deepcopy(args)
    torch.manual_seed(0)
    with torch.no_grad():
        return model(*args, **(kwargs or {})), args, torch.get_rng_state()


def assert_matches(model, eager, args, kwargs=None, **tolerance):
    assert_same(run(model, args, kwargs), run(eager, args, kwargs), **tolerance)


def isolate_engines(split):
    """Give each engine's segment an engine's view of memory: dense copies in, dense copies out."""

    def dense(values):
        return pytree.tree_map_only(
            torch.Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), values
        )

    for child in children(split).values():
        child.register_forward_pre_hook(lambda _, inputs: dense(inputs))
        child.register_forward_hook(lambda _, inputs, outputs: dense(outputs))
    return split


def assert_engine_contract(split):
    """What Torch-TensorRT expects of each engine in a partitioned module."""
    split.graph.lint()
    calls = {node.name: node for node in split.graph.find_nodes(op="call_module")}
    for name, child in children(split).items():
        child.graph.lint()
        call = calls[name]
        inputs, result = child.graph.find_nodes(op="placeholder"), child.graph.output_node().args[0]
        outputs = result if isinstance(result, tuple) else [result]
        assert call.target == name and not call.kwargs and "val" not in call.meta
        assert len(inputs) == len(call.args) > 0
        assert all(isinstance(n.meta["val"], torch.Tensor | torch.SymInt) for n in inputs)
        assert outputs and all(isinstance(n.meta["val"], torch.Tensor) for n in outputs)
        assert all(n.op == "call_function" for n in outputs)
        if isinstance(result, tuple):
            assert len(outputs) > 1 and [user.args[1] for user in call.users] == list(range(len(outputs)))


def lowered(model, args, dynamic_shapes=None):
    """The graph that Torch-TensorRT would hand to a partitioner."""
    if isinstance(model, fx.GraphModule):
        return model
    with host.session():
        from benchmarks.common import lower_like_stock

        return lower_like_stock(model, args, dynamic_shapes)
