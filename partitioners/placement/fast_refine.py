"""Linear passes that move free units between engines to cut engine I/O.

A pass moves every free unit as far as it can go in one direction. Moves that need or affect each
other form a cluster; a cluster is kept as soon as it saves bytes, and undone at the end if it
never does. So a pass crosses plateaus and small hills, and never makes a plan worse.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from trtsplit.partitioners.placement.units import Problem, Value

_ROUNDS = 3


def refine(problem: Problem, levels: list[int], block_size: int) -> list[int]:
    """``levels`` with the same engines and the same ops in TensorRT, and no more engine I/O."""
    top = max((level for level in levels if level & 1), default=0)
    if top < 3:
        return levels
    latest = list(levels)
    free = []
    for unit in range(len(levels) - 1, -1, -1):
        bound = top + 1
        for succ in problem.succs[unit]:
            if latest[succ] < bound:
                bound = latest[succ]
        bound -= (bound ^ levels[unit]) & 1
        if bound > levels[unit]:
            latest[unit] = bound
            free.append(unit)
    movers = {unit for unit in free if levels[unit] & 1}
    if not movers:
        return levels
    state = _State(problem, levels, movers, block_size, top)
    for _ in range(_ROUNDS):
        later, earlier = state.sweep(free, later=True), state.sweep(free[::-1], later=False)
        # Going later again can only help if something has moved back, or was held back by the block size.
        if not (earlier or (later and state.held_back)):
            break
    return state.levels


class _Traffic:
    """One tensor's share of engine I/O, kept current as units move."""

    __slots__ = ("engines", "home", "leaves", "nbytes")

    def __init__(self, value: Value, levels: list[int]) -> None:
        self.nbytes = value.nbytes
        self.home = levels[value.maker] if value.maker >= 0 and levels[value.maker] & 1 else -1
        self.leaves = value.returned
        self.engines: dict[int, int] = {}
        for reader in value.readers:
            if levels[reader] & 1:
                self.engines[levels[reader]] = self.engines.get(levels[reader], 0) + 1
            else:
                self.leaves = True

    def cost(self) -> int:
        entries = len(self.engines) - (self.home in self.engines)
        return self.nbytes * (entries + (self.home >= 0 and (self.leaves or entries > 0)))

    def move(self, maker: bool, old: int, new: int) -> int:
        before, engines = self.cost(), self.engines
        if maker:
            self.home = new
        else:
            engines[new] = engines.get(new, 0) + 1
            engines[old] -= 1
            if not engines[old]:
                del engines[old]
        return self.cost() - before


class _Cluster:
    __slots__ = ("change", "kept", "merged_into", "moves")

    def __init__(self) -> None:
        self.change, self.kept = 0, False
        self.merged_into: _Cluster | None = None
        self.moves: list[tuple[int, int]] = []  # (unit, the level it left)

    def root(self) -> _Cluster:
        while self.merged_into is not None:
            self = self.merged_into
        return self

    def join(self, other: _Cluster) -> _Cluster:
        other = other.root()
        if other.kept or other is self:
            return self
        big, small = (self, other) if len(self.moves) >= len(other.moves) else (other, self)
        big.change += small.change
        big.moves += small.moves
        small.merged_into, small.moves = big, []
        return big


class _State:
    def __init__(
        self, problem: Problem, levels: list[int], movers: set[int], block_size: int, top: int
    ) -> None:
        self.problem, self.levels, self.top = problem, list(levels), top
        self.touches: dict[int, list[tuple[_Traffic, bool]]] = defaultdict(list)
        for value in problem.values(movers):
            traffic = _Traffic(value, levels)
            for unit in (value.maker, *value.readers):
                if unit in movers:
                    self.touches[unit].append((traffic, unit == value.maker))
        self.block_size, self.held_back = block_size, False

    def move(self, unit: int, level: int) -> int:
        old, self.levels[unit] = self.levels[unit], level
        return sum([traffic.move(maker, old, level) for traffic, maker in self.touches.get(unit, ())])

    def sweep(self, order: list[int], later: bool) -> int:
        """One pass over ``order``. Returns the bytes saved."""
        problem, levels = self.problem, self.levels
        ahead = problem.succs if later else problem.preds
        # Arrivals may be undone, so only the ops that an engine has now count as spare.
        ops: Counter[int] = Counter()
        for level, count in zip(levels, problem.ops):
            ops[level] += count
        last: dict[object, _Cluster] = {}  # by unit and by tensor
        clusters, saved = [], 0
        for unit in order:
            old = levels[unit]
            if later:
                new = min([levels[other] for other in ahead[unit]], default=self.top + 1)
                new -= (new ^ old) & 1
            else:
                new = max([levels[other] for other in ahead[unit]], default=0)
                new += (new ^ old) & 1
            if new == old:
                continue
            if old & 1 and ops[old] - problem.ops[unit] < self.block_size:
                self.held_back = True
                continue
            ops[old] -= problem.ops[unit]
            cluster = _Cluster()
            clusters.append(cluster)
            cluster.moves.append((unit, old))
            cluster.change = self.move(unit, new)
            tensors = [traffic for traffic, _ in self.touches.get(unit, ())]
            for key in (*ahead[unit], *tensors):
                if key in last:
                    cluster = cluster.join(last[key])
            for key in (unit, *tensors):
                last[key] = cluster
            if cluster.change < 0 or (not old & 1 and len(cluster.moves) == 1):
                cluster.kept = True
                saved -= cluster.change
        for cluster in clusters:
            if not cluster.kept:
                for unit, old in cluster.moves:
                    self.move(unit, old)
        return saved
