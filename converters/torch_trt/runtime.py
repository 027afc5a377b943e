"""The private parts of Torch-TensorRT's profiles and runtime. Importing this imports Torch-TensorRT."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from trtsplit.converters.torch_trt import internals

_KEYS = ("min_shape", "opt_shape", "max_shape")


def input_spec(dtype: torch.dtype, whole: Sequence[Any], profiles: Sequence[Any], is_integer: bool) -> Any:
    """An ``Input``. ``whole`` and each of ``profiles`` are a least, an optimal and a greatest shape."""
    # Without a tensor, Input would fill one from the global generator.
    common = {"dtype": dtype, "is_shape_tensor": is_integer, "torch_tensor": torch.empty(0)}
    if not is_integer and whole[0] == whole[2]:
        return internals.torch_tensorrt.Input(shape=whole[1], **common)
    # Its constructor warns of a size of 0, or refuses it, though TensorRT takes one.
    spec = internals.torch_tensorrt.Input(**dict.fromkeys(_KEYS, (1,) * len(whole[1])), **common)
    spec.shape = dict(zip(_KEYS, whole))
    if len(profiles) > 1:
        spec.profiles = [dict(zip(_KEYS, shapes)) for shapes in profiles]
    return spec


def aliases_of(interpreter: Any) -> tuple[tuple[int, int], ...]:
    """Each output binding that the network writes into an input binding, with that input, as numbers."""
    return tuple(
        (interpreter._output_names.index(output), interpreter._input_names.index(source))
        for output, (source, _) in interpreter._aliased_io.items()
    )


def aliased_io(aliases: Sequence[Sequence[int]]) -> dict[str, tuple[str, str]]:
    """The result of ``aliases_of``, as the runtime module takes it."""
    return {f"output{output}": (f"input{source}", "kv_cache_update") for output, source in aliases}
