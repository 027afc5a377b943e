"""What a compiled model checks at each call: its inputs and its weights."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import trtsplit
from tests.cases import Fn2, rnd
from tests.models import Counter, Nested, Stack, X, dry
from tests.support import (
    assert_matches,
    assert_same,
)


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
