"""A Plan's record of the graphs inside cond, while_loop, scan and map."""

import json
from dataclasses import replace

import pytest

from trtsplit import Plan
from trtsplit.errors import PlanError
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import Cause
from trtsplit.partitioners.plan import MAX_DEPTH, Body
from trtsplit.partitioners.plan_records import PlanNode, Segment

OUTSIDE = Cause("no_converter", "op", "no converter")


def one_node(name, engine, flops=0, bodies=(), inlined=False):
    reason = None if engine else OUTSIDE
    nodes = (
        PlanNode("x", "placeholder", "input", nbytes=4),
        PlanNode(name, "op", "compute", ("x",), nbytes=4, flops=flops, reason=reason),
        PlanNode("output", "output", "output", (name,)),
    )
    segment = Segment("_run_on_acc_0" if engine else "_run_on_gpu_0", engine, (name,), ("x",), (name,))
    segments = () if inlined else (segment,)
    options = Options(min_block_size=1)
    return Plan("fast", options, "", int(engine), None, segments, nodes, bodies=bodies, inlined=inlined)


def branches_in_a_loop():
    branches = (
        Body("cond", "true", one_node("a", True, 30)),
        Body("cond", "false", one_node("b", False, 10)),
    )
    return one_node("scan", False, 200, (Body("scan", "body", one_node("cond", False, 40, branches), 5),))


def test_coverage_and_engines_count_bodies():
    plan = branches_in_a_loop()
    assert (plan.op_coverage, plan.flop_coverage, plan.engine_io_bytes) == (0.5, 0.75, 40)
    assert list(plan.all_engines) == ["scan.body.cond.true._run_on_acc_0"]
    assert plan.assumptions == (
        "scan is counted with 5 trip(s): at the example inputs.",
        "Both branches of a cond are counted, once each.",
    )
    assert Plan.from_json(plan.to_json()) == plan
    assert plan.digest != replace(plan, bodies=()).digest


def test_a_body_inside_an_engine_has_no_engines_of_its_own():
    plan = one_node("scan", True, 6, (Body("scan", "body", one_node("a", True, 2, inlined=True), 3),))
    assert (list(plan.all_engines), plan.flop_coverage) == (["_run_on_acc_0"], 1)
    assert Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (Body("nobody", "body", one_node("a", True)), "unknown node 'nobody'"),
        (Body("scan", "../up", one_node("a", True)), "can't have the bodies"),
        (Body("scan", "body", one_node("a", True, inlined=True)), "inlined exactly if"),
        (Body("scan", "body", replace(one_node("a", True), segments=())), "in scan.body, Node a is in no"),
    ],
)
def test_bad_bodies_are_refused(body, message):
    with pytest.raises(PlanError, match=message):
        Plan.from_json(one_node("scan", False, bodies=(body,)).to_json())


def test_nesting_has_a_limit():
    plan = one_node("a", True)
    for _ in range(MAX_DEPTH):
        plan = one_node("scan", False, bodies=(Body("scan", "body", plan),))
    assert Plan.from_json(plan.to_json()) == plan
    deeper = json.loads(one_node("scan", False, bodies=(Body("scan", "body", plan),)).to_json())
    with pytest.raises(PlanError, match="nested more than 16 deep"):
        Plan.from_json(json.dumps(deeper))
