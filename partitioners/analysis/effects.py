"""Order that data flow doesn't show: writes in place, random draws and other side effects.

An engine copies its inputs and outputs, so memory that is shared in PyTorch isn't shared across
one. Writes therefore stay in PyTorch, with every view that a later write shows through. The exception is
a write to a cache that nothing has touched before it: an engine can do that in place.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import fx, nn

from trtsplit.common import torch_private as private
from trtsplit.common.cache_ops import is_cache_write
from trtsplit.partitioners.analysis import op_traits, values
from trtsplit.partitioners.analysis.bodies import VERDICT
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.analysis.strides import MAY_COPY, Strides
from trtsplit.partitioners.placement.table import CONSTANT, INPUT, OUTPUT, PLACED, VIEW, Cause, Kind

_TEXT: dict[Kind, str] = {
    "collective": "{} is a collective, which every rank must reach in the same order",
    "side_effect": "{} has a side effect",
    "mode": "{} changes how later ops run",
    "random": "{} draws random numbers, which an engine would freeze",
    "write": "{} writes to a tensor in place",
    "higher_order": "{} runs graphs of its own",
}


@dataclass
class Effects:
    chain: list[int] = field(default_factory=list)  # rows that keep their order among themselves
    writes: dict[int, list[Any]] = field(default_factory=dict)  # row -> the nodes or buffers written
    draws: list[int] = field(default_factory=list)
    switches: list[int] = field(default_factory=list)
    layout_reads: list[int] = field(default_factory=list)

    @property
    def rows(self) -> list[int]:
        """The rows that must run even if nothing reads them."""
        return [*self.chain, *self.writes]


def find(reading: Reading, special: list[int]) -> tuple[Reading, Effects]:
    """``reading`` with the ``special`` rows that have an effect refused, and which effect each has."""
    found, gm, reading = Effects(), reading.gm, reading.copy()
    for row in special:
        node, traits = reading.nodes[row], reading.traits[row]
        if traits is None or reading.table.roles[row] not in PLACED:
            continue
        kind: Kind | None = traits.effect or None
        if kind is None and traits.random and op_traits.draws(node, traits):
            kind = "random"
        chained = bool(kind)
        targets = op_traits.written(node, traits, gm) if traits.writes else []
        if traits.higher_order:
            effect, writes = op_traits.inner_effects(node, gm)
            chained, kind = chained or effect, "higher_order"
            targets = node.all_input_nodes if writes else []
        if traits.opaque and row in reading.table.causes:  # if it has a converter, it is a function
            chained = True
            targets = [n for n in node.all_input_nodes if not _is_parameter(reading, n)]
        elif kind or (targets and not is_cache_write(node)):
            kind = kind or "write"
            reading.refuse(row, Cause(kind, traits.name, _TEXT[kind].format(traits.name)), first=True)
        if chained:
            found.chain.append(row)
        if targets:
            found.writes[row] = targets
        if kind == "random":
            found.draws.append(row)
        if kind == "collective" and traits.word == "wait_tensor":  # the end of a collective, not another op
            reading.table.roles[row] = VIEW
        if kind == "mode":
            found.switches.append(row)
        if traits.reads_layout:
            found.layout_reads.append(row)
    reading.writers = frozenset(found.writes)
    return reading, found


def _is_parameter(reading: Reading, node: fx.Node) -> bool:
    return isinstance(reading.attributes.get(reading.row[node]), nn.Parameter)


def order(reading: Reading, found: Effects) -> Reading:
    """``reading`` with the Table's ``after`` filled, and the nodes whose memory matters refused."""
    reading = reading.copy()
    after: dict[int, list[int]] = defaultdict(list)
    for earlier, later in pairwise(found.chain):
        after[later].append(earlier)
    if found.switches:
        _order_switches(reading, set(found.switches), after)
    strides = Strides(reading)
    strides.pin_readers(found.layout_reads)
    drawn_like = [inputs[0] for row in found.draws if (inputs := reading.table.inputs[row])]
    strides.pin([row for row in drawn_like if not strides.is_dense(row)])  # draws fill memory in order
    if found.writes:
        strides.pin([row for row in _order_writes(reading, found.writes, after) if not strides.is_dense(row)])
    caches = [row for row in found.writes if is_cache_write(reading.nodes[row])]
    if caches:  # each is a result of the graph, and so an output of its segment
        reading.table.inputs = [*reading.table.inputs]
        reading.table.inputs[-1] = list(dict.fromkeys([*reading.table.inputs[-1], *caches]))
    reading.table.after.update((row, sorted(set(rows) - {row})) for row, rows in sorted(after.items()))
    return reading


def _order_switches(reading: Reading, switches: set[int], after: dict[int, list[int]]) -> None:
    """Nothing moves across a change of mode, and nothing under autocast enters an engine."""
    since: list[int] = []
    switch, depth = None, 0
    for row, role in enumerate(reading.table.roles):
        if role not in PLACED or row in reading.table.owner:
            continue
        if switch is not None:
            after[row].append(switch)
        if row in switches:
            after[row] += since
            since, switch = [], row
            depth += private.MODE_SWITCHES[reading.nodes[row].target]
        else:
            since.append(row)
            if depth > 0:
                reading.refuse(
                    row, Cause("mode", "autocast", "it runs under autocast, which picks its dtype")
                )


def _aliased_inputs(reading: Reading, row: int, writes: dict[int, list[Any]]) -> list[int]:
    """The inputs that this node's value may share memory with."""
    traits, inputs = reading.traits[row], reading.table.inputs[row]
    if traits is None or reading.table.roles[row] not in PLACED:
        return []
    if row in writes and not (traits.opaque or traits.higher_order):
        return [reading.row[target] for target in writes[row] if isinstance(target, fx.Node)]
    if not traits.aliases or (VERDICT in reading.nodes[row].meta and row not in writes):
        # torch refuses a body that returns a view of its input.
        return []
    held = [used for used in inputs if reading.kinds[used] in (values.TENSOR, values.TUPLE)]
    return held[:1] if traits.view or traits.word in ("to", "type_as") else held


def _order_writes(reading: Reading, writes: dict[int, list[Any]], after: dict[int, list[int]]) -> list[int]:
    """Order each write against the reads of its memory. Returns the rows whose strides matter."""
    from networkx.utils import UnionFind

    table, roles = reading.table, reading.table.roles
    memory = UnionFind()
    parents = {row: found for row in range(len(roles)) if (found := _aliased_inputs(reading, row, writes))}
    for row, found in parents.items():
        memory.union(row, *found)
    # A caller may pass one tensor for two inputs, and two attributes may share memory. Only a compiled
    # model has cache writes, and that refuses a call in which a written input overlaps another.
    inputs = [row for row, role in enumerate(roles) if role == INPUT and reading.kinds[row] != values.INT]
    apart = any(is_cache_write(reading.nodes[row]) for row in writes)
    for shared in [[row] for row in inputs] if apart else [inputs]:
        memory.union(*shared)
    for row, attribute in reading.attributes.items():
        if isinstance(attribute, torch.Tensor):
            memory.union(row, ("storage", private.storage_id(attribute)))

    def key(target: Any) -> Any:
        return memory[
            reading.row[target] if isinstance(target, fx.Node) else ("storage", private.storage_id(target))
        ]

    written = {row: dict.fromkeys(map(key, targets)) for row, targets in writes.items()}
    write_rows: dict[Any, list[int]] = defaultdict(list)
    for row, regions in written.items():
        for region in regions:
            write_rows[region].append(row)

    reads: dict[Any, list[int]] = defaultdict(list)  # since the last write
    last_write: dict[Any, int] = {}
    last_use = [0] * len(roles)
    for row, role in enumerate(roles):
        if role == CONSTANT and row in memory.parents and memory[row] in write_rows:
            roles[row] = INPUT
        if role in PLACED or role == OUTPUT:
            for used in table.inputs[row]:
                last_use[used] = row
        if role not in PLACED or row in table.owner:
            continue
        touched = [memory[used] for used in table.inputs[row] if used in memory.parents]
        if reading.nodes[row].op == "call_module":
            state = private.fetch(reading.gm, str(reading.nodes[row].target)).state_dict().values()
            own = [region for t in state if isinstance(t, torch.Tensor) and (region := key(t)) in write_rows]
            if own:
                reading.refuse(row, Cause("alias", "", "its module's own tensors are written in place"))
            touched += own
        for region in dict.fromkeys([*touched, *written.get(row, ())]):
            if region not in write_rows:
                continue
            if region in written.get(row, ()) and is_cache_write(reading.nodes[row]):
                _judge_cache_write(reading, row, last_write.get(region), reads[region])
            if region in last_write:
                after[row].append(last_write[region])
            if region in written.get(row, ()):
                after[row] += reads.pop(region, ())
                last_write[region] = row
            else:
                reads[region].append(row)

    cause = Cause("alias", "", "it is a view of a tensor that is later written in place")
    # Whether these share the memory depends on its strides.
    undecided = {memory[row] for row in parents if (t := reading.traits[row]) and t.word in MAY_COPY}
    pinned = []
    for row in range(len(roles) - 1, -1, -1):
        if roles[row] not in PLACED or row not in memory.parents or row in writes:
            rows = []
        else:
            rows = write_rows.get(memory[row], [])
        for parent in parents.get(row, ()):
            last_use[parent] = max(last_use[parent], last_use[row])
        following = bisect_right(rows, row)
        if following < len(rows) and rows[following] <= last_use[row]:
            if row in parents:
                reading.refuse(row, cause)
            elif memory[row] in undecided or reading.values[row] is not values.MISSING:
                pinned.append(row)
    return pinned


def _judge_cache_write(reading: Reading, row: int, earlier_write: int | None, reads: list[int]) -> None:
    """TensorRT updates an engine's input, and doesn't promise that other readers of it come first."""
    cache = reading.nodes[row].all_input_nodes[0]
    name, text = reading.table.names, ""
    if earlier_write is not None:
        text = f"{name[earlier_write]} writes to the same tensor, and an engine updates its input only once"
    elif reads:
        text = f"{name[reads[0]]} reads the old contents, which an engine might overwrite first"
    elif cache.op not in ("placeholder", "get_attr") or cache in reading.nodes[row].args[1:]:
        text = "an engine writes in place only to a whole input or buffer, from other memory"
    if text:
        reading.refuse(row, Cause("write", "", text), first=True)
