"""A seeded slice of the conformance run."""

import pytest
import torch

from benchmarks import conformance
from benchmarks.conformance_samples import Sample

pytest.importorskip("expecttest")


def faults(outcomes):
    return [f"{o.sample}: {o.detail}" for o in outcomes if o.verdict in ("wrong", "failed")]


@pytest.mark.parametrize("parts", [100, pytest.param(8, marks=pytest.mark.slow)])
def test_no_network_is_wrong(parts):
    with torch.random.fork_rng():
        outcomes = list(conformance.run(conformance.collect(seed=1, part=(1, parts))))
    assert sum(o.verdict == "right" and not o.breaks for o in outcomes) > 10
    assert not faults(outcomes)


def test_it_finds_the_faults_of_stocks_converters():
    x = torch.tensor([2**24 + 1, 3])
    samples = [
        Sample("expm1", "float32", torch.expm1, (torch.tensor([1e-9]),), {}, scale=0.0),
        Sample("abs", "int64", torch.abs, (x,), {}),
        Sample(
            "index_put", "int64", torch.index_put, (x, [torch.tensor([-1])], x[:1]), {}
        ),  # undefined there
    ]
    with conformance.stock_alone():
        assert [o.verdict for o in conformance.check(samples, dryrun=True)] == ["wrong", "right", "wrong"]
    assert not faults(conformance.check(samples, dryrun=True))
