"""The two drop-ins for Torch-TensorRT's partitioners, and the switch that puts them in their place."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Collection, Iterator
from numbers import Real
from typing import Any

from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.process import collect_if_owed, exclusive
from trtsplit.converters.torch_trt import host
from trtsplit.errors import SettingsError
from trtsplit.partitioners.analysis import selectors, values
from trtsplit.partitioners.placement.options import check_flag, unknown_setting
from trtsplit.pipeline.partition import check_graph
from trtsplit.pipeline.settings import take_options

log = logging.getLogger("trtsplit")


def fast_partition(
    gm: fx.GraphModule,
    min_block_size: int = 5,
    torch_executed_ops: Collection[Any] | None = None,
    require_full_compilation: bool = False,
    skip_fusion: bool = False,
    *,
    torch_executed_modules: Collection[Any] | None = None,
    assume_full_support: bool = False,
    **controls: Any,
) -> tuple[fx.GraphModule, Any]:
    """A drop-in for ``torch_tensorrt.dynamo.partitioning.fast_partition``.

    ``skip_fusion`` and ``assume_full_support`` are shortcuts there and change nothing here.
    ``controls`` are those of ``enabled``; ``heal`` and ``recover`` are off unless given.
    """
    common = (min_block_size, torch_executed_ops, require_full_compilation, torch_executed_modules)
    return _drop_in(gm, True, *common, controls)


def global_partition(
    gm: fx.GraphModule,
    min_block_size: int = 5,
    torch_executed_ops: Collection[Any] | None = None,
    require_full_compilation: bool = False,
    *,
    torch_executed_modules: Collection[Any] | None = None,
    **controls: Any,
) -> tuple[fx.GraphModule, Any]:
    """A drop-in for ``torch_tensorrt.dynamo.partitioning.global_partition``; see ``fast_partition``."""
    common = (min_block_size, torch_executed_ops, require_full_compilation, torch_executed_modules)
    return _drop_in(gm, False, *common, controls)


CONTROLS = (
    "torch_executed_modules",
    "keep_whole_modules",
    "max_engines",
    "max_engine_bytes",
    "heal",
    "recover",
    "check_values",
)


def check_controls(controls: dict[str, Any]) -> None:
    for name, value in controls.items():
        if name not in CONTROLS:
            raise unknown_setting(name, CONTROLS)
        if name in ("heal", "recover", "check_values"):
            check_flag(name, value)


def _drop_in(
    gm: fx.GraphModule,
    fast: bool,
    block_size: int,
    ops: Any,
    full: bool,
    modules: Any,
    controls: dict[str, Any],
) -> tuple[fx.GraphModule, Any]:
    check_graph(gm)
    check_controls(controls)
    collect_if_owed()
    with host.session():  # first, since Torch-TensorRT defines ops that the user may have named
        from trtsplit.pipeline import contract

        # Stock checks none of these arguments, so they are taken here in any form that works there.
        controls.update(
            use_fast_partitioner=fast,
            min_block_size=max(math.ceil(block_size), 0) if isinstance(block_size, Real) else block_size,
            torch_executed_ops=[
                op for op in selectors.as_list("torch_executed_ops", ops) if _is_op(op, gm.graph)
            ],
            require_full_compilation=bool(full),
            torch_executed_modules=modules,
        )
        options = take_options(controls, gm.graph)
        heal, recover = (controls.get(name, False) and _has_shapes(gm) for name in ("heal", "recover"))
        check_values = controls.get("check_values", recover) and _has_shapes(gm)
        return contract.partition(gm, options, heal, recover, check_values)


def _has_shapes(gm: fx.GraphModule) -> bool:
    """Whether each node's shape is known or can be inferred. Without, converters can't be tried."""
    inputs = list(map(values.value_of, gm.graph.find_nodes(op="placeholder")))
    if private.fake_mode_of(inputs) is not None:
        return not any(value is values.MISSING for value in inputs)
    return all(values.value_of(node) is not values.MISSING for node in gm.graph.nodes if node.op != "output")


def _is_op(op: Any, graph: fx.Graph) -> bool:
    try:
        selectors.op_names([op], graph)
    except SettingsError as error:
        log.warning("%s It is ignored.", error)
        return False
    return True


_patches = contextlib.ExitStack()
_active: dict[str, Any] | None = None  # what ``_patches`` were made with
#: The controls outside any ``enabled`` block, then those of each open one; None is off. The last are in force.
_wanted: dict[object, dict[str, Any] | None] = {None: None}


def enable(**controls: Any) -> None:
    """Make Torch-TensorRT's compile, refit and ``torch.compile`` backend use our partitioners.

    Its ``use_fast_partitioner`` picks between them. ``controls`` are the settings that it has no
    argument for: ``torch_executed_modules``, ``keep_whole_modules``, ``max_engines``,
    ``max_engine_bytes``, ``heal`` (off), ``recover`` (on) and ``check_values`` (as ``recover``).
    Another call replaces them.
    """
    with exclusive():
        _switch(controls)
        _wanted[next(reversed(_wanted))] = controls


def disable() -> None:
    """Undo ``enable``. Nothing stays patched."""
    with exclusive():
        _switch(None)
        _wanted[next(reversed(_wanted))] = None


@contextlib.contextmanager
def enabled(**controls: Any) -> Iterator[None]:
    """``enable`` for the length of a ``with`` block, after which things are as they were before it.

    The switch is one for all threads. Where their blocks overlap, the latest that is still open holds.
    """
    block = object()
    with exclusive():
        _switch(controls)
        _wanted[block] = controls
    try:
        yield
    finally:
        with exclusive():
            del _wanted[block]
            _switch(next(reversed(_wanted.values())))


def _switch(controls: dict[str, Any] | None) -> None:
    global _active
    if controls is None:
        _patches.close()
        _active = None
    else:
        check_controls(controls)
        modules = take_options(dict(controls)).torch_executed_modules
        extra = {"recover": True, **controls, "torch_executed_modules": modules}
        if extra == _active:  # patching anew would leave another thread's compile unpatched for a moment
            return
        with host.session():
            from trtsplit.converters.patches import patched

            _switch(None)
            _patches.enter_context(patched(fast_partition, global_partition, extra))
        _active = extra
