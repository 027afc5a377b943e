"""Putting on the GPU only what PyTorch reads there. An engine holds its own copy of its weights."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import fx, nn

from trtsplit.common import torch_private as private
from trtsplit.common.torch_private import pytree
from trtsplit.partitioners.plan_records import OnCpu

_ENGINE = "_run_on_acc_"
_CPU = torch.device("cpu")
_ANY_DEVICE = (
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeImplicitAutograd",
)


class Mover:
    """Copies graphs and weights to ``device``. A weight is copied once, so tied weights stay tied."""

    def __init__(self, device: torch.device, traced_on_cpu: bool, on_cpu: OnCpu) -> None:
        self.device, self.traced_on_cpu, self.on_cpu = device, traced_on_cpu, on_cpu
        self._copies: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()
        # A key holds an address, which names the same weight only while that weight lives.
        self._sources: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()

    def weight(self, path: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == self.device or path in self.on_cpu.weights:
            return tensor
        dense = tensor.layout == torch.strided
        view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype) if dense else id(tensor)
        key = (private.storage_id(tensor), view, tensor.is_conj(), tensor.is_neg())
        moved = self._copies.get(key) if key in self._sources else None
        if moved is None:
            self._sources[key] = tensor
            with torch.inference_mode(False):
                moved = self._copies[key] = tensor.detach().to(self.device)
        return moved

    def module(self, gm: fx.GraphModule, children: bool = True, engines: bool = False) -> fx.GraphModule:
        """A copy of ``gm`` that runs on the device. The graphs of engines stay behind, unless ``engines``."""
        moved = private.copy_module(gm)
        for node in list(moved.graph.nodes):
            if node.op == "call_function":
                self._retarget(node)
            elif node.op == "get_attr" or (node.op == "call_module" and children):
                path = str(node.target)
                value = private.fetch(gm, path)
                if isinstance(value, torch.Tensor):
                    private.attach(moved, path, self.weight(path, value), replace=True)
                elif isinstance(value, fx.GraphModule) and (engines or not path.startswith(_ENGINE)):
                    private.attach(moved, path, self.module(value, engines=engines))
        return moved

    def _retarget(self, node: fx.Node) -> None:
        def home(item: Any) -> Any:
            return self.device if isinstance(item, torch.device) and item.type == "cpu" else item

        if self.traced_on_cpu:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), home)
        # Export hands an op that writes, or has another effect, to a wrapper as one of its first arguments.
        ops = [op for op in (node.target, *node.args[:2]) if isinstance(op, private.OpOverload)]
        if ops and self.needs_cpu(ops[0]):
            with node.graph.inserting_before(node):
                call = node.graph.call_function(_CpuCall(node.target, self.device), node.args, node.kwargs)
            node.replace_all_uses_with(call)
            node.graph.erase_node(node)

    def needs_cpu(self, op: Any) -> bool:
        if private.has_kernel(op, "CUDA"):
            return False
        if any(private.has_kernel(op, key) for key in _ANY_DEVICE):
            return str(op) in self.on_cpu.ops
        return private.has_kernel(op, "CPU")


class _CpuCall:
    """Calls ``op`` on CPU copies of its tensors, and brings back its results and its writes."""

    def __init__(self, op: Any, device: torch.device) -> None:
        self.op, self.device = op, device
        self.__name__, self.__module__ = "on_cpu", __name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        flat, spec = pytree.tree_flatten((args, kwargs))
        if all(x.device == _CPU for x in flat if isinstance(x, torch.Tensor)):
            return self.op(*args, **kwargs)

        def call(*moved: Any) -> Any:
            args, kwargs = pytree.tree_unflatten(list(moved), spec)
            return self.op(*args, **kwargs)

        results = call_with_copies(call, flat, dict.fromkeys(range(len(flat)), _CPU))
        return pytree.tree_map_only(torch.Tensor, lambda result: result.to(self.device), results)


def call_with_copies(function: Any, inputs: list[Any], places: dict[int, torch.device]) -> Any:
    """Call ``function`` with the tensors at those positions on those devices, and copy its writes back."""
    with torch.inference_mode(False), torch.no_grad():
        moved = [x.to(places[i]) if i in places and torch.is_tensor(x) else x for i, x in enumerate(inputs)]
    before = {i: private.version_of(moved[i]) for i in places if moved[i] is not inputs[i]}
    results = function(*moved)
    for i, version in before.items():
        if private.version_of(moved[i]) != version:
            inputs[i].copy_(moved[i])
    return results


def release_engine_constants(split: fx.GraphModule, kept: Collection[torch.Tensor]) -> None:
    """Move to the CPU the tensors that only engines' graphs hold, such as folded weights.

    ``kept`` are the model's own tensors: copying those would free nothing.
    """
    held = [
        (any(step.startswith(_ENGINE) for step in name.split(".")), gm, str(node.target))
        for name, gm in split.named_modules()
        if isinstance(gm, fx.GraphModule)
        for node in gm.graph.find_nodes(op="get_attr")
        if private.slots(gm, str(node.target))
    ]
    tensors = [(*entry, private.fetch(*entry[1:])) for entry in held]
    tensors = [entry for entry in tensors if isinstance(entry[3], torch.Tensor)]
    needed = {private.storage_id(t) for t in (*kept, *(t for inside, _, _, t in tensors if not inside))}
    copies: dict[int, torch.Tensor] = {}
    for _, gm, path, tensor in tensors:
        if tensor.is_cuda and private.storage_id(tensor) not in needed:
            if id(tensor) not in copies:
                copy = tensor.detach().cpu()
                copies[id(tensor)] = nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
            private.attach(gm, path, copies[id(tensor)], replace=True)
