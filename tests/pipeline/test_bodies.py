"""Bodies that no engine takes whole are partitioned like any graph."""

import copy
import functools
from pathlib import Path

import pytest
import torch
from torch import nn

import trtsplit
from tests.flow_models import (
    CALLS,
    EITHER_WAY,
    ROWS,
    Branches,
    Flow,
    attention_in_a_branch,
    eagerly,
    loop_with_a_break,
    rnd,
)
from tests.networks import on_networks_and_engines, through_networks
from tests.support import assert_matches
from trtsplit.converters.torch_trt import internals
from trtsplit.pipeline.export import export

CLOSE = {"rtol": 5e-3, "atol": 5e-3}
ENGINES = ["cond.true._run_on_acc_0", "cond.true._run_on_acc_2", "cond.false._run_on_acc_0"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


@functools.cache
def exported(inside):
    """A model and its program. Tracing a cond takes longer than all the rest."""
    model = Branches(inside).eval()
    return model, export(model, EITHER_WAY[0], None, None)


def compiled_branches(inside=torch.lgamma, **settings):
    return trtsplit.compile(exported(inside)[1], **{"dryrun": True, "check_values": False} | settings)


def assert_right_either_way(run, inside=torch.lgamma):
    for args in EITHER_WAY:
        assert_matches(run, eagerly(exported(inside)[0]), args, **CLOSE)


def in_pytorch(plan):
    return [node for node, _ in plan.counted() if node.causes]


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.fixture(scope="module")
def built(cache_dir):
    return compiled_branches(dryrun=False, cache_dir=cache_dir)


@on_networks_and_engines
def test_both_sides_of_a_break_are_engines(built, through):
    plan = built.plan
    assert list(built.engines) == list(plan.all_engines) == ENGINES
    assert (plan.flop_coverage, [node.op for node in in_pytorch(plan)]) == (1, ["aten.lgamma.default"])
    assert "its true branch has aten.lgamma.default" in plan.node("cond").reason.text
    assert all(len(segment.inputs) == 1 for _, segment in plan.all_engines.values())  # no weight is an input
    assert "flow_models.py" in in_pytorch(plan)[0].source
    assert_right_either_way(through(built))


def test_they_are_saved_loaded_and_copied(built, tmp_path):
    built.save(tmp_path / "all")
    loaded = trtsplit.load(tmp_path / "all")
    assert loaded.plan == built.plan and dict(loaded.engines) == dict(built.engines)
    assert_right_either_way(loaded)
    assert_right_either_way(copy.deepcopy(built))
    built.save(tmp_path / "bare", engine_weights=False)
    assert (tmp_path / "bare" / "weights.safetensors").stat().st_size < 16 * 16 * 4


def test_they_are_cached(built, cache_dir):
    again = compiled_branches(dryrun=False, cache_dir=cache_dir)
    assert (again.stats["built"], again.plan) == (0, built.plan) and dict(again.engines) == dict(
        built.engines
    )
    assert_right_either_way(through_networks(again))


@pytest.mark.slow
def test_a_literal_in_a_branch_is_part_of_the_cache_key(cache_dir):
    for factor in (2.0, 3.0):

        def scaled(m, x, factor=factor):
            return torch.cond(x.sum() > 0, lambda x: x * torch.tensor([factor, 1, 1, 1]), torch.sin, (x,))

        compiled = trtsplit.compile(Flow(scaled), CALLS[1], cache_dir=cache_dir, min_block_size=100)
        assert_matches(compiled, eagerly(Flow(scaled)), CALLS[1], **CLOSE)


def test_they_are_verified(built):
    result = trtsplit.verify(built, exported(torch.lgamma)[0], EITHER_WAY[0])
    assert result and set(ENGINES[:2]) < {check.name for check in result.checks}


@pytest.mark.parametrize("inside", [torch.lgamma, pytest.param(torch.relu, marks=pytest.mark.slow)])
def test_a_stored_plan_applies(inside):
    plan = trtsplit.Plan.from_json(compiled_branches(inside).plan.to_json())
    assert_right_either_way(through_networks(compiled_branches(inside, plan=plan)), inside)
    with pytest.raises(trtsplit.PlanError, match="different graph"):
        compiled_branches(torch.relu if inside is torch.lgamma else torch.lgamma, plan=plan)


def test_plans_of_the_first_edition_apply():
    compiled = compiled_branches(torch.relu, plan=FIXTURES / "plan-v1-cond.json")
    assert not compiled.plan.bodies
    assert_right_either_way(compiled, torch.relu)
    model, args = nn.LSTM(3, 4).eval(), (rnd(2, 1, 3),)
    unrolled = trtsplit.compile(
        model, args, plan=FIXTURES / "plan-v1-lstm.json", dryrun=True, check_values=False
    )
    assert_matches(through_networks(unrolled), model, args, **CLOSE)


@pytest.mark.parametrize(
    ("settings", "forced"),
    [
        ({"torch_executed_ops": ["aten.relu"]}, [""]),
        ({"torch_executed_modules": ["a.1"]}, ["a.1"]),
        ({"torch_executed_modules": [nn.Sequential]}, [f"{stack}.{i}" for stack in "abb" for i in range(5)]),
    ],
)
def test_forced_ops_and_modules_are_found_inside(settings, forced, warnings_logged):
    compiled = compiled_branches(torch.relu, min_block_size=1, **settings)
    assert [node.module for node in in_pytorch(compiled.plan)] == forced
    assert not [text for text in warnings_logged() if "matches nothing" in text]
    assert_right_either_way(through_networks(compiled), torch.relu)


@pytest.mark.slow
def test_in_the_users_own_program_a_module_is_known_by_its_weights():
    program = torch.export.export(exported(torch.relu)[0], EITHER_WAY[0])
    plan = trtsplit.compile(program, torch_executed_modules=["a"], dryrun=True, check_values=False).plan
    assert [node.module for node in in_pytorch(plan)] == [f"a.{i}" for i in range(5)]


@pytest.mark.slow
def test_a_forced_cond_has_engines_in_its_branches():
    plan = compiled_branches(torch.relu, torch_executed_ops=[torch.ops.higher_order.cond]).plan
    assert list(plan.all_engines) == ["cond.true._run_on_acc_0", "cond.false._run_on_acc_0"]


@pytest.mark.slow
def test_limits_hold_for_all_graphs_together():
    plan = compiled_branches(min_block_size=1, max_engines=2).plan
    assert len(plan.all_engines) == 2 and not plan.engines and plan.settings.max_engines == 2
    layer = (16 * 16 + 16) * 4
    plan = compiled_branches(torch.relu, max_engine_bytes=6 * layer).plan
    assert plan.node("cond").reason.kind == "max_engine_bytes" and plan.flop_coverage == 1
    assert len(plan.all_engines) == 3
    with pytest.raises(trtsplit.FullCompilationError, match=r"true branch has aten\.lgamma"):
        compiled_branches(require_full_compilation=True)


def wrong_relu(ctx, target, args, kwargs, name):
    return ctx.net.add_identity(args[0]).get_output(0)


def failing_relu(ctx, target, args, kwargs, name):
    raise RuntimeError("no ReLU today")


@pytest.mark.parametrize(("convert", "stage"), [(wrong_relu, "values"), (failing_relu, "converter")])
def test_a_fault_in_a_body_is_blamed_on_its_own_node(convert, stage, register_converter):
    register_converter(torch.ops.aten.relu.default, convert)
    compiled = compiled_branches(torch.relu, heal=False, check_values=stage == "values")
    found = [
        (prefix, r.stage, r.subject) for prefix, plan, _ in compiled.plan.graphs() for r in plan.recovered
    ]
    assert found == [("cond.true.", stage, "aten.relu.default")]
    assert list(compiled.plan.all_engines) == ENGINES
    assert_right_either_way(through_networks(compiled), torch.relu)


@pytest.mark.slow
def test_a_healed_body_goes_into_an_engine_whole(register_converter):
    register_converter(torch.ops.aten.relu.default, failing_relu)
    compiled = compiled_branches(torch.relu)
    assert not compiled.plan.fallbacks and [h.op for h in compiled.plan.bodies[0].plan.healed] == [
        "aten.relu.default"
    ]
    replayed = compiled_branches(torch.relu, plan=compiled.plan)
    assert_right_either_way(through_networks(replayed), torch.relu)


@on_networks_and_engines
@pytest.mark.slow
def test_a_loop_with_a_break_counts_its_trips(through):
    model = Flow(loop_with_a_break)
    compiled = trtsplit.compile(model, CALLS[0], dynamic_shapes=ROWS, dryrun=True, check_values=False)
    assert len(compiled.plan.all_engines) == 2 and compiled.plan.node("scan").flops == 3 * 3 * 2 * 4 * 4
    assert compiled.plan.assumptions == ("scan is counted with 3 trip(s): at the example inputs.",)
    assert_matches(through(compiled), eagerly(model), CALLS[1], **CLOSE)


@pytest.mark.slow
def test_draws_and_state_stay_as_in_eager():
    def noisy(m, x):
        def branch(x):
            return m.b(m.a(x) * m.scale + torch.rand_like(x))

        m.scale.add_(1)
        return torch.cond(x.sum() > 0, branch, torch.sin, (x,)) + torch.rand(4)

    compiled, model = trtsplit.compile(Flow(noisy), CALLS[1], min_block_size=1, dryrun=True), Flow(noisy)
    assert compiled.plan.flop_coverage == 1
    run = through_networks(compiled)
    for x in (CALLS[1][0], -CALLS[1][0], CALLS[1][0]):
        assert_matches(run, eagerly(model), (x,), **CLOSE)


@pytest.mark.slow
def test_a_branch_may_write_to_a_buffer_and_a_loop_is_told_not_to():
    def counting(m, x):
        def branch(x):
            m.scale.add_(1)
            return m.a(x)

        with torch.no_grad():
            return torch.cond(x.sum() > 0, branch, torch.sin, (x,)) * m.scale

    def looping(m, x):
        def body(x):
            m.scale.add_(1)
            return (x / 2,)

        with torch.no_grad():
            return torch.while_loop(lambda x: x.sum() > 1, body, (x,))

    compiled, model = trtsplit.compile(Flow(counting), CALLS[1], dryrun=True), Flow(counting)
    assert compiled.plan.node("cond").reason is None
    run = through_networks(compiled)
    for x in (CALLS[1][0], -CALLS[1][0], CALLS[1][0]):
        assert_matches(run, eagerly(model), (x,), **CLOSE)
    with pytest.raises(trtsplit.ModelError, match="carry that tensor through the loop"):
        trtsplit.compile(Flow(looping), CALLS[1], dryrun=True)


@on_networks_and_engines
def test_what_a_branch_writes_is_returned_as_written(through):
    def writing(m, x):
        def branch(y):
            m.scale.add_(1)
            return m.a(y.mul_(3))

        y = x * 2
        with torch.no_grad():
            return torch.cond(x.sum() > 0, branch, torch.sin, (y,)), y, m.scale

    run, model = through(trtsplit.compile(Flow(writing), CALLS[1], dryrun=True)), Flow(writing)
    for x in (CALLS[1][0], -CALLS[1][0], CALLS[1][0]):
        assert_matches(run, eagerly(model), (x,), **CLOSE)


@pytest.mark.slow
def test_branches_of_different_shapes_are_engines_of_their_own():
    def ragged(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.a(x)[:1].clone(), lambda x: m.b(x), (x,)).sin()

    compiled = trtsplit.compile(Flow(ragged), CALLS[0], dynamic_shapes=ROWS, min_block_size=1, dryrun=True)
    assert "shape of its result" in compiled.plan.node("cond").reason.text and compiled.plan.op_coverage == 1
    for args in CALLS[1:3]:
        assert_matches(through_networks(compiled), eagerly(Flow(ragged)), args, **CLOSE)


@pytest.mark.slow
@pytest.mark.skipif(not internals.IS_RTX, reason="it is TensorRT-RTX that refuses this")
def test_when_the_builder_refuses_a_cond_its_branches_are_built():
    model = Flow(attention_in_a_branch)
    compiled = trtsplit.compile(model, CALLS[1], heal=False, min_block_size=1)
    assert [(r.stage, r.subject) for r in compiled.plan.recovered] == [("builder", "higher_order.cond")]
    assert "cond.true._run_on_acc_0" in compiled.engines
    assert_matches(through_networks(compiled), eagerly(model), CALLS[1], **CLOSE)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.slow
def test_under_torch_tensorrt_a_cond_stays_in_pytorch(fast):
    program = torch.export.export(exported(torch.relu)[0], EITHER_WAY[0])
    with trtsplit.enabled():
        split = internals.torch_tensorrt.dynamo.compile(
            program, arg_inputs=list(EITHER_WAY[0]), min_block_size=1, use_fast_partitioner=fast, dryrun=True
        )
    assert "sum" in split._run_on_acc_0.code and "higher_order" not in split._run_on_acc_0.code
    assert_right_either_way(split, torch.relu)


def test_a_body_that_cannot_be_traced_is_explained():
    class Model(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x * len(open(__file__).name), torch.sin, (x,))

    with pytest.raises(trtsplit.ModelError, match=r"(?s)can't be exported.*Explanation: .*open"):
        trtsplit.compile(Model(), (torch.ones(3),), dryrun=True)
