"""All that a compiled model is made of."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from trtsplit.converters.engines.engine import Engine
from trtsplit.partitioners.plan import Plan
from trtsplit.runtime.signature import Signature


@dataclass
class Parts:
    """All that a compiled model is made of, and that a saved folder holds."""

    plan: Plan
    split: fx.GraphModule
    engines: dict[str, Engine]
    signature: Signature
    #: The GPU that the graph and its weights are on; None on a host without one.
    device: torch.device | None
    #: The tensors that the model was compiled from, by name. ``state`` names those that it writes.
    weights: dict[str, torch.Tensor]
    state: frozenset[str]
    #: The weights that a state dict leaves out: constants, and buffers that aren't persistent.
    transient: frozenset[str]
    #: For the outputs of segments, which op of the exported model each is the result of.
    origins: dict[str, str]
    versions: dict[str, str]
    platform: str
    targets: tuple[str, ...]
    runtime_flags: tuple[str, ...]
    stats: dict[str, float]
    #: For one rank of a sharded model, the fields of its ``Ranks``.
    ranks: dict[str, Any] | None
    #: False for a folder that left out the PyTorch copy of the engines' weights.
    engine_weights: bool = True

    @property
    def runs_engines(self) -> bool:
        return self.device is not None and bool(self.engines)
