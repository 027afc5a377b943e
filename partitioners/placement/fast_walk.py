"""The linear walk: each unit goes to its earliest level, which gives the fewest engines.

The walk runs all the PyTorch work that is ready, gathers all the TensorRT work that is then
ready into an engine, and repeats. When that engine would be too small, it first borrows units
that earlier engines can spare. Failing that, it gives PyTorch only the few units that unblock
more work, and carries the rest forward, so engines that nothing separates any more are one.
"""

from __future__ import annotations

from itertools import islice

from trtsplit.partitioners.placement.units import Problem

# Bounds on how far the walk looks to mend one small engine. They keep it linear.
_CANDIDATES = 16
_REACH = 256


def walk(problem: Problem, block_size: int) -> list[int]:
    """A level for each unit, with at least ``block_size`` computing ops in every engine."""
    return _Walk(problem, block_size).run()


class _Walk:
    def __init__(self, problem: Problem, block_size: int) -> None:
        self.problem, self.block_size = problem, block_size
        self.levels = [-1] * len(problem.ops)
        self.unseen = [len(preds) for preds in problem.preds]
        self.level = 0  # the PyTorch level before the engine being gathered
        self.gathered: dict[int, None] = {}
        self.gathered_ops = 0
        self.blocked: dict[int, int] = {}  # PyTorch unit -> how many gathered units it waits for
        self.lenders: list[int] = []  # placed units that might move later, in dependency order
        self.spare: dict[int, int] = {}  # engine level -> ops above the block size

    def run(self) -> list[int]:
        self.advance([unit for unit, count in enumerate(self.unseen) if not count])
        while self.gathered:
            if self.gathered_ops >= self.block_size:
                self.finish_engine()
                continue
            blockers, cost = self.cheapest_blockers()
            if cost and self.borrow():
                self.finish_engine()
            else:
                self.give_up(blockers)
        return self.levels

    def advance(self, ready: list[int]) -> None:
        """Take in the ``ready`` units and all that they make ready in turn."""
        problem, unseen, gathered = self.problem, self.unseen, self.gathered
        engine, preds, succs, ops = problem.engine, problem.preds, problem.succs, problem.ops
        for unit in ready:  # grows as it is read
            if engine[unit]:
                gathered[unit] = None
                self.gathered_ops += ops[unit]
            elif waits := sum([p in gathered for p in preds[unit]]):
                self.blocked[unit] = waits
                continue
            else:
                self.levels[unit] = self.level
                self.lenders.append(unit)
            for succ in succs[unit]:
                unseen[succ] -= 1
                if not unseen[succ]:
                    ready.append(succ)

    def finish_engine(self) -> None:
        for unit in self.gathered:
            self.levels[unit] = self.level + 1
        self.lenders.extend(self.gathered)
        self.spare[self.level + 1] = self.gathered_ops - self.block_size
        ready = list(self.blocked)
        self.level += 2
        self.gathered, self.gathered_ops, self.blocked = {}, 0, {}
        self.advance(ready)

    def cheapest_blockers(self) -> tuple[list[int], int]:
        """The gathered units, and their op count, that are cheapest to lose for more PyTorch work."""
        best, best_cost = None, self.gathered_ops + 1
        for waiting in islice(self.blocked, _CANDIDATES):
            cone, seen = [waiting], set()
            for unit in cone:
                for pred in self.problem.preds[unit]:
                    if pred in self.gathered and pred not in seen:
                        seen.add(pred)
                        cone.append(pred)
                if len(cone) > _REACH:
                    break
            else:
                cost = sum(self.problem.ops[unit] for unit in cone[1:])
                if cost < best_cost:
                    best, best_cost = cone[1:], cost
        return (list(self.gathered), self.gathered_ops) if best is None else (best, best_cost)

    def borrow(self) -> bool:
        """Fill the gathered engine from earlier ones, if they can spare enough.

        PyTorch work that reads a borrowed unit, and that nothing needs yet, moves behind this engine.
        """
        problem, levels = self.problem, self.levels
        needed = self.block_size - self.gathered_ops
        taken: dict[int, None] = {}
        while needed > 0 and self.lenders and len(taken) < _REACH:
            unit = self.lenders.pop()  # last first, so a unit's successors are judged before it
            succs = problem.succs[unit]
            if not all(levels[s] < 0 or s in taken for s in succs):
                continue
            if not levels[unit] & 1:
                if not any(s in self.gathered or (s in taken and levels[s] & 1) for s in succs):
                    taken[unit] = None
            elif self.spare[levels[unit]] >= problem.ops[unit]:
                self.spare[levels[unit]] -= problem.ops[unit]
                needed -= problem.ops[unit]
                taken[unit] = None
        for unit in reversed(taken):
            if needed > 0:
                self.lenders.append(unit)
                if levels[unit] & 1:
                    self.spare[levels[unit]] += problem.ops[unit]
            elif levels[unit] & 1:
                self.gathered[unit] = None
            elif any(p in self.gathered or levels[p] > self.level for p in problem.preds[unit]):
                levels[unit] = self.level + 2
        if needed <= 0:
            self.gathered, self.gathered_ops = dict.fromkeys(sorted(self.gathered)), self.block_size - needed
        return needed <= 0

    def give_up(self, units: list[int]) -> None:
        ready = []
        for unit in units:
            del self.gathered[unit]
            self.gathered_ops -= self.problem.ops[unit]
            self.levels[unit] = self.level
            for succ in self.problem.succs[unit]:
                if succ in self.blocked:
                    self.blocked[succ] -= 1
                    if not self.blocked[succ]:
                        del self.blocked[succ]
                        ready.append(succ)
        self.advance(ready)
