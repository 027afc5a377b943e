"""Each of these fails when a private part of torch that distributed/ relies on changes."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Shard, distribute_tensor

from tests.distributed.pool import mesh, on_ranks
from trtsplit.distributed import torch_private
from trtsplit.distributed.sharding.local_ops import take_shard


def test_dtensor_lists_a_rule_as_outputs_then_inputs():
    mm, operands = torch.ops.aten.mm.default, (torch_private.describe((4, 4), torch.float32),) * 2
    assert [Partial("sum"), 1, 0] in torch_private.dtensor_rule(mm)(mm, operands, {})
    assert torch_private.dtensor_rule(torch.ops.aten.linear.default) is None


def test_tensors_are_concatenated_flat_in_row_major_order():
    x = torch.arange(4).view(2, 2)
    assert torch_private.concatenate_flat([x.t(), x[0, 1]]).tolist() == [0, 2, 1, 3, 1]
    torch_private.copy_from_flat([x.t()], torch.arange(4))
    assert x.tolist() == [[0, 2], [1, 3]]


@on_ranks()
def test_a_shard_in_blocks_is_what_dtensor_means_by_it():
    x = torch.arange(24.0).view(2, 12)
    assert torch_private.shard(1) == Shard(1)
    for blocks in 1, 3:
        placement = torch_private.shard(1, blocks)
        assert torch_private.split_of(placement) == (1, blocks)
        expected = distribute_tensor(x, mesh(), [placement]).to_local()
        assert torch.equal(take_shard(x, 1, blocks, dist.get_rank(), 2), expected)


@on_ranks()
def test_a_group_is_found_by_name_with_its_timeout():
    group = dist.new_group(timeout=timedelta(seconds=77))
    assert torch_private.group_named(group.group_name) is group
    assert torch_private.group_timeout(group) == timedelta(seconds=77)
