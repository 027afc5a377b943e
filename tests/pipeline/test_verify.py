"""``trtsplit.verify``."""

import copy

import pytest
import torch
from torch import nn

import trtsplit
from tests.cases import Fn, Fn2, rnd
from tests.models import Counter, Stack, X, dry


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


def test_verify_leaves_buffers_alone_that_only_the_model_given_writes():
    class Steps(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()))
            self.register_buffer("unset", torch.tensor(torch.nan).expand(3))

        def forward(self, x):
            if self.training:
                self.steps = self.steps + 1
            return x + self.steps

    model = nn.Sequential(nn.BatchNorm1d(4), Steps()).eval()
    compiled, before = dry(model), copy.deepcopy(model.state_dict())
    assert not trtsplit.verify(compiled, model.train(), X)
    torch.testing.assert_close(model.state_dict(), before, equal_nan=True)
    assert trtsplit.verify(compiled, model.eval(), X)


def test_verify_says_which_argument_is_wrong():
    model = Stack()
    compiled = dry(model)
    with pytest.raises(trtsplit.ModelError, match="first, not Stack"):
        trtsplit.verify(model, compiled, X)
    with pytest.raises(trtsplit.SettingsError, match="numbers"):
        trtsplit.verify(compiled, model, X, rtol="1e-3")


def test_verify_points_at_other_weights_training_mode_and_nan(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval()
    trtsplit.compile(model, X, min_block_size=1).save(tmp_path / "saved")
    loaded, other = trtsplit.load(tmp_path / "saved"), copy.deepcopy(model)
    other[0].bias.data += 1
    assert not trtsplit.verify(loaded, model, X).hints
    assert "other weights than the compiled one: 0.bias." in str(trtsplit.verify(loaded, other, X))
    assert "all NaN" in str(trtsplit.verify(loaded, model, X[0] * torch.nan))
    (hint,) = trtsplit.verify(loaded, model.train(), X).hints
    assert "training mode" in hint


def test_verify_compares_values_in_the_types_that_enable_autocast_chose():
    model, other = (nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval() for _ in range(2))
    compiled = dry(model, enable_autocast=True, autocast_low_precision_type=torch.float16)
    assert trtsplit.verify(compiled, model, X) and not trtsplit.verify(compiled, other, X)
