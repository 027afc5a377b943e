"""What a trace assumes of its symbolic sizes, which torch keeps private."""

from __future__ import annotations

from typing import Any

import torch


def assumptions(size: torch.SymInt) -> list[Any]:
    """Every condition that the trace of ``size`` puts on its sizes, as sympy expressions."""
    env: Any = size.node.shape_env
    checks = [check for group in env.deferred_runtime_asserts.values() for check in group]
    return [env.replace(condition.expr) for condition in (*env.guards, *checks)]


def drop_guards(program: torch.export.ExportedProgram, texts: list[str]) -> None:
    """Take those conditions out of what ``program`` says that export assumed."""
    program._guards_code = [text for text in program._guards_code if text not in texts]
