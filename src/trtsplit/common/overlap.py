"""Finding inputs that share memory with one that is written."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch


def first_overlap(inputs: Sequence[Any], written: Collection[int]) -> tuple[int, int] | None:
    """The positions of a written tensor and of another that it certainly overlaps.

    Of a strided view only the first element counts: views of one buffer often interleave without touching.
    """
    spans = sorted(
        (x.get_device(), x.data_ptr(), x.nbytes if x.is_contiguous() else 1, index)
        for index, x in enumerate(inputs if written else ())
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.numel() and not x.is_meta
    )
    reaching: list[tuple[int, int, int]] = []
    for device, start, size, index in spans:
        reaching = [span for span in reaching if span[0] == device and span[1] > start]
        for _, _, other in reaching:
            if index in written or other in written:
                return (other, index) if other in written else (index, other)
        reaching.append((device, start + size, index))
    return None
