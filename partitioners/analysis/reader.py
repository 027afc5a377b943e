"""Reads an FX graph into a Reading, leaving the graph as it is."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.errors import ModelError
from trtsplit.partitioners.analysis import compound, effects, groups, selectors, values
from trtsplit.partitioners.analysis.bodies import VERDICT
from trtsplit.partitioners.analysis.op_traits import Traits, TraitsCache
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.analysis.values import INT, MISSING, OTHER, SCALAR, TENSOR, TUPLE
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.policy import mark_inputless
from trtsplit.partitioners.placement.table import (
    CONSTANT,
    DEAD,
    INPUT,
    OUTPUT,
    PLACED,
    SIZE,
    VIEW,
    Cause,
)

MAX_NODES = 2_000_000


class Support:
    """The policy of what TensorRT takes. Each method gives a Cause for a refusal, or None."""

    #: Dtypes that an engine may hold inside, but can't take in or give out. Read once all is judged.
    confined: frozenset[torch.dtype] = frozenset()

    def node(self, node: fx.Node, name: str) -> Cause | None:
        return None

    def value(self, value: Any) -> Cause | None:
        """Judge a tensor or an integer. Whatever makes or reads a refused one stays in PyTorch."""
        return None


class Predicate(Support):
    """A user's ``node -> bool``, or an ``OperatorSupportBase``."""

    def __init__(self, test: Any, gm: fx.GraphModule) -> None:
        self._test: Callable[[fx.Node], Any] = test
        if hasattr(test, "is_node_supported"):
            modules = dict(gm.named_modules())
            self._test = lambda node: test.is_node_supported(modules, node)

    def node(self, node: fx.Node, name: str) -> Cause | None:
        return None if self._test(node) else Cause("predicate", name, f"the support predicate refuses {name}")


def read(gm: fx.GraphModule, support: Support, options: Options) -> Reading:
    """Analyse ``gm``: judge each node, then add what effects, liveness and groups ask for."""
    if len(gm.graph.nodes) > MAX_NODES:
        raise ModelError(f"The graph has {len(gm.graph.nodes):,} nodes; the limit is {MAX_NODES:,}.")
    scan = _Scan(gm, support, options)
    reading = scan.run()
    reading, found = effects.find(reading, scan.special)
    reading = compound.weigh(reading, scan.special)
    reading = _without_dead(reading, found.rows)
    reading = effects.order(reading, found)
    reading = _with_inputless(reading)
    return groups.gather(reading, scan.whole, scan.special, options, support.confined)


class _Scan:
    """The first pass: each node's value, role and own verdict."""

    def __init__(self, gm: fx.GraphModule, support: Support, options: Options) -> None:
        self.gm, self.support, self.options = gm, support, options
        self.reading = reading = Reading.blank(gm)
        self.nodes, self.row, self.table, self.refuse = (
            reading.nodes,
            reading.row,
            reading.table,
            reading.refuse,
        )
        self.values, self.kinds, self.traits = reading.values, reading.kinds, reading.traits
        #: The calls that may have an effect, or that belong in a group.
        self.special: list[int] = []
        self.whole: dict[int, list[int]] = {}  # tuple -> nodes that read it other than by getitem
        self._input_dims: dict[Any, tuple[int, int]] = {}
        self._size_needs: dict[int, tuple[int, ...]] = {}  # size -> the placed nodes that it comes from
        self._taints: dict[int, Cause] = {}  # values that no engine can read

    def run(self) -> Reading:
        traits_of = TraitsCache(self.gm)
        for row, node in enumerate(self.nodes):
            if node.op[0] == "c":
                traits = self.traits[row] = traits_of(node)
                if traits.special:
                    self.special.append(row)
        self._forced = self._match(self.options)
        self._sizes_float = not any(t.reshapes_in_place for row in self.special if (t := self.traits[row]))
        self._read()
        return self.reading

    def _match(self, options: Options) -> dict[int, list[Cause]]:
        forced: dict[int, list[Cause]] = {}
        if names := options.torch_executed_ops:
            causes = {name: Cause("forced_op", name, f"torch_executed_ops names {name}") for name in names}
            matched = selectors.match_ops(names, self.nodes, self.traits)
            forced = {row: [causes[name]] for row, name in matched.items()}
            self.reading.unmatched += [
                f"torch_executed_ops: {n!r}" for n in sorted(set(names) - set(matched.values()))
            ]
        if names := options.torch_executed_modules:
            calls = [row for row, traits in enumerate(self.traits) if traits]
            for name, found in selectors.match_modules(names, self.nodes, calls).items():
                cause = Cause("forced_module", name, f"torch_executed_modules names {name}")
                for rows in found.values():
                    for row in rows:
                        forced.setdefault(row, []).append(cause)
                if not found:
                    self.reading.unmatched.append(f"torch_executed_modules: {name!r}")
        return forced

    def _read(self) -> None:
        table, row_of, taints, forced = self.table, self.row, self._taints, self._forced
        roles, all_inputs, nbytes, kinds = table.roles, table.inputs, table.nbytes, self.kinds
        judge_node, judge_value = self.support.node, self.support.value
        unusual: set[int] = set()  # rows that aren't plain tensors which any engine can read
        for row, (node, traits) in enumerate(zip(self.nodes, self.traits)):
            all_inputs[row] = inputs = [row_of[used] for used in private.inputs_of(node)]
            value = node.meta.get("val", MISSING)
            if traits is not None and isinstance(value, torch.Tensor) and unusual.isdisjoint(inputs):
                self.values[row] = value
                nbytes[row] = values.nbytes(value)
                if traits.view:
                    roles[row] = VIEW
                cause = judge_value(value)
                if cause is not None:
                    taints[row] = cause
                    unusual.add(row)
                    self.refuse(row, cause)
                cause = judge_node(node, traits.name)
                if cause is not None:
                    self.refuse(row, cause)
            elif node.op == "get_attr" and isinstance(value, torch.Tensor) and not judge_value(value):
                self.reading.attributes[row] = private.fetch(self.gm, str(node.target))
                self.values[row], roles[row], nbytes[row] = value, CONSTANT, values.nbytes(value)
            else:
                self._read_unusual(row, node, traits, inputs)
                if kinds[row] != TENSOR or row in taints:
                    unusual.add(row)
            if row in forced and roles[row] != SIZE:
                table.causes[row] = (*forced[row], *table.causes.get(row, ()))

    def _read_unusual(self, row: int, node: fx.Node, traits: Traits | None, inputs: list[int]) -> None:
        table, kinds = self.table, self.kinds
        value = values.value_of(node)
        if node.op == "get_attr":
            attribute = self.reading.attributes[row] = private.fetch(self.gm, str(node.target))
            value = attribute if value is MISSING or value is None else value
        elif value is MISSING and traits is not None:
            value = values.infer(node, [self.values[used] for used in inputs])
        self.values[row] = value
        kind = kinds[row] = (
            self._guess_kind(node, traits, inputs) if value is MISSING else values.kind_of(value)
        )
        taint = self._judge(node, value, kind)
        if node.op == "get_attr" and VERDICT in node.meta:  # a body, which weighs what its weights do
            taint, table.nbytes[row] = None, node.meta[VERDICT].weight_bytes
        if kind == TENSOR and value is not MISSING:
            table.nbytes[row] = values.nbytes(value)
        if (
            traits is not None
            and self._is_size(node, traits, kind, inputs)
            and self._float(row, traits, inputs)
        ):
            return
        if taint is not None:
            self._taints[row] = taint
        needs = [need for used in inputs for need in self._size_needs.get(used, ())]
        table.inputs[row] = list(dict.fromkeys([*inputs, *needs]))
        if traits is None:
            table.roles[row] = {"placeholder": INPUT, "get_attr": CONSTANT, "output": OUTPUT}[node.op]
            if node.op == "placeholder" and isinstance(value, torch.Tensor) and private.is_symbolic(value):
                for dim, size in enumerate(value.shape):
                    if isinstance(size, torch.SymInt):
                        self._input_dims.setdefault(private.expression(size), (row, dim))
            for used in inputs:
                if kinds[used] == TUPLE and table.roles[used] in PLACED:
                    self.refuse(used, Cause("tuple", "", "its tuple is returned whole"))
            return

        if traits.view or kind not in (TENSOR, TUPLE):
            table.roles[row] = VIEW
        source = inputs[0] if inputs else row
        selects = node.target is operator.getitem and len(inputs) == 1 and kinds[source] == TUPLE
        if selects and table.roles[source] in PLACED:
            table.owner[row] = source  # it goes where its tuple goes, so it needs no verdict of its own
        else:
            for used in table.inputs[row]:
                if used in self._taints:
                    self.refuse(row, self._taints[used])
                if kinds[used] == TUPLE and table.roles[used] in PLACED:
                    self.whole.setdefault(used, []).append(row)
            if cause := self.support.node(node, traits.name):
                self.refuse(row, cause)
        if kind in (INT, SCALAR, OTHER):
            self.refuse(
                row, Cause("scalar", traits.name, f"{traits.name} gives a Python value, not a tensor")
            )
        elif taint is not None:
            self.refuse(row, taint, first=True)

    def _judge(self, node: fx.Node, value: Any, kind: str) -> Cause | None:
        """Why no engine can take this value as an input or a constant."""
        if kind in (TENSOR, INT) and not isinstance(value, int):
            return None if value is MISSING else self.support.value(value)
        if kind == TUPLE and node.op.startswith("call_"):
            return None  # it never crosses; its items are judged as they are read
        return Cause("scalar", "", f"it reads {node.name}, a Python value that can't enter an engine")

    def _guess_kind(self, node: fx.Node, traits: Traits | None, inputs: Sequence[int]) -> str:
        """The kind of a value that has no metadata, from its op and its uses."""
        if traits is None:
            return {int: INT, float: SCALAR, bool: SCALAR}.get(node.type or object, TENSOR)
        if traits.word == "getattr":
            known = {"shape": TUPLE, "ndim": INT} | dict.fromkeys(("T", "mT", "data", "real", "imag"), TENSOR)
            if self.kinds[inputs[0]] == TUPLE:  # a field of a named tuple
                return TENSOR
            return known.get(str(node.args[1]), OTHER)
        if traits.size:
            return TUPLE if traits.word == "size" and len(node.args) + len(node.kwargs) == 1 else INT
        sizes = [self.table.roles[used] == SIZE or self.kinds[used] in (INT, SCALAR) for used in inputs]
        if traits.arithmetic and inputs and all(sizes):
            if traits.word == "getitem":
                return TUPLE if isinstance(node.args[1], slice) else INT
            if any(self.kinds[used] == TUPLE for used in inputs):
                return TUPLE
            whole = all(self.kinds[used] == INT for used in inputs) and float not in map(type, node.args)
            return INT if whole and traits.word in ("add", "sub", "mul", "floordiv", "mod", "neg") else SCALAR
        if traits.scalar:
            return SCALAR
        picks = [
            (user.target is operator.getitem and isinstance(user.args[1], int))
            or (user.target is getattr and user.args[1] in ("values", "indices"))
            for user in node.users
        ]
        return TUPLE if traits.tuple or (picks and all(picks) and not traits.arithmetic) else TENSOR

    def _is_size(self, node: fx.Node, traits: Traits, kind: str, inputs: Sequence[int]) -> bool:
        if kind == TENSOR or not self._sizes_float:
            return False
        if traits.size or (traits.word == "getattr" and node.args[1] in ("shape", "ndim", "dtype", "device")):
            return self.kinds[inputs[0]] != TUPLE or self.table.roles[inputs[0]] == SIZE
        plain = [self.table.roles[used] == SIZE or self.kinds[used] in (INT, SCALAR) for used in inputs]
        return traits.arithmetic and all(plain)

    def _float(self, row: int, traits: Traits, inputs: list[int]) -> bool:
        """Make a size free to be computed wherever it is needed, unless only PyTorch ever has it."""
        node, value, roles = self.nodes[row], self.values[row], self.table.roles
        if isinstance(value, torch.SymInt) and traits.size and len(inputs) == 1:
            source = self._input_dims.get(private.expression(value))
            if source is not None:
                self.reading.size_source[row], inputs = source, [source[0]]
        needs = tuple(
            dict.fromkeys(
                need
                for used in inputs
                for need in self._size_needs.get(used, [used] * (roles[used] in PLACED))
            )
        )
        tainted = any(used in self._taints for used in inputs)
        computable = not tainted and row not in self._forced and not self.support.node(node, traits.name)
        if not computable:
            if needs:
                return False
            self.reading.host_sizes.add(row)
        taint = self._judge(node, value, self.kinds[row])
        if self.kinds[row] == TUPLE:
            taint = Cause("tuple", "", f"it reads the tuple {node.name}, which can't enter an engine")
        if taint is not None and not computable:
            self._taints[row] = taint
        roles[row], self.table.inputs[row], self._size_needs[row] = SIZE, inputs, needs
        return True


def _without_dead(reading: Reading, kept: Sequence[int]) -> Reading:
    reading = reading.copy()
    table = reading.table
    live = [False] * len(reading.nodes)
    for row in kept:
        live[row] = True
    for row in range(len(live) - 1, -1, -1):
        if live[row] or table.roles[row] in (INPUT, OUTPUT):
            for used in table.inputs[row]:
                live[used] = True
        else:
            table.roles[row] = DEAD
            table.causes.pop(row, None)
            table.owner.pop(row, None)
    return reading


def _with_inputless(reading: Reading) -> Reading:
    reading = reading.copy()
    traits = reading.traits
    mark_inputless(reading.table, lambda row: bool((t := traits[row]) and (t.pointwise or t.view)))
    return reading
