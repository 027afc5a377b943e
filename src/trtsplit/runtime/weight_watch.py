"""Noticing that a weight has changed since engines were built from it."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from trtsplit.common import torch_private as private

_LIVE: weakref.WeakSet[Watch] = weakref.WeakSet()


def note_written(tensors: Iterable[torch.Tensor]) -> None:
    """Report a write by its memory, since ``.data`` and inference tensors show none in a version counter."""
    if _LIVE:
        storages = set(map(private.storage_id, tensors))
        for watch in list(_LIVE):
            watch.note(storages)


class Watch:
    """Sees in-place writes to ``weights``, and tensors or submodules put in their place in ``owners``.

    The first owner is the compiled model. The others keep their own copy of ``state``, which may change.
    """

    def __init__(
        self, weights: Mapping[str, torch.Tensor], state: Collection[str], owners: list[nn.Module]
    ) -> None:
        self._tensors = [
            (name, tensor, private.version_of(tensor), tensor.data_ptr())
            for name, tensor in weights.items()
            if name not in state and not tensor.is_inference() and tensor.layout == torch.strided
        ]
        self._storages = {
            private.storage_id(tensor): name for name, tensor in weights.items() if name not in state
        }
        self._written: str | None = None
        _LIVE.add(self)
        self._held: list[tuple[nn.Module, str, Any]] = []
        slots: dict[tuple[int, str], tuple[str, dict[str, Any], str, Any]] = {}
        for owner in owners:
            for name in weights:
                steps = private.slots(owner, name) if owner is owners[0] or name not in state else []
                for registry, key in steps:
                    slots.setdefault((id(registry), key), (name, registry, key, registry[key]))
                if steps:
                    self._held.append((owner, name, private.fetch(owner, name)))
        self._slots = list(slots.values())

    def note(self, storages: set[int | None]) -> None:
        for storage in storages & self._storages.keys():
            self._written = self._storages[storage]

    def first_change(self) -> str | None:
        if self._written is not None:
            return self._written
        for name, tensor, version, address in self._tensors:
            if private.version_of(tensor) != version or tensor.data_ptr() != address:
                return name
        for name, registry, key, held in self._slots:
            if registry.get(key) is not held:
                return name
        return None

    def replacements(self) -> dict[str, Any]:
        """What now stands under each name whose tensor was replaced; None if nothing does."""
        found: dict[str, Any] = {}
        for owner, name, held in self._held:
            now = private.fetch(owner, name) if private.slots(owner, name) else None
            if now is not held:
                found.setdefault(name, now)
        return found
