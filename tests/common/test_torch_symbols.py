"""Fails when the private API behind cached shapes, or behind the torch.compile backend, changes."""

import torch

from trtsplit.common import torch_dynamo, torch_symbols
from trtsplit.common import torch_private as private


def test_sizes_and_tensors_are_made_with_their_ranges():
    fakes = torch_symbols.Fakes()
    facts = {"integer": True, "positive": True}
    known, unknown = fakes.symbol("s3", facts, 2, 9, 5), fakes.symbol("u1", facts, 1, None, None)
    half = fakes.size("SymInt", torch_symbols.FUNCTIONS["FloorDiv"](known, 2), 2)
    rows = fakes.size("SymInt", unknown, None)
    tensor = fakes.tensor(torch.half, torch.device("cpu"), [rows, half], [half, 1], 0)
    assert [(private.bounds(size), private.hint(size)) for size in tensor.shape] == [
        ((1, None), None),
        ((1, 4), 2),
    ]
    assert "s3" in torch_symbols.shape_facts(tensor.fake_mode)
    assert fakes.tensor(torch.half, torch.device("cpu"), [2], [1], 3).storage_offset() == 3


def test_a_module_s_tensors_are_told_from_arguments():
    seen = []

    def backend(gm, inputs):
        seen.extend(map(torch_dynamo.is_module_state, gm.graph.find_nodes(op="placeholder")))
        return gm

    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).eval()
    torch.compile(lambda x: model(x), backend=backend)(torch.ones(3, 2))
    assert sorted(seen) == [False, True, True, True, True]
