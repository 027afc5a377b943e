"""What the evaluator refuses: bad bindings, undefined results, and layers that it doesn't know."""

import pytest
import torch

from tests.cases import rnd
from tests.converters.evaluator.by_hand import trt
from trtsplit.converters.evaluator import values
from trtsplit.converters.evaluator.evaluate import (
    BadBinding,
    Definition,
    Evaluator,
    NotChecked,
    Undefined,
    WouldFail,
)

T = torch.tensor


@pytest.fixture
def net(cpu_net):
    return cpu_net


def test_bindings_must_fit_one_profile(net):
    spans = [((1, 2), (3, 2)), ((6, 2), (8, 2))]
    evaluate = net.evaluator(net.concatenation([net.input(rnd(2, 2), *spans) for _ in "ab"], axis=0))
    assert [len(evaluate([rnd(a, 2), rnd(b, 2)])[0]) for a, b in ((1, 3), (8, 6))] == [4, 14]
    for first, complaint in [
        (rnd(2, 2).half(), "not torch.float16"),
        (rnd(2), r"not torch.float32\[2\]"),
        (rnd(2, 3), r"must be torch.float32\[-1, 2\]"),
        (rnd(4, 2), "outside every"),
        (rnd(7, 2), "outside every"),
        (2, "must be a tensor"),
    ]:
        with pytest.raises(BadBinding, match=complaint):
            evaluate([first, rnd(2, 2)])
    with pytest.raises(BadBinding, match="outside"):
        evaluate(net.values, profile=1)
    with pytest.raises(BadBinding, match="takes 2"):
        evaluate(net.values[:1])


def test_an_integer_that_sets_a_shape_must_be_in_its_range(net):
    size = net.input([3])
    net.profiles.append(net.builder.create_optimization_profile())
    net.profiles[0].set_shape_input(size.name, [2], [3], [4])
    evaluate = net.evaluator(net.slice(net.const(rnd(9)), (0,), (1,), (1,), inputs={2: size}))
    assert len(evaluate([T([4])])[0]) == 4
    with pytest.raises(BadBinding, match=r"is \[5\], outside"):
        evaluate([T([5])])


def masked_attention(net):
    x = net.input(rnd(1, 1, 2, 1).half())
    layer = net.layer("attention_v2", x, x, x, trt.AttentionNormalizationOp.SOFTMAX, trt.CausalMaskKind.NONE)
    layer.mask = net.input([[[[True, False], [False, False]]]])
    return net.cast(net.shuffle(layer.get_output(0), reshape_dims=(2,)), trt.float32)


#: Each gives two floats, of which the second is undefined.
UNDEFINED = {
    "out of range": lambda net: net.gather(net.input([1.0, 2]), net.input([0, 2]), 0),
    "negative on an axis of dynamic": lambda net: net.gather(
        net.input([1.0, 2], ((1,), (4,))), net.input([0, -1]), 0
    ),
    "division by zero": lambda net: net.cast(
        net.op("DIV", net.input([4, 4]), net.input([2, 0])), trt.float32
    ),
    "can't hold": lambda net: net.cast(net.cast(net.input([1.0, 3e9]), trt.int32), trt.float32),
    "every key is masked": masked_attention,
    "different values": lambda net: net.scatter(
        net.input([0.0, 0]), net.input([0, 0, 1, 1]), net.input([5.0, 5, 6, 7]), trt.ScatterMode.ELEMENT
    ),
}


@pytest.mark.parametrize("why", UNDEFINED)
def test_an_undefined_element_is_an_error_only_if_an_output_depends_on_it(net, why):
    column = net.shuffle(net.unary(UNDEFINED[why](net), trt.UnaryOperation.ABS), reshape_dims=(2, 1))
    rows = net.matrix_multiply(
        column, trt.MatrixOperation.NONE, net.const([[1.0, 2]]), trt.MatrixOperation.NONE
    )
    kept = net.select(net.input([[True], [False]]), rows, net.const([[0.0]]))
    evaluate = net.evaluator(net.reduce(kept, trt.ReduceOperation.SUM, 3, False))
    assert evaluate(net.values)[0] > 0
    with pytest.raises(Undefined, match=why):
        evaluate([*net.values[:-1], T([[False], [True]])])


def test_an_undefined_index_gathers_an_undefined_value(net):
    index = net.op("DIV", net.input([1, 1]), net.input([1, 0]))
    with pytest.raises(Undefined, match="division by zero"):
        net.run(net.gather(net.input([1.0, 2]), index, 0))


def test_what_would_stop_an_engine(net):
    x, y = (net.input(rnd(4), ((1,), (8,))) for _ in "xy")
    net.raw.add_assertion(net.op("LESS", net.shape(x), net.const([7])), "too long")
    evaluate = net.evaluator(net.shuffle(net.op("SUM", x, y), reshape_dims=(2, -1)))
    for a, b, complaint in [(4, 2, "can't broadcast"), (3, 3, "can't reshape"), (8, 8, "too long")]:
        with pytest.raises(WouldFail, match=complaint):
            evaluate([rnd(a), rnd(b)])


def test_a_cache_is_left_alone_by_a_write_that_leaves_it(net):
    cache = torch.zeros(1, 1, 4, 2)
    given = map(net.input, (cache, rnd(1, 1, 2, 2), T([3]).int()))
    with pytest.raises(Undefined, match="leaves the cache"):
        net.run(net.kv_cache_update(*given, trt.KVCacheMode.LINEAR))
    assert not cache.any()


def test_unknown_layers_and_random_numbers_are_not_checked(net):
    unknown = net.ragged_softmax(net.input(rnd(1, 2, 3)), net.input(torch.ones(1, 2, 1).int()))
    with pytest.raises(NotChecked, match="ragged softmax"):
        net.evaluator(unknown)
    net.raw.unmark_output(unknown)
    with pytest.raises(NotChecked, match="random"):
        net.evaluator(net.fill((2,), trt.FillOperation.RANDOM_UNIFORM, trt.float32))


def test_weights_that_were_not_noted_are_not_guessed(net):
    net.raw.mark_output(net.const([1.0], torch.bfloat16))
    with pytest.raises(NotChecked, match="BF16 weights"):
        Evaluator(Definition(net.raw, [], {}))([])


def test_a_result_that_tensorrt_infers_otherwise_is_not_trusted(net, monkeypatch):
    monkeypatch.setitem(values.RULES, "UNARY", values.RULES["UNARY"]._replace(compute=lambda step, x: x[:1]))
    with pytest.raises(NotChecked, match=r"TensorRT infers FLOAT\[3\]"):
        net.run(net.unary(net.input(rnd(3)), trt.UnaryOperation.ABS))


def test_a_deep_network_holds_few_values_at_a_time(net):
    x, one, halfway = net.input([0.0]), net.const([1.0]), None
    for i in range(1500):
        x = net.op("SUM", x, one)
        halfway = x if i == 1200 else halfway
    net.raw.mark_output(x)
    evaluator = Evaluator(Definition(net.raw, [], {}), [halfway])
    with evaluator.running(net.values) as run:
        assert run.take(halfway).tensor == 1201 and len(run.root.values) == 2
        assert evaluator.finish(run, net.values)[0] == 1500 and not run.root.values


def test_outputs_share_no_memory_with_inputs_or_weights(net):
    evaluate = net.evaluator(net.identity(net.input([1.0])), net.identity(net.const([2.0])))
    for output in evaluate(net.values):
        output.zero_()
    assert evaluate(net.values) == [1, 2]
