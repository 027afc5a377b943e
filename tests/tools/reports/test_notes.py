"""What the summary, explain, diff and the checks say of FLOPs, collectives, checks, profiles and control flow."""

import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from torch import fx

from tests.tools.plans import branching_plan, changed, noted_plan, partitioned, plan_of
from trtsplit import Plan
from trtsplit.partitioners.plan import Body
from trtsplit.partitioners.plan_records import InPlace, OnCpu
from trtsplit.tools import cli, heavy
from trtsplit.tools.advice.ranking import advise
from trtsplit.tools.advice.whatif import WhatIf, outcome_of
from trtsplit.tools.reports import headline, notes, page_data
from trtsplit.tools.reports.diff import diff, differ, failed_checks
from trtsplit.tools.reports.text import summary


def text_of(plan):
    return summary(plan, advise(plan))


def with_uncounted(op, **fields):
    plan = changed(plan_of("relu erfinv tanh"), "relu_default", flops=1000)
    return changed(plan, "erfinv_default", op=op, **fields)


@pytest.mark.parametrize(
    ("op", "inputs", "may_be_heavy"),
    [
        ("transformers.grouped_mm_fallback.default", 1, True),
        ("aten.linalg_solve_ex.default", 1, True),
        ("mylib.flash_attn.default", 1, True),
        ("mylib.secret.default", 2, True),
        ("mylib.secret.default", 1, False),
        ("aten.atan2.default", 2, False),
        ("aten.upsample_bilinear2d.vec", 1, False),
        ("aten.linalg_vector_norm.default", 1, False),
        ("prims.convert_element_type.default", 1, False),
    ],
)
def test_no_share_is_headlined_that_leaves_out_a_heavy_op(op, inputs, may_be_heavy):
    plan = with_uncounted(op, inputs=("relu_default", "x")[:inputs])
    assert ("100% of counted FLOPs" not in headline(plan)) == may_be_heavy
    assert ("share of FLOPs is unknown" in text_of(plan)) == may_be_heavy
    assert bool(failed_checks(plan, least_flops=0.9)) == may_be_heavy


def test_the_share_is_known_again_once_every_heavy_op_is_in_an_engine():
    plan = with_uncounted("mylib.fused_moe.default")
    advice = advise(plan)
    assert (advice.now.flop_coverage, advice.suggestions[0].outcome.flop_coverage) == (None, 1)
    counted = changed(plan, "erfinv_default", flops=3000)
    assert heavy.flop_share(counted) == 0.25 and not failed_checks(counted, baseline=plan)


def test_a_collective_and_its_wait_are_one():
    graph, ops = fx.Graph(), torch.ops._c10d_functional
    x = graph.placeholder("x")
    for _ in range(2):
        x = graph.call_function(torch.ops.aten.relu.default, (x,))
        x = graph.call_function(ops.all_reduce.default, (x, "sum", "0"))
        x = graph.call_function(ops.wait_tensor.default, (x,))
    graph.output(x)
    for node in graph.nodes:
        node.meta["val"] = torch.empty(4)
    plan = partitioned(fx.GraphModule({}, graph))
    assert plan.op_coverage == 0.5
    older = changed(plan, "wait_tensor_default", role="compute")  # as release 0.1.0 wrote it
    for text in (text_of(plan), text_of(older), plan.to_svg(), plan.to_dot()):
        assert "all_reduce" in text and "wait_tensor" not in text
    assert "2 collectives: " in text_of(older) and ">2 collectives<" in plan.to_html()


def test_a_proof_that_was_given_up_shows():
    plan = plan_of("relu erfinv tanh", use_fast_partitioner=False)
    assert "not proven" not in headline(plan) + plan.to_html()
    unproven = replace(plan, proven=False)
    assert "not proven least" in headline(unproven) and "not proven least" in unproven.to_html()


def test_the_summary_and_explain_show_checks_writes_and_profiles():
    plan = Plan.from_json(noted_plan().to_json())
    assert headline(plan).endswith("1 wrong conversion caught; 1 call unchecked")
    for name, text in {
        "erfinv": "computed other values than eager: gave 0.5",
        "tanh_default": "not compared with eager: it uses a plugin",
        "in place": "x: 1 write of 128 B",
        "_run_on_acc_0": "profile 1: [2..64, 8], tuned for [4, 8]",
    }.items():
        assert text in text_of(plan) and text in plan.explain(name)
    assert "profile" not in plan.explain("_run_on_acc_2")


def test_every_report_shows_what_is_kept_on_the_cpu():
    plain = plan_of("relu erfinv tanh")
    kept = OnCpu(inputs=(0,), weights=("lengths",), ops=("aten.erfinv.default",), outputs=(0, 2))
    plan = replace(plain, on_cpu=kept)
    for report in (text_of(plan), plan.to_html(), diff(plain, plan)):
        for part in ("Kept on the CPU", "follows a move", "lengths", "input 0", "output 2"):
            assert part in report
    assert "follows a move" in plan.explain("on CPU") and "follows a move" in plan.explain("erfinv")
    assert "Kept on the CPU" not in text_of(plain) + plain.to_html() + plan.explain("relu")


def test_a_profile_is_not_given_as_a_nodes_reason():
    data = repr(page_data.node_data(plan := noted_plan(), notes.topics(plan)))
    assert "it uses a plugin" in data and "profile 1" in data and "tuned for" not in data


def test_only_what_is_written_of_a_cache_counts_as_engine_io():
    plan = replace(
        plan_of("relu erfinv tanh", "neg"), in_place=(InPlace("tanh_default", "erfinv_default", 16),)
    )
    assert plan.engine_io_bytes == 3 * 128 + 16
    assert WhatIf(plan).outcome([]) == outcome_of(plan) and '" 0 B"' in plan.to_dot()


def test_diff_and_the_baseline_see_them_though_the_placement_is_the_same(tmp_path, capsys):
    noted = noted_plan()
    better = replace(
        noted, unchecked=(), recovered=(), in_place=noted.in_place * 2, profiles=noted.profiles[:1]
    )
    assert failed_checks(noted, baseline=better) == [
        "1 call in engines unchecked; the baseline has 0",
        "1 wrong conversion caught; the baseline has 0",
        "1 write in place; the baseline has 2",
    ]
    assert not failed_checks(better, baseline=noted)
    assert failed_checks(replace(better, checked=False), baseline=noted)[0].startswith("all calls")
    text = diff(better, noted)
    assert "but not all else" in text and "only B: profile 1" in text and "wrong conversions caught" in text
    first_release = replace(plan_of("relu tanh erfinv neg"), edition=1)
    assert differ(better, noted) and not differ(first_release, noted)
    assert not failed_checks(noted, baseline=first_release)
    noted.save(path := tmp_path / "plan.json")
    assert [cli.main(["plan", str(path), "--fail-above-unchecked", most]) for most in "01"] == [3, 0]


def test_reports_count_and_name_the_bodies_of_control_flow():
    plan = Plan.from_json(branching_plan().to_json())
    assert headline(plan).startswith("5 engines, lower bound 5; 83.3% of ops")
    assert "sinc_default.true: run from PyTorch, with 2 engines and 1 op in PyTorch" in text_of(plan)
    assert "in sinc_default.true._run_on_gpu_1" in plan.explain("erfinv_default")
    assert "Support aten.erfinv" in plan.explain("sinc_default")
    assert plan.explain("sinc_default.false").startswith("Body")
    assert failed_checks(plan, most_engines=4) == ["5 engines; the limit is 4"]
    assert "bodies of control flow" in diff(replace(plan, bodies=()), plan)
    assert plan.to_networkx().has_edge("sinc_default.true._run_on_acc_0", "sinc_default.true._run_on_gpu_1")
    assert "sinc_default.false" in "".join(ElementTree.fromstring(plan.to_svg().encode()).itertext())
    if shutil.which("dot"):
        assert not subprocess.run(
            ["dot"], input=plan.to_dot().encode(), capture_output=True, check=True
        ).stderr


def test_advice_follows_a_fix_into_a_body():
    plan = branching_plan()
    assert WhatIf(plan).outcome([]) == outcome_of(plan)
    (best,) = advise(plan).suggestions
    assert (best.title, best.outcome.engines, best.outcome.ops_left) == ("Support aten.erfinv", 1, 0)
    assert "would change sides" in best.outcome.doubt


def test_a_body_inside_an_engine_is_part_of_it():
    body = replace(plan_of("tanh exp"), segments=(), min_engines=0, inlined=True)
    plan = Plan.from_json(
        replace(plan_of("relu erfinv neg"), bodies=(Body("neg_default", "body", body, 7),)).to_json()
    )
    assert WhatIf(plan).outcome([]) == outcome_of(plan) and plan.op_coverage == 0.75
    assert "neg_default.body: inside the engine that runs it; counted 7 times" in text_of(plan)
    assert "runs in TensorRT, in _run_on_acc_2" in plan.explain("tanh_default")
    assert "Control flow" in plan.to_html()
