"""The size of the visualizer's page for 100,000 nodes, and how long Chromium takes to open it.

python -m benchmarks.report_page [--nodes N] [--keep DIR]
"""

from __future__ import annotations

import argparse
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from playwright.sync_api import sync_playwright
from torch import fx

import trtsplit

from .common import table

MOST_BYTES, MOST_SECONDS = 10_000_000, 3.0

aten = torch.ops.aten
SUPPORTED = [aten.relu.default, aten.tanh.default, aten.neg.default, aten.abs.default, aten.exp.default]
REFUSED = [
    getattr(aten, name).default for name in ("erfinv", "digamma", "lgamma", "i0", "sinc", "special_i0e")
]


def make_plan(nodes: int, irregular: bool) -> trtsplit.Plan:
    """Layers of 50 ops with a skip connection and one fallback.

    Irregular layers all differ, so nothing folds, and each node has its own module, line and shape.
    """
    rng, graph = random.Random(0), fx.Graph()
    x = skip = graph.placeholder("x")
    x.meta["val"] = torch.empty(8, 64, device="meta")
    for i in range(nodes - 2):
        layer, step = divmod(i, 50)
        if step == 49:
            x = skip = graph.call_function(aten.add.Tensor, (x, skip))
        elif irregular:
            x = graph.call_function(rng.choice(REFUSED if rng.random() < 0.1 else SUPPORTED), (x,))
        else:
            x = graph.call_function(REFUSED[0] if step == 25 else SUPPORTED[step % 5], (x,))
        tag = rng.getrandbits(32) if irregular else step
        path = f"layers.{layer}.part_{tag:x}"
        x.meta["val"] = torch.empty(8, 1 + tag % 4096, device="meta")
        x.meta["nn_module_stack"] = {path: (path, "model.Part")}
        x.meta["stack_trace"] = f'File "model.py", line {tag % 9000}, in forward\n  x = self.part_{tag:x}(x)'
    graph.output(x)
    return trtsplit.partition(fx.GraphModule({}, graph), lambda node: node.target not in REFUSED)[1]


def browse(browser: Any, path: Path) -> tuple[float, float, float]:
    """Seconds until the page is painted and answers, then for a click and for a search."""
    page = browser.new_page()
    steps = [
        lambda: (page.goto(path.as_uri()), page.wait_for_selector("body[data-ready]")),
        lambda: page.locator(".segment").last.click(),
        lambda: page.fill("#search", "tanh"),
    ]
    seconds = []
    for step in steps:
        start = time.perf_counter()
        step()
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        seconds.append(time.perf_counter() - start)
    page.close()
    return seconds[0], seconds[1], seconds[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the pages in this folder")
    args = parser.parse_args()
    rows, met = [], True
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name in ("layered", "irregular"):
            plan, start = make_plan(args.nodes, name == "irregular"), time.perf_counter()
            page = plan.to_html().encode()
            made = time.perf_counter() - start
            path = (args.keep or Path(scratch)).resolve() / f"{name}.html"
            path.write_bytes(page)
            opened, click, search = map(statistics.median, zip(*(browse(browser, path) for _ in range(3))))
            met &= len(page) < MOST_BYTES and opened < MOST_SECONDS
            figures = [
                f"{made:.1f}",
                f"{len(page) / 1e6:.2f}",
                f"{opened:.2f}",
                f"{click:.2f}",
                f"{search:.2f}",
            ]
            rows.append([name, f"{len(plan.nodes):,}", f"{len(plan.segments):,}", *figures])
    header = ["Graph", "Nodes", "Segments", "Making, s", "Page, MB", "Opening, s", "Click, s", "Search, s"]
    print(table(header, rows))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
