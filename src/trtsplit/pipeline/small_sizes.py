"""Whether an exported program is still right when a dynamic size is 0 or 1.

Export takes every dynamic size to be at least 2, whatever range was declared, and leaves no record of
where that mattered: ``if x.shape[0] == 1`` is never taken, and ``squeeze`` never drops such a dimension.
So each op is tried on the small shapes, and the model's own comparisons of sizes are watched. Where
either turns out otherwise than at the example, the model and the program are run and compared.
"""

from __future__ import annotations

import contextlib
import copy
import math
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from trtsplit.common import process
from trtsplit.common import torch_private as private
from trtsplit.common.torch_private import pytree
from trtsplit.common.torch_sizes import value_at
from trtsplit.converters.spans import user_inputs
from trtsplit.errors import summary
from trtsplit.partitioners.analysis.draws import draws_undone

Point = Mapping[Any, int]
_TORCH = os.path.dirname(torch.__file__) + os.sep
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Comparison(NamedTuple):
    """A test of a dynamic size in the model's Python code."""

    test: Callable[[Any, Any], Any]
    left: Any
    right: Any
    where: str

    def at(self, point: Point) -> bool | None:
        try:
            return bool(self.test(int(value_at(self.left, point)), float(value_at(self.right, point))))
        except (TypeError, ZeroDivisionError):  # it depends on the data too
            return None


class Problem(NamedTuple):
    """``fails`` is true if eager itself raises at that size, so that refusing it takes nothing away."""

    text: str
    fails: bool = False


@contextlib.contextmanager
def watching_comparisons() -> Iterator[dict[Comparison, None]]:
    """Collects the comparisons that this thread makes outside torch's own code."""
    found: dict[Comparison, None] = {}
    thread = threading.get_ident()

    def watched(method: Any, test: Any) -> Any:
        def compare(size: torch.SymInt, *others: Any) -> Any:
            frame, other = sys._getframe(1), others[0] if others else 0
            path, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "").partition(".")[0]
            if not path.startswith(_TORCH) and package != "trtsplit" and threading.get_ident() == thread:
                where = f"{os.path.basename(path)}:{frame.f_lineno}"
                if isinstance(other, int | float | torch.SymInt):
                    found[Comparison(test, private.expression(size), _exact(other), where)] = None
            return method(size, *others)

        return compare

    with contextlib.ExitStack() as stack:
        for name in ("eq", "ne", "lt", "le", "gt", "ge", "bool"):
            method = watched(getattr(torch.SymInt, f"__{name}__"), getattr(operator, name, operator.ne))
            stack.enter_context(process.replaced(torch.SymInt, f"__{name}__", method))
        yield found


class _Tensor:
    """A tensor's dtype and symbolic shape."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype = tensor.dtype
        self.sizes = tuple(
            size if isinstance(size, int) else private.expression(size) for size in tensor.shape
        )

    def __hash__(self) -> int:
        return hash((self.dtype, self.sizes))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Tensor) and (self.dtype, self.sizes) == (other.dtype, other.sizes)

    def shape(self, point: Point) -> tuple[int, ...]:
        return tuple(size if isinstance(size, int) else int(value_at(size, point)) for size in self.sizes)


def _exact(number: Any) -> Any:
    return private.expression(number) if isinstance(number, _SYMBOLIC) else sympy.Float(number)


def _described(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if isinstance(value, torch.Tensor):
        return _Tensor(value)
    return private.expression(value) if isinstance(value, _SYMBOLIC) else value


def _on_meta(item: Any, point: Point) -> Any:
    if isinstance(item, tuple):
        return tuple(_on_meta(part, point) for part in item)
    if isinstance(item, _Tensor):
        return torch.empty(item.shape(point), dtype=item.dtype, device="meta")
    if isinstance(item, sympy.Basic):
        value = value_at(item, point)
        return int(value) if value.is_Integer else float(value) if value.is_number else bool(value)
    return torch.device("meta") if isinstance(item, torch.device) else item


def _symbols(item: Any) -> set[Any]:
    if isinstance(item, tuple | _Tensor):
        return set().union(*map(_symbols, item if isinstance(item, tuple) else item.sizes))
    return item.free_symbols if isinstance(item, sympy.Basic) else set()


def _shapes(results: Any) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in pytree.tree_leaves(results) if isinstance(leaf, torch.Tensor)]


class Probe:
    """Tries ``program`` with some symbols at other values than in ``example``."""

    def __init__(
        self, program: ExportedProgram, model: nn.Module | None, comparisons: list[Comparison], example: Point
    ) -> None:
        self.program, self.model, self.comparisons, self.example = program, model, comparisons, example

    def inputs(self, small: Point) -> list[Any]:
        """The flattened inputs at that point, on the meta device."""
        return [_on_meta(_described(value), {**self.example, **small}) for value in user_inputs(self.program)]

    def problem(self, small: Point, suspicion: str = "") -> Problem | None:
        """With a ``suspicion``, the model and the graph are compared even if no op or branch raises one."""
        point = {**self.example, **small}
        reshaped: dict[fx.Node, list[tuple[int, ...]]] = {}
        doubt = branch = next(
            (
                f"the model branches on it at {c.where}"
                for c in self.comparisons
                if c.at(point) != c.at(self.example)
            ),
            "",
        )
        for call, (nodes, symbols) in self._calls.items():
            if symbols.isdisjoint(small):
                continue
            outcome = self._try(call, point)
            if outcome is None or self._try(call, self.example) is not None:
                continue  # right, or not an op that can be tried without values
            op = str(call[0]).removesuffix(".default")
            if isinstance(outcome, Exception):
                if branch:
                    return self._refusal(point, branch)
                return Problem(f"{op} fails there ({summary(outcome, 120)})", fails=True)
            found, wanted = outcome
            doubt = f"{op} gives the shape {list(found[0])} there, where export assumed {list(wanted[0])}"
            only_rank = len(found) == 1 and math.prod(found[0]) == math.prod(wanted[0])
            if not only_rank or any(node.graph is not self.program.graph for node in nodes):
                return self._refusal(point, doubt)
            reshaped.update(dict.fromkeys(nodes, wanted))
        return self._compare(point, reshaped, doubt or suspicion) if doubt or suspicion else None

    def _refusal(self, point: Point, text: str) -> Problem:
        """The graph can't be right at ``point``. That is no loss if the model fails there too."""
        tried = self._compare(point, {}, text)
        return tried if tried and tried.fails else Problem(text)

    @cached_property
    def _calls(self) -> dict[Any, tuple[list[fx.Node], set[Any]]]:
        """Each distinct ATen call whose shapes are known from the inputs', with its nodes and symbols."""
        calls: dict[Any, list[fx.Node]] = {}
        values: dict[fx.Node, Any] = {}

        def argument(item: Any) -> Any:
            if isinstance(item, tuple | list):
                return tuple(map(argument, item))
            return values[item] if isinstance(item, fx.Node) else item

        graphs = [m.graph for m in self.program.graph_module.modules() if isinstance(m, fx.GraphModule)]
        for node in (node for graph in graphs for node in graph.nodes):
            values[node] = _described(node.meta.get("val"))
            op = node.target
            if isinstance(op, private.OpOverload) and op.namespace == "aten" and values[node] is not None:
                call = (op, argument(node.args), argument(tuple(node.kwargs.items())), values[node])
                calls.setdefault(call, []).append(node)
        found = {call: (nodes, _symbols(call)) for call, nodes in calls.items()}
        return {call: entry for call, entry in found.items() if entry[1] <= self.example.keys()}

    @staticmethod
    def _try(call: Any, point: Point) -> Exception | tuple[Any, Any] | None:
        """None if the call gives the shapes that export expects; else its error, or both shapes."""
        try:
            op, args, kwargs = _on_meta(call[:3], point)
            found, wanted = _shapes(op(*args, **dict(kwargs))), _shapes(_on_meta(call[3], point))
        except Exception as error:
            return error
        return None if found == wanted else (found, wanted)

    def _compare(self, point: Point, reshaped: dict[fx.Node, Any], doubt: str) -> Problem | None:
        program = self.program
        if any(tensor.is_meta for tensor in program.state_dict.values()):
            return None  # such a model is only planned, never called
        if program.example_inputs is None or any("c10d" in str(node.target) for node in program.graph.nodes):
            return Problem(doubt)
        try:
            trial = _Trial(program, self.model, self.inputs(point))
            with trial.seeded():
                expected = trial.eager()
            with trial.seeded():
                actual = trial.traced(reshaped)
        except _EagerFails as error:
            return Problem(f"the model fails there ({error})", fails=True)
        except Exception as error:
            return Problem(f"{doubt}, and trying that size failed ({summary(error, 120)})")
        same = len(actual) == len(expected) and all(map(_close, actual, expected))
        return None if same else Problem(f"{doubt}, which changes the results")


class _EagerFails(Exception):
    pass


@contextlib.contextmanager
def _running_eager() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError, ValueError, AssertionError, ArithmeticError) as error:
        raise _EagerFails(summary(error, 120)) from error


class _Trial:
    """One call of the model and of its program, on equal copies of the inputs and of the buffers."""

    def __init__(self, program: ExportedProgram, model: nn.Module | None, like: list[Any]) -> None:
        self.program, self.model = program, model
        self._noise = torch.Generator().manual_seed(0)
        args, kwargs = program.example_inputs
        keywords = program.call_spec.in_spec.child(1).context
        examples = pytree.tree_leaves((args, {name: kwargs[name] for name in keywords}))
        self.inputs = [
            self._stirred(x[tuple(map(slice, shaped.shape))]) if isinstance(x, torch.Tensor) else shaped
            for x, shaped in zip(examples, like, strict=True)
        ]
        self.held = {**program.constants, **program.state_dict}
        # State that starts as zeros would hide a branch that reads it.
        self.state = {
            self._key(t): t if t.any() else self._stirred(t)
            for t in self.held.values()
            if isinstance(t, torch.Tensor) and not isinstance(t, nn.Parameter)
        }

    @staticmethod
    def _key(tensor: torch.Tensor) -> Any:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    def _stirred(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor.detach() + torch.rand(tensor.shape, generator=self._noise, device="cpu").to(tensor) / 4

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        gpus = {x.device for x in self.inputs if isinstance(x, torch.Tensor) and x.is_cuda}
        with draws_undone(self.program.graph_module, gpus), torch.no_grad():  # so all runs draw alike
            yield

    def _fresh(self) -> tuple[list[Any], dict[Any, torch.Tensor]]:
        inputs = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in self.inputs]
        return inputs, {key: tensor.detach().clone() for key, tensor in self.state.items()}

    def traced(self, reshaped: Mapping[fx.Node, Any]) -> list[Any]:
        """The results, inputs and state after the graph has run, with the shapes that export assumed."""

        class AsTraced(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                result = super().run_node(node)
                return result.reshape(reshaped[node][0]) if node in reshaped else result

        (inputs, state), signature = self._fresh(), self.program.graph_signature
        given = iter(inputs)
        arguments = []
        for spec in signature.input_specs:
            value = next(given) if spec.kind == InputKind.USER_INPUT else self.held[str(spec.target)]
            own = spec.kind != InputKind.USER_INPUT and isinstance(value, torch.Tensor)
            arguments.append(state.get(self._key(value), value) if own else value)
        results = AsTraced(self.program.graph_module).run(*arguments)
        kept = [r for r, spec in zip(results, signature.output_specs) if spec.kind == OutputKind.USER_OUTPUT]
        return [*kept, *inputs, *state.values()]

    def eager(self) -> list[Any]:
        """The same from a copy of the model that shares its parameters, or else from the plain graph."""
        if self.model is None:
            with _running_eager():
                return self.traced({})
        inputs, state = self._fresh()
        memo: dict[int, Any] = {id(parameter): parameter for parameter in self.model.parameters()}
        for tensor in (*self.model.buffers(), *self.held.values()):
            if isinstance(tensor, torch.Tensor) and self._key(tensor) in state:
                memo.setdefault(id(tensor), state[self._key(tensor)])
        model = copy.deepcopy(self.model, memo)
        before = dict(model.named_buffers())
        args, kwargs = pytree.tree_unflatten(inputs, self.program.call_spec.in_spec)
        with _running_eager():
            results = pytree.tree_leaves(model(*args, **kwargs))
        for name, tensor in model.named_buffers():  # export turns ``self.buffer = value`` into a write
            if before.get(name, tensor) is not tensor:
                before[name].copy_(tensor)
        return [*results, *inputs, *state.values()]


def _close(actual: Any, expected: Any) -> bool:
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return type(actual) is type(expected) and actual == expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if torch.equal(actual, expected) or not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(actual, expected)
    tolerance = 1e-3 if expected.dtype.itemsize > 2 else 3e-2
    typical = float(expected.abs().float().nanmedian().nan_to_num(0, 0, 0))
    return torch.allclose(actual, expected, tolerance, tolerance * typical, equal_nan=True)
