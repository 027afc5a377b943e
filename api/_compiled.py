"""The compiled model: what ``compile`` and ``load`` return."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn

from trtsplit.converters.cache import Engine
from trtsplit.partitioners import torch_private as private
from trtsplit.partitioners.errors import BuildError, FolderError, StaleWeightsError
from trtsplit.partitioners.plan import Plan, Segment

from ._calling import Signature
from ._watching import Watch

if TYPE_CHECKING:
    from ._pipeline import Job

log = logging.getLogger("trtsplit")

# Inductor would reorder these or draw other numbers than eager, so their segments stay eager.
_EAGER_ONLY = frozenset(("random", "collective", "side_effect", "mode", "higher_order"))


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


class CompiledModel(nn.Module):
    """Called like the model that it was compiled from. For inference: no gradients flow through it.

    With CUDA its engines run. Without, each segment runs in PyTorch, and it says so once.
    """

    def __init__(self, parts: Parts, backend: str | None = None, job: Job | None = None) -> None:
        super().__init__()
        self.training = False
        self._backend, self._job = backend, job
        self._warned = False
        self._agreed = job is not None  # ranks that compile together compare their plans then
        self._adopt(parts)

    def _adopt(self, parts: Parts) -> None:
        self._parts = parts
        self._program: list[fx.GraphModule] = []  # made on the first call; in a list so as not to be a child
        private.hold_only(self, parts.weights, parts.transient)
        source = self._job.source if self._job else None
        self._watch = Watch(parts.weights, parts.state, [self] if source is None else [self, source])

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModel:
        """A copy with its own weights and state. Like a loaded model, it can't be rebuilt."""
        self._check_weights()
        split, weights = copy.deepcopy((self._parts.split, self._parts.weights), memo)
        return CompiledModel(replace(self._parts, split=split, weights=weights), self._backend)

    def __getstate__(self) -> Any:
        raise FolderError(
            "A compiled model can't be pickled. Use compiled.save(folder) and trtsplit.load(folder)."
        )

    @property
    def plan(self) -> Plan:
        return self._parts.plan

    @property
    def split(self) -> fx.GraphModule:
        """The split graph, with every segment as a PyTorch child."""
        return self._parts.split

    @property
    def engines(self) -> Mapping[str, bytes]:
        """Each serialized engine, by segment name. Empty after a dry run."""
        return MappingProxyType({name: engine.data for name, engine in self._parts.engines.items()})

    @property
    def stats(self) -> Mapping[str, float]:
        """How many engines were ``built`` and ``cached``, and the ``*_seconds`` of each phase."""
        return MappingProxyType(self._parts.stats)

    def extra_repr(self) -> str:
        return repr(self.plan)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parts = self._ready()
        if not self._program:
            self._program.append(self._link())
        flat = parts.signature.flatten(args, kwargs)
        with torch.no_grad():
            return parts.signature.unflatten(run_on(parts.device, self._program[0], flat))

    def save(self, folder: str | os.PathLike[str], *, engine_weights: bool = True) -> None:
        """Write one folder that ``trtsplit.load`` opens without the model's source.

        ``engine_weights=False`` leaves out the PyTorch copy of the weights that engines hold; such a
        folder runs only on a GPU.
        """
        from ._folder import save

        self._check_weights()
        save(self._parts, folder, engine_weights)

    def rebuild(self) -> None:
        """Take in weights that were changed or replaced, building only the engines that hold them."""
        if self._job is None:
            raise StaleWeightsError(
                "A loaded or copied model can't be rebuilt. Compile the model with its new weights."
            )
        self._job.replace_weights(self._watch.replacements())
        self._adopt(self._job.run())

    def _check_weights(self) -> None:
        if name := self._watch.first_change():
            fix = "Call .rebuild()" if self._job else "Compile the model again"
            if name in self._parts.state:
                raise StaleWeightsError(f"The buffer {name} was replaced. {fix}, and reset buffers in place.")
            raise StaleWeightsError(f"The weight {name} changed after the engines were built from it. {fix}.")

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Copy new weights in, then ``rebuild``."""
        if assign or self._job is None:
            raise StaleWeightsError("Engines hold their own weights. Compile the model with its new ones.")
        result = super().load_state_dict(state_dict, strict)
        self.rebuild()
        return result

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> CompiledModel:
        """``to``, ``cuda``, ``half`` and the like. The model runs where its engines do, in their dtypes."""
        for name, tensor in self._parts.weights.items():
            if fn(tensor.new_empty(0)).dtype != tensor.dtype:
                raise StaleWeightsError(
                    f"Engines hold {name} as {tensor.dtype}. Convert the model, then compile it."
                )
        return self

    def _ready(self) -> Parts:
        """The parts, if they can run here and now."""
        self._check_weights()
        parts = self._parts
        if not (parts.engine_weights or parts.runs_engines or not parts.engines):
            raise BuildError(
                "This folder was saved with engine_weights=False, so it needs a GPU, and there is no CUDA here."
            )
        if parts.ranks is not None and not self._agreed:
            from trtsplit.distributed.ranks import Ranks

            Ranks(**parts.ranks).agree(parts.plan.layout_digest)
            self._agreed = True
        return parts

    def _link(self) -> fx.GraphModule:
        parts = self._parts
        if parts.plan.engines and not parts.runs_engines:
            if not self._warned:
                why = "CUDA is not available" if parts.engines else "This was a dry run"
                log.warning("%s, so the TensorRT segments run in PyTorch, not as engines.", why)
            self._warned = True
        return link(parts, {s.name: runner(parts, s, self._backend) for s in parts.plan.segments})


def runner(parts: Parts, segment: Segment, backend: str | None) -> nn.Module:
    """What runs ``segment`` on this host."""
    child = parts.split.get_submodule(segment.name)
    if segment.engine and parts.runs_engines and parts.device is not None:
        from trtsplit.converters.runtime import EngineModule

        return EngineModule(
            parts.plan, segment, parts.engines[segment.name], parts.device, parts.runtime_flags
        )
    causes = {cause.kind for name in segment.nodes for cause in parts.plan.node(name).causes}
    if backend == "inductor" and not segment.engine and causes.isdisjoint(_EAGER_ONLY):
        return _Inductor(child)
    return child


class _Inductor(nn.Module):
    def __init__(self, segment: Any) -> None:
        super().__init__()
        segment.real_recompile()
        self.run = torch.compile(segment.forward, backend="inductor")

    def forward(self, *inputs: Any) -> Any:
        return self.run(*inputs)


def link(parts: Parts, children: Mapping[str, nn.Module]) -> fx.GraphModule:
    """The split graph with flat inputs and outputs, calling ``children`` for its segments."""
    program = private.copy_module(parts.split)
    private.use_flat_calls(program.graph)
    for name, child in children.items():
        private.attach(program, name, child)
    return program


def run_on(device: torch.device | None, program: Callable[..., Any], inputs: list[Any]) -> Any:
    """Run on ``device``. If the inputs are on the CPU, results and writes to them come back there."""
    visitors = [
        i for i, x in enumerate(inputs) if device and isinstance(x, torch.Tensor) and x.device != device
    ]
    if not visitors or any(isinstance(x, torch.Tensor) and x.device == device for x in inputs):
        return program(*inputs)
    with torch.inference_mode(False), torch.no_grad():
        moved = [x.to(device) if i in visitors else x for i, x in enumerate(inputs)]
    before = [private.version_of(moved[i]) for i in visitors]
    results = program(*moved)
    for i, version in zip(visitors, before):
        if private.version_of(moved[i]) != version:
            inputs[i].copy_(moved[i])
    home = inputs[visitors[0]].device
    return [result.to(home) if isinstance(result, torch.Tensor) else result for result in results]
