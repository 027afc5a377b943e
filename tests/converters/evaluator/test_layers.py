"""Each kind of layer, against values worked out by hand or by another route."""

import pytest
import torch
import torch.nn.functional as F

from tests.cases import rnd
from tests.converters.evaluator.by_hand import trt

T = torch.tensor
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def test_integers_divide_towards_zero_and_keep_every_digit(net):
    a, b = net.input([7, -7, 2**40 + 1]), net.input([2, 2, 1])
    net.expect(
        (net.op("DIV", a, b), [3, -3, 2**40 + 1]),
        (net.op("FLOOR_DIV", a, b), [3, -4, 2**40 + 1]),
        (net.reduce(a, trt.ReduceOperation.SUM, 1, False), 2**40 + 1),
        (net.cast(net.input([1.9, -1.9]), trt.int32), T([1, -1]).int()),
    )


def test_each_layer_rounds_to_the_networks_dtype(cpu_net):
    net = cpu_net
    x, big = net.input(T([1.0, 300.0]).half()), net.const([2048.0, 300.0], torch.float16)
    y, one = net.input(T([256.0]).bfloat16()), net.const([1.0], torch.bfloat16)
    net.expect(
        (net.op("SUB", net.op("SUM", x, big), big), T([0.0, 300.0]).half()),
        (net.op("PROD", x, big), T([2048.0, torch.inf]).half()),
        (net.op("SUM", y, one), T([256.0]).bfloat16()),
        rtol=0,
        atol=0,
    )


def test_unary_layers_and_activations(net):
    x = rnd(3, 4).tanh() * 0.9
    wire, kinds = net.input(x), trt.ActivationType
    unary = {"RECIP": 1 / x, "ERF": x.erf(), "ASIN": x.asin(), "SIGN": x.sign(), "ISNAN": x != x}
    activations = [
        (kinds.LEAKY_RELU, 0.2, 0, F.leaky_relu(x, 0.2)),
        (kinds.ELU, 0.5, 0, F.elu(x, 0.5)),
        (kinds.SELU, 1.6732632, 1.050701, F.selu(x)),
        (kinds.SOFTPLUS, 0.5, 2, F.softplus(x, 2)),
        (kinds.SOFTSIGN, 0, 0, F.softsign(x)),
        (kinds.CLIP, -0.1, 0.3, F.hardtanh(x, -0.1, 0.3)),
        (kinds.HARD_SIGMOID, 1 / 6, 0.5, F.hardsigmoid(x)),
        (kinds.THRESHOLDED_RELU, 0.2, 0, F.threshold(x, 0.2, 0)),
    ]
    net.expect(
        *((net.unary(wire, getattr(trt.UnaryOperation, name)), value) for name, value in unary.items()),
        *((net.activation(wire, kind, alpha=a, beta=b), value) for kind, a, b, value in activations),
        (net.unary(net.input([0.5, 1.5, 2.5]), trt.UnaryOperation.ROUND), [0.0, 2.0, 2.0]),
        (net.parametric_relu(wire, net.const([[0.25]])), F.leaky_relu(x, 0.25)),
    )


def test_shuffle_squeeze_and_shape(net):
    x = rnd(2, 3, 4)
    wire = net.input(x, ((1, 3, 4), (8, 3, 4)))
    wider = net.unsqueeze(wire, net.const([0, -1]))
    net.expect(
        (
            net.shuffle(wire, first_transpose=(0, 2, 1), reshape_dims=(0, -1), second_transpose=(1, 0)),
            x.mT.reshape(2, 12).T,
        ),
        (net.shuffle(wire, inputs={1: net.const([-1, 6])}), x.reshape(4, 6)),
        (wider, x[None, ..., None]),
        (net.squeeze(wider, net.const([0])), x[..., None]),
        (net.shape(wire), [2, 3, 4]),
        (net.concatenation([wire, wire], axis=1), torch.cat([x, x], 1)),
    )


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("WRAP", [2, 3, 1, 2, 3, 1, 2]),
        ("CLAMP", [1, 1, 1, 2, 3, 3, 3]),
        ("REFLECT", [3, 2, 1, 2, 3, 2, 1]),
        ("FILL", [9, 9, 1, 2, 3, 9, 9]),
    ],
)
def test_slices_beyond_the_ends(net, mode, expected):
    x = net.input([1.0, 2.0, 3.0])
    layer = net.layer("slice", x, (-2,), (7,), (1,), mode=getattr(trt.SampleMode, mode))
    if mode == "FILL":
        layer.set_input(4, net.const(9.0))
    net.expect((layer.get_output(0), T(expected).float()))


def test_slices_that_reverse_repeat_and_name_their_axes(net):
    x = rnd(3, 5)
    wire = net.input(x)
    net.expect(
        (net.slice(wire, (2, 0), (3, 3), (-1, 2)), x.flip(0)[:, ::2]),
        (net.slice(wire, (1, 0), (4, 5), (0, 1)), x[1].expand(4, 5)),
        (net.slice(wire, (1,), (2,), (2,), axes=(1,)), x[:, 1::2]),
        (
            net.slice(wire, (0, 0), (1, 1), (1, 1), inputs={1: net.const([1, 2]), 2: net.const([2, 2])}),
            x[1:, 2:4],
        ),
    )


def test_gathers(net):
    x, at = rnd(2, 3, 4), T([[2, 0], [1, 1]])
    wire, modes = net.input(x), trt.GatherMode
    each = T([[[3, 0]], [[1, 1]]])
    net.expect(
        (net.gather(wire, net.input(at), 1), x[:, at]),
        (net.gather(wire, net.const(-1), 2), x[..., -1]),
        (net.gather(wire, net.input(at), 1, num_elementwise_dims=1), torch.stack([x[0, at[0]], x[1, at[1]]])),
        (net.gather_v2(wire, net.input(each), modes.ELEMENT, axis=2), x.gather(2, each)),
        (net.gather_v2(wire, net.input([[1, 2], [0, 0]]), modes.ND), torch.stack([x[1, 2], x[0, 0]])),
        (
            net.gather_v2(wire, net.input([[2], [0]]), modes.ND, num_elementwise_dims=1),
            torch.stack([x[0, 2], x[1, 0]]),
        ),
    )


def test_scatters(net):
    x, modes = net.input(torch.zeros(2, 3)), trt.ScatterMode
    net.expect(
        (
            net.scatter(x, net.input([[2], [0]]), net.input([[1.0], [2.0]]), modes.ELEMENT, axis=1),
            [[0.0, 0, 1], [2, 0, 0]],
        ),
        (net.scatter(x, net.input([[1]]), net.input([[1.0, 2, 3]]), modes.ND), [[0.0, 0, 0], [1, 2, 3]]),
    )


def test_fills(net):
    linspace = trt.FillOperation.LINSPACE
    given = {0: net.const([2, 3]), 1: net.const(2**40), 2: net.const([10, 1])}
    net.expect(
        (net.fill((3,), linspace, trt.float32, alpha=1.0, beta=0.5), [1.0, 1.5, 2.0]),
        (net.fill((1, 1), linspace, trt.int64, inputs=given), T([[0, 1, 2], [10, 11, 12]]) + 2**40),
    )


def test_reductions_sums_and_top_values(net):
    x = rnd(2, 3, 4)
    wire, ops, row, axis = net.input(x), trt.ReduceOperation, net.input([1, 2, 3]), net.const(0, torch.int32)
    top = net.layer("topk", wire, trt.TopKOperation.MIN, 2, 4)
    running = {
        (False, False): [1, 3, 6],
        (True, False): [0, 1, 3],
        (False, True): [6, 5, 3],
        (True, True): [5, 3, 0],
    }
    net.expect(
        (net.reduce(wire, ops.AVG, 0b101, True), x.mean((0, 2), keepdim=True)),
        (net.reduce(wire, ops.PROD, 0b010, False), x.prod(1)),
        (net.reduce(wire, ops.MAX, 0b111, False), x.max()),
        (net.softmax(wire, axes=2), x.exp() / x.exp().sum(1, keepdim=True)),
        (top.get_output(0), x.topk(2, largest=False).values),
        (top.get_output(1), x.topk(2, largest=False).indices.int()),
        *(
            (net.cumulative(row, axis, trt.CumulativeOperation.SUM, *how), sums)
            for how, sums in running.items()
        ),
    )


def test_layers_that_the_rtx_builder_may_lack(cpu_net):
    net, x = cpu_net, rnd(1, 5, 2, 2)
    lengths = net.input(T([2, 3]).int())
    net.expect(
        (net.non_zero(net.input([[0.0, 1], [2, 0]])), T([[0, 1], [1, 0]]).int()),
        (net.lrn(net.input(x), 3, 0.5, 0.75, 2.0), F.local_response_norm(x, 3, 0.5, 0.75, 2.0)),
        (
            net.one_hot(lengths, net.const([0.0, 5]), net.const(4, torch.int32), -1),
            F.one_hot(T([2, 3])) * 5.0,
        ),
        (net.reverse_sequence(net.input([[1.0, 4], [2, 5], [3, 6]]), lengths), [[2.0, 6], [1, 5], [3, 4]]),
        (net.padding_nd(net.input(x), (1, 0), (0, -1)), F.pad(x, (0, -1, 1, 0))),
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_convolutions(net, dtype):
    if net.on_gpu and dtype == torch.bfloat16:
        pytest.skip("TensorRT-RTX builds no such deconvolution in bfloat16")
    x, kernel, bias = (t.to(dtype) for t in (rnd(2, 4, 7, 6), rnd(4, 2, 3, 2, seed=1), rnd(4, seed=2)))
    given = (net.input(x), 4, (3, 2), net.weights(kernel), net.weights(bias))
    x, kernel, bias = x.float(), kernel.float(), bias.float()
    uneven = net.convolution_nd(
        *given, num_groups=2, pre_padding=(1, 0), post_padding=(0, 2), dilation_nd=(2, 1)
    )
    same = net.convolution_nd(*given, num_groups=2, padding_mode=trt.PaddingMode.SAME_UPPER)
    back = net.deconvolution_nd(
        *given, num_groups=2, stride_nd=(2, 2), pre_padding=(1, 1), post_padding=(0, 1)
    )
    net.expect(
        (uneven, F.conv2d(F.pad(x, (0, 2, 1, 0)), kernel, bias, dilation=(2, 1), groups=2).to(dtype)),
        (same, F.conv2d(F.pad(x, (0, 1, 1, 1)), kernel, bias, groups=2).to(dtype)),
        (back, F.conv_transpose2d(x, kernel, bias, 2, 1, (1, 0), 2).to(dtype)),
    )


def test_pooling(net):
    x = rnd(1, 2, 6, 6)
    wire, kinds, up = net.input(x), trt.PoolingType, trt.PaddingMode.EXPLICIT_ROUND_UP
    window = {"stride_nd": (2, 2), "padding_nd": (1, 1)}
    net.expect(
        (
            net.pooling_nd(wire, kinds.MAX, (3, 3), **window, padding_mode=up),
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        ),
        (
            net.pooling_nd(wire, kinds.AVERAGE, (3, 3), **window),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        ),
        (
            net.pooling_nd(wire, kinds.AVERAGE, (3, 3), **window, average_count_excludes_padding=False),
            F.avg_pool2d(x, 3, 2, 1),
        ),
    )


@pytest.mark.parametrize("size", [(3, 11), (1, 5)])
def test_resizing(net, size):
    x, modes, places = rnd(1, 2, 7, 5), trt.InterpolationMode, trt.ResizeCoordinateTransformation
    wire = net.input(x)

    def resize(mode, place, **fields):
        return net.resize(
            wire, shape=(1, 2, *size), resize_mode=mode, coordinate_transformation=place, **fields
        )

    net.expect(
        (resize(modes.NEAREST, places.ASYMMETRIC), F.interpolate(x, size)),
        (
            resize(modes.NEAREST, places.HALF_PIXEL, nearest_rounding=trt.ResizeRoundMode.HALF_UP),
            F.interpolate(x, size, mode="nearest-exact"),
        ),
        *(
            (resize(mode, place), F.interpolate(x, size, mode=name, align_corners=corners))
            for mode, name in ((modes.LINEAR, "bilinear"), (modes.CUBIC, "bicubic"))
            for place, corners in ((places.HALF_PIXEL, False), (places.ALIGN_CORNERS, True))
        ),
    )


def test_scales_choose_a_size_but_not_where_samples_lie(net):
    x, half_pixel = rnd(1, 1, 7, 7), trt.ResizeCoordinateTransformation.HALF_PIXEL
    fields = {"resize_mode": trt.InterpolationMode.LINEAR, "coordinate_transformation": half_pixel}
    wire = net.input(x, ((1, 1, 2, 2), (1, 1, 9, 9)))
    net.expect(
        (net.resize(wire, scales=[1, 1, 0.5, 0.5], **fields), F.interpolate(x, (3, 3), mode="bilinear"))
    )


def test_grid_sampling(net):
    x, grid = net.input([[[[1.0, 2], [3, 4]]]]), net.input([[[[0.0, 0], [3, -1]]]])
    net.expect(
        (net.grid_sample(x, grid, align_corners=True), [[[[2.5, 0]]]]),
        (net.grid_sample(x, grid, align_corners=True, sample_mode=trt.SampleMode.CLAMP), [[[[2.5, 2]]]]),
    )


def test_normalization_and_scale(net):
    x, gain, bias = rnd(2, 4, 3, 3), rnd(4, seed=1), rnd(4, seed=2)
    wire, by_channel = net.input(x), [net.const(t.view(1, 4, 1, 1)) for t in (gain, bias)]
    by_group = [net.const(t[:2].view(1, 2, 1, 1)) for t in (gain, bias)]
    spread = [t[:2].repeat_interleave(2) for t in (gain, bias)]
    net.expect(
        (net.normalization(wire, *by_channel, 0b1100, epsilon=0.1), F.group_norm(x, 4, gain, bias, 0.1)),
        (net.normalization(wire, *by_group, 0b1100, num_groups=2), F.group_norm(x, 2, *spread)),
        (net.normalization_v2(wire, *by_channel, 0b1100, num_groups=2), F.group_norm(x, 2, gain, bias)),
        (
            net.scale_nd(wire, trt.ScaleMode.CHANNEL, net.weights(bias), net.weights(gain), trt.Weights(), 1),
            x * gain.view(4, 1, 1) + bias.view(4, 1, 1),
        ),
    )


def test_products(net):
    a, b, v, how = rnd(2, 3, 4), rnd(1, 5, 4, seed=1), rnd(2, 4, seed=2), trt.MatrixOperation
    x, y = net.input(a), net.input(b)
    net.expect(
        (net.matrix_multiply(x, how.NONE, y, how.TRANSPOSE), a @ b.mT),
        (net.matrix_multiply(x, how.NONE, net.input(v), how.VECTOR), (a * v[:, None]).sum(-1)),
        (net.einsum([x, x], "bij,bkj->bik"), a @ a.mT),
    )


@pytest.mark.parametrize("kind", ["NONE", "UPPER_LEFT", "LOWER_RIGHT", "bool", "float"])
def test_attention_has_no_scale_and_shares_heads(net, kind):
    q, k, v = (
        rnd(1, heads, rows, 16, seed=i).half() / 2 for i, (heads, rows) in enumerate([(4, 3), (2, 5), (2, 5)])
    )
    every = torch.ones(1, 1, 3, 5, dtype=torch.bool)
    masks = {"UPPER_LEFT": every.tril(), "LOWER_RIGHT": every.tril(2), "bool": every.triu(1)}
    mask = rnd(1, 1, 3, 5).half() if kind == "float" else masks.get(kind, every)
    causal = getattr(trt.CausalMaskKind, kind, trt.CausalMaskKind.NONE)
    softmax = trt.AttentionNormalizationOp.SOFTMAX
    layer = net.layer("attention_v2", *map(net.input, (q, k, v)), softmax, causal, decomposable=True)
    if kind.islower():
        layer.mask = net.input(mask)
    expected = F.scaled_dot_product_attention(q, k, v, mask, scale=1.0, enable_gqa=True)
    net.expect((layer.get_output(0), expected), rtol=1e-2, atol=2e-3)


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3.0, 2, 1, 4]), (True, [-2.0, 1, 3, 4])])
def test_rotary_embedding(net, interleaved, expected):
    x, cos, sin = net.input([[[[1.0, 2, 3, 4]]]]), net.input([[[0.0, 1]]]), net.input([[[1.0, 0]]])
    net.expect((net.rotary_embedding(x, cos, sin, interleaved, 0), [[[expected]]]))


def test_quantizing_rounds_to_even_and_clamps(net):
    if net.on_gpu and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    x = net.input([[0.5, 1.5, 2.5, 1000], [-1000, 17, 19, 0.3]])

    def through(scale, dtype, **fields):
        scale = net.const(scale)
        return net.dequantize(net.quantize(x, scale, dtype, **fields), scale, trt.float32, **fields)

    net.expect(
        (through(1.0, trt.int8), [[0.0, 2, 2, 127], [-128, 17, 19, 0]]),
        (through([0.5, 2.0], trt.int8, axis=0), [[0.5, 1.5, 2.5, 63.5], [-256, 16, 20, 0]]),
        (through(1.0, trt.fp8), [[0.5, 1.5, 2.5, 448], [-448, 16, 20, 0.3125]]),
    )


@pytest.mark.parametrize(
    ("dtype", "values"), [("int4", [1.0, 2, -8, 7, -1, 0, 3, 4]), ("fp4", [0.5, 1, -0.0, 6, -6, 0, 1.5, 2])]
)
def test_packed_weights_with_a_scale_for_each_block(cpu_net, dtype, values):
    net, packed = cpu_net, T([0x21, 0x78, 0x0F, 0x43], dtype=torch.uint8)
    weights = net.constant((2, 4), net.weights(packed, getattr(trt, dtype), 8))
    result = net.dequantize(weights, net.const([[1.0, 2], [3, 4]]), trt.float32, axis=1)
    net.expect((result, T(values).view(2, 4) * T([[1, 1, 2, 2], [3, 3, 4, 4]])))


def test_dynamic_quantization(cpu_net):
    net, row = cpu_net, T([6, 5, 2.5, 0.25, 0.75, -3.5, 1.2, 0] * 2)
    outer = net.const(0.5)
    layer = net.layer(
        "dynamic_quantize",
        net.input(torch.cat([row, row * 4])[None]),
        1,
        16,
        trt.fp4,
        trt.fp8,
        inputs={1: outer},
    )
    scales = net.dequantize(layer.get_output(1), outer, trt.float32)
    rounded = T([6.0, 4, 2, 0, 1, -4, 1, 0] * 2)
    net.expect(
        (scales, [[1.0, 4.0]]),
        (
            net.dequantize(layer.get_output(0), scales, trt.float32, axis=1),
            torch.cat([rounded, rounded * 4])[None],
        ),
    )


def test_a_cache_update_writes_its_input(net):
    cache, new = torch.zeros(2, 1, 4, 2), rnd(2, 1, 2, 2)
    expected = cache.clone()
    expected[0, :, :2], expected[1, :, 2:] = new
    starts = net.input(T([0, 2]).int())
    net.expect(
        (net.kv_cache_update(net.input(cache), net.input(new), starts, trt.KVCacheMode.LINEAR), expected)
    )
    assert torch.equal(cache, expected)
