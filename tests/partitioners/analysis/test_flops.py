"""The formulas that torch lacks, against torch's own count of the same work written as plain products."""

import pytest
import torch
from torch import fx
from torch.utils.flop_counter import FlopCounterMode

import trtsplit

aten = torch.ops.aten


def empty(*sizes, dtype=torch.bfloat16):
    return torch.empty(sizes, dtype=dtype, device="meta")


def counted(op, *args, result=None):
    graph = fx.Graph()

    def placed(value):
        if not isinstance(value, torch.Tensor):
            return value
        node = graph.placeholder(f"x{len(graph.nodes)}")
        node.meta["val"] = value
        return node

    node = graph.call_function(op, fx.node.map_aggregate(args, placed))
    node.meta["val"] = op(*args) if result is None else result
    graph.output(node)
    return trtsplit.partition(fx.GraphModule({}, graph), lambda node: False)[1].node(node.name).flops


def products(*pairs):
    with FlopCounterMode(display=False) as counter:
        for left, right in pairs:
            empty(*left) @ empty(*right)
    return counter.get_total_flops()


OFFSETS = empty(4, dtype=torch.int32)
HEADS = empty(2, 3, 8, 16)
CASES = {
    "rows in groups": (
        aten._grouped_mm,
        (empty(64, 16), empty(4, 16, 32), OFFSETS),
        [((16, 16), (16, 32))] * 4,
    ),
    "columns in groups": (
        aten._grouped_mm,
        (empty(4, 8, 16), empty(16, 32), OFFSETS),
        [((8, 16), (16, 8))] * 4,
    ),
    "depth in groups": (aten._grouped_mm, (empty(8, 64), empty(64, 32), OFFSETS), [((8, 16), (16, 32))] * 4),
    "equal groups": (aten._grouped_mm, (empty(4, 8, 16), empty(4, 16, 32)), [((8, 16), (16, 32))] * 4),
    "mv": (aten.mv, (empty(5, 7), empty(7)), [((5, 7), (7, 1))]),
    "dot": (aten.dot, (empty(7), empty(7)), [((1, 7), (7, 1))]),
    "matmul with a vector": (aten.matmul, (empty(5, 7), empty(7)), [((5, 7), (7, 1))]),
    "addmv": (aten.addmv, (empty(5), empty(5, 7), empty(7)), [((5, 7), (7, 1))]),
    "addbmm": (aten.addbmm, (empty(5, 3), empty(2, 5, 7), empty(2, 7, 3)), [((5, 7), (7, 3))] * 2),
    "int8": (
        aten._int_mm,
        (empty(32, 8, dtype=torch.int8), empty(8, 16, dtype=torch.int8)),
        [((32, 8), (8, 16))],
    ),
    "attention": (
        aten._scaled_dot_product_flash_attention_for_cpu,
        (HEADS, HEADS, HEADS),
        [((6, 8, 16), (6, 16, 8)), ((6, 8, 8), (6, 8, 16))],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_products(case):
    op, args, pairs = CASES[case]
    assert counted(op.default, *args) == products(*pairs) > 0


def test_the_experts_of_a_transformers_model():
    pytest.importorskip("transformers.integrations.moe")
    op = torch.ops.transformers.grouped_mm_fallback.default
    assert counted(op, empty(64, 16), empty(4, 16, 32), OFFSETS) == products(((64, 16), (16, 32)))


def test_a_recurrent_layer():
    weights = [empty(24, 5), empty(24, 8), empty(24), empty(24)]
    args = (empty(10, 2, 5), empty(1, 2, 8), weights, True, 1, 0.0, False, False, False)
    step = [((2, 5), (5, 24)), ((2, 8), (8, 24))]
    assert counted(aten.gru.input, *args, result=(empty(10, 2, 8), empty(1, 2, 8))) == products(*step * 10)


def test_a_fourier_transform():
    assert (
        counted(aten._fft_c2c.default, empty(3, 256, dtype=torch.complex64), [1], 0, True) == 3 * 5 * 256 * 8
    )
    assert counted(aten._fft_r2c.default, empty(4, 256, dtype=torch.float32), [1], 0, True) == 2 * 5 * 256 * 8
