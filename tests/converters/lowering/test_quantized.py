import copy

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn

import trtsplit
from tests.converters.layers.runner import Case, Fn, case_tests, check
from tests.converters.lowering.lowered import Net, lower, ops
from tests.networks import through_networks
from tests.support import assert_same

pt2e = torch.ops.quantized_decomposed
rng = torch.Generator().manual_seed(0)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
X, IMAGE = torch.randn(2, 64, generator=rng), torch.randn(1, 16, 6, 6, generator=rng)


def weighted(function, shape=(32, 64), scales=(32, 1), dtype=torch.int8, scale_dtype=torch.float32):
    return Net(
        function,
        w=torch.randint(-128, 128, shape, generator=rng).to(dtype),
        s=(torch.rand(scales, generator=rng) / 100 + 1e-3).to(scale_dtype),
        z=torch.randint(-9, 9, scales, generator=rng),
    )


def linear(weight, **how):
    return Case(weighted(lambda m, x: F.linear(x, weight(m)), **how), (X,), tolerance=CLOSE)


def rounded(x, zero=0, low=-128, high=127, dtype=torch.int8):
    options = (1 / 64, zero, low, high, dtype)
    return pt2e.dequantize_per_tensor(pt2e.quantize_per_tensor(x, *options), *options)


def per_channel(m):
    return pt2e.dequantize_per_channel(
        m.w, m.s.flatten().double(), m.z.flatten() * 0, 0, -128, 127, torch.int8
    )


KERNEL = {"shape": (8, 16, 3, 3), "scales": (8, 1, 1, 1)}
CASES = {
    "per_channel": linear(lambda m: m.w.float() * m.s),
    "per_tensor": linear(lambda m: m.s * m.w, scales=()),
    "any_sign": linear(lambda m: m.w * (m.s * m.z)),
    "zero_points": linear(lambda m: (m.w.int() - m.z).float() * m.s),
    "unsigned": linear(lambda m: (m.w.float() - 128) * m.s, dtype=torch.uint8),
    "groups": linear(lambda m: (m.w.view(32, 4, 16).float() * m.s).view(32, 64), scales=(32, 4, 1)),
    "groups_down": linear(lambda m: (m.w.view(4, 8, 64) * m.s).view(32, 64), scales=(4, 1, 64)),
    "pt2e_groups": linear(
        lambda m: pt2e.dequantize_per_channel_group(m.w, m.s, m.z, -128, 127, torch.int8, 16, torch.float32),
        scales=(32, 4),
    ),
    "packed_product": Case(
        weighted(lambda m, x: torch.ops.aten._weight_int8pack_mm(x, m.w, m.s), scales=(32,)),
        (X,),
        tolerance=CLOSE,
    ),
    "bfloat16": Case(
        weighted(lambda m, x: F.linear(x, m.w.bfloat16() * m.s), scale_dtype=torch.bfloat16),
        (X.bfloat16(),),
        [{0: torch.export.Dim("batch", max=8)}],
        tolerance={"rtol": 2e-2, "atol": 2e-2},
    ),
    "scale_after": Case(weighted(lambda m, x: x @ m.w.t().float() * m.s.t()), (X,), tolerance=CLOSE),
    "embedding": Case(weighted(lambda m, i: m.w[i].float() * m.s[i]), (torch.tensor([[3, 31]]),)),
    "convolution": Case(weighted(lambda m, x: F.conv2d(x, m.w * m.s), **KERNEL), (IMAGE,), tolerance=CLOSE),
    "pt2e": Case(
        weighted(lambda m, x: F.linear(rounded(x, low=-127), per_channel(m))), (X,), tolerance=CLOSE
    ),
}
_, test_engine = case_tests(CASES)


def int8_weights(compiled):
    plan = compiled.plan
    nodes = {node.name: node for node in plan.nodes}
    sources = [nodes[node.inputs[0]] for node in plan.nodes if node.op == "trtsplit.dequantize.default"]
    return [node for node in sources if node.role == "constant" and node.dtype == "int8"]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if "held as floats" in record.getMessage()]


@pytest.mark.parametrize("name", CASES)
def test_the_engine_holds_int8(name, caplog):
    assert len(int8_weights(check(CASES[name]))) == 1
    assert not warnings(caplog)


def test_the_engine_takes_a_byte_for_each_weight():
    how = {"shape": (1024, 1024), "scales": (1024, 1), "scale_dtype": torch.float16}
    model = nn.Sequential(
        *(weighted(lambda m, x: F.linear(x, m.w.half() * m.s).relu(), **how) for _ in range(2))
    )
    compiled = trtsplit.compile(model, (torch.ones(2, 1024).half(),), min_block_size=1, cache_dir=None)
    (engine,) = compiled.engines.values()
    assert 2 << 20 < len(engine) < 2.5 * (1 << 20)
    assert not compiled.plan.recovered and not compiled.plan.unchecked


def test_a_quantized_convolution_stays_in_the_engine_in_float(caplog):
    def twice(m, x):
        return rounded(F.conv2d(rounded(x), per_channel(m))) + F.conv2d(rounded(x.flip(2)), per_channel(m))

    compiled = check(Case(weighted(twice, **KERNEL), (IMAGE,), tolerance=CLOSE))
    from trtsplit.converters.torch_trt.internals import IS_RTX

    assert len(int8_weights(compiled)) == (0 if IS_RTX else 2)
    assert ["2 x int8 weights of convolutions" in text for text in warnings(caplog)] == [True] * IS_RTX


def test_activations_with_a_zero_point_are_rounded_in_float(caplog):
    check(Case(lambda x: rounded(x, 100, 0, 255, torch.uint8) + rounded(x, -3), (X,)))
    (text,) = warnings(caplog)
    assert "2 x quantized activations" in text


def test_other_narrow_weights_are_not_folded_silently(caplog):
    case = linear(lambda m: m.w.float() * m.s, dtype=torch.float8_e4m3fn)
    assert ops(lower(torch.export.export(case.fn, case.args)).gm) == ["linear.default"]
    (text,) = warnings(caplog)
    assert "1 x narrow weights" in text


def test_the_first_edition_folds_and_the_second_has_a_recipe():
    program = torch.export.export(CASES["per_channel"].fn, (X,))
    assert ops(lower(program, edition=1).gm) == ["linear.default"]
    assert lower(program).recipe is not None


def by_torchao(kind):
    ao = pytest.importorskip("torchao.quantization")
    configs = {
        "channels": ao.Int8WeightOnlyConfig(),
        "groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
        "zero_points": ao.IntxWeightOnlyConfig(
            torch.int8, ao.PerGroup(32), mapping_type=ao.MappingType.ASYMMETRIC
        ),
    }
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval()
    ao.quantize_(model, configs[kind])
    return model


@pytest.mark.parametrize("kind", ["channels", "groups", "zero_points"])
def test_torchao_weights_compile_save_and_load(kind, tmp_path):
    model = by_torchao(kind)
    compiled = trtsplit.compile(model, (X,), min_block_size=1, cache_dir=tmp_path / "cache")
    assert len(int8_weights(compiled)) == 2 and not compiled.plan.fallbacks and not compiled.plan.recovered
    assert_same(through_networks(compiled)(X), model(X), **CLOSE)
    compiled.save(tmp_path / "saved")
    assert_same(trtsplit.load(tmp_path / "saved", fallback_backend="eager")(X), model(X), **CLOSE)
    again = trtsplit.compile(copy.deepcopy(model), (X,), min_block_size=1, cache_dir=tmp_path / "cache")
    assert again.stats["built"] == 0 and "lower_seconds" not in again.stats


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["channels", "groups", "zero_points"])
def test_torchao_weights_on_a_gpu(kind):
    check(Case(by_torchao(kind), (X,), tolerance={"rtol": 1e-2, "atol": 1e-2}), "cuda")


def test_a_weight_that_only_tracing_takes_apart():
    from torch.testing._internal.two_tensor import TwoTensor

    model = Net(lambda m, x: (m.w * 2).a + x, w=TwoTensor(X.clone(), X + 1))
    compiled = trtsplit.compile(Fn(model), (X,), min_block_size=1, cache_dir=None)
    assert_same(through_networks(compiled)(X), X * 3)


def test_scales_along_a_size_that_tensorrt_cannot_infer():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.linspace(0.5, 1, 64))

        def forward(self, x, y):
            levels = (-128, 127, torch.int8)
            x = pt2e.quantize_per_tensor((x + y).reshape(x.shape[0], -1), 1 / 64, 0, *levels)
            return pt2e.dequantize_per_channel(x, self.scale, None, 1, *levels)

    rows, args = {0: torch.export.Dim("rows", max=8)}, (X, X.cos())
    compiled = trtsplit.compile(Model(), args, dynamic_shapes=(rows, rows), min_block_size=1)
    assert len(compiled.engines) == 1 and not compiled.plan.recovered
    torch.testing.assert_close(through_networks(compiled)(*args), Model()(*args), **CLOSE)


@pytest.mark.filterwarnings("ignore")
def test_torch_s_dynamic_quantization_is_refused_with_advice():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4))).eval()
    with pytest.raises(trtsplit.ModelError, match="Quantize with torchao"):
        trtsplit.compile(model, (torch.ones(2, 4),))
