"""Sends a nested state dict to another rank, straight into existing tensors.

The two ends take turns, and either can answer with a refusal, which raises on both:

1. the sender's manifest;
2. the receiver's list of tensors whose destinations share memory, usually empty;
3. those tensors, into scratch space, and the receiver's word that they agree;
4. the other tensors, and the receiver's word that they are written.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trtsplit.distributed.ranks import PeerError
from trtsplit.distributed.sharding.rank_module import RankModule, tensors_of
from trtsplit.distributed.transport import overlap
from trtsplit.distributed.transport.description import (
    Manifest,
    abridge,
    describe,
    match,
    name_of,
    with_scalars,
)
from trtsplit.distributed.transport.wire import Link, LinkError
from trtsplit.errors import ModelError, summary
from trtsplit.runtime.weight_watch import note_written


def send_weights(
    state_dict: Any,
    dst: int,
    group: dist.ProcessGroup | None = None,
    *,
    timeout: float | timedelta | None = None,
) -> None:
    """Send ``state_dict`` to the global rank ``dst``, and return once it is written there.

    It may nest dicts, lists and tuples of tensors, numbers, strings and None. ``timeout`` is the
    longest wait for any one message, in seconds; the default is the group's.
    """
    link, started = Link(dst, group, timeout), False
    try:
        with _refusing(link):
            manifest, tensors = describe(state_dict)
            text = manifest.encode()
        link.send_text(True, text)
        first = json.loads(_answer(link, dst))
        with torch.inference_mode():
            if first:
                link.send(manifest, tensors, first)
                _answer(link, dst)
            started = True
            link.send(manifest, tensors, _others(manifest, first))
        _answer(link, dst)
    except LinkError as error:
        state = "may be partly written" if started else "was not written"
        raise PeerError(f"{_lost(link, dst, error)} The destination {state}.", started) from error


def recv_weights(
    src: int,
    group: dist.ProcessGroup | None = None,
    into: Any = None,
    *,
    timeout: float | timedelta | None = None,
) -> Any:
    """Receive a state dict from the global rank ``src``, and return it.

    With ``into``, its tensors are written in place, after all keys, shapes and dtypes are checked.
    Without, new tensors are made on the device that the group's backend uses.
    """
    link = Link(src, group, timeout)
    try:
        return _receive(link, src, into)
    except LinkError as error:
        state = "The destination was not written."
        if link.written:
            state = (
                f"The destination {'is' if link.landed else 'may be'} partly written, in up to "
                f"{link.written} tensors. Receive it again before using it."
            )
        raise PeerError(f"{_lost(link, src, error)} {state}", link.written > 0) from error


def _receive(link: Link, src: int, into: Any) -> Any:
    in_place = into is not None
    # Look the destination over while the sender describes its side, but let it speak first.
    problem = None
    try:
        if in_place:
            own, tensors = describe(into)
            own_text = own.encode()
            if expanded := [
                i for i, t in enumerate(tensors) if not t.is_contiguous() and overlap.is_expanded(t)
            ]:
                path = name_of(own.paths()[expanded[0]])
                raise ModelError(f"{path} is an expanded view, whose elements share memory. Clone it.")
    except ModelError as error:
        problem = error
    text = _answer(link, src)
    with _refusing(link):
        if problem:
            raise problem
        if in_place and text == own_text:
            sent, copies = own, {}
        elif in_place:
            sent = Manifest.decode(text)
            numbers = match(sent, own)
            tensors = [tensors[number] for number in numbers]
            same = [own.ties.get(number, number) for number in numbers]
            copies = {i: j for i, j in sent.ties.items() if same[i] != same[j]}
        else:
            sent, copies, tensors = Manifest.decode(text), {}, []
            for number, kind in enumerate(sent.order):
                tensors.append(tensors[sent.ties[number]] if number in sent.ties else _new(sent, kind, link))
        clusters = overlap.clusters(tensors, [*_others(sent, []), *copies]) if in_place else []
        first = sorted({sent.ties.get(number, number) for cluster in clusters for number in cluster})
        values = {number: _new(sent, sent.order[number], link) for number in first}
    link.send_text(True, json.dumps(first).encode())

    with torch.inference_mode():  # which lets parameters and inference tensors be written
        if first:
            link.recv(sent, values, first, theirs=False)
            values.update({i: values[j] for i, j in copies.items() if j in values})
            with _refusing(link):
                for cluster in clusters:
                    if (loser := overlap.conflict(tensors, cluster, values)) is not None:
                        paths = sent.paths()
                        others = abridge([name_of(paths[other]) for other in cluster if other != loser])
                        raise ModelError(
                            f"{name_of(paths[loser])} shares memory with {others} in the destination, but "
                            "was sent with different values."
                        )
            link.send_text(True)
        link.recv(sent, tensors, _others(sent, first), theirs=in_place)
        values.update({i: tensors[j] for i, j in copies.items() if i not in values})
        # A tied name may have a version counter of its own, as one made from .data does.
        link.mark([tensors[number] for number in (*values, *sent.ties)] if in_place else [])
        for number, value in values.items():
            tensors[number].copy_(value)
    with contextlib.suppress(LinkError):  # all has arrived, whatever became of the sender
        link.send_text(True)
    if not in_place:
        return sent.build(tensors)
    return into if sent is own else with_scalars(into, sent.build(tensors))


def _new(manifest: Manifest, kind: int, link: Link) -> Tensor:
    dtype, shape = manifest.kinds[kind]
    return torch.empty(shape, dtype=dtype, device=link.device)


def _others(manifest: Manifest, first: list[int]) -> list[int]:
    """The tensors that go in the last step."""
    skipped = {*first, *manifest.ties}
    return [number for number in range(len(manifest.order)) if number not in skipped]


@contextlib.contextmanager
def _refusing(link: Link) -> Iterator[None]:
    """Pass an error on to the peer, which would otherwise wait."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(LinkError):
            link.send_text(False, (str(error) if isinstance(error, ModelError) else summary(error)).encode())
        raise


def _answer(link: Link, peer: int) -> bytes:
    good, text = link.recv_text()
    if not good:
        raise ModelError(f"Rank {peer} refused, and nothing was written. {text.decode(errors='replace')}")
    return text


def _lost(link: Link, peer: int, error: LinkError) -> str:
    seconds = link.timeout.total_seconds()
    return f"Rank {peer} died or timed out after {seconds:g} s ({summary(error.__cause__ or error, 200)})."


def scatter_weights(module: RankModule, checkpoint: Mapping[str, Tensor] | None) -> None:
    """Fill every rank's expanded ``module`` with its shard of a whole checkpoint. All ranks must call it.

    A rank that passes None gets its shard from the first rank that passes a checkpoint. Weights on the
    meta device are given storage. If a checkpoint doesn't fit, all ranks raise and nothing is written.
    """
    if not isinstance(module, RankModule):
        raise ModelError(
            f"scatter_weights takes the module that expand returned, not a {type(module).__name__}."
        )
    state, ranks = module._trtsplit, module._trtsplit_ranks
    wholes, problems = ({}, []) if checkpoint is None else _read_checkpoint(module, checkpoint)
    answers = ranks.exchange(
        "scatter", [checkpoint is not None, abridge(problems), list(wholes), state.digest]
    )
    for rank, (_, problem, _, digest) in answers.items():
        if problem:
            raise ModelError(f"Rank {rank}'s checkpoint doesn't fit, and nothing was written: {problem}.")
        if digest != state.digest:
            raise ModelError(f"Ranks {ranks.rank} and {rank} expanded different graphs. Nothing was written.")
    source = next((rank for rank, (holds, *_) in answers.items() if holds), None)
    if source is None:
        raise ModelError("No rank passed a checkpoint to scatter_weights.")

    def shard(rank: int) -> dict[str, Tensor]:
        return {name: state.weights[name].part(w.detach(), rank, ranks.size) for name, w in wholes.items()}

    group = ranks.process_group()
    with torch.inference_mode(False):
        targets = tensors_of(module.to_empty(device=state.device) if _has_meta(module) else module)
    if checkpoint is None:
        into = {name: targets[name] for name in answers[source][2]}
        recv_weights(dist.get_global_rank(group, source), group, into)
        return
    note_written([targets[name] for name in wholes])
    with torch.inference_mode():
        for name, part in shard(ranks.rank).items():
            targets[name].copy_(part)
    for rank, (holds, *_) in answers.items():
        if ranks.rank == source and not holds:
            send_weights(shard(rank), dist.get_global_rank(group, rank), group)


def _has_meta(module: RankModule) -> bool:
    return any(tensor.is_meta for tensor in tensors_of(module).values())


def _read_checkpoint(module: RankModule, checkpoint: Any) -> tuple[dict[str, Tensor], list[str]]:
    """The whole value for each of ``module``'s weights that ``checkpoint`` has, and what is wrong."""
    if not isinstance(checkpoint, Mapping):
        return {}, [f"it is a {type(checkpoint).__name__}, not a state dict"]
    weights, targets = module._trtsplit.weights, tensors_of(module)
    wholes: dict[str, Tensor] = {}
    problems = [f"{name!r} isn't in the model" for name in checkpoint if name not in weights]
    for name, weight in weights.items():
        given = [alias for alias in weight.aliases if alias in checkpoint]  # files keep one name of a tie
        if not given:
            if weight.needed:
                buffer = not isinstance(targets[name], torch.nn.Parameter)
                hint = " (state_dict() leaves some buffers out: add named_buffers())" * buffer
                if "lifted_tensor_" in name:
                    hint = (
                        " (forward makes this tensor from a literal, whose values an export on the meta device "
                        "loses: make it a buffer, or for torch.tensor(...), export outside `with torch.device`)"
                    )
                problems.append(f"{name!r} is missing{hint}")
            continue
        value, dtype = checkpoint[given[0]], targets[name].dtype
        if type(value) not in (Tensor, torch.nn.Parameter) or value.is_meta or value.layout != torch.strided:
            problems.append(f"{given[0]!r} isn't a plain tensor with values")
        elif (tuple(value.shape), value.dtype) != (weight.shape, dtype):
            problems.append(
                f"{given[0]!r} is {value.dtype}{list(value.shape)}, not {dtype}{list(weight.shape)}"
            )
        elif name != given[0] and name in checkpoint and not _same(value, checkpoint[name]):
            problems.append(f"{name!r} and {given[0]!r} are tied in the model but differ")
        else:
            wholes[name] = value
    return wholes, problems


def _same(a: Tensor, b: Any) -> bool:
    if not isinstance(b, Tensor) or (a.shape, a.dtype, a.device, a.layout) != (
        b.shape,
        b.dtype,
        b.device,
        b.layout,
    ):
        return False
    return a.is_set_to(b) or bool(((a == b) | ((a != a) & (b != b))).all())
