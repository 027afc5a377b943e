"""What a model keeps on the CPU while the rest of it runs on a GPU.

In a program that was traced on a GPU, each tensor says so itself. In one that was traced on the CPU,
``.cpu()`` changes nothing and lowering drops it, so it is read from the exported graph first.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from trtsplit.common import torch_private as private
from trtsplit.common.torch_private import pytree
from trtsplit.converters.spans import user_inputs
from trtsplit.partitioners.plan_records import OnCpu

aten = torch.ops.aten
_TO_CPU = re.compile(r"""\.to\([^()]*(device\()?["']cpu["']""")


def find_cpu_work(program: ExportedProgram, lowered: fx.GraphModule, traced_on_gpu: bool) -> OnCpu:
    if traced_on_gpu:
        paths = dict.fromkeys(str(node.target) for node in lowered.graph.find_nodes(op="get_attr"))
        return OnCpu(
            inputs=tuple(i for i, value in enumerate(user_inputs(program)) if _is_on_cpu(value)),
            weights=tuple(path for path in paths if _is_on_cpu(private.fetch(lowered, path))),
        )
    ops: dict[str, None] = {}
    results = zip(_follow(program.graph_module, [], ops), program.graph_signature.output_specs)
    outputs = [on_cpu for on_cpu, spec in results if spec.kind == OutputKind.USER_OUTPUT]
    return OnCpu(ops=tuple(ops), outputs=tuple(i for i, on_cpu in enumerate(outputs) if on_cpu))


def _is_on_cpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "cpu"


def _follow(gm: fx.GraphModule, given: Sequence[bool], ops: dict[str, None]) -> list[bool]:
    """Which results of ``gm`` are on the CPU, if its last inputs are as ``given``. Adds to ``ops``."""
    inputs = gm.graph.find_nodes(op="placeholder")
    on_cpu = {node for node, there in zip(reversed(inputs), reversed(given)) if there}
    tuples: dict[fx.Node, list[bool]] = {}
    for node in gm.graph.nodes:
        if node.op != "call_function":
            continue
        op, sources = node.target, node.all_input_nodes
        there = not on_cpu.isdisjoint(sources)
        if getattr(op, "overloadpacket", None) is aten.to and op is not aten.to.dtype:
            there = _moves_to_cpu(node)
        elif op is aten.type_as.default:
            there = node.args[1] in on_cpu
        elif op is operator.getitem and sources[0] in tuples:
            there = tuples[sources[0]][node.args[1]]
        elif bodies := [used for used in sources if used.op == "get_attr"]:
            operands = [a in on_cpu for a in pytree.tree_leaves(node.args) if isinstance(a, fx.Node)]
            graphs = [private.fetch(gm, str(body.target)) for body in bodies]
            for graph in (graph for graph in graphs if isinstance(graph, fx.GraphModule)):
                tuples[node] = _follow(graph, operands, ops)
        elif there and isinstance(op, private.OpOverload) and op.namespace not in ("aten", "prims"):
            ops[str(op)] = None
        if there and not isinstance(node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat):
            on_cpu.add(node)
    return [result in on_cpu for result in pytree.tree_leaves(gm.graph.output_node().args)]


def _moves_to_cpu(node: fx.Node) -> bool:
    """``x.to(y.device)`` is traced exactly as ``x.to("cpu")`` is, so only the source tells them apart."""
    if node.meta.get("torch_fn", ("", ""))[1].endswith(".cpu"):
        return True
    return bool(_TO_CPU.search((node.meta.get("stack_trace") or "").rpartition('File "')[2]))
