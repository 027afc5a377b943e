"""What a node's value is, read from the metadata that tracing left on it."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private

TENSOR, INT, SCALAR, TUPLE, OTHER = "tensor", "int", "scalar", "tuple", "other"
MISSING: Any = object()
_UNKNOWN_LENGTH = 1024  # stands in for a data-dependent size with no upper bound


def value_of(node: fx.Node) -> Any:
    """The node's example value, or MISSING."""
    meta = node.meta
    if "val" in meta:
        return meta["val"]
    if "example_value" in meta:
        return meta["example_value"]
    record = meta.get("tensor_meta")
    return _from_record(record) if record is not None else MISSING


def _from_record(record: Any) -> Any:
    if hasattr(record, "dtype"):
        with private.real_tensors():
            return torch.empty_strided(record.shape, record.stride, dtype=record.dtype, device="meta")
    return [_from_record(item) for item in record] if isinstance(record, tuple | list) else MISSING


def infer(node: fx.Node, known: list[Any]) -> Any:
    """The value of an ATen node that a lowering pass left without one, from its inputs' ``known`` values."""
    mode = private.fake_mode_of(known)
    if mode is None or not isinstance(node.target, private.OpOverload) or any(v is MISSING for v in known):
        return MISSING
    if private.schema(node.target).is_mutable:  # such as the copy_ that writes a mutation back
        return known[0] if node.target.overloadpacket.__name__.endswith("_") else MISSING
    args, kwargs = fx.map_arg((node.args, node.kwargs), dict(zip(node.all_input_nodes, known)).__getitem__)
    try:
        with mode:
            return node.target(*args, **kwargs)
    except Exception:
        return MISSING


def kind_of(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return TENSOR
    if isinstance(value, bool | float | torch.SymBool | torch.SymFloat):
        return SCALAR
    if isinstance(value, int | torch.SymInt):
        return INT
    return TUPLE if isinstance(value, tuple | list | dict) else OTHER


def example_size(size: Any) -> int:
    """A size at the example inputs; for one that depends on data, its upper bound."""
    if isinstance(size, int):
        return size
    found = private.hint(size)
    if found is None:
        found = private.bounds(size)[1]
    return _UNKNOWN_LENGTH if found is None else int(found)


def nbytes(tensor: torch.Tensor) -> int:
    if not private.is_symbolic(tensor):
        return tensor.numel() * tensor.dtype.itemsize
    total = tensor.dtype.itemsize
    for size in tensor.shape:
        total *= example_size(size)
    return total


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is known to be laid out as an engine's output would be."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true as surely

    if tensor.layout != torch.strided:
        return False
    step: Any = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride())):
        if not (surely(size == 1) or surely(stride == step)):
            return False
        step = step * size
    return surely(tensor.storage_offset() == 0)


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's elements in order, as a CPU vector of uint8."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
