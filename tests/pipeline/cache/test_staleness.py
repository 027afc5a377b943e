"""What must change a key, and what mustn't reach the folded constants."""

import argparse
import collections
import contextvars
import dataclasses
import fractions
import functools
import logging
import sys
import threading
import types

import numpy as np
import pytest
import torch

import trtsplit
from tests.cases import rnd
from tests.converters.lowering.lowered import Net
from tests.networks import through_networks
from tests.support import assert_same
from trtsplit.converters.engines.fingerprints import function_text
from trtsplit.converters.layers.table import is_built_in
from trtsplit.converters.torch_trt import internals

X = (rnd(4, 4),)
aten = torch.ops.aten


def holding(item):
    return lambda x: item.scale(x)


def module(value):
    made = types.ModuleType("helpers")
    made.scale = lambda x: x * value
    return made


class Scaler:
    def __init__(self, value):
        self.value = value

    def __call__(self, x):
        return x * self.value


class Slotted:
    __slots__ = ("_k",)

    def __init__(self, k):
        self._k = k

    @property
    def scale(self):
        return self._k


@dataclasses.dataclass
class Config:
    k: object
    lock: object = dataclasses.field(default_factory=threading.Lock)
    log: object = logging.getLogger("config")


def with_attribute(owner, value):
    owner.k = value
    return owner


def through_a_helper(item):
    def helper(given):
        return given.k

    return lambda x: helper(item)


def nested(value, depth):
    return value if depth == 0 else holding([nested(value, depth - 1)])


def around_stock(value):
    stock = internals.converters_for(aten.sin.default)[-1].converter_implementation
    return functools.wraps(stock)(lambda *args: (stock(*args), value))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: holding(np.full(3, n)),
        lambda n: holding([n] * 2000),
        lambda n: holding({n, "a"}),
        lambda n: holding((torch.sin, torch.cos)[n]),
        lambda n: holding((aten.sin.default, aten.cos.default)[n]),
        lambda n: holding(types.SimpleNamespace(scale=n)),
        lambda n: holding(module(n)),
        lambda n: Scaler(n).__call__,
        Scaler,
        around_stock,
        lambda n: holding(argparse.Namespace(scale=n)),
        lambda n: holding(Slotted(n)),
        lambda n: holding(Config(n)),
        lambda n: holding(collections.deque([n])),
        lambda n: holding(collections.defaultdict(int, a=n)),
        lambda n: holding(types.MappingProxyType({"a": n})),
        lambda n: holding({"a": n}.get),
        lambda n: holding(fractions.Fraction(n, 3)),
        lambda n: holding(internals.trt.Permutation([n, 1 - n])),
        lambda n: holding(functools.cache(lambda: n)),
        lambda n: holding(functools.partial(max, n)),
        lambda n: holding(torch.no_grad()(lambda: n)),
        lambda n: holding(with_attribute(torch.nn.Module(), n)),
        lambda n: holding(with_attribute(lambda: 0, n)),
        lambda n: through_a_helper(with_attribute(types.ModuleType("settings"), n)),
        lambda n: through_a_helper(type("Settings", (), {"k": n})),
        lambda n: nested(n, 12),
    ],
)
def test_what_a_function_names_is_in_its_text(make):
    functions = [make(n) for n in (0, 0, 1)]
    first, same, other = map(function_text, functions)
    assert first == same != other


def test_a_module_that_a_function_imports_is_in_its_text(monkeypatch):
    def function():
        import their_settings

        return their_settings.k

    assert function_text(function) != function_text(function)
    texts = []
    for n in (0, 0, 1):
        monkeypatch.setitem(sys.modules, "their_settings", with_attribute(types.ModuleType("theirs"), n))
        texts.append(function_text(function))
    assert texts[0] == texts[1] != texts[2]


def test_what_cannot_be_read_never_gives_the_same_text():
    function = holding(contextvars.ContextVar("scale"))
    assert function_text(function) != function_text(function)


def test_a_wrapper_of_a_stock_converter_is_the_user_s():
    assert is_built_in(internals.converters_for(aten.sin.default)[-1])
    assert not is_built_in(types.SimpleNamespace(converter_implementation=around_stock(0)))


def test_a_weight_that_becomes_a_mask_is_checked(tmp_path):
    model, hits = Net(lambda m, x: x + m.bias, bias=rnd(4, 4)), []
    for value in (0.0, 1.0, -torch.inf, -torch.inf):
        model.bias[0, 0] = value
        compiled = trtsplit.compile(model, X, cache_dir=tmp_path, min_block_size=1, dryrun=True)
        hits.append("lower_seconds" not in compiled.stats)
    assert hits == [False, True, False, True]


def rotary(m, x):
    with torch.autocast("cpu", enabled=False):
        angles = m.rates[:, None] @ torch.arange(1001, 1005).float()[None]
        y = x @ m.w
    return x @ m.w, y + angles.sin()


def test_the_caller_s_autocast_is_applied_once(tmp_path):
    model = Net(rotary, rates=rnd(4), w=rnd(4, 4))
    with torch.autocast("cpu", torch.bfloat16):
        for is_warm in (False, True):
            compiled = trtsplit.compile(model, X, cache_dir=tmp_path, min_block_size=1, dryrun=True)
            assert ("lower_seconds" not in compiled.stats) == is_warm
            assert_same(compiled(*X), model(*X))
            assert_same(through_networks(compiled)(*X)[1], model(*X)[1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("shapes", [None, (({0: torch.export.Dim("rows", max=9)},),)])
def test_validators_take_after_a_hit_what_they_took_before(tmp_path, shapes):
    model = Net(lambda m, x: (x + m.bias[0]).sort()[0], bias=rnd(4, 4))
    settings = {"dynamic_shapes": shapes, "min_block_size": 1, "dryrun": True}
    cold, warm = (trtsplit.compile(model, X, cache_dir=tmp_path, **settings) for _ in range(2))
    assert "lower_seconds" not in warm.stats and len(cold.plan.segments) == 1
    assert_same(through_networks(warm)(*X), model(*X))
