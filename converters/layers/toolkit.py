"""What our converters write layers with.

A *value* is a TensorRT tensor, a torch tensor (a constant) or a Python number. A *size* is an int, or an
int64 TensorRT tensor of rank 0 when it is known only at run time.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.torch_schemas import with_defaults
from trtsplit.converters.torch_trt import internals
from trtsplit.converters.torch_trt.converting import call_stock_converter
from trtsplit.converters.torch_trt.internals import trt
from trtsplit.partitioners.analysis.op_traits import traits_of

Value = Any
Size = Any

_NAMES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT64": torch.int64,
    "INT32": torch.int32,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "BOOL": torch.bool,
    "FP8": torch.float8_e4m3fn,
    "FP4": torch.float4_e2m1fn_x2,
}
_TO_TRT = {dtype: getattr(trt.DataType, name) for name, dtype in _NAMES.items()}
_TO_TRT[torch.float64] = trt.DataType.FLOAT


def dtype_of(value: Value) -> torch.dtype:
    if isinstance(value, trt.ITensor):
        return _NAMES[value.dtype.name]
    if isinstance(value, torch.Tensor):
        return held(value.dtype)
    return {bool: torch.bool, int: torch.int64, float: torch.float32}[type(value)]


def held(dtype: torch.dtype) -> torch.dtype:
    """The dtype that stands for ``dtype`` in an engine."""
    return torch.float32 if dtype == torch.float64 else dtype


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """The type in which eager computes a result of ``dtype``, or one that TensorRT has arithmetic for."""
    return torch.float32 if dtype.is_floating_point else torch.int32 if dtype == torch.bool else dtype


def is_empty(tensor: torch.Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in tensor.shape)


def known_value(node: fx.Node) -> Any:
    """What the graph knows of a node's value: a fake tensor, a symbolic size, or a constant itself."""
    if "val" not in node.meta and node.op == "get_attr" and node.graph.owning_module is not None:
        return private.fetch(node.graph.owning_module, str(node.target))
    return node.meta.get("val")


def rank(value: Value) -> int:
    return 0 if is_number(value) else len(value.shape)


def is_number(value: Any) -> bool:
    return isinstance(value, bool | int | float)


def promoted(*values: Value) -> torch.dtype:
    """torch's result type: tensors count before those of rank 0, and those before numbers."""
    best = torch.bool
    for level in (2, 1, 0):
        dtypes = [dtype_of(v) for v in values if level == (0 if is_number(v) else 1 + (rank(v) > 0))]
        dtype = functools.reduce(torch.promote_types, dtypes, torch.bool)
        if _category(dtype) > _category(best):
            best = dtype
    return best


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _elementwise(operation: str, on_numbers: Callable[[Any, Any], Any]) -> Callable[..., Value]:
    def method(self: Layers, a: Value, b: Value) -> Value:
        return on_numbers(a, b) if is_number(a) and is_number(b) else self.binary(operation, a, b)

    return method


class Layers:
    """Adds the layers of one node. ``trt`` is the network itself, for layers that have no method here."""

    def __init__(self, interpreter: Any, node: fx.Node) -> None:
        self.interpreter, self.node = interpreter, node
        self.ctx = interpreter.ctx
        self.trt = interpreter.ctx.net

    @property
    def dtype(self) -> torch.dtype:
        """That of the node's result, or of its first."""
        value = self.node.meta["val"]
        return held((value[0] if isinstance(value, tuple | list) else value).dtype)

    def name(self) -> str:
        """A name for the next layer, which no other has."""
        return f"{self.node.name}/{self.trt.num_layers}"

    def out(self, layer: Any, index: int = 0) -> Value:
        """Name a layer that was just added, and give its output."""
        if layer is None:
            raise ValueError("TensorRT refused a layer")
        layer.name = f"{self.name()}/{type(layer).__name__}"
        return layer.get_output(index)

    def known_arguments(self) -> list[Any]:
        """The node's positional arguments as a validator gets them."""
        node = self.node
        return with_defaults(node.target, *fx.map_arg((node.args, node.kwargs), known_value))[0]

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        """Call Torch-TensorRT's converter for this node, with other arguments."""
        return call_stock_converter(self.interpreter, self.node.target, args, kwargs)

    # Values

    def copy(self, value: Value) -> Value:
        """For a result that is just an argument: an engine's outputs need tensors of their own."""
        return self.out(self.trt.add_identity(self.tensor(value)))

    def tensor(self, value: Value, dtype: torch.dtype | None = None) -> Value:
        """``value`` as a TensorRT tensor, cast to ``dtype`` if that is given. A number has rank 0."""
        if isinstance(value, trt.ITensor):
            if dtype is None or value.dtype == _TO_TRT[dtype]:
                return value
            return self.out(self.trt.add_cast(value, _TO_TRT[dtype]))
        dtype = held(dtype or dtype_of(value))
        if is_number(value):
            value = torch.tensor(
                value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu"
            )
        return internals.get_trt_tensor(self.ctx, value.detach().to("cpu", dtype).contiguous(), self.name())

    def like(self, value: Any, meta: Any) -> Any:
        """``value`` with the rank and dtype of ``meta``, from which Torch-TensorRT's converters may stray."""
        if isinstance(value, tuple | list) and isinstance(meta, tuple | list):
            return [self.like(*pair) for pair in zip(value, meta)]
        if value is None:  # a result that nothing reads
            return None
        if isinstance(value, np.ndarray | np.generic):
            value = torch.as_tensor(value)
        if isinstance(meta, torch.Tensor):
            dtype, ndim = held(meta.dtype), meta.ndim
            value = torch.tensor(value, dtype=dtype, device="cpu") if is_number(value) else value
        elif type(meta) in _SYMBOLS and not is_number(value):
            dtype, ndim = _SYMBOLS[type(meta)], 0
        else:
            return value
        if isinstance(value, torch.Tensor):
            value = value.to(dtype)
            return value.reshape([1] * ndim) if value.ndim != ndim and value.numel() == 1 else value
        if rank(value) != ndim and all(size == 1 for size in value.shape):
            value = self.reshape(value, [1] * ndim)
        return self.tensor(value, dtype)

    def result(self, value: Any, meta: Any) -> Any:
        """A converter's result in the form that others expect, cast to the dtype of ``meta``."""
        if isinstance(value, tuple | list) and isinstance(meta, tuple | list):
            return [self.result(*pair) for pair in zip(value, meta)]
        if value is not None and isinstance(meta, torch.Tensor):
            return self.tensor(value, meta.dtype)
        if isinstance(value, trt.ITensor) and type(meta) in _SYMBOLS:
            is_small = dtype_of(value) == torch.int64 and not _may_be_huge(meta, self.node)
            narrow = torch.int32 if is_small else None
            return self.reshape(self.tensor(value, narrow), [1])  # as Torch-TensorRT holds a size
        return value

    # Shapes

    def shape(self, x: Value) -> list[Size]:
        if is_number(x):
            return []
        sizes = list(x.shape)
        whole = self.out(self.trt.add_shape(x)) if -1 in sizes else None
        return [self.gather(whole, dim, 0) if size == -1 else size for dim, size in enumerate(sizes)]

    def size(self, x: Value, dim: int) -> Size:
        dim %= rank(x)
        return x.shape[dim] if x.shape[dim] != -1 else self.gather(self.out(self.trt.add_shape(x)), dim, 0)

    def product(self, sizes: Sequence[Size]) -> Size:
        return functools.reduce(self.mul, sizes) if sizes else 1

    def vector(self, sizes: Sequence[Size]) -> Value:
        """``sizes`` as one int64 tensor, which is how layers take a dynamic shape."""
        if all(map(is_number, sizes)):
            return self.tensor(torch.tensor(list(sizes), dtype=torch.int64, device="cpu"))
        return self.concat([self.with_rank(self.tensor(size, torch.int64), 1) for size in sizes], 0)

    def reshape(self, x: Value, sizes: Sequence[Size]) -> Value:
        """One of ``sizes`` may be -1."""
        layer = self.trt.add_shuffle(self.tensor(x))
        layer.zero_is_placeholder = False
        result = self.out(layer)
        if all(map(is_number, sizes)):
            layer.reshape_dims = list(sizes)
        else:
            layer.set_input(1, self.vector(sizes))
        return result

    def with_rank(self, x: Value, ndim: int) -> Value:
        """``x`` with leading dimensions of size 1, up to ``ndim`` in all."""
        if isinstance(x, torch.Tensor):
            return self.tensor(x.reshape([1] * (ndim - x.ndim) + list(x.shape)))
        return self.tensor(x) if rank(x) >= ndim else self.reshape(x, [1] * (ndim - rank(x)) + self.shape(x))

    def along(self, vector: Value, dim: int, ndim: int) -> Value:
        """``vector`` laid along ``dim`` of a tensor of rank ``ndim``, for broadcasting."""
        return self.reshape(vector, [self.size(vector, 0) if at == dim % ndim else 1 for at in range(ndim)])

    def unsqueeze(self, x: Value, dim: int) -> Value:
        sizes = self.shape(x)
        sizes.insert(dim % (len(sizes) + 1), 1)
        return self.reshape(x, sizes)

    def squeeze(self, x: Value, dim: int) -> Value:
        sizes = self.shape(x)
        del sizes[dim]
        return self.reshape(x, sizes)

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == list(range(rank(x))):
            return self.tensor(x)
        layer = self.trt.add_shuffle(self.tensor(x))
        layer.first_transpose = list(order)
        return self.out(layer)

    def window(
        self,
        x: Value,
        starts: Sequence[Size],
        sizes: Sequence[Size],
        steps: Sequence[Size],
        mode: str = "STRICT_BOUNDS",
        fill: Value = None,
    ) -> Value:
        """The slice layer. ``mode`` names the ``trt.SampleMode`` for reads outside ``x``."""
        parts = [list(starts), list(sizes), list(steps)]
        inputs = {i: self.vector(part) for i, part in enumerate(parts, 1) if not all(map(is_number, part))}
        if fill is not None:
            inputs[4] = self.tensor(fill, dtype_of(x))
        static = [[n if is_number(n) else 1 for n in part] for part in parts]
        layer = self.trt.add_slice(self.tensor(x), *static)
        layer.mode = getattr(trt.SampleMode, mode)
        for index, tensor in inputs.items():
            layer.set_input(index, tensor)
        return self.out(layer)

    def narrow(self, x: Value, dim: int, start: Size, length: Size, step: Size = 1) -> Value:
        """``length`` entries along ``dim``, which must all lie inside ``x``."""
        starts, sizes, steps = [0] * rank(x), self.shape(x), [1] * rank(x)
        starts[dim], sizes[dim], steps[dim] = start, length, step
        return self.window(x, starts, sizes, steps)

    def expand(self, x: Value, sizes: Sequence[Size]) -> Value:
        x = self.with_rank(x, len(sizes))
        if all(map(is_number, sizes)) and list(x.shape) == list(sizes):
            return x
        steps = [self.minimum(self.maximum(self.sub(size, 1), 0), 1) for size in self.shape(x)]
        return self.window(x, [0] * len(sizes), sizes, steps)

    def full(self, sizes: Sequence[Size], value: Value, dtype: torch.dtype) -> Value:
        return self.expand(self.tensor(value, dtype), sizes)

    def arange(self, count: Size) -> Value:
        """0 to ``count - 1``, in int64."""
        if is_number(count):
            return self.tensor(torch.arange(count, device="cpu"))
        inputs = [self.vector([count]), self.tensor(0), self.vector([1])]
        layer = self.trt.add_fill((1,), trt.FillOperation.LINSPACE, trt.DataType.INT64)
        for index, tensor in enumerate(inputs):
            layer.set_input(index, tensor)
        return self.out(layer)

    def concat(self, parts: Sequence[Value], dim: int) -> Value:
        dtype = promoted(*parts)
        tensors = [self.tensor(part, dtype) for part in parts]
        if len(tensors) == 1:
            return tensors[0]
        layer = self.trt.add_concatenation(tensors)
        layer.axis = dim % rank(tensors[0])
        return self.out(layer)

    def gather(self, x: Value, index: Value, dim: int) -> Value:
        """``index``'s dimensions take the place of ``dim``. No index may be negative."""
        return self.out(self.trt.add_gather(self.tensor(x), self.tensor(index), dim % rank(x)))

    # Arithmetic

    def aligned(self, values: Sequence[Value], dtype: torch.dtype, ndim: int = 0) -> list[Value]:
        """``values`` in one dtype and one rank, at least ``ndim``. Layers broadcast the rest."""
        ndim = max(ndim, *map(rank, values))
        found = []
        for value in values:
            if is_number(value):
                value = torch.tensor(
                    value, dtype=torch.float64 if type(value) is float else None, device="cpu"
                )
            value = value.to(held(dtype)) if isinstance(value, torch.Tensor) else self.tensor(value, dtype)
            found.append(self.with_rank(value, ndim))
        return found

    def binary(self, operation: str, a: Value, b: Value, dtype: torch.dtype | None = None) -> Value:
        """A ``trt.ElementWiseOperation``, computed in ``dtype`` or else in torch's promoted type."""
        a, b = self.aligned([a, b], dtype or promoted(a, b))
        return self.out(self.trt.add_elementwise(a, b, getattr(trt.ElementWiseOperation, operation)))

    add = _elementwise("SUM", operator.add)
    sub = _elementwise("SUB", operator.sub)
    mul = _elementwise("PROD", operator.mul)
    floor_div = _elementwise("FLOOR_DIV", operator.floordiv)
    minimum = _elementwise("MIN", min)
    maximum = _elementwise("MAX", max)
    less = _elementwise("LESS", operator.lt)
    greater = _elementwise("GREATER", operator.gt)
    equal = _elementwise("EQUAL", operator.eq)
    both = _elementwise("AND", operator.and_)
    either = _elementwise("OR", operator.or_)

    def div(self, a: Value, b: Value) -> Value:
        """True division: integers give float32."""
        if is_number(a) and is_number(b):
            return a / b
        dtype = promoted(a, b)
        return self.binary("DIV", a, b, dtype if dtype.is_floating_point else torch.float32)

    def unary(self, operation: str, x: Value) -> Value:
        """A ``trt.UnaryOperation``."""
        return self.out(self.trt.add_unary(self.tensor(x), getattr(trt.UnaryOperation, operation)))

    def activation(self, kind: str, x: Value) -> Value:
        """A ``trt.ActivationType``."""
        return self.out(self.trt.add_activation(self.tensor(x), getattr(trt.ActivationType, kind)))

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        if isinstance(condition, bool):
            return a if condition else b
        a, b = self.aligned([a, b], promoted(a, b), rank(condition))
        return self.out(self.trt.add_select(*self.aligned([condition], torch.bool, rank(a)), a, b))

    def reduce(self, operation: str, x: Value, dims: Sequence[int], keep: bool = False) -> Value:
        """A ``trt.ReduceOperation``. With no ``dims``, nothing is reduced."""
        if not dims or not rank(x):
            return self.tensor(x)
        axes = sum({1 << dim % rank(x) for dim in dims})
        return self.out(
            self.trt.add_reduce(self.tensor(x), getattr(trt.ReduceOperation, operation), axes, keep)
        )

    def matmul(self, a: Value, b: Value, transpose_b: bool = False) -> Value:
        """For ranks of 2 or more."""
        a, b = self.aligned([a, b], promoted(a, b))
        plain, transposed = trt.MatrixOperation.NONE, trt.MatrixOperation.TRANSPOSE
        return self.out(self.trt.add_matrix_multiply(a, plain, b, transposed if transpose_b else plain))


def _may_be_huge(size: Any, node: fx.Node) -> bool:
    """A number with no bound may be, unless a call reads it as a shape or a position."""
    ends = (*private.bounds(size), private.hint(size)) if isinstance(size, torch.SymInt) else (size,)
    readers = (traits_of(user.target) for user in node.users)
    if None in ends[:2] and all(traits.pointwise or traits.arithmetic for traits in readers):
        return True
    return any(end is not None and abs(end) >= 2**31 for end in ends)


_SYMBOLS: dict[Any, torch.dtype] = {
    **dict.fromkeys((torch.SymInt, int), torch.int64),
    **dict.fromkeys((torch.SymFloat, float), torch.float32),
    **dict.fromkeys((torch.SymBool, bool), torch.bool),
}
