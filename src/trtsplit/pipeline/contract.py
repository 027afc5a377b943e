"""Our partitioners under Torch-TensorRT's calling contract."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter, defaultdict
from typing import Any

from torch import fx

from trtsplit.common.process import paused_gc
from trtsplit.converters.checking.checker import Checker
from trtsplit.converters.engines.builder import try_converting
from trtsplit.converters.layers import catalog
from trtsplit.converters.torch_trt import host, internals
from trtsplit.converters.torch_trt.settings import BuildSettings
from trtsplit.partitioners.analysis import selectors
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import PLACED
from trtsplit.partitioners.split import Split
from trtsplit.pipeline.planner import Planner, warn_recovered

log = logging.getLogger("trtsplit")


class SupportSummary:
    """What Torch-TensorRT reads from a partitioner's second result: counts and reasons by op."""

    def __init__(self, split: Split) -> None:
        reading, reasons = split.reading, split.placement.reasons
        table = reading.table

        def qualified(name: str) -> str:
            kind = name.partition(".")[0]
            if kind == "operator":
                return f"_{name}"
            return f"torch.ops.{name}" if selectors.is_registered(name) else name

        def counted(names: Any) -> dict[str, int]:
            return {qualified(name): count for name, count in Counter(names).items()}

        placed = [(row, t.name) for row, t in enumerate(reading.traits) if t and table.roles[row] in PLACED]
        self.supported_operators = counted([name for row, name in placed if row not in table.causes])
        self.unsupported_operators = counted([name for row, name in placed if row in table.causes])
        self.fallback_operators = counted([name for row, name in placed if row in reasons])
        texts = defaultdict(set)
        for row, name in placed:
            if row in reasons:
                texts[name].add(reasons[row].text)
        self.fallback_reasons = {qualified(name): found for name, found in texts.items()}

    def print_support_overview(
        self, num_trt_blocks: int | None = None, print_node_support: bool = False
    ) -> None:
        log.debug("Supported: %s\nUnsupported: %s", self.supported_operators, self.unsupported_operators)


def current_settings() -> BuildSettings:
    """The settings of the Torch-TensorRT compile in progress, or the defaults. Needs a session."""
    trt = internals.REGISTRY.compilation_settings or internals.CompilationSettings()
    return BuildSettings(trt, own_converters=catalog.is_in_stock())


def partition(
    gm: fx.GraphModule, options: Options, heal: bool, recover: bool, check_values: bool
) -> tuple[fx.GraphModule, SupportSummary]:
    with host.session():
        settings = current_settings()
        planner = Planner(gm, options, settings, heal, inline=not options.use_fast_partitioner)
        if recover or check_values:
            # Converting resets the registry's forced ops from these settings; the verdicts have seen to those.
            plain = dataclasses.replace(
                settings, trt=dataclasses.replace(settings.trt, torch_executed_ops=set())
            )
            planner.checker = Checker(plain, as_stock=True) if check_values else None
            with internals.registry_settings(plain.trt):
                split = planner.settle(
                    lambda segments: try_converting(segments, plain, as_stock=True) if recover else [],
                    strict="require_full_compilation" if options.require_full_compilation else "",
                )
            warn_recovered(planner.recovered())
        else:
            split = planner.place()
    with paused_gc():
        split.warn()
        return split.module, SupportSummary(split)
