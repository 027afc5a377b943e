"""Both placers on random tables, against brute force."""

import itertools
import random

import pytest

from trtsplit import FullCompilationError, PlanError, SettingsError
from trtsplit.partitioners.placement import global_ilp, solver
from trtsplit.partitioners.placement import place as placing
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.place import fewest_engines, place
from trtsplit.partitioners.placement.table import (
    COMPUTE,
    CONSTANT,
    INPUT,
    OUTPUT,
    VIEW,
    Block,
    Cause,
    Group,
    Table,
)
from trtsplit.partitioners.placement.validate import validate

REFUSED = (Cause("predicate", "op", "refused"),)


def make_table(rows):
    """Rows of (inputs, bytes, supported) after one input; whatever nothing reads is returned."""
    roles, inputs, nbytes = (
        [INPUT] + [COMPUTE] * len(rows),
        [[]] + [r[0] for r in rows],
        [8] + [r[1] for r in rows],
    )
    read = {used for row in inputs for used in row}
    inputs.append([row for row in range(1, len(roles)) if row not in read])
    causes = {i: REFUSED for i, row in enumerate(rows, 1) if not row[2]}
    return Table([f"n{i}" for i in range(len(inputs))], [*roles, OUTPUT], inputs, [*nbytes, 0], causes)


def random_table(seed, size, reach=5):
    rng = random.Random(seed)
    rows = []
    for row in range(1, size + 1):
        inputs = {rng.randrange(max(0, row - reach), row) for _ in range(rng.choice([1, 1, 2]))}
        rows.append((sorted(inputs), rng.choice([1, 2, 3, 8, 30]), rng.random() > 0.3))
    return make_table(rows)


def traffic(table, home):
    """Engine I/O by its definition. ``home`` maps each row in an engine to that engine."""
    crossing = set()
    for row, inputs in enumerate(table.inputs):
        for used in inputs:
            if home.get(used) != home.get(row):
                crossing |= {
                    (used, engine) for engine in (home.get(used), home.get(row)) if engine is not None
                }
    return sum(table.nbytes[used] for used, _ in crossing)


def cost(table, placement):
    home = {row: i for i, block in enumerate(placement.blocks) if block.engine for row in block.nodes}
    return placement.engine_count, traffic(table, home)


def brute_force(table):
    supported = [row for row, role in enumerate(table.roles) if role == COMPUTE and row not in table.causes]
    for count in range(len(supported) + 1):
        costs = []
        for choice in itertools.product(range(count), repeat=len(supported)):
            home, level = dict(zip(supported, choice)), []
            for row, inputs in enumerate(table.inputs):
                need = max((level[used] for used in inputs), default=0)
                level.append(2 * home[row] + 1 if row in home else need + need % 2)
                if level[row] < need:
                    break
            else:
                costs.append(traffic(table, home))
        if costs:
            return count, min(costs)


def both(table, **settings):
    return [place(table, Options(use_fast_partitioner=fast, **settings)) for fast in (True, False)]


def in_engines(placement):
    return {row for block in placement.blocks if block.engine for row in block.nodes}


def test_global_is_optimal_and_fast_has_the_fewest_engines():
    close = improvable = 0
    for seed in range(250):
        table = random_table(seed, 11, reach=7)
        best = brute_force(table)
        fast, exact = both(table, min_block_size=1)
        assert cost(table, exact) == best and exact.proven, seed
        assert fast.engine_count == best[0] == fewest_engines(table, fast.blocks, Options()), seed
        assert cost(table, fast) >= best
        improvable += best[0] > 1
        close += best[0] > 1 and cost(table, fast) == best
    assert improvable > 100 and close > 0.9 * improvable


def test_fast_is_never_above_the_earliest_placement():
    for seed in range(150):
        table, level = random_table(seed, 60, reach=12), []
        for row, inputs in enumerate(table.inputs):
            need = max((level[used] for used in inputs), default=0)
            level.append(need + (need % 2 != (table.roles[row] == COMPUTE and row not in table.causes)))
        earliest = traffic(table, {row: at for row, at in enumerate(level) if at % 2})
        assert cost(table, place(table, Options(min_block_size=1)))[1] <= earliest, seed


@pytest.mark.parametrize("block", [1, 2, 3, 5, 9])
def test_any_block_size_gives_valid_plans_with_no_needless_engine(block):
    for seed in range(60):
        table, rng = random_table(seed, 40, reach=10), random.Random(seed)
        for row in rng.sample(range(1, 41), 8):
            table.roles[row] = VIEW
        for placement in both(table, min_block_size=block):  # ``place`` validates
            assert placement.engine_count == fewest_engines(table, placement.blocks, Options()), seed


def chain(*supported):
    return [([i], 4, bool(ok)) for i, ok in enumerate(supported)]


def test_a_small_engine_borrows_from_an_earlier_one():
    table = make_table(chain(1, 1, 1, 0, 1) + [([0], 4, True), ([6], 4, True)])
    for placement in both(table, min_block_size=3):
        assert [block.nodes for block in placement.blocks if block.engine] == [[1, 2, 3], [5, 6, 7]]


def test_borrowing_takes_free_pytorch_readers_along():
    table = make_table(chain(1, 1, 1, 0, 1) + [([0], 4, True), ([6], 4, True), ([7], 4, False)])
    for placement in both(table, min_block_size=3):
        assert in_engines(placement) == {1, 2, 3, 5, 6, 7} and placement.blocks[-1].nodes == [8]


def test_engines_merge_when_a_dropped_one_no_longer_separates_them():
    # Two chains, 1-break-3 and 3-break-1. Giving up one op lets both threes share an engine.
    table = make_table(chain(1, 0, 1, 1, 1) + [([0], 4, True)] + [([i], 4, i != 8) for i in range(6, 10)])
    for placement in both(table, min_block_size=5):
        assert placement.engine_count == 1 and len(in_engines(placement)) >= 6


def test_past_its_work_limit_global_gives_a_valid_unproven_plan(monkeypatch):
    table = random_table(3, 200, reach=30)
    exact = place(table, Options(use_fast_partitioner=False, min_block_size=1))
    monkeypatch.setattr(global_ilp, "MAX_VARIABLES", 3)
    bounded = place(table, Options(use_fast_partitioner=False, min_block_size=1))
    assert (exact.proven, bounded.proven) == (True, False)
    assert bounded.engine_count == exact.engine_count and cost(table, bounded) >= cost(table, exact)


def standing(table, placement):
    """The documented ranking: most ops in TensorRT, fewest engines, least engine I/O."""
    return (-sum(table.roles[row] == COMPUTE for row in in_engines(placement)), *cost(table, placement))


@pytest.mark.parametrize("starved", [False, True])
def test_global_is_never_worse_than_fast(starved, monkeypatch):
    if starved:
        monkeypatch.setattr(solver, "MAX_SIMPLEX_WORK", 0)
    better = 0
    for seed in range(150):
        rng = random.Random(seed)
        table = random_table(seed, 45, reach=rng.choice([4, 10, 25]))
        for row in rng.sample(range(1, 46), rng.choice([0, 12])):
            table.roles[row] = VIEW
        settings = {"min_block_size": rng.choice([1, 2, 3, 5, 9]), "max_engines": rng.choice([None, None, 2])}
        fast, best = (standing(table, placement) for placement in both(table, **settings))
        assert best <= fast, seed
        better += best < fast
    assert better > 5


def random_adds(seed, count, sizes):
    """Each reads two of the last 60 nodes, and a tenth are unsupported."""
    rng = random.Random(seed)
    rows = []
    for row in range(1, count + 1):
        inputs = sorted({rng.randrange(max(0, row - 60), row) for _ in range(2)})
        rows.append((inputs, rng.choice(sizes), rng.random() >= 0.1))
    return make_table(rows)


def test_global_matches_fast_on_a_graph_too_large_to_solve():
    table = random_adds(0, 3000, [4, 16, 64, 256])
    fast, best = both(table, min_block_size=5)
    assert best.proven is False and standing(table, best) <= standing(table, fast)


def test_branching_stops_after_a_counted_amount_of_work(monkeypatch):
    """This graph needs many rounds of cuts before the first branch."""
    solvers = []
    monkeypatch.setattr(solver, "MAX_BRANCHING_WORK", 150_000)
    monkeypatch.setattr(placing, "Solver", lambda: solvers.append(solver.Solver()) or solvers[-1])
    table = random_adds(5, 300, [4])
    first, again = (place(table, Options(use_fast_partitioner=False, min_block_size=1)) for _ in range(2))
    assert first.proven is False and first.blocks == again.blocks
    assert 50_000 < solvers[0].branching_work == solvers[1].branching_work < 150_000
    assert cost(table, first) < cost(table, place(table, Options(min_block_size=1)))


def test_global_still_places_when_the_fast_one_is_broken(monkeypatch):
    table = random_table(1, 60, reach=12)
    for broken in (lambda problem, size: 1 / 0, lambda problem, size: [1] * len(problem.ops)):
        monkeypatch.setattr(placing, "walk", broken)
        assert place(table, Options(use_fast_partitioner=False, min_block_size=3)).engine_count


def test_max_engines_keeps_the_most_flops_and_absorbs_free_nodes():
    table = make_table(chain(1, 0, 1, 0, 1) + [([0], 4, True)])
    table.flops = {1: 5, 3: 900, 5: 70}
    for placement in both(table, min_block_size=1, max_engines=1):
        assert in_engines(placement) == {3, 6}
        assert {placement.reasons[row].kind for row in (1, 5)} == {"max_engines"}


def weighted(sizes, weight=10):
    """A chain in which each op has its own weight."""
    table = Table(["x"], [INPUT], [[]], [4])
    for i, size in enumerate(sizes):
        table.names += [f"w{i}", f"op{i}"]
        table.roles += [CONSTANT, COMPUTE]
        table.inputs += [[], [2 * i, 2 * i + 1]]
        table.nbytes += [weight, size]
    table.inputs.append([len(table.names) - 1])
    table.names, table.roles, table.nbytes = [*table.names, "out"], [*table.roles, OUTPUT], [*table.nbytes, 0]
    return table


def test_max_engine_bytes_cuts_where_least_crosses():
    for placement in both(weighted([50, 50, 3, 50, 50, 50]), max_engine_bytes=40):
        assert [block.nodes for block in placement.blocks] == [[2, 4, 6], [8, 10, 12]]
    for placement in both(weighted([5, 5]), max_engine_bytes=9):
        assert {reason.kind for reason in placement.reasons.values()} == {"max_engine_bytes"}


def test_limits_and_groups_hold_on_random_tables():
    for seed in range(150):
        rng, table = random.Random(seed), random_table(seed, 30, reach=8)
        for row in rng.sample([r for r in range(1, 25) if r not in table.inputs[-1]], 4):
            if all(
                len(table.inputs[u]) > 1 and table.roles[sum(table.inputs[u]) - row] != CONSTANT
                for u in range(31)
                if row in table.inputs[u]
            ):
                table.roles[row], table.inputs[row] = CONSTANT, []
                table.causes.pop(row, None)
        placed = [row for row, role in enumerate(table.roles) if role == COMPUTE]
        table.groups = [Group("tuple", "t", tuple(sorted(rng.sample(placed, 2))))]
        most, limit = rng.choice([None, 0, 1, 2]), rng.choice([None, 3, 31])
        for placement in both(
            table, min_block_size=rng.choice([1, 3]), max_engines=most, max_engine_bytes=limit
        ):
            assert len(in_engines(placement)) + len(placement.reasons) == len(placed)


def test_contradictions_name_both_controls():
    table = weighted([4, 4, 4])
    with pytest.raises(SettingsError, match=r"max_engine_bytes.*max_engines.*require_full_compilation"):
        place(table, Options(require_full_compilation=True, max_engines=1, max_engine_bytes=10))
    with pytest.raises(FullCompilationError, match="max_engine_bytes"):
        place(table, Options(require_full_compilation=True, max_engine_bytes=5))
    table.groups = [Group("module", "block", (2, 4))]
    with pytest.raises(SettingsError, match=r"keep_whole_modules.*max_engine_bytes"):
        place(table, Options(max_engine_bytes=15))


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([(True, [1, 2, 3])], "is in an engine"),
        ([(True, [1, 3]), (False, [2])], "runs before its input"),
        ([(True, [1]), (False, [2])], "in no segment"),
        ([(True, [1]), (False, [1, 2, 3])], "placed twice"),
        ([(True, [1]), (False, [3, 2])], "out of graph order"),
        ([(True, [1]), (False, [2]), (True, [3])], "min_block_size"),
    ],
)
def test_validator_refuses(blocks, message):
    with pytest.raises(PlanError, match=message):
        validate(make_table(chain(1, 0, 1)), [Block(*block) for block in blocks], Options(min_block_size=2))
