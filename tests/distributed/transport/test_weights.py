import json
import random
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.export import export

from tests.distributed.models import Block, Then, block_plan, llama, llama_plan
from tests.distributed.pool import die, mesh, on_ranks
from trtsplit.distributed import PeerError, expand, recv_weights, scatter_weights, send_weights
from trtsplit.distributed.transport import wire
from trtsplit.distributed.transport.description import Manifest, describe
from trtsplit.errors import ModelError, SettingsError


def transfer(sent, into=None, **options):
    """Rank 0 sends. Both ranks build both dicts, so rank 1 knows what to expect."""
    if dist.get_rank() == 0:
        send_weights(sent, 1, **options)
        return sent
    return recv_weights(0, into=into, **options)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@on_ranks()
def test_a_nested_dict_arrives_with_or_without_a_destination():
    def state(fill, step):
        tensors = [fill((3, 5)), fill(()), fill((0, 4)), fill((300, 300))]
        return {"model": {"a.b": tensors[0], 0: tensors[1:], "0": (step, {})}, "step": step, "name": None}

    sent, into = state(torch.randn, 7), state(torch.zeros, 0)
    into = dict(reversed(into.items()))
    kept = into["model"][0][2]
    for received in transfer(sent), transfer(sent, into):
        assert (received["name"], received["step"], received["model"]["0"]) == (None, 7, (7, {}))
        assert_equal(
            [received["model"][key] for key in ("a.b", 0)], [sent["model"][key] for key in ("a.b", 0)]
        )
    if dist.get_rank():
        assert received is into and into["model"][0][2] is kept
    assert transfer({}, {}) == {}


@on_ranks()
def test_every_dtype_arrives_bit_for_bit():
    names = "bool uint8 int16 uint32 int64 float16 bfloat16 float64 complex64 float8_e4m3fn float4_e2m1fn_x2"
    sent = {
        f"{name}/{i}": torch.randint(2 if name == "bool" else 256, (size,), dtype=torch.uint8).view(
            getattr(torch, name)
        )
        for name in names.split()
        for i, size in enumerate((8, 24, 1 << 17))
    }
    for received in transfer(sent), transfer(sent, {k: torch.empty_like(v) for k, v in sent.items()}):
        for key, tensor in sent.items():
            assert received[key].dtype == tensor.dtype
            assert_equal(received[key].view(torch.uint8), tensor.view(torch.uint8))


def laid_out(shape, r):
    """A random view of a larger buffer, and the buffer."""
    order = r.sample(range(len(shape)), len(shape)) if r.random() < 0.5 else list(range(len(shape)))
    steps = [r.choice((1, 1, 1, 2)) for _ in shape]
    base = torch.randn([2, *(shape[d] * step for d, step in zip(order, steps))])
    view = base[(1, *(slice(None, None, step) for step in steps))]
    return view.permute([order.index(d) for d in range(len(shape))]), base


@on_ranks()
def test_any_strides_on_either_side_in_any_number_of_messages():
    r = random.Random(0)
    shapes = [[r.choice((1, 1, 2, 7, 40)) for _ in range(r.randrange(4))] for _ in range(200)]
    sent = [laid_out(shape, r)[0] for shape in shapes] + [
        torch.randn(3).expand(50, 3),
        torch.randn(99, dtype=torch.cfloat).conj(),
    ]
    into, bases = map(list, zip(*(laid_out(shape, r) for shape in shapes)))
    into += [torch.zeros(50, 3), torch.zeros(99, dtype=torch.cfloat)]
    untouched = [base[0].clone() for base in bases]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "SMALL_BYTES", 64)
        patch.setattr(wire, "MESSAGE_BYTES", 1000)
        assert_equal(transfer(sent, into), sent)
    assert_equal([base[0] for base in bases], untouched)
    assert_equal(transfer(sent), sent)


@on_ranks()
def test_small_tensors_share_a_message_and_a_view_sends_only_itself():
    tied = torch.randn(1 << 15)
    sent = [*torch.randn(1 << 20)[:4000].split(4), tied, tied.detach()]
    with pytest.MonkeyPatch.context() as patch:
        sizes, post = [], wire.Link._post
        patch.setattr(wire.Link, "_post", lambda *a: sizes.append(a[2].nbytes) or post(*a))
        received = transfer(sent)
    assert len(sizes) < 10 and sum(sizes) < 16000 + tied.nbytes + 3000
    assert received[-1].data_ptr() == received[-2].data_ptr()
    assert_equal(received, sent)


@on_ranks()
def test_parameters_are_written_in_place_and_their_versions_move():
    source, model = nn.Linear(200, 200), nn.Linear(200, 200)
    with torch.inference_mode():
        frozen = torch.zeros(2)
    for into in dict(model.named_parameters()), model.state_dict():
        before = [(p.data_ptr(), p._version) for p in model.parameters()]
        transfer({"model": dict(source.named_parameters()), "x": torch.ones(2)}, {"model": into, "x": frozen})
        if dist.get_rank():
            assert_equal([model.state_dict(), frozen], [source.state_dict(), torch.ones(2)])
            for parameter, (address, version) in zip(model.parameters(), before):
                assert parameter.data_ptr() == address and parameter._version > version
    assert not transfer([frozen.clone()])[0].is_inference()


@pytest.mark.parametrize("size", [4, 200])
@on_ranks()
def test_tied_and_overlapping_tensors(size):
    w, other = torch.randn(size, size), torch.randn(size, size)
    w[0, 0] = torch.nan
    ways = {
        "tied": lambda t: [t, t.detach(), other.clone()],
        "transposed": lambda t: [t, t.t()],
        "part": lambda t: [t[1:3], t, t, t[:, 1]],
        "columns": lambda t: list(t.chunk(2, 1)),
    }
    for views in ways.values():
        for sent in views(w), [t.clone() for t in views(w)]:
            for into in views(torch.zeros_like(w)), [torch.zeros_like(t) for t in sent]:
                assert_equal(transfer(sent, into), sent)
    for name in "tied", "transposed", "part":
        base = torch.zeros_like(w)
        with pytest.raises(ModelError, match=r"shares memory with .* different values"):
            transfer([torch.randn_like(t) for t in ways[name](w)], ways[name](base))
        assert not base.any() and base._version == 0


@on_ranks()
def test_a_mismatch_raises_on_both_ranks_before_anything_is_written():
    def state(**changes):
        return {"first": torch.zeros(1 << 16), "nested": {"w": torch.zeros(2, 3)} | changes}

    loop = []
    loop.append(loop)
    ones = {"first": torch.ones(1 << 16), "nested": {"w": torch.ones(2, 3)}}
    for sent, into, message in [
        (ones, state(w=torch.zeros(3, 2)), r"\['nested'\]\['w'\] was sent as float32\[2, 3\].*\[3, 2\]"),
        (ones, state(w=torch.zeros(2, 3).int()), "has int32"),
        (ones, state(w=3), "has no tensor"),
        (ones, state(b=torch.zeros(1)), r"\['b'\] wasn't sent"),
        (ones | {"more": torch.ones(1)}, state(), r"\['more'\] isn't in the destination"),
        (ones, state(w=torch.zeros(3).expand(2, 3)), "expanded view"),
        (ones, state(w=torch.zeros(2, 3, device="meta")), "to_empty"),
        (ones | {"x": torch.eye(2).to_sparse()}, state(), "sparse"),
        (ones | {"x": distribute_tensor(torch.ones(2), mesh(), [Shard(0)])}, state(), "to_local"),
        (ones | {"x": object()}, state(), "can't be sent"),
        (ones | {(1, 2): 3}, state(), "strings or ints"),
        (loop, state(), "contains itself"),
        (nn.Linear(1, 1), state(), r"state_dict\(\)"),
    ]:
        with pytest.raises(ModelError, match=message):
            transfer(sent, into)
        assert not into["first"].any() and into["first"]._version == 0
    assert_equal(transfer(ones, state()), ones)
    for peer in dist.get_rank(), 2, -1, "0":
        with pytest.raises(SettingsError, match="another global rank"):
            send_weights(ones, peer)
    with pytest.raises(SettingsError, match="timeout"):
        transfer(ones, timeout=0)


def test_the_manifest_is_json_and_a_malformed_one_is_refused():
    tree, kinds, ties = json.loads(describe({"a": torch.ones(2), "b": [torch.ones(2)]})[0].encode())
    assert (tree, kinds, ties) == (["dict", ["a", "b"], [0, ["list", [0]]]], [["torch.float32", [2]]], [])
    for broken in [
        [tree, [["os.system", [2]]], ties],
        [tree, [["torch.float32", [-1]]], ties],
        [tree, [], ties],
        [tree, kinds, [[0, 1]]],
        [["dict", ["a", "a"], [0, 0]], kinds, ties],
        [["dict", ["a"], [0, 0]], kinds, ties],
        [["set", [0]], kinds, ties],
        {},
    ]:
        with pytest.raises(ModelError, match="malformed"):
            Manifest.decode(json.dumps(broken).encode())


@on_ranks()
def test_a_silent_peer_gives_a_timeout_that_says_nothing_was_written():
    for call in lambda g: recv_weights(0, g, [torch.zeros(3)], timeout=0.2), lambda g: send_weights([], 0, g):
        group = dist.new_group(timeout=timedelta(seconds=1))
        if dist.get_rank():
            with pytest.raises(PeerError, match=r"timed out.*was not written") as caught:
                call(group)
            assert isinstance(caught.value, TimeoutError) and not caught.value.partly_written
        dist.barrier()


@on_ranks(3)
def test_peers_are_global_ranks():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 2:
        send_weights([torch.ones(2)], 1, group)
    elif dist.get_rank() == 1:
        assert_equal(recv_weights(2, group), [torch.ones(2)])
    else:
        with pytest.raises(SettingsError):
            recv_weights(2, group)


@on_ranks()
def test_a_meta_model_gets_its_shards_from_one_rank():
    model, ids = llama(1, tie_word_embeddings=True), torch.randint(64, (2, 6))
    with torch.device("meta"):
        program = export(llama(1, tie_word_embeddings=True), (ids.to("meta"),))
    part = expand(program, mesh(), llama_plan(vocabulary=True))
    assert all(tensor.is_meta for tensor in part.state_dict().values())
    with pytest.raises(ModelError, match="scatter_weights"):
        part(ids)
    checkpoint = model.state_dict() | dict(model.named_buffers())
    for bad, message in [
        (model.state_dict(), r"inv_freq' is missing.*named_buffers"),
        (checkpoint | {"lm_head.weight": torch.zeros(64, 32)}, "tied in the model but differ"),
        (checkpoint | {"model.norm.weight": torch.zeros(32).half()}, "float16"),
        (checkpoint | {"extra": ids}, "'extra' isn't in the model"),
        (None, "No rank"),
    ]:
        with pytest.raises(ModelError, match=message):
            scatter_weights(part, bad if dist.get_rank() else None)
        assert all(tensor.is_meta for tensor in part.state_dict().values())
    del checkpoint["lm_head.weight"]
    scatter_weights(part, checkpoint if dist.get_rank() else None)
    torch.testing.assert_close(part(ids).logits, model(ids).logits)
    assert part.get_parameter("lm_head.weight") is part.get_parameter("model.embed_tokens.weight")


@on_ranks(3)
def test_scatter_replaces_real_weights_from_any_holders():
    x = torch.randn(2, 6, 12)
    part = expand(export(Block(), (x,)), mesh(), block_plan())
    for holders in [1], [0, 2], [0, 1, 2]:
        model, before = Block(), part.state_dict()["up.weight"]._version
        scatter_weights(part, model.state_dict() if dist.get_rank() in holders else None)
        torch.testing.assert_close(part(x), model(x))
        assert part.state_dict()["up.weight"]._version > before


@on_ranks(3)
def test_a_peer_that_dies_midway_leaves_a_destination_marked_as_changed():
    group, into = dist.new_group([0, 1]), [torch.zeros(1 << 16) for _ in range(12)]
    if dist.get_rank() == 0:
        dense, calls = wire.Link._dense, []
        wire.Link._dense = lambda *a: (
            calls.append(1) or (dense(*a) if len(calls) < 11 else time.sleep(0.2) or die())
        )
        send_weights([torch.ones(1 << 16) for _ in into], 1, group)
    elif dist.get_rank() == 1:
        with pytest.raises(PeerError, match="is partly written") as caught:
            recv_weights(0, group, into, timeout=5)
        assert caught.value.partly_written and into[0].all() and not into[-1].any()
        assert all(tensor._version > 0 for tensor in into if tensor.any())


@on_ranks()
def test_small_conjugate_destinations():
    sent = [torch.randn(4, dtype=torch.cfloat) for _ in range(2)]
    assert_equal(transfer(sent, [torch.zeros_like(sent[0]).conj(), torch.zeros_like(sent[0])]), sent)


@on_ranks()
def test_a_meta_model_with_a_literal():
    def build():
        return Then(lambda y: y * torch.tensor(3.0), nn.Linear(8, 8))

    model, x = build(), torch.randn(2, 8)
    with torch.device("meta"):
        empty = build()
    part = expand(export(empty, (x.to("meta"),)), mesh(), {"first": ColwiseParallel()})
    scatter_weights(part, model.state_dict())
    torch.testing.assert_close(part(x), model(x))
    empty.fn = lambda y: y[:, [0, 2]]
    part = expand(export(empty, (x.to("meta"),)), mesh(), {"first": ColwiseParallel()})
    with pytest.raises(ModelError, match="make it a buffer"):
        scatter_weights(part, model.state_dict())
