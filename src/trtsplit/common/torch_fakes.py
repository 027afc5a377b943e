"""torch's private API for making fake tensors quickly, for the calls that a model repeats."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental.proxy_tensor import get_proxy_mode

LITERALS = frozenset(
    (int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
)
_NEVER_REPEATED = frozenset((torch.Tag.data_dependent_output, torch.Tag.inplace_view))
_IS_PLAIN: dict[int, bool] = {}  # by a tensor's dispatch keys


class Unusual(Exception):
    """A value that is left to torch's own code."""


def size_key(size: Any) -> Any:
    if type(size) is int:
        return size
    if size.node.hint is None or size.node.is_nested_int():
        raise Unusual
    return size.node.expr


def tensor_key(tensor: Any) -> tuple[Any, ...]:
    """Equal for fake tensors that no op can tell apart."""
    if type(tensor) is not FakeTensor or tensor.constant is not None:
        raise Unusual
    keys = torch._C._dispatch_keys(tensor).raw_repr()
    if keys not in _IS_PLAIN:
        _IS_PLAIN[keys] = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not _IS_PLAIN[keys] or tensor.real_tensor is not None or tensor.dispatch_keys is not None:
        raise Unusual
    numbers: Any = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    if tensor._has_symbolic_sizes_strides:
        numbers = tuple(map(size_key, numbers))
    return tensor.fake_mode, tensor.dtype, tensor.fake_device, tensor.requires_grad, keys, numbers


class _Output(NamedTuple):
    same_as: int | None  # the position among the tensor arguments of the one that it is
    view_of: int | None  # or of the one whose memory it is in
    dtype: torch.dtype
    device: torch.device
    extent: Any  # how many elements its memory holds
    layout: tuple[Any, Any, Any]  # sizes, strides and offset


class Fakes:
    """Remembers what each distinct ATen call gave. torch's own cache does too, but a hit costs far more."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[type | None, list[_Output]] | None] = {}
        self._ops: dict[Any, bool] = {}
        self._fields: dict[Any, dict[str, Any]] = {}

    def dispatch(self, usual: Any, mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Stands in for ``usual``, which is torch's way through its own cache."""
        if op not in self._ops:
            self._ops[op] = _is_repeatable(op)
        tensors: list[FakeTensor] = []
        try:
            if not self._ops[op] or mode.shape_env is None:
                raise Unusual
            arguments = _key((args, tuple(kwargs.items())), tensors)
        except Unusual:
            arguments = None
        if arguments is None:
            return usual(mode, op, types, args, kwargs)
        # A size is known to the tracer that first saw it, and may since have been found to be fixed.
        sizes = get_proxy_mode(), len(mode.shape_env.replacements)  # type: ignore[union-attr]
        key = op, arguments, mode, sizes, torch.get_default_dtype(), torch.is_inference_mode_enabled()
        known = self._known.get(key, ())
        if known is None:
            return usual(mode, op, types, args, kwargs)
        if known:
            made = self._make(mode, known[1], tensors)
            return made[0] if known[0] is None else known[0](made)
        result = mode._dispatch_impl(op, types, args, kwargs)
        self._known[key] = self._described(mode, result, tensors)
        return result

    def detached(self, tensor: FakeTensor) -> FakeTensor:
        with torch._C._DisablePythonDispatcher(), in_kernel_invocation_manager(tensor.fake_mode):
            meta = torch.ops.aten.detach.default(tensor)
        return self._wrap(tensor.fake_mode, meta, tensor.fake_device)

    def _described(self, mode: FakeTensorMode, result: Any, tensors: list[FakeTensor]) -> Any:
        kind = type(result) if type(result) in (tuple, list) else None
        results, outputs = result if kind else [result], []
        try:
            keys = list(map(tensor_key, results))
        except Unusual:
            return None
        memories = [tensor.untyped_storage()._cdata for tensor in tensors]
        for tensor in results:
            storage = tensor.untyped_storage()
            same = next((i for i, other in enumerate(tensors) if other is tensor), None)
            if memories.count(storage._cdata) > 1:  # this call doesn't show which of them it aliases
                return None
            base = memories.index(storage._cdata) if storage._cdata in memories else None
            memories.append(storage._cdata if base is None else 0)
            if base is not None and (base >= len(tensors) or tensors[base].dtype != tensor.dtype):
                return None
            extent = storage.nbytes() // tensor.dtype.itemsize if base is None else None
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            outputs.append(_Output(same, base, tensor.dtype, tensor.fake_device, extent, layout))
        return (kind, outputs) if list(map(tensor_key, self._make(mode, outputs, tensors))) == keys else None

    def _make(
        self, mode: FakeTensorMode, outputs: list[_Output], tensors: list[FakeTensor]
    ) -> list[FakeTensor]:
        metas: list[Any] = []
        with torch._C._DisablePythonDispatcher(), in_kernel_invocation_manager(mode):
            for same, base, dtype, _, extent, layout in outputs:
                memory = torch.empty(extent, dtype=dtype, device="meta") if base is None else tensors[base]
                metas.append(memory.as_strided(*layout) if same is None else None)
        return [
            self._wrap(mode, meta, output.device) if output.same_as is None else tensors[output.same_as]
            for meta, output in zip(metas, outputs)
        ]

    def _wrap(self, mode: FakeTensorMode, meta: torch.Tensor, device: torch.device) -> FakeTensor:
        """``FakeTensor(mode, meta, device)``, without checking again what was checked for the first one."""
        fields = self._fields.get((mode, device))
        if fields is None:
            fake = FakeTensor(mode, meta, device)
            self._fields[mode, device] = dict(vars(fake))
            return fake
        make: Any = torch.Tensor._make_subclass
        fake = make(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device)
        if mode._allow_unsafe_data_ptr_access:
            torch._C._set_warn_deprecated_on_mutable_data_ptr(fake)
        else:
            torch._C._set_throw_on_mutable_data_ptr(fake)
        vars(fake).update(fields)
        return fake


def _is_repeatable(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or _NEVER_REPEATED & {*op.tags}:
        return False
    # An op with out= may resize it, and one that lifts a real tensor remembers its value.
    return "lift" not in op.name() and not any(argument.is_out for argument in op._schema.arguments)


def _key(values: Any, tensors: list[FakeTensor]) -> tuple[Any, ...]:
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in LITERALS:
            key += kind, value
        elif kind is FakeTensor:
            tensors.append(value)
            key.append(tensor_key(value))
        elif kind is float:
            key.append(value.hex())
        elif kind is torch.SymInt:
            key += kind, size_key(value)
        elif isinstance(value, tuple | list):
            key += list, _key(value, tensors)
        else:
            raise Unusual
    return tuple(key)
