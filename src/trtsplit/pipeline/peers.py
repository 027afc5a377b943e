"""Keeps the ranks of a sharded model in step while they compile. For any other model it does nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from trtsplit.errors import BuildError, summary

_FATAL = "fatal:"


class _AlreadyKnown(BuildError):
    """The other ranks know of this error, or can't be reached."""


class Peers:
    def __init__(self, model: Any) -> None:
        #: The ``Ranks`` that ``trtsplit.distributed.expand`` leaves on its result, or None.
        self.link = getattr(model, "_trtsplit_ranks", None)

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Tell the other ranks of an error here, since they are about to wait in ``share``."""
        try:
            yield
        except Exception as error:
            if self.link is not None and not isinstance(error, _AlreadyKnown):
                with contextlib.suppress(Exception):
                    self.link.share([_FATAL + summary(error)])
            raise

    def share(self, items: list[str]) -> list[str]:
        """The union of all ranks' ``items``."""
        if self.link is None:
            return items
        try:
            items = self.link.share(items)
        except Exception as error:
            raise _AlreadyKnown(str(error)) from error
        for item in items:
            if item.startswith(_FATAL):
                raise _AlreadyKnown(f"The compile failed on another rank: {item.removeprefix(_FATAL)}")
        return items

    def agree(self, digest: str) -> None:
        if self.link is not None:
            self.link.agree(digest)
