"""Splicing gives what a trace of the whole program gives, and eager's values."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.export import Dim, export

from tests.converters.lowering.lowered import Net, lower, ops, plan_of
from tests.converters.lowering.random_programs import Program
from tests.support import assert_matches, assert_same
from trtsplit.converters.lowering.shielding import effectful
from trtsplit.errors import ModelError

X = torch.randn(3, 4, 4)
VIEWS = ("slice.", "select.", "permute.", "unsqueeze.", "_reshape_copy.", "diagonal.", "split", "copy.")


def assert_like_eager(gm, model, args, **tolerance):
    """Twice, and with the same buffers afterwards."""
    eager = copy.deepcopy(model)
    for name, buffer in list(gm.named_buffers(recurse=False)):
        setattr(gm, name, getattr(model, name, buffer).clone())
    for _ in range(2):
        assert_matches(gm, eager, args, **tolerance)
    for name, buffer in eager.named_buffers():
        assert_same(getattr(gm, name, buffer), buffer, **tolerance)


def both(model, args, dynamic=None, **how):
    with torch.no_grad():
        program = export(copy.deepcopy(model), copy.deepcopy(args), dynamic_shapes=dynamic)
    spliced, whole = lower(program, **how), lower(program, splice=False, **how)
    assert not spliced.traced_whole and whole.traced_whole and not spliced.skipped
    return spliced.gm, whole.gm


def work(gm):
    """The calls but for views and copies, of which a write may leave more or fewer. A write has its own source line."""
    return Counter(
        (op, *rest[:2], rest[-1]) for op, *rest in plan_of(gm).elements() if not op[5:].startswith(VIEWS)
    )


# These write through a transposed view, and torch's own trace then fails on a view of the same memory.
NO_REFERENCE = (43, 145)


@pytest.mark.parametrize("seed", NO_REFERENCE)
def test_random_programs_that_only_splicing_lowers(seed, tmp_path):
    model = Program(seed, True, tmp_path)
    with torch.no_grad():
        program = export(copy.deepcopy(model), (X.clone(), X * 2))
    assert_like_eager(lower(program).gm, model, (X.clone(), X * 2), atol=1e-4, rtol=1e-4)
    with pytest.raises(ModelError, match="Cannot view a tensor"):
        lower(program, splice=False)


@pytest.mark.parametrize(
    "seed",
    [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 200) if n not in NO_REFERENCE)],
)
def test_random_programs(seed, tmp_path):
    writes, dynamic = seed % 4 > 0, ({0: Dim("n", min=2, max=16)},) * 2 if seed % 7 == 0 else None
    model = Program(seed, writes, tmp_path)
    spliced, whole = both(model, (X, X * 2), dynamic)
    for n in (3, 5) if dynamic else (3,):
        args = tuple(torch.randn(2, n, 4, 4, generator=torch.Generator().manual_seed(seed)).unbind())
        assert_like_eager(spliced, model, tuple(x.clone() for x in args), atol=1e-4, rtol=1e-4)
    compared = work if writes else plan_of
    assert compared(spliced) == compared(whole), model.text


def test_equal_calls_are_traced_once(monkeypatch):
    from trtsplit.common.torch_tracing import Tracer

    traces, trace = [], Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda *args: traces.append(1) or trace(*args))
    model = nn.Sequential(*(layer for _ in range(10) for layer in (nn.Linear(4, 4), nn.ReLU(inplace=True))))
    gm = lower(export(model, (X,))).gm
    assert len(traces) == 2
    assert_matches(gm, model, (X,))
    values = [node.meta["val"] for node in gm.graph.nodes if node.op == "call_function"]
    assert len({value.untyped_storage()._cdata for value in values}) == len(values)


def test_equal_literals_of_other_types_are_other_calls():
    model = Net(lambda m, x: (x + 1, x + 1.0, x + True, 1 / (x * 0.0), 1 / (x * -0.0)))
    x = torch.tensor([1, 2])
    assert_matches(lower(export(model, (x,))).gm, model, (x,))


def cached(m, x, at):
    m.keys.index_copy_(1, at, x)
    m.values[:, at] = x
    m.ring[:, 1:3] = x
    m.last.copy_(x * 2)
    m.length.add_(2)
    return m.keys + m.values + m.ring


def test_writes_to_a_cache_have_the_same_form():
    caches = {name: torch.zeros(3, 6, 4) for name in ("keys", "values", "ring")}
    model = Net(cached, **caches, last=torch.zeros(3, 2, 4), length=torch.tensor(0))
    args = (X[:, :2].clone(), torch.tensor([4, 1]))
    spliced, whole = both(model, args)

    def writes(gm):
        return [(node.target, node.args[0].target) for node in effectful(gm)]

    assert writes(spliced) == writes(whole) and len(writes(whole)) == 5
    assert_like_eager(spliced, model, args)


def shifted(m, x):
    m.older.copy_(m.newer)
    m.newer.add_(x)
    return x + 1


def returned(m, x):
    y = x * 2
    m.newer.copy_(y)
    return y


def test_a_buffer_that_is_copied_and_then_written_gives_its_old_value():
    model = Net(shifted, newer=X + 1, older=X + 2)
    assert_like_eager(both(model, (X,))[0], model, (X,))


def test_a_result_that_was_also_stored_survives_the_next_call():
    gm = both(Net(returned, newer=X.clone()), (X,))[0]
    first = gm(X)
    gm(X + 1)
    assert_same(first, X * 2)


def in_modes(m, x):
    with torch.set_grad_enabled(not torch.is_grad_enabled()):
        y = x.sin()
        with torch.autocast("cpu", torch.bfloat16):
            z = y @ m.w
            with torch.autocast("cpu", enabled=False):
                y = y @ m.w
    return y, z


def test_grad_and_autocast_regions_are_inlined():
    model = Net(in_modes, w=torch.randn(4, 4))
    spliced, whole = both(model, (X,))
    assert_matches(spliced, model, (X,))
    assert Counter(ops(spliced)) == Counter(ops(whole))


def test_batch_norm_in_training_updates_its_statistics():
    model = nn.BatchNorm1d(4).train()
    assert_like_eager(both(model, (X,))[0], model, (X,))


@pytest.mark.parametrize("inplace", [False, True])
def test_a_write_reaches_through_dropout_that_is_off(inplace):
    def function(m, x):
        y = x + 1
        row = y[0]
        z = nn.functional.dropout(y.flatten(1), 0.5, False, inplace)
        z += 2
        return row * 1, z

    lowered = lower(export(Net(function), (X,)))
    assert not lowered.traced_whole
    assert_matches(lowered.gm, Net(function), (X,))


def test_an_unread_draw_is_kept():
    model = Net(lambda m, x: (torch.rand(5), x.clone().normal_(), x + torch.rand(4))[2])
    assert_matches(both(model, (X,))[0], model, (X,))


def test_forced_ops_are_known_by_their_source():
    model = Net(lambda m, x: nn.functional.hardswish(x.flatten(1)).relu_())
    forced = ["aten.hardswish", "aten.flatten", "aten.relu_"]
    plans = [plan_of(gm, torch_executed_ops=forced) for gm in both(model, (X,), forced=forced)]
    assert plans[0] == plans[1] and all("forced_op" in entry[-1] for entry in plans[0])


def test_arguments_keep_their_structure():
    class Model(nn.Module):
        def forward(self, pair, n, *, scale, absent=None):
            return {"sum": pair[0] + pair[1] * scale, "n": n + 1, "size": pair[0].shape[0] * 2, "none": None}

    sizes = {"pair": [{0: Dim("n", max=9)}] * 2, "n": Dim.DYNAMIC, "scale": None, "absent": None}
    program = export(Model(), ([X, X + 1], 3), {"scale": 0.5, "absent": None}, dynamic_shapes=sizes)
    lowered = lower(program)
    assert not lowered.traced_whole
    assert_matches(lowered.gm, Model(), ([X[:2], X[1:]], 7), {"scale": 0.5, "absent": None})


@pytest.mark.parametrize(
    "function",
    [lambda m, x: x[x > 0], lambda m, x: (x + 1).unsqueeze_(0), lambda m, x: x.cfloat().conj().imag + 1],
)
def test_other_programs_are_traced_whole(function):
    lowered = lower(export(Net(function), (X,)))
    assert lowered.traced_whole
    assert_matches(lowered.gm, Net(function), (X,))


def test_a_write_to_shared_memory_is_refused():
    memory = torch.zeros(6)
    model = Net(lambda m, x: m.a.add_(1) + m.b + x, a=memory[:4], b=memory[2:])
    with pytest.raises(ModelError, match="shares memory"):
        lower(export(model, (X,)))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_sweep(dynamic):
    from benchmarks.sweep import TEXT, sample

    for name, build in sample().items():
        if not dynamic or name in TEXT.split():
            model, args = build()
            program = export(model, args, dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},) if dynamic else None)
            spliced = lower(program)
            if spliced.traced_whole:
                assert "depends on data" in spliced.traced_whole, name
                continue
            whole = lower(program, splice=False)
            assert_matches(spliced.gm, whole.gm, args, atol=1e-4, rtol=1e-4)
            assert work(spliced.gm) == work(whole.gm), name
            lines = {entry[3] for entry in plan_of(whole.gm)}
            if name == "phimoe":  # the whole trace gives some of its nodes a line of generated code
                lines = {line for line in lines if "<eval_with_key>" not in str(line)}
            assert {entry[3] for entry in plan_of(spliced.gm)} == lines, name
