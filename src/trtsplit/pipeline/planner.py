"""Places a graph with TensorRT's verdicts, healing what it can and recovering from what fails."""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.process import paused_gc
from trtsplit.converters.engines.bisection import Blame, Slices, likeness, write_reproducer
from trtsplit.converters.engines.engine import BYSTANDER, Fault
from trtsplit.converters.torch_trt.settings import BuildSettings
from trtsplit.converters.verdicts.support import TensorRTSupport
from trtsplit.errors import BuildError, FullCompilationError, PlanError, summary
from trtsplit.partitioners.analysis.flops import count_flops
from trtsplit.partitioners.analysis.op_traits import draws, traits_of
from trtsplit.partitioners.analysis.reader import read
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.analysis.values import MISSING
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.policy import useless_rewrites, wants_rewrite
from trtsplit.partitioners.placement.table import DEAD, FAILED, FORCED, PLACED, Cause, Kind
from trtsplit.partitioners.plan import Plan, segment_name
from trtsplit.partitioners.plan_records import Healed, Recovered, Unchecked
from trtsplit.partitioners.split import Split, apply_plan, split_graph

if TYPE_CHECKING:
    from trtsplit.converters.checking.checker import Checker
    from trtsplit.converters.healing.healer import Healer, Rewrite

log = logging.getLogger("trtsplit")

#: After this many rounds a segment that still fails goes to PyTorch whole; after twice as many, we give up.
MAX_ROUNDS = 8

Attempt = Callable[[Mapping[str, fx.GraphModule]], list[Fault]]


def engine_segments(split: Split) -> dict[str, fx.GraphModule]:
    names = [segment_name(i, True) for i, block in enumerate(split.placement.blocks) if block.engine]
    return {name: private.fetch(split.module, name) for name in names}


class Planner:
    """Holds what has been learnt about one graph. The graph itself is never changed."""

    def __init__(
        self, gm: fx.GraphModule, options: Options, settings: BuildSettings, heal: bool, inline: bool
    ) -> None:
        self.gm, self.options, self.settings, self.heal, self.inline = gm, options, settings, heal, inline
        #: What compares the engines' calls with eager, if they are to be.
        self.checker: Checker | None = None
        self.unchecked: list[Unchecked] = []
        self.healed: list[Healed] = []
        self._faults: dict[str, Fault] = {}  # by node of ``gm``
        self._ops: dict[str, str] = {}
        self._unhealable: set[str] = set()
        self._healer: Healer | None = None

    def place(self) -> Split:
        with paused_gc():
            reading = self._read(self.gm)
            self.healed = []
            rewrites = self._rewrites(reading) if self.heal else {}
            while rewrites:
                split = split_graph(self._healed_reading(reading, rewrites), self.options, self.inline)
                useless = self._useless(split)
                if not useless:
                    return split
                rewrites = {node: rewrite for node, rewrite in rewrites.items() if node.name not in useless}
                self.healed = []
            return split_graph(reading, self.options, self.inline)

    def replay(self, plan: Plan) -> Split:
        """Split as ``plan`` says, after the rewrites that it lists."""
        return apply_plan(self._replayed(plan), plan, self.inline)

    def _replayed(self, plan: Plan) -> Reading:
        reading = self._read(self.gm)
        nodes = {node.name: node for node in reading.nodes}
        rewrites = {}
        for healed in plan.healed:
            rewrite = self._find_healer().rewrite(nodes[healed.node]) if healed.node in nodes else None
            if rewrite is None:
                raise PlanError(
                    f"The Plan was made for a different graph: it rewrites {healed.node} by {healed.rule}, "
                    "which doesn't apply here. Plan again."
                )
            rewrites[nodes[healed.node]] = rewrite
        return self._healed_reading(reading, rewrites) if rewrites else reading

    def settle(
        self,
        attempt: Attempt,
        strict: str = "",
        failure_dir: Path | None = None,
        share: Callable[[list[str]], list[str]] | None = None,
    ) -> Split:
        """Place, try, and place again around what failed, until ``attempt`` finds no fault.

        ``strict`` names the setting that makes a fault an error. ``share`` pools the faults of all ranks.
        """
        for round_ in range(2 * MAX_ROUNDS):
            split = self.place()
            faults = self.check(split) or attempt(self.segments(split))  # so no wrong engine is built
            for _, _, part in self.graphs(split):
                if failure_dir is not None:
                    _write_reproducers(part, faults, failure_dir)
                faults = _spread(part, faults, whole_segments=round_ >= MAX_ROUNDS)
            if share is not None:
                faults = [Fault(*json.loads(item)) for item in share([json.dumps(f[:3]) for f in faults])]
            if not faults:
                return split
            if strict:
                raise refusal(strict, faults)
            for _, planner, part in self.graphs(split):
                planner.learn(part, faults)
        raise BuildError(
            f"Recovery gave up after {2 * MAX_ROUNDS} rounds. The last failure: {faults[0].error}"
        )

    def graphs(self, split: Split, prefix: str = "") -> Iterator[tuple[str, Planner, Split]]:
        """The graph, then any bodies that are placed with it: the prefix, planner and split of each."""
        yield prefix, self, split

    def segments(self, split: Split) -> dict[str, fx.GraphModule]:
        """The segment of each engine, by its name in ``Plan.all_engines``."""
        return {
            prefix + name: segment
            for prefix, _, part in self.graphs(split)
            for name, segment in engine_segments(part).items()
        }

    def check(self, split: Split) -> list[Fault]:
        """The calls in the engines of ``split`` whose networks don't compute eager's values."""
        if self.checker is None:
            return []
        graphs = self.graphs(split)
        return [fault for _, planner, part in graphs for fault in planner._check_graph(part, self.checker)]

    def _check_graph(self, split: Split, checker: Checker) -> list[Fault]:
        self.checker, reading = checker, split.reading
        origin, made = self._origins(), {entry.node: entry.nodes for entry in self.healed}
        graphs = [list(segment.graph.nodes) for segment in engine_segments(split).values()]
        if not split.placement.blocks:  # a body that lies inside an engine
            graphs = [[node for node, role in zip(reading.nodes, reading.table.roles) if role != DEAD]]
        engines = [{origin.get(n.name, n.name) for n in nodes if n.op == "call_function"} for nodes in graphs]
        faults, unchecked = checker.check(
            _with_values(self.gm, reading),
            engines,
            made,
            lambda node: self._find_healer().rewrite(node),
        )
        self.unchecked = [
            entry._replace(nodes=tuple(new for name in entry.nodes for new in made.get(name, [name])))
            for entry in unchecked
        ]
        return faults

    def learn(self, split: Split, faults: list[Fault]) -> None:
        """Keep the nodes of ``faults`` out of engines from now on, or their rewrites if it was those that failed."""
        origin, reading = self._origins(), split.reading
        rewritten = {entry.node: entry for entry in self.healed}
        ops = {node.name: traits.name for node, traits in zip(reading.nodes, reading.traits) if traits}
        for fault in faults:
            if fault.node in origin:
                log.debug("The rewrite of %s failed too: %s", origin[fault.node], fault.error)
                self._unhealable.add(origin[fault.node])
            elif fault.node in rewritten:
                rule = rewritten[fault.node].rule
                self._unhealable.add(fault.node)
                self._faults.setdefault(
                    fault.node, fault._replace(error=f"rewritten by {rule}, {fault.error}")
                )
                self._ops[fault.node] = rewritten[fault.node].op
            elif fault.node in ops:
                self._faults.setdefault(fault.node, fault)
                self._ops[fault.node] = ops[fault.node]

    def recovered(self) -> list[Recovered]:
        healed = {entry.node for entry in self.healed}
        groups: dict[tuple[str, str, str, str], list[str]] = defaultdict(list)
        for node in self.gm.graph.nodes if self._faults else ():
            if (fault := self._faults.get(node.name)) and fault.stage != BYSTANDER:
                action = "healed" if node.name in healed else "pytorch"
                groups[fault.stage, self._ops[node.name], fault.error, action].append(node.name)
        return [Recovered(*key, tuple(nodes)) for key, nodes in groups.items()]

    def plan(self, split: Split, skipped: list[Recovered] | None = None) -> Plan:
        return replace(
            split.plan(),
            healed=tuple(self.healed),
            checked=self.checker is not None,
            unchecked=tuple(self.unchecked),
            recovered=(*(skipped or ()), *self.recovered()),
            unused_rewrites=tuple(node.name for node in self._rewrites(split.reading, FORCED))
            if self.heal
            else (),
        )

    def _read(self, gm: fx.GraphModule) -> Reading:
        failed = {
            name: Cause(
                FAILED[fault.stage], "" if fault.stage == BYSTANDER else self._ops[name], _reason(fault)
            )
            for name, fault in self._faults.items()
        }
        return read(gm, TensorRTSupport(self.settings, gm.graph, failed, self.heal), self.options)

    def _find_healer(self) -> Healer:
        if self._healer is None:
            from trtsplit.converters.healing.healer import Healer
            from trtsplit.converters.lowering.lower import decomposition_table

            table, _ = decomposition_table(self.settings.trt, self.options, self.settings.edition)
            self._healer = Healer(self._accepts, table, self.settings.counts_on_own_converters)
        return self._healer

    def _accepts(self, node: fx.Node) -> bool:
        """Whether an engine would take a node of a replacement."""
        support, traits = TensorRTSupport(self.settings, healing=True), traits_of(node.target)
        forced = self.options.torch_executed_ops
        if traits.name in forced or traits.packet in forced or (traits.random and draws(node, traits)):
            return False
        found = [used.meta.get("val") for used in (node, *node.all_input_nodes)]
        refused = any(support.value(value) for value in found if isinstance(value, torch.Tensor))
        return not refused and support.node(node, traits.name) is None

    def _rewrites(self, reading: Reading, despite: frozenset[Kind] = frozenset()) -> dict[fx.Node, Rewrite]:
        rewrites = {}
        for row, causes in sorted(reading.table.causes.items()):
            node = reading.nodes[row]
            wanted = wants_rewrite(causes, despite) and node.name not in self._unhealable
            if wanted and (rewrite := self._find_healer().rewrite(node)):
                rewrites[node] = rewrite
        return rewrites

    def _healed_reading(self, reading: Reading, rewrites: dict[fx.Node, Rewrite]) -> Reading:
        from trtsplit.converters.healing.healer import apply

        gm, made = apply(self.gm, rewrites)
        self.healed = [
            Healed(node.name, traits_of(node.target).name, rewrite.rule, tuple(made[node.name]))
            for node, rewrite in rewrites.items()
        ]
        healed = self._read(gm)
        healed.unmatched = reading.unmatched
        return healed

    def _origins(self) -> dict[str, str]:
        """For each node of a replacement, the node that it replaces."""
        return {name: healed.node for healed in self.healed for name in healed.nodes}

    def _useless(self, split: Split) -> set[str]:
        table, made = split.reading.table, self._origins()
        origin = {row: made[name] for row, name in enumerate(table.names) if name in made}
        flops = cache(lambda: table.flops or count_flops(split.reading))
        blocks, size = split.placement.blocks, self.options.block_size
        return useless_rewrites(table, blocks, origin, size, lambda row: row in flops())


def recovery_ruled_out(setting: str, failure: str) -> Exception:
    kind = FullCompilationError if setting == "require_full_compilation" else BuildError
    return kind(f"{setting} rules out recovery, and {failure}")


def refusal(setting: str, faults: list[Fault]) -> Exception:
    lines = "".join(f"\n  {fault.node}: {_reason(fault)}" for fault in faults)
    return recovery_ruled_out(setting, f"{len(faults)} node(s) failed:{lines}")


def warn_recovered(recovered: Iterable[Recovered]) -> None:
    """One warning for all of a compile's recoveries, with a line for each op or pass."""
    groups = defaultdict(list)
    for entry in recovered:
        groups[entry.subject, entry.action].append(entry)
    lines = []
    for (subject, action), entries in groups.items():
        count = sum(len(entry.nodes) for entry in entries)
        what = f"{count} x {subject}" if count else f"the lowering pass {subject}"
        outcome = {"skipped": "skipped", "healed": "rewritten", "pytorch": "left in PyTorch"}[action]
        lines.append(f"\n  {what}, {outcome}: {entries[0].error[:400]}")
    if lines:
        log.warning("The compile recovered from failures (the Plan has each):%s", "".join(lines[:10]))


def _spread(split: Split, faults: list[Fault], whole_segments: bool) -> list[Fault]:
    """``faults``, with their like in other layers, which would only fail in a later round.

    With ``whole_segments``, the other nodes of their segments follow as bystanders.
    """
    if not faults:
        return []
    reading, blame = split.reading, Blame()
    found = {fault.node: fault for fault in faults}
    for node in reading.nodes:
        if node.name in found and found[node.name].stage != "values":  # that check has seen every call
            blame.add(node, found[node.name])
    for block in split.placement.blocks:
        nodes = [reading.nodes[row] for row in block.nodes if block.engine]
        found.update((n.name, fault) for n in nodes if n.name not in found and (fault := blame.of(n)))
        worst = next((found[node.name] for node in nodes if node.name in found), None)
        if worst and whole_segments:
            error = f"its segment still failed after {MAX_ROUNDS} rounds of recovery, the last time on {worst.node}"
            found.update((n.name, Fault(n.name, BYSTANDER, error)) for n in nodes if n.name not in found)
    return list(found.values())


def _with_values(gm: fx.GraphModule, reading: Reading) -> fx.GraphModule:
    """``gm``, or a copy that also has the example values which ``reading`` had to infer."""
    found = {
        n.name: v for n, v in zip(reading.nodes, reading.values) if "val" not in n.meta and v is not MISSING
    }
    if found:
        gm = private.copy_module(gm)
        for node in gm.graph.nodes:
            if node.name in found:
                node.meta["val"] = found[node.name]
    return gm


def _reason(fault: Fault) -> str:
    if fault.stage == BYSTANDER:
        return fault.error
    if fault.stage == "values":
        return f"it converts wrongly: {fault.error}"
    company = " together with its neighbours" if fault.stage == "builder" and len(fault.context) > 1 else ""
    return f"the {fault.stage} failed on it{company}: {fault.error}"


def _write_reproducers(split: Split, faults: list[Fault], folder: Path) -> None:
    slices, written = Slices(split.reading.gm) if faults else None, set()
    nodes = {
        node.name: node
        for node, role in zip(split.reading.nodes, split.reading.table.roles)
        if role in PLACED
    }
    for fault in faults:
        if slices and fault.node in nodes and (key := likeness(nodes[fault.node])) not in written:
            written.add(key)
            path = folder / f"{fault.node}.pt2"
            try:
                write_reproducer(slices.part(fault.context or [fault.node]), path)
                log.info("Wrote the failing graph to %s", path)
            except Exception as error:
                log.warning("Can't write the failing graph to %s: %s", path, summary(error))
