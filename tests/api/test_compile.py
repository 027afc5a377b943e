"""``trtsplit.compile``: calling conventions, state, settings, controls and errors."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim

import trtsplit
from tests.cases import Fn, Fn2, rnd
from tests.support import (
    PARTITIONERS,
    assert_engine_contract,
    assert_matches,
    assert_same,
    engine_ops,
    isolate_engines,
)

F = nn.functional
X = (rnd(4, 4),)
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a host without CUDA")


def dry(model, args=X, **settings):
    return trtsplit.compile(model, args, **{"min_block_size": 1, "dryrun": True} | settings)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 4)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Stack(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Nested(nn.Module):
    def forward(self, pair, *, scale, flag=3):
        a, b = pair["a"].sin(), pair["rest"][0].tanh()
        return {"sum": (a + b).cos() * scale * flag, "more": [a, (None, a.shape[0])]}


def test_kwargs_nested_values_and_dynamic_shapes():
    def inputs(n):
        return ({"a": rnd(n, 4), "rest": [rnd(n, 4, seed=1)]},), {"scale": rnd(4), "flag": 3}

    batch = {0: Dim("n", min=1, max=9)}
    shapes = {"pair": {"a": batch, "rest": [batch]}, "scale": None, "flag": None}
    compiled = trtsplit.compile(
        Nested(), *inputs(3), dynamic_shapes=shapes, min_block_size=1, torch_executed_ops="tanh"
    )
    assert len(compiled.engines) == 1
    for n in (1, 3, 9):
        assert_matches(compiled, Nested(), *inputs(n))
        assert_matches(compiled.split, Nested(), *inputs(n))
    (pair,), kwargs = inputs(3)
    assert_same(compiled(flag=3, scale=kwargs["scale"], pair=pair), Nested()(pair, **kwargs))
    for args, changes, message in [
        (inputs(10)[0], {}, r"\[1\.\.9, 4\]"),
        (({"a": rnd(3, 4), "rest": [rnd(4, 4)]},), {}, "tied"),
        ((pair,), {"flag": 4}, "fixed the input flag at 3"),
        ((pair,), {"scale": rnd(4).double()}, "float32"),
        ((pair["a"],), {}, "nesting"),
        ((), {}, "compiled for the arguments"),
    ]:
        with pytest.raises(trtsplit.ModelError, match=message):
            compiled(*args, **kwargs | changes)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum(0).tanh() * x.shape[0],
        lambda x: x.sum(0).tanh().expand(x.shape[0], 4).sin(),
        lambda x: x.sum(0).tanh().sin() * (x.shape[0] ** -0.5),
        lambda x: x.tanh().sin() * (x.shape[0] * 0.5),
        lambda x: x.tanh().sin() / (x.shape[0] / 2),
        lambda x: x.tanh().sum().expand(torch.sym_max(x.shape[0], 5)).cos(),
        lambda x: (x.sin().tanh().reshape(-1, 2).tanh().cos(), x.shape[0] > 3, x.shape[0] / 2),
        lambda x: x.sin() * x.abs().sum().long().item(),
        lambda x: x[x.tanh() > 0].sin() + 1,
    ],
)
def test_symbolic_scalars(fn):
    shapes = [{0: Dim("b", min=2, max=16)}]
    compiled = dry(Fn(fn), dynamic_shapes=shapes, torch_executed_ops=["aten.tanh"], dryrun=False)
    assert_engine_contract(compiled.split)
    assert compiled.engines and not compiled.plan.recovered
    for n in (2, 7):
        assert_matches(compiled, Fn(fn), (rnd(n, 4),))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        before = (self.total * 2).cos()
        self.total.add_(x.sum(0))
        return self.norm(x) + before + self.total.tanh()


@pytest.mark.parametrize("fast", PARTITIONERS)
def test_mutated_buffers_carry_over_and_the_original_is_left_alone(fast):
    model = Counter()
    eager, compiled = copy.deepcopy(model), dry(model, dryrun=False, use_fast_partitioner=fast)
    isolate_engines(compiled.split)
    for _ in range(3):
        assert_matches(compiled, eager, X)
    assert_same(
        dict(compiled.state_dict()) | {}, {name: eager.state_dict()[name] for name in compiled.state_dict()}
    )
    assert not model.total.any() and compiled.engines


def test_an_exported_program_is_left_unchanged():
    program = torch.export.export(Fn(lambda x: x.detach().sin().to(torch.float16).cos()), X)
    before = str(program)
    assert_matches(dry(program, None), program.module(), X)
    assert str(program) == before


def test_side_effects_run_once_and_in_order():
    seen = []

    @torch.library.custom_op("trtsplit_tests::record", mutates_args=())
    def record(x: torch.Tensor, tag: int) -> None:
        seen.append(tag)

    record.register_fake(lambda x, tag: None)
    torch.fx.has_side_effect(torch.ops.trtsplit_tests.record.default)

    def fn(x):
        record(x.sin().cos(), 1)
        record(torch.ones(2), 2)
        return x.exp()

    compiled = dry(Fn(fn))
    assert seen == []
    compiled(*X)
    assert seen == [1, 2]


def test_a_constant_output_is_fresh_at_each_call():
    compiled = dry(Fn(lambda x: (x.sin(), torch.zeros(2))))
    compiled(*X)[1].add_(1)
    assert not compiled(*X)[1].any()


def test_an_integer_tensor_never_meets_a_rounded_scalar():
    model, args = Fn(lambda x: (x + 1) * 0.5), (torch.arange(5),)
    assert [node.op for node in dry(model, args, heal=False).plan.fallbacks] == ["aten.mul.Tensor"]
    healed = dry(model, args)
    assert not healed.plan.fallbacks
    assert_matches(healed, model, args)


def test_truncate_double_builds_float64_work():
    model, args = Fn(lambda x: x.sin().cos() * 2), (rnd(4, 4).double(),)
    assert not dry(model, args).plan.engines
    assert len(dry(model, args, truncate_double=True, dryrun=False).engines) == 1


@pytest.mark.parametrize(
    "spelling",
    [
        *(
            "aten.tanh",
            "aten::tanh",
            "torch.ops.aten.tanh.default",
            "aten.tanh.default",
            "tanh",
            "torch.tanh",
        ),
        *(torch.ops.aten.tanh, torch.ops.aten.tanh.default, torch.tanh),
    ],
    ids=range(9),
)
def test_op_spellings(spelling):
    plan = dry(Fn(lambda x: x.sin().tanh().cos()), torch_executed_ops=[spelling]).plan
    assert [node.op for node in plan.fallbacks] == ["aten.tanh.default"]


@pytest.mark.parametrize(
    ("op", "model", "pieces"),
    [
        ("aten.silu", nn.SiLU(inplace=True), {"sigmoid", "mul"}),
        ("aten.layer_norm", nn.LayerNorm(4), {"native_layer_norm"}),
        ("aten.softmax", nn.Softmax(-1), {"_softmax"}),
        ("aten.batch_norm", nn.BatchNorm1d(4).eval(), {"_native_batch_norm_legit_no_training"}),
        ("aten.flatten", nn.Flatten(0), {"_reshape_copy"}),
        ("aten.constant_pad_nd", nn.Sequential(nn.ZeroPad1d(1), nn.Conv1d(4, 4, 3)), {"constant_pad_nd"}),
    ],
)
def test_forcing_holds_through_lowering(op, model, pieces, warnings_logged):
    model = nn.Sequential(Fn(torch.sin), model, Fn(torch.cos))
    compiled = dry(model, torch_executed_ops=[op])
    assert len(compiled.plan.engines) == 2 and not pieces & set(engine_ops(compiled.split))
    assert not warnings_logged()
    assert_matches(compiled, model, X)


@pytest.mark.parametrize(
    ("selector", "modules"),
    [
        (nn.GELU, {f"layers.{i}.act" for i in range(3)}),
        ("torch.nn.modules.activation.GELU", {f"layers.{i}.act" for i in range(3)}),
        ("torch.nn.GELU", {f"layers.{i}.act" for i in range(3)}),
        ("layers.[01].up", {"layers.0.up", "layers.1.up"}),
        ("*.1", {"layers.1", "layers.1.up", "layers.1.act", "layers.1.down"}),
    ],
)
def test_torch_executed_modules(selector, modules):
    plan = dry(Stack(), torch_executed_modules=[selector]).plan
    assert {node.module for node in plan.fallbacks} == modules
    assert {node.reason.kind for node in plan.fallbacks} == {"forced_module"}


@pytest.mark.parametrize("fast", PARTITIONERS)
def test_engine_limits_and_whole_modules(fast):
    model = Stack(4)
    compiled = dry(
        model, max_engine_bytes=1000, keep_whole_modules=[Block], use_fast_partitioner=fast, dryrun=False
    )
    plan = compiled.plan
    assert [{plan.node(n).module[:8] for n in s.nodes} for s in plan.segments] == [
        {f"layers.{i}"} for i in range(4)
    ]
    assert len(compiled.engines) == 4
    assert_matches(compiled, model, X)
    plan = dry(model, torch_executed_ops=["aten.gelu"], max_engines=2, use_fast_partitioner=fast).plan
    assert len(plan.engines) == 2 and plan.flop_coverage == 0.5


def test_quantize_pairs_stay_with_their_op():
    import torch.ao.quantization.fx._decomposed

    q, args = torch.ops.quantized_decomposed, (0.1, 0, -128, 127, torch.int8)
    model = Fn2(
        lambda x, w: (q.dequantize_per_tensor(q.quantize_per_tensor(x.sin(), *args), *args) @ w).cos()
    )
    gm = torch.export.export(model, (*X, *X)).module(check_guards=False)
    _, plan = trtsplit.partition(gm, lambda node: "matmul" not in node.name, min_block_size=1)
    assert [s.nodes for s in plan.segments if not s.engine] == [
        ("quantize_per_tensor", "dequantize_per_tensor", "matmul")
    ]


POOL = nn.Sequential(nn.Conv2d(2, 2, 1), nn.AvgPool2d(2, ceil_mode=True), nn.Conv2d(2, 2, 1))


def test_healing_is_listed_and_can_be_switched_off_or_forced_out():
    args = (rnd(1, 2, 5, 5),)
    healed = dry(POOL, args, dryrun=False)
    assert len(healed.engines) == 1 and [entry.op for entry in healed.plan.healed] == [
        "aten.avg_pool2d.default"
    ]
    assert_matches(healed, POOL, args)
    for settings in (
        {"heal": False},
        {"torch_executed_ops": ["aten.avg_pool2d"]},
        {"torch_executed_modules": ["1"]},
    ):
        plan = dry(POOL, args, **settings).plan
        assert len(plan.engines) == 2 and not plan.healed
    assert dry(POOL, args, plan=healed.plan).plan == healed.plan


def test_a_rewrite_that_gains_nothing_is_not_kept():
    plan = dry(POOL, (rnd(1, 2, 5, 5),), min_block_size=50).plan
    assert not plan.healed and plan.unused_rewrites == ("avg_pool2d",)


def test_a_stored_plan_applies_to_its_own_graph_only(tmp_path):
    first = dry(Stack(), torch_executed_ops=["aten.gelu"], use_fast_partitioner=False)
    first.plan.save(tmp_path / "plan.json")
    model = Stack()  # other weights
    again = trtsplit.compile(model, X, plan=tmp_path / "plan.json")
    assert again.plan == first.plan == pickle.loads(pickle.dumps(first.plan)) and len(again.engines) == 4
    assert_matches(again, model, X)
    for other, args in ((Stack(2), X), (Stack(), (rnd(5, 4),))):
        with pytest.raises(trtsplit.PlanError, match="different graph"):
            trtsplit.compile(other, args, plan=first.plan)
    with pytest.raises(trtsplit.SettingsError, match=r"min_block_size.*plan"):
        trtsplit.compile(model, X, plan=first.plan, min_block_size=9)


def test_changed_weights_are_refused_until_only_their_engine_is_rebuilt():
    model = Stack()
    compiled = dry(model, torch_executed_ops=["aten.gelu"], dryrun=False)
    before = dict(compiled.engines)
    with torch.no_grad():
        model.layers[1].down.weight.mul_(2)
    with pytest.raises(trtsplit.StaleWeightsError, match=r"layers\.1\.down\.weight"):
        compiled(*X)
    compiled.rebuild()
    assert (
        compiled.stats["built"] == 1 == sum(before[name] != data for name, data in compiled.engines.items())
    )
    assert_matches(compiled, model, X)
    other = Stack()
    compiled.load_state_dict(other.state_dict())
    assert_matches(compiled, other, X)
    with pytest.raises(trtsplit.StaleWeightsError, match="float32"):
        compiled.half()


def test_require_full_compilation_is_strict_and_lists_each_node():
    model = Fn(lambda x: x.sin().double().cos().float() + torch.rand(4))
    with pytest.raises(AssertionError, match=r"(?s)cos: TensorRT doesn't compute in float64.*rand: .*random"):
        dry(model, require_full_compilation=True)
    assert len(trtsplit.compile(Fn(torch.sin), X, require_full_compilation=True).engines) == 1
    assert len(trtsplit.compile(Fn(torch.t), X, require_full_compilation=True).engines) == 1


@needs_no_gpu
def test_running_in_pytorch_is_said_once(warnings_logged):
    compiled = dry(Fn(torch.sin), dryrun=False)
    compiled(*X), compiled(*X)
    assert warnings_logged() == [
        "CUDA is not available, so the TensorRT segments run in PyTorch, not as engines."
    ]


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (Fn(torch.sin), {"min_block_size": 5}, "no segment reaches min_block_size=5"),
        (Fn(torch.sin), {"torch_executed_ops": ["aten.sin"]}, "torch_executed_ops names aten.sin"),
        (Fn(lambda x: x), {}, "computes nothing"),
        (Fn(torch.sin), {"torch_executed_ops": ["aten.cos"]}, "'aten.cos' matches nothing"),
        (Fn(torch.sin), {"torch_executed_modules": ["head"]}, "'head' matches nothing"),
        (Fn(torch.sin), {"dynamic_shapes": [{0: Dim.DYNAMIC}]}, "no upper bound"),
    ],
)
def test_warnings(model, settings, message, warnings_logged):
    dry(model, **settings)
    (warning,) = warnings_logged()
    assert message in warning


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_blok_size": 1}, "Did you mean 'min_block_size'"),
        ({"min_block_size": -1}, "min_block_size must be"),
        ({"torch_executed_ops": ["aten.tanhh"]}, "Did you mean 'aten.tanh'"),
        ({"torch_executed_ops": ["aten.add.Tensr"]}, "Did you mean 'aten.add.Tensor'"),
        ({"torch_executed_modules": [nn.ReLU()]}, "takes module classes"),
        ({"optimization_level": 9}, "from 0 to 5"),
        ({"truncate_double": "yes"}, "True or False"),
        ({"target_compute_capabilities": ["6.1"]}, "6.1|TensorRT-RTX"),
        ({"fallback_backend": "tvm"}, "inductor"),
        ({"max_engines": 0, "require_full_compilation": True}, "max_engines.*require_full_compilation"),
        (
            {"keep_whole_modules": [Block], "torch_executed_ops": ["gelu"]},
            "keep_whole_modules.*torch_executed_ops",
        ),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(trtsplit.SettingsError, match=message):
        dry(Stack(1), **settings)


def test_a_model_that_will_not_export():
    with pytest.raises(trtsplit.ModelError, match=r"(?s)can't be exported.*torch\.cond"):
        dry(Fn(lambda x: x + 1 if x.sum() > 0 else x))
    with pytest.raises(trtsplit.ModelError, match="example inputs"):
        trtsplit.compile(Stack())


def test_inductor_compiles_the_pytorch_segments():
    from torch._dynamo.utils import counters

    model, before = Fn(lambda x: x.sin().tanh().cos()), counters["stats"]["unique_graphs"]
    assert_matches(dry(model, torch_executed_ops=["tanh"], fallback_backend="inductor"), model, X)
    assert counters["stats"]["unique_graphs"] == before + 1


def test_verify_names_the_first_segment_that_diverges():
    model = Stack()
    compiled = dry(model, torch_executed_ops=["aten.gelu"])
    result = trtsplit.verify(compiled, model, X)
    assert result and not result.ran_engines and "No TensorRT engine was run" in str(result)
    assert all(check.compared for check in result.checks)
    other = copy.deepcopy(model)
    other.layers[1].down.bias.data += 0.01
    result = trtsplit.verify(compiled, other, X)
    assert not result and result.first_divergence == "_run_on_acc_4"


def test_verify_leaves_state_and_generator_alone():
    model = nn.Sequential(Counter(), nn.Dropout())
    compiled, state = dry(model), torch.get_rng_state()
    assert trtsplit.verify(compiled, model, X) and trtsplit.verify(compiled, model, X)
    assert not compiled.state_dict()["0.total"].any() and not model[0].total.any()
    assert torch.equal(state, torch.get_rng_state())


class Starred(nn.Module):
    def forward(self, *args, **kwargs):
        x, y = args[0]["x"], kwargs["y"]
        return x.sin().sum() + y.sum() if x.shape[0] % 2 == 0 and x.shape[0] > y.shape[0] else x.sum()


@pytest.mark.parametrize("strict", [False, True])
def test_branches_on_sizes_are_checked_at_each_call(strict, tmp_path, warnings_logged):
    def call(rows, others):
        return ({"x": rnd(rows, 4)},), {"y": rnd(others, 4)}

    (args, kwargs), shapes = call(6, 3), torch.export.ShapesCollection()
    shapes[args[0]["x"]] = shapes[kwargs["y"]] = {0: Dim.AUTO}
    program = torch.export.export(Starred(), args, kwargs, dynamic_shapes=shapes, strict=strict)
    dry(program, None, dryrun=False).save(tmp_path)
    loaded = trtsplit.load(tmp_path)
    assert not any("can't check" in warning for warning in warnings_logged())
    assert_matches(loaded, Starred(), *call(8, 5))
    for args, kwargs in (call(7, 3), call(4, 5)):
        with pytest.raises(trtsplit.ModelError, match="Export assumed"):
            loaded(*args, **kwargs)


def test_one_tensor_for_two_inputs():
    model = Fn2(lambda q, k: q - 2 * k)
    assert_matches(dry(model, (*X, *X)), model, (rnd(4, 4), rnd(4, 4, seed=1)))
    compiled, both = dry(Fn2(lambda x, y: x.add_(1) * y), (*X, *X)), rnd(2, 4, 4)
    assert compiled(both[0], both[1]).shape == (4, 4)
    with pytest.raises(trtsplit.ModelError, match="shares memory"):
        compiled(both[0], both[0])


def test_replaced_weights_and_buffers_are_noticed_and_rebuilt():
    model = nn.Sequential(nn.Linear(4, 4), Counter().eval())
    model.register_buffer("unsaved", torch.ones(1), persistent=False)
    compiled = dry(model)
    assert compiled.state_dict().keys() == model.state_dict().keys()

    def replace_state():
        compiled.get_submodule("1").total, model[1].total = torch.ones(4), torch.ones(4)

    for replace in (
        lambda: setattr(model[0], "bias", nn.Parameter(rnd(4))),
        lambda: model.__setitem__(0, nn.Linear(4, 4)),
        replace_state,
    ):
        replace()
        with pytest.raises(trtsplit.StaleWeightsError):
            compiled(*X)
        compiled.rebuild()
        assert_matches(compiled, model, X)
    twin, eager = copy.deepcopy(compiled), copy.deepcopy(model)
    assert_matches(compiled, model, X)
    assert_matches(twin, eager, X)
    model.half()
    with pytest.raises(trtsplit.StaleWeightsError, match="no longer"):
        compiled.rebuild()


def test_verify_is_not_fooled_by_masks_keys_or_keyword_order():
    def masked(scale):
        return Fn(lambda x: {"low": x.bfloat16().sin(), "y": (x * scale).masked_fill(x > -1, -1e9)})

    compiled = dry(masked(1.0))
    assert trtsplit.verify(compiled, masked(1.0), X) and not trtsplit.verify(compiled, masked(1.01), X)
    assert not trtsplit.verify(
        dry(Fn(lambda x: {"a": x + 1, "b": x + 2})), Fn(lambda x: {"b": x + 1, "a": x + 2}), X
    )
    model, x, y = Fn2(torch.sub), rnd(4), rnd(4, seed=1)
    assert trtsplit.verify(dry(model, (), kwargs={"x": x, "y": y}), model, (), {"y": y, "x": x})
