"""A whole compile by phase, cold and warm, beside Torch-TensorRT's partition-convert-build sequence.

python -m benchmarks.compile [NAME ...]

Each measurement is a new process, so that peak memory is its own. Stock's last step, loading each
engine, needs a GPU and is left out on both sides.
"""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch

import trtsplit
from benchmarks.common import table
from benchmarks.models import FORCED
from trtsplit.converters.torch_trt import host

REPEATS = 3
PHASES = ("export", "lower", "partition", "build")


def stock(model: torch.nn.Module, args: Any, ops: set[str]) -> dict[str, float]:
    from torch_tensorrt.dynamo import CompilationSettings, lowering, partitioning
    from torch_tensorrt.dynamo.conversion._conversion import infer_module_output_dtypes

    from trtsplit.converters.torch_trt import internals

    settings, marks = CompilationSettings(torch_executed_ops=ops), [time.perf_counter()]
    program = torch.export.export(model, args)
    marks.append(time.perf_counter())
    program = lowering.pre_export_lowering(program, settings).run_decompositions(
        lowering.get_decompositions()
    )
    gm = lowering.post_lowering(program.module(), settings)
    marks.append(time.perf_counter())
    split, _ = partitioning.fast_partition(gm, torch_executed_ops=ops)
    marks.append(time.perf_counter())
    engines = []
    for name, segment in split.named_children():
        if "_run_on_acc" in name:
            inputs, dtypes = (
                partitioning.construct_submodule_inputs(segment),
                infer_module_output_dtypes(segment),
            )
            interpreter = internals.TRTInterpreter(segment, inputs, dtypes, settings)
            internals.define_network(interpreter)
            config = internals.builder_config(interpreter)
            engines.append(bytes(interpreter.builder.build_serialized_network(interpreter.ctx.net, config)))
    marks.append(time.perf_counter())
    return {"built": len(engines)} | {f"{p}_seconds": marks[i + 1] - marks[i] for i, p in enumerate(PHASES)}


def once(name: str, mode: str, cache: str) -> dict[str, float]:
    torch.manual_seed(0)
    (model, args), ops = FORCED[name][0](), FORCED[name][1]
    if mode == "one weight changed":
        weights = [weight for weight in model.parameters() if weight.ndim > 1]
        weights[len(weights) // 2].data.mul_(2)
    with host.session():
        if mode == "stock":
            stats = stock(model, args, ops)
        else:
            stats = dict(trtsplit.compile(model, args, torch_executed_ops=ops, cache_dir=cache).stats)
    return stats | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["llama32"])
    parser.add_argument("--repeats", type=int, default=REPEATS)
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.once:
        print(json.dumps(once(args.names[0], *args.once)))
        return

    def ours_to_speed_up(run: dict[str, float]) -> float:
        return run["partition_seconds"] + run["build_seconds"]

    rows = []
    for name in args.names:
        runs: dict[str, list[dict[str, float]]] = {
            m: [] for m in ("stock", "cold", "warm", "one weight changed")
        }
        for _ in range(args.repeats):
            with tempfile.TemporaryDirectory() as cache:
                for mode, results in runs.items():
                    command = [sys.executable, "-m", "benchmarks.compile", name, "--once", mode, cache]
                    results.append(json.loads(subprocess.check_output(command).splitlines()[-1]))
        best = {mode: min(results, key=ours_to_speed_up) for mode, results in runs.items()}
        for mode, run in best.items():
            seconds = [f"{run[f'{phase}_seconds']:.2f}" for phase in PHASES]
            gain = ours_to_speed_up(best["stock"]) / ours_to_speed_up(run)
            rows.append([f"{name}, {mode}", run["built"], *seconds, f"{gain:.2f}x", f"{run['peak']:,.0f}"])
    header = ["Run", "Built", *(f"{p.title()}, s" for p in PHASES), "Partition + build", "Peak, MiB"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
