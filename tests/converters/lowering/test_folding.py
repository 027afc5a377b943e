"""Constant folding, and the recipe that repeats it."""

import pytest
import torch
from torch import nn
from torch.export import export

from tests.converters.lowering.lowered import Net, lower, ops
from tests.support import assert_matches
from trtsplit.common import torch_private as private
from trtsplit.converters.lowering import folding
from trtsplit.converters.torch_trt import lowering as stock
from trtsplit.pipeline.weights import weights_of

X = torch.randn(4, 4)


def mixed(m, x):
    halves = m.w.split(2)
    scale = torch.tensor([1.0, 2.0, 3.0, 4.0]) * m.b.sum().item()
    return x @ m.w.t() + (halves[0] * halves[1]).sum(0).exp() + scale + torch.arange(4), m.b * 2


@pytest.mark.parametrize("forced", [(), ("aten.exp",)])
def test_the_recipe_gives_the_constants_of_other_weights(forced):
    first, second = (Net(mixed, w=torch.randn(4, 4), b=torch.randn(4)) for _ in range(2))
    lowered = lower(export(first, (X,)), forced)
    assert "exp.default" not in ops(lowered.gm)
    assert_matches(lowered.gm, first, (X,))
    weights = weights_of(export(second, (X,)))
    tensors = {**weights, **folding.run(lowered.recipe, weights)}
    for node in lowered.gm.graph.find_nodes(op="get_attr"):
        private.attach(lowered.gm, node.target, tensors[node.target], replace=True)
    assert_matches(lowered.gm, second, (X,))


def test_relabelled_weights_are_not_copied():
    model = Net(lambda m, x: x @ m.w.view(4, 4).t() + m.w.clone().reshape(4, 4), w=torch.randn(16))
    lowered = lower(export(model, (X,)))
    constants = folding.run(lowered.recipe, {"w": model.w})
    assert constants and {t.data_ptr() for t in constants.values()} == {model.w.data_ptr()}
    assert_matches(lowered.gm, model, (X,))


def test_equal_constants_are_made_once_but_returned_apart():
    model = Net(lambda m, x: (x + torch.ones(4, 4).tril(), torch.ones(4, 4).tril(), torch.ones(4, 4).tril()))
    lowered = lower(export(model, (X,)))
    assert len(folding.run(lowered.recipe, {})) == 1
    _, a, b = lowered.gm(X)
    a.zero_()
    assert b.sum() == 10
    assert_matches(lowered.gm, model, (X,))


def test_a_returned_view_of_a_constant_may_be_written():
    model = Net(lambda m, x: torch.ones(9)[: x.shape[0]])
    gm = lower(export(model, (X,), dynamic_shapes=(({0: torch.export.Dim("n", max=8)},),))).gm
    gm(X).zero_()
    assert gm(X).sum() == 4


def test_a_large_repetition_is_left_to_the_engine():
    model = Net(lambda m, x: x + (m.w * 2).expand(2048, 1024).contiguous(), w=torch.randn(1024))
    x = torch.randn(1024)
    lowered = lower(export(model, (x,)))
    assert [t.numel() for t in folding.run(lowered.recipe, {"w": model.w}).values()] == [1024]
    assert_matches(lowered.gm, model, (x,))


def test_a_huge_result_is_never_computed():
    model = Net(lambda m, x: x + (m.w[:, None] * m.w).sum(0), w=torch.randn(1 << 18))
    assert "mul.Tensor" in ops(lower(export(model, (model.w.clone(),))).gm)


def test_draws_and_written_buffers_are_not_folded():
    model = Net(lambda m, x: x + torch.rand(4) + m.count.add_(1) * 2, count=torch.zeros(4))
    assert {"rand.default", "copy_.default", "mul.Tensor"} <= {*ops(lower(export(model, (X,))).gm)}


def test_a_shape_that_depends_on_weights_has_no_recipe():
    model = Net(lambda m, x: x[m.w.nonzero()[:, 0]], w=torch.tensor([1, 0, 1, 0]))
    lowered = lower(export(model, (X,)))
    assert lowered.recipe is None and "shape" in lowered.unrepeatable
    assert_matches(lowered.gm, model, (X,))


def test_a_users_pass_leaves_no_recipe():
    from torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass import (
        _aten_lowering_pass,
        _remove_lowering_pass,
    )

    def mine(gm, settings):
        return gm

    program = export(nn.Linear(4, 4), (X,))
    assert lower(program).recipe is not None
    _aten_lowering_pass(index=0)(mine)
    try:
        lowered = lower(program)
    finally:
        _remove_lowering_pass(index=0)
    assert lowered.recipe is None and "mine" in lowered.unrepeatable


def test_torch_tensorrts_exclusion_rules_hold():
    from torch_tensorrt.dynamo.lowering import constant_fold_exclusions as rules

    assert all(map(stock.is_stock, [*stock.fold_exclusion_rules(), *stock.pre_lowering_passes()]))
    rules.register_constant_fold_exclusion_rule("exp")(
        lambda n: [n] * (n.target is torch.ops.aten.exp.default)
    )
    try:
        lowered = lower(export(Net(lambda m, x: x + m.w.sin().exp().cos(), w=X.clone()), (X,)))
    finally:
        rules.unregister_constant_fold_exclusion_rule("exp")
    assert ops(lowered.gm) == ["exp.default", "cos.default", "add.Tensor"]


def test_memory_that_is_not_set_is_folded_to_zeros():
    def function(m, x):
        blanks = torch.empty(4, 4), torch.empty_strided((4, 4), (8, 2)), m.w.new_empty_strided((4, 4), (1, 4))
        return [x + blank for blank in blanks]

    recipe = lower(export(Net(function, w=X), (X,))).recipe
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        constants = folding.run(recipe, {"w": X})
    finally:
        torch.use_deterministic_algorithms(False)
    assert constants and not any(tensor.any() for tensor in constants.values())
