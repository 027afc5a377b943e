"""A model that changes after its compile, or that isn't ready for one."""

import pytest
import torch
from torch import nn

import trtsplit
from tests.cases import rnd
from tests.networks import through_networks
from tests.support import assert_matches

X = (rnd(4, 4),)


class Adapters(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapters = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)})
        self.active, self.scale = "a", 1.0

    def forward(self, x):
        return self.adapters[self.active](x) * self.scale


def test_rebuild_follows_a_change_to_the_traced_program():
    model = Adapters()
    compiled = trtsplit.compile(model, X, min_block_size=1)
    planned = trtsplit.compile(model, X, plan=compiled.plan)
    model.active, model.scale = "b", 3.0
    compiled.rebuild()
    assert_matches(through_networks(compiled), model, X)
    with pytest.raises(trtsplit.PlanError, match="different graph"):
        planned.rebuild()


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4)])
@pytest.mark.parametrize("exported", [False, True])
def test_training_mode_is_warned_of_where_it_matters(layer, exported, warnings_logged):
    def warned(model):
        before = len(warnings_logged())
        trtsplit.compile(torch.export.export(model, X) if exported else model, X, dryrun=True)
        return any("model.eval()" in warning for warning in warnings_logged()[before:])

    model = nn.Sequential(nn.Linear(4, 4), layer)
    assert [warned(model.train()), warned(model.eval()), warned(model[0].train())] == [True, False, False]
