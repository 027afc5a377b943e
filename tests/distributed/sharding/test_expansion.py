import copy
import inspect
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.export import Dim, export

from benchmarks.models import FirstOutput
from tests.distributed.models import Block, Then, block_plan, check, collectives, llama, llama_plan
from tests.distributed.pool import mesh, on_ranks
from trtsplit.distributed import expand
from trtsplit.distributed.sharding import propagation
from trtsplit.errors import ModelError, PlanError, SettingsError

BERT = "sentence-transformers/all-MiniLM-L6-v2"


def assert_same_shards(part, oracle):
    expected = {n: t.to_local() if isinstance(t, DTensor) else t for n, t in oracle.state_dict().items()}
    torch.testing.assert_close(part.state_dict(), expected, atol=0, rtol=0)


@on_ranks()
def test_llama_matches_dtensor_with_two_all_reduces_a_layer():
    model, ids = llama(), torch.randint(64, (2, 6))
    part = check(model, (ids,), llama_plan())
    assert collectives(part.graph) == {"all_reduce": 4}
    assert part.replicated == {}
    oracle = parallelize_module(model, mesh(), llama_plan())
    assert_same_shards(part, oracle)
    torch.testing.assert_close(part(ids).logits, oracle(ids).logits)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@on_ranks()
def test_sequence_parallel_llama_with_a_tied_sharded_vocabulary(attention):
    model = llama(tie_word_embeddings=True, attn_implementation=attention)
    part = check(model, (torch.randint(64, (2, 6)),), llama_plan(sequence=True, vocabulary=True))
    assert collectives(part.graph) == {"reduce_scatter": 5, "all_gather": 6}
    assert part.get_parameter("lm_head.weight") is part.get_parameter("model.embed_tokens.weight")


@on_ranks()
def test_a_decomposed_program_needs_no_more_collectives():
    model, ids = llama(1, attention_bias=True), torch.randint(64, (2, 6))
    part = expand(export(model, (ids,)).run_decompositions(), mesh(), llama_plan())
    torch.testing.assert_close(part(ids).logits, model(ids).logits)
    assert collectives(part.graph) == {"all_reduce": 2}


@pytest.mark.parametrize("size", [2, 3])
def test_sequence_parallel_block_matches_dtensor(size):
    on_ranks(size)(sequence_parallel_block)()


def sequence_parallel_block():
    model, x = Block(), torch.randn(2, 6, 12)
    part = check(model, (x,), block_plan(sequence=True))
    plan = block_plan(sequence=True) | {"up": ColwiseParallel(input_layouts=Shard(1))}
    oracle = parallelize_module(model, mesh(), plan)
    assert_same_shards(part, oracle)
    piece = oracle(x.chunk(mesh().size(), 1)[dist.get_rank()])
    torch.testing.assert_close(part(x), DTensor.from_local(piece, mesh(), [Shard(1)]).full_tensor())


@on_ranks()
def pretrained_bert():
    from transformers import AutoModel

    model = AutoModel.from_pretrained(BERT).eval()
    plan = {
        "encoder.layer.*.attention.self.query": ColwiseParallel(),
        "encoder.layer.*.attention.self.key": ColwiseParallel(),
        "encoder.layer.*.attention.self.value": ColwiseParallel(),
        "encoder.layer.*.attention.output.dense": RowwiseParallel(),
        "encoder.layer.*.intermediate.dense": ColwiseParallel(),
        "encoder.layer.*.output.dense": RowwiseParallel(),
    }
    args = torch.randint(1000, 9000, (2, 16)), (torch.arange(16) < torch.tensor([[16], [9]])).long()
    part = check(model, args, plan)
    assert collectives(part.graph) == {"all_reduce": 12}
    oracle = parallelize_module(model, mesh(), plan)
    assert_same_shards(part, oracle)
    torch.testing.assert_close(part(*args)[0], oracle(*args)[0], atol=1e-5, rtol=1e-4)


def test_pretrained_bert_matches_dtensor():
    from huggingface_hub import hf_hub_download

    try:
        for file in "config.json", "model.safetensors":
            hf_hub_download(BERT, file)
    except OSError:
        pytest.skip("the model can't be downloaded")
    pretrained_bert()


@on_ranks()
def test_each_distinct_call_is_propagated_once():
    counts = []
    for layers in (1, 6):
        program = export(nn.Sequential(*(Block() for _ in range(layers))), (torch.randn(2, 6, 12),))
        with pytest.MonkeyPatch.context() as patch:
            calls, choose = [], propagation.Propagator._choose
            patch.setattr(
                propagation.Propagator, "_choose", lambda *a, c=calls, f=choose: c.append(1) or f(*a)
            )
            expand(program, mesh(), block_plan("*."))
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


@on_ranks()
def test_an_op_with_no_rule_is_replicated_and_reported():
    @torch.library.custom_op("trtsplit_test::centre", mutates_args=())
    def centre(x: torch.Tensor) -> torch.Tensor:
        return x - x.view(-1).mean()

    centre.register_fake(torch.empty_like)
    with pytest.warns(UserWarning, match="centre.* has no sharding rule"):
        part = check(Block(centre), (torch.randn(2, 6, 12),), block_plan())
    assert list(part.replicated) == ["centre"]
    assert collectives(part.graph) == {"all_gather": 1, "all_reduce": 1}


@on_ranks()
def test_bad_plans_name_their_cause():
    def heads(x):
        return x.view(2, 5, 3, 8).softmax(-1).flatten(2)

    program = export(nn.Sequential(Block(heads), Block(hidden=7)), (torch.randn(2, 5, 12),))
    for plan, message in [
        ({"1.up": ColwiseParallel()}, "'1.up'.*size 7.*2 ranks"),
        ({"1.down": RowwiseParallel()}, "'1.down'.*size 7"),
        ({"0.norm": SequenceParallel()}, "'0.norm'.*size 5"),
        ({"0.down": RowwiseParallel(output_layouts=Shard(1))}, "'0.down'.*size 5"),
        ({"0.up": ColwiseParallel()}, "'0.up'.*into 3 groups"),
        ({"blocks.*.up": ColwiseParallel()}, r"'blocks.\*.up' matches no module.*'0.up'"),
        ({"0.norm": ColwiseParallel()}, "'0.norm' doesn't pass its weight"),
        ({"0": RowwiseParallel()}, "'0' doesn't pass its weight"),
        ({"0.norm": SequenceParallel(sequence_dim=3)}, "'0.norm' can't place"),
        ({"0.up": ColwiseParallel(output_layouts=Partial())}, "'0.up' can't give a partial"),
        ({"*.up": ColwiseParallel(), "0.up": RowwiseParallel()}, "'0.up' two styles"),
        ({"0.up": ColwiseParallel}, "Use ColwiseParallel()"),
        ({"0": PrepareModuleInput()}, "Use ColwiseParallel()"),
        (ColwiseParallel(), "must map module globs"),
    ]:
        with pytest.raises(SettingsError, match=message):
            expand(program, mesh(), plan)
    with pytest.raises(ModelError, match=r"torch\.export\.export"):
        expand(Block(), mesh(), {})
    with pytest.raises(SettingsError, match="1-D DeviceMesh"):
        expand(program, dist.init_device_mesh("cpu", (1, 2)), {})


@on_ranks()
def test_globs_match_between_dots_before_they_match_across():
    model = nn.Sequential(Block(), nn.Sequential(Block()))
    x = torch.randn(2, 6, 12)
    for glob, expected in [("*.up", ["0.up.weight"]), ("*up", ["0.up.weight", "1.0.up.weight"])]:
        placements = check(model, (x,), {glob: ColwiseParallel()}).placements
        assert [name for name, p in placements.items() if p.is_shard() and "weight" in name] == expected


@on_ranks()
def test_a_star_matches_children_and_an_empty_glob_the_model():
    x = torch.randn(2, 6)
    assert check(nn.Sequential(nn.Linear(6, 4)), (x,), {"*": RowwiseParallel()}).placements[
        "0.weight"
    ] == Shard(1)
    assert check(nn.Linear(6, 4), (x,), {"": ColwiseParallel()}).placements["weight"] == Shard(0)


@pytest.mark.slow
@on_ranks()
def test_strict_and_reloaded_programs():
    model, ids, file = FirstOutput(llama(1).model), torch.randint(64, (2, 6)), io.BytesIO()
    torch.export.save(export(model, (ids,)), file)
    for program in export(model, (ids,), strict=True), torch.export.load(io.BytesIO(file.getvalue())):
        part = expand(program, mesh(), llama_plan())
        torch.testing.assert_close(part(ids), model(ids))
        assert collectives(part.graph) == {"all_reduce": 2}


@on_ranks()
def test_submeshes_use_their_own_group():
    grid = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
    model, x = Block(), torch.randn(2, 6, 12) + dist.get_rank()
    torch.testing.assert_close(
        expand(export(model, (x,)), grid["tp"], block_plan(sequence=True))(x), model(x)
    )


@on_ranks()
def test_dynamic_batch_and_sequence():
    model = llama(1)
    shapes = ({0: Dim("batch", max=8), 1: 2 * Dim("half", min=2, max=16)},)
    for plan in llama_plan(), llama_plan(sequence=True, vocabulary=True):
        part = check(model, (torch.randint(64, (3, 10)),), plan, shapes)
        assert part.replicated == {}
        ids = torch.randint(64, (5, 4))
        torch.testing.assert_close(part(ids).logits, model(ids).logits)
    for bad in (2, 7), (9, 4):
        with pytest.raises(ModelError, match="input_ids"):
            part(torch.randint(64, bad))
    program = export(Block(), (torch.randn(2, 6, 12),), dynamic_shapes=({1: Dim("length")},))
    with pytest.raises(SettingsError, match=r"'norm'.*2 \* Dim"):
        expand(program, mesh(), block_plan(sequence=True))


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(24))

    def forward(self, x):
        hidden = self.up(x)
        before = hidden.softmax(-1)
        hidden[:, 0].mul_(2)
        self.total += hidden.sum((0, 1))
        x.add_(1)
        return self.down(hidden.relu_() + before + hidden.softmax(-1) + self.total)


@on_ranks()
def test_in_place_ops_reach_views_buffers_and_inputs():
    model, x = Stateful(), torch.randn(2, 6, 12)
    part, y = expand(export(model, (x.clone(),)), mesh(), block_plan()), x.clone()
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(
                (part(y), y, part.total), (model(x), x, model.total), atol=1e-4, rtol=1e-4
            )


@on_ranks()
def test_regions_and_control_flow():
    class Quiet(Block):
        @torch.no_grad()
        def forward(self, x):
            return super().forward(x)

    class Mixed(Block):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x)

    x = torch.randn(2, 6, 12)
    assert collectives(check(Quiet(), (x,), block_plan()).graph) == {"all_reduce": 1}
    part = expand(export(model := Mixed(), (x,)), mesh(), block_plan())
    torch.testing.assert_close(part(x), model(x), atol=0.02, rtol=0.02)
    assert collectives(part.graph) == {"all_reduce": 1}

    def branch(h):
        return torch.cond(h.sum() > 0, lambda t: t.view(-1).cumsum(0), lambda t: -t.view(-1), (h,))

    check(Then(branch, nn.Linear(12, 4)), (x,), {"first": ColwiseParallel()})
    check(Then(lambda h: h[h > 0].sum() + h.nonzero().sum()), (x,), {"first": SequenceParallel()})


@on_ranks()
def test_ranks_draw_the_same_random_numbers():
    model, x = Block(nn.Dropout(0.5)), torch.randn(2, 6, 12)
    part = expand(export(model, (x,)), mesh(), block_plan())
    torch.manual_seed(dist.get_rank())
    output = part(x)
    torch.manual_seed(0)
    torch.testing.assert_close(output, model(x))


@on_ranks()
def test_tied_weights_may_be_placed_differently():
    model = nn.Sequential(nn.Embedding(10, 4, padding_idx=7), nn.Linear(4, 10, bias=False))
    model[1].weight = model[0].weight
    ids = torch.arange(10).view(2, 5)
    for plan, expected in [
        ({"1": ColwiseParallel()}, {"all_gather": 1}),
        ({"0": RowwiseParallel()}, {"all_reduce": 1}),
        ({"0": ColwiseParallel(), "1": RowwiseParallel()}, {"all_reduce": 1}),
        ({"0": ColwiseParallel(), "1": ColwiseParallel()}, {"all_gather": 2}),
    ]:
        assert collectives(check(model, (ids,), plan).graph) == expected


@on_ranks()
def test_partial_outputs_are_added_before_one_reduction():
    class Parallel(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(12, 4), nn.Linear(12, 4)

        def forward(self, x):
            return (self.a(x) + self.b(x) - self.a(x * x)) + 1

    part = check(Parallel(), (torch.randn(2, 12),), {"[ab]": RowwiseParallel(output_layouts=Partial())})
    assert collectives(part.graph) == {"all_reduce": 1}


@on_ranks()
def test_a_transposed_weight_is_sharded_by_its_use():
    from transformers.pytorch_utils import Conv1D

    model = Block()
    model.up, model.down = Conv1D(24, 12), Conv1D(12, 24)
    nn.init.normal_(model.down.bias)
    part = check(model, (torch.randn(2, 6, 12),), block_plan())
    assert collectives(part.graph) == {"all_reduce": 1}
    assert (part.placements["up.weight"], part.placements["down.bias"]) == (Shard(1), Replicate())


class Keywords(Block):
    def forward(self, x, unused=None, *, scale, extra, flag=False):
        return {"y": super().forward(x) * scale - extra["a"], "rest": (extra["b"], None, 3)}


@on_ranks()
def test_it_is_called_like_the_original_and_checks_its_inputs():
    model, x = Keywords(), torch.randn(2, 6, 12)
    kwargs = {"scale": x + 1, "extra": {"a": x + 2, "b": x + 3}, "flag": True}
    part = expand(export(model, (x,), kwargs), mesh(), block_plan())
    assert str(inspect.signature(part.forward)) == "(x, *, scale, extra, flag)"
    shuffled = {"flag": True, "extra": {"b": x + 3, "a": x + 2}, "scale": x + 1}
    expected = model(x, **kwargs)
    torch.testing.assert_close(part(x=x, **shuffled), expected)
    torch.testing.assert_close(copy.deepcopy(part)(x, **kwargs), expected)
    torch.testing.assert_close(export(part, (x,), shuffled).module()(x, **shuffled), expected)
    for args, changes in [((x[:1],), {}), ((x.double(),), {}), ((x,), {"flag": False}), ((x, x), {})]:
        with pytest.raises(ModelError, match="exported as"):
            part(*args, **kwargs | changes)


@on_ranks()
def test_the_source_is_left_alone_and_not_kept():
    model, x = Block(), torch.randn(2, 6, 12)
    program = export(model, (x,))
    code, expected = str(program.graph), model(x)
    part = expand(program, mesh(), block_plan(sequence=True))
    assert str(program.graph) == code
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in part.state_dict().values())
    for parameter in model.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(part(x), expected)


@on_ranks()
def test_exporting_again_keeps_values_collectives_and_module_names():
    model, x = nn.Sequential(Block(), Block()), torch.randn(2, 6, 12)
    shapes = {"input": {0: Dim("batch")}}
    part = check(model, (x,), block_plan("*.", sequence=True), shapes)
    again = export(part, (x,), dynamic_shapes=shapes)
    assert collectives(again.graph) == collectives(part.graph)
    x = torch.randn(5, 6, 12)
    torch.testing.assert_close(again.run_decompositions().module()(x), model(x))
    linears = again.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    names = [[*node.meta["nn_module_stack"].values()][-1][0] for node in linears]
    assert names == ["0.up", "0.down", "1.up", "1.down"]


@on_ranks()
def test_counts_and_smaller_indices_see_the_whole_tensor():
    x, index = torch.randn(2, 8, 8), torch.arange(8).view(2, 1, 4) % 8
    plan = {"first": ColwiseParallel()}
    check(Then(lambda y: y.sum() / y.numel(), nn.Linear(8, 8)), (x,), plan, [{0: Dim("b", max=9)}])
    check(Then(lambda y: y.gather(1, index), nn.Linear(8, 8)), (x,), plan)


@on_ranks()
def test_ranks_with_different_literals_are_refused():
    x, scale = torch.randn(2, 8), 1.0 + dist.get_rank()
    part = expand(
        export(Then(lambda y: y * scale, nn.Linear(8, 8)), (x,)), mesh(), {"first": ColwiseParallel()}
    )
    with pytest.raises(PlanError):
        part(x)
