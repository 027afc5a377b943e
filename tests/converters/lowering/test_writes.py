"""Partial writes to buffers and inputs: in place, in an engine where that is safe, and always right."""

import copy
import random
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import trtsplit
from tests.decoders import SHAPE, Cached, Given
from tests.networks import on_networks_and_engines, through_networks

LENGTH = Dim("length", min=1, max=8)
DYNAMIC = ({2: LENGTH}, {0: LENGTH})


def call(*positions):
    return torch.randn(2, 3, len(positions), 4), torch.tensor(positions)


def compiled(model, args=None, **settings):
    usual = {"dryrun": True, "min_block_size": 1, "check_values": False}
    return trtsplit.compile(model, args or call(1, 2, 3), **(usual | settings))


def assert_same_calls(run, model, calls):
    """Earlier results are compared last, since a later call must not change them."""
    model = copy.deepcopy(model)
    results = [(run(*args), model(*args)) for args in calls]
    assert_close(*zip(*results))
    assert_close(run.cache.cpu(), model.cache)


def put(index, values=lambda x: x):
    return lambda c, x, p: c.__setitem__(index(x, p), values(x))


def from_item(c, x, p):
    start = p[0].item()
    torch._check(start >= 0)
    torch._check(start <= 13)
    c.narrow(2, start, 3).copy_(x)


ALL = slice(None)
IN_ENGINE = {
    "index_copy": lambda c, x, p: c.index_copy_(2, p, x.sin()),
    "index_put": put(lambda x, p: (ALL, ALL, p)),
    "int32": put(lambda x, p: (ALL, ALL, p.int())),
    "scatter": lambda c, x, p: c.scatter_(2, p.view(1, 1, -1, 1).expand_as(x), x),
    "offset": lambda c, x, p: c.index_copy_(-2, p[0] + torch.arange(x.shape[2]), x),
    "slice": put(lambda x, p: (slice(2), ALL, slice(4, 4 + x.shape[2]))),
    "end": put(lambda x, p: (ALL, ALL, slice(-x.shape[2], None))),
    "select": put(lambda x, p: (ALL, ALL, -2), lambda x: x[:, :, 0]),
    "narrow": lambda c, x, p: c.narrow(2, 5, x.shape[2]).copy_(x.half()),
    "broadcast": put(lambda x, p: (ALL, ALL, slice(2, 7)), lambda x: x[0, 0, 0]),
    "dim 0": put(lambda x, p: 1, lambda x: x[0, :, :1]),
    "dim 1": put(lambda x, p: (ALL, slice(1, None)), lambda x: x[:, 1:, :1]),
    "dim 3": lambda c, x, p: c.index_copy_(3, p[:1] % 4, x[:, :, :1, :1].expand(2, 3, 16, 1)),
    "functional": lambda c, x, p: c.copy_(c.index_copy(2, p, x)),
}
IN_PYTORCH = {
    "step": put(lambda x, p: (ALL, ALL, slice(2, 2 + 2 * x.shape[2], 2))),
    "two dims": put(lambda x, p: (1, ALL, slice(2, 2 + x.shape[2])), lambda x: x[0]),
    "one layer": lambda c, x, p: c[1].index_copy_(1, p, x[0]),
    "transposed": lambda c, x, p: c.transpose(1, 2).index_copy_(1, p, x.transpose(1, 2)),
    "viewed": lambda c, x, p: c.view(6, 16, 4).index_copy_(1, p, x.flatten(0, 1)),
    "unbound": lambda c, x, p: c.unbind(0)[1].index_copy_(1, p, x[0]),
    "rows": put(lambda x, p: (torch.arange(2), ALL, p[:1].expand(2)), lambda x: x[:, :, 0]),
    "adds": lambda c, x, p: c.index_add_(2, p, x),
    "adds to a slice": lambda c, x, p: c[:, :, 1:2].add_(x[:, :, :1]),
    "shifts": lambda c, x, p: c[:, :, :4].copy_(c[:, :, 1:5].clone()),
    "shifts functionally": lambda c, x, p: c.copy_(c.slice_scatter(c[:, :, :4], 2, 1, 5)),
    "computed positions": lambda c, x, p: c.index_copy_(2, x[0, 0, :, 0].argsort(), x),
    "diagonal": lambda c, x, p: c.diagonal(0, 2, 3).copy_(x[:, :, 0]),
}
CALLS = [(1, 2, 3), (13, 14, 15), (2, 3, 4)]
OTHER_LENGTHS = [(4, 5), (9,), tuple(range(5, 12))]


class Largest(TorchDispatchMode):
    """The most elements that one op made, or copied."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        makes = op is torch.ops.aten.copy_.default or not (op.is_view or op._schema.is_mutable)
        if makes and torch.is_tensor(result):
            self.elements = max(self.elements, result.numel())
        return result


def assert_touches_little(run, args):
    with Largest() as largest:
        run(*args)
    assert 0 < largest.elements < torch.Size(SHAPE).numel()


@on_networks_and_engines
@pytest.mark.parametrize("name", [*IN_ENGINE, "item"])
def test_an_engine_writes_in_place(name, through):
    model = Cached(IN_ENGINE.get(name, from_item))
    result = compiled(model, check_values=True)
    (write,) = result.plan.in_place
    assert write.target == "cache" and len(result.plan.engines) == 1
    assert not result.plan.recovered and not [u for u in result.plan.unchecked if write.node in u.nodes]
    assert result.plan.engine_io_bytes < model.cache.nbytes + write.nbytes
    run = through(result)
    assert_same_calls(run, model, [call(*p) for p in CALLS])
    assert run.runs == len(CALLS)
    assert_touches_little(result, call(1, 2, 3))


@on_networks_and_engines
@pytest.mark.parametrize("name", ["index_copy", "index_put", "scatter", "offset", "slice", "end", "narrow"])
def test_an_engine_writes_any_length(name, through):
    model = Cached(IN_ENGINE[name])
    result = compiled(model, dynamic_shapes=DYNAMIC)
    assert len(result.plan.in_place) == 1
    run = through(result)
    assert_same_calls(run, model, [call(*p) for p in OTHER_LENGTHS])
    assert run.runs == len(OTHER_LENGTHS)


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in IN_PYTORCH), ("step", True), ("two dims", True)]
)
def test_pytorch_touches_only_what_changes(name, dynamic):
    model, length = Cached(IN_PYTORCH[name]), Dim("length", max=7)
    result = compiled(model, dynamic_shapes=({2: length}, {0: length}) if dynamic else None)
    assert not result.plan.in_place
    calls = [call(*p) for p in (OTHER_LENGTHS if dynamic else CALLS)]
    assert_same_calls(through_networks(result), model, calls)
    assert_touches_little(result, call(1, 2, 3))


@on_networks_and_engines
def test_positions_that_are_no_run_go_to_pytorch(through, caplog):
    model = Cached(IN_ENGINE["index_put"])
    run = through(compiled(model))
    regular, others = [(0, 1, 2), (-3, -2, -1), (13, -2, 15)], [(3, 1, 7), (5, 4, 3), (15, 0, 1), (-1, 0, 1)]
    calls = [call(*p) for p in (*regular, *others)]
    calls.append((torch.ones(2, 3, 3, 4), torch.tensor([2, 2, 4])))
    assert_same_calls(run, model, calls)
    assert run.runs == len(regular)
    assert caplog.text.count("not consecutive") == 1


@on_networks_and_engines
@pytest.mark.parametrize(
    ("name", "positions"),
    [
        ("index_copy", (14, 15, 16)),
        ("index_copy", (-3, -2, -1)),
        ("index_put", (-17, 0, 1)),
        ("offset", (14, 0, 0)),
    ],
)
def test_a_position_outside_the_cache_raises_and_writes_nothing(name, positions, through):
    model = Cached(IN_ENGINE[name])
    run = through(compiled(model))
    with pytest.raises(IndexError, match="out of bounds for dimension 2 with size 16"):
        run(*call(*positions))
    assert_close(run.cache.cpu(), model.cache)
    with pytest.raises(IndexError):
        model(*call(*positions))


@on_networks_and_engines
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_input_is_written_however_it_is_laid_out(dtype, through):
    model, device = Given(), "cuda" if through is not through_networks else "cpu"
    x, positions = torch.randn(2, 3, 5, dtype=dtype, device=device), torch.tensor([4, 5, 6], device=device)
    batch = {0: Dim("batch", max=4)}
    example = (torch.zeros(2, 16, 5, dtype=dtype), x.cpu(), positions.cpu())
    result = compiled(model, example, dynamic_shapes=(batch, batch, None))
    assert [write.nbytes for write in result.plan.in_place] == [x.nbytes]
    run = through(result)
    for view in (
        lambda m: m[:160].view(2, 16, 5),
        lambda m: m[3:163].view(2, 16, 5),
        lambda m: m[:160].view(5, 16, 2).permute(2, 1, 0),
        lambda m: m.view(2, 16, 10)[..., ::2],
    ):
        ours = torch.randn(320, dtype=dtype, device=device)
        theirs, cache = ours.clone(), view(ours)
        total, returned = run(cache, x, positions)
        assert_close(total, model(view(theirs), x, positions)[0], rtol=2e-2, atol=5e-2)
        assert returned is cache
        assert_close(ours, theirs)
    assert run.runs == 4


@pytest.mark.parametrize("write", [IN_ENGINE["index_copy"], IN_PYTORCH["adds"]])
def test_an_input_that_lies_in_a_cache_is_refused(write):
    result = compiled(Cached(write))
    with pytest.raises(trtsplit.ModelError, match="buffer cache, which shares memory with the input x"):
        result(result.cache[:, :, 2:5], torch.arange(3))
    assert_close(result.cache.cpu(), Cached().cache)


@on_networks_and_engines
def test_computed_values_are_written_to_the_end_in_an_engine(through):
    model = Cached(put(lambda x, p: (ALL, ALL, slice(-x.shape[2], None)), torch.sin))
    result = compiled(model, dynamic_shapes=DYNAMIC)
    assert len(result.plan.in_place) == len(result.plan.engines) == 1
    assert_same_calls(through(result), model, [call(*p) for p in OTHER_LENGTHS])


@pytest.mark.parametrize("source", [lambda c, x: x, lambda c, x: c[:, :, -1 - x.shape[2] : -1]])
def test_values_written_to_the_end_are_those_before_any_later_write(source):
    def write(c, x, p):
        c[:, :, -x.shape[2] :] = source(c, x).clone()
        x[:, 1] = 7

    model = Cached(write)
    run = through_networks(compiled(model, dynamic_shapes=DYNAMIC))
    for args in (call(*p) for p in OTHER_LENGTHS):
        twins = copy.deepcopy(args)
        assert_close((run(*args), args, run.cache), (model(*twins), twins, model.cache))


@pytest.mark.parametrize("names", [("cache", "other"), ("other", "cache")])
def test_a_value_taken_from_a_buffer_outlives_a_write_to_it(names):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            for name in names:
                self.register_buffer(name, torch.randn(SHAPE))

        def forward(self, x, p):
            kept = torch.empty_like(x).copy_(self.other[:, :, :3])
            self.other[:, :, :3] = x
            self.cache.copy_(self.cache.slice_scatter(kept, 2, 4, 7))
            return kept + 1

    model = Model()
    assert_same_calls(through_networks(compiled(model)), model, [call(*p) for p in CALLS])


def test_a_cond_that_reads_the_old_contents_causes_no_copy():
    class Model(Cached):
        def forward(self, x, p):
            before = torch.cond(x.sum() > 0, lambda: self.cache.sum(2), lambda: self.cache.amax(2))
            self.cache.index_copy_(2, p, x)
            return before + self.cache.sum(2)

    model = Model()
    result = compiled(model)
    calls = [(sign * x.abs(), p) for sign in (1, -1) for x, p in [call(1, 2, 3)]]
    assert_same_calls(through_networks(result), model, calls)
    assert "aten.copy_.default" not in {node.op for node in result.plan.nodes}
    assert "trtsplit.write_at_.default" in {node.op for node in result.plan.nodes}


def test_a_reader_of_the_old_contents_keeps_the_write_out_of_engines():
    class Model(Cached):
        def forward(self, x, p):
            before = self.cache.sum(2)
            self.cache.index_copy_(2, p, x)
            return before, self.cache.sum(2)

    result = compiled(Model())
    (write,) = result.plan.fallbacks
    assert "reads the old contents" in write.reason.text and not result.plan.in_place
    assert_same_calls(through_networks(result), Model(), [call(*p) for p in CALLS])


@pytest.mark.parametrize(
    "settings",
    [
        {"torch_executed_ops": {"aten.index_copy"}},
        {"torch_executed_ops": {"aten.index_copy_"}},
        {"min_block_size": 9},
    ],
)
def test_the_users_settings_keep_a_write_in_pytorch(settings):
    model = Cached(IN_ENGINE["index_copy"])
    result = compiled(model, **settings)
    assert not result.plan.in_place
    assert_same_calls(result, model, [call(3, 1, 2)])
    assert_touches_little(result, call(1, 2, 3))


@pytest.mark.parametrize("name", ["dim 1", "one layer"])
def test_verify_follows_a_write_in_place(name):
    model = Cached((IN_ENGINE | IN_PYTORCH)[name])
    result = compiled(model)
    report = trtsplit.verify(result, model, call(4, 5, 6))
    assert report, str(report)
    assert_close(result.cache.cpu(), model.cache)


def test_a_plan_of_the_first_release_still_applies():
    plan = trtsplit.Plan.load(Path(__file__).parents[2] / "fixtures" / "plan-v1-cache.json")
    result = trtsplit.compile(Cached(), call(1, 2, 3), plan=plan, dryrun=True)
    assert [node.op for node in result.plan.fallbacks] == ["aten.copy_.default"]
    assert_same_calls(through_networks(result), Cached(), [call(*p) for p in CALLS])


def random_program(seed):
    """Writes, functional updates and reads of two caches, in a random order."""
    choose = random.Random(seed)
    writes = [*IN_ENGINE.values(), *IN_PYTORCH.values()]
    steps = [(choose.randrange(8), choose.randrange(2), choose.choice(writes)) for _ in range(6)]

    class Model(Cached):
        def forward(self, other, x, p):
            caches, results = (self.cache, other), []
            for kind, which, write in steps:
                cache = caches[which]
                if kind < 3:
                    write(cache, x, p)
                elif kind == 3:
                    results.append(cache.clone())
                elif kind == 4:
                    x = x + cache[:, :, 1:4].tanh()
                elif kind == 5:
                    cache[:, :, 2:5] = caches[1 - which][:, :, 3:6]
                else:
                    new = cache.index_copy(2, p, x if kind == 6 else caches[1 - which][:, :, :3])
                    results += [cache.sum(2), new] if kind == 6 else [new[:, :, :4]]
                    write(caches[1 - which], x, p)
                    cache.copy_(new)
            return *results, x.cos(), self.cache.sum(1), other.sum(1)

    return Model()


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 60))]
)
def test_random_writes_and_reads_keep_their_order(seed):
    model, start = random_program(seed), torch.randn(SHAPE)
    result = compiled(model, (start.clone(), *call(1, 2, 3)), use_fast_partitioner=bool(seed % 2))
    for run in (through_networks(result), result):
        result.reset_state()
        eager, ours, theirs = random_program(seed), start.clone(), start.clone()
        pairs = [(run(ours, *args), eager(theirs, *args)) for args in [call(*p) for p in CALLS]]
        assert_close(*zip(*pairs), rtol=1e-4, atol=1e-4)
        assert_close((ours, run.cache), (theirs, eager.cache), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("heads, width", [(-1, 4), (3, -1)])
@on_networks_and_engines
def test_values_with_a_size_that_tensorrt_cannot_infer_are_written_by_the_engine(through, heads, width):
    def write(cache, x, positions):
        unlinked = x.sin() + positions[:, None]  # TensorRT doesn't know that the two lengths are equal
        cache.index_copy_(2, positions, unlinked.reshape(2, heads, x.shape[2], width))

    model = Cached(write)
    result = compiled(model, dynamic_shapes=DYNAMIC, dryrun=False)
    assert len(result.plan.in_place) == 1 and not result.plan.recovered
    assert_same_calls(through(result), model, [call(*positions) for positions in OTHER_LENGTHS])
