"""Fails when a private part of torch that we rely on changes."""

import copy
import pickle

import torch
from torch import fx

from tests.cases import Fn, rnd
from trtsplit.common import torch_private as private

aten = torch.ops.aten


def test_a_written_graph_is_like_one_from_create_node():
    graphs = fx.Graph(), private.GraphWriter().graph
    writer = private.GraphWriter(graphs[1])
    x = graphs[0].placeholder("x")
    graphs[0].output(graphs[0].create_node("call_function", torch.sin, (x,), name="sin"))
    copies = {}
    for node in graphs[0].nodes:
        copies[node] = writer.copy(node, copies.__getitem__)
    assert vars(graphs[0]).keys() == vars(graphs[1]).keys() and str(graphs[0]) == str(graphs[1])
    assert set(vars(graphs[0]._graph_namespace)) == {"_obj_to_name", "_used_names", "_base_count"}
    assert len(graphs[1].nodes) == 3 and len(graphs[1].find_nodes(op="call_function", target=torch.sin)) == 1
    assert graphs[1].call_function(torch.sin, ()).name == "sin_1"


def test_a_lazy_module_runs_hooks_once_copies_and_follows_edits():
    model, x, calls = torch.nn.Sequential(torch.nn.Linear(4, 4), Fn(torch.sin)), rnd(4), []
    lazy = private.copy_module(fx.symbolic_trace(model))
    for twin in (copy.deepcopy(lazy), pickle.loads(pickle.dumps(private.copy_module(lazy)))):
        assert torch.equal(twin(x), model(x))
    lazy.register_forward_pre_hook(lambda *_: calls.append(1))
    assert lazy._needs_recompile() and torch.equal(lazy(x), model(x)) and calls == [1]
    lazy.graph.find_nodes(op="call_function", target=torch.sin)[0].target = torch.cos
    lazy.recompile()
    assert torch.equal(lazy(x), model[0](x).cos())


def test_sizes_and_programs():
    program = torch.export.export(
        Fn(torch.sin), (rnd(3, 4),), dynamic_shapes=[{0: torch.export.Dim("b", min=2, max=9)}]
    )
    value = program.graph.find_nodes(op="placeholder")[0].meta["val"]
    size = value.shape[0] * 2
    assert private.is_symbolic(value) and private.fake_mode_of([1, value]) is value.fake_mode
    assert (private.hint(size), private.bounds(size)) == (6, (4, 18))
    assert list(private.symbol_ranges(size).values()) == [(2, 9, 3)]
    twin = private.copy_program(program)
    assert twin.graph is not program.graph and private.calling_convention(private.unlifted(twin).graph)[
        0
    ] == ("x",)
    assert private.is_input_check(program.module()._guards_fn)


def test_ops_and_tensors():
    assert private.is_composite(aten.linear.default) and not private.is_composite(aten.sin.default)
    assert private.has_side_effect(aten._print.default) and not private.has_side_effect(aten.sin.default)
    assert "aten::add.Tensor" in private.registered_ops() and private.schema(aten.add_.Tensor).is_mutable
    x = rnd(4)
    assert private.storage_id(x) == private.storage_id(x[1:]) != private.storage_id(x.clone())
    assert private.version_of(x) + 1 == private.version_of(x.add_(1))


def test_blank_modules_are_like_constructed_ones_and_share_nothing():
    first, second = (private.new_module(fx.Graph(), {"a.b": rnd(1)}) for _ in range(2))
    assert vars(first).keys() == vars(private.LazyModule({}, fx.Graph())).keys()
    assert vars(first.a).keys() == vars(torch.nn.Module()).keys() and type(first) is not type(second)
    for mine, theirs in ((first, second), (first.a, second.a)):
        shared = [value for name, value in vars(mine).items() if value is vars(theirs)[name]]
        assert all(isinstance(value, bool | None) for value in shared)
