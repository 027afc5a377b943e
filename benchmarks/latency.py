"""The latency of one call on a GPU: eager, Torch-TensorRT and trtsplit, side by side.

python -m benchmarks.latency [--half] [--calls N] [--whole] [NAME ...]

Each figure is the median wall time of a call, from an idle GPU until it is idle again, so it includes the
Python around each engine. Both compilers get the same settings and the same ops kept in PyTorch.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

import trtsplit
from benchmarks.common import geometric_mean, table
from benchmarks.models import FORCED, NATURAL
from trtsplit.converters.torch_trt import host
from trtsplit.errors import summary

MODELS = {**FORCED, **{name: (make, set()) for name, make in NATURAL.items()}}
DEFAULT = ("resnet50", "swin_t", "bert", "llama32", "speech", "nfnet")
WARM_UP = 20
HEADER = ["Model", "Eager, ms", "Stock, ms", "trtsplit, ms", "Speed-up over stock"]
HEADER += ["Engines: stock, trtsplit", "Error: stock, trtsplit"]


def milliseconds(call: Callable[[], Any], calls: int, wait: Callable[[], None]) -> float:
    times = []
    for _ in range(WARM_UP + calls):
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[WARM_UP:])


def error(actual: Any, expected: Any) -> float:
    """The greatest difference from eager, relative to eager's greatest value."""
    pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True)
    return max(float((a.float() - b.float()).abs().max() / b.float().abs().max()) for a, b in pairs)


def engines_run(module: torch.nn.Module, args: tuple[Any, ...]) -> int:
    """How many engines one call runs."""
    kind, ran = host.tensorrt_module().dynamo.runtime.TorchTensorRTModule, []
    engines = [child for child in module.modules() if isinstance(child, kind)]
    hooks = [engine.register_forward_hook(lambda *_: ran.append(1)) for engine in engines]
    module(*args)
    for hook in hooks:
        hook.remove()
    return len(ran)


def stock(model: torch.nn.Module, args: tuple[Any, ...], ops: Any) -> torch.nn.Module:
    program = torch.export.export(model, args)
    compile_ = host.tensorrt_module().dynamo.compile
    return compile_(program, arg_inputs=list(args), torch_executed_ops=ops, attn_bias_is_causal=False)


def ours(model: torch.nn.Module, args: tuple[Any, ...], ops: Any) -> torch.nn.Module:
    return trtsplit.compile(model, args, torch_executed_ops=ops)


def row(name: str, eager: float, results: list[tuple[float, int, float] | None]) -> list[str]:
    """``results`` are the latency, engines and error of stock and of trtsplit; None for a failure."""
    theirs, mine = results
    return [
        name,
        f"{eager:.2f}",
        *(f"{result[0]:.2f}" if result else "failed" for result in results),
        f"{theirs[0] / mine[0]:.2f}x" if theirs and mine else "",
        ", ".join(str(result[1]) if result else "-" for result in results),
        ", ".join(f"{result[2]:.1e}" if result else "-" for result in results),
    ]


def measure(name: str, half: bool, whole: bool, calls: int) -> tuple[float, list[Any]]:
    torch.manual_seed(0)
    (model, args), ops = MODELS[name][0](), set() if whole else MODELS[name][1]
    model = model.cuda().half() if half else model.cuda()
    args = tuple(x.cuda().half() if half and x.is_floating_point() else x.cuda() for x in args)

    def timed(module: torch.nn.Module) -> float:
        return milliseconds(lambda: module(*args), calls, torch.cuda.synchronize)

    expected, eager = model(*args), timed(model)
    results: list[Any] = []
    for compiler in (stock, ours):
        try:
            compiled = compiler(model, args, ops)
            results.append((timed(compiled), engines_run(compiled, args), error(compiled(*args), expected)))
            del compiled
        except Exception as failure:
            print(f"{name}: {compiler.__name__} failed: {summary(failure)}", file=sys.stderr)
            results.append(None)
        gc.collect()
        torch.cuda.empty_cache()
    return eager, results


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"from {', '.join(MODELS)}")
    parser.add_argument("--half", action="store_true", help="run in float16")
    parser.add_argument("--whole", action="store_true", help="force no op into PyTorch")
    parser.add_argument("--calls", type=int, default=100, help="timed calls of each model (default 100)")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.names if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(MODELS)}")
    if options.calls < 1:
        parser.error("--calls must be at least 1")
    if not torch.cuda.is_available():
        print("This benchmark runs engines, which needs a GPU, and CUDA is not available.", file=sys.stderr)
        return 1
    with torch.no_grad():
        found = {
            name: measure(name, options.half, options.whole, options.calls)
            for name in options.names or DEFAULT
        }
    versions = f"torch {torch.__version__}, Torch-TensorRT {host.tensorrt_module().__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}, {'float16' if options.half else 'float32'}\n")
    print(table(HEADER, [row(name, *result) for name, result in found.items()]))
    if ratios := [theirs[0] / mine[0] for _, (theirs, mine) in found.values() if theirs and mine]:
        print(f"Geometric mean of the speed-ups over stock: {geometric_mean(ratios):.2f}x")
    return 0 if all(results[1] for _, results in found.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
