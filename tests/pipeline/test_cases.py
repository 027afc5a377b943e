"""Every hard case gives what its docstring says, with both partitioners and real engines."""

import copy

import pytest
import torch
from torch import fx

import trtsplit
from tests.cases import CASES, rnd
from tests.support import (
    PARTITIONERS,
    assert_engine_contract,
    assert_matches,
    children,
    engine_ops,
    isolate_engines,
)

ENGINES = {
    "tuple_from_fallback": 2,
    "tuple_halves_far_apart": 2,
    "symint_across_fallback": 2,
    "symint_interlocked": 1,
    "symint_shared_by_layers": 4,
    "data_dependent_size": 2,
    "weight_on_both_sides": 2,
    "weight_only_in_fallback": 1,
    "engine_without_inputs": 0,
    "cond": 1,
    "block_of_getitems": 0,
    "block_of_views": 0,
    "block_rescued_by_moving": 1,
    "avoidable_second_engine": 1,
    "wide_branches": 2,
    "force_by_packet": 2,
    "force_decomposed_op": 2,
}
NEVER_IN_ENGINES = {"add_", "copy_", "rand", "randn", "bernoulli", "poisson", "_local_scalar_dense"}


@pytest.mark.parametrize("fast", PARTITIONERS)
@pytest.mark.parametrize("name", CASES)
def test_case(name, fast):
    model, args, dynamic, forced, block = CASES[name]()
    settings = {"torch_executed_ops": forced, "min_block_size": block, "use_fast_partitioner": fast}
    eager = copy.deepcopy(model)
    if isinstance(model, fx.GraphModule):
        split, plan = trtsplit.partition(model, **settings)
        runnable = split
    else:
        runnable = trtsplit.compile(model, args, dynamic_shapes=dynamic, **settings)
        split, plan = runnable.split, runnable.plan
        assert list(runnable.engines) == list(children(split)) == [s.name for s in plan.engines]
        assert all(len(engine) > 100 for engine in runnable.engines.values())
    assert plan.partitioner == ("fast" if fast else "global") and not plan.recovered
    assert_engine_contract(split)
    assert len(plan.engines) == ENGINES.get(name, len(plan.engines)) == plan.min_engines
    assert not set(engine_ops(split)) & (NEVER_IN_ENGINES | {op.split(".")[3] for op in forced})
    assert all(plan.node(name).role != "constant" for s in plan.segments for name in s.inputs + s.outputs)
    assert trtsplit.Plan.from_json(plan.to_json()) == plan
    isolate_engines(split)
    assert_matches(runnable, eager, args)
    if dynamic:
        assert_matches(runnable, eager, tuple(rnd(7 + i, 4) for i in range(len(args))))


def compiled_case(name):
    model, args, dynamic, forced, block = CASES[name]()
    return trtsplit.compile(
        model, args, dynamic_shapes=dynamic, torch_executed_ops=forced, min_block_size=block, dryrun=True
    ), args


def test_two_calls_draw_different_noise():
    compiled, args = compiled_case("rng_frozen")
    assert not torch.equal(compiled(*args), compiled(*args))


def test_rescued_block_holds_all_seven_ops():
    compiled, _ = compiled_case("block_rescued_by_moving")
    assert len(engine_ops(compiled.split)) == 7


@pytest.mark.parametrize(
    ("name", "kind"), [("rank_nine", "rank"), ("float64_boundary", "dtype"), ("uint8_math", "dtype")]
)
def test_what_tensorrt_cannot_hold_has_its_reason(name, kind):
    plan = compiled_case(name)[0].plan
    assert kind in {node.reason.kind for node in plan.fallbacks}
    for node in (plan.node(name) for segment in plan.engines for name in segment.nodes + segment.inputs):
        assert node.dtype == "float32" and len(node.shape) <= 8


def test_forced_op_is_not_decomposed():
    (node,) = compiled_case("force_decomposed_op")[0].plan.fallbacks
    assert (node.op, node.reason.kind) == ("aten.hardswish.default", "forced_op")
    assert node.source.rpartition(":")[0].endswith("cases.py") and node.code
