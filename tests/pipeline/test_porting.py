"""Scripts written for torch_tensorrt.compile, and compiled models inside larger ones."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import trtsplit
from tests.cases import Fn, Fn2, rnd
from tests.models import Stack
from tests.networks import through_networks
from tests.support import assert_matches, assert_same
from trtsplit.converters.torch_trt import host, internals
from trtsplit.converters.torch_trt.settings import build_settings

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def Input(*args, **kwargs):
    with host.session():
        return internals.torch_tensorrt.Input(*args, **kwargs)


def rows(least, optimal, most):
    return {"min_shape": (least, 4), "opt_shape": (optimal, 4), "max_shape": (most, 4)}


def profiles(compiled):
    return [(p.least[0], p.optimal[0], p.most[0]) for p in compiled.plan.profiles]


def test_each_spelling_of_the_inputs():
    model, x = Stack(1), rnd(3, 4)
    for compiled in (
        trtsplit.compile(
            model, ir="dynamo", inputs=[x], enabled_precisions={torch.float32}, min_block_size=1
        ),
        trtsplit.compile(model, "default", [Input((3, 4))], min_block_size=1),
        trtsplit.compile(module=model, arg_inputs=Input(shape=[3, 4], dtype=torch.float32), min_block_size=1),
        trtsplit.compile(model, kwarg_inputs={"x": Input((3, 4))}, min_block_size=1),
    ):
        assert_matches(through_networks(compiled), model, (x,), **CLOSE)


@pytest.mark.parametrize("sizes", [(1, 1, 8), (1, 2, 2), (3, 5, 9)])
def test_least_optimal_and_greatest_shapes(sizes):
    model = Stack(1)
    compiled = trtsplit.compile(model, inputs=[Input(**rows(*sizes))], min_block_size=1)
    assert profiles(compiled) == [sizes]
    for size in sizes:
        assert_matches(through_networks(compiled), model, (rnd(size, 4),), **CLOSE)
    with pytest.raises(trtsplit.ModelError, match="must be"):
        compiled(rnd(sizes[2] + 1, 4))


@pytest.mark.parametrize("shared", [{}, {"shared_dims": {0: "batch size"}}])
def test_a_call_picks_a_profile_that_fits(shared, tmp_path):
    model, several = Fn2(lambda x, y: (x + y).sin()), [rows(1, 1, 1), rows(8, 16, 32)]
    compiled = trtsplit.compile(
        model, inputs=[Input(profiles=several, **shared) for _ in "xy"], min_block_size=1
    )
    assert sorted(set(profiles(compiled))) == [(1, 1, 1), (8, 16, 32)]
    compiled.save(tmp_path)
    for size in (1, 8, 32):
        assert_matches(through_networks(compiled), model, (rnd(size, 4), rnd(size, 4)), **CLOSE)
    with pytest.raises(trtsplit.ModelError, match="profile"):
        trtsplit.load(tmp_path)(rnd(4, 4), rnd(4, 4))


def images(least, optimal, most):
    return Input(
        min_shape=(1, 2, least, least), opt_shape=(1, 2, optimal, optimal), max_shape=(2, 2, most, most)
    )


def test_a_feature_map_may_shrink_to_one_pixel(warnings_logged):
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.MaxPool2d(2), nn.Conv2d(3, 3, 3, 2, 1)).eval()
    run = through_networks(trtsplit.compile(model, inputs=[images(8, 32, 64)], min_block_size=1, dryrun=True))
    for shape in ((1, 2, 8, 8), (2, 2, 9, 40), (2, 2, 64, 8)):
        assert_matches(run, model, (rnd(*shape),), **CLOSE)
    assert not any("refused" in text for text in warnings_logged())


@pytest.mark.parametrize(
    "f", [lambda y: y.sin() if y.shape[2] != 1 else y.cos(), lambda y: y[0].squeeze(1).softmax(1).sum(1)]
)
def test_declared_shapes_that_would_be_wrong_are_warned_of_and_refused(f, warnings_logged):
    model = Fn(lambda x: f(nn.functional.avg_pool2d(x, 8)))
    compiled = trtsplit.compile(model, inputs=[images(8, 32, 64)], min_block_size=1, dryrun=True)
    assert any("[1, 2, 8, 8] are in a declared profile" in text for text in warnings_logged())
    with pytest.raises(trtsplit.ModelError, match="Export assumed"):
        compiled(rnd(1, 2, 8, 16))


def test_older_names_and_a_gpu_without_a_number():
    older = {"truncate_long_and_double": True, "make_refittable": True}
    for device in ("cuda", torch.device("cuda")):
        with host.session():
            trt = build_settings({"device": device, **older}).trt
        assert (trt.device.gpu_id, trt.truncate_double, trt.immutable_weights) == (0, True, False)


def test_an_input_is_made_where_the_buffers_are():
    model = nn.BatchNorm1d(4, affine=False, device="meta").eval()
    assert trtsplit.compile(model, inputs=[Input((2, 4))], min_block_size=1, dryrun=True).plan.engines


def test_inputs_choose_the_profile_of_an_exported_program():
    program = torch.export.export(Stack(1), (rnd(4, 4),), dynamic_shapes=[{0: Dim("n", max=64)}])
    assert profiles(trtsplit.compile(program, inputs=[Input(**rows(2, 16, 32))], min_block_size=1)) == [
        (2, 16, 32)
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"ir": "ts", "inputs": [rnd(2, 4)]}, "ir must be"),
        (lambda: {"inputs": [rnd(2, 4)], "arg_inputs": [rnd(2, 4)]}, "Give one"),
        (lambda: {"inputs": [Input(**rows(4, 2, 8))]}, "rise from min_shape"),
        (lambda: {"inputs": [Input(profiles=[rows(1, 2, 3)] * n) for n in (2, 3)]}, "2 and 3 profiles"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(trtsplit.SettingsError, match=message):
        trtsplit.compile(Fn(torch.sin), **settings())


def test_plain_attributes_read_through_and_methods_do_not():
    model = Stack(2)
    model.config, model.describe = {"width": 4}, model.extra_repr
    compiled = trtsplit.compile(model, (rnd(2, 4),), dryrun=True)
    assert compiled.config is model.config and len(compiled.layers) == 2
    assert compiled.layers[-1].up.in_features == compiled.get_submodule("layers.0.up").in_features == 4
    assert not hasattr(compiled, "absent") and isinstance(compiled, nn.Module)
    with pytest.raises(AttributeError, match="Only forward is compiled"):
        compiled.describe()


def test_a_compiled_encoder_inside_t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    t5, ids = T5ForConditionalGeneration(config).eval(), torch.arange(2, 14).view(2, 6)
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    tokens, logits = t5.generate(**call, max_new_tokens=4), t5(**call, decoder_input_ids=ids).logits
    t5.encoder = trtsplit.compile(t5.encoder, kwarg_inputs=call, dryrun=True)
    assert (t5.encoder.dtype, t5.encoder.device.type, t5.encoder.config.d_model) == (torch.float32, "cpu", 8)
    assert_same(t5(**call, decoder_input_ids=ids).logits, logits, **CLOSE)
    assert_same(t5.generate(**call, max_new_tokens=4), tokens)
