"""A folder's weights, each as plain bytes in one file of the safetensors format.

The safetensors library needs every tensor dense and on the CPU at once to write, and opens a file by
name to map it. Here a tensor is copied only for as long as it is written, and the file that was checked
is the one that is mapped.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from trtsplit.partitioners.analysis.values import raw_bytes

_ALIGNMENT = 64


def write_weights(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    """The format allows no gaps, so entries of zeros keep each tensor aligned."""
    entries: dict[str, torch.Tensor] = {}
    for key, tensor in tensors.items():
        entries[key] = tensor
        if gap := -tensor.nbytes % _ALIGNMENT:
            entries[f"{key}_padding"] = torch.zeros(gap, dtype=torch.uint8, device="cpu")
    header, end = {}, 0
    for key, tensor in entries.items():
        header[key] = {"dtype": "U8", "shape": [tensor.nbytes], "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in entries.values():
            file.write(raw_bytes(tensor).numpy().data)


class WeightsFile:
    def __init__(self, data: memoryview) -> None:
        start = 8 + int.from_bytes(data[:8], "little")
        self._header, self._body = json.loads(bytes(data[8:start])), data[start:]

    def tensor(self, key: str, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        """On the CPU, in the file's own memory where that is aligned."""
        first, last = self._header[key]["data_offsets"]
        part = self._body[first:last]
        if len(part) != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the weight {key} has {len(part)} bytes, which doesn't fit its shape")
        if not part:
            return torch.empty(shape, dtype=dtype, device="cpu")
        raw = torch.frombuffer(part, dtype=torch.uint8)
        return (raw.clone() if raw.data_ptr() % _ALIGNMENT else raw).view(dtype).view(shape)
