"""Fails when a private part of Torch-TensorRT that we rely on changes."""

import inspect
import logging
import sys

import pytest
import torch

import trtsplit
from tests.cases import Fn, rnd
from tests.support import lowered
from trtsplit.converters.torch_trt import host, internals
from trtsplit.converters.torch_trt.settings import BuildSettings
from trtsplit.converters.verdicts.support import TensorRTSupport


def mixed(x):
    y = torch.nn.functional.avg_pool2d(x, 2, ceil_mode=True) + torch.nn.functional.avg_pool2d(x, 2)
    return y.sort(-1)[0].cumsum(0).flip(1).to(torch.int32) & 3, y.lgamma(), x.clone()


@pytest.mark.parametrize("dynamic", [False, True])
def test_verdicts_agree_with_the_registry(dynamic):
    gm = lowered(Fn(mixed), (rnd(3, 2, 4, 4),), [{0: torch.export.Dim("b", max=8)}] if dynamic else None)
    with host.session():
        settings = internals.CompilationSettings()
        with internals.registry_settings(settings):
            support = TensorRTSupport(BuildSettings(settings, own_converters=False), gm.graph)
            calls = [node for node in gm.graph.nodes if node.op == "call_function"]
            ours = [support.node(node, "op") is None for node in calls]
            assert ours == [node in internals.REGISTRY for node in calls] and set(ours) == {True, False}


def test_the_patched_names_are_the_ones_that_torch_tensorrt_calls():
    compiler, refit, backend = (inspect.getsource(module) for module in internals.LOWERING_CALLERS)
    for source in (compiler, refit):
        assert "partitioning.fast_partition(" in source and "partitioning.global_partition(" in source
    assert all(" post_lowering(" in source for source in (compiler, refit, backend))
    assert " repair_input_aliasing(" in backend and internals.UNWRITTEN_BUFFERS_KEY in compiler
    assert "dynamo_compile(" in inspect.getsource(internals.COMPILE_NAMES[1][0])
    assert {internals.COMPLEX_PASS, *internals.UNWANTED_PASSES} <= set(internals.post_lowering_passes())


def test_an_engine_never_updates_its_input_in_place():
    from trtsplit.converters.engines.network import Network
    from trtsplit.converters.torch_trt.settings import build_settings

    model = Fn(lambda cache: cache.slice_scatter(cache[:, :, :1].sin(), 2, 3, 4) + cache)
    split = trtsplit.compile(model, (rnd(1, 2, 8, 4),), min_block_size=1, dryrun=True).split
    with host.session():
        settings = build_settings({})
        with internals.registry_settings(settings.trt):
            assert not Network(split._run_on_acc_0, settings).ctx.aliased_outputs
    assert internals.NO_ALIAS_KEY in inspect.getsource(
        internals._from("dynamo.conversion.impl.slice_scatter")
    )


def test_python_numbers_are_marked_where_the_converters_look_for_marks():
    from torch_tensorrt.dynamo.conversion._ConversionContext import ConversionContext

    with host.session():
        context = ConversionContext(None)
    internals.mark_scalar(context, "ratio", 0.5)
    internals.mark_scalar(context, "size", 3)
    marks = [getattr(context, name, None) for name in ("python_floats", "python_ints")]
    is_old = internals.torch_tensorrt.__version__.startswith("2.14")
    assert marks == ([None, None] if is_old else [{"ratio"}, {"size"}])


@pytest.mark.parametrize("level", [logging.DEBUG, logging.INFO])
def test_the_builders_verbose_lines_reach_torch_tensorrts_logger_only_if_wanted(level, caplog, monkeypatch):
    from torch_tensorrt.logging import TRT_LOGGER

    seen, usual = set(), type(TRT_LOGGER).log

    def log(logger, severity, message):
        seen.add(severity.name)
        usual(logger, severity, message)

    monkeypatch.setattr(type(TRT_LOGGER), "log", log)
    interval = sys.getswitchinterval()
    with caplog.at_level(level, internals.BUILD_LOG.name):
        trtsplit.compile(Fn(torch.sin), (rnd(2, 3),), min_block_size=1, check_values=False)
    assert "INFO" in seen and ("VERBOSE" in seen) == (level == logging.DEBUG)
    assert type(TRT_LOGGER).log is log and sys.getswitchinterval() == interval
