"""Shared by the benchmarks: stock lowering, and Markdown tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx


def lower_like_stock(
    model: torch.nn.Module, args: tuple[Any, ...], dynamic_shapes: Any = None
) -> fx.GraphModule:
    """Export and lower as ``torch_tensorrt.dynamo.compile`` does. Call it inside a host session."""
    from torch_tensorrt.dynamo import CompilationSettings, lowering

    settings = CompilationSettings()
    program = lowering.pre_export_lowering(
        torch.export.export(model, args, dynamic_shapes=dynamic_shapes), settings
    )
    return lowering.post_lowering(
        program.run_decompositions(lowering.get_decompositions()).module(), settings
    )


def geometric_mean(numbers: Iterable[float]) -> float:
    logs = [math.log(number) for number in numbers]
    return math.exp(sum(logs) / len(logs))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"
