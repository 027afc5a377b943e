"""Noticing that a model was left in training mode."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterator

from torch import fx, nn
from torch.export import ExportedProgram

from trtsplit.common import torch_private as private

log = logging.getLogger("trtsplit")


def warn_if_training(model: nn.Module | None, program: ExportedProgram) -> None:
    """Every new module is in training mode, so this speaks only where the mode changes something."""
    if found := next(_calls_in_training(program) if model is None else _modules_in_training(model), None):
        log.warning(
            "The model is in training mode, in which %s behaves differently, and it is compiled that way. "
            "For inference, call model.eval() first.",
            found,
        )


def _modules_in_training(model: nn.Module) -> Iterator[str]:
    kinds = {
        type(module)
        for module in model.modules()
        if module.training and not isinstance(module, fx.GraphModule)
    }
    affected = set(filter(_reads_mode, kinds))
    for name, module in model.named_modules():
        if module.training and type(module) in affected:
            yield f"{name or 'it'} ({type(module).__name__})"


def _reads_mode(kind: type) -> bool:
    for base in set(kind.__mro__) - {nn.Module}:
        for name, method in vars(base).items():
            code = getattr(inspect.unwrap(method), "__code__", None) if inspect.isfunction(method) else None
            if code and name not in ("train", "__init__") and "training" in code.co_names:
                return True
    return False


def _calls_in_training(program: ExportedProgram) -> Iterator[str]:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if _is_training(node):
                yield f"{node.name} ({node.target})"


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
