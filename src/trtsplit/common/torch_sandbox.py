"""torch's private API for tracing one call apart from its graph: kernels, fake tensors, shape environments."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._python_dispatch import TorchDispatchMode

from trtsplit.common import torch_private as private

__all__ = ["TorchDispatchMode"]

# Guards made in these functions of torch's only choose strides, on which no value depends.
_PICKS_STRIDES = re.compile(r"_prims_common.* in (\w*contiguous\w*|\w*channels_last\w*|should_swap|ge)\b")


def op_of(op: object) -> object:
    """The overload behind a ``torch.library.custom_op``; anything else as it is."""
    return op._opoverload if isinstance(op, torch.library.CustomOpDef) else op


def composite_kernel(op: private.OpOverload) -> Callable[..., Any]:
    """Torch's own definition of ``op`` in other ops, even while export has put a table's in its place."""
    return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def torch_rule(op: private.OpOverload) -> Callable[..., Any] | None:
    """What torch's decomposition tables hold for ``op``."""
    composite = private.has_kernel(op, "CompositeImplicitAutograd")
    return torch._decomp.decomposition_table.get(op) or (op.decompose if composite else None)


def without_autocast() -> Any:
    """A context that suspends the caller's autocast. A lowered graph has its casts in it already."""
    return torch._C._DisableAutocast()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Real tensors and plain dispatch, even inside ``torch.compile`` or an autocast region."""
    with private.real_tensors(), torch._guards.tracing(None), without_autocast(), torch.no_grad():
        yield


@contextlib.contextmanager
def faking(like: Any) -> Iterator[None]:
    """New tensors are fakes that belong with those in ``like``, and no shape guard is recorded."""
    mode = private.fake_mode_of(private.pytree.tree_leaves(like)) or FakeTensorMode()
    quiet = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with mode, quiet, enable_python_dispatcher():
        yield


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def tensor_meta(tensor: torch.Tensor) -> Any:
    """What a node's ``meta["tensor_meta"]`` holds."""
    return _extract_tensor_metadata(tensor, include_contiguity=False)


def guards_known_to(size: Any) -> list[Any]:
    """All that tracing has assumed so far in the graph that ``size`` is from."""
    return [guard.expr for guard in size.node.shape_env.guards]


class Fakery:
    """Fake tensors with a shape environment of their own, so that tracing adds no guard to any other.

    ``symbols`` has each one's least, greatest and example value, and ``facts`` are known to hold.
    """

    def __init__(self, symbols: Mapping[Any, tuple[Any, Any, int | None]], facts: Iterable[Any]) -> None:
        self._env = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        for symbol, (lower, upper, hint) in symbols.items():
            if hint is not None:
                self._env.add_backed_var_to_val(symbol, hint)
            self._env.constrain_symbol_range(symbol, lower, upper)
        for fact in facts:
            self._env.evaluate_expr(fact)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self._mode, enable_python_dispatcher():
            yield

    def size_like(self, size: Any) -> Any:
        return self._env.create_symintnode(size.node.expr, hint=size.node.hint)

    def assumptions(self) -> list[Any]:
        """The conditions on sizes that the values traced so far depend on."""
        checks = [check.expr for group in self._env.deferred_runtime_asserts.values() for check in group]
        return [g.expr for g in self._env.guards if not _PICKS_STRIDES.search(str(g.sloc))] + checks

    def has_sizes_from_data(self) -> bool:
        return bool(self._env.pending_fresh_unbacked_symbols)
