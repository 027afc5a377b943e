"""The latency benchmark."""

import pytest
import torch

from benchmarks import latency


@pytest.mark.skipif(torch.cuda.is_available(), reason="for a host without a GPU")
def test_it_refuses_to_run_without_a_gpu(capsys):
    assert latency.main([]) == 1
    printed = capsys.readouterr()
    assert "needs a GPU" in printed.err and not printed.out


def test_a_row_shows_a_failure_as_one():
    assert latency.row("m", 4, [(3, 5, 1e-3), (2, 1, 0)])[1:6] == ["4.00", "3.00", "2.00", "1.50x", "5, 1"]
    assert latency.row("m", 4, [None, (2, 1, 0)])[2:6] == ["failed", "2.00", "", "-, 1"]
    assert latency.error((torch.tensor([1.0, 3.0]),), (torch.tensor([1.0, 4.0]),)) == 0.25


@pytest.mark.gpu
def test_it_runs_engines():
    with torch.no_grad():
        eager, (_, (milliseconds, engines, error)) = latency.measure("speech", False, False, 3)
    assert eager > 0 and milliseconds > 0 and engines > 0 and error < 0.05
