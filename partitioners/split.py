"""Runs the partitioner that the settings ask for, and the global one if the fast one fails."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass, replace

from torch import fx

from trtsplit.common.process import owe_collection, paused_gc
from trtsplit.errors import FullCompilationError, PlanError, SettingsError, summary
from trtsplit.partitioners.analysis.flops import count_flops
from trtsplit.partitioners.analysis.reading import Reading
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.place import Placement, place
from trtsplit.partitioners.placement.table import COMPUTE
from trtsplit.partitioners.placement.validate import validate
from trtsplit.partitioners.plan import Plan, blocks_of
from trtsplit.partitioners.splitter import FastSplitter
from trtsplit.partitioners.stitching.boundaries import Boundary, find_boundaries
from trtsplit.partitioners.stitching.describe import describe, graph_digest
from trtsplit.partitioners.stitching.stitch import stitch

log = logging.getLogger("trtsplit")


@dataclass
class Split:
    reading: Reading
    options: Options
    placement: Placement
    boundaries: list[Boundary]
    module: fx.GraphModule

    def plan(self) -> Plan:
        with paused_gc():
            self.reading.table.flops = self.reading.table.flops or count_flops(self.reading)
            return describe(self.reading, self.placement, self.boundaries, self.options)

    def warn(self) -> None:
        """Tell the user of selectors that match nothing, of a proof given up, and why there is no engine."""
        self.reading.warn_unmatched()
        if self.placement.engine_count:
            if self.placement.proven is False:
                log.warning(
                    "The global partitioner gave up its proof: the plan is valid, but one with less engine "
                    "I/O may exist."
                )
            return
        reasons, roles = self.placement.reasons, self.reading.table.roles
        computing = [reason for row, reason in reasons.items() if roles[row] == COMPUTE]
        small = sum(reason.kind == "min_block_size" for reason in computing)
        if small:
            why = (
                f"TensorRT supports {small} of {len(computing)} computing ops, but no segment reaches "
                f"min_block_size={self.options.min_block_size}. Lower min_block_size"
            )
        elif computing:
            counts = Counter(reason.text for reason in computing).most_common(5)
            why = "no computing op can go to TensorRT: " + "; ".join(f"{text} (x{n})" for text, n in counts)
        else:
            why = "the graph computes nothing from its inputs"
        log.warning("No TensorRT engine was made: %s.", why)


def split_graph(reading: Reading, options: Options, inline: bool) -> Split:
    """Place and stitch. ``inline`` picks the layout, whichever partitioner ends up placing."""
    owe_collection(sum(reading.table.nbytes[row] for row in reading.attributes))
    if options.max_engines is not None:
        reading.table.flops = count_flops(reading)
    if options.use_fast_partitioner:
        try:
            splitter = FastSplitter.of(reading, options)
            module = splitter()
            return Split(reading, options, splitter.placement, splitter.boundaries, module)
        except (FullCompilationError, SettingsError):
            raise
        except Exception as error:
            log.warning(
                "The fast partitioner failed (%s); using the global partitioner. The trace is in the debug log.",
                summary(error),
            )
            log.debug("The fast partitioner's failure:", exc_info=True)
    return _stitched(
        reading, options, place(reading.table, replace(options, use_fast_partitioner=False)), inline
    )


def apply_plan(reading: Reading, plan: Plan, inline: bool) -> Split:
    """Split by a stored Plan, which must have been made for this graph."""
    table = reading.table
    owe_collection(sum(table.nbytes[row] for row in reading.attributes))
    if graph_digest(reading) != plan.graph_digest or table.names != [node.name for node in plan.nodes]:
        raise PlanError(f"The Plan was made for a different graph: {_difference(reading, plan)}. Plan again.")
    blocks = blocks_of(plan)
    try:
        validate(table, blocks, plan.settings)
    except PlanError as error:
        raise PlanError(f"The Plan no longer holds here: {error} Plan again.") from None
    table.causes.update({row: node.causes for row, node in enumerate(plan.nodes) if node.causes})
    reasons = {row: node.reason for row, node in enumerate(plan.nodes) if node.reason}
    return _stitched(
        reading, plan.settings, Placement(blocks, reasons, plan.partitioner, plan.proven), inline
    )


def _difference(reading: Reading, plan: Plan) -> str:
    for node, traits, planned in zip(reading.nodes, reading.traits, plan.nodes):
        op = traits.name if traits else node.op
        if (node.name, op) != (planned.name, planned.op):
            return f"it has {planned.name} ({planned.op}) where this one has {node.name} ({op})"
    return "the ops are the same, but a shape, dtype, edge or literal differs"


def _stitched(reading: Reading, options: Options, placement: Placement, inline: bool) -> Split:
    boundaries = find_boundaries(reading, placement.blocks)
    return Split(
        reading, options, placement, boundaries, stitch(reading, placement.blocks, boundaries, inline)
    )
