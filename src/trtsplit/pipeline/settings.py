"""Sorts a call's keyword settings into those for placement, for the pipeline and for Torch-TensorRT."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from torch import fx

from trtsplit.converters.engines.cache import DEFAULT_SIZE
from trtsplit.errors import SettingsError
from trtsplit.partitioners.analysis import selectors
from trtsplit.partitioners.placement.options import Options, check_count, check_flag
from trtsplit.partitioners.plan import Plan
from trtsplit.runtime.runners import check_backend
from trtsplit.storage.manifest import read_plan

PLACEMENT = tuple(field.name for field in dataclasses.fields(Options))


@dataclasses.dataclass(frozen=True)
class Steps:
    """What ``compile`` does around placement."""

    heal: bool = True
    check_values: bool = True
    dryrun: bool = False
    pass_through_build_failures: bool = False
    failure_dir: str | os.PathLike[str] | None = None
    cache_dir: str | os.PathLike[str] | None = None
    engine_cache_size: int = DEFAULT_SIZE
    build_workers: int | None = None
    progress: bool | None = None
    fallback_backend: str | None = None

    def __post_init__(self) -> None:
        for name in ("heal", "check_values", "dryrun", "pass_through_build_failures"):
            check_flag(name, getattr(self, name))
        if self.progress is not None:
            check_flag("progress", self.progress)
        check_count("engine_cache_size", self.engine_cache_size, 0)
        if self.build_workers is not None:
            check_count("build_workers", self.build_workers, 1)
        for name in ("failure_dir", "cache_dir"):
            folder = getattr(self, name)
            if folder is not None and (not isinstance(folder, str | os.PathLike) or os.path.isfile(folder)):
                raise SettingsError(f"{name} must be the path of a folder, not {folder!r}.")
        check_backend(self.fallback_backend)


STEPS = tuple(field.name for field in dataclasses.fields(Steps))


def take_options(settings: dict[str, Any], graph: fx.Graph | None = None) -> Options:
    """Remove the placement settings from ``settings``."""
    given = {name: settings.pop(name) for name in PLACEMENT if name in settings}
    given["torch_executed_ops"] = selectors.op_names(given.get("torch_executed_ops"), graph)
    for name in ("torch_executed_modules", "keep_whole_modules"):
        given[name] = selectors.module_names(name, given.get(name))
    return Options(**given)


def take_plan(settings: dict[str, Any], graph: fx.Graph | None = None) -> tuple[Plan | None, Options]:
    """Remove ``plan`` too. A stored Plan brings its own placement settings."""
    plan, named = settings.pop("plan", None), [name for name in PLACEMENT if name in settings]
    options = take_options(settings, graph)
    if plan is None:
        return None, options
    if isinstance(plan, str | os.PathLike):
        plan = read_plan(plan) if os.path.isdir(plan) else Plan.load(plan)
    if not isinstance(plan, Plan):
        raise SettingsError(f"plan must be a Plan or the path of one, not {type(plan).__name__}.")
    for name in named:
        if getattr(options, name) != getattr(plan.settings, name):
            raise SettingsError(
                f"{name}={getattr(options, name)!r} contradicts plan, which was made with "
                f"{getattr(plan.settings, name)!r}. Drop one of them."
            )
    return plan, plan.settings


def take_steps(settings: dict[str, Any]) -> Steps:
    return Steps(**{name: settings.pop(name) for name in STEPS if name in settings})
