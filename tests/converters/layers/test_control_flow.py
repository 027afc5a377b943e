"""cond, while_loop, scan and map, whole inside an engine."""

import pytest
import torch

import trtsplit
from tests import flow_models
from tests.flow_models import CALLS, EITHER_WAY, ROWS, Branches, Flow
from tests.networks import on_networks_and_engines, through_networks
from tests.support import assert_matches

CLOSE = {"rtol": 5e-3, "atol": 5e-3}
QUICK = [
    "nested_conds",
    "until_small",
    "scan_backwards",
    "loop_from_what_it_reads",
    "scan_from_what_it_reads",
    "cond_on_views_that_returns_one",
]
SLOW = [
    "integer_carry",
    "counting_down",
    "cond_on_a_size",
    "rows_by_index",
    "cond_in_a_map",
    "loop_in_a_scan_in_a_cond",
    "sizes_from_outside",
    "bool_and_int32_carries",
    "attention_in_a_branch",
]


@on_networks_and_engines
def test_a_cond_that_holds_the_work_is_one_engine(through):
    model = Branches().eval()
    compiled = trtsplit.compile(model, EITHER_WAY[0])
    plan = compiled.plan
    assert list(compiled.engines) == ["_run_on_acc_0"] and plan.op_coverage == plan.flop_coverage == 1
    assert [(body.role, body.plan.inlined) for body in plan.bodies] == [("true", True), ("false", True)]
    assert plan.node("cond").flops == sum(node.flops for node, _ in plan.counted()) == 15 * 2 * 4 * 16 * 16
    assert plan.segments[0].inputs == ("x",)
    for args in EITHER_WAY:
        assert_matches(through(compiled), flow_models.eagerly(model), args, **CLOSE)


@on_networks_and_engines
@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_whole(name, through):
    model = Flow(getattr(flow_models, name))
    compiled = trtsplit.compile(model, CALLS[0], dynamic_shapes=ROWS, require_full_compilation=True)
    assert list(compiled.engines) == ["_run_on_acc_0"]
    run = through(compiled)
    for args in CALLS:
        assert_matches(run, flow_models.eagerly(model), args, **CLOSE)


def test_a_write_that_would_show_what_a_branch_shares_is_refused():
    model = Flow(lambda m, x: torch.cond(x.sum() > 0, lambda x: x, torch.sin, (x,)).relu_())
    with pytest.raises(trtsplit.ModelError, match="Return a clone"):
        trtsplit.compile(model, CALLS[0], dryrun=True)


def test_a_scan_that_torch_traced_wrongly_is_refused():
    with torch.no_grad():
        program = torch.export.export(Flow(flow_models.scan_from_what_it_reads), CALLS[0])
    with pytest.raises(trtsplit.ModelError, match="Clone that tensor"):
        trtsplit.compile(program, dryrun=True)


@on_networks_and_engines
def test_a_transformer_layer_in_a_branch_is_not_one_fused_op(through):
    model = Flow(lambda m, x: torch.cond(x.sum() > 0, lambda x: m.a(x), torch.sin, (x,)))
    model.a = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    args = (CALLS[1][0][None],)
    with torch.no_grad():
        compiled = trtsplit.compile(
            model, args, dryrun=True, check_values=False, require_full_compilation=True
        )
    assert_matches(through(compiled), flow_models.eagerly(model), args, **CLOSE)


@pytest.mark.slow
def test_new_weights_in_a_branch_make_a_new_engine():
    model = Branches().eval()
    compiled = trtsplit.compile(model, EITHER_WAY[0])
    before = compiled.engines["_run_on_acc_0"]
    with torch.no_grad():
        model.a[2].weight.mul_(3)
    compiled.rebuild()
    assert compiled.stats["built"] == 1 and compiled.engines["_run_on_acc_0"] != before
    assert_matches(through_networks(compiled), flow_models.eagerly(model), EITHER_WAY[0], **CLOSE)


def test_a_branch_may_end_in_a_size_that_tensorrt_cannot_infer():
    class Model(torch.nn.Module):
        def forward(self, x, y):
            return torch.cond(
                x.sum() > 0, lambda x, y: (x + y).reshape(x.shape[0], -1), lambda x, y: x.cos(), (x, y)
            )

    rows = {0: torch.export.Dim("rows", min=1, max=8)}
    calls = [(torch.randn(n, 8) + shift, torch.randn(n, 8)) for n, shift in ((5, 2), (1, -2))]
    compiled = trtsplit.compile(Model(), calls[0], dynamic_shapes=(rows, rows), min_block_size=1)
    assert list(compiled.engines) == ["_run_on_acc_0"] and not compiled.plan.recovered
    for args in calls:
        assert_matches(through_networks(compiled), flow_models.eagerly(Model()), args, **CLOSE)
