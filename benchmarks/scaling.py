"""How the time and memory of ``fast_partition`` grow from 10,000 to 100,000 nodes.

python -m benchmarks.scaling
"""

from __future__ import annotations

import gc
import time
import tracemalloc

from torch import fx

import trtsplit
from benchmarks.common import table
from benchmarks.graphs import FORCED_OUT, GENERATED

SIZES = (10_000, 100_000)
REPEATS = 5


def seconds(gm: fx.GraphModule) -> float:
    gc.collect()
    start = time.perf_counter()
    result = trtsplit.fast_partition(gm, torch_executed_ops=FORCED_OUT)
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def megabytes(gm: fx.GraphModule) -> float:
    """The peak of what the call allocates, its result included. It makes no tensors."""
    gc.collect()
    tracemalloc.start()
    trtsplit.fast_partition(gm, torch_executed_ops=FORCED_OUT)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    rows = []
    for name, make in GENERATED.items():
        graphs = [make(size) for size in SIZES]
        small, large = map(min, zip(*([seconds(gm) for gm in graphs] for _ in range(REPEATS))))
        less, more = map(megabytes, graphs)
        times = [f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}x"]
        rows.append([name, *times, f"{less:.0f}", f"{more:.0f}", f"{more / less:.1f}x"])
    print(table(["Graph", "10k, s", "100k, s", "Growth", "10k, MB", "100k, MB", "Growth"], rows))


if __name__ == "__main__":
    main()
