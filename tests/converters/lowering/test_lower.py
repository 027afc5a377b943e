"""Lowering as a whole: stored Plans, the passes that run, and Torch-TensorRT's own compile."""

import copy
import inspect
import json
import lzma
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.nn import functional as F

import trtsplit
from tests.converters.lowering.first_edition import IMAGE, MODELS, SEQUENCE, Convolutions, Encoder
from tests.converters.lowering.lowered import Net, lower, ops
from tests.support import assert_matches
from trtsplit.common.torch_export import quick_export
from trtsplit.converters.torch_trt import host, internals
from trtsplit.converters.torch_trt import lowering as stock

X = torch.randn(4, 4)
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="runs CPU models through Torch-TensorRT")


@pytest.mark.skipif(not internals.torch_tensorrt.__version__.startswith("2.14"), reason="planned with 2.14")
@pytest.mark.parametrize("name", MODELS)
def test_a_plan_of_the_first_release_still_applies(name):
    plans = json.loads(lzma.decompress(Path(__file__).with_name("first_edition.json.xz").read_bytes()))
    kind, x, dynamic, _ = MODELS[name]
    plan, model = trtsplit.Plan.from_json(plans[name]), kind().eval()
    compiled = trtsplit.compile(model, (x,), dynamic_shapes=dynamic, plan=plan, dryrun=True)
    assert compiled.plan.segments == plan.segments and plan.edition == 1 and plan.engines
    assert plan.healed or name != "healed"
    assert_matches(compiled, model, (x,))


def test_a_module_and_its_exported_program_are_traced_whole_to_the_same_names():
    def function(m, x):
        y = nn.functional.max_pool2d(nn.functional.conv2d(x, m.w, stride=2), 2, ceil_mode=True)
        return nn.functional.interpolate(y, scale_factor=1.5).flatten(2)

    model, args = Net(function, w=torch.ones(2, 2, 3, 3)), (torch.ones(1, 2, 16, 16),)
    shapes = (({2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO},),)
    programs = (way(model, args, dynamic_shapes=shapes) for way in (quick_export, torch.export.export))
    quick, plain = ([node.name for node in lower(p, splice=False).gm.graph.nodes] for p in programs)
    assert quick == plain


def test_a_pass_is_skipped_only_for_want_of_ops_that_it_names():
    checked = 0
    for lowering_pass in internals.post_lowering_passes():
        source = inspect.getsource(inspect.getmodule(lowering_pass))
        for op in stock.SOUGHT.get(lowering_pass.__name__, ()):
            assert op.__name__.partition(".")[0] in source
            checked += 1
    assert checked >= 10


@pytest.mark.parametrize("dynamic", [False, True])
def test_skipping_passes_changes_nothing(dynamic, monkeypatch):
    def function(m, x):
        y = F.max_pool2d(F.conv2d(F.pad(x, (1, 0, 1, 0)), m.w), 2)
        y[: x.shape[0] - 1] = F.rms_norm(y[1:], [5])
        return torch.cat([y, y])[: -x.shape[0]].var(1)

    model, x = Net(function, w=torch.randn(2, 2, 3, 3)), IMAGE.repeat(4, 1, 1, 1).sin()
    program = export(model, (x,), dynamic_shapes=(({0: Dim("n", min=3, max=9)},),) if dynamic else None)
    gm = lower(program).gm
    assert all("val" in node.meta for node in gm.graph.nodes if node.op != "output")
    assert_matches(gm, model, (x,), atol=1e-4, rtol=1e-4)
    monkeypatch.setattr(stock, "SOUGHT", {})
    assert ops(gm) == ops(lower(program).gm)


def test_an_alias_is_no_op_of_the_lowered_graph():
    program = export(Net(lambda m, x: torch.ops.aten.alias(x + 1).cos()), (X,))
    assert ops(lower(program).gm) == ops(lower(program, splice=False).gm) == ["add.Tensor", "cos.default"]


def stock_compile(model, x, **settings):
    with host.stand_ins():
        return internals.torch_tensorrt.compile(
            model, arg_inputs=[x], dryrun=True, min_block_size=1, **settings
        )


def all_ops(module):
    return Counter(
        op for m in module.modules() if hasattr(m, "graph") for op in ops(m) if re.match(r"\w+\.", op)
    )


@on_the_cpu
@pytest.mark.parametrize(("kind", "x"), [(Encoder, SEQUENCE), (Convolutions, IMAGE)])
def test_enabled_lowers_to_the_same_ops_without_tracing_the_whole_program(kind, x, monkeypatch):
    model = kind().eval()
    expected = all_ops(stock_compile(copy.deepcopy(model), x))
    monkeypatch.setattr(torch.export.ExportedProgram, "run_decompositions", None)
    with trtsplit.enabled(recover=False):
        compiled = stock_compile(model, x)
    assert_matches(compiled, model, (x,))
    found = all_ops(compiled)
    assert {*(found - expected), *(expected - found)} <= {"clone.default"}


@on_the_cpu
def test_enabled_returns_a_new_constant_at_each_call():
    class Model(nn.Module):
        def forward(self, x):
            return x.sin(), torch.zeros(3), torch.ones(2, 2).t()

    with trtsplit.enabled():
        compiled = stock_compile(Model(), X)
    for result in compiled(X):
        result.add_(5)
    assert_matches(compiled, Model(), (X,))


def test_the_registry_is_checked_again_when_an_op_is_added(monkeypatch):
    registry = internals.REGISTRY
    with internals.registry_settings(registry.compilation_settings):
        assert torch.ops.aten.relu.default in registry
        monkeypatch.setitem(registry.registries[0], "mine", "not a converter")
        with pytest.raises(AssertionError):
            registry.get_unvalidated(torch.ops.aten.relu.default)


@pytest.mark.slow
def test_a_compile_does_not_import_inductors_lowering_and_stock_still_can():
    code = """
import sys, torch, trtsplit
from trtsplit.converters.torch_trt import host
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.MaxPool2d(2)).eval()
x = torch.randn(1, 3, 9, 9)
trtsplit.compile(model, (x,), min_block_size=1, dryrun=True)
assert not {"torch._inductor.lowering", "torch._inductor.fx_passes.reinplace"} & sys.modules.keys()
with host.session() as stock:
    stock.dynamo.lowering.post_lowering(torch.export.export(model, (x,)).run_decompositions().module())
assert torch._inductor.fx_passes.reinplace.__file__
"""
    subprocess.run([sys.executable, "-c", code], check=True)
