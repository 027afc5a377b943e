"""Checks segments against the Table they were made from. Shares no logic with the placers."""

from __future__ import annotations

from trtsplit.errors import PlanError
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import COMPUTE, CONSTANT, PLACED, Block, Table


def validate(table: Table, blocks: list[Block], options: Options) -> None:
    """Raise PlanError, naming a node, unless running ``blocks`` in order is running the graph."""
    names, roles = table.names, table.roles
    home = [-1] * len(names)
    for position, block in enumerate(blocks):
        if not block.nodes:
            raise PlanError(f"Segment {position} is empty.")
        previous = -1
        for row in block.nodes:
            if home[row] >= 0 or roles[row] not in PLACED:
                raise PlanError(f"Node {names[row]} is placed twice, or is not one to place.")
            if row < previous:
                raise PlanError(f"Node {names[row]} is out of graph order in its segment.")
            home[row], previous = position, row

    has_input, has_output = [False] * len(blocks), [False] * len(blocks)
    for row, inputs in enumerate(table.inputs):
        here = home[row]
        if here < 0:
            if roles[row] in PLACED:
                raise PlanError(f"Node {names[row]} is in no segment.")
            continue
        for used in inputs:
            there = home[used]
            if there != here and roles[used] != CONSTANT:
                if there > here:
                    raise PlanError(f"Node {names[row]} runs before its input {names[used]}.")
                has_input[here] = True
                if there >= 0:
                    has_output[there] = True
    for used in table.inputs[-1] if names else ():
        if home[used] >= 0:
            has_output[home[used]] = True

    for row, earlier in table.after.items():
        for other in earlier:
            if home[other] > home[row]:
                raise PlanError(f"Node {names[row]} must run after {names[other]}.")
    for together in (*table.owner.items(), *(group.nodes for group in table.groups)):
        if len({home[row] for row in together}) > 1:
            raise PlanError(f"Nodes {', '.join(names[row] for row in together[:4])} must share a segment.")
    for row, causes in table.causes.items():
        if home[row] >= 0 and blocks[home[row]].engine:
            raise PlanError(f"Node {names[row]} is in an engine, but {causes[0].text}.")

    engines = [(position, block) for position, block in enumerate(blocks) if block.engine]
    if options.max_engines is not None and len(engines) > options.max_engines:
        raise PlanError(f"{len(engines)} engines pass max_engines={options.max_engines}.")
    for position, block in engines:
        where = f"The engine that starts at {names[block.nodes[0]]}"
        if not (has_input[position] and has_output[position]):
            raise PlanError(f"{where} has no inputs or no outputs.")
        if options.max_engine_bytes is not None:
            weights = {used for row in block.nodes for used in table.inputs[row] if roles[used] == CONSTANT}
            if sum(table.nbytes[used] for used in weights) > options.max_engine_bytes:
                raise PlanError(f"{where} passes max_engine_bytes.")
        elif sum(table.counts_as.get(r, 1) for r in block.nodes if roles[r] == COMPUTE) < options.block_size:
            raise PlanError(f"{where} is smaller than min_block_size.")
