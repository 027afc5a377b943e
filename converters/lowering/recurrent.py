"""Keeps LSTM, GRU and RNN calls whole while torch traces.

torch works out the shapes of such a call by running it step by step, which takes time in proportion to
the length and fixes a dynamic one. So while it traces, an op of ours that only states the shapes stands in.
"""

from __future__ import annotations

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence

from trtsplit.common import process
from trtsplit.common import torch_private as private
from trtsplit.common.torch_bodies import recurrent_modules_calling, retarget
from trtsplit.errors import ModelError
from trtsplit.partitioners.analysis.recurrent import RECURRENT_OPS

_LIBRARY = torch.library.Library("trtsplit", "FRAGMENT")
# Export warns of a list that each recurrent module keeps for itself, and that the user can do nothing about.
_NOISE = r"The tensor attributes? (\S+\._flat_weights\[\d+\],? )+w"


def _shapes(x: Tensor, hx: Any, *options: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = options
    states = [hx] if isinstance(hx, Tensor) else hx
    width = states[0].shape[2] * (1 + bidirectional)
    output = x.new_empty(x.shape[batch_first], x.shape[not batch_first], width)
    return output.transpose(0, 1) if batch_first else output, *(x.new_empty(state.shape) for state in states)


def _stand_in(op: Any) -> Any:
    name, signature = op.overloadpacket.__name__, str(private.schema(op)).partition("(")[2]
    _LIBRARY.define(f"{name}({signature}", tags=(torch.Tag.nondeterministic_seeded,))
    _LIBRARY.impl(name, op, "CompositeExplicitAutograd")
    torch.library.register_fake(f"trtsplit::{name}", _shapes, lib=_LIBRARY)
    return getattr(torch.ops.trtsplit, name).default


_STAND_INS = {op: _stand_in(op) for op in RECURRENT_OPS}
_ORIGINALS = {ours: op for op, ours in _STAND_INS.items()}


def for_shapes(op: Any) -> Any:
    """What to call on fake tensors in place of ``op``: itself, unless it is a recurrent layer."""
    return _STAND_INS.get(op, op)


def _swap(table: dict[Any, Any], gm: fx.GraphModule) -> None:
    found = [node for op in table for node in gm.graph.find_nodes(op="call_function", target=op)]
    for node in found:
        retarget(node, table[node.target])
        if "original_aten" in node.meta:
            node.meta["original_aten"] = node.target
    if found:
        gm.recompile()
    for node in gm.graph.find_nodes(op="get_attr"):
        inner = private.fetch(gm, str(node.target))
        if isinstance(inner, fx.GraphModule) and not any("autocast" in str(u.target) for u in node.users):
            _swap(table, inner)


#: Put our ops in place of torch's in a graph and those that it runs, and take them out again.
hide, reveal = partial(_swap, _STAND_INS), partial(_swap, _ORIGINALS)


def _routed(name: str, thread: int) -> Callable[..., Any]:
    """What a recurrent module calls in place of the function ``name`` while ``thread`` exports."""
    ours, theirs = getattr(torch.ops.trtsplit, name).default, getattr(torch, name)

    def call(*args: Any) -> Any:
        traced = torch.compiler.is_dynamo_compiling() or threading.get_ident() == thread
        # The form for packed sequences has a list for its fourth argument. Autocast picks dtypes op by op.
        casts = not args[0].is_meta and torch.is_autocast_enabled(args[0].device.type)
        whole = traced and isinstance(args[3], bool) and not casts
        return (ours if whole else theirs)(*args)

    return call


@contextlib.contextmanager
def kept_whole(model: nn.Module) -> Iterator[None]:
    """Export ``model`` in this block, then call ``reveal`` on the program's graph."""
    if not any(isinstance(module, nn.RNNBase) for module in model.modules()):
        yield
        return
    names = [op.overloadpacket.__name__ for op in RECURRENT_OPS]
    calls = {name: _routed(name, threading.get_ident()) for name in names}
    try:
        with recurrent_modules_calling(calls), process.ignoring_warning(_NOISE):
            yield
    except Exception as error:
        held = (
            item for frame, _ in traceback.walk_tb(error.__traceback__) for item in frame.f_locals.values()
        )
        if any(isinstance(item, PackedSequence) for item in held):
            raise ModelError(
                f"{type(model).__name__} can't be exported: torch.export doesn't take a PackedSequence. "
                "Pass the padded batch, and pick each sequence's last step from the output by its length."
            ) from error
        raise
