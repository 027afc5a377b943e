"""Turns a table of cases into a test of their networks, and its twin on a GPU.

CASES = {"ratio": Case(lambda a, b: a / b, (ints, ints)), ...}
test_network, test_engine = case_tests(CASES)
"""

import copy
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import trtsplit
from tests.support import assert_same


class Case(NamedTuple):
    fn: Any  # a function or a module
    args: tuple
    dynamic: Any = None  # for each argument, its entry of ``dynamic_shapes``
    others: tuple = ()  # more argument tuples to call it with
    tolerance: Any = None  # keywords of ``assert_close``
    settings: Any = None  # keywords of ``compile``


class Fn(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


def check(case, device="cpu"):
    """Build the case wholly into engines, with no recovery, and compare with eager. Returns the model."""
    from tests.networks import through_networks

    def moved(args):
        return pytree.tree_map_only(torch.Tensor, lambda t: t.to(device, copy=True), args)

    model = Fn(copy.deepcopy(case.fn)).eval().to(device)
    settings = {"min_block_size": 1, "pass_through_build_failures": True, "cache_dir": None}
    settings["check_values"] = False  # or healing could hide a wrong converter
    dynamic = case.dynamic and {"args": tuple(case.dynamic)}
    compiled = trtsplit.compile(
        model, moved(case.args), dynamic_shapes=dynamic, **settings | (case.settings or {})
    )
    assert compiled.plan.engines and not compiled.plan.fallbacks, compiled.plan.fallbacks
    # With no fallback_backend, a compiled model either runs its engines or raises.
    run = compiled if device == "cuda" else through_networks(compiled)
    for args in (case.args, *case.others):
        with torch.no_grad():
            assert_same(run(*moved(args)), model(*moved(args)), **case.tolerance or {})
    return compiled


def case_tests(cases):
    @pytest.mark.parametrize("name", cases)
    def test_network(name):
        check(cases[name])

    @pytest.mark.gpu
    @pytest.mark.parametrize("name", cases)
    def test_engine(name):
        check(cases[name], "cuda")

    return test_network, test_engine
