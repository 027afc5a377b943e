import contextlib
import os

import pytest
import torch


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="runs engines, which needs CUDA"))
        if item.get_closest_marker("slow") and "slow" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="a whole real model: run with -m slow"))


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def warnings_logged(caplog):
    """A function that gives trtsplit's warnings so far."""
    return lambda: [
        r.getMessage() for r in caplog.records if r.name == "trtsplit" and r.levelname == "WARNING"
    ]


@pytest.fixture
def register_converter():
    """Registers real converters as a user would, and takes them out again after the test."""
    from trtsplit.converters.torch_trt import internals

    registry, before = internals.REGISTRY.registries[0], {}

    def register(op, converter, **options):
        from torch_tensorrt.dynamo.conversion import ConverterPriority, dynamo_tensorrt_converter

        before.setdefault(op, list(registry.get(op, ())))
        dynamo_tensorrt_converter(op, priority=ConverterPriority.HIGH, **options)(converter)

    yield register
    for op, converters in before.items():
        with contextlib.suppress(KeyError):
            del registry[op]
        if converters:
            registry[op] = converters
