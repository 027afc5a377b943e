"""Steps of an expanded graph that are more than one op. Export traces through them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def take_shard(whole: Tensor, dim: int, blocks: int, rank: int, ranks: int) -> Tensor:
    """This rank's part of each of the ``blocks`` blocks of ``dim``."""
    size = whole.shape[dim] // (blocks * ranks)
    if blocks == 1:
        return whole.unflatten(dim, (ranks, size)).select(dim, rank)
    return whole.unflatten(dim, (blocks, ranks, size)).select(dim + 1, rank).flatten(dim, dim + 1)


def look_up_rows(table: Tensor, indices: Tensor, rank: int) -> Tensor:
    """An embedding by this rank's rows of the table, with zeros for the rows of other ranks."""
    rows = table.shape[0]
    shifted = indices - rank * rows
    held = shifted.clamp(0, rows - 1)
    return torch.embedding(table, held).masked_fill((held != shifted).unsqueeze(-1), 0)


def restride(x: Tensor, order: Sequence[int]) -> Tensor:
    """A copy of ``x`` whose dimensions lie in memory in ``order``, outermost first."""
    dense = x.permute(*order).clone(memory_format=torch.contiguous_format)
    return dense.permute(*(order.index(dim) for dim in range(len(order))))


def chunks_to_rows(x: Tensor, dim: int, ranks: int) -> Tensor:
    """The ranks' parts of ``dim`` one after the other along dimension 0. It copies."""
    return x.unflatten(dim, (ranks, x.shape[dim] // ranks)).movedim(dim, 0).flatten(0, 1)


def rows_to_chunks(x: Tensor, dim: int, ranks: int) -> Tensor:
    """The inverse of :func:`chunks_to_rows`."""
    return x.unflatten(0, (ranks, x.shape[0] // ranks)).movedim(0, dim).flatten(dim, dim + 1)


def linear_features_first(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``linear(x, weight, bias).movedim(-1, 0)``, contiguous: the product is taken transposed."""
    rows = x.flatten(0, -2).t()
    product = weight @ rows if bias is None else torch.addmm(bias.unsqueeze(1), weight, rows)
    return product.unflatten(1, x.shape[:-1])


def write_outermost(op: Any, into: Any, dim: int, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Tensor:
    """``op(*args, **kwargs).movedim(dim, 0)``, written contiguous by ``into``, the op's out= form.

    An exported graph has no out= ops. It gets the op and a permute, which then end an engine.
    """
    if torch.compiler.is_compiling():
        return op(*args, **kwargs).movedim(dim, 0)
    if into is torch.ops.aten.bmm.out:
        shape = [*args[0].shape[:2], args[1].shape[2]]
        result = args[0].new_empty([shape.pop(dim), *shape])
        into(*args, out=result.movedim(0, dim))
        return result
    # Permute the operands, not the result: some kernels (gelu on a CPU) assume a contiguous `out`.
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    shape = list(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))

    def permuted(value: Any) -> Any:
        # A 0-d tensor has a type promotion of its own, so it stays as it is.
        return value.expand(shape).movedim(dim, 0) if isinstance(value, Tensor) and value.ndim else value

    args, kwargs = tuple(map(permuted, args)), {name: permuted(value) for name, value in kwargs.items()}
    result = max(tensors, key=Tensor.dim).new_empty([shape.pop(dim), *shape], dtype=dtype)
    return into(*args, **kwargs, out=result)
