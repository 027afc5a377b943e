"""How the ranks of a group pool what they know, and check that they will run the same plan.

These messages go through the group's key-value store, not through collectives. So they need no GPU under
NCCL, a timeout can name the ranks that are missing, and the group still works after one.
"""

import contextlib
import dataclasses
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from trtsplit.distributed import torch_private
from trtsplit.errors import ModelError, PlanError, StaleWeightsError, TrtsplitError, summary

_STALE, _REFUSED = 1, 2


class PeerError(TrtsplitError, TimeoutError):
    """Another rank died or didn't answer in time.

    ``partly_written`` is true if tensors in ``recv_weights(into=...)`` may have changed.
    """

    def __init__(self, message: str, partly_written: bool = False) -> None:
        super().__init__(message)
        self.partly_written = partly_written


@dataclasses.dataclass(frozen=True)
class Ranks:
    """One rank's place in a process group. All fields are JSON, so a saved model can hold them."""

    group: str  # the name that the graph's collectives use
    size: int
    rank: int
    graph: str = ""  # a hash of the expanded graph
    weights: str = ""  # a hash of a sample of the whole weights, if this rank cut its own shards

    def share(self, items: list[str]) -> list[str]:
        """The sorted union of every rank's ``items``. All ranks must call it."""
        return sorted({item for theirs in self.exchange("share", items).values() for item in theirs})

    def agree(self, digest: str) -> None:
        """Raise on every rank unless all of them pass the same ``digest``. All ranks must call it."""
        answers = self.exchange("agree", [self.graph, digest, self.weights])
        checks = (
            ("expanded different graphs", "Give each the same model, input shapes and plan"),
            ("have different partitions", "Give each the same settings"),
            (
                "cut their shards from different weights",
                "Load one checkpoint on each, or use scatter_weights",
            ),
        )
        for index, (problem, fix) in enumerate(checks):
            holders = defaultdict(list)
            for rank, answer in answers.items():
                if answer[index]:
                    holders[answer[index]].append(rank)
            if len(holders) > 1:
                sides = "; ".join(f"ranks {ranks} have {value[:12]}" for value, ranks in holders.items())
                raise PlanError(f"The ranks {problem}: {sides}. {fix}.")

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the block raises on any rank, raise on all, since the others would wait in a collective.

        It runs before every call, so it is one small all-reduce, not an exchange through the store.
        """
        try:
            yield
        except Exception as error:
            with contextlib.suppress(TrtsplitError):
                self._pool(_STALE if isinstance(error, StaleWeightsError) else _REFUSED)
            raise
        states = self._pool(0)
        if stale := [rank for rank, state in enumerate(states) if state == _STALE]:
            raise StaleWeightsError(
                f"The weights of ranks {stale} changed after their engines were built. Call .rebuild() on all ranks."
            )
        if refusing := [rank for rank, state in enumerate(states) if state]:
            raise ModelError(f"Ranks {refusing} refused this call, and their errors say why. No rank ran it.")

    def _pool(self, state: int) -> list[int]:
        group = self.process_group()
        if self.size == 1 or dist.get_backend(group) == dist.Backend.FAKE:
            return []
        device = device_of(group)
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return []  # a CUDA graph can't wait for an answer
        states = torch.tensor([state * (rank == self.rank) for rank in range(self.size)], device=device)
        try:
            dist.all_reduce(states, group=group)
        except RuntimeError as error:
            raise PeerError(
                f"Rank {self.rank} lost contact with the other ranks: {summary(error)}"
            ) from error
        return states.tolist()

    def process_group(self) -> dist.ProcessGroup:
        """The live group, if this process has in it the place that the model was expanded for."""
        wanted = f"This model is rank {self.rank} of {self.size} in process group {self.group!r}"
        try:
            group = torch_private.group_named(self.group)
        except RuntimeError:
            raise PlanError(
                f"{wanted}, which doesn't exist here. Start with torchrun, and make the same device mesh "
                "as when the model was expanded."
            ) from None
        if (group.rank(), group.size()) != (self.rank, self.size):
            # The others are about to wait for this rank, so tell them.
            problem = f"{wanted}, but its process is rank {group.rank()} of {group.size()}."
            raise _MisplacedError(problem, group)
        return group

    def exchange(self, topic: str, value: Any) -> dict[int, Any]:
        """Every rank's ``value`` by rank. Under the fake backend there is only this rank's."""
        try:
            group = self.process_group()
        except _MisplacedError as error:
            group, topic, value = error.group, "misplaced", str(error)
        answers = _exchange(group, [topic, value])
        if misplaced := [text for their_topic, text in answers.values() if their_topic == "misplaced"]:
            raise PlanError(" ".join(misplaced) + " Load each rank's own folder.")
        if strays := [rank for rank, (their_topic, _) in answers.items() if their_topic != topic]:
            raise PlanError(
                f"Rank {self.rank} is out of step with ranks {strays}. Every rank must compile, load and "
                "call the same models in the same order."
            )
        return {rank: theirs for rank, (_, theirs) in answers.items()}


def device_of(group: dist.ProcessGroup) -> torch.device:
    """Where the group's messages must be: under NCCL, the GPU that it is bound to, or else the current one."""
    backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
    if backends.get("cuda", "gloo") == "gloo" or not torch.cuda.is_available():
        return torch.device("cpu")
    return group.bound_device_id or torch.device("cuda", torch.cuda.current_device())


def meet(group: dist.ProcessGroup, peer: int, seconds: float) -> bool:
    """Whether the group's rank ``peer`` calls this too in time. If it doesn't, the group still works."""
    rank = group.rank()
    store = dist.PrefixStore(f"trtsplit/meet/{min(rank, peer)}/{max(rank, peer)}", group.get_group_store())
    turn = store.add(f"turns/{rank}", 1)
    store.set(f"{turn}/{rank}", "1")
    if _appear(store, [f"{turn}/{peer}"], seconds):
        store.delete_key(f"{turn}/{peer}")
        return True
    store.delete_key(f"{turn}/{rank}")
    store.add(f"turns/{rank}", -1)
    return False


class _MisplacedError(PlanError):
    def __init__(self, message: str, group: dist.ProcessGroup) -> None:
        super().__init__(message)
        self.group = group


def _exchange(group: dist.ProcessGroup, value: Any) -> dict[int, Any]:
    rank, size = group.rank(), group.size()
    if size == 1 or dist.get_backend(group) == dist.Backend.FAKE:
        return {rank: value}
    store = dist.PrefixStore("trtsplit", group.get_group_store())
    seconds = torch_private.group_timeout(group).total_seconds()
    try:
        turn = store.add(f"turns/{rank}", 1)
        keys = [f"{turn}/said/{peer}" for peer in range(size)]
        store.set(keys[rank], json.dumps(value))
        if not _appear(store, keys, seconds):
            missing = [peer for peer, key in enumerate(keys) if not store.check([key])]
            if missing:
                # Withdraw, so that a latecomer doesn't go on alone and a second try starts in step.
                store.delete_key(keys[rank])
                store.add(f"turns/{rank}", -1)
                raise PeerError(
                    f"Rank {rank} timed out after {seconds:g} s waiting for ranks {missing}. They died, "
                    "skipped this call, or need a longer timeout in init_process_group."
                )
        answers = {peer: json.loads(store.get(key)) for peer, key in enumerate(keys)}
        # Rank 0 may host the store, so it leaves last.
        receipts = [f"{turn}/read/{peer}" for peer in range(1, size)]
        if rank:
            store.set(receipts[rank - 1], "1")
        elif _appear(store, receipts, seconds):
            for key in keys + receipts:
                store.delete_key(key)
    except dist.DistError as error:
        raise PeerError(f"Rank {rank} lost contact with the other ranks: {summary(error)}") from error
    return answers


def _appear(store: dist.Store, keys: list[str], seconds: float) -> bool:
    """Whether all ``keys`` are set in time. It polls, because Store.wait ignores Ctrl-C."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while not store.check(keys):
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return True
