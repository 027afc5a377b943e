"""Solves 0/1 programs with HiGHS. Its limits count work, never time, so a result is the same everywhere."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import gcd
from typing import Any, NamedTuple

# Work is counted in steps times the program's coefficients, since a step costs more in a larger program.
#: For all relaxations of one graph. A step is a simplex iteration.
MAX_SIMPLEX_WORK = 2_000_000_000
#: For all branching on one graph, of which one program may use half. A step ends where HiGHS offers to stop:
#: after a round of cuts, or a branch.
MAX_BRANCHING_WORK = 400_000
MAX_BRANCHES = 200  # for one program

#: The column of a constant term.
ONE = -1
Row = tuple[tuple[int, int], ...]  # (column, coefficient)

# These searches run whole solves of their own, which never offer to stop.
_UNCOUNTED = (
    "mip_heuristic_run_rens",
    "mip_heuristic_run_rins",
    "mip_heuristic_run_root_reduced_cost",
    "mip_allow_restart",
)


class Answer(NamedTuple):
    columns: list[bool] | None
    optimal: bool


class Solver:
    """The work that is left for one graph, and the answers so far."""

    def __init__(self) -> None:
        self.simplex_work, self.branching_work = MAX_SIMPLEX_WORK, MAX_BRANCHING_WORK
        self._answers: dict[object, Answer] = {}

    def solve(self, costs: Sequence[int], rows: Sequence[Row]) -> Answer:
        """Minimise ``costs`` over 0/1 columns, with every row's sum at least 0. Equal programs are solved once."""
        key = (tuple(costs), tuple(rows))
        if key not in self._answers:
            self._answers[key] = self._solve(costs, rows)
        return self._answers[key]

    def _solve(self, costs: Sequence[int], rows: Sequence[Row]) -> Answer:
        import highspy

        size = max(sum(map(len, rows)), 1)
        if self.simplex_work < size:
            return Answer(None, False)
        model = _model(costs, rows)
        relaxed = _highs(model, solver="simplex", simplex_iteration_limit=self.simplex_work // size)
        found, optimal = _run(relaxed)
        self.simplex_work -= size * max(relaxed.getInfo().simplex_iteration_count, 1)
        if found is None or not optimal:
            return Answer(None, False)
        rounded = [x > 0.5 + 1e-4 for x in found]  # one threshold keeps every row that orders two columns
        if not any(1e-6 < x < 1 - 1e-6 for x in found):
            return Answer(rounded, True)
        steps = allowed = min(self.branching_work, MAX_BRANCHING_WORK // 2) // size
        if steps < 8:  # too few to find anything
            return Answer(rounded, False)

        def step(event: Any) -> None:
            nonlocal steps
            steps -= 1
            if steps <= 0:
                event.interrupt()

        model.integrality_ = [highspy.HighsVarType.kInteger] * len(costs)
        limits = {"mip_max_nodes": MAX_BRANCHES, "mip_pscost_minreliable": 0}
        whole = _highs(model, mip_rel_gap=0.0, **limits, **dict.fromkeys(_UNCOUNTED, False))
        whole.cbMipInterrupt.subscribe(step)
        found, optimal = _run(whole)
        self.branching_work -= size * max(allowed - steps, 1)
        return Answer(rounded, False) if found is None else Answer([x > 0.5 for x in found], optimal)


def _model(costs: Sequence[int], rows: Sequence[Row]) -> Any:
    import highspy

    count, scale = len(costs), gcd(*costs) or 1
    terms = [[term for term in row if term[0] != ONE] for row in rows]
    model = highspy.HighsLp()
    model.num_col_, model.num_row_ = count, len(rows)
    model.col_cost_ = [cost / scale for cost in costs]
    model.col_lower_, model.col_upper_ = [0.0] * count, [1.0] * count
    model.row_lower_ = [-float(dict(row).get(ONE, 0)) for row in rows]
    model.row_upper_ = [highspy.kHighsInf] * len(rows)
    model.a_matrix_.format_ = highspy.MatrixFormat.kRowwise
    model.a_matrix_.start_ = [0, *accumulate(map(len, terms))]
    model.a_matrix_.index_ = [column for row in terms for column, _ in row]
    model.a_matrix_.value_ = [float(factor) for row in terms for _, factor in row]
    return model


def _highs(model: Any, **options: object) -> Any:
    import highspy

    highs = highspy.Highs()
    for name, setting in {"output_flag": False, "parallel": "off", **options}.items():
        highs.setOptionValue(name, setting)
    highs.passModel(model)
    return highs


def _run(highs: Any) -> tuple[list[float] | None, bool]:
    import highspy

    highs.run()
    feasible = highs.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible
    optimal = highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return (list(highs.getSolution().col_value) if feasible else None), optimal
