"""``trtsplit.partition`` on graphs as they come, with a custom predicate."""

import os
import subprocess
import sys

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.operator_support import create_op_support

import trtsplit
from benchmarks.graphs import GENERATED
from tests.cases import Fn, raw, rnd
from tests.support import (
    PARTITIONERS,
    assert_engine_contract,
    assert_matches,
    engine_ops,
    isolate_engines,
)
from tests.tools.plans import plan_of
from trtsplit.partitioners.analysis import reader

X = (rnd(4, 4),)


def not_tanh(node):
    return "tanh" not in node.name


@pytest.fixture(params=PARTITIONERS, ids=["fast", "global"])
def split(request):
    def call(gm, predicate=not_tanh, **settings):
        module, plan = trtsplit.partition(
            gm, predicate, **{"min_block_size": 1, "use_fast_partitioner": request.param} | settings
        )
        assert plan.partitioner == ("fast" if request.param else "global")
        assert trtsplit.Plan.from_json(plan.to_json()) == plan
        return isolate_engines(module), plan

    return call


def test_empty_graphs(split):
    assert split(fx.GraphModule({}, fx.Graph()))[0]() is None
    module, plan = split(fx.symbolic_trace(lambda x: x))
    assert module(X[0]) is X[0] and plan.segments == ()


def test_dead_code_makes_no_engine_but_a_dead_draw_stays(split):
    def fn(x):
        x.sin().tanh().cos()
        torch.rand_like(x)
        return x.exp() + torch.rand_like(x)

    module, plan = split(raw(fn, *X))
    assert engine_ops(module) == ["exp", "add"] and plan.node("tanh").role == "dead"
    assert_matches(module, fn, X)


class Traced(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.relu, self.norm = nn.Linear(4, 4), nn.ReLU(inplace=True), nn.BatchNorm1d(4)
        self.gru, self.drop = nn.GRU(4, 4), nn.Dropout()

    def forward(self, x, scale=2.0):
        h = self.linear(x)
        early = h.tanh() * h
        h = self.drop(self.norm(self.relu(h)))
        rows, columns = h.shape
        h = self.gru(h.tanh())[0].view(columns, rows).tanh().view(x.size()) * scale
        return early + h.to(x.dtype) + self.linear.weight + h.max(1).values


def test_a_symbolic_trace_with_no_metadata(split):
    model = Traced()
    module, plan = split(fx.symbolic_trace(model))
    assert {"linear", "gru"} <= {name for segment in plan.engines for name in segment.nodes}
    assert {"relu", "norm", "drop"} <= {node.name for node in plan.fallbacks}
    assert_matches(module, model, X)
    assert_matches(trtsplit.fast_partition(fx.symbolic_trace(model), min_block_size=1)[0], model, X)


def test_a_view_read_only_before_the_write_may_enter_an_engine(split):
    def fn(x):
        h = x.sin()
        early, late = h.t().cos(), h[0]
        h.add_(1)
        return early + late

    module, plan = split(raw(fn, *X))
    assert "t" in engine_ops(module) and plan.node("select").reason.kind == "alias"
    assert_matches(module, fn, X)


def test_one_tensor_passed_for_two_inputs(split):
    def fn(x, y):
        before = x.sin().tanh() * x
        y.add_(1)
        return before + x

    a, b = rnd(4, 4), rnd(4, 4)
    assert torch.equal(split(raw(fn, a, b))[0](a, a), fn(b, b))


def test_as_strided_sees_eager_strides(split):
    def fn(x):
        return x.t().sin().as_strided((2, 2), (1, 2)).cos() + x.exp()[1:].as_strided((2, 2), (2, 1), 1)

    assert_matches(split(raw(fn, *X))[0], fn, X)


def test_a_reshape_in_place_fixes_where_sizes_are_read(split):
    def fn(x):
        h = x.sin()
        rows = h.size(0)
        h.unsqueeze_(0)
        return h.tanh().cos() * rows

    assert_matches(split(fx.symbolic_trace(fn))[0], fn, X)


def test_nothing_leaves_an_autocast_region(split):
    def fn(x):
        h = x.sin().tanh()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            h = h @ x
        return h, x @ x

    module, _ = split(make_fx(fn, pre_dispatch=True)(*X))
    assert_matches(module, fn, X)
    assert engine_ops(module).count("matmul") == 1


def test_a_tuple_read_whole_or_returned_stays_in_one_segment(split):
    def fn(x):
        parts = x.sin().split(2)
        return torch.cat(parts) + parts[0].tanh().sum(), x.cos().chunk(2)

    module, plan = split(fx.symbolic_trace(fn))
    assert not {"split", "chunk"} & {name for s in plan.engines for name in s.inputs + s.outputs}
    assert_matches(module, fn, X)


def test_work_on_weights_alone_makes_no_engine(split):
    model = nn.Linear(4, 4)
    module, plan = split(make_fx(model)(*X), lambda node: "addmm" not in node.name)
    assert not plan.engines
    assert_matches(module, model, X)


def test_a_split_graph_can_be_split_again(split):
    model = Fn(lambda x: x.sin().tanh().cos())
    assert_matches(split(trtsplit.partition(raw(model, *X), not_tanh, min_block_size=1)[0])[0], model, X)


def test_operator_support_objects_are_predicates_too(split):
    support = create_op_support(lambda modules, node: not_tanh(node))
    assert len(split(raw(lambda x: x.sin().tanh().cos(), *X), support)[1].engines) == 2


@pytest.mark.parametrize("name", GENERATED)
def test_large_graphs_need_no_recursion(name, split):
    module, plan = split(GENERATED[name](4000))
    assert len(plan.engines) == plan.min_engines > 1
    assert_engine_contract(module)


def test_a_graph_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(reader, "MAX_NODES", 2)
    with pytest.raises(trtsplit.ModelError, match="the limit is 2"):
        trtsplit.partition(raw(torch.sin, *X), not_tanh)


def test_same_plan_in_any_process_and_with_no_tensorrt():
    script = """
import sys
sys.modules["torch_tensorrt"] = sys.modules["tensorrt"] = None
import trtsplit
from torch.fx.experimental.proxy_tensor import make_fx
from tests.partitioners.test_properties import Program, arbitrary_support, inputs
gm = make_fx(Program(5, 60))(*inputs())
for fast in (True, False):
    print(trtsplit.partition(gm, arbitrary_support(1), min_block_size=2, use_fast_partitioner=fast)[1].to_json())
try:
    trtsplit.partition(gm)
except trtsplit.MissingExtraError as error:
    print(error)
"""
    texts = [
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        )
        for seed in ("1", "2")
    ]
    assert texts[0] == texts[1] and "_run_on_acc_" in texts[0] and ".[rtx]" in texts[0]


def write_through_reshape(x):
    y = (x + 1).t().tanh()
    y.reshape(-1).add_(1)
    return y * 2


@pytest.mark.parametrize(
    "trace", [fx.symbolic_trace, lambda fn: raw(fn, *X)], ids=["symbolic_trace", "make_fx"]
)
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x.t() + 1).tanh().t().view(-1),
        lambda x: torch.rand_like(x.t().sin()).cos(),
        lambda x: torch.rand_like((x.t() + 1).tanh().t()),
        write_through_reshape,
    ],
)
def test_ops_that_depend_on_strides_behave_as_in_eager(fn, trace, split):
    assert_matches(split(trace(fn), lambda node: not_tanh(node) and node.name != "view")[0], fn, X)


def test_the_global_partitioner_says_when_it_gives_up_its_proof(monkeypatch, warnings_logged):
    def proven():
        return plan_of("relu erfinv relu", "tanh neg", use_fast_partitioner=False).proven

    assert proven() and not warnings_logged()
    monkeypatch.setattr("trtsplit.partitioners.placement.solver.MAX_SIMPLEX_WORK", 0)
    assert proven() is False and "gave up its proof" in warnings_logged()[0]
