"""Which sizes a compiled model takes, and that each of its engines takes them too."""

import itertools
import random
from dataclasses import replace

import pytest
import sympy
import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental import _config
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod

import trtsplit
from tests.cases import Fn, Fn2, rnd
from tests.models import Stack, dry
from tests.networks import on_networks_and_engines
from tests.runtime.boundaries import BOUNDARIES, SETTINGS
from tests.runtime.support import assert_close, saved_and_loaded, through_stored, with_profiles
from trtsplit.converters.spans import Choice, extremes
from trtsplit.partitioners.plan import Plan


def rows(compiled, engine=-1):
    name = compiled.plan.engines[engine].name
    return [(p.least[0], p.optimal[0], p.most[0]) for p in compiled.plan.profiles if p.segment == name]


def boundary(name):
    model, args, shapes, _ = BOUNDARIES[name]()
    return trtsplit.compile(model, args, dynamic_shapes=shapes, dryrun=True, **SETTINGS)


def test_profiles_reach_the_true_extremes():
    assert rows(boundary("difference_of_sizes")) == [(16, 32, 62)]
    assert rows(boundary("one_detection"))[-1] == (0, 100, 100)
    assert boundary("empty_past").plan.profiles[0].least == (1, 0, 8)


def test_an_engine_that_an_empty_batch_leaves_idle_is_the_usual_engine():
    model, args, shapes, _ = BOUNDARIES["empty_batch"]()
    compiled = trtsplit.compile(model, args, dynamic_shapes=shapes, **SETTINGS)
    assert {p.least[0] for p in compiled.plan.profiles} == {1}
    assert not any(engine.padded for engine in compiled._parts.engines.values())


def test_extremes_are_those_found_by_trying_every_value():
    a, b = sympy.symbols("a b", integer=True, nonnegative=True)
    generator = random.Random(0)

    def expression(depth):
        if not depth:
            return generator.choice([a, b])
        x, y, n = expression(depth - 1), expression(generator.randrange(depth)), generator.randint(2, 7)
        return generator.choice(
            [x + y, abs(x - y), x * y, FloorDiv(x, n), Mod(x, n), Min(x, y), Max(x - y, n)]
        )

    for _ in range(25):
        size, ends = (
            expression(2),
            [(low := generator.randint(0, 5), low + generator.randint(0, 6)) for _ in "ab"],
        )
        points = itertools.product(*(range(low, high + 1) for low, high in ends))
        values = [int(size.subs({a: i, b: j})) for i, j in points]
        assert extremes(size, tuple(zip((a, b), ends))) == (min(values), max(values)), size
    assert extremes(a - FloorDiv(a, 2), ((a, (1, 4096)),)) == (1, 2048)


STEPS = [
    lambda x, y: x[y.shape[0] :],
    lambda x, y: x[1:],
    lambda x, y: x[::3],
    lambda x, y: torch.cat([x, y]),
    lambda x, y: nn.functional.pad(x, (0, 0, 0, -x.shape[0] % 8)),
    lambda x, y: (x[:, None] + y[None]).flatten(0, 1),
    lambda x, y: x[: x.shape[0] // 2],
    lambda x, y: x.sum(0).expand(x.shape[0] + 2 * y.shape[0], 2),
]


@pytest.mark.parametrize("seed", range(6))
def test_every_accepted_call_fits_every_engine(seed):
    generator = random.Random(seed)
    steps = generator.choices(STEPS, k=3)

    def f(x, y):
        for step in steps:
            x = step(x.sin(), y).tanh()
        return x.cos()

    shapes = ({0: Dim.DYNAMIC(min=12, max=generator.randint(24, 30))}, {0: Dim.DYNAMIC(max=5)})
    compiled = dry(Fn2(f), (rnd(23, 2), rnd(3, 2)), dynamic_shapes=shapes, **SETTINGS)
    plan, accepted, seen = compiled.plan, 0, []
    for segment in plan.engines:
        getattr(compiled._parts.split, segment.name).register_forward_pre_hook(
            lambda _, inputs, segment=segment: seen.append((segment.name, dict(zip(segment.inputs, inputs))))
        )
    for n, m in itertools.product(range(10, 32), range(7)):
        try:
            compiled._parts.signature.flatten(call := (rnd(n, 2), rnd(m, 2)), {})
        except trtsplit.ModelError:
            continue
        accepted += 1
        assert_close(compiled._parts.split(*call), f(*call))
    assert accepted > 10 and len(seen) == accepted * len(plan.engines) and plan.profiles
    for (name, inputs), profile in itertools.product(seen, plan.profiles):
        if profile.segment == name:
            value = inputs[profile.input]
            shape = value.shape if torch.is_tensor(value) else (value,)
            assert all(a <= b <= c for a, b, c in zip(profile.least, shape, profile.most)), (profile, shape)


@pytest.mark.parametrize(
    ("dim", "least", "most"),
    [
        (Dim("n", min=0, max=9), 0, 9),
        (Dim("n", min=1, max=9), 1, 9),
        (Dim("n", min=2, max=9), 2, 9),
        (Dim("n", min=1, max=9) + 1, 2, 10),
        (2 * Dim("n", min=0, max=9), 0, 18),
        (Dim.AUTO, 1, 4096),
    ],
)
def test_declared_ranges_are_kept(dim, least, most):
    compiled = dry(Fn(torch.sin), dynamic_shapes=({0: dim},))
    for n in (least, most):
        assert compiled(rnd(n, 4)).shape == (n, 4)
    for n in {max(least - 1, 0), most + 1} - {least}:
        with pytest.raises(trtsplit.ModelError, match=rf"{least}\.\.{most}"):
            compiled(rnd(n, 4))


@on_networks_and_engines
def test_a_size_oblivious_program_keeps_its_range(through):
    model = Stack(1)
    with _config.patch(backed_size_oblivious=True):
        program = torch.export.export(model, (rnd(1, 4),), dynamic_shapes=({0: Dim("n", min=1, max=64)},))
    for _ in range(2):  # the first compile must leave the program as it was
        run = through(dry(program, None))
        assert rows(run) == [(1, 1, 64)] and not _config.backed_size_oblivious
    for n in (1, 2, 64):
        assert_close(run(rnd(n, 4)), model(rnd(n, 4)))


class Stepper(nn.Module):
    """Reads its state only for a single step, and that state starts as zeros."""

    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.zeros(4))

    def forward(self, x):
        y = (x + self.state).sin() if x.shape[0] == 1 else x.sin()
        self.state.copy_(y[-1])
        return y


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (Fn(lambda x: x * 2 if x.shape[0] == 1 else x * 3), "branches on it at test_profiles.py"),
        (Fn(lambda x: x.sin() if x.shape[0] > 1 else x[0].sin()), "branches on it"),
        (Fn(lambda x: x.squeeze().sin()), r"aten.squeeze gives the shape \[4\]"),
        (Fn(lambda x: x.squeeze(0).sum(0)), "aten.squeeze.dim gives"),
        (Fn(lambda x: x[:2].sin()), r"gives the shape \[1, 4\]"),
        (Stepper(), "branches on it"),
    ],
)
def test_size_1_is_refused_where_export_assumed_another_result(model, why, warnings_logged):
    compiled = dry(model, (torch.zeros(4, 4),), dynamic_shapes=({0: Dim("n", min=1, max=9)},))
    assert sum("dimension 0 of x can't be 1" in text for text in warnings_logged()) == 1
    assert not any(buffer.any() for buffer in model.buffers())
    with pytest.raises(trtsplit.ModelError, match=why):
        compiled(rnd(1, 4))
    assert_close(compiled(rnd(2, 4)), model(rnd(2, 4)))


def test_the_reason_is_saved_and_an_exported_program_is_checked_too(tmp_path):
    shapes = ({0: Dim("n", min=1, max=9)},)
    program = torch.export.export(Fn(lambda x: x.squeeze().sin()), (rnd(4, 4),), dynamic_shapes=shapes)
    with pytest.raises(trtsplit.ModelError, match="squeeze"):
        saved_and_loaded(dry(program, None, dryrun=False), tmp_path)(rnd(1, 4))


@on_networks_and_engines
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.sum(0) if x.shape[0] > 1 else x[0],
        lambda x: x.sin().squeeze(0).sum(-1).sum(),
        lambda x: x[0].sin(),
        lambda x: x[:1].sin() + x[0],
    ],
)
def test_size_1_is_kept_where_the_results_agree(f, through, warnings_logged):
    run = through(dry(Fn(f), dynamic_shapes=({0: Dim("n", max=9)},)))
    assert_close(run(rnd(1, 4)), f(rnd(1, 4)))
    assert not warnings_logged() and run.plan.op_coverage == 1


def test_a_branch_on_two_sizes_together_and_one_on_emptiness():
    shapes = ({0: Dim("a", min=1, max=9), 1: Dim("b", min=1, max=9)},)
    compiled = dry(Fn(lambda x: x.sin() if x.numel() == 1 else x.cos()), (rnd(4, 3),), dynamic_shapes=shapes)
    with pytest.raises(trtsplit.ModelError, match="branches"):
        compiled(rnd(1, 1))
    compiled = dry(Fn(lambda x: x.sum(0) if x.shape[0] else x.new_ones(4)), dynamic_shapes=({0: Dim("n")},))
    with pytest.raises(trtsplit.ModelError, match="can't be 0: the model branches"):
        compiled(rnd(0, 4))


PREFILL_AND_DECODE = ((Choice(0, 0, 8, 32, 64),), (Choice(0, 0, 1, 1, 2),))


@on_networks_and_engines
def test_a_call_picks_a_profile_that_fits(through, tmp_path):
    model = Fn(lambda x: torch.cat([x, x]).sin().tanh().cos())
    compiled = with_profiles(model, (rnd(5, 4),), ({0: Dim("n", max=64)},), PREFILL_AND_DECODE, **SETTINGS)
    assert rows(compiled) == [(16, 64, 128), (2, 2, 4)]
    assert Plan.from_json(compiled.plan.to_json()).profiles == compiled.plan.profiles
    run = through_stored(through, saved_and_loaded(compiled, tmp_path), compiled)
    for n in (64, 1, 8, 2):
        assert_close(run(rnd(n, 4)), model(rnd(n, 4)))
    with pytest.raises(trtsplit.ModelError, match=r"No profile fits.*\(8\.\.64\) or \(1\.\.2\), not \(5,\)"):
        run(rnd(5, 4))


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (Choice(0, 1, 1, 2, 3), "dimension 1 of x, which isn't dynamic"),
        (Choice(0, 0, 1, 2, 65), "can be only 0 to 64"),
        (Choice(0, 0, optimal=70), "optimal size .* from 0 to 64, not 70"),
    ],
)
def test_a_profile_outside_the_exported_range_is_refused(choice, message):
    with pytest.raises(trtsplit.SettingsError, match=message):
        with_profiles(Fn(torch.sin), (rnd(5, 4),), ({0: Dim("n", max=64)},), ((choice,),), dryrun=True)


def test_a_plan_can_hold_the_range_of_a_negative_integer():
    plan = boundary("difference_of_sizes").plan
    plan = replace(plan, profiles=(plan.profiles[1]._replace(least=(-180,)),))
    assert Plan.from_json(plan.to_json()).profiles == plan.profiles
