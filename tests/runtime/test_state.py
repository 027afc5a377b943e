"""Resetting and sharing the buffers that a compiled model writes."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import trtsplit
from tests.decoders import SHAPE, Cached
from tests.networks import on_networks_and_engines
from trtsplit.converters.engines.boundary import BoundEngine
from trtsplit.runtime.runners import boundary_of
from trtsplit.storage import folder as folders


def call(*positions):
    return torch.randn(2, 3, len(positions), 4), torch.tensor(positions)


def compiled(model, args=None, **settings):
    return trtsplit.compile(model, args or call(0, 1, 2), min_block_size=1, check_values=False, **settings)


dry = partial(compiled, dryrun=True)


@pytest.mark.parametrize("zeros", [False, True])
def test_reset_gives_the_contents_at_compile_time(zeros, tmp_path):
    model = Cached()
    if zeros:
        model.cache.zero_()
    start, result = model.cache.clone(), compiled(model)
    result(*call(4, 5, 6))
    model(*call(1, 2, 3))
    used = result.cache.clone()
    result.rebuild()
    result.save(tmp_path)
    assert result._parts.initial["cache"].numel() == (1 if zeros else start.numel())
    for twin in (trtsplit.load(tmp_path), copy.deepcopy(result), result):
        assert_close(twin.cache, used)
        assert list(twin.state_dict()) == ["cache"]
        twin.reset_state()
        assert_close(twin.cache.cpu(), start)


@on_networks_and_engines
def test_prefill_and_decode_share_one_cache(through, tmp_path):
    model = Cached()
    compiled(model).save(tmp_path)
    prefill, decode = trtsplit.load(tmp_path), through(compiled(model, call(0)))
    decode.share_state(prefill)
    assert decode.cache.data_ptr() == prefill.cache.data_ptr()
    for run, args in (
        (prefill, call(0, 1, 2)),
        (decode, call(3)),
        (prefill, call(4, 5, 6)),
        (decode, call(7)),
    ):
        assert_close(run(*args), model(*args), rtol=1e-3, atol=1e-3)
    decode.reset_state()
    assert_close(prefill.cache.cpu(), Cached().cache)


def test_a_copy_made_in_inference_mode_runs_outside_it():
    model, args = Cached(), call(1, 2, 3)
    result = dry(model)
    with torch.inference_mode():
        twin = copy.deepcopy(result)
    assert_close(twin(*args), model(*args))


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Cached()

    def forward(self, x, positions):
        return self.inner(x, positions)


def test_buffers_can_be_paired_and_stay_shared_after_a_rebuild():
    first, second = dry(Cached()), dry(Wrapped())
    with pytest.raises(trtsplit.ModelError, match=r"writes inner\.cache, and the other cache.*names="):
        second.share_state(first)
    second.share_state(first, {"inner.cache": "cache"})
    second.rebuild()
    x, positions = call(1, 2, 3)
    second(x, positions)
    assert_close(first.cache[:, :, 1:4].cpu(), x)


def test_a_mismatch_is_refused():
    ours, x, positions = dry(Cached()), *call(0, 1, 2)
    for other, names, message in (
        (dry(Cached(shape=(2, 3, 8, 4))), None, r"float32\[2, 3, 16, 4\].*float32\[2, 3, 8, 4\]"),
        (dry(Cached().half(), (x.half(), positions)), None, "float32.*float16"),
        (dry(Cached(lambda *_: None)), None, "The other model never writes cache"),
        (ours, {"keys": "cache"}, "no buffer 'keys'. It writes cache"),
        (ours, ["cache"], "names must map"),
        (Cached(), None, "compiled or loaded model, not a Cached"),
    ):
        with pytest.raises(trtsplit.ModelError, match=message):
            ours.share_state(other, names)
    assert ours.cache.shape == SHAPE


class Holder:
    """Not a module, so export takes the tensor in it for a constant."""


@pytest.mark.parametrize("names", [(), ("cache",), ("cache", "again")])
@pytest.mark.parametrize("exported", [False, True])
def test_a_written_tensor_may_have_any_number_of_names(names, exported):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.holder = torch.full((4,), 2.0), Holder()
            self.holder.cache = torch.zeros(SHAPE)
            for name in names:
                self.register_buffer(name, self.holder.cache)

        def forward(self, x, positions):
            scaled = x * self.scale
            self.holder.cache.index_copy_(2, positions, scaled)
            return (getattr(self, names[-1]) if names else self.holder.cache).sum(2)

    model, args = Model(), call(0, 1, 2)
    result = dry(torch.export.export(model, args) if exported else model)
    assert len(result.plan.in_place) == 1
    for args in (call(0, 1, 2), call(2, 3, 4)):
        assert_close(result(*args), model(*args))


def test_a_folder_without_engine_weights_can_still_check_positions(tmp_path):
    model = Cached(lambda cache, x, p: cache.index_copy_(2, p[0] + torch.arange(3) * p[1], x))
    compiled(model).save(tmp_path, engine_weights=False)
    parts = folders.load(tmp_path)
    (segment,) = parts.plan.engines
    engine = BoundEngine(boundary_of(parts, segment, parts.engines[segment.name]), execute=None)
    for positions, error, message in (
        ((14, 1, 0), IndexError, "index 16 is out of bounds"),
        ((0, 2, 0), trtsplit.ModelError, "not consecutive.*engine_weights=False"),
    ):
        given = dict(zip(("x", "positions"), call(*positions)), cache=model.cache)
        with pytest.raises(error, match=message):
            engine(*(given[name] for name in segment.inputs))


@pytest.mark.parametrize("step", [0, 1])
def test_a_counter_that_export_loses_is_warned_of(step, caplog):
    class Stream(nn.Module):
        def forward(self, x):
            self.offset += step
            return x + self.offset

    model = nn.Sequential(Stream())
    model[0].offset = 0
    trtsplit.compile(model, (torch.ones(2),), dryrun=True)
    assert ("changes 0.offset" in caplog.text) == bool(step)
    assert model[0].offset == 0 and not model._forward_hooks
