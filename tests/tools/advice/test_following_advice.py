"""Each kind of advice, followed through a real compile with Torch-TensorRT's converters."""

import pytest
import torch
from torch import nn

import trtsplit
from tests.cases import CASES
from trtsplit.converters.torch_trt import host
from trtsplit.tools.advice.fixes import settings_for, snippet
from trtsplit.tools.advice.ranking import advise
from trtsplit.tools.advice.whatif import WhatIf, outcome_of

pytestmark = pytest.mark.skipif(not host.is_installed(), reason="needs Torch-TensorRT")


@torch.library.custom_op("advice::first", mutates_args=())
def first(x: torch.Tensor) -> torch.Tensor:
    return x.relu()


@torch.library.custom_op("advice::second", mutates_args=())
def second(x: torch.Tensor) -> torch.Tensor:
    return x.relu()


first.register_fake(torch.empty_like)
second.register_fake(torch.empty_like)


WIDE = torch.ones(8, dtype=torch.float64)


def in_float64(x):
    return (x * WIDE).exp().float()


class Between(nn.Module):
    """Three ops of TensorRT's before, between and after ``steps``."""

    def __init__(self, *steps):
        super().__init__()
        self.steps = [step for step in steps if not isinstance(step, nn.Module)]
        self.parts = nn.ModuleList(step for step in steps if isinstance(step, nn.Module))

    def forward(self, x):
        for step in (*self.steps, *self.parts):
            x = step(x.sin().cos().tanh())
        return x.sin().cos().tanh()


def planned(model, **settings):
    settings = {"min_block_size": 3, **settings}
    return trtsplit.compile(model, (torch.rand(4, 8),), dryrun=True, progress=False, **settings).plan


def relu_converter(ctx, target, args, kwargs, name):
    from trtsplit.converters.torch_trt.internals import trt

    return ctx.net.add_activation(args[0], trt.ActivationType.RELU).get_output(0)


def paste(code, register_converter):
    """Run a snippet as it is printed, with a body for its converter."""
    code = code.replace("raise NotImplementedError", "return body(ctx, target, args, kwargs, name)")
    with host.session():
        for op in (torch.ops.advice.first.default, torch.ops.advice.second.default):
            # One that takes nothing, so that the fixture cleans up after the snippet too.
            register_converter(op, relu_converter, capability_validator=lambda node, settings: False)
        exec(code, {"body": relu_converter})


@pytest.mark.parametrize(
    "steps, title, engines",
    [
        ((first, second, first), "Convert advice.first", (4, 2)),
        ((lambda x: second(first(x)),), "Convert advice.first, convert advice.second", (2, 1)),
    ],
)
def test_pasting_the_converter(steps, title, engines, register_converter):
    model = Between(*steps)
    plan = planned(model)
    best = advise(plan).suggestions[0]
    assert (best.title, len(plan.engines), best.outcome.engines) == (title, *engines)
    paste(snippet(plan, best.fixes), register_converter)
    assert outcome_of(planned(model)) == best.outcome


def test_replacing_a_converter_that_fails(register_converter):
    with host.session():
        register_converter(torch.ops.advice.first.default, lambda *args: 1 / 0)
    model = Between(first)
    plan = planned(model)
    assert plan.recovered and "ZeroDivisionError" in plan.explain("advice.first")
    (best,) = advise(plan).suggestions
    paste(snippet(plan, best.fixes), register_converter)
    assert outcome_of(planned(model)) == best.outcome and best.outcome.engines == 1


SETTINGS = {
    "forced op": (Between(torch.exp, first), {"torch_executed_ops": ["aten.exp"]}, True),
    "forced module": (Between(nn.Linear(8, 8)), {"torch_executed_modules": ["parts.0"]}, True),
    "decomposed op": (Between(nn.SiLU(), nn.Hardswish()), {"torch_executed_ops": ["aten.hardswish"]}, False),
    "healable op": (Between(lambda x: x.cummax(0)[0]), {"torch_executed_ops": ["aten.cummax"]}, False),
    "float64": (Between(in_float64), {}, False),
}


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("case", SETTINGS)
def test_pasting_the_setting(case, fast):
    model, settings, certain = SETTINGS[case]
    settings = {**settings, "use_fast_partitioner": fast}
    plan = planned(model, **settings)
    best = next(s for s in advise(plan).suggestions if not any(fix.code for fix in s.fixes))
    assert (not best.outcome.doubt) == certain

    class Pasted:
        compile = staticmethod(lambda model, args, **new: planned(model, **settings | new))

    real = outcome_of(eval(snippet(plan, best.fixes), {"trtsplit": Pasted, "model": model, "args": None}))
    assert best.outcome.engines == real.engines == len(plan.engines) - 1
    assert best.outcome[:5] == real[:5] or not certain


def test_with_the_model_at_hand_an_estimate_becomes_the_real_result():
    model, asked = Between(in_float64), []

    def replan(settings):
        asked.append(dict(settings))
        return planned(model, **settings)

    (best,) = advise(planned(model), replan).suggestions
    assert asked == [{"truncate_double": True}]
    assert best.outcome == outcome_of(planned(model, truncate_double=True))


def test_advice_to_free_an_op_whose_converter_fails_has_a_caveat_or_is_withdrawn(register_converter):
    with host.session():
        register_converter(torch.ops.advice.first.default, lambda *args: 1 / 0)
    model = Between(first)
    plan = planned(model, torch_executed_ops=["advice.first"])
    assert "converters work" in advise(plan).suggestions[0].outcome.caveat
    assert not advise(plan, lambda settings: planned(model, **settings)).suggestions


@pytest.mark.parametrize("start", [1, 5])
def test_the_sweep_where_the_block_size_decides_whether_a_rewrite_is_kept(start):
    model = Between(lambda x: second(first(x).cummax(0)[0]))
    plan = planned(model, min_block_size=start)
    assert bool(plan.healed) == (start == 1)
    for sizes, predicted in advise(plan).sweep:
        real = outcome_of(planned(model, min_block_size=sizes[-1]))
        assert predicted.engines == real.engines
        assert predicted.doubt or predicted[:4] == real[:4]


@pytest.mark.parametrize(
    "before, after, title",
    [
        (
            lambda x: x.to(torch.int16).neg().float(),
            lambda x: x.int().neg().float(),
            "Stop computing in int16",
        ),
        (lambda x: x + torch.rand_like(x), lambda x: x + 1, "Take out the random op aten.rand"),
    ],
)
def test_changing_the_line_that_the_advice_names(before, after, title):
    plan = planned(Between(before), heal=False)
    best = advise(plan).suggestions[0]
    assert best.title.startswith(title) and best.outcome.doubt and not settings_for(plan, best.fixes)
    assert "test_following_advice.py:" in snippet(plan, best.fixes)
    assert (len(plan.engines), best.outcome.engines) == (2, len(planned(Between(after)).engines))


@pytest.mark.parametrize("name", CASES)
def test_every_setting_advised_for_a_hard_case(name):
    model, args, dynamic, forced, block = CASES[name]()
    raw = isinstance(model, torch.fx.GraphModule)
    program = model if raw else torch.export.export(model, args, dynamic_shapes=dynamic)

    def plan_with(**settings):
        settings = {"torch_executed_ops": forced, "min_block_size": block, **settings}
        if raw:
            return trtsplit.partition(program, **settings)[1]
        return trtsplit.compile(program, dryrun=True, progress=False, **settings).plan

    plan = plan_with()
    assert WhatIf(plan).outcome([]) == outcome_of(plan)
    for fixes, predicted in advise(plan).suggestions:
        if not any(fix.code for fix in fixes):
            real = plan_with(**settings_for(plan, fixes))
            assert len(real.engines) == predicted.engines or (real.recovered and predicted.untested)
    page = plan.to_html()
    for node in plan.fallbacks:
        assert node.reason.text in plan.explain(node.name)
    assert ("Left in PyTorch" in page) == bool(plan.fallbacks)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["speech", "mixtral", "detr", "nasnet", "llama80", "swin_t", "mamba"])
def test_every_setting_advised_for_a_real_model(name):
    from benchmarks.models import FORCED, NATURAL

    build, ops = FORCED[name] if name in FORCED else (NATURAL[name], ())
    program = torch.export.export(*build())

    def plan_with(**settings):
        settings = {"torch_executed_ops": ops, **settings}
        return trtsplit.compile(program, dryrun=True, progress=False, **settings).plan

    plan = plan_with()
    advice = advise(plan)
    tries = [({"min_block_size": sizes[-1]}, then) for sizes, then in advice.sweep]
    tries += [(settings_for(plan, f), then) for f, then in advice.suggestions if not any(x.code for x in f)]
    assert [len(plan_with(**settings).engines) for settings, _ in tries] == [t.engines for _, t in tries]
