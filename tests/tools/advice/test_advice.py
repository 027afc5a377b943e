"""Advice is checked by following it: the same graph is partitioned again with the change made."""

import pytest
import torch
from torch import fx

from tests.tools.plans import REFUSED, aten, graph_of, partitioned, plan_of, random_graph
from trtsplit.tools.advice import ranking as advising
from trtsplit.tools.advice.fixes import settings_for, snippet
from trtsplit.tools.advice.ranking import advise, effect
from trtsplit.tools.advice.whatif import outcome_of


def ranking(plan):
    return [({fix.subject for fix in s.fixes}, s.outcome.engines) for s in advise(plan).suggestions]


def test_causes_rank_by_engines_saved_not_by_how_common_they_are():
    plan = plan_of("relu digamma digamma digamma digamma relu erfinv relu erfinv relu")
    assert ranking(plan) == [({"aten.erfinv"}, 2), ({"aten.digamma"}, 3)]
    advice = advise(plan)
    assert effect(advice.now, advice.suggestions[0].outcome) == "4 engines become 2"
    assert advice.everything.engines == 1


@pytest.mark.parametrize(
    "branches, together",
    [
        (["relu erfinv digamma relu"], {"erfinv", "digamma"}),
        (["relu erfinv relu", "relu digamma relu"], {"erfinv", "digamma"}),
        (["relu erfinv digamma lgamma i0 relu"], {"erfinv", "digamma", "lgamma", "i0"}),
        (["relu erfinv digamma relu", "sinc"], {"erfinv", "digamma"}),
    ],
)
def test_causes_that_only_help_together(branches, together):
    first, *rest = ranking(plan_of(*branches))
    assert first == ({f"aten.{op}" for op in together}, 1)
    assert all(engines == 2 for _, engines in rest)


def test_independent_fixes_are_not_offered_as_a_set():
    assert [len(ops) for ops, _ in ranking(plan_of("relu erfinv relu digamma relu lgamma relu"))] == [1, 1, 1]


def test_fixes_that_gain_nearly_as_much_apart_are_listed_apart():
    plan = plan_of("relu " + "erfinv relu digamma relu " * 5 + "erfinv digamma relu")
    assert ranking(plan) == [({"aten.erfinv"}, 7), ({"aten.digamma"}, 7)]


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("seed", range(25))
def test_every_prediction_on_random_graphs_is_what_partitioning_again_gives(seed, fast):
    gm = random_graph(seed)
    settings = {"use_fast_partitioner": fast, "min_block_size": 1 + seed % 4}
    settings |= [{}, {"torch_executed_ops": ["aten.tanh"]}, {"max_engines": 2}][seed % 3]
    plan = partitioned(gm, **settings)
    advice = advise(plan)
    for fixes, predicted in advice.suggestions:
        freed = {fix.subject for fix in fixes}
        refused = [op for op in REFUSED if f"aten.{op}" not in freed]
        real = outcome_of(partitioned(gm, refused, **settings | settings_for(plan, fixes)))
        assert predicted[:5] == real[:5]
    for sizes, predicted in advice.sweep:
        for size in sizes:
            assert predicted[:4] == outcome_of(partitioned(gm, **settings | {"min_block_size": size}))[:4]


def test_a_forced_op_that_is_unsupported_too_needs_both_changes():
    plan = plan_of("relu erfinv relu", torch_executed_ops=["aten.erfinv", "aten.cos"])
    (suggestion,) = advise(plan).suggestions
    assert suggestion.title == "Stop forcing out aten.erfinv, support aten.erfinv"
    assert "torch_executed_ops=['aten.cos']" in snippet(plan, suggestion.fixes)
    assert "--torch-executed-ops aten.cos" in snippet(plan, suggestion.fixes)


def test_an_op_forced_under_two_names_is_freed_under_both():
    plan = plan_of("relu tanh relu", torch_executed_ops=["aten.tanh", "aten.tanh.default"])
    (suggestion,) = advise(plan).suggestions
    assert settings_for(plan, suggestion.fixes) == {"torch_executed_ops": ()}


def test_a_pasted_setting_is_quoted_for_python_and_for_the_shell():
    plan = plan_of("relu | tanh | relu", torch_executed_modules=["layers.1", "x'; $(y)*"])
    python, comment = snippet(plan, advise(plan).suggestions[0].fixes).split("\n")
    assert (
        python == """trtsplit.compile(model, args, torch_executed_modules=["x'; $(y)*"], min_block_size=1)"""
    )
    assert comment == """# command line: --torch-executed-modules 'x'"'"'; $(y)*'"""


def test_with_no_engine_the_advice_is_a_smaller_block_size():
    advice = advise(plan_of("relu tanh neg", min_block_size=5))
    assert [(s.title, s.outcome.engines) for s in advice.suggestions] == [("Set min_block_size=3", 1)]
    assert [(sizes, then.engines) for sizes, then in advice.sweep] == [((1, 2, 3), 1), ((5,), 0)]


def test_keeping_a_module_whole_is_named_when_it_costs_ops():
    plan = plan_of("relu relu | tanh erfinv", keep_whole_modules=["layers.1"])
    assert {s.title: s.outcome.ops_left for s in advise(plan).suggestions} == {
        "Support aten.erfinv": 0,
        "Do without keep_whole_modules": 1,
    }


def test_a_byte_limit_is_named_when_it_cuts_engines():
    weights, graph = {name: torch.ones(64) for name in "abcd"}, fx.Graph()
    x = graph.placeholder("x")
    for name in weights:
        x = graph.call_function(aten.mul.Tensor, (x, graph.get_attr(name)))
    graph.output(x)
    plan = partitioned(fx.GraphModule(weights, graph), max_engine_bytes=600)
    assert (len(plan.engines), ranking(plan)) == (2, [({"max_engine_bytes"}, 1)])


def test_a_collective_gets_no_advice_but_is_shown_as_one():
    graph = fx.Graph()
    x = graph.call_function(aten.relu.default, (graph.placeholder("x"),))
    x = graph.call_function(torch.ops._c10d_functional.all_reduce.default, (x, "sum", "0"))
    x = graph.call_function(torch.ops._c10d_functional.wait_tensor.default, (x,))
    graph.output(graph.call_function(aten.relu.default, (x,)))
    for node in graph.nodes:
        node.meta["val"] = torch.empty(4)
    plan = partitioned(fx.GraphModule({}, graph), torch_executed_ops=["_c10d_functional.all_reduce"])
    assert len(plan.engines) == 2 and not advise(plan).suggestions
    assert "No converter or setting moves it." in plan.explain("all_reduce")
    assert ">Collective 1<" in plan.to_svg() and 'class="tag collective"' in plan.to_html()


def test_a_search_with_little_room_tries_the_worst_cause_and_says_what_it_skipped(monkeypatch):
    monkeypatch.setattr(advising, "_NODE_VISITS", 0)
    monkeypatch.setattr(advising, "_FEWEST_TRIALS", 3)
    advice = advise(partitioned(graph_of("relu digamma relu i0 relu sinc relu" + " erfinv relu" * 3)))
    assert (advice.suggestions[0].title, advice.untried) == ("Support aten.erfinv", 2)


def test_a_plan_with_no_fallback_or_no_op_gets_no_advice():
    assert not advise(plan_of("relu tanh", require_full_compilation=True)).suggestions
    assert not advise(plan_of("")).suggestions
