"""Reports on a Plan. They read nothing else."""

from __future__ import annotations

from trtsplit.partitioners.plan import Plan


def headline(plan: Plan) -> str:
    return (
        f"{len(plan.engines)} engine(s), lower bound {plan.min_engines}; "
        f"{plan.op_coverage:.0%} of ops in TensorRT; {plan.engine_io_bytes / 1e6:.1f} MB of engine I/O"
    )
