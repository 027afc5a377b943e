import dataclasses
import json
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.export import export

from tests.distributed.models import Block, block_plan
from tests.distributed.pool import mesh, on_ranks
from trtsplit.distributed import PeerError, expand, scatter_weights
from trtsplit.distributed.ranks import Ranks
from trtsplit.errors import PlanError


def place_in(group):
    return Ranks(group.group_name, group.size(), group.rank())


@on_ranks(3)
def test_share_gives_the_union_and_agree_names_the_odd_rank():
    ranks = place_in(dist.group.WORLD)
    assert Ranks(**json.loads(json.dumps(dataclasses.asdict(ranks)))) == ranks
    assert ranks.share([["b", "é"], [], ["a", "b"]][ranks.rank]) == ["a", "b", "é"]
    with pytest.raises(PlanError, match=r"ranks \[0, 2\] have aaa; ranks \[1\] have bbb"):
        ranks.agree("bbb" if ranks.rank == 1 else "aaa")
    with pytest.raises(PlanError, match="out of step"):
        ranks.share([]) if ranks.rank else ranks.agree("aaa")
    ranks.agree("aaa")


@on_ranks()
def test_a_missing_rank_is_named_and_the_group_still_works():
    ranks = place_in(dist.new_group(timeout=timedelta(seconds=1)))
    if ranks.rank == 0:
        with pytest.raises(PeerError, match=r"after 1 s waiting for ranks \[1\]"):
            ranks.agree("a")
    dist.barrier()
    assert ranks.share([str(ranks.rank)]) == ["0", "1"]


@on_ranks()
def test_a_model_in_the_wrong_place_raises_on_every_rank():
    ranks = place_in(dist.group.WORLD)
    with pytest.raises(PlanError, match=r"rank 0 of 2 .* process is rank 1 of 2"):
        dataclasses.replace(ranks, rank=0).agree("a")
    with pytest.raises(PlanError, match="doesn't exist here"):
        dataclasses.replace(ranks, group="elsewhere").agree("a")


@on_ranks()
def test_ranks_that_expanded_differently_raise_at_the_first_call():
    model, x = Block(), torch.randn(2, 6, 12)
    program, odd = export(model, (x,)), dist.get_rank() == 1
    for part in (
        expand(program, mesh(), block_plan(sequence=odd)),
        expand(program, mesh(), block_plan(sequence=True), layout=odd),
    ):
        with pytest.raises(PlanError, match="expanded different graphs"):
            part(x)


@on_ranks()
def test_shards_of_different_weights_raise_until_they_are_replaced():
    model, x = Block(), torch.randn(2, 6, 12)
    torch.manual_seed(dist.get_rank())
    part = expand(export(Block(), (x,)), mesh(), block_plan())
    with pytest.raises(PlanError, match="different weights"):
        part(x)
    scatter_weights(part, None if dist.get_rank() else model.state_dict())
    torch.testing.assert_close(part(x), model(x))
