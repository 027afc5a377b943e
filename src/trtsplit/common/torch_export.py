"""torch's private API for sparing ``torch.export.export`` work that doesn't change the program.

A model repeats a few dozen distinct calls from a few dozen source lines. For each call, export formats the
whole Python stack, hashes and rebuilds fake tensors, and walks the arguments several times. Afterwards it
generates the graph's code six times. Here each of those is done once, and whatever is unusual is left to torch.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental import proxy_tensor, symbolic_shapes

from trtsplit.common import process
from trtsplit.common.torch_fakes import LITERALS, Fakes, Unusual, tensor_key
from trtsplit.errors import ModelError

log = logging.getLogger("trtsplit")

# What export raises about the model itself, however it is run.
_MODEL_ERRORS = (ModelError, symbolic_shapes.GuardOnDataDependentSymNode, torch._dynamo.exc.UserError)


def export(*args: Any, **kwargs: Any) -> ExportedProgram:
    """The shortcuts lean on torch's insides, so any failure that they may have caused gets a second try."""
    with process.exclusive(), process.paused_gc():
        try:
            return quick_export(*args, **kwargs)
        except _MODEL_ERRORS:
            raise
        except Exception:
            log.debug("Exporting again without shortcuts, after:", exc_info=True)
        return torch.export.export(*args, **kwargs)


def quick_export(*args: Any, **kwargs: Any) -> ExportedProgram:
    """``torch.export.export``. Other threads see torch as it is."""
    shortcuts = _Shortcuts()
    with contextlib.ExitStack() as stack:
        for owner, name in PATCHED:
            stack.enter_context(_in_this_thread(owner, name, getattr(shortcuts, name.lstrip("_"))))
        program = torch.export.export(*args, **kwargs)
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule) and not hasattr(module, "_code"):
            module.recompile()
    return program


PATCHED: list[tuple[Any, str]] = [
    (fx.proxy.TracerBase, "create_node"),
    (proxy_tensor._ModuleStackTracer, "trace"),
    (proxy_tensor, "proxy_call"),
    (proxy_tensor, "set_meta"),
    (symbolic_shapes, "_free_unbacked_symbols_with_path"),
    (FakeTensorMode, "_cached_dispatch_impl"),
    (fx.GraphModule, "recompile"),
]


@contextlib.contextmanager
def _in_this_thread(owner: Any, name: str, shortcut: Callable[..., Any]) -> Iterator[None]:
    usual, thread = getattr(owner, name), threading.get_ident()

    def chosen(*args: Any, **kwargs: Any) -> Any:
        return shortcut(usual, *args, **kwargs) if threading.get_ident() == thread else usual(*args, **kwargs)

    with process.replaced(owner, name, chosen):
        yield


class _Shortcuts:
    """Each method stands in for the function of its name, which it gets as ``usual``."""

    def __init__(self) -> None:
        self._fakes = Fakes()
        self._codes: dict[int, tuple[Any, bool]] = {}  # holds each code object, so that its id stays its own
        self._stacks: dict[Any, str] = {}
        self._tensor_metas: dict[Any, Any] = {}
        self._plain_ops: dict[Any, bool] = {}
        self._depth, self._traced = 0, False

    def trace(self, usual: Any, *args: Any, **kwargs: Any) -> Any:
        self._depth, self._traced = self._depth + 1, False
        try:
            return usual(*args, **kwargs)
        finally:
            self._depth -= 1
            self._traced = not self._depth

    def recompile(self, usual: Any, module: fx.GraphModule) -> Any:
        """Once the model has been traced, export runs none of the graphs that it makes."""
        return None if self._traced and not hasattr(module, "_code") else usual(module)

    def free_unbacked_symbols_with_path(self, usual: Any, *args: Any, **kwargs: Any) -> Any:
        """It searches a value for the symbols in ``pending``, of which there are mostly none."""
        return {} if kwargs.get("pending") == set() else usual(*args, **kwargs)

    def cached_dispatch_impl(self, usual: Any, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._fakes.dispatch(usual, mode, op, types, args, kwargs)

    def create_node(self, usual: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        if not (tracer.record_stack_traces and tracer._record_forward_stack_traces_only):
            return usual(tracer, *args, **kwargs)
        tracer.record_stack_traces = False
        try:
            node = usual(tracer, *args, **kwargs)
        finally:
            tracer.record_stack_traces = True
        if not node.meta.get("stack_trace") and (text := self._stack(tracer)):
            node.meta["stack_trace"] = text
        return node

    def _stack(self, tracer: Any) -> str:
        frame: Any = sys._getframe()
        places, codes = [], self._codes
        while frame is not None:
            code = frame.f_code
            known = codes.get(id(code))
            if known is None:
                summary = traceback.FrameSummary(code.co_filename, 0, code.co_name, line="")
                known = codes[id(code)] = code, bool(tracer._filter_traceback_frames([summary]))
            if known[1]:
                places.append((code.co_filename, frame.f_lineno, code.co_name))
            frame = frame.f_back
        key = tuple(places)
        if key not in self._stacks:
            frames = [traceback.FrameSummary(*place) for place in reversed(places)]
            self._stacks[key] = "".join(traceback.StackSummary.from_list(frames).format()).strip()
        return self._stacks[key]

    def set_meta(self, usual: Any, proxy: Any, value: Any) -> Any:
        with torch._C.DisableTorchFunction():
            try:
                key = tensor_key(value)
            except Unusual:
                key = None
            if key in self._tensor_metas:
                proxy.node.meta.update(val=self._fakes.detached(value), tensor_meta=self._tensor_metas[key])
                return proxy
        usual(proxy, value)
        if key is not None:
            self._tensor_metas[key] = proxy.node.meta["tensor_meta"]
        return proxy

    def proxy_call(self, usual: Any, mode: Any, op: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        """Record a call that isn't decomposed, and reads only tensors whose values export doesn't know."""
        if op not in self._plain_ops:
            special = op.name() == "aten::is_nonzero" or torch.Tag.data_dependent_output in op.tags
            self._plain_ops[op] = op.namespace == "aten" and "lift" not in op.name() and not special
        tracer, tensors = mode.tracer, []

        def argument(value: Any) -> Any:
            kind = type(value)
            if kind is FakeTensor:
                tracked = tracer.tensor_tracker.get(value)
                if tracked is not None and tracked.constant is None:
                    tensors.append(value)
                    return tracked.proxy.node
            elif kind is list or kind is tuple:
                return kind(map(argument, value))
            elif kind in LITERALS or kind is float:
                return value
            raise Unusual

        plain = pre_dispatch and self._plain_ops[op] and op not in mode.decomposition_table
        try:
            if not plain or mode.emulate_precision_casts:
                raise Unusual
            arguments = argument(args), {name: argument(value) for name, value in kwargs.items()}
        except Unusual:
            tensors.clear()
        if not tensors:
            return usual(mode, op, pre_dispatch, args, kwargs)
        name = tracer.graph._target_to_str(op.overloadpacket.__name__)
        proxy = tracer.proxy(tracer.create_node("call_function", op, *arguments, name))
        with proxy_tensor._enable_thunkify(tracer):
            result = op(*args, **kwargs)
        return proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=tracer)
