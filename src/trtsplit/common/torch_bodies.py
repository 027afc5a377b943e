"""torch's private API for tracing recurrent layers, and the graphs inside cond, while_loop, scan and map."""

from __future__ import annotations

import contextlib
import types
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.fx import traceback as fx_traceback

from trtsplit.common import process


def retarget(node: fx.Node, target: Any) -> None:
    """Change the function that ``node`` calls, so that ``find_nodes`` knows of it."""
    table = node.graph._find_nodes_lookup_table
    table.remove(node)
    node.target = target
    table.insert(node)


@contextlib.contextmanager
def traced_with_sources(model: nn.Module) -> Iterator[None]:
    """While ``model`` is exported, let the nodes of its bodies keep their modules and source lines.

    Export has Dynamo trace each body, and then traces the code that Dynamo wrote, which knows neither.
    This also lets Dynamo trace the recurrent layers in a body, keeps it from taking a transformer layer
    for one fused op, and keeps the carries of a scan apart.
    """
    from torch._dynamo.backends import debugging

    original = debugging.make_eager_backend_with_torch_function_modes

    def make_backend(modes: Any) -> Any:
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # it would do so in the body, where a change is refused
                module._update_flat_weights()

        def backend(gm: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            paths = {str(id(module)): path for path, module in model.named_modules()}
            for body in (module for module in gm.modules() if isinstance(module, fx.GraphModule)):
                for node in body.graph.find_nodes(op="call_function", target=torch.ops.higher_order.scan):
                    retarget(node, _scan_distinct)
                    body.recompile()
                if body is not gm:
                    _name_modules(body, paths)
                    body.forward = partial(_interpret, body)
            return original(modes)(gm, *args, **kwargs)

        return backend

    fuses = torch.backends.mha.get_fastpath_enabled

    def fuses_outside_dynamo() -> bool:
        return not torch.compiler.is_dynamo_compiling() and fuses()

    with (
        process.replaced(torch.backends.mha, "get_fastpath_enabled", fuses_outside_dynamo),
        process.replaced(debugging, "make_eager_backend_with_torch_function_modes", make_backend),
        torch._dynamo.config.patch(allow_rnn=True),
    ):
        yield


def recurrent_modules_calling(functions: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """A block in which LSTM, GRU and RNN modules call ``functions`` in place of torch's of those names."""
    stand_in = types.ModuleType("functions")
    cells = {name: getattr(torch, name) for name in dir(torch) if name.endswith("_cell")}
    vars(stand_in).update(cells, **functions)
    return process.replaced(nn.modules.rnn, "_VF", stand_in)


def failed_in_a_body(error: BaseException) -> bool:
    """Whether an export's ``error`` comes from Dynamo, which it runs only on bodies."""
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)


def _name_modules(body: fx.GraphModule, paths: dict[str, str]) -> None:
    """Dynamo knows a module by its id, and by the way to it from the body's closure."""
    for node in body.graph.nodes:
        stack = {}
        for key, (_, kind) in node.meta.get("nn_module_stack", {}).items():
            identity, at, call = key.partition("@")
            if (path := paths.get(identity)) is not None:
                stack[f"{path}{at}{call}"] = (path, f"{kind.__module__}.{kind.__qualname__}")
        node.meta["nn_module_stack"] = stack


def _scan_distinct(body: Any, carried: Any, rows: Any, shared: Any, **kwargs: Any) -> Any:
    """Given one tensor for a carry and for another input, torch would trace a body that reads only one of them."""
    counts = Counter(map(id, (*carried, *shared)))
    carried = [first.clone() if counts[id(first)] > 1 else first for first in carried]
    return torch.ops.higher_order.scan(body, carried, rows, shared, **kwargs)


def _interpret(body: fx.GraphModule, *args: Any) -> Any:
    with fx_traceback.preserve_node_meta():
        return fx.Interpreter(body).run(*args)
