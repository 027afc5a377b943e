"""Time, engines and engine I/O of our partitioners beside Torch-TensorRT's, in one run.

python -m benchmarks.partition [NAME ...] [--peer DIR] [--chart FILE]
"""

from __future__ import annotations

import argparse
import gc
import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

import trtsplit
from benchmarks.common import geometric_mean, lower_like_stock, table
from benchmarks.graphs import FORCED_OUT, GENERATED
from benchmarks.models import FORCED
from trtsplit.common.torch_private import copy_module
from trtsplit.converters.torch_trt import host

LIMIT = 60  # seconds for one call
BUDGET = 4  # seconds of repeats for one partitioner on one graph, beyond its first call
REPEATS = 7
GENERATED_SIZE = 2000
FOUR = ("stock fast", "our fast", "stock global", "our global")


class TooSlow(BaseException):
    pass


def _too_slow(*_: Any) -> None:
    raise TooSlow


def engine_io(split: fx.GraphModule) -> tuple[int, float]:
    """Engines, and the MB of their inputs and outputs, read from any partitioner's result alike."""
    engines = [child for name, child in split.named_children() if "_run_on_acc" in name]
    total = 0
    for engine in engines:
        inputs = engine.graph.find_nodes(op="placeholder")
        for node in (*inputs, *engine.graph.output_node().all_input_nodes):
            if isinstance(value := node.meta.get("val"), torch.Tensor):
                sizes = [size if isinstance(size, int) else size.node.hint for size in value.shape]
                total += torch.Size(sizes).numel() * value.dtype.itemsize
    return len(engines), total / 1e6


def with_codegen(gm: fx.GraphModule, **settings: Any) -> Any:
    result = trtsplit.fast_partition(gm, **settings)
    for child in result[0].children():
        assert child.code
    return result


def measure(gm: fx.GraphModule, ops: set[str], partitioners: dict[str, Callable[..., Any]]) -> dict[str, Any]:
    """The best time of each, taking turns, each call on a fresh copy of the graph."""
    results: dict[str, Any] = {"ops": sum(node.op == "call_function" for node in gm.graph.nodes)}
    spent = dict.fromkeys(partitioners, 0.0)
    for _ in range(REPEATS):
        for name, partition in partitioners.items():
            if spent[name] > BUDGET:
                continue
            copy = copy_module(gm)
            copy = fx.GraphModule(copy, copy.graph)
            gc.collect()
            signal.alarm(LIMIT)
            try:
                start = time.perf_counter()
                split, _ = partition(copy, min_block_size=1, torch_executed_ops=ops)
                seconds = time.perf_counter() - start
            except (TooSlow, Exception) as error:
                spent[name], results[name] = LIMIT, f"> {LIMIT} s" if isinstance(error, TooSlow) else "fails"
                continue
            finally:
                signal.alarm(0)
            spent[name] += seconds
            results[name] = [min(seconds, results.get(name, [seconds])[0]), *engine_io(split)]
    return results


def run(names: list[str], fast_only: bool) -> dict[str, Any]:
    signal.signal(signal.SIGALRM, _too_slow)
    logging.disable(logging.WARNING)
    with host.session() as torch_tensorrt:
        stock = torch_tensorrt.dynamo.partitioning
        partitioners = {"stock fast": stock.fast_partition, "our fast": trtsplit.fast_partition}
        if not fast_only:
            partitioners["with codegen"] = with_codegen
            partitioners |= {"stock global": stock.global_partition, "our global": trtsplit.global_partition}
        results = {}
        for name in names:
            torch.manual_seed(0)
            if name in FORCED:
                gm, ops = lower_like_stock(*FORCED[name][0]()), FORCED[name][1]
            else:
                gm, ops = GENERATED[name](GENERATED_SIZE), FORCED_OUT
            results[name] = measure(gm, ops, partitioners)
            print(name, results[name], file=sys.stderr, flush=True)
        return results


def cell(result: Any, index: int) -> str:
    return (
        result
        if isinstance(result, str)
        else [f"{result[0] * 1e3:,.1f}", str(result[1]), f"{result[2]:,.1f}"][index]
    )


def speedup(results: dict[str, Any], slow: str, fast: str, index: int = 0) -> str:
    """The geometric mean over the real models that both finish."""
    pairs = [(r[slow], r[fast]) for name, r in results.items() if name in FORCED]
    ratios = [a[index] / b[index] for a, b in pairs if not isinstance(a, str) and not isinstance(b, str)]
    return (
        f"{geometric_mean(ratios):.{3 if index else 1}f}x over {len(ratios)} models"
        if ratios
        else "not measured"
    )


def report(results: dict[str, Any], peer: dict[str, Any] | None) -> None:
    columns = ["stock fast", "our fast", "with codegen", "stock global", "our global"]
    rows = [[name, f"{r['ops']:,}", *(cell(r[c], 0) for c in columns)] for name, r in results.items()]
    print("Time, ms\n\n" + table(["Graph", "Ops", *columns], rows))
    rows = [
        [name, *(r[c] if isinstance(r[c], str) else f"{cell(r[c], 1)} / {cell(r[c], 2)}" for c in FOUR)]
        for name, r in results.items()
    ]
    print("Engines / engine I/O, MB\n\n" + table(["Graph", *FOUR], rows))
    for slow, fast in (
        ("stock fast", "our fast"),
        ("stock fast", "with codegen"),
        ("stock global", "our global"),
    ):
        print(f"{fast} against {slow}: {speedup(results, slow, fast)}")
    print(f"engine I/O of our fast against our global: {speedup(results, 'our fast', 'our global', 2)}")
    if peer:
        rows = [
            [name, f"{r['ops']:,}", cell(r["stock fast"], 0), cell(r["our fast"], 0)]
            for name, r in peer.items()
        ]
        print("\nOn the peer's stack, ms\n\n" + table(["Graph", "Ops", "peer fast", "our fast"], rows))
        print(f"our fast against peer fast: {speedup(peer, 'stock fast', 'our fast')}")


def chart(results: dict[str, Any], path: str) -> None:
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    names = [name for name in results if name in FORCED]
    figure, axes = pyplot.subplots(1, 3, figsize=(13, 4.6), sharey=True, layout="constrained")
    titles = ("Time, ms (log scale)", "Engines", "Engine I/O, relative to the least")
    for index, (axis, title) in enumerate(zip(axes, titles)):
        for slot, (who, colour) in enumerate(zip(FOUR, ("#f2b279", "#d55e00", "#9cc7e6", "#0072b2"))):
            for row, name in enumerate(names):
                result, y = results[name][who], row + (slot - 1.5) * 0.2
                if isinstance(result, str):
                    axis.text(0.01, y, result, va="center", fontsize=7, transform=axis.get_yaxis_transform())
                    continue
                value = result[index] * [1e3, 1, 1 / results[name]["our global"][2]][index]
                axis.barh(y, value, 0.18, color=colour, label=who if index == row == 0 else None)
        axis.set_title(title, loc="left")
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set(xscale="log", yticks=range(len(names)), yticklabels=names)
    axes[0].invert_yaxis()
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*FORCED, *GENERATED])
    parser.add_argument(
        "--peer", metavar="DIR", help="a folder that holds another Torch-TensorRT, such as 2.15"
    )
    parser.add_argument("--chart", metavar="FILE")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    results = run(args.names, fast_only=args.as_peer)
    if args.as_peer:
        print(json.dumps(results))
        return
    peer = None
    if args.peer:
        command = [sys.executable, "-m", "benchmarks.partition", "--as-peer", *args.names]
        output = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": args.peer}, stdout=subprocess.PIPE, check=True
        )
        peer = json.loads(output.stdout.splitlines()[-1])
    report(results, peer)
    if args.chart:
        chart(results, args.chart)


if __name__ == "__main__":
    main()
