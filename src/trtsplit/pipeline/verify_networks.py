"""Finding the networks that ``verify`` evaluates. Importing this imports no TensorRT."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.export import Dim, ExportedProgram

from trtsplit.common import process
from trtsplit.common.torch_private import pytree
from trtsplit.converters.torch_trt import host
from trtsplit.errors import TrtsplitError
from trtsplit.model import CompiledModel
from trtsplit.partitioners.analysis.draws import draws_undone
from trtsplit.partitioners.plan import Plan
from trtsplit.partitioners.plan_records import Segment
from trtsplit.pipeline.peers import Peers
from trtsplit.pipeline.verify_result import NetworkCheck
from trtsplit.runtime.bodies import engine_segments
from trtsplit.runtime.parts import Parts
from trtsplit.runtime.signature import Signature, Size

if TYPE_CHECKING:
    from trtsplit.converters.torch_trt.settings import BuildSettings

#: The network of an engine inside a loop is evaluated for this many of its calls.
MAX_CALLS = 4


class Networks:
    """Checks each engine's network on the inputs that its segment gets, and keeps what it finds."""

    def __init__(
        self,
        compiled: CompiledModel,
        model: Any,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        rtol: float | None,
        atol: float | None,
    ) -> None:
        parts = compiled._parts
        self.names, self.rtol, self.atol = list(parts.plan.all_engines), rtol, atol
        self.found: dict[str, NetworkCheck] = {}
        self.calls: Counter[str] = Counter()
        self.note, self.obstacle = "", "it didn't run on these inputs"
        self.graphs = engine_segments(parts)
        if request := getattr(compiled._job, "request", None):
            self.build: BuildSettings = request.build
        elif self.graphs:
            try:
                self.graphs, self.build = _convert_again(parts, model, args, kwargs)
                self.note = (
                    "A loaded or copied model holds no network, so they were converted again from the model "
                    "given, with the converters at hand and the default build settings."
                )
            except TrtsplitError as error:
                self.graphs, self.obstacle = {}, "it can't be converted again"
                self.note = (
                    f"Engines hold no network, and the model given can't be converted again: {error}\n"
                    "To check the networks, verify a new compile that has the same settings."
                )

    def check(self, name: str, plan: Plan, segment: Segment, inputs: Sequence[Any]) -> NetworkCheck | None:
        self.calls[name] += 1
        known = self.found.get(name)
        if name not in self.graphs or self.calls[name] > MAX_CALLS or (known and known.wrong):
            return known
        from trtsplit.pipeline.verify_ops import check_network

        with draws_undone(self.graphs[name]):
            found = check_network(
                name, plan, segment, self.graphs[name], self.build, inputs, self.rtol, self.atol
            )
        if known:
            found = found._replace(
                max_error=max(known.max_error, found.max_error), unchecked=known.unchecked or found.unchecked
            )
        self.found[name] = found
        return found

    def results(self) -> tuple[NetworkCheck, ...]:
        missed = [
            NetworkCheck(name, unchecked=self.obstacle) for name in self.names if name not in self.found
        ]
        return (*self.found.values(), *missed)


def _convert_again(
    parts: Parts, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[dict[str, fx.GraphModule], BuildSettings]:
    """Lower ``model`` and cut it by the Plan of ``parts``. Builds nothing."""
    if parts.ranks is not None:
        raise TrtsplitError("it is one rank of a sharded model.")
    with host.session(), process.quiet(logging.WARNING):
        from trtsplit.pipeline.job import Job
        from trtsplit.pipeline.stages import Request

        plan = parts.plan
        inside = [own.node(name) for own, segment in plan.all_engines.values() for name in segment.nodes]
        doubles = any(node.dtype == "float64" for node in inside)
        settings = {"plan": plan, "dryrun": True, "check_values": False, "truncate_double": doubles}
        request = Request.of(settings, Peers(model))
        if parts.versions.get("trtsplit", "").startswith("0.1.") and plan.edition == 1:
            # That release had no converters of its own, so its engines are like these networks.
            request = replace(request, build=replace(request.build, own_converters=False))

        def convert(*example: Any) -> tuple[dict[str, fx.GraphModule], BuildSettings]:
            job = Job(request, model, *example)
            return engine_segments(job.run()), job.request.build

        if isinstance(model, ExportedProgram):
            return convert(args, kwargs, None)
        example = _as_compiled(parts.signature, args, kwargs, named=True)
        try:
            return convert(*example)
        except TrtsplitError:
            if example[2] is None:
                raise
        # The compile may have had Dim.DYNAMIC or Dim.AUTO, which let export assume more than a range.
        return convert(*_as_compiled(parts.signature, args, kwargs, named=False))


def _as_compiled(
    signature: Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any], named: bool
) -> tuple[Any, Any, Any]:
    """Examples and dynamic shapes that export a model with ``signature``: named ``Dim``s, or else hints."""
    symbols: dict[str, tuple[int, int]] = {}
    flat = signature.flatten(args, kwargs)
    for entry in signature.inputs:
        for size in (size for size in entry.sizes if isinstance(size, Size)):
            symbols[size.symbol] = tuple((end - size.offset) // size.scale for end in (size.least, size.most))  # type: ignore[assignment]
    dims = {
        symbol: Dim(f"size{i}", min=max(low, 0), max=high)
        for i, (symbol, (low, high)) in enumerate(symbols.items())
    }
    shapes = torch.export.ShapesCollection()
    integers = {}
    for i, (entry, value) in enumerate(zip(signature.inputs, flat)):
        dynamic = {axis: size for axis, size in enumerate(entry.sizes) if isinstance(size, Size)}
        if dynamic and entry.dtype is None:
            integers[i] = Dim.DYNAMIC(min=dynamic[0].least, max=dynamic[0].most)
            flat[i] = max(value, 2)
        elif dynamic:
            # Export takes a size of 0 or 1 for a fixed one. It reads no values, so zeros will do.
            sizes = list(value.shape)
            for axis, size in dynamic.items():
                sizes[axis] = max(sizes[axis], 2 * size.scale + size.offset)
            flat[i] = value.detach() if sizes == list(value.shape) else value.new_zeros(sizes)
            shapes[flat[i]] = {
                axis: _derived(dims[size.symbol], size)
                if named
                else Dim.DYNAMIC(min=size.least, max=size.most)
                for axis, size in dynamic.items()
            }
    args, kwargs = pytree.tree_unflatten(flat, signature.in_spec)
    if not integers:
        return args, kwargs, shapes if dims else None
    leaves = [
        integers.get(i) or (shapes[x] if torch.is_tensor(x) else None) or None for i, x in enumerate(flat)
    ]
    positional, keywords = pytree.tree_unflatten(leaves, signature.in_spec)
    return args, kwargs, (*positional, *keywords.values())


def _derived(dim: Any, size: Size) -> Any:
    dim = dim if size.scale == 1 else size.scale * dim
    return dim + size.offset if size.offset else dim
