"""The compiled model: what ``compile`` and ``load`` return."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Protocol

import torch
from torch import fx, nn

from trtsplit.common import torch_private as private
from trtsplit.common.torch_callers import is_being_exported, untraced
from trtsplit.converters.engines.engine import EngineBytes
from trtsplit.converters.torch_trt import saving
from trtsplit.errors import BuildError, FolderError, ModelError, StaleWeightsError
from trtsplit.partitioners.plan import Plan
from trtsplit.runtime import state as states
from trtsplit.runtime.devices import release_engine_constants
from trtsplit.runtime.mirror import Mirror, defaults_of, mirror, without_defaults
from trtsplit.runtime.parts import Parts
from trtsplit.runtime.runners import check_backend, link, run_on, runner
from trtsplit.runtime.weight_watch import Watch
from trtsplit.storage import folder as folders

log = logging.getLogger("trtsplit")


class Job(Protocol):
    """What a compiled model needs of the compile that made it, to make it again."""

    source: nn.Module | None

    def rerun(self, replacements: dict[str, Any]) -> Parts: ...


class CompiledModel(Mirror):
    """Called like the model that it was compiled from. For inference: no gradients flow through it.

    With CUDA its engines run. Without, each segment runs in PyTorch, and it says so once. Plain
    attributes of the source model, such as ``config``, read through.
    """

    __class__ = saving.REFUSES_SAVE

    def __init__(self, parts: Parts, backend: str | None = None, job: Job | None = None) -> None:
        super().__init__()
        self.training = False
        self._backend, self._job = backend, job
        self._warned = False
        self._linking = threading.Lock()
        self._agreed = job is not None  # ranks that compile together compare their plans then
        self._adopt(parts)

    def _adopt(self, parts: Parts) -> None:
        self._parts = parts
        self._program: list[fx.GraphModule] = []  # in a list so as not to be a child
        states.note_initial(parts)
        for name in parts.state if parts.device else ():
            parts.weights[name] = parts.weight_on_device(name)
            private.attach(parts.split, name, parts.weights[name], replace=True)
        private.hold_only(self, parts.weights, parts.transient)
        source = self._job.source if self._job else None
        self._defaults = set() if source is None else defaults_of(source)
        if source is not None:
            mirror(self, source)
        self._watch = Watch(parts.weights, parts.state, [self] if source is None else [self, source])
        if parts.runs_engines:
            release_engine_constants(parts.split, parts.weights.values())
            self._program.append(self._link())
            self._expose_engines()

    def _expose_engines(self) -> None:
        """Torch-TensorRT's runtime helpers look for engines among a module's children, by these names."""
        from trtsplit.converters.engines.engine_module import EngineModule

        for name, module in self._program[0].named_modules():
            if isinstance(module, EngineModule):
                # A name with that of a PyTorch segment in it would be taken for one.
                self.add_module(name.replace("_run_on_gpu", "_segment").replace(".", "_"), module)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModel:
        """A copy with its own weights and state. Like a loaded model, it can't be rebuilt."""
        self._check_weights()
        with torch.inference_mode(False):  # or its state couldn't be written outside that mode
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
        """The split graph, with every segment as a PyTorch child. On a GPU it has its own copy of the weights."""
        parts = self._parts
        split = parts.on_device(parts.split, engines=True) if parts.engine_weights else parts.split
        return saving.refusing_save(split) if parts.engines else split

    @property
    def engines(self) -> Mapping[str, bytes]:
        """Each serialized engine, by segment name. Empty after a dry run."""
        return EngineBytes(self._parts.engines)

    @property
    def stats(self) -> Mapping[str, float]:
        """How many engines were ``built`` and ``cached``, and the ``*_seconds`` of each phase."""
        return MappingProxyType(self._parts.stats)

    def extra_repr(self) -> str:
        return repr(self.plan)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_being_exported():
            raise ModelError(f"torch.export can't trace a model that trtsplit compiled. {saving.ADVICE}")
        return untraced(self._run, args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parts = self._parts
        with self._in_step():
            self._ready()
            kwargs = kwargs and without_defaults(kwargs, self._defaults, parts.signature.names)
            flat = parts.signature.flatten(args, kwargs)
            states.check_apart(parts, flat)
        if not self._program:
            with self._linking:
                if not self._program:
                    self._program.append(self._link())
        with torch.no_grad():
            return parts.signature.unflatten(run_on(parts, self._program[0], flat))

    def _takes(self, args: Sequence[Any]) -> bool:
        """Whether a call with ``args`` is within what was compiled. Raises if the weights have changed."""
        self._check_weights()
        try:
            self._parts.signature.flatten(tuple(args), {})
        except ModelError:
            return False
        return True

    def save(self, folder: str | os.PathLike[str], *, engine_weights: bool = True) -> None:
        """Write one folder that ``trtsplit.load`` opens without the model's source.

        ``engine_weights=False`` leaves out the PyTorch copy of the weights that engines hold; such a
        folder runs only on a GPU.
        """
        self._check_weights()
        folders.save(self._parts, folder, engine_weights)

    def save_pt2(self, file: str | os.PathLike[str]) -> None:
        """Write one ``.pt2`` with the engines, which ``torch_tensorrt.load`` opens without trtsplit.

        Writing it needs no GPU; loading it does.
        """
        self._check_weights()
        from trtsplit.storage import pt2

        pt2.save(self._parts, file)

    def rebuild(self) -> None:
        """Take in weights that were changed or replaced, building only the engines that hold them."""
        if self._job is None:
            raise StaleWeightsError(
                "A loaded or copied model can't be rebuilt. Compile the model with its new weights."
            )
        state = {name: self._parts.weights[name] for name in self._parts.state}  # it may be on the GPU now
        self._adopt(replace(self._job.rerun(state | self._watch.replacements()), initial=self._parts.initial))

    def reset_state(self) -> None:
        """Give each buffer that the model writes, such as a cache, the contents that it was compiled with."""
        self._check_weights()
        states.reset(self._parts)

    def share_state(self, other: CompiledModel, names: Mapping[str, str] | None = None) -> None:
        """From now on, use the buffers that ``other`` writes in place of this model's own of the same names.

        ``names`` pairs this model's buffers with the other's, if they differ in name or only some are shared.
        """
        if not isinstance(other, CompiledModel):
            raise ModelError(
                f"State is shared with a compiled or loaded model, not a {type(other).__name__}."
            )
        self._check_weights()
        other._check_weights()
        states.share(self._parts, other._parts, names)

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
        self._agree()
        return parts

    def _agree(self) -> None:
        if self._parts.ranks is not None and not self._agreed:
            from trtsplit.distributed.ranks import Ranks

            Ranks(**self._parts.ranks).agree(self._parts.plan.layout_digest)
            self._agreed = True

    def _in_step(self) -> contextlib.AbstractContextManager[None]:
        """For one rank of a sharded model: if the block raises on any rank, it raises on all."""
        if self._parts.ranks is None:
            return contextlib.nullcontext()
        from trtsplit.distributed.ranks import Ranks

        self._agree()
        return Ranks(**self._parts.ranks).all_or_none()

    def _link(self) -> fx.GraphModule:
        parts = self._parts
        if parts.plan.all_engines and not parts.runs_engines:
            if not self._warned:
                why = "CUDA is not available" if parts.engines else "This was a dry run"
                log.warning("%s, so the TensorRT segments run in PyTorch, not as engines.", why)
            self._warned = True
        return link(parts, {s.name: runner(parts, s, self._backend) for s in parts.plan.segments})


def load(folder: str | os.PathLike[str], *, fallback_backend: str | None = None) -> CompiledModel:
    """Open a folder that ``CompiledModel.save`` wrote. The model's source isn't needed.

    Every file is checked against the manifest first, and nothing in the folder is unpickled.
    """
    check_backend(fallback_backend)
    return CompiledModel(folders.load(folder), fallback_backend)
