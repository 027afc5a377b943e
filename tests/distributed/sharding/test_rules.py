"""Ops on an operand sharded along each dimension in turn, against the whole computation."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import SequenceParallel
from torch.export import export

from tests.distributed.models import Then, check, collectives
from tests.distributed.pool import mesh, on_ranks
from trtsplit.distributed import expand
from trtsplit.distributed.sharding import rules
from trtsplit.distributed.sharding.rules import REPLICATE, SUM, Call, Operand
from trtsplit.errors import ModelError, SettingsError

SHAPE = (2, 4, 6, 8)


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel()).view(shape).sin()


# name: (function, the dimensions whose shard must get through without being gathered)
OPS = {
    "broadcast": (lambda x: x * ramp(4, 1, 8) + ramp(6, 1), "0123"),
    "where": (lambda x: torch.where(x > 0, x, ramp(8)).masked_fill(ramp(6, 8) > 0, 2), "0123"),
    "sum": (lambda x: x.sum(1).exp() + x.mean(1) + x.sum(), "0123"),
    "max": (lambda x: x.amax(1) + x.argmax(1) + x.max(1).values + (x > 0).any(1), "023"),
    "softmax": (lambda x: x.softmax(2), "013"),
    "layer_norm": (lambda x: F.layer_norm(x, (6, 8), ramp(6, 8)) + F.rms_norm(x, (8,)), "01"),
    "group_norm": (lambda x: F.group_norm(x, 2), ""),
    "cast": (lambda x: (x * 9).long().type_as(x).half().float(), "0123"),
    "slice": (lambda x: x[:, 1:3, :, 1], "02"),
    "chunk": (lambda x: x.chunk(2, -1)[1] * x.split([4, 4], 3)[0], "012"),
    "unbind": (lambda x: x.unbind(1)[2], "023"),
    "permute": (lambda x: x.permute(3, 0, -2, 1).transpose(0, -1).mT, "0123"),
    "merge": (lambda x: x.view(8, 48).sin().reshape(-1).view_as(x), "0123"),
    "split": (lambda x: x.unflatten(-1, (2, 4)).flatten(0, 1), "0123"),
    "squeeze": (lambda x: x[None].unsqueeze(3).squeeze().unsqueeze(1).squeeze(0), "0123"),
    "expand": (lambda x: x[:, :, None].expand(3, 2, -1, 2, 6, 8), "0123"),
    "repeat": (lambda x: x.repeat(2, 1, 3, 1, 1).repeat_interleave(2, 3), "023"),
    "new": (lambda x: x.new_ones(x.shape) + x.new_zeros(8) + torch.ones_like(x), "0123"),
    "linear": (lambda x: F.linear(x, ramp(2, 8), ramp(2)), "012"),
    "matmul": (lambda x: (x @ x.mT).sum(0) + (x @ ramp(8)).sum(), "013"),
    "einsum": (lambda x: torch.einsum("bhqd,bhkd->bhqk", x, x), "013"),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x, ramp(4, 6, 6)), "01"),
    "causal": (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), "01"),
    "grouped": (lambda x: F.scaled_dot_product_attention(x, *[ramp(2, 2, 6, 8)] * 2, enable_gqa=True), "01"),
    "conv": (lambda x: F.conv2d(x, ramp(4, 4, 3, 3), padding=1), "0"),
    "pad": (lambda x: F.pad(x, (1, 1)).cumsum(-1).roll(1, 3).flip(3), "012"),
    "index": (lambda x: x[:, torch.tensor([3, 0])].topk(2).indices, "02"),
    "tril": (lambda x: x.tril(), ""),
    "take": (lambda x: ramp(384).take_along_dim((x > 0).long()), ""),
    "loss": (lambda x: F.cross_entropy(x.view(48, 8), torch.arange(48) % 7 // 3, ignore_index=0), ""),
    "complex": (lambda x: torch.view_as_complex(x.view(2, 4, 6, 4, 2)) * 1j, "012"),
    "as_strided": (lambda x: x.as_strided((5, 7), (9, 2), 3), ""),
    "stack": (lambda x: torch.stack([ramp(*SHAPE), x, x.cos()], 2), "0123"),
    "cat": (lambda x: torch.cat([torch.empty(0), ramp(2, 4, 2, 8), x], -2), "013"),
}


@pytest.mark.parametrize("name", OPS)
@on_ranks()
def test_op(name):
    function, kept = OPS[name]
    model, x = Then(function), torch.randn(SHAPE)
    program, expected = export(model, (x,)), model(x)
    for dim in range(4):
        part = expand(program, mesh(), {"first": SequenceParallel(sequence_dim=dim)})
        torch.testing.assert_close(part(x), expected, atol=1e-4, rtol=1e-4, msg=f"sharded along {dim}")
        assert str(dim) not in kept or not part.replicated, (dim, part.replicated)


STEPS = [
    lambda x, r: x.transpose(r.randrange(x.ndim), r.randrange(x.ndim)),
    lambda x, r: x.reshape(r.choice([(6, 6, -1), (-1, 12), (36, 1, -1), (2, 3, -1, 6)])),
    lambda x, r: x.softmax(r.randrange(x.ndim)),
    lambda x, r: x - x.mean(r.randrange(x.ndim), keepdim=True),
    lambda x, r: x * ramp(*x.shape[r.randrange(x.ndim) :]),
    lambda x, r: F.linear(x, ramp(x.shape[-1], x.shape[-1]), ramp(x.shape[-1])).tanh(),
    lambda x, r: F.layer_norm(x + ramp(*x.shape), x.shape[-1:]),
    lambda x, r: torch.stack([x, x.cos()], dim := r.randrange(x.ndim)).sum(dim),
]


@pytest.mark.parametrize("size", [2, 3])
def test_random_chains(size):
    on_ranks(size)(random_chains)()


def random_chains():
    checked = 0
    for seed in range(25):

        def chain(x, seed=seed):
            r = random.Random(seed)
            for _ in range(6):
                x = r.choice(STEPS)(x, r)
            return x

        try:
            check(Then(chain), (torch.randn(6, 6, 12),), {"first": SequenceParallel(sequence_dim=seed % 3)})
            checked += 1
        except SettingsError as error:
            assert "groups" in str(error)
    assert checked > 15


def test_a_slice_that_covers_only_the_example_is_not_kept_sharded():
    x = Operand((2, 6), (2, 6), torch.float32, Shard(1))
    for dynamic in False, True:
        call = Call(torch.ops.aten.slice.Tensor, (x, 1, 0, 6), (), (x,), (x,), dynamic)
        assert (((Shard(1),), (Shard(1),)) in rules.dtensor_strategies(call)) != dynamic


@on_ranks()
def test_reading_past_a_sharded_view_is_refused():
    with pytest.raises(ModelError, match="as_strided"):
        check(
            Then(lambda x: x[1:].as_strided((3,), (1,), 0)),
            (torch.randn(2, 6),),
            {"first": SequenceParallel()},
        )


class Mixed(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.rows, self.columns, self.join = nn.Tanh(), nn.Sigmoid(), join

    def forward(self, x):
        return self.join([self.rows(x), x, *(self.columns(x * i) for i in range(3))])


@on_ranks()
def test_stack_and_cat_move_only_the_inputs_that_differ():
    plan = {"rows": SequenceParallel(sequence_dim=0), "columns": SequenceParallel(sequence_dim=1)}
    for join, moved in (torch.stack, 1), (torch.cat, 1), (lambda parts: torch.cat(parts, 1), 3):
        part = check(Mixed(join), (torch.randn(4, 6),), plan)
        assert collectives(part.graph) == {"all_gather": moved + 1}  # and the output


def join_call(op, placements, lengths):
    operands = tuple(Operand((n, 4, 4), (n, 4, 4), torch.float32, p) for p, n in zip(placements, lengths))
    shape = (len(operands), 2, 4, 4) if op is torch.ops.aten.stack.default else (sum(lengths), 4, 4)
    return Call(op, (operands, 0), (), operands, (Operand(shape, shape, torch.float32),), False)


def test_each_input_of_a_join_is_costed_from_its_own_placement():
    placements = [Shard(1), Shard(1), REPLICATE, SUM, Shard(2)]
    for lengths, followed in ([2, 2, 99, 2, 2], Shard(1)), ([2, 2, 99, 2, 6], Shard(2)):
        call = join_call(torch.ops.aten.cat.default, placements, lengths)
        assert list(rules.OWN_RULES[call.op](call, 2)) == [((followed,) * 5, (followed,))]


def test_a_join_costs_each_input_a_bounded_number_of_times(monkeypatch):
    costed, cost = [], rules.cost
    monkeypatch.setattr(rules, "cost", lambda *args: costed.append(1) or cost(*args))
    call = join_call(torch.ops.aten.stack.default, [Shard(i % 3) for i in range(900)], [2] * 900)
    assert len(list(rules.OWN_RULES[call.op](call, 2))) == 1
    assert len(costed) == 3 * 900
