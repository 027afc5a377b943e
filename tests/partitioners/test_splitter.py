"""FastSplitter where torch's own splitter would be."""

import copy
import inspect

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.splitter_base import Subgraph, _SplitterBase, _SplitterSettingBase

import trtsplit
from tests.cases import Fn, rnd
from tests.support import assert_matches, children
from trtsplit import FastSplitter

X = (rnd(4, 4),)
NOT_TANH = create_op_support(lambda _, node: "tanh" not in node.name)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        low, high = self.linear(x).relu().chunk(2)
        return (low.tanh().cos() + high.exp()).reshape(x.size(0), -1)


def splitter(model=None, support=NOT_TANH, kind=FastSplitter, options=(), **settings):
    gm = model if isinstance(model, fx.GraphModule) else fx.symbolic_trace(model or Model())
    return kind(gm, X, support, _SplitterSettingBase(**settings), **dict(options))


def test_the_base_class_has_the_arguments_and_methods_that_we_know():
    ours, theirs = (
        list(inspect.signature(kind.__init__).parameters) for kind in (FastSplitter, _SplitterBase)
    )
    assert ours == theirs
    assert (
        vars(_SplitterSettingBase()).keys()
        == vars(FastSplitter(splitter().module, X, NOT_TANH).settings).keys()
    )
    assert len([name for name in vars(_SplitterBase) if name[0].islower()]) == 15


def test_it_splits_again_and_again_and_leaves_no_tags():
    ours = splitter()
    for split in (ours(), ours.partition_graph()):
        assert list(children(split, "_run")) == ["_run_on_acc_0", "_run_on_gpu_1", "_run_on_acc_2"]
        assert_matches(split, ours.module, X)
    assert (
        ours.get_node_submodule_map()["tanh"] == "_run_on_gpu_1" and ours.num_trt_accelerated_subgraphs == 2
    )
    assert not any(hasattr(node, "tag") for node in ours.module.graph.nodes)


def test_the_previews_and_results_are_the_base_class_s():
    ours, base = splitter(), splitter(kind=_SplitterBase)
    assert sorted(ours.node_support_preview().splitlines()) == sorted(
        base.node_support_preview().splitlines()
    )
    assert ours.split_preview().count("Lowering and running succeed!") == 2
    result = ours.generate_split_results()
    assert result.non_acc_submodule_prefix == "_run_on_gpu_" and len(result.submodule_inputs) == 3
    for name, inputs in result.submodule_inputs.items():
        assert result.split_module.get_submodule(name)(*inputs) is not None


def test_the_graph_methods_agree_with_the_base_class():
    ours = splitter()
    base = splitter(copy.deepcopy(ours.module), kind=_SplitterBase, skip_fusion=True, allow_non_tensor=True)

    def named(deps):
        return {node.name: {other.name for other in others} for node, others in deps.items() if others}

    assert named(ours.deps) == named(base.deps) and named(ours.find_reverse_deps()) == named(
        base.find_reverse_deps()
    )
    assert {node.name for node in ours.starter_nodes()[1]} == {"linear"}
    assert named(ours.fusions)["chunk"] == {"chunk", "getitem", "getitem_1"}
    ours.update_deps_for_fusions()
    assert "relu" in named(ours.deps)["getitem"]


def test_tags_can_be_changed_before_the_split():
    ours = splitter(Fn(lambda x: x.sin().tanh() + x.exp().cos()))
    sin, tanh, exp, cos, add = (node for node in ours.module.graph.nodes if node.op.startswith("call"))
    ours.tag([Subgraph(True, [sin, exp, cos]), Subgraph(False, [tanh]), Subgraph(True, [add])])
    assert ours.find_parent_nodes_of_subgraph("_run_on_acc_2") == {tanh, cos}
    ours.extend_acc_subgraph("_run_on_acc_2")
    split = ours.split()
    assert exp.tag == "_run_on_acc_2" and "exp" in split._run_on_acc_2.code
    assert_matches(split, ours.module, X)
    sin.tag = "_run_on_acc_2"
    with pytest.raises(trtsplit.PlanError, match="tanh runs before its input sin"):
        ours.split(remove_tag=True)
    with pytest.raises(trtsplit.PlanError, match=r"Call tag\(\)"):
        ours.split()


def test_extending_never_moves_a_read_past_a_write():
    def f(x):
        before = x.sin()
        x.add_(1)
        return before + x.cos()

    ours = splitter(Fn(f))
    ours.tag(ours.put_nodes_into_subgraphs())
    ours.extend_acc_subgraph(ours.tags[-1])
    assert_matches(ours.split(), Fn(f), X)


def test_settings_are_honoured():
    assert list(children(splitter(min_acc_module_size=3)())) == ["_run_on_acc_0"]
    with pytest.raises(ValueError, match="max_acc_splits"):
        splitter(max_acc_splits=2).generate_split_results()
    ours = splitter(options={"non_acc_submodule_name": "_run_on_cpu_", "return_tuple": True})
    split = ours()
    assert isinstance(split._run_on_cpu_1(X[0]), tuple)
    assert_matches(split, ours.module, X)


@pytest.mark.parametrize("allowed", [True, False])
def test_an_integer_enters_the_accelerator_only_if_allowed(allowed):
    gm = make_fx(lambda x: x.sum(0).tanh().cos().exp() * (x.size(0) + 1), tracing_mode="symbolic")(rnd(3, 4))
    split = splitter(gm, allow_non_tensor=allowed)()
    inputs = [
        n.meta["val"] for child in children(split).values() for n in child.graph.find_nodes(op="placeholder")
    ]
    assert any(isinstance(value, torch.SymInt) for value in inputs) == allowed
    assert_matches(split, gm, (rnd(5, 4),))


def test_support_may_come_from_a_finder_a_function_or_a_changed_set():
    gm = fx.symbolic_trace(Fn(lambda x: x.sin().tanh().cos()))
    calls = [node for node in gm.graph.nodes if node.op.startswith("call")]
    assert len(children(splitter(gm, options={"nodes_finder": lambda: set(calls)})())) == 1
    ours = FastSplitter(gm, X, lambda node: True)
    ours.acc_nodes.discard(calls[1])
    assert len(children(ours())) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Model(), X, NOT_TANH), "takes a torch.fx.GraphModule"),
        ((fx.symbolic_trace(Model()), X, None), "operator_support"),
        ((fx.symbolic_trace(Model()), (rnd(3),), NOT_TANH), "fails on sample_input"),
        ((fx.symbolic_trace(Model()), X, NOT_TANH, None, "a b"), "can't start a segment's name"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(trtsplit.TrtsplitError, match=message):
        FastSplitter(*arguments)
