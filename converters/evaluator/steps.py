"""A network read back: its layers, what each reads and writes, and the loops that each is inside."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from trtsplit.converters.evaluator.errors import NotChecked
from trtsplit.converters.evaluator.weights import Noted, read_weights
from trtsplit.converters.torch_trt.internals import trt

#: TensorRT's ``ITensor``. Its Python object stays the same while we hold it, so it serves as a key.
Wire = Any

#: The torch dtype that holds each TensorRT type. The narrow types are held exactly in wider ones.
HELD_AS = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
    "UINT8": torch.uint8,
    "FP8": torch.float32,
    "FP4": torch.float32,
    "E8M0": torch.float32,
    "INT4": torch.int8,
}

_CLASSES = {name[1:-5].upper(): getattr(trt, name) for name in dir(trt) if name.endswith("Layer")}
_CLASSES |= {name[2:]: cls for name, cls in _CLASSES.items() if name.startswith("IFCONDITIONAL")}
_LOOP_PARTS = ("TRIP_LIMIT", "ITERATOR", "RECURRENCE", "LOOP_OUTPUT")


def shape_of(wire: Wire) -> tuple[int, ...] | None:
    """The shape that TensorRT infers, with -1 for a dynamic size. None if it rejected the layer."""
    try:
        return tuple(wire.shape)
    except ValueError:
        return None


@dataclass(eq=False, slots=True)
class Step:
    """One layer. ``kind`` is the name of its ``LayerType``; an input that isn't set is None."""

    index: int
    kind: str
    layer: Any
    inputs: list[Wire | None]
    outputs: list[Wire]
    noted: Noted
    #: The loops from whose iterations its results vary.
    loops: frozenset[Any] = frozenset()

    def weights(self, field: str) -> torch.Tensor:
        return read_weights(self.layer, field, self.noted)

    @property
    def dtype(self) -> torch.dtype:
        """Of the first output, for the layers that are told which type to give."""
        return HELD_AS[self.outputs[0].dtype.name]

    def __str__(self) -> str:
        return f"the {self.kind.lower().replace('_', ' ')} layer {self.layer.name!r}"


class Steps:
    """The layers that the outputs and the assertions need, and those of ``watched`` that they give."""

    def __init__(self, net: Any, noted: Noted, watched: Iterable[Wire] = ()) -> None:
        self.inputs: list[Wire] = [net.get_input(i) for i in range(net.num_inputs)]
        self.outputs: list[Wire] = [net.get_output(i) for i in range(net.num_outputs)]
        steps = [_read(net.get_layer(i), i, noted) for i in range(net.num_layers)]
        self.producer = {wire: step for step in steps for wire in step.outputs}
        #: For each loop its trip limits, iterators, recurrences and outputs; for each conditional its condition.
        self.parts: dict[Any, list[Step]] = defaultdict(list)
        for step in steps:
            if step.kind in _LOOP_PARTS:
                self.parts[step.layer.loop].append(step)
            elif step.kind == "CONDITION":
                self.parts[step.layer.conditional].append(step)
        self.assertions = [step for step in steps if step.kind == "ASSERTION"]
        ends = [self.producer[wire] for wire in self.outputs if wire in self.producer]
        self.live = sorted(self.needed_by([*ends, *self.assertions]), key=lambda step: step.index)
        if any(step.kind in _LOOP_PARTS for step in self.live):
            self._find_loop_bodies()
        used = {*self.outputs, *(wire for step in self.live for wire in step.inputs)}
        self.watched = [wire for wire in watched if wire in used]

    def sources(self, step: Step) -> list[Step]:
        """The steps that ``step`` needs directly. A loop runs as a whole."""
        found = [self.producer[wire] for wire in step.inputs if wire in self.producer]
        if step.kind == "LOOP_OUTPUT":
            found += self.parts[step.layer.loop]
        elif step.kind == "CONDITIONAL_OUTPUT":
            found += self.parts[step.layer.conditional]
        return found

    def needed_by(self, ends: list[Step]) -> set[Step]:
        found, waiting = set(ends), list(ends)
        while waiting:
            for source in self.sources(waiting.pop()):
                if source not in found:
                    found.add(source)
                    waiting.append(source)
        return found

    def _find_loop_bodies(self) -> None:
        """TensorRT doesn't mark a body: it is whatever depends on a loop's iterators and recurrences."""
        changed = True
        while changed:
            changed = False
            for step in self.live:
                loops = step.loops.union(*(source.loops for source in self.sources(step)))
                if step.kind in ("ITERATOR", "RECURRENCE"):
                    loops |= {step.layer.loop}
                elif step.kind == "LOOP_OUTPUT":
                    loops -= {step.layer.loop}
                changed |= loops != step.loops
                step.loops = loops


def _read(layer: Any, index: int, noted: Noted) -> Step:
    kind = trt.ILayer.type.fget(layer).name  # activation and pooling layers have a ``type`` of their own
    if cls := _CLASSES.get(kind.replace("_", "")):
        try:
            layer.__class__ = cls  # the network hands out bare layers; this is how to reach their fields
        except TypeError as error:
            raise NotChecked(f"the layer {layer.name!r} can't be read") from error
    inputs = [layer.get_input(i) for i in range(layer.num_inputs)]
    return Step(index, kind, layer, inputs, [layer.get_output(i) for i in range(layer.num_outputs)], noted)
