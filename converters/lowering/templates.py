"""The decomposition of one call, traced once for all the calls that are like it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common import torch_tracing as tracing
from trtsplit.common.torch_tracing import Result

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_KEPT: tuple[str, ...] = ("tensor_meta", "original_aten", "custom")


class Declined(Exception):
    """The program has something that only a trace of the whole program handles."""


@dataclass(frozen=True, eq=False)
class Layout:
    """All that a decomposition can see of a tensor. ``Templates.layout`` gives equal ones the same object."""

    dtype: torch.dtype
    device: torch.device
    size: tuple[Any, ...]
    stride: tuple[Any, ...]
    offset: Any
    extent: Any  # how many elements its memory holds
    requires_grad: bool  # matmul decomposes differently for a parameter

    def blank(self, memory: torch.Tensor | None = None) -> torch.Tensor:
        """A meta tensor like this, in the memory of another or in its own."""
        if memory is None or memory.dtype != self.dtype:
            memory = torch.empty(self.extent, dtype=self.dtype, device="meta")
        return memory.as_strided(self.size, self.stride, self.offset)


class Slot:
    """Stands in a call's arguments for a tensor: one of the inputs, or after those the result of a step."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"%{self.index}"


class Step(NamedTuple):
    """A call. Its arguments hold literals, Slots, and for dynamic sizes the lowered graph's nodes."""

    op: Any
    args: Any
    kwargs: Any
    pick: int | None = None  # which of several results later steps use


class Piece(NamedTuple):
    """One node of a template."""

    node: fx.Node
    name: str
    value: Any  # a Blank, a size or None, or a list of them
    meta: dict[str, Any]
    step: int  # the step that it belongs to
    line: int  # the step whose source line it has


class Blank(NamedTuple):
    layout: Layout
    memory: int | None  # equal for the tensors of a template that share memory


class Output(NamedTuple):
    node: fx.Node
    layout: Layout
    same_as: int | None  # the slot whose very tensor this is
    view_of: int | None  # the input whose memory it is in
    shared: bool  # whether another output is in its memory


@dataclass
class Template:
    sizes: list[fx.Node]  # the placeholders of dynamic sizes
    inputs: list[tuple[fx.Node, int | None]]  # those of tensors, each with its memory
    pieces: list[Piece]
    constants: dict[str, torch.Tensor]
    outputs: Any  # an Output or None, or a list of them
    written: dict[int, tuple[fx.Node, Layout]]  # the new values of the inputs that it writes to


class Templates:
    def __init__(self, tracer: tracing.Tracer) -> None:
        self.tracer = tracer
        #: The inputs' dynamic sizes, in which a decomposition may express any other.
        self.symbols: list[Any] = []
        self._layouts: dict[Any, Layout] = {}
        self._known: dict[Any, Template] = {}

    def __len__(self) -> int:
        return len(self._known)

    def layout(self, tensor: torch.Tensor, requires_grad: bool = False) -> Layout:
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
            raise Declined("a tensor is sparse, quantized or lazily conjugated")
        size, stride, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        numbers = [n if type(n) is int else private.expression(n) for n in (*size, *stride, offset)]
        key = (tensor.dtype, tensor.device, requires_grad, *numbers)
        if key not in self._layouts:
            extent = tensor.untyped_storage().nbytes() // tensor.dtype.itemsize
            self._layouts[key] = Layout(
                tensor.dtype, tensor.device, size, stride, offset, extent, requires_grad
            )
        return self._layouts[key]

    def get(self, steps: Sequence[Step], inputs: Sequence[Layout], autocast: tuple[Any, ...]) -> Template:
        """The last step is the call. Those before it make the views that it writes through."""
        key = (*[(step.op, repr(step[1:])) for step in steps], *inputs, autocast)
        if key not in self._known:
            self._known[key] = self._template(self._trace(steps, inputs, autocast), len(inputs))
        return self._known[key]

    def _trace(
        self, steps: Sequence[Step], inputs: Sequence[Layout], autocast: tuple[Any, ...]
    ) -> tracing.Trace:
        sizes = list(self.symbols)
        fx.map_arg([step[1:3] for step in steps], lambda node: sizes.append(node.meta["val"]))

        def run(slots: list[Any]) -> Any:
            def filled(item: Any) -> Any:
                if isinstance(item, fx.Node):
                    return item.meta["val"]
                return slots[item.index] if isinstance(item, Slot) else item

            with contextlib.ExitStack() as stack:
                for device, dtype, enabled, _ in autocast:
                    stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
                for i, step in enumerate(steps):
                    tracing.label(i)
                    args, kwargs = fx.node.map_aggregate((step.args, step.kwargs), filled)
                    result = step.op(*args, **kwargs)
                    slots.append(result if step.pick is None else result[step.pick])
            return slots.pop()

        tensors = [self.tracer.fake(x.blank().requires_grad_(x.requires_grad), x.device) for x in inputs]
        return self.tracer.trace(run, tensors, sizes)

    def _template(self, trace: tracing.Trace, count: int) -> Template:
        results = trace.results if type(trace.results) in (tuple, list) else [trace.results]
        if not all(result is None or isinstance(result, Result) for result in results):
            raise Declined("a call gives something other than tensors")
        if not all(type(constant) is torch.Tensor for constant in trace.constants.values()):
            raise Declined("a decomposition holds something other than a tensor")
        memories = [result.memory for result in results if result]

        def output(result: Result | None) -> Output | None:
            if result is None:
                return None
            layout = self.layout(result.node.meta["val"], result.requires_grad)
            view_of = trace.memories.index(result.memory) if result.memory in trace.memories else None
            return Output(result.node, layout, result.same_as, view_of, memories.count(result.memory) > 1)

        outputs = [output(result) for result in results]
        needed = {*(result.node for result in results if result), *trace.written.values()}
        pieces = []
        for node in reversed(trace.graph.nodes):
            if node.op != "placeholder" and (node in needed or has_effect(node)):
                needed.update(private.inputs_of(node))
                pieces.append(self._piece(node))
        placeholders = list(trace.graph.find_nodes(op="placeholder"))
        first = len(placeholders) - count
        return Template(
            placeholders[:first],
            [(node, private.storage_id(node.meta["val"])) for node in placeholders[first:]],
            pieces[::-1],
            trace.constants,
            outputs if results is trace.results else outputs[0],
            {i: (node, self.layout(node.meta["val"])) for i, node in trace.written.items()},
        )

    def _piece(self, node: fx.Node) -> Piece:
        if isinstance(node.target, private.HigherOrderOperator) or tracing.depends_on_data(node):
            raise Declined(f"a decomposition calls {node.target}")

        def described(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return Blank(self.layout(value), private.storage_id(value))
            return [described(item) for item in value] if isinstance(value, tuple | list) else value

        value = node.meta.get("val")
        if node.target is operator.getitem and isinstance(value, tuple | list):
            raise Declined("a call gives nested lists")
        meta = {key: node.meta[key] for key in _KEPT if key in node.meta}
        name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "constant")
        return Piece(
            node,
            name.strip("_") if name.startswith("__") else name,
            described(value),
            meta,
            *tracing.labels(node),
        )


def has_effect(node: fx.Node) -> bool:
    """Whether a traced call stays though nothing reads it. Checks of shapes and dtypes don't."""
    is_check = node.target is torch.ops.aten._assert_tensor_metadata.default
    return node.op == "call_function" and not is_check and node.is_impure(impure_random=False)
