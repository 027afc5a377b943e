"""torch's private API for putting an ``ExportedProgram`` together by hand, and writing it for another host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.serde import schema
from torch._export.verifier import TrainingIRVerifier
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.pt2_archive import _package
from torch.fx.experimental import symbolic_shapes

from trtsplit.common import process
from trtsplit.common.torch_private import pytree

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Shapes:
    """Gives the fake values that an exported graph carries. Working them out never narrows a size's range."""

    def __init__(self) -> None:
        self._env = symbolic_shapes.ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True, export=True)

    def symbol(self, name: str, example: int, least: int, most: int) -> Any:
        if least == most:
            return least
        kind = symbolic_shapes.DimDynamic.DYNAMIC
        symbol = self._env.create_symbol(
            example, ConstantSource(name), kind, positive=None, do_not_specialize_zero_one=True
        )
        self._env.constrain_symbol_range(symbol, least, most)
        return self._env.create_symintnode(symbol, hint=example)

    def unknown(self, is_size: bool = True) -> torch.SymInt:
        """An integer that depends on data."""
        with self._env.ignore_fresh_unbacked_symbols():
            number: torch.SymInt = self._env.create_unbacked_symint()
        if is_size:
            torch._check(number >= 0)
        return number

    @staticmethod
    def assume(condition: Any) -> None:
        """Take note of what a graph asserts about a size that depends on data."""
        if isinstance(condition, torch.SymBool) and condition.node.hint is None:
            torch._check(condition)

    @contextlib.contextmanager
    def inferring(self) -> Iterator[None]:
        with (
            torch.no_grad(),
            self._mode,
            enable_python_dispatcher(),
            self._env.suppress_guards(),
            self._env.ignore_fresh_unbacked_symbols(),
        ):
            yield

    def empty(self, shape: Any, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
        with self.inferring():
            return torch.empty(shape, dtype=dtype, device=device)

    def moved(self, values: Any, device: torch.device | str) -> Any:
        """``values``, with a fake tensor on ``device`` for each tensor among them."""
        with self.inferring():
            return pytree.tree_map_only(
                torch.Tensor,
                lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device),
                values,
            )

    def ranges(self, gm: fx.GraphModule) -> dict[Any, Any]:
        """The range of each integer symbol in ``gm`` and its bodies."""
        graphs = [module.graph for module in gm.modules() if isinstance(module, fx.GraphModule)]
        values = pytree.tree_leaves([node.meta.get("val") for graph in graphs for node in graph.nodes])
        sizes = [size for v in values for size in (v.shape if isinstance(v, torch.Tensor) else [v])]
        symbols = {s for size in sizes if isinstance(size, SYMBOLIC) for s in size.node.expr.free_symbols}
        return {s: self._env.var_to_range[s] for s in sorted(symbols, key=str) if s.is_integer}


def program_that_may_write(**fields: Any) -> ExportedProgram:
    """An ``ExportedProgram`` of the kind that ``torch.export.export`` gives, whose ops may work in place."""
    return ExportedProgram(**fields, verifiers=[TrainingIRVerifier])


def save(program: ExportedProgram, file: IO[bytes], places: Mapping[str, torch.device]) -> None:
    """``torch.export.save``, but each weight is marked to be loaded on its device in ``places``.

    torch records the device that a weight is on now, and this host may have no GPU.
    """
    devices = {id(program.state_dict[name]): device for name, device in places.items()}
    describe = _package.serialize_tensor_meta

    def placed(tensor: torch.Tensor) -> Any:
        meta = describe(tensor)
        if device := devices.get(id(tensor)):
            meta.device = schema.Device(type=device.type, index=device.index)
        return meta

    with process.replaced(_package, "serialize_tensor_meta", placed):
        torch.export.save(program, file, pickle_protocol=4)  # the default holds no engine over 3 GiB
