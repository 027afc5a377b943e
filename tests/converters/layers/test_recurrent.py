"""LSTM, GRU and RNN stay whole, and become loops."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import trtsplit
from tests.converters.layers.runner import Case, case_tests
from tests.flow_models import eagerly, rnd
from tests.networks import on_networks_and_engines
from tests.support import assert_matches

BATCH, LENGTH = Dim("batch", max=8), Dim("length", max=1000)
CLOSE = {"rtol": 2e-3, "atol": 2e-3}


def layer(kind, *args, **options):
    torch.manual_seed(0)
    return kind(*args, **options).eval()


def case(module, args, dynamic=None, others=(), tolerance=CLOSE):
    """With the default min_block_size, which one such layer must fill."""
    return Case(module, args, dynamic, others, tolerance, {"min_block_size": 5})


test_network, test_engine = case_tests(
    {
        "deep_lstm_with_projections_and_states": case(
            layer(nn.LSTM, 3, 6, 2, bidirectional=True, proj_size=4),
            (rnd(5, 2, 3), (rnd(4, 2, 4), rnd(4, 2, 6))),
            ({0: LENGTH, 1: BATCH}, ({1: BATCH}, {1: BATCH})),
            [(rnd(1, 3, 3), (rnd(4, 3, 4), rnd(4, 3, 6))), (rnd(9, 1, 3), (rnd(4, 1, 4), rnd(4, 1, 6)))],
        ),
        "lstm_with_projections_and_no_bias": case(
            layer(nn.LSTM, 3, 6, bias=False, proj_size=2, batch_first=True), (rnd(2, 4, 3),)
        ),
        "half_lstm": case(
            layer(nn.LSTM, 3, 4).half(), (rnd(4, 2, 3).half(),), tolerance={"rtol": 2e-2, "atol": 5e-3}
        ),
        "gru_of_any_length": case(
            layer(nn.GRU, 8, 16, batch_first=True),
            (rnd(2, 20, 8),),
            ({1: LENGTH},),
            [(rnd(2, 2, 8),), (rnd(2, 60, 8),)],
        ),
        "unbatched_gru_with_a_state": case(
            layer(nn.GRU, 3, 4, 2, bidirectional=True), (rnd(5, 3), rnd(4, 4))
        ),
        "tanh_rnn_with_idle_dropout": case(layer(nn.RNN, 3, 4, 2, dropout=0.5), (rnd(1, 2, 3),)),
        "relu_rnn_with_no_bias": case(
            layer(nn.RNN, 3, 4, nonlinearity="relu", bias=False, bidirectional=True, batch_first=True),
            (rnd(2, 5, 3),),
            ({0: BATCH},),
            [(rnd(7, 5, 3),)],
        ),
    }
)


@pytest.mark.slow
def test_neither_the_graph_nor_the_engine_grows_with_the_length():
    model = layer(nn.LSTM, 32, 64, 2, batch_first=True, bidirectional=True)
    short, long = (trtsplit.compile(model, (rnd(2, length, 32),)) for length in (10, 1000))
    assert [node.op for node in short.plan.nodes] == [node.op for node in long.plan.nodes]
    (few,), (many,) = short.engines.values(), long.engines.values()
    assert len(many) < 2 * len(few)  # the builder picks other kernels for other sizes


def test_flops_are_those_of_the_steps():
    model, x = layer(nn.GRU, 3, 4, 2, bidirectional=True), rnd(5, 2, 3)
    with FlopCounterMode(display=False) as counter:
        model(x)
    plan = trtsplit.compile(model, (x,), dryrun=True).plan
    assert sum(node.flops for node in plan.nodes) == counter.get_total_flops() > 0


class Tagger(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 4, 2, batch_first=True, **options), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.lstm(x.sin())[0].reshape(-1, 4))


@on_networks_and_engines
def test_a_program_that_the_user_exported(through):
    class Frozen(Tagger):
        forward = torch.no_grad()(Tagger.forward)  # which export turns into a graph of its own

    model, args = layer(Frozen), (rnd(2, 6, 3),)
    compiled = trtsplit.compile(torch.export.export(model, args), dryrun=True)
    assert [node.op for node in compiled.plan.nodes].count("aten.lstm.input") == 1
    assert_matches(through(compiled), model, args, **CLOSE)


@pytest.mark.parametrize(
    "forced", [{"torch_executed_ops": ["aten.lstm"]}, {"torch_executed_modules": [nn.LSTM]}], ids=str
)
def test_forced_into_pytorch_it_is_one_call(forced, tmp_path):
    model = layer(Tagger)
    compiled = trtsplit.compile(
        model, (rnd(2, 6, 3),), dynamic_shapes=({1: LENGTH},), min_block_size=1, **forced
    )
    assert [node.op for node in compiled.plan.fallbacks if node.role == "compute"] == ["aten.lstm.input"]
    compiled.save(tmp_path / "saved")
    assert_matches(trtsplit.load(tmp_path / "saved"), model, (rnd(2, 40, 3),), **CLOSE)


def test_dropout_in_training_draws_as_eager_does():
    model, args = layer(Tagger, dropout=0.5).train(), (rnd(2, 6, 3),)
    compiled = trtsplit.compile(model, args, dryrun=True)
    assert [node.reason.kind for node in compiled.plan.nodes if node.op == "aten.lstm.input"] == ["random"]
    assert_matches(compiled, model, args)


def test_a_packed_sequence_is_refused():
    class Packed(Tagger):
        def forward(self, x):
            return self.lstm(pack_padded_sequence(x, [6, 3], batch_first=True))[1]

    with pytest.raises(trtsplit.ModelError, match="doesn't take a PackedSequence"):
        trtsplit.compile(layer(Packed), (rnd(2, 6, 3),))


@pytest.mark.slow
@on_networks_and_engines
def test_inside_a_branch(through):
    class Maybe(Tagger):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.lstm(x)[0][..., :3].contiguous(), torch.sin, (x,))

    model, x = layer(Maybe), rnd(2, 6, 3).abs()
    compiled = trtsplit.compile(model, (x,), dynamic_shapes=({1: LENGTH},), dryrun=True)
    assert not compiled.plan.fallbacks
    assert_matches(through(compiled), eagerly(model), (rnd(2, 9, 3).abs(),), **CLOSE)
