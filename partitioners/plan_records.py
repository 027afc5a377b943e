"""The records that a Plan is made of. Free of torch."""

from __future__ import annotations

from typing import NamedTuple

from trtsplit.common.records import Signed
from trtsplit.partitioners.placement.table import Cause


class PlanNode(NamedTuple):
    """One node of the graph. ``role`` is one of ``table.ROLES``."""

    name: str
    op: str
    role: str
    inputs: tuple[str, ...] = ()
    dtype: str = ""
    shape: tuple[int | str, ...] | None = None  # None unless it is a tensor; a symbolic size is text
    nbytes: int = 0
    flops: int = 0  # with those of its bodies
    module: str = ""
    module_class: str = ""
    source: str = ""  # "file:line"
    code: str = ""  # the text of that line
    #: Why it is in PyTorch; None in an engine.
    reason: Cause | None = None
    #: All that keeps this node itself out of TensorRT. Empty if it only follows its neighbours.
    causes: tuple[Cause, ...] = ()
    after: tuple[str, ...] = ()
    owner: str | None = None
    inputless: bool = False
    #: How many ops it counts as towards ``min_block_size``: more than one if it holds a loop or branches.
    counts_as: int = 1


class Segment(NamedTuple):
    """``nodes``, ``inputs`` and ``outputs`` are node names. Weights are never inputs."""

    name: str
    engine: bool
    nodes: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Together(NamedTuple):
    kind: str
    subject: str
    nodes: tuple[str, ...]


class Healed(NamedTuple):
    """``node`` was rewritten by ``rule`` into ``nodes``."""

    node: str
    op: str
    rule: str
    nodes: tuple[str, ...]


class Recovered(NamedTuple):
    """A failure that the compile went on from.

    ``stage`` is "lowering", "converter", "values" (the converter's network
    computed other values than eager) or "builder"; ``subject`` is the pass or the op; ``action`` is
    "skipped", "healed" or "pytorch".
    """

    stage: str
    subject: str
    error: str
    action: str
    nodes: tuple[str, ...] = ()


class Unchecked(NamedTuple):
    """Calls of ``op`` that are in engines though their conversion couldn't be compared with eager."""

    op: str
    why: str
    nodes: tuple[str, ...]


class InPlace(NamedTuple):
    """``node`` writes ``nbytes`` into the input or buffer ``target``, which is neither copied nor returned."""

    node: str
    target: str
    nbytes: int


class Profile(NamedTuple):
    """The shapes that an engine takes for one dynamic input, in its profile ``number``.

    For an integer input, each shape holds its one value.
    """

    segment: str
    number: int
    input: str
    least: tuple[Signed, ...]
    optimal: tuple[Signed, ...]
    most: tuple[Signed, ...]


class OnCpu(NamedTuple):
    """What the model keeps on the CPU when it runs on a GPU. Inputs and outputs are counted flattened."""

    inputs: tuple[int, ...] = ()
    weights: tuple[str, ...] = ()
    #: Custom ops that the model gives the result of ``.cpu()``.
    ops: tuple[str, ...] = ()
    outputs: tuple[int, ...] = ()
