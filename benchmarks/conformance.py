"""Whether the networks of PyTorch's ops compute eager's values.

    python -m benchmarks.conformance [--ops add,sum] [--dtypes int64] [--slice 1/8] [--stock] [-v]

Compiles samples from torch's OpInfo, and harder ones, with static and with dynamic shapes. Each network is
built, then evaluated on the CPU: this checks the conversion, and says nothing of TensorRT's kernels. The
compile's own check of values is off, so that nothing wrong can hide in PyTorch. Needs expecttest.
"""

import argparse
import collections
import contextlib
import gc
import itertools
import logging
import random
import sys
import time
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

import trtsplit
from benchmarks.conformance_samples import DTYPES, Sample, op_infos, rare_samples, samples_of
from trtsplit.common.process import paused_gc
from trtsplit.converters.torch_trt import host
from trtsplit.errors import summary

BATCH = 32
TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 6e-2}


class Outcome(NamedTuple):
    sample: Sample
    #: "right", "wrong", "failed" for a compile that raised, or "unexported" if torch.export refuses it.
    verdict: str
    detail: str = ""
    #: The ops that were left in PyTorch.
    breaks: tuple = ()


class _Call(nn.Module):
    def __init__(self, sample):
        super().__init__()
        self.sample = sample

    def forward(self, tensors):
        return self.sample.call(tensors)


class _Batch(nn.Module):
    """Many samples side by side, since a compile has a cost of its own."""

    def __init__(self, samples):
        super().__init__()
        self.calls = nn.ModuleList(map(_Call, samples))

    def forward(self, *inputs):
        return [call(tensors) for call, tensors in zip(self.calls, inputs)]


def _inputs(samples):
    return tuple([x.clone(memory_format=torch.contiguous_format) for x in s.tensors()] for s in samples)


def _export(samples):
    inputs, auto = _inputs(samples), torch.export.Dim.AUTO
    shapes = tuple(
        [{dim: auto for dim, size in enumerate(x.shape) if size in sample.dynamic} for x in tensors]
        for sample, tensors in zip(samples, inputs)
    )
    is_dynamic = any(sample.dynamic for sample in samples)
    return torch.export.export(_Batch(samples), inputs, dynamic_shapes=(shapes,) if is_dynamic else None)


def _spoilt(value):
    """In place of raising for a whole batch, make the elements that TensorRT leaves undefined wrong."""
    x = value.tensor
    if value.undefined is None:
        return x
    return torch.where(value.undefined, ~x if x.dtype == torch.bool else 123, x)


def check(samples, **settings):
    """An outcome for each sample. A batch that fails is halved until the sample to blame is alone."""
    from tests.networks import through_networks
    from trtsplit.converters.evaluator.values import Value

    verdict = "unexported"
    try:
        program = _export(samples)
        verdict = "failed"
        compiled = trtsplit.compile(program, min_block_size=1, check_values=False, cache_dir=None, **settings)
        verdict = "wrong"
        with mock.patch.object(Value, "defined", _spoilt), torch.no_grad():
            run = through_networks(compiled) if compiled.plan.engines else program.module()
            results = run(*_inputs(samples))
    except Exception as error:
        if len(samples) == 1:
            return [Outcome(samples[0], verdict, summary(error))]
        half = len(samples) // 2
        return check(samples[:half], **settings) + check(samples[half:], **settings)
    breaks = collections.defaultdict(set)
    for node in compiled.plan.fallbacks:
        if node.causes and node.module.startswith("calls."):
            breaks[int(node.module.split(".")[1])].add(f"{node.op} ({node.causes[0].kind})")
    outcomes = []
    for i, (sample, got) in enumerate(zip(samples, results)):
        detail = _difference(sample, got)
        outcomes.append(Outcome(sample, "wrong" if detail else "right", detail, tuple(sorted(breaks[i]))))
    return outcomes


def _difference(sample, results):
    """How ``results`` differ from eager's. An element that is as near to eager's in float64 is right too."""
    tensors = _inputs([sample])[0]
    expected = exact = sample.call([x.clone() for x in tensors])
    with contextlib.suppress(Exception):
        exact = sample.call([x.double() if x.is_floating_point() else x for x in tensors])
    coarsest = max(TOLERANCE.get(x.dtype, 1e-4) for x in (*tensors, *expected))
    exact = exact if len(exact) == len(expected) else expected
    for index, (got, want, best) in enumerate(zip(results, expected, exact)):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
        near = got == want
        if want.is_floating_point() or want.is_complex():
            sizes = want.abs().nan_to_num(0, 0).flatten().tolist()
            margin = coarsest * max(min(max(sizes, default=0), 10), sample.scale) / 4
            for reference in (want, best.to(want.dtype) if best.shape == want.shape else want):
                near |= torch.isclose(got, reference, coarsest, margin, equal_nan=True)
            if not near.all() and want.dtype in TOLERANCE:
                near |= (got - best).abs() <= _sensitivity(sample, tensors, index, best)
        if not near.all():
            return f"{got[~near][:3].tolist()} for {want[~near][:3].tolist()}"
    return ""


def _sensitivity(sample, tensors, index, exact):
    """How far one rounding of the inputs moves a result, which is far for attention with large scores."""
    generator, moves = torch.Generator().manual_seed(0), []

    def nudged(x):
        noise = torch.rand(x.shape, generator=generator) - 0.5
        return x.double() * (1 + noise * torch.finfo(x.dtype).eps) if x.is_floating_point() else x

    with contextlib.suppress(Exception):
        for _ in range(8):
            moves.append((sample.call(list(map(nudged, tensors)))[index] - exact).abs().nan_to_num(0, 0))
    return torch.stack(moves).amax(0) if moves else 0


@contextlib.contextmanager
def stock_alone():
    """Without our converters, and without our list of the calls that Torch-TensorRT's get wrong."""
    with host.session():
        from trtsplit.converters.layers import catalog, table  # noqa: F401
        from trtsplit.converters.verdicts import known_bugs

    with (
        mock.patch.dict(table.TABLE, clear=True),
        mock.patch.object(known_bugs, "check_for", lambda *_: None),
    ):
        yield


def collect(ops=None, dtypes=tuple(DTYPES), count=1, seed=0, part=(1, 1)):
    """The samples of each op, a plain one first and those with dynamic sizes last."""
    infos = op_infos()
    if unknown := set(ops or ()) - set(infos):
        raise SystemExit(f"OpInfo has no {', '.join(sorted(unknown))}.")
    names = sorted(ops or infos)
    random.Random(seed).shuffle(names)
    rare = [sample for dtype in dtypes for sample in rare_samples(dtype)]
    for name in names[part[0] - 1 :: part[1]]:
        chooser = random.Random(f"{name} {seed}")
        found = [s for dtype in dtypes for s in samples_of(infos[name], dtype, count, seed)]
        sizes = [(s, n) for s in found for x in s.tensors()[:1] for n in x.shape if n > 1]
        dynamic = [s._replace(dynamic=(n,)) for s, n in chooser.sample(sizes, min(count, len(sizes)))]
        dynamic += [s._replace(dynamic=(5, 6)) for s in rare if (s.op, s.dtype) == (name, dtypes[0])]
        if found := [*found, *(s for s in rare if s.op == name), *dynamic]:
            yield found


def run(samples_by_op, **settings):
    """Yields the outcomes. An op whose first sample needs a converter that doesn't exist gets no others."""
    firsts, others = [], {}
    for first, *rest in samples_by_op:
        if refusal := _refusal(first):  # found here, it doesn't spoil a batch
            yield Outcome(first, "unexported", refusal)
        else:
            firsts.append(first)
            others[first.op] = rest
    for outcome in _in_batches(firsts, BATCH // 2, settings):
        yield outcome
        lacks = any("(no_converter)" in cause or "(dtype)" in cause for cause in outcome.breaks)
        if lacks or outcome.verdict == "unexported":
            del others[outcome.sample.op]
    rest = list(itertools.chain(*others.values()))
    yield from _in_batches([sample for sample in rest if not sample.dynamic], BATCH, settings)
    yield from _in_batches([sample for sample in rest if sample.dynamic], BATCH // 4, settings)


def _in_batches(samples, size, settings):
    for start in range(0, len(samples), size):
        with paused_gc():
            outcomes = check(samples[start : start + size], **settings)
        yield from outcomes


def _refusal(sample):
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    tensors = _inputs([sample])[0]
    try:
        with torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
            sample.call([mode.from_tensor(x) for x in tensors])
    except Exception as error:
        return summary(error)
    return ""


def report(outcomes):
    checked = [o for o in outcomes if o.verdict != "unexported"]

    def ops(chosen):
        return sorted({o.sample.op for o in chosen})

    wrong, failed = ([o for o in checked if o.verdict == verdict] for verdict in ("wrong", "failed"))
    dynamic = sum(bool(o.sample.dynamic) for o in checked)
    split = [o for o in checked if o.breaks or o.verdict == "failed"]
    print(f"Checked: {len(ops(checked))} ops, {len(checked)} samples, {dynamic} dynamic")
    print(f"Not exported by torch: {len(outcomes) - len(checked)} samples")
    print(f"Wrong: {len(ops(wrong))} ops, {len(wrong)} samples. {' '.join(ops(wrong))}")
    print(f"Failed to compile: {len(ops(failed))} ops, {len(failed)} samples. {' '.join(ops(failed))}")
    whole = len(ops(checked)) - len(ops(split))
    print(f"Wholly in TensorRT: {whole} ops, {1 - len(split) / max(len(checked), 1):.0%} of the samples")
    causes = collections.defaultdict(set)
    for outcome in checked:
        for cause in outcome.breaks:
            causes[cause].add(outcome.sample.op)
    print("What breaks a graph, and in how many ops:")
    print(
        ", ".join(f"{c} {len(names)}" for c, names in sorted(causes.items(), key=lambda item: -len(item[1])))
    )
    return bool(wrong or failed)


def main(argv=None):
    def names(text):
        return text.split(",")

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ops", type=names, help="OpInfo's names, with commas")
    parser.add_argument("--dtypes", type=names, default=list(DTYPES))
    parser.add_argument("--samples", type=int, default=1, help="of OpInfo's own, for each op and dtype")
    parser.add_argument("--slice", default="1/1", help="the K-th of N seeded parts of the ops, as K/N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stock", action="store_true", help="Torch-TensorRT's converters alone, unhealed")
    parser.add_argument("--no-build", action="store_true", help="make the networks, but no engines")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="also print each sample that breaks a graph"
    )
    args = parser.parse_args(argv)
    if unknown := set(args.dtypes) - set(DTYPES):
        parser.error(f"--dtypes takes {', '.join(DTYPES)}, not {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    start, outcomes = time.process_time(), []
    samples = list(
        collect(args.ops, args.dtypes, args.samples, args.seed, tuple(map(int, args.slice.split("/"))))
    )
    gc.freeze()  # or each collection would scan all of OpInfo again
    with stock_alone() if args.stock else contextlib.nullcontext():
        for o in run(samples, heal=not args.stock, dryrun=args.no_build, build_workers=1, progress=False):
            outcomes.append(o)
            if o.verdict in ("wrong", "failed") or (args.verbose and o.breaks):
                word = o.verdict if o.verdict != "right" else "split"
                print(f"{word}: {o.sample}: {o.detail} {' '.join(o.breaks)}", flush=True)
    bad = report(outcomes)
    print(f"{time.process_time() - start:.0f} CPU-seconds")
    return int(bad and not args.stock)


if __name__ == "__main__":
    sys.exit(main())
