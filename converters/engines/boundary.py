"""All that is done around an engine at each call, whatever runs it. Importing this imports no TensorRT."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.autograd.graph import increment_version

from trtsplit.common import torch_sizes
from trtsplit.common.cache_ops import four_dimensions
from trtsplit.converters.engines.caches import CacheWrites, Irregular, Run
from trtsplit.converters.engines.engine import Engine
from trtsplit.errors import BuildError, ModelError
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import Profile, Segment

log = logging.getLogger("trtsplit")

#: TensorRT asks that each binding starts at a multiple of this many bytes.
ALIGNMENT = 256

#: Runs an engine on its input bindings under the profile of that number, and gives its output bindings.
Execute = Callable[[list[torch.Tensor], int], Sequence[torch.Tensor]]


def current(device: torch.device | None) -> contextlib.AbstractContextManager[Any]:
    """Make ``device`` this thread's GPU. TensorRT builds, loads and runs on whichever that is."""
    return torch.cuda.device(device) if device and device.type == "cuda" else contextlib.nullcontext()


def aligned(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """``tensor`` as dense and aligned memory: itself if it is that already."""
    plain = tensor.device == device and tensor.dtype == dtype and not tensor.is_neg()
    if plain and tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    memory = torch.empty(tensor.numel() + ALIGNMENT // dtype.itemsize, dtype=dtype, device=device)
    start = -memory.data_ptr() % ALIGNMENT // dtype.itemsize
    return memory[start : start + tensor.numel()].view(tensor.shape).copy_(tensor)


class Boundary:
    """Turns a segment's inputs into an engine's bindings, and its bindings into the segment's outputs.

    ``twin`` is the segment's graph. Only shapes and positions are worked out from it, so it needs no weights.
    ``in_pytorch`` makes a module of it that can run here, if its weights are at hand.
    """

    def __init__(
        self,
        plan: Plan,
        segment: Segment,
        engine: Engine,
        device: torch.device,
        twin: fx.GraphModule,
        in_pytorch: Callable[[], nn.Module] | None = None,
    ) -> None:
        self.plan, self.segment, self.engine, self.device, self.twin = plan, segment, engine, device, twin
        self.dtypes = [getattr(torch, plan.node(name).dtype) for name in segment.outputs]
        #: For each profile, the shapes that it allows each dynamic input, by the input's position.
        self.profiles: dict[int, dict[int, Profile]] = {}
        for entry in plan.profiles:
            if entry.segment == segment.name:
                self.profiles.setdefault(entry.number, {})[segment.inputs.index(entry.input)] = entry
        #: The one profile that calls must use, if the user has named it.
        self.pinned: int | None = None
        self._aliases = {pair[0]: pair[1] for pair in engine.aliases}
        self._caches = CacheWrites(twin)
        self._in_pytorch = in_pytorch
        self._stand_in: nn.Module | None = None
        self._turn = threading.Lock()  # an engine has one set of shapes and one active profile
        self._idle: tuple[Any, list[tuple[int, ...]]] = (None, [])

    def call(self, execute: Execute, inputs: Sequence[Any]) -> Any:
        """What the segment's own module would return: one output bare, several as a tuple."""
        try:
            runs = self._caches.runs(inputs)
        except Irregular as why:
            return self._in_place_of_engine(str(why))(*inputs)
        profile = self.choose(inputs)
        if profile is None:
            results = self._without_engine(inputs)
        else:
            with current(self.device):
                bound = [self._bind(value) for value in inputs]
                shaped = [
                    x.view(four_dimensions(x.shape, runs[i].dim)) if i in runs else x
                    for i, x in enumerate(bound)
                ]
                with self._turn:
                    given = execute(shaped, profile)
                results = self._unbind(given, inputs, bound, runs)
        return results[0] if len(results) == 1 else tuple(results)

    def _in_place_of_engine(self, why: str) -> nn.Module:
        if self._stand_in is None:
            if self._in_pytorch is None:
                raise ModelError(
                    f"The engine {self.segment.name} can't take this call, since {why}. PyTorch could, but "
                    "the model was saved with engine_weights=False."
                )
            log.warning("%s runs in PyTorch, not as an engine, whenever %s.", self.segment.name, why)
            self._stand_in = self._in_pytorch()
        return self._stand_in

    def choose(self, inputs: Sequence[Any]) -> int | None:
        """Of the profiles that ``inputs`` fit, the one whose optimal shapes are nearest."""
        if not self.profiles:
            return 0
        distances = {}
        for number in [self.pinned] if self.pinned in self.profiles else self.profiles:
            sizes = [
                sizes
                for index, entry in self.profiles[number or 0].items()
                for sizes in zip(entry.least, _shape(inputs[index]), entry.optimal, entry.most)
            ]
            ranks = all(len(_shape(inputs[i])) == len(e.least) for i, e in self.profiles[number or 0].items())
            if ranks and all(least <= size <= most for least, size, _, most in sizes):
                distances[number] = sum(abs(size - optimal) for _, size, optimal, _ in sizes)
        return min(distances, key=distances.__getitem__, default=None)

    def _bind(self, value: Any) -> torch.Tensor:
        """An integer enters as a vector of one; with ``truncate_double``, float64 enters as float32."""
        if not isinstance(value, torch.Tensor):
            value = torch.tensor([value], dtype=torch.int64, device=self.device)
        return aligned(value, self.device, torch.float32 if value.dtype == torch.float64 else value.dtype)

    def _unbind(
        self,
        given: Sequence[torch.Tensor],
        inputs: Sequence[Any],
        bound: list[torch.Tensor],
        runs: dict[int, Run],
    ) -> list[torch.Tensor]:
        counts = [tensor.numel() for tensor in given]
        if 0 in counts and (any(counts) or self._aliases) and not self.engine.requires_output_allocator:
            raise BuildError(
                f"An output of the engine {self.segment.name} is empty, for which Torch-TensorRT may leave "
                "the others unset. Compile the model again with this release of trtsplit."
            )
        for index in self._aliases.values():
            if bound[index] is inputs[index]:
                increment_version(inputs[index])
            elif index in runs:
                inputs[index].narrow(*runs[index]).copy_(bound[index].narrow(*runs[index]))
            else:
                inputs[index].copy_(bound[index])
        results = []
        for index, dtype in enumerate(self.dtypes):
            result = inputs[self._aliases[index]] if index in self._aliases else given[index]
            if self.engine.padded and self.engine.padded[index]:
                for dim in self.engine.padded[index]:
                    result = result.narrow(dim, 0, result.shape[dim] - 1)
                result = result.contiguous()
            results.append(result if result.dtype == dtype else result.to(dtype))
        return results

    def _without_engine(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """Profiles leave out the calls whose every output is empty. Any other call is refused."""
        shapes = [_shape(value) for value in inputs]
        if any(0 in shape for shape in shapes) and not self._aliases:
            known, outputs = self._idle
            if known != shapes:
                stand_ins = {node.name: (node.shape, node.dtype) for node in self.plan.nodes}
                outputs = torch_sizes.output_shapes(self.twin, inputs, stand_ins)
                self._idle = (shapes, outputs)
            if outputs and all(0 in shape for shape in outputs):
                return [
                    torch.empty(s, dtype=dtype, device=self.device) for s, dtype in zip(outputs, self.dtypes)
                ]
        numbers = [self.pinned or 0] if self.pinned in self.profiles else list(self.profiles)
        allowed = " or ".join(
            ", ".join(f"{e.input} from {list(e.least)} to {list(e.most)}" for e in self.profiles[n].values())
            for n in numbers
        )
        found = ", ".join(f"{e.input} is {list(shapes[i])}" for i, e in self.profiles[numbers[0]].items())
        pinned = f" in profile {self.pinned}, which is pinned" if self.pinned in self.profiles else ""
        raise ModelError(f"The engine {self.segment.name} takes {allowed}{pinned}, but {found}.")


class BoundEngine(nn.Module):
    """A module that is called like a segment, with ``execute`` behind its boundary."""

    def __init__(self, boundary: Boundary, execute: Execute) -> None:
        super().__init__()
        self.boundary, self.execute = boundary, execute

    def forward(self, *inputs: Any) -> Any:
        return self.boundary.call(self.execute, inputs)


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else (value,)
