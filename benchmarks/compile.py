"""A whole compile beside Torch-TensorRT's export, lowering, partition and build: time and memory.

python -m benchmarks.compile [--only time|memory|scale] [--repeats N] [NAME ...]

Each measurement is a new process, forked from one that has only imported the libraries; the time of those
imports is printed apart. Stock's last step, loading each engine, needs a GPU and is left out on both sides.
Memory is read from /proc, so this needs Linux.
"""

from __future__ import annotations

import argparse
import compileall
import gc
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export import Dim

import trtsplit
from benchmarks import models
from benchmarks.common import geometric_mean, table
from benchmarks.models import ATEN, ATTENTION
from trtsplit.converters.torch_trt import host, internals

PHASES = ("export", "lower", "partition", "build")
MIB = 1 << 20
_IMPORTS = ["benchmarks.compile", "transformers.modeling_utils", "timm"]


class Case(NamedTuple):
    kind: str
    make: Callable[[], tuple[torch.nn.Module, tuple[Any, ...]]]
    ops: Any = frozenset()
    shapes: Any = None
    workers: int | None = None


def _qwen3(layers: int) -> Case:
    return Case("decoder, split", partial(models.decoder, "qwen3", layers, head_dim=32), ATTENTION)


def _large(ops: Any) -> Case:
    def make() -> Any:
        torch.set_default_dtype(torch.float16)
        config = {"hidden_size": 2048, "intermediate_size": 5504, "num_hidden_layers": 10, "vocab_size": 512}
        made = models.from_config("llama", models.tokens(16), {"use_cache": False}, **config)
        torch.set_default_dtype(torch.float32)
        return made

    return Case("", make, ops)


_NARROW = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 512}
_LENGTH = ({1: Dim("length", max=256)},)
MODELS = {
    "qwen3": _qwen3(24),
    "gpt2": Case(
        "decoder, whole, dynamic",
        partial(models.from_config, "gpt2", models.tokens(), {"use_cache": False}, n_embd=128, n_head=4),
        shapes=_LENGTH,
    ),
    "deberta": Case(
        "encoder, whole",
        partial(
            models.from_config,
            "deberta-v2",
            models.tokens(),
            relative_attention=True,
            pos_att_type=["p2c", "c2p"],
            num_hidden_layers=12,
            **_NARROW,
        ),
    ),
    "bert": Case(
        "encoder, split, dynamic",
        partial(models.from_config, "bert", models.tokens(), **_NARROW),
        {ATEN + "gelu.default"},
        _LENGTH,
    ),
    "hrnet": Case("convolutional, whole", partial(models.from_timm, "hrnet_w18_small")),
    "resnet50": Case(
        "convolutional, split", partial(models.from_torchvision, "resnet50"), {ATEN + "add.Tensor"}
    ),
}
CASES = {
    **MODELS,
    "8 layers": _qwen3(8),
    "80 layers": _qwen3(80),
    "split": _large(ATTENTION),
    "serial": _large(ATTENTION)._replace(workers=1),
    "whole": _large(()),
}


def stock(model: torch.nn.Module, args: Any, case: Case) -> dict[str, float]:
    from torch_tensorrt.dynamo import CompilationSettings, lowering, partitioning
    from torch_tensorrt.dynamo.conversion._conversion import infer_module_output_dtypes

    settings, marks = CompilationSettings(torch_executed_ops=set(case.ops)), [time.perf_counter()]
    program = torch.export.export(model, args, dynamic_shapes=case.shapes)
    marks.append(time.perf_counter())
    program = lowering.pre_export_lowering(program, settings).run_decompositions(
        lowering.get_decompositions()
    )
    gm = lowering.post_lowering(program.module(), settings)
    marks.append(time.perf_counter())
    split, _ = partitioning.fast_partition(gm, torch_executed_ops=case.ops)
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


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _restart_peak() -> int:
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return _memory("VmRSS")


def timed(name: str, mode: str, cache: str) -> dict[str, float]:
    torch.manual_seed(0)
    case = CASES[name]
    model, args = case.make()
    ours = partial(trtsplit.compile, torch_executed_ops=case.ops, cache_dir=cache)
    program = torch.export.export(model, args, dynamic_shapes=case.shapes) if mode == "program" else None
    before, start = _restart_peak(), time.perf_counter()
    if mode == "stock":
        with host.session():
            stats = stock(model, args, case)
    else:
        stats = dict((ours(program) if program else ours(model, args, dynamic_shapes=case.shapes)).stats)
    return stats | {"seconds": time.perf_counter() - start, "peak": _memory("VmHWM") - before}


def peak(name: str, folder: str) -> tuple[float, int]:
    """The peak over the weights, and their bytes. What any first compile loads isn't counted."""
    trtsplit.compile(torch.nn.Linear(4, 4).eval(), (torch.ones(2, 4),), min_block_size=1)
    before = _restart_peak()
    if name == "load":
        model = trtsplit.load(folder)
        model(*models.tokens(16))  # which reads every weight
    else:
        case = CASES[name]
        model, args = case.make()
        _restart_peak()
        trtsplit.compile(model, args, torch_executed_ops=case.ops, build_workers=case.workers).save(folder)
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return (_memory("VmHWM") - before) / weights, weights


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTS)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def measure(name: str, modes: tuple[str, ...], repeats: int) -> dict[str, dict[str, float]]:
    """The fastest run of each mode. The cold run fills the cache for those after it."""
    runs: dict[str, list[dict[str, float]]] = {mode: [] for mode in modes}
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            for mode in modes:
                if mode == "program":  # torch's own export names some nodes differently, which is another key
                    in_new_process(timed, name, mode, cache)
                runs[mode].append(in_new_process(timed, name, mode, cache))
    return {mode: min(found, key=lambda run: run["seconds"]) for mode, found in runs.items()}


def import_seconds() -> float:
    script = "from trtsplit.converters.torch_trt import internals; import os; os._exit(0)"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], check=True)
    return time.perf_counter() - start


def report_time(names: list[str], repeats: int) -> list[list[str]]:
    found = {name: measure(name, ("stock", "cold", "warm", "program"), repeats) for name in names}
    rows = [
        [
            f"{name} ({MODELS[name].kind})",
            runs["cold"]["built"],
            *(f"{run['seconds']:.2f}" for run in runs.values()),
        ]
        for name, runs in found.items()
    ]
    print(table(["Model", "Engines", "Stock, s", "Cold, s", "Warm, s", "Warm from a program, s"], rows))
    rows = []
    for mode in ("stock", "cold", "warm"):
        totals: dict[str, float] = {}
        for key, value in (item for runs in found.values() for item in runs[mode].items()):
            totals[key] = totals.get(key, 0) + value
        rows.append(
            [mode, *(f"{totals.get(f'{phase}_seconds', 0):.1f}" for phase in (*PHASES, "check", "cache"))]
        )
    print(table(["All models, s", *(phase.title() for phase in PHASES), "Value checks", "Cache"], rows))
    imports = import_seconds()
    print(f"Starting Python and importing torch and Torch-TensorRT takes {imports:.1f} s on both sides.\n")

    def gain(mode: str, fixed: float) -> str:
        def ratio(runs: dict[str, dict[str, float]]) -> float:
            skipped = runs["stock"]["export_seconds"] * (mode == "program")  # stock has the program too
            return (runs["stock"]["seconds"] - skipped + fixed) / (runs[mode]["seconds"] + fixed)

        return f"{geometric_mean(map(ratio, found.values())):.1f}x"

    titles = {
        "cold": "Cold, from an `nn.Module`",
        "warm": "Warm, from an `nn.Module`",
        "program": "Warm, from an `ExportedProgram`",
    }
    return [[title, gain(mode, 0), gain(mode, imports)] for mode, title in titles.items()]


def report_memory() -> list[list[str]]:
    titles = {
        "whole": "Peak memory over the weights, one engine, compile and save",
        "split": "The same, split",
        "serial": "The same, split, with `build_workers=1`",
        "load": "The same, `load` and one call in PyTorch",
    }
    with tempfile.TemporaryDirectory() as folder:
        found = {title: in_new_process(peak, name, folder) for name, title in titles.items()}
    print(
        f"The model for the memory figures has {next(iter(found.values()))[1] / MIB:,.0f} MiB of weights.\n"
    )
    return [[title, f"{ratio:.2f}x", ""] for title, (ratio, _) in found.items()]


def report_scale(repeats: int) -> None:
    rows = []
    for name in ("8 layers", "80 layers"):
        runs = measure(name, ("stock", "cold", "warm"), repeats)
        rows.append(
            [name, *(f"{run['seconds']:.1f} s, {run['peak'] / MIB:,.0f} MiB" for run in runs.values())]
        )
    print(table(["Qwen3, split", "Stock", "Cold", "Warm"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", choices=("time", "memory", "scale"))
    args = parser.parse_args()
    for folder in ("", "converters", "partitioners"):  # as pip does for any but an editable install
        compileall.compile_dir(Path(trtsplit.__file__).parent / folder, quiet=1)
    rows = report_time(args.names, args.repeats) if args.only in (None, "time") else []
    if args.only in (None, "scale"):
        report_scale(args.repeats)
    if args.only in (None, "memory"):
        rows += report_memory()
    print(table(["", "Figure", "With the imports"], rows))


if __name__ == "__main__":
    main()
