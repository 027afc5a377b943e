import math

import pytest
import torch
import torch.nn.functional as F

from tests.converters.healing.support import (
    accepts,
    assert_same,
    aten,
    build,
    export,
    lowered,
    stock_table,
    table,
    tensorrt,  # noqa: F401
)
from trtsplit.converters.lowering.decompositions import corrected

INF, NAN = math.inf, math.nan
ODD = torch.tensor(
    [[0.0, -200.0, 300.0, 1.0], [-INF, 1.0, -0.0, 2.0], [INF, 0.0, 1.0, -3.0], [NAN, 1.0, 2.0, 1e-3]]
)
X = torch.arange(12.0).reshape(3, 4) / 7 - 0.6
INDEX = torch.tensor([[0, 0, 2], [1, 1, 1], [3, 0, 3]])
DEAD_ROW = torch.tensor([[True, False, True], [False] * 3, [True] * 3])


def assign_last(x):
    x = x.clone()
    x[:, -1] = 5
    return x


def attend(x, **options):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, **options)


# Stock's table gets each of these wrong, or raises.
FAULTS = {
    "log_softmax": (lambda x: x.log_softmax(-1), ODD),
    "log_softmax_half": (lambda x: x.log_softmax(0), (X * 20).half()),
    "select_scatter_negative": (lambda x: torch.select_scatter(x, x[0] + 1, 0, -1), X),
    "assign_last": (assign_last, X),
    "var_of_one": (lambda x: x[:1].var(0), X),
    "var_large_correction": (lambda x: x.var(1, correction=7), X),
    "var_complex": (lambda x: torch.complex(x, x * x).var(1), X),
    "empty_strided_dtype": (lambda x: torch.empty_strided((3, 4), (1, 3), dtype=torch.int32).copy_(x * 9), X),
    "empty_strided_gaps": (lambda x: torch.empty_strided((3, 4), (9, 2)).copy_(x), X),
    "scatter_add_larger_source": (lambda x: x.scatter_add(1, INDEX, x), X),
    "scatter_mean": (lambda x: x.scatter_reduce(1, INDEX, x[:, :3], "mean"), X),
    "scatter_without_self": (lambda x: x.scatter_reduce(1, INDEX, x[:, :3], "amax", include_self=False), X),
    "masked_scatter_of_nothing": (lambda x: x.masked_scatter(x > 99, x[:0]), X),
    "attention_dead_row": (lambda x: attend(x, attn_mask=DEAD_ROW), X),
    "attention_overflow": (attend, (X * 400).half()),
}
# And these it gets right, so they must stay right.
SOUND = {
    "rsqrt": (torch.rsqrt, ODD),
    "rsqrt_of_integers": (torch.rsqrt, INDEX),
    "reciprocal": (torch.reciprocal, ODD),
    "silu": (F.silu, ODD),
    "silu_in_place": (lambda x: F.silu(x.clone(), inplace=True) + 1, ODD),
    "in_place": (lambda x: x.clone().add_(x, alpha=2).relu_().round_(decimals=1), ODD),
    "full_like": (lambda x: (torch.full_like(x, 2.7), torch.full_like(x, 2.7, dtype=torch.half)), INDEX),
    "log_softmax_to_float": (lambda x: x.log_softmax(0, dtype=torch.float32), X.bfloat16()),
    "log_softmax_of_a_scalar": (lambda x: x[0, 0].log_softmax(0), X),
    "log_softmax_of_nothing": (lambda x: x[:, :0].log_softmax(1), X),
    "select_scatter": (lambda x: torch.select_scatter(x, x[:, 0].long(), -1, 2), X),
    "var": (lambda x: (x.var(), x.std(1, correction=0.5), *torch.var_mean(x, 0, keepdim=True)), ODD),
    "var_half": (lambda x: x.var(1), (X * 300).half()),
    "empty_like": (lambda x: torch.empty_like(x.T).copy_(x.T), X),
    "masked_scatter": (lambda x: x.masked_scatter(x[0] > 0, x.T), ODD),
    "instance_norm": (lambda x: F.instance_norm(x[None], weight=x[:, 0], bias=x[:, 1]), X),
    "instance_norm_eval": (
        lambda x: F.instance_norm(x[None], X[:, 0], X[:, 1].abs(), use_input_stats=False),
        X,
    ),
    "view_of_a_view": (lambda x: x.T.reshape(-1).view(2, 6), X),
    "attention_causal": (lambda x: attend(x, is_causal=True, scale=0.3), X),
    "fold": (lambda x: F.fold(x.T[None], (2, 4), 2), X),
}


def run(fn, x, decompositions):
    return export(fn, x.clone()).run_decompositions(decompositions).module()(x)


@pytest.mark.parametrize("name", [*FAULTS, *SOUND])
def test_lowering_keeps_eager_values(name):
    fn, x = {**FAULTS, **SOUND}[name]
    assert_same(run(fn, x, corrected(stock_table(decompose_attention=True))), fn(x))


@pytest.mark.parametrize("name", FAULTS)
def test_each_correction_is_still_needed(name):
    import torch_tensorrt

    if not torch_tensorrt.__version__.startswith("2.14"):
        pytest.skip("the faults were catalogued in Torch-TensorRT 2.14")
    fn, x = FAULTS[name]
    with pytest.raises((AssertionError, RuntimeError, IndexError)):
        assert_same(run(fn, x, stock_table(decompose_attention=True)), fn(x))


def test_instance_norm_updates_its_running_statistics():
    eager, exported = (torch.nn.InstanceNorm1d(3, track_running_stats=True).train() for _ in range(2))
    x = torch.randn(2, 3, 5)
    module = torch.export.export(exported, (x,)).run_decompositions(table()).module()
    assert_same(module(x), eager(x))
    assert_same([module.running_mean, module.running_var], [eager.running_mean, eager.running_var])


def test_attention_keeps_its_dropout():
    dropped = run(lambda x: attend(x, dropout_p=1.0), X, corrected(stock_table(decompose_attention=True)))
    assert not dropped.any()


def test_empty_tensors_keep_their_device_and_strides():
    for op, layout in [(aten.empty_strided.default, (1, 8, 2)), (aten.empty_permuted.default, (1, 2, 0))]:
        made = table()[op]((2, 3, 4), layout, dtype=torch.int8, device="meta")
        assert (made.stride(), made.dtype, made.device.type) == ((1, 8, 2), torch.int8, "meta")


def test_sizes_stay_dynamic():
    def fn(x):
        index = (x > 0).long()
        return x.var(0), x.log_softmax(0), torch.select_scatter(x, x[0], 0, -1), x.scatter_add(0, index, x)

    module = export(fn, X, dynamic=[(0,)]).run_decompositions(table()).module()
    x = torch.randn(9, 4)
    assert_same(module(x), fn(x))


@pytest.mark.parametrize("dynamic", [None, [(0,)]])
def test_the_corrections_convert_and_build(dynamic):
    gm = lowered(
        lambda x: (x.log_softmax(0), x.half().log_softmax(1), x.var(0), assign_last(x)), X, dynamic=dynamic
    )
    assert all(accepts(node) for node in gm.graph.nodes if node.op == "call_function")
    build(gm)


@pytest.mark.parametrize("dynamic", [None, [(0,)]])
def test_assignments_to_slices_build(dynamic):
    def fn(x):
        y = x * 2
        y[:, 1:] += 5
        y[:, 2:] = x[:, :1]
        y[:, 0] = 7
        y[1:] *= 3
        return y, torch.zeros_like(x).copy_(x[0])

    gm = lowered(fn, X, dynamic=dynamic)
    for x in (X, X[:2], X.repeat(3, 1)) if dynamic else (X,):
        assert_same(gm(x), fn(x))
    build(gm)


def test_writes_to_an_input_survive():
    def fn(x):
        x[1:] = 3
        return x.copy_(x[0] + x[1]) * 2

    ours, theirs = X.clone(), X.clone()
    assert_same([run(fn, ours, table()), ours], [fn(theirs), theirs])


def test_the_table_is_copied():
    stock = stock_table()
    before = dict(stock)
    assert aten.silu_.default not in corrected(stock)
    assert stock == before
