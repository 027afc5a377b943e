import math
import operator
import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.converters.healing.support import (
    accepts,
    assert_same,
    aten,
    build,
    check,
    export,
    heal,
    healer,
    lowered,
    one_node,
    table,
    tensorrt,  # noqa: F401
)
from trtsplit.converters.healing import healer as healing
from trtsplit.converters.healing.healer import Healer, apply, register_rewrite
from trtsplit.errors import SettingsError


@torch.library.custom_op("healing_test::shift", mutates_args=())
def shift(x: torch.Tensor, by: float = 2.0) -> torch.Tensor:
    return x + by


@torch.library.custom_op("healing_test::gpu_only", mutates_args=(), device_types="cuda")
def gpu_only(x: torch.Tensor) -> torch.Tensor:
    return x + 1


shift.register_fake(lambda x, by=2.0: x + by)
gpu_only.register_fake(torch.empty_like)
SHIFT = torch.ops.healing_test.shift.default


@pytest.fixture(autouse=True)
def no_user_rules(monkeypatch):
    monkeypatch.setattr(healing, "_USER_RULES", {})


def find(gm, target):
    return next(node for node in gm.graph.nodes if node.target is target)


def shift_node(shape=(4, 50)):
    return one_node(SHIFT, torch.randn(shape))[1]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 3, 1)
        self.pool = torch.nn.AvgPool2d(3, 2, ceil_mode=True)

    def forward(self, x):
        values, indices = (self.pool(self.conv(x)) + self.pool(x)).max(1)
        return {"values": values.relu(), "indices": indices}


def rewrites_of(gm):
    finder = healer()
    calls = [n for n in gm.graph.nodes if n.op == "call_function" and not accepts(n)]
    return {node: found for node in calls if (found := finder.rewrite(node))}


def test_apply_makes_a_new_module_and_keeps_the_rest():
    net, x = Net(), torch.randn(1, 3, 8, 8)
    gm = lowered(net, x)
    before = str(gm.graph), {n.name: dict(n.meta) for n in gm.graph.nodes}, set(gm.state_dict())
    rewrites = rewrites_of(gm)
    healed, names = apply(gm, rewrites)

    assert (str(gm.graph), {n.name: n.meta for n in gm.graph.nodes}, set(gm.state_dict())) == before
    assert_same(healed(x), net(x))
    assert list(healed(x)) == ["values", "indices"]
    assert healed.fn.conv.weight is gm.fn.conv.weight
    assert list(names) == ["avg_pool2d", "avg_pool2d_1", "max_1"]
    nodes = {node.name: node for node in healed.graph.nodes}
    kept = [n.name for n in gm.graph.nodes if n not in rewrites and n.target is not operator.getitem]
    assert [name for name in nodes if "_healed_" not in name] == kept
    for original in rewrites:
        for new in map(nodes.get, names[original.name]):
            assert new.op == "call_function"
            assert new.meta["val"].fake_mode is nodes["relu"].meta["val"].fake_mode
            assert new.meta["stack_trace"] == original.meta["stack_trace"]
            assert new.meta["nn_module_stack"] == original.meta["nn_module_stack"]
            assert new.meta["nn_module_stack"] is not original.meta["nn_module_stack"]
    build(healed)


def test_names_do_not_depend_on_the_other_rewrites():
    gm = lowered(Net(), torch.randn(1, 3, 8, 8))
    rewrites = rewrites_of(gm)
    _, together = apply(gm, rewrites)
    for node, rewrite in rewrites.items():
        assert apply(gm, {node: rewrite})[1] == {node.name: together[node.name]}


def test_a_name_that_is_taken_is_avoided():
    gm, node, (x,) = one_node(aten.avg_pool2d.default, torch.randn(1, 1, 4, 4), [2, 2], ceil_mode=True)
    node.args[0].name = f"{node.name}_healed_0"
    healed, names = apply(gm, {node: healer().rewrite(node)})
    assert names == {node.name: [f"{node.name}_healed_0_"]}
    assert_same(healed(x), F.avg_pool2d(x, 2))


def test_equal_calls_share_a_rewrite_and_others_do_not():
    finder = healer()

    def rewrite(dtype=torch.float32, size=8, kernel=3):
        x = torch.ones(1, 1, size, size, dtype=dtype)
        return finder.rewrite(one_node(aten.avg_pool2d.default, x, [kernel], [2], ceil_mode=True)[1])

    found = [rewrite(), rewrite(torch.float16), rewrite(size=9), rewrite(kernel=2)]
    assert rewrite() is found[0]
    assert len({id(each) for each in found}) == 4


def test_a_tensor_passed_twice_is_not_confused_with_two_tensors():
    gm = lowered(lambda a, b: (torch.fmax(a, a), torch.fmax(a, b)), torch.randn(5), torch.randn(5))
    a, b = torch.randn(2, 5)
    assert_same(heal(gm)(a, b), gm(a, b))


def test_a_buffer_that_is_written_is_not_folded():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(3))

        def forward(self, x):
            result = shift(self.seen) * x
            self.seen.add_(1)
            return result

    register_rewrite(shift, torch.add)
    x = torch.ones(3)
    gm = export(Counter(), x).run_decompositions(table()).module()
    node = find(gm, SHIFT)
    healed, _ = apply(gm, {node: healer().rewrite(node)})
    assert [healed(x)[0].item() for _ in range(3)] == [2, 3, 4]


@pytest.mark.parametrize(
    ("op", "args", "read"),
    [
        (aten.all.default, (torch.rand(3, 4) < 0.9,), None),
        (aten.all.dim, (torch.randn(3, 4).round(), 1), None),
        (aten.addmv.default, (torch.randn(3), torch.randn(3, 4), torch.randn(4)), None),
        (aten.aminmax.default, (torch.randn(3, 4),), [0, 1]),
        (aten.native_group_norm.default, (torch.randn(2, 4, 5), None, None, 2, 4, 5, 2, 1e-5), [0, 2]),
        (aten._weight_norm_interface.default, (torch.randn(4, 5), torch.randn(4, 1)), [0]),
        (aten.isin.Tensor_Tensor, (torch.arange(9), torch.tensor([2, 5])), None),
        (aten.channel_shuffle.default, (torch.randn(1, 6, 2, 2), 2), None),
    ],
)
def test_rules_from_torch(op, args, read):
    assert healer().rewrite(one_node(op, *args, read=read)[1]).rule.startswith("torch:")
    build(check(op, *args, read=read))


def test_a_wrong_rule_from_torch_is_skipped_silently(monkeypatch):
    monkeypatch.setitem(torch._decomp.decomposition_table, SHIFT, lambda x, by: x + by)
    assert healer().rewrite(shift_node()).rule == "torch:shift"
    monkeypatch.setitem(torch._decomp.decomposition_table, SHIFT, lambda x, by: x - by)
    with warnings.catch_warnings(action="error"):
        assert healer().rewrite(shift_node()) is None


def test_prims_left_by_lowering_with_dynamic_sizes():
    def fn(x):
        return x.var(1, keepdim=True) + x

    healed = heal(lowered(fn, torch.randn(3, 4), dynamic=[(0,)]))
    x = torch.randn(6, 4)
    assert_same(healed(x), fn(x))
    build(healed)


@pytest.mark.parametrize(
    "fn",
    [
        torch.lgamma,
        torch.unique_consecutive,
        lambda x: torch.fft.fft(x).real,
        torch.bernoulli,
        lambda x: x[0].item(),
    ],
)
def test_what_has_no_replacement_gives_none(fn):
    gm = export(fn, torch.rand(8)).run_decompositions(table()).module()
    refused = [n for n in gm.graph.nodes if n.op == "call_function" and not accepts(n)]
    assert healer().rewrite(refused[0]) is None
    assert all(healer().rewrite(n) is None for n in gm.graph.nodes if n.op != "call_function")


def test_a_failing_predicate_or_missing_metadata_gives_none():
    _, node, _ = one_node(aten.all.default, torch.ones(3))
    assert Healer(lambda node: 1 / 0, table()).rewrite(node) is None
    assert Healer(lambda node: False, table()).rewrite(node) is None
    del node.args[0].meta["val"]
    assert healer().rewrite(node) is None


def test_a_replacement_never_holds_the_call_it_replaces():
    _, node, _ = one_node(aten.avg_pool2d.default, torch.randn(1, 1, 4, 4), [2, 2], [2, 2], [0, 0], False)
    assert accepts(node)
    assert healer().rewrite(node) is None
    register_rewrite(aten.relu, lambda x: x.relu() * 1)
    with pytest.warns(UserWarning, match="needs aten.relu.default"):
        assert healer().rewrite(one_node(aten.relu.default, torch.randn(3))[1]).rule == "torch:relu"


def test_users_rules_come_first_and_the_newest_leads():
    _, node, _ = one_node(aten.avg_pool2d.default, torch.randn(1, 1, 4, 4), [4, 4], ceil_mode=True)
    assert healer().rewrite(node).rule == "avg_pool"

    @register_rewrite(aten.avg_pool2d.default)
    def whole(x, kernel, stride, padding, ceil_mode, count_include_pad, divisor):
        return x.mean((2, 3), keepdim=True)

    register_rewrite(aten.avg_pool2d, lambda *args: NotImplemented)
    assert healer().rewrite(node).rule == "user:whole"
    register_rewrite(aten.avg_pool2d, lambda *args: whole(*args))
    assert healer().rewrite(node).rule == "user:<lambda>"


def in_place(x, by):
    result = x.clone()
    result[0] += by
    result[1:].add_(by)
    return result


OFFSET = torch.tensor(2.0)


@pytest.mark.parametrize(
    "rule",
    [
        lambda x, by: x + by,
        lambda x: x + 2,
        lambda x, by: x + OFFSET,
        lambda x, by: x + torch.tensor([by]) * torch.ones(x.shape[-1]),
        lambda x, by: F.max_pool1d(x, 1, ceil_mode=True) + (torch.zeros_like(x) == 0).all() * by,
        in_place,
    ],
)
def test_a_users_rule_for_a_custom_op(rule):
    assert register_rewrite(shift, rule) is rule
    with warnings.catch_warnings(action="error", category=UserWarning):
        build(check(SHIFT, torch.randn(4, 50)))


@pytest.mark.parametrize(
    ("rule", "why"),
    [
        (lambda x, by: x + by + 0.01, "other results than the op on ordinary values"),
        (lambda x, by: x.clamp(max=30) + by, "large values"),
        (lambda x, by: x + by + (x - x), "infinities and NaN"),
        (lambda x, by: x * x / x + by, "ties and zeros"),
        (lambda x, by: (x + by).half(), "returns torch.float16"),
        (lambda x, by: (x + by)[:1], r"\[1, 50\]"),
        (lambda x, by: 3, "doesn't return a tensor"),
        (lambda x, by: x.add_(by), "in place"),
        (lambda x, by: x + by + 0 * torch.rand(1), "random"),
        (lambda x, by: x + by + 0 * x.lgamma(), "needs aten.lgamma.default"),
        (lambda x, by: x + by if x.sum() > 0 else x, "can't be traced"),
        (lambda x, by: x.missing, "AttributeError"),
        (lambda x, by: sum([x * 0] * 200, x + by), "more than 128 ops"),
        (lambda x, by: shift(x, by + 1) - 1, "needs healing_test.shift"),
        (lambda x, by: x.as_strided(x.shape, x.stride()) + by, "needs aten.as_strided"),
    ],
)
def test_a_bad_rule_is_skipped_with_a_warning(rule, why):
    register_rewrite(shift, rule)
    with pytest.warns(UserWarning, match=f"user:<lambda> for healing_test.shift.default is not used.*{why}"):
        assert healer().rewrite(shift_node()) is None


def test_integers_are_promoted_before_they_meet_a_python_float():
    register_rewrite(shift, lambda x, by: x + by)
    healed = check(SHIFT, torch.arange(4), 0.5)
    assert find(healed, aten.add.Tensor).args[0].meta["val"].dtype == torch.float32


def test_a_large_call_is_checked_on_small_tensors():
    gm = export(shift, torch.ones(1).expand(1 << 20, 1 << 16))
    node = find(gm, SHIFT)
    register_rewrite(shift, lambda x, by: x - by)
    with pytest.warns(UserWarning, match="other results"):
        assert healer().rewrite(node) is None
    register_rewrite(shift, lambda x, by: x + by)
    assert healer().rewrite(node) is not None


def test_a_rule_for_an_op_that_cannot_run_is_used_with_a_warning():
    register_rewrite(gpu_only, lambda x: x + 1)
    node = find(export(gpu_only, torch.ones(3)), torch.ops.healing_test.gpu_only.default)
    with pytest.warns(UserWarning, match="unchecked"):
        assert healer().rewrite(node) is not None


def test_the_check_leaves_the_rng_alone_and_ignores_autocast():
    register_rewrite(shift, lambda x, by: (x[..., None, None] @ torch.ones(1, 1))[..., 0, 0] + by)
    node, state = shift_node(), torch.get_rng_state()
    with torch.autocast("cpu"):
        assert healer().rewrite(node) is not None
    assert torch.equal(torch.get_rng_state(), state)


def test_no_shape_guard_is_added_or_needed():
    gm = lowered(shift, torch.randn(6, 5), dynamic=[(0,)])
    node = find(gm, SHIFT)
    env = node.meta["val"].fake_mode.shape_env
    before = list(env.guards), dict(env.var_to_range), dict(env.replacements)
    for rule in (lambda x, by: x + by if x.shape[0] < 40 else x, lambda x, by: x + torch.full((6, 1), by)):
        healing._USER_RULES.clear()
        register_rewrite(shift, rule)
        with pytest.warns(UserWarning, match="only for some of the dynamic sizes"):
            assert healer().rewrite(node) is None
    register_rewrite(shift, lambda x, by: (x.reshape(-1) + by).reshape(x.shape))
    healed = heal(gm)
    assert (env.guards, env.var_to_range, env.replacements) == before
    assert_same(healed(torch.zeros(50, 5)), torch.full((50, 5), 2.0))


def test_sizes_that_depend_on_the_data():
    def fn(x):
        return shift(x[x > 0]).sum()

    register_rewrite(shift, lambda x, by: x + by)
    x = torch.tensor([1.0, -1.0, math.pi])
    gm = lowered(fn, x)
    node = find(gm, SHIFT)
    healed, _ = apply(gm, {node: healer().rewrite(node)})
    assert_same([healed(x), healed(-x.abs())], [fn(x), fn(-x.abs())])


@pytest.mark.parametrize(("op", "fn"), [(torch.erfc, abs), ("aten.erfc", abs), (aten.erfc, 3)])
def test_register_rewrite_refuses_bad_arguments(op, fn):
    with pytest.raises(SettingsError, match=r"operator such as|must be a function"):
        register_rewrite(op, fn)
