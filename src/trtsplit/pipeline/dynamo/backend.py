"""``torch.compile(model, backend="trtsplit", options=...)``: each graph goes through the whole pipeline."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from trtsplit.common import process
from trtsplit.common import torch_private as private
from trtsplit.converters.torch_trt import host
from trtsplit.errors import ModelError, SettingsError, StaleWeightsError
from trtsplit.model import CompiledModel
from trtsplit.pipeline.compile import compile_for
from trtsplit.pipeline.dynamo.graphs import Traced
from trtsplit.pipeline.peers import Peers

log = logging.getLogger("trtsplit")

#: For one graph: the compiles for one set of weights, the sets of weights, and how often those may change.
MAX_VARIANTS, MAX_MODELS, MAX_CHANGES = 8, 256, 3


def backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """``options`` are the settings of ``trtsplit.compile``."""
    settings = dict(options or {})
    if mode is not None or "plan" in settings:
        raise SettingsError(
            "The trtsplit backend takes neither mode nor plan: torch.compile makes many graphs."
        )
    with host.session():
        from trtsplit.pipeline.stages import Request

        with process.quiet(logging.WARNING):
            strict = bool(Request.of(dict(settings), Peers(None)).strict)
    return Graph(Traced(gm), settings, strict)


class Graph:
    """Compiles when it is called, since only then is torch's tracer at rest, and again for what doesn't fit.

    torch shares one graph among modules of a kind, so there is a compiled model for each set of weights.
    """

    def __init__(self, traced: Traced, settings: dict[str, Any], strict: bool) -> None:
        self._traced, self._settings, self._strict = traced, settings, strict
        self._changes = 0
        self._in_pytorch = False
        self._hold(traced.weights)

    def _hold(self, constant: Sequence[int]) -> None:
        """From now on, engines hold the inputs in ``constant``."""
        self._constant, self._passed = list(constant), self._traced.passed(constant)
        self._variants: dict[tuple[int, ...], list[tuple[list[float], CompiledModel]]] = {}

    def __call__(self, *args: Any) -> Any:
        autocast = [
            (kind, torch.get_autocast_dtype(kind))
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        ]
        with contextlib.ExitStack() as stack:
            for kind, _ in autocast:  # the compiled model makes those casts itself
                stack.enter_context(torch.autocast(kind, enabled=False))
            compiled = self._find(args)
            if compiled is None and not self._in_pytorch:
                with process.exclusive():
                    compiled = self._find(args) or self._compile(args, autocast)
            results = None if compiled is None else compiled(*(args[i] for i in self._passed))
        if results is None:
            return self._traced.gm(*args)
        if self._traced.grad_mode is not None:
            torch.set_grad_enabled(self._traced.grad_mode)
        return self._traced.outputs(args, results)

    def _key(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple([id(args[i]) for i in self._constant])  # the compiled model keeps them alive

    def _find(self, args: Sequence[Any]) -> CompiledModel | None:
        floats = [args[i].item() for i in self._traced.floats]
        for its_floats, compiled in self._variants.get(self._key(args), ()):
            try:
                if its_floats == floats and compiled._takes([args[i] for i in self._passed]):
                    return compiled
            except StaleWeightsError:
                # Weights that keep changing, and buffers that other code writes, become inputs of the engines.
                self._changes += 1
                del self._variants[self._key(args)]
                kept = [i for i in self._constant if isinstance(args[i], nn.Parameter) or self._changes < 2]
                if self._changes > MAX_CHANGES or kept != self._constant:
                    self._hold([] if self._changes > MAX_CHANGES else kept)
                break
        return None

    def _compile(self, args: Sequence[Any], autocast: list[tuple[str, torch.dtype]]) -> CompiledModel | None:
        if len(self._variants) >= MAX_MODELS:
            self._hold([])
        variants = self._variants.setdefault(self._key(args), [])
        try:
            if len(variants) >= MAX_VARIANTS:
                raise ModelError(
                    f"It has been compiled for {MAX_VARIANTS} ranges of sizes or sets of numbers already."
                )
            with _each_warning_once():
                compiled = self._compile_once(args, autocast)
        except ModelError as error:
            if self._strict:
                raise
            log.warning("A graph of torch.compile runs in PyTorch where it needs a new compile: %s", error)
            self._in_pytorch = True
            return None
        if written := {i for i in self._constant if self._traced.inputs[i].name in compiled._parts.state}:
            self._hold([i for i in self._constant if i not in written])  # it would write a copy of its own
            return self._compile(args, autocast)
        log.info("Compiled a graph of torch.compile: %r", compiled.plan)
        if not compiled.plan.all_engines:
            self._in_pytorch = True
            return None
        variants.append(([args[i].item() for i in self._traced.floats], compiled))
        return compiled

    def _compile_once(self, args: Sequence[Any], autocast: list[tuple[str, torch.dtype]]) -> CompiledModel:
        module = self._traced.module(args, self._constant, autocast)
        examples = private.pytree.tree_map_only(
            torch.Tensor, torch.detach, tuple(args[i] for i in self._passed)
        )
        shapes = self._traced.dynamic_shapes(args, self._constant)
        if any(size not in (None, torch.export.Dim.STATIC) for size in private.pytree.tree_leaves(shapes)):
            try:
                return compile_for(module, examples, None, shapes, dict(self._settings))
            except ModelError:
                log.debug("Compiling for these sizes alone, after:", exc_info=True)
        return compile_for(module, examples, None, None, dict(self._settings))


_said: set[str] = set()


@contextlib.contextmanager
def _each_warning_once() -> Iterator[None]:
    """A model may break into dozens of graphs, many of them too small for an engine."""

    def is_new(record: logging.LogRecord) -> bool:
        known = record.levelno == logging.WARNING and str(record.msg) in _said and record.module == "split"
        _said.add(str(record.msg))
        return not known

    with process.filtering_log(is_new):
        yield
