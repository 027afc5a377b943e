"""The quick export gives the program that torch's own gives."""

import re
from collections import Counter

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor
from torch.export import Dim
from torch.utils._traceback import CapturedTraceback

from tests.converters.lowering.random_programs import Program
from trtsplit.common.torch_export import PATCHED, quick_export
from trtsplit.common.torch_fakes import Fakes
from trtsplit.pipeline.export import export

X = torch.randn(3, 4, 4)


def described(program):
    """Everything about a program. Nodes are known by position, since sizes may be numbered differently."""
    lines = [str(program.range_constraints), program._guards_code, str(program.call_spec)]
    lines += [
        [
            (s.kind, s.target)
            for s in (*program.graph_signature.input_specs, *program.graph_signature.output_specs)
        ]
    ]
    positions, memories = {}, {}

    def value(v):
        if not isinstance(v, FakeTensor):
            return str(v)
        memory = memories.setdefault(v.untyped_storage()._cdata, len(memories))
        return str((v.dtype, v.device, v.shape, v.stride(), v.storage_offset(), v.requires_grad, memory))

    for module in program.graph_module.modules():
        assert module.code
        for node in module.graph.nodes:
            positions[node] = f"%{len(positions)}"
            meta = {
                key: re.sub(r"key>.\d+", "", str(item))
                for key, item in node.meta.items()
                if key not in ("val", "from_node", "seq_nr")
            }
            arguments = torch.fx.map_arg((node.args, node.kwargs), positions.get)
            values = torch.fx.node.map_aggregate(node.meta.get("val"), value)
            lines.append((node.op, str(node.target), repr(arguments), values, meta))
    return lines


def assert_same_program(model, args, dynamic=None):
    quick, plain = (f(model, args, dynamic_shapes=dynamic) for f in (quick_export, torch.export.export))
    assert described(quick) == described(plain)
    return quick


class Twice(nn.Module):
    """The shortcuts act on a call that has been seen before."""

    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)

    def forward(self, x):
        return [self.function(self, x + 1) for _ in range(2)]


def counted_after_a_write(m, x):
    count = x.long().sum()
    before = count.item()
    count.view(1).add_(1)
    return x * before + count.item()


def in_modes(m, x):
    with torch.no_grad(), torch.autocast("cpu"):
        y = m.linear(x)
    return y + m.linear(x).relu_()


FUNCTIONS = {
    "write between two items": counted_after_a_write,
    "modes": in_modes,
    "size from data": lambda m, x: x[x > 0].cos().sum() + x.nonzero().shape[0],
    "constants": lambda m, x: x * (torch.tensor(2.0) + 1).item() + torch.tensor([1, 2, 3, 4]),
    "literals": lambda m, x: (x.long() + 1, x.long() + 1.0, x.bool() + True, x.bool() + 1),
    "cond": lambda m, x: torch.cond(x.sum() > 0, lambda x: x.sin() + 1, lambda x: x.cos() + 1, (x,)),
    "reshaped in place": lambda m, x: (x.unsqueeze_(0) + 1, x.transpose_(2, 3) + 1),
    "complex": lambda m, x: (x.cfloat().conj() * 2, x.cfloat().conj().imag, x.view(torch.int32)),
    "several results": lambda m, x: (*x.split(2, 1), *x.max(1), *torch.broadcast_tensors(x, x)),
    "vmap": lambda m, x: torch.vmap(torch.sin)(x),
    "channels last": lambda m, x: x[None].contiguous(memory_format=torch.channels_last).relu(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_unusual_calls(name):
    assert_same_program(Twice(FUNCTIONS[name]), (X,))


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 60))])
def test_random_programs(seed, tmp_path):
    program = Program(seed, False, tmp_path)
    model = Twice(lambda m, x: m.program(x, x * 2))
    model.program = program
    assert_same_program(model, (X,), ({0: Dim("n", min=2, max=9)},) if seed % 3 == 0 else None)


def test_the_shortcuts_are_taken_and_undone(monkeypatch):
    before = [getattr(*place) for place in PATCHED]
    model, counts = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))), Counter()

    def count(owner, name):
        usual = getattr(owner, name)
        patch.setattr(owner, name, lambda *a, **k: counts.update([name]) or usual(*a, **k))

    with monkeypatch.context() as patch:
        for owner, name in [*PATCHED, (CapturedTraceback, "summary")]:
            count(owner, name)
        program = quick_export(model, (X,))
    assert counts["proxy_call"] == 0 and counts["_cached_dispatch_impl"] < 10
    assert counts["recompile"] == 1 and counts["set_meta"] < 10 and counts["summary"] < 10
    assert counts["_free_unbacked_symbols_with_path"] == 0
    assert [getattr(*place) for place in PATCHED] == before
    torch.testing.assert_close(program.module()(X), model(X))


def test_a_failed_shortcut_falls_back_to_torchs_export(monkeypatch):
    monkeypatch.setattr(Fakes, "detached", None)
    model = Twice(in_modes)
    with pytest.raises(TypeError):
        quick_export(model, (X,))
    torch.testing.assert_close(export(model, (X,), None, None).module()(X), model(X))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_sweep(dynamic):
    from benchmarks.sweep import TEXT, sample

    for name, build in sample().items():
        if not dynamic or name in TEXT.split():
            assert_same_program(*build(), ({0: Dim.AUTO, 1: Dim.AUTO},) if dynamic else None)
