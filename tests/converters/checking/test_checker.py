"""Real converters compute the wrong thing here on purpose, and the compile catches them."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trtsplit
from tests.cases import Fn, rnd
from tests.networks import through_networks
from trtsplit.converters.checking import checker, memory
from trtsplit.converters.engines import network
from trtsplit.converters.torch_trt import host, internals

aten, trt = torch.ops.aten, internals.trt
X = (rnd(4, 4),)
ERF = Fn(lambda x: x.sin().erf().cos())
ROWS = ({0: torch.export.Dim("rows", min=1, max=64)},)


def unary(name):
    operation = getattr(trt.UnaryOperation, name)
    return lambda ctx, target, args, kwargs, _: ctx.net.add_unary(args[0], operation).get_output(0)


def cast(net, tensor, *dtypes):
    for dtype in dtypes:
        tensor = net.add_cast(tensor, dtype).get_output(0)
    return tensor


def stock(op):
    return internals.converters_for(op)[-1].converter_implementation


def plan_of(model, args=X, **settings):
    return trtsplit.compile(
        model, args, **{"min_block_size": 1, "heal": False, "dryrun": True} | settings
    ).plan


def caught(plan):
    return [node.name for node in plan.fallbacks if node.reason.kind == "values_failed"]


@pytest.fixture
def trials(monkeypatch):
    """The pieces that are converted and compared, from an empty memory."""
    memory.forget()
    pieces, run = [], checker.Trial.run
    monkeypatch.setattr(
        checker.Trial, "run", lambda self, *args: pieces.append(self.piece) or run(self, *args)
    )
    return pieces


def test_a_wrong_converter_is_caught_before_anything_is_built(
    register_converter, monkeypatch, warnings_logged
):
    register_converter(aten.erf.default, unary("SIN"))
    built, build = [], network.Network.build
    monkeypatch.setattr(network.Network, "build", lambda self: built.append(self) or build(self))
    compiled = trtsplit.compile(ERF, X, min_block_size=1)
    (entry,) = compiled.plan.recovered
    assert (entry.stage, entry.action, entry.nodes) == ("values", "pytorch", ("erf",))
    assert len(built) == len(compiled.engines) == 2 and compiled.plan.checked and not compiled.plan.unchecked
    words = compiled.plan.node("erf").reason.text.replace(",", "").split()
    got, wanted, x = (
        float(words[words.index(word) + step]) for word, step in [("gives", 1), ("eager", 2), ("for", 1)]
    )
    assert (got, wanted) == pytest.approx((math.sin(x), math.erf(x)), abs=1e-4)
    assert "erf" in warnings_logged()[0]
    torch.testing.assert_close(through_networks(compiled)(*X), ERF(*X))


def test_with_the_check_off_verify_catches_it(register_converter):
    register_converter(aten.erf.default, unary("SIN"))
    compiled = trtsplit.compile(ERF, X, min_block_size=1, check_values=False)
    assert not compiled.plan.checked and not compiled.plan.fallbacks
    result = trtsplit.verify(compiled, ERF, X)
    assert not result and "erf" in str(result)


def test_a_wrong_call_is_healed_and_its_replacement_is_checked_too(register_converter):
    register_converter(aten.leaky_relu.default, unary("ABS"))
    model = Fn(lambda x: F.leaky_relu(x.sin()).cos())
    compiled = trtsplit.compile(model, X, min_block_size=1)
    assert [entry.action for entry in compiled.plan.recovered] == ["healed"] and not compiled.plan.fallbacks
    torch.testing.assert_close(through_networks(compiled)(*X), model(*X))
    register_converter(aten.where.self, lambda ctx, target, args, kwargs, name: args[1])
    plan = plan_of(model, heal=True)
    assert caught(plan) == ["leaky_relu"] and not plan.healed


def test_a_stored_plan_never_gives_a_wrong_engine(register_converter):
    plan = plan_of(ERF)
    register_converter(aten.erf.default, unary("SIN"))
    with pytest.raises(
        trtsplit.BuildError, match=r"(?s)stored plan.*erf: it converts wrongly.*where eager gives"
    ):
        trtsplit.compile(ERF, X, plan=plan)
    with pytest.raises(trtsplit.FullCompilationError, match="converts wrongly"):
        trtsplit.compile(ERF, X, require_full_compilation=True)


@pytest.mark.parametrize("on", [True, False])
def test_torch_tensorrts_own_compile_is_checked(on, register_converter):
    register_converter(aten.erf.default, unary("SIN"))
    with trtsplit.enabled(check_values=on), host.session():
        _, support = internals.PARTITIONING.fast_partition(torch.export.export(ERF, X).module(), 1)
    assert ("torch.ops.aten.erf.default" in support.unsupported_operators) == on


@pytest.mark.parametrize(
    "rows", [lambda n: n % 2, lambda n: n == 1, lambda n: n == 64], ids=["odd", "1", "64"]
)
def test_dynamic_sizes_are_tried_beyond_the_example(rows, register_converter):
    def wrong_at_some_sizes(ctx, target, args, kwargs, name):
        net = ctx.net
        size = net.add_slice(net.add_shape(args[0]).get_output(0), [0], [1], [1]).get_output(0)
        table = internals.get_trt_tensor(ctx, torch.tensor([[float(rows(n))] for n in range(65)]), name)
        error = net.add_gather(table, size, 0).get_output(0)
        right = unary("ERF")(ctx, target, args, kwargs, name)
        return net.add_elementwise(right, error, trt.ElementWiseOperation.SUM).get_output(0)

    register_converter(aten.erf.default, wrong_at_some_sizes, supports_dynamic_shapes=True)
    assert caught(plan_of(ERF, dynamic_shapes=ROWS)) == ["erf"]
    assert not plan_of(ERF).fallbacks


def test_negative_indices_are_tried_unless_the_graph_rules_them_out(register_converter):
    def never_wraps(ctx, target, args, kwargs, name):
        table = internals.get_trt_tensor(ctx, args[0], name)
        return ctx.net.add_gather(table, unary("ABS")(ctx, target, args[1], kwargs, name), 0).get_output(0)

    register_converter(aten.index.Tensor, never_wraps)
    assert caught(plan_of(Fn(lambda i: X[0][i].sin()), (torch.tensor([0, 1, 2]),))) == ["index"]
    assert not plan_of(Fn(lambda x: X[0][x.argmax(1)].sin())).fallbacks


@pytest.mark.parametrize("through", [trt.float32, trt.int32])
def test_large_integers_are_tried_unless_the_graph_rules_them_out(through, register_converter):
    def narrowing(ctx, target, args, kwargs, name):
        return unary("ABS")(ctx, target, [cast(ctx.net, args[0], through, trt.int64)], kwargs, name)

    register_converter(aten.abs.default, narrowing)
    assert caught(plan_of(Fn(lambda x: x.abs() + 1), (torch.arange(3),))) == ["abs_1"]
    assert not plan_of(Fn(lambda x: ((x > 0).sum(1) - 2).abs())).fallbacks


def test_a_converter_that_is_wrong_only_for_constants_is_caught(register_converter):
    right = stock(aten.maximum.default)

    def wrong_for_constants(ctx, target, args, kwargs, name):
        other = -args[1] if isinstance(args[1], torch.Tensor) else args[1]
        return right(ctx, target, (args[0], other), kwargs, name)

    register_converter(aten.maximum.default, wrong_for_constants)
    zeros = torch.zeros(4, 4)  # the real weight would hide the fault
    assert caught(plan_of(Fn(lambda x: x.maximum(x.sin()).maximum(zeros)))) == ["maximum_1"]


def test_a_result_that_is_right_by_itself_but_misleads_its_reader_is_caught(register_converter):
    def narrowing(ctx, target, args, kwargs, name):
        return cast(ctx.net, args[0], trt.float16)

    register_converter(aten._to_copy.default, narrowing)
    model = Fn(lambda x: (x > 0).float() * 1e6 + x)
    with trtsplit.enabled(), host.session():
        gm = torch.export.export(model, X).run_decompositions().module()
        _, support = internals.PARTITIONING.fast_partition(gm, 1)
    (reason,) = support.fallback_reasons["torch.ops.aten._to_copy.default"]
    assert "for torch.float32, and then for mul" in reason


def test_each_distinct_call_is_tried_once_and_remembered(trials, tmp_path):
    model = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Conv1d(4, 4, 1), nn.ReLU()))).eval()
    args, state = (rnd(1, 4, 5),), torch.get_rng_state()
    plan = plan_of(model, args, cache_dir=tmp_path)
    assert len(trials) == 2 and torch.equal(torch.get_rng_state(), state)
    other = copy.deepcopy(model)[:4]
    nn.init.normal_(other[0].weight)
    plan_of(other, args)
    memory.forget()
    plan_of(other, args, cache_dir=tmp_path)
    assert len(trials) == 2
    memory.forget()
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert plan_of(model, args, cache_dir=tmp_path) == plan and len(trials) == 4


def test_a_changed_converter_is_checked_again(register_converter, tmp_path):
    for name, wrong in [("ERF", []), ("SIN", ["erf"]), ("ERF", [])]:
        register_converter(aten.erf.default, unary(name))
        assert caught(plan_of(ERF, cache_dir=tmp_path)) == wrong
        memory.forget()


def test_what_cant_be_checked_is_listed(register_converter):
    @torch.library.custom_op("trtsplit_tests::only_on_gpus", mutates_args=(), device_types="cuda")
    def only_on_gpus(x: torch.Tensor) -> torch.Tensor:
        return -x

    only_on_gpus.register_fake(torch.empty_like)
    register_converter(torch.ops.trtsplit_tests.only_on_gpus.default, unary("NEG"))
    plan = plan_of(Fn(lambda x: only_on_gpus(x.sin())))
    if not torch.cuda.is_available():
        (entry,) = plan.unchecked
        assert entry.nodes == ("only_on_gpus",) and "eager can't run it" in entry.why
    assert not plan.fallbacks and trtsplit.Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_ties_rounding_and_nan_cost_no_engine(dtype):
    def touchy(x):
        w = x.cos().T
        places = x.argmax(1), x.max(0).indices, *x.topk(40, 1), x.sort(1).indices
        return *places, x.log(), x.tan(), x.pow(0.3), x.sum(), x @ w, x % 0.3, (x / w.T).floor(), x.softmax(1)

    plan = plan_of(Fn(touchy), (rnd(8, 300).to(dtype),))
    assert not plan.recovered and not plan.unchecked


def test_huge_calls_are_tried_on_small_tensors(trials):
    class Huge(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(512, 1024, 3, 2, groups=4), nn.GroupNorm(32, 1024)
            self.linear = nn.Linear(1024, 8192)

        def forward(self, x):
            x = F.interpolate(self.norm(self.conv(x)), scale_factor=2.0)
            x = F.adaptive_avg_pool2d(F.max_pool2d(x, 3, 2, 1), 64).flatten(2).transpose(1, 2)
            x = self.linear(x).view(8, 4096, 64, 128).transpose(1, 2)
            return F.scaled_dot_product_attention(x, x.sin(), x.cos())[..., 64:].softmax(-1)

    with torch.device("meta"):
        model, x = Huge().eval(), torch.empty(8, 512, 1025, 1025)
    plan = plan_of(model, (x,))
    assert not plan.fallbacks and not plan.unchecked
    assert len(trials) > 10 and max(piece.largest({}) for piece in trials) <= 1 << 19


def test_the_calls_in_a_loop_are_checked_without_running_it(register_converter):
    def halving(x):
        return torch.while_loop(lambda y: y.abs().sum() > 1, lambda y: (y.erf() / 2,), (x.sin(),))[0]

    plan = plan_of(Fn(halving))
    assert not plan.fallbacks and [entry.op for entry in plan.unchecked] == ["higher_order.while_loop"]
    register_converter(aten.erf.default, unary("COS"))
    plan = plan_of(Fn(halving))
    assert [caught(body.plan) for body in plan.bodies] == [[], ["erf"]]


def test_a_healed_call_that_reads_another_is_checked(register_converter):
    register_converter(aten.leaky_relu.default, unary("ABS"))
    plan = plan_of(Fn(lambda x: F.leaky_relu(F.leaky_relu(x), 0.2)), heal=True)
    assert len(plan.healed) == 2 and not plan.unchecked


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_long_recurrent_layer_is_tried_on_a_few_steps(kind, trials):
    plan = plan_of(kind(48, 64, num_layers=2, bidirectional=True).eval(), (rnd(3000, 5, 48),))
    assert not plan.fallbacks and not plan.unchecked
    assert [piece.inputs[0].meta["val"].shape for piece in trials] == [(4, 3, 48)]


def test_a_recurrent_layer_of_dynamic_length_is_tried_on_short_inputs():
    model, steps = nn.LSTM(16, 32, batch_first=True, proj_size=8).eval(), torch.export.Dim("steps", max=999)
    plan = plan_of(model, (rnd(3, 200, 16),), dynamic_shapes=({1: steps},))
    assert not plan.fallbacks and not plan.unchecked


def test_a_large_healed_call_is_rewritten_again_for_smaller_tensors(trials):
    plan = plan_of(Fn(lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True)), (rnd(1, 64, 112, 112),), heal=True)
    assert plan.healed and not plan.unchecked
    assert [piece.inputs[0].meta["val"].shape for piece in trials] == [(1, 2, 112, 112)]


def test_our_own_converters_are_checked():
    plan = plan_of(
        Fn(lambda x: ((x != 0).sum(1) / 3, (x + 1).cumsum(0), x[x[0]])), (torch.ones(4, 4).long(),)
    )
    assert not plan.fallbacks and not plan.unchecked


def test_the_rounding_of_a_resize_costs_no_engine():
    plan = plan_of(Fn(lambda x: F.interpolate(x, size=(224, 224), mode="bicubic")), (rnd(1, 3, 240, 240),))
    assert not plan.recovered and not plan.unchecked


def test_a_long_chain_of_arithmetic_on_sizes_is_checked():
    def scaled(x):
        length = x.shape[0]
        for step in range(20):
            length = (length + step) * 2
        return x * length

    plan = plan_of(Fn(scaled), dynamic_shapes=ROWS)
    assert plan.checked and not plan.fallbacks and not plan.unchecked


def test_a_wrong_shape_is_caught_where_its_reader_is_out_of_reach(register_converter):
    def without_keepdim(ctx, target, args, kwargs, name):
        return ctx.net.add_reduce(args[0], trt.ReduceOperation.MAX, 2, False).get_output(0)

    def scaled(x):
        top = x.amax(1, keepdim=True)
        for _ in range(checker._MAX_ALONG + 4):
            top = top.sin()
        return x * top

    def branched(x):
        return torch.cond(x.sum() > 0, lambda a, b: a * b, lambda a, b: a + b, (x, x.amax(1, keepdim=True)))

    register_converter(aten.amax.default, without_keepdim)
    assert caught(plan_of(Fn(scaled))) == caught(plan_of(Fn(branched))) == ["amax"]
