"""One run of a network: computes each tensor when it is first needed, and frees it after its last use.

Working back from the outputs is what makes a conditional's branches lazy. The methods that need other
values are generators: they yield a request and are sent its value, so a deep network needs no deep stack.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trtsplit.converters.evaluator.apply import apply, check_against_tensorrt
from trtsplit.converters.evaluator.errors import NotChecked, Undefined, WouldFail
from trtsplit.converters.evaluator.steps import HELD_AS, Step, Steps, Wire, shape_of
from trtsplit.converters.evaluator.values import Value, partly

#: A loop with a condition may never end. One that runs longer than this is not checked.
MAX_ITERATIONS = 100_000

#: The layers that this module runs itself.
CONTROL_FLOW = frozenset(
    ("TRIP_LIMIT", "ITERATOR", "RECURRENCE", "LOOP_OUTPUT", "CONDITION", "CONDITIONAL_OUTPUT")
)


@dataclass
class _Frame:
    """The values of one iteration of a loop or, with no loop, those outside every loop."""

    values: dict[Wire, Value]
    loop: Any = None
    outer: _Frame | None = None
    iteration: int = 0
    count: int | None = None

    def home_of(self, step: Step | None) -> _Frame:
        """The innermost frame in which ``step`` varies. It is computed once there."""
        frame = self
        while frame.outer is not None and (step is None or frame.loop not in step.loops):
            frame = frame.outer
        return frame


_Work = Generator[tuple[Wire, _Frame], Value, Any]


class Run:
    def __init__(self, steps: Steps, inputs: Sequence[torch.Tensor]) -> None:
        self.steps = steps
        self.root = _Frame({wire: Value(tensor) for wire, tensor in zip(steps.inputs, inputs)})
        self.uses = Counter(wire for step in steps.live for wire in step.inputs)
        self.uses.update([*steps.outputs, *steps.watched])
        self.released: set[Step] = set()

    def take(self, wire: Wire) -> Value:
        """The value of an output or a watched tensor. Each may be taken as often as it was listed."""
        step = self.steps.producer.get(wire)
        if step and step.loops:
            raise WouldFail(f"a result of {step} is used outside its loop")
        if wire not in self.root.values:
            self._drive(self._compute(self.steps.producer[wire], self.root))
        value = self.root.values[wire]
        self._drop(wire)
        return value

    def check_assertions(self) -> None:
        for step in self.steps.assertions:
            if not step.loops:
                self._drive(self._compute(step, self.root))

    def _drive(self, work: _Work) -> None:
        stack: list[tuple[_Work, Wire, _Frame]] = [(work, None, self.root)]
        answer: Any = None
        while stack:
            try:
                wire, frame = stack[-1][0].send(answer)
            except StopIteration:
                _, wire, frame = stack.pop()
                answer = frame.values.get(wire)
                continue
            step = self.steps.producer.get(wire)
            frame = frame.home_of(step)
            answer = frame.values.get(wire)
            if answer is None:
                assert step is not None
                stack.append((self._compute(step, frame), wire, frame))

    def _compute(self, step: Step, frame: _Frame) -> _Work:
        if step.kind == "LOOP_OUTPUT":
            yield from self._loop(step.layer.loop, frame)
            return
        if step.kind == "CONDITIONAL_OUTPUT":
            (condition,) = self.steps.parts[step.layer.conditional]
            taken = bool((yield condition.inputs[0], frame).defined())
            results = [(yield step.inputs[0 if taken else 1], frame)]
        elif step.kind in ("ITERATOR", "RECURRENCE"):
            if frame.loop is not step.layer.loop or step.kind == "RECURRENCE":
                raise WouldFail(f"{step} is used outside its loop")
            results = [_item(step, (yield step.inputs[0], frame), frame)]
        else:
            inputs: dict[Wire, Value] = {}
            # Earliest first, so that little is held while the long chain before it is computed.
            for wire in sorted((w for w in step.inputs if w is not None), key=self._position):
                inputs[wire] = yield wire, frame
            results = apply(step, [inputs.get(wire) for wire in step.inputs])
        self._store(step, results, frame)
        if frame is self.root:
            self._release(step)

    def _position(self, wire: Wire) -> int:
        step = self.steps.producer.get(wire)
        return step.index if step else -1

    def _store(self, step: Step, results: list[Value], frame: _Frame) -> None:
        check_against_tensorrt(step, results)
        frame.values.update((wire, r) for wire, r in zip(step.outputs, results) if self.uses[wire] > 0)

    def _release(self, step: Step) -> None:
        if step not in self.released:
            self.released.add(step)
            for wire in step.inputs:
                self._drop(wire)

    def _drop(self, wire: Wire) -> None:
        self.uses[wire] -= 1
        if not self.uses[wire]:
            self.root.values.pop(wire, None)

    def _loop(self, loop: Any, outer: _Frame) -> _Work:
        parts = self.steps.parts[loop]
        limits = {step.layer.kind.name: step.inputs[0] for step in parts if step.kind == "TRIP_LIMIT"}
        recurrences = [step for step in parts if step.kind == "RECURRENCE"]
        outputs = [step for step in parts if step.kind == "LOOP_OUTPUT"]
        if not limits or any(len(step.inputs) < 2 for step in recurrences):
            raise WouldFail(f"the loop {loop.name!r} lacks a trip limit, or the next value of a recurrence")
        count = int((yield limits["COUNT"], outer).defined()) if "COUNT" in limits else None
        state = {}
        for step in recurrences:
            state[step.outputs[0]] = yield step.inputs[0], outer
        rows: dict[Step, list[Value]] = {s: [] for s in outputs if s.layer.kind.name != "LAST_VALUE"}
        for iteration in itertools.count():
            frame = _Frame(dict(state), loop, outer, iteration, count)
            if count is not None and iteration >= count:
                break
            if "WHILE" in limits and not (yield limits["WHILE"], frame).defined():
                break
            if count is None and iteration >= MAX_ITERATIONS:
                raise NotChecked(f"the loop {loop.name!r} hasn't ended after {MAX_ITERATIONS} iterations")
            for step, row in rows.items():
                row.append((yield step.inputs[0], frame))
            for step in recurrences:
                wire = step.outputs[0]
                state[wire] = yield step.inputs[1], frame
                if state[wire].tensor.shape != frame.values[wire].tensor.shape:
                    raise WouldFail(f"{step} changes its shape from one iteration to the next")
        for step in outputs:
            if step not in rows:
                if step.inputs[0] not in state:
                    raise Undefined(f"a last value that isn't a recurrence's, in {step}")
                result = state[step.inputs[0]]
            elif len(step.inputs) < 2:
                raise WouldFail(f"{step} has no length")
            else:
                length = int((yield step.inputs[1], outer).defined())
                result = _stack(step, rows[step], length, (yield from self._row_shape(step, rows, frame)))
            self._store(step, [result], outer)
        if outer is self.root:
            for step in self.steps.live:
                if loop in step.loops or step in parts:
                    self._release(step)

    def _row_shape(self, step: Step, rows: dict[Step, list[Value]], frame: _Frame) -> _Work:
        """The shape of what each iteration adds to an output, even if there was no iteration."""
        if rows[step]:
            return rows[step][0].tensor.shape
        shape = shape_of(step.inputs[0])
        return shape if shape is not None and -1 not in shape else (yield step.inputs[0], frame).tensor.shape


def _item(step: Step, source: Value, frame: _Frame) -> Value:
    """What an iterator gives in this iteration."""
    axis, position = step.layer.axis, frame.iteration
    if step.layer.reverse:
        if frame.count is None:
            raise Undefined(f"iterating backwards in a loop with no count, in {step}")
        position = frame.count - 1 - position
    if not 0 <= position < source.tensor.shape[axis]:
        blank = source.tensor.new_zeros([n for i, n in enumerate(source.tensor.shape) if i != axis])
        return partly(blank, torch.tensor(True), f"iterating past the end of a tensor, in {step}")
    item = source.tensor.select(axis, position)
    if source.undefined is None:
        return Value(item)
    return partly(item, source.undefined.select(axis, position), source.why)


def _stack(step: Step, rows: list[Value], length: int, shape: Sequence[int]) -> Value:
    if length < len(rows):
        raise Undefined(f"{len(rows)} iterations for an output of length {length}, in {step}")
    if step.layer.kind.name == "REVERSE":
        rows = rows[::-1]
    result = torch.zeros(length, *shape, dtype=HELD_AS[step.inputs[0].dtype.name])  # type: ignore[union-attr]
    undefined = torch.ones(result.shape, dtype=torch.bool)
    for i, row in enumerate(rows):
        result[i], undefined[i] = row.tensor, False if row.undefined is None else row.undefined
    why = next((row.why for row in rows if row.why), f"elements that no iteration wrote, in {step}")
    return partly(result.movedim(0, step.layer.axis), undefined.movedim(0, step.layer.axis), why)
