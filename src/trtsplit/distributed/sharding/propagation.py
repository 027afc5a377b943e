"""Chooses how each distinct call is sharded, once. The choice is the same on every rank."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Placement
from torch.fx.node import map_aggregate

from trtsplit.common import torch_private
from trtsplit.common.torch_sandbox import TorchDispatchMode
from trtsplit.distributed.sharding import rules
from trtsplit.distributed.sharding.rules import REPLICATE, Call, Operand, Strategy
from trtsplit.distributed.torch_private import shard, split_of


class Choice(NamedTuple):
    strategy: Strategy
    gathered: str = ""  # why a sharded operand has to be made whole, if it does


class Propagator:
    """A memo of choices for a mesh of ``ranks``."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.choices: dict[Call, Choice] = {}

    def choose(self, call: Call) -> Choice:
        """The strategy with the least traffic; among equals, the fewest moves, then the first."""
        choice = self.choices.get(call)
        if choice is None:
            choice = self.choices[call] = self._choose(call)
        return choice

    def _choose(self, call: Call) -> Choice:
        whole = Strategy((REPLICATE,) * len(call.operands), (REPLICATE,) * len(call.results))
        if all(operand.placement == REPLICATE for operand in call.operands):
            return Choice(whole)
        sharded = any(split_of(operand.placement) for operand in call.operands)
        own_rule = rules.OWN_RULES.get(call.op)
        offered: list[Strategy] | None = []
        if own_rule:
            offered = list(own_rule(call, self.ranks))
        elif sharded:
            offered = rules.dtensor_strategies(call)
            if offered is None:
                offered = self._through_decomposition(call)
        options = [whole, *rules.partial_strategies(call), *(offered or ())]
        for option in sorted(options, key=lambda option: _rank(call, option)):
            if option is whole:
                break
            if self._allowed(call, option) and (own_rule or self._runs_locally(call, option)):
                return Choice(option)
        if not sharded:
            return Choice(whole)
        return Choice(whole, "has no sharding rule" if offered is None else "can't keep its operands sharded")

    def _allowed(self, call: Call, strategy: Strategy) -> bool:
        kept = False
        for operand, wanted in zip(call.operands, strategy.inputs):
            if wanted == operand.placement:
                kept = kept or wanted != REPLICATE
            elif not rules.fits(operand, wanted, self.ranks):
                return False
            elif wanted.is_partial() and not (
                operand.placement == REPLICATE and operand.dtype.is_floating_point
            ):
                return False  # only a whole bias becomes a sum, by division
        return kept and all(
            result is None
            or (rules.fits(result, p, self.ranks) and not (p.is_partial() and result.dtype == torch.bool))
            for result, p in zip(call.results, strategy.outputs)
        )

    def _runs_locally(self, call: Call, strategy: Strategy) -> bool:
        """Whether the op, with its other arguments unchanged, gives each rank the right shapes."""
        wanted = iter(strategy.inputs)
        args, kwargs = call.arguments(lambda o: _meta(self._local_shape(o, next(wanted)), o.dtype))
        try:
            results = _results(call.op(*args, **kwargs))
        except Exception:  # an argument holds a whole size, or there is no meta kernel
            return False
        return len(results) == len(call.results) and all(
            whole is None or tuple(local.shape) == self._local_shape(whole, placement)
            for local, whole, placement in zip(results, call.results, strategy.outputs)
        )

    def _local_shape(self, operand: Operand, placement: Placement) -> tuple[int, ...]:
        split = split_of(placement)
        return tuple(
            size // self.ranks if split and split[0] == dim else size
            for dim, size in enumerate(operand.shape)
        )

    def _through_decomposition(self, call: Call) -> list[Strategy] | None:
        """For an op that torch defines by other ops: the placements that pass through all of those."""
        if call.op.namespace != "aten" or not torch_private.is_composite(call.op):
            return None
        strategies = []
        for inputs in dict.fromkeys(_candidates(call)):
            outputs = _Follower(self, call.dynamic).follow(call, inputs)
            # A count of blocks that was worked out from example sizes holds only for them.
            if outputs and not (call.dynamic and any((split_of(p) or (0, 1))[1] > 1 for p in outputs)):
                strategies.append(Strategy(inputs, outputs))
        return strategies


def _rank(call: Call, strategy: Strategy) -> tuple[int, int]:
    moves = [(o, wanted) for o, wanted in zip(call.operands, strategy.inputs) if wanted != o.placement]
    traffic = sum(rules.cost(o, wanted) for o, wanted in moves)
    if any(split_of(wanted) for _, wanted in moves):
        # The plan didn't ask for this sum, so its reduction counts too.
        for result, placement in zip(call.results, strategy.outputs):
            if result and placement.is_partial():
                traffic += rules.cost(dataclasses.replace(result, placement=placement), REPLICATE)
    return traffic, len(moves)


def _candidates(call: Call) -> Iterator[tuple[Placement, ...]]:
    """The operands as they are, and all of them following each sharded one as if by broadcasting."""
    yield tuple(REPLICATE if o.placement.is_partial() else o.placement for o in call.operands)
    for leader in dict.fromkeys(call.operands):
        if split := split_of(leader.placement):
            back, size = leader.ndim - split[0], leader.sizes[split[0]]
            yield tuple(
                shard(o.ndim - back, split[1]) if o.ndim >= back and o.sizes[-back] == size else REPLICATE
                for o in call.operands
            )


class _Follower(TorchDispatchMode):
    """Runs an op on whole meta tensors, and follows placements through the ops that it calls."""

    def __init__(self, propagator: Propagator, dynamic: bool) -> None:
        super().__init__()
        self.propagator, self.dynamic = propagator, dynamic
        self.placements: dict[torch.Tensor, Placement] = {}

    def follow(self, call: Call, inputs: tuple[Placement, ...]) -> tuple[Placement, ...] | None:
        """The placements of the results, or None if any step would have to move an operand."""
        args, kwargs = call.arguments(lambda operand: _meta(operand.shape, operand.dtype))
        self.placements = dict(zip(_tensors(args, kwargs), inputs))
        try:
            with self:
                results = _results(call.op.decompose(*args, **kwargs))
        except Exception:  # a step needs a move, or can't run on meta tensors
            return None
        return tuple(self.placements.get(result, REPLICATE) for result in results)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = op(*args, **kwargs)
        results = _results(output)
        call = Call(
            op,
            map_aggregate(args, self._operand),
            tuple((name, map_aggregate(value, self._operand)) for name, value in kwargs.items()),
            tuple(map(self._operand, _tensors(args, kwargs))),
            tuple(_whole(result) if isinstance(result, torch.Tensor) else None for result in results),
            self.dynamic,
        )
        # With the mode off, so that probing a step isn't itself followed.
        strategy = self.propagator.choose(call).strategy
        held = tuple(operand.placement for operand in call.operands)
        looks_up_rows = op is rules.aten.embedding.default and strategy.outputs[0].is_partial()
        writes_other = torch_private.schema(op).is_mutable and strategy.outputs[:1] != held[:1]
        if strategy.inputs != held or looks_up_rows or writes_other:
            raise NotImplementedError(op)
        self.placements.update((r, p) for r, p in zip(results, strategy.outputs) if r is not None)
        return output

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return dataclasses.replace(_whole(value), placement=self.placements.get(value, REPLICATE))


def _whole(tensor: torch.Tensor) -> Operand:
    return Operand(tuple(tensor.shape), tuple(tensor.shape), tensor.dtype)


def _meta(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _results(output: Any) -> list[Any]:
    return list(output) if isinstance(output, tuple | list) else [output]


def _tensors(args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    found: list[Any] = []
    map_aggregate((args, kwargs), found.append)
    return [value for value in found if isinstance(value, torch.Tensor)]
