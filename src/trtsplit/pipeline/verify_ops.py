"""Comparing a network with PyTorch op by op.

PyTorch computes each op from the operands that the network itself gave it. So rounding never adds up
over a deep model, a tie that falls the other way spoils nothing after it, and the op that differs is
the one whose conversion is wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.torch_private import pytree
from trtsplit.converters.checking import agreement, pieces
from trtsplit.converters.engines.boundary import Boundary
from trtsplit.converters.engines.network import BuilderRefused, ConversionFailed, Network
from trtsplit.converters.evaluator.evaluate import BadBinding, Evaluator, NotChecked, Undefined
from trtsplit.converters.evaluator.run import Run
from trtsplit.converters.torch_trt.internals import trt
from trtsplit.converters.torch_trt.settings import BuildSettings
from trtsplit.errors import ModelError, summary
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import Segment
from trtsplit.pipeline.networks import converting
from trtsplit.pipeline.verify_result import NetworkCheck, WrongOp
from trtsplit.pipeline.verify_values import copies_of, difference, tolerance_for

_CPU = torch.device("cpu")


class _Wrong(Exception):
    def __init__(self, node: fx.Node, problem: str) -> None:
        self.node, self.problem = node, problem


class _TracedNetwork(Network):
    """Keeps what each node's converter gave, as a list. By name, since it may convert a copy of the graph."""

    def __init__(self, graph: fx.GraphModule, build: BuildSettings) -> None:
        self.given: dict[str, list[Any]] = {}
        super().__init__(graph, build)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node.op == "call_function" and node.graph is self.module.graph and not pieces.selects(node):
            self.given[node.name] = _items(result)
        return result


def _items(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def check_network(
    name: str,
    plan: Plan,
    segment: Segment,
    graph: fx.GraphModule,
    build: BuildSettings,
    inputs: Sequence[Any],
    rtol: float | None,
    atol: float | None,
) -> NetworkCheck:
    """Convert ``graph``, the engine ``name``, and find its first wrong op on ``inputs``, which aren't written."""
    try:
        with converting(build):
            network = _TracedNetwork(graph, build)
            record = network.seal()
        walk = _Walk(graph, network, copies_of(inputs, _CPU), rtol, atol)
    except (ConversionFailed, BuilderRefused) as error:
        return NetworkCheck(name, unchecked=f"it no longer converts: {error}")
    except NotChecked as error:
        return NetworkCheck(name, unchecked=str(error))
    wrong, unchecked = None, ""
    try:
        boundary = Boundary(plan, segment, record, _CPU, graph, _without_stand_in)
        outputs = boundary.call(walk.execute, copies_of(inputs, _CPU))
        walk.compare_outputs(_items(outputs))
    except _Wrong as error:
        node = plan.node(error.node.name)
        wrong = WrongOp(name, node.name, node.op, node.module, node.source, node.code, error.problem)
    except (NotChecked, BadBinding, ModelError) as error:
        unchecked = str(error)
    return NetworkCheck(name, walk.compared, walk.max_error, wrong, unchecked)


def _without_stand_in() -> NoReturn:
    raise NotChecked("its engine can't take this call, which runs in PyTorch instead")


class _Walk(fx.Interpreter):
    """Runs a segment in PyTorch, putting the network's value in place of each result once they agree."""

    def __init__(
        self,
        graph: fx.GraphModule,
        network: _TracedNetwork,
        inputs: Sequence[Any],
        rtol: float | None,
        atol: float | None,
    ) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self.network, self.inputs, self.rtol, self.atol = network, inputs, rtol, atol
        wires = [item for items in network.given.values() for item in items if isinstance(item, trt.ITensor)]
        self.evaluator = Evaluator(network, wires)
        self.watched = set(self.evaluator.steps.watched)
        self.compared, self.max_error = 0, 0.0
        self.results: list[Any] = []
        #: The first node that had undefined elements, for each cause of them.
        self.undefined: dict[str, fx.Node] = {}
        #: Results that are NaN in PyTorch but not in the network, each with the op where that began.
        self.lost_nan: dict[str, fx.Node] = {}
        #: Results that have another shape in the network, each with the op where that began, and how.
        self.misshapen: dict[fx.Node, tuple[fx.Node, str]] = {}
        self.evaluation: Run

    def execute(self, bound: list[torch.Tensor], profile: int) -> list[torch.Tensor]:
        # Any profile will do: a network that was converted again has one that spans them all.
        with self.evaluator.running(bound) as self.evaluation:
            self.results = _items(self.run(*self.inputs, enable_io_processing=False))
            try:
                return self.evaluator.finish(self.evaluation, bound)
            except Undefined as error:
                raise self._undefined(error, self.network.results[0]) from None

    def compare_outputs(self, outputs: list[Any]) -> None:
        """The casts and padding between an op and its output binding belong to no op."""
        for node, actual, expected in zip(self.network.results, outputs, self.results):
            if text := difference(actual, expected, tolerance_for([actual]), None, None)[1]:
                raise self._wrong(node, [node], f"The network's output for it {text}.")

    def _nan_origin(self, sources: Sequence[fx.Node]) -> fx.Node | None:
        calls = (node.all_input_nodes[0] if pieces.selects(node) else node for node in sources)
        return next((self.lost_nan[call.name] for call in calls if call.name in self.lost_nan), None)

    def _wrong(self, node: fx.Node, sources: Sequence[fx.Node], problem: str) -> _Wrong:
        if origin := self._nan_origin(sources):
            return _Wrong(
                origin, f"Its network gives a number where PyTorch gives NaN, which shows in {node.name}."
            )
        if began := self._shape_origin(sources):
            return _Wrong(began[0], f"{began[1]}, which shows in {node.name}. {problem}")
        return _Wrong(node, problem)

    def _shape_origin(self, sources: Sequence[fx.Node]) -> tuple[fx.Node, str] | None:
        calls = (node.all_input_nodes[0] if pieces.selects(node) else node for node in sources)
        return next((self.misshapen[call] for call in calls if call in self.misshapen), None)

    def _with_nan_of(self, node: fx.Node, actual: Any, expected: Any) -> Any:
        """A NaN that the network lacks is no fault yet, since a later op may drop it. PyTorch goes on with it."""
        if not (torch.is_tensor(expected) and expected.is_floating_point()) or actual.shape != expected.shape:
            return actual
        lost = (expected != expected) & (actual == actual)
        if not lost.any():
            return actual
        self.lost_nan[node.name] = self._nan_origin(node.all_input_nodes) or node
        return torch.where(lost, expected, actual)

    def _undefined(self, error: Undefined, node: fx.Node) -> _Wrong:
        how = (
            "relies on what TensorRT leaves undefined"
            if type(error) is Undefined
            else "would stop the engine"
        )
        return _Wrong(self.undefined.get(str(error), node), f"Its network {how}: {error}.")

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            value = super().run_node(node)
            return value.detach().cpu() if isinstance(value, torch.Tensor) else value
        if node.name not in self.network.given:
            return super().run_node(node)
        result = self._in_pytorch(node)
        expected = _items(result)
        try:
            actual = [self._in_network(node, *pair) for pair in zip(self.network.given[node.name], expected)]
        except Undefined as error:
            raise self._undefined(error, node) from None
        actual += expected[len(actual) :]
        actual = [a if a is b else self._with_nan_of(node, a, b) for a, b in zip(actual, expected)]
        self._compare(node, actual, expected)
        kept = list(map(_in_layout_of, actual, expected))
        return kept if isinstance(result, tuple | list) else kept[0]

    def _in_pytorch(self, node: fx.Node) -> Any:
        """On the CPU, where float32 is exact to its last digits; on the GPU only for an op that needs one."""
        arguments = self.fetch_args_kwargs_from_env(node)

        def on(device: torch.device, values: Any) -> Any:
            def moved(x: Any) -> Any:
                return x.to(device) if torch.is_tensor(x) else device if isinstance(x, torch.device) else x

            return fx.node.map_aggregate(values, moved)

        for device in filter(None, (_CPU, self.network.settings.gpu)):
            try:
                args, kwargs = on(device, arguments)
                return on(_CPU, node.target(*args, **kwargs))  # type: ignore[operator]
            except Exception as error:
                problem = summary(error)
        raise NotChecked(f"PyTorch can't run {node.name} on the network's values ({problem})")

    def _in_network(self, node: fx.Node, given: Any, expected: Any) -> Any:
        """The network's value as ``expected`` holds it; ``expected`` itself where the network has none."""
        undefined = None
        if isinstance(given, trt.ITensor) and given in self.watched:
            actual, undefined, why = self.evaluation.take(given)
            if undefined is not None:  # no fault yet: a later op may drop these elements
                self.undefined.setdefault(why, node)
        elif isinstance(given, torch.Tensor | np.ndarray | np.generic | int | float):
            actual = (
                torch.as_tensor(given, dtype=torch.float64 if type(given) is float else None).detach().cpu()
            )
        else:
            return expected
        if isinstance(expected, int | float) and actual.numel() == 1 and undefined is None:
            return actual.item()
        if not isinstance(expected, torch.Tensor):
            return expected
        if actual.numel() != expected.numel():
            return actual
        if actual.shape != expected.shape and actual.numel() > 1:  # no fault, unless a reader goes wrong
            how = f"Its converter gave shape {list(actual.shape)} for {list(expected.shape)}"
            self.misshapen[node] = self._shape_origin(node.all_input_nodes) or (node, how)
        actual = actual.reshape(expected.shape).to(expected.dtype)
        return (
            actual if undefined is None else torch.where(undefined.reshape(expected.shape), expected, actual)
        )

    def _compare(self, node: fx.Node, actual: list[Any], expected: list[Any]) -> None:
        operands = [self.env[used] for used in node.all_input_nodes]
        tolerance = tolerance_for(pytree.tree_leaves([operands, expected]))
        pairs = [(a, b) for a, b in zip(actual, expected) if a is not b]
        self.compared += bool(pairs)
        for a, b in pairs:
            if not torch.is_tensor(b):
                dtype = torch.float64 if isinstance(b, float) or isinstance(a, float) else torch.int64
                a, b = torch.tensor(a, dtype=dtype), torch.tensor(b, dtype=dtype)
            if _same(a, b):
                continue
            error, text = difference(a, b, tolerance, self.rtol, self.atol)
            chosen = b.is_floating_point() and (self.rtol, self.atol) != (None, None)
            if not text:
                self.max_error = max(self.max_error, error)
            elif chosen or not self._is_rounding(node, actual):
                problem = f"From the same operands as in PyTorch, its result in the network {text}."
                raise self._wrong(node, node.all_input_nodes, problem)

    def _is_rounding(self, node: fx.Node, actual: list[Any]) -> bool:
        """Whether a tie, or a jump or pole next to the operands, explains a difference."""
        if isinstance(node.target, private.OpOverload) and private.schema(node.target).is_mutable:
            return False  # its operands are no longer what they were
        values = {used.name: self.env[used] for used in node.all_input_nodes}
        try:
            piece = pieces.cut(node, (), lambda used: self.env[used], lambda _: False)
            inputs = [values[used.name] for used in piece.inputs]
            results = [actual[0 if r is piece.call else r.args[1]] for r in piece.results]  # type: ignore[index]
            return bool(results) and not agreement.difference(piece, inputs, piece.run(inputs, _CPU), results)
        except agreement.NotComparable:
            return True
        except Exception:  # not a call that can be run by itself
            return False


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and not (b.is_floating_point() and b.dtype.itemsize == 1) and torch.equal(a, b)


def _in_layout_of(actual: Any, expected: Any) -> Any:
    """Later ops may depend on strides and on what a result is a view of, so those stay PyTorch's."""
    if not torch.is_tensor(expected) or actual is expected or _same(actual, expected):
        return expected
    return torch.empty_like(expected).copy_(actual)
