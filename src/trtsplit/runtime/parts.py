"""All that a compiled model is made of."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import fx

from trtsplit.converters.engines.engine import Engine
from trtsplit.partitioners.plan import Plan
from trtsplit.runtime.devices import Mover
from trtsplit.runtime.signature import Signature


@dataclass
class Parts:
    """All that a compiled model is made of, and that a saved folder holds."""

    plan: Plan
    split: fx.GraphModule
    engines: dict[str, Engine]
    signature: Signature
    #: The GPU that it runs on; None on a host without one. Weights go there only as PyTorch needs them.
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
    #: Whether ``split`` names the CPU where it means ``device``.
    traced_on_cpu: bool = False
    #: What each buffer of ``state`` held when the model was compiled; one number, if it held only that.
    initial: dict[str, torch.Tensor] = field(default_factory=dict)
    #: For the parts of a body, what comes before its segments' names in the whole model.
    prefix: str = ""

    @property
    def home(self) -> torch.device | None:
        """The GPU that ``split`` names as its own, if it names one."""
        return None if self.traced_on_cpu else self.device

    @cached_property
    def _mover(self) -> Mover | None:
        return Mover(self.device, self.traced_on_cpu, self.plan.on_cpu) if self.device else None

    def on_device(self, gm: fx.GraphModule, children: bool = True, engines: bool = False) -> fx.GraphModule:
        """``gm``, which is ``split`` or a part of it, ready to run in PyTorch on this host.

        The graphs of the engines inside it are made ready only if ``engines`` is true or no engine runs.
        """
        return self._mover.module(gm, children, engines or not self.runs_engines) if self._mover else gm

    def weight_on_device(self, name: str) -> torch.Tensor:
        return self._mover.weight(name, self.weights[name]) if self._mover else self.weights[name]

    @property
    def runs_engines(self) -> bool:
        return self.device is not None and bool(self.engines)
