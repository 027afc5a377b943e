"""Moves lists of tensors between two ranks, as their elements in row-major order.

Both ends cut the list into the same messages from the shapes and dtypes alone, so strides and devices
may differ. Small tensors share a message, and large ones go in pieces to bound any staging copy.
"""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version

from trtsplit.distributed import torch_private
from trtsplit.distributed.ranks import device_of, meet
from trtsplit.distributed.transport.description import MAX_BYTES, Manifest
from trtsplit.errors import ModelError, SettingsError
from trtsplit.runtime.weight_watch import note_written

SMALL_BYTES = 64 << 10  # below this, a copy costs less than a message
MESSAGE_BYTES = 4 << 20
MESSAGE_TENSORS = 512  # so that one end unpacks while the other packs
IN_FLIGHT = 256
STAGED_IN_FLIGHT = 8  # a message that needs a buffer of its own waits for a shorter queue
_BEFORE_WATCHDOG = 0.8
_TAG = 0x7472  # keeps these messages apart from the caller's own on gloo
_MAGIC = int.from_bytes(b"trtspl\x00\x01", "big")


class LinkError(Exception):
    """The backend gave up on the peer."""


class Link:
    """The connection to the global rank ``peer``."""

    def __init__(self, peer: int, group: dist.ProcessGroup | None, timeout: float | timedelta | None) -> None:
        if not dist.is_initialized():
            raise SettingsError("There is no process group. Call torch.distributed.init_process_group first.")
        self.group = cast(dist.ProcessGroup, dist.group.WORLD if group is None else group)
        members = dist.get_process_group_ranks(self.group) if dist.get_rank(self.group) >= 0 else []
        if type(peer) is not int or peer not in members or peer == dist.get_rank():
            raise SettingsError(
                f"Rank {dist.get_rank()} can't exchange weights with {peer!r}: that must be another global "
                f"rank of a group that both are in, and this group has {members}."
            )
        if dist.get_backend(self.group) == dist.Backend.FAKE:
            raise SettingsError("The fake backend can't move weights.")
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds is not None and not (isinstance(seconds, int | float) and 0.001 <= seconds <= 1e9):
            raise SettingsError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        limit = torch_private.group_timeout(self.group)
        self.timeout = limit if seconds is None else timedelta(seconds=seconds)
        self.peer = members.index(peer)
        self.device = device_of(self.group)
        # NCCL's watchdog ends the process when a message outlasts the group's timeout, so give up sooner.
        self.watched = self.device.type == "cuda"
        if self.watched:
            self.timeout = min(self.timeout, limit * _BEFORE_WATCHDOG)
        self._met = False
        self.written = 0  # how many tensors of the caller's have been opened to the peer
        self.landed = False  # whether any data is known to have reached them
        self._pending: deque[tuple[Any, Tensor, Callable[[], Any] | None]] = deque()

    # ---- Messages

    def _make_room(self, limit: int) -> None:
        while len(self._pending) >= limit:
            self._wait()

    def _buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._make_room(STAGED_IN_FLIGHT)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _post(self, call: Any, data: Tensor, then: Callable[[], Any] | None = None) -> None:
        self._make_room(IN_FLIGHT)
        with _peer_errors():
            if self.watched and not self._met:  # NCCL's first message blocks for good if nobody answers
                self._met = meet(self.group, self.peer, self.timeout.total_seconds())
                if not self._met:
                    raise LinkError("it never joined the transfer")
            self._pending.append((call([data.view(-1).view(torch.uint8)], self.peer, _TAG), data, then))

    def _wait(self) -> None:
        work, _, then = self._pending.popleft()
        with _peer_errors():
            if self.watched and not completes(work, self.timeout.total_seconds()):
                self.group.abort()
                raise LinkError("a message didn't arrive")
            if not work.wait(self.timeout):
                raise LinkError("the transfer was aborted")
        if then:
            then()
        self.landed = self.written > 0

    def _drain(self) -> None:
        self._make_room(1)

    def send_text(self, good: bool, text: bytes = b"") -> None:
        self._post(self.group.send, torch.tensor([_MAGIC, good, len(text)], device=self.device))
        if text:
            self._post(self.group.send, torch.frombuffer(bytearray(text), dtype=torch.uint8).to(self.device))
        self._drain()

    def recv_text(self) -> tuple[bool, bytes]:
        header = torch.zeros(3, dtype=torch.int64, device=self.device)
        self._post(self.group.recv, header)
        self._drain()
        magic, good, length = header.tolist()
        if magic != _MAGIC or not 0 <= length <= MAX_BYTES:
            raise ModelError("The peer's message isn't from this version of send_weights or recv_weights.")
        text = torch.empty(length, dtype=torch.uint8, device=self.device)
        if length:
            self._post(self.group.recv, text)
            self._drain()
        return bool(good), text.cpu().numpy().tobytes()

    # ---- Tensors

    def send(self, manifest: Manifest, tensors: Sequence[Tensor], numbers: Sequence[int]) -> None:
        for batch in _batches(manifest, numbers):
            members = [tensors[number] for number in batch]
            if len(members) > 1:
                self._post(self.group.send, self._dense(self._packed(members)))
            else:
                for piece in _pieces(members[0]):
                    self._post(self.group.send, self._dense(piece))
        self._drain()

    def recv(self, manifest: Manifest, tensors: Any, numbers: Sequence[int], theirs: bool) -> None:
        """Fill ``tensors``. If they are the caller's (``theirs``), each is marked before it can change."""
        for batch in _batches(manifest, numbers):
            members = [tensors[number] for number in batch]
            if len(members) > 1:
                size = sum(map(Tensor.numel, members))
                packed = self._buffer([size], members[0].dtype)
                self._post(self.group.recv, packed, partial(self._unpack, packed, members, theirs))
                continue
            if theirs:
                self.mark(members)
            for piece in _pieces(members[0]):
                if self._is_dense(piece):
                    self._post(self.group.recv, piece)
                else:
                    staged = self._buffer(piece.shape, piece.dtype)
                    self._post(self.group.recv, staged, partial(piece.copy_, staged))
        self._drain()

    def mark(self, tensors: Sequence[Tensor]) -> None:
        """Note that ``tensors`` change. The backend writes behind autograd's back, so tell it too."""
        increment_version(tensors)
        note_written(tensors)
        self.written += len(tensors)

    def _is_dense(self, tensor: Tensor) -> bool:
        plain = tensor.device == self.device and not tensor.is_conj() and not tensor.is_neg()
        return (
            plain
            and tensor.is_contiguous()
            and (tensor.numel() > 1 or not any(s != 1 for s in tensor.stride()))
        )

    def _dense(self, tensor: Tensor) -> Tensor:
        if self._is_dense(tensor):
            return tensor
        return self._buffer(tensor.shape, tensor.dtype).copy_(tensor)

    def _packed(self, tensors: list[Tensor]) -> Tensor:
        self._make_room(STAGED_IN_FLIGHT)
        try:
            return torch_private.concatenate_flat(tensors)
        except RuntimeError:  # they are on several devices, or cat doesn't know the dtype
            return torch.cat([self._dense(tensor).view(-1).view(torch.uint8) for tensor in tensors])

    def _unpack(self, packed: Tensor, tensors: list[Tensor], theirs: bool) -> None:
        if theirs:
            self.mark(tensors)
        torch_private.copy_from_flat(tensors, packed)


def completes(work: Any, seconds: float) -> bool:
    """Whether ``work`` ends in time. Unlike a ``wait`` that times out, asking doesn't alarm NCCL's watchdog."""
    start = time.monotonic()
    while not work.is_completed():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(waited / 8, 0.05))
    return True


@contextlib.contextmanager
def _peer_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LinkError(str(error)) from error


def _batches(manifest: Manifest, numbers: Sequence[int]) -> Iterator[list[int]]:
    """``numbers`` in lists: a large tensor alone, small ones of one dtype together, empty ones never."""
    sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in manifest.kinds]
    open_lists: dict[torch.dtype, list[int]] = {dtype: [] for dtype, _ in manifest.kinds}
    totals = dict.fromkeys(open_lists, 0)
    for number in numbers:
        kind = manifest.order[number]
        size, dtype = sizes[kind], manifest.kinds[kind][0]
        if size >= SMALL_BYTES:
            yield [number]
        elif size:
            open_lists[dtype].append(number)
            totals[dtype] += size
            if totals[dtype] >= MESSAGE_BYTES or len(open_lists[dtype]) == MESSAGE_TENSORS:
                yield open_lists[dtype]
                open_lists[dtype], totals[dtype] = [], 0
    yield from filter(None, open_lists.values())


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover ``tensor`` in row-major order, each no larger than a message."""
    if tensor.nbytes <= MESSAGE_BYTES:
        yield tensor
    elif rows := MESSAGE_BYTES // (tensor.nbytes // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _pieces(row)
