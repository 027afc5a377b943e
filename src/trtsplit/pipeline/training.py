"""Noticing that a model was left in training mode."""

from __future__ import annotations

import functools
import inspect
import logging

from torch import fx, nn
from torch.export import ExportedProgram

from trtsplit.common import torch_private as private

log = logging.getLogger("trtsplit")


def warn_if_training(model: nn.Module | None, program: ExportedProgram) -> None:
    """Every new module is in training mode, so this speaks only where the mode changes something."""
    modules = model.named_modules() if model is not None else ()
    found = next((f"{name or 'it'} ({type(m).__name__})" for name, m in modules if _trains(m)), None)
    if model is None:
        graphs = (
            module.graph for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)
        )
        found = next(
            (
                f"{node.name} ({node.target})"
                for graph in graphs
                for node in graph.nodes
                if _is_training(node)
            ),
            None,
        )
    if found:
        log.warning(
            "The model is in training mode, in which %s behaves differently, and it is compiled that way. "
            "For inference, call model.eval() first.",
            found,
        )


def _trains(module: nn.Module) -> bool:
    return module.training and _reads_mode(type(module))


@functools.lru_cache(maxsize=1024)
def _reads_mode(kind: type) -> bool:
    methods = (
        m
        for base in kind.__mro__
        if base is not nn.Module
        for name, m in vars(base).items()
        if name not in ("train", "__init__")
    )
    return any(
        "training" in inspect.unwrap(method).__code__.co_names
        for method in methods
        if inspect.isfunction(method) and not issubclass(kind, fx.GraphModule)
    )


def _is_training(node: fx.Node) -> bool:
    """Whether ``node`` is a dropout that drops, or a norm that updates its statistics."""
    if not isinstance(node.target, private.OpOverload):
        return False
    given = (
        dict(zip((argument.name for argument in private.schema(node.target).arguments), node.args))
        | node.kwargs
    )
    return bool(given.get("train") or given.get("training")) and all(
        given.get(name, True) for name in ("p", "dropout", "running_mean")
    )
