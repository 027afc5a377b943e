"""What a model keeps on the CPU while the rest of it runs on a GPU.

In a program that was traced on a GPU, each tensor says so itself. In one that was traced on the CPU,
``.cpu()`` changes nothing and lowering drops it, so it is read from the exported graph first.
"""

from __future__ import annotations

import operator
import re
from collections import defaultdict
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
# On the CPU, ``x.cpu()`` is ``x`` itself, so the graph shows every later use of ``x`` as a use of the move.
# What follows a move is therefore only maybe on the CPU: enough to run an op there, not to return it there.
_GPU, _MAYBE, _CPU = range(3)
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
    return OnCpu(ops=tuple(ops), outputs=tuple(i for i, on_cpu in enumerate(outputs) if on_cpu == _CPU))


def _is_on_cpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "cpu"


def _follow(gm: fx.GraphModule, given: Sequence[int], ops: dict[str, None]) -> list[int]:
    """Where each result of ``gm`` is, if its last inputs are as ``given``. Adds to ``ops``."""
    inputs = gm.graph.find_nodes(op="placeholder")
    place: dict[Any, int] = defaultdict(int, zip(reversed(inputs), reversed(given)))
    tuples: dict[fx.Node, list[int]] = {}
    results = pytree.tree_leaves(gm.graph.output_node().args)
    for node in gm.graph.nodes:
        if node.op != "call_function":
            continue
        op, sources = node.target, node.all_input_nodes
        there = max((place[source] for source in sources), default=_GPU)
        if getattr(op, "overloadpacket", None) is aten.to and op is not aten.to.dtype:
            there = _GPU if not _moves_to_cpu(node) else _CPU if _is_last(node, results) else _MAYBE
        elif op is aten.type_as.default:
            there = place[node.args[1]]
        elif op is operator.getitem and sources[0] in tuples:
            there = tuples[sources[0]][node.args[1]]
        elif bodies := [used for used in sources if used.op == "get_attr"]:
            operands = [place[a] for a in pytree.tree_leaves(node.args) if isinstance(a, fx.Node)]
            graphs = [private.fetch(gm, str(body.target)) for body in bodies]
            for graph in (graph for graph in graphs if isinstance(graph, fx.GraphModule)):
                tuples[node] = _follow(graph, operands, ops)
        elif there and isinstance(op, private.OpOverload) and op.namespace not in ("aten", "prims"):
            ops[str(op)] = None
            there = there if private.has_kernel(op, "CUDA") else _CPU
        if not isinstance(node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat):
            place[node] = there
    return [place[result] if isinstance(result, fx.Node) else _GPU for result in results]


def _is_last(node: fx.Node, results: list[Any]) -> bool:
    """Whether nothing is done with ``node`` but to return it once, perhaps in another dtype."""
    users = [user for user in node.users if user.op == "output" or user.meta.get("val") is not None]
    if len(users) == 1 and users[0].target in (aten.to.dtype, aten.detach.default):
        return _is_last(users[0], results)
    return [user.op for user in users] == ["output"] and results.count(node) == 1


def _moves_to_cpu(node: fx.Node) -> bool:
    """``x.to(y.device)`` is traced exactly as ``x.to("cpu")`` is, so only the source tells them apart."""
    if node.meta.get("torch_fn", ("", ""))[1].endswith(".cpu"):
        return True
    return bool(_TO_CPU.search((node.meta.get("stack_trace") or "").rpartition('File "')[2]))
