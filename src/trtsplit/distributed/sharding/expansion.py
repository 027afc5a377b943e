"""Rewrites an exported graph into one rank's graph, in one walk."""

import dataclasses
import hashlib
import operator
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.distributed.tensor.parallel import ParallelStyle
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from trtsplit.common import torch_private
from trtsplit.common.process import paused_gc
from trtsplit.distributed.sharding import local_ops
from trtsplit.distributed.sharding.collectives import gather, lower_collectives, scatter
from trtsplit.distributed.sharding.propagation import Propagator
from trtsplit.distributed.sharding.rank_module import RankModule, RankState, Weight, build_module, exact
from trtsplit.distributed.sharding.rules import (
    MEAN,
    REPLICATE,
    Call,
    Operand,
    UnevenSplitError,
    argument,
    fits,
)
from trtsplit.distributed.sharding.source import Source, draws
from trtsplit.distributed.sharding.styles import check_plan, modules_of, read_plan
from trtsplit.distributed.torch_private import collectives, split_of
from trtsplit.errors import ModelError, SettingsError

aten = torch.ops.aten

# The ops that take the shape of their result as an argument.
_SIZED = {aten.reshape.default, aten.expand.default, aten.unflatten.int}
_SQUEEZES = {aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}
# Local tensors have other strides than the exported ones, and a reshape works for any.
_STRIDE_FREE: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}
_NEEDS_STRIDES = {aten.view_as_complex.default, aten.view.dtype, aten.take_along_dim.default}
_READS_STORAGE = {aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default}


def expand(
    exported_program: ExportedProgram,
    mesh: DeviceMesh,
    plan: Mapping[str, ParallelStyle],
    *,
    layout: bool = True,
) -> RankModule:
    """This rank's part of a tensor-parallel model, called like the original.

    ``plan`` maps module globs to ``ColwiseParallel``, ``RowwiseParallel`` or ``SequenceParallel``, and
    ``mesh`` has one dimension. The result holds a copy of this rank's shards, or meta tensors if the
    program was exported on the meta device. Nothing is sent. ``layout=False`` turns off the pass that
    removes copies around all-gathers and reduce-scatters.
    """
    if not isinstance(exported_program, ExportedProgram):
        raise ModelError(
            f"expand takes the result of torch.export.export, not {type(exported_program).__name__}."
        )
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise SettingsError(f"expand needs a 1-D DeviceMesh, such as mesh['tp'], not {mesh!r}.")
    if mesh.get_coordinate() is None:
        raise SettingsError(f"This rank isn't in {mesh!r}.")
    check_plan(plan)
    device = torch.empty(0, device=mesh.device_type).device
    place = (str(mesh.get_group().group_name), mesh.size(), mesh.get_local_rank())
    source = Source(exported_program, device)
    with paused_gc():
        walk = _Walk(source, plan, *place)
        walk.run()
        lower_collectives(walk.graph, walk.whole, place[0], place[1], layout)
        program = GraphModule(walk.attributes, walk.graph)
    if walk.replicated:
        first = next(iter(walk.replicated.values()))
        warnings.warn(
            f"{len(walk.replicated)} ops gather their operands and run whole on every rank. The first: "
            f"{first}. The module's `replicated` lists them all.",
            stacklevel=2,
        )
    walk.digest.update(bytes([bool(layout)]))
    state = RankState(
        source.program, program, walk.weights, walk.replicated, place, device, walk.digest.hexdigest()
    )
    return build_module(state, source.tensors)


@dataclasses.dataclass(slots=True)
class _Held:
    """How the ranks hold one value of the exported graph."""

    node: Node
    placement: Any = REPLICATE  # a tuple of placements if the value is a tuple
    module: str | None = None  # the planned module that it last came through, if any
    moved: dict[Placement, Node] = dataclasses.field(default_factory=dict)  # the same value, placed otherwise


def _literal_text(value: Any) -> str:
    """The same on every rank for the same argument, so devices and objects show only their kind."""
    return repr(value) if isinstance(value, Node | int | float | str | torch.dtype) else type(value).__name__


class _Walk:
    def __init__(
        self, source: Source, plan: Mapping[str, ParallelStyle], group: str, ranks: int, rank: int
    ) -> None:
        self.source, self.group, self.ranks, self.rank = source, group, ranks, rank
        self.demands = read_plan(source.program.graph, source.names, plan)
        self.propagator = Propagator(ranks)
        self.graph = Graph()
        self.held: dict[Node, _Held] = {}
        self.whole: dict[Node, Any] = {}  # the exported value that each new node holds a part of
        self.attributes: dict[str, Any] = {}
        self.weights: dict[str, Weight] = {}
        self.replicated: dict[str, str] = {}
        self.digest = hashlib.sha256()
        self.meta: dict[str, Any] = {}

    def run(self) -> None:
        for node in self.source.program.graph.nodes:
            self.meta = {
                key: node.meta[key] for key in ("nn_module_stack", "stack_trace") if key in node.meta
            }
            if node.op == "placeholder":
                self.held[node] = self._placeholder(node)
            elif node.op == "get_attr":
                self.attributes[node.target] = self.source.attribute(node.target)
                self.held[node] = _Held(self.graph.get_attr(node.target))
            elif node.op == "output":
                self._output(node)
            elif node.target is not aten._assert_tensor_metadata.default:  # the inputs are checked instead
                self.held[node] = self._call(node)
                if demand := self.demands.outputs.get(node):
                    self.held[node] = self._as_demanded(self.held[node], node, *demand)
            if held := self.held.get(node):
                value = node.meta.get("val")
                shape = [s if isinstance(s, int) else -1 for s in getattr(value, "shape", ())]
                call = map_aggregate((node.args, node.kwargs), _literal_text)
                self.digest.update(
                    f"{node.name}{call}{held.placement!r}{shape}{getattr(value, 'dtype', '')}".encode()
                )

    def _emit(self, op: Any, *args: Any, whole: Any = None) -> Node:
        return self._note(self.graph.call_function(op, args), whole)

    def _note(self, new: Node, whole: Any) -> Node:
        new.meta.update(self.meta)
        if isinstance(whole, Tensor):
            self.whole[new] = whole
        return new

    # ---- The ends of the graph

    def _placeholder(self, node: Node) -> _Held:
        new = self._note(self.graph.placeholder(node.name), node.meta.get("val"))
        name = self.source.names.get(node)
        if name not in self.source.tensors:
            return _Held(new)
        placement, module = self.demands.weights.get(name, (REPLICATE, None))
        self._check_fit(node, placement, module, f"its weight {name!r}")
        tensor, aliases = self.source.tensors[name], self.source.aliases[name]
        self.weights[name] = Weight(tuple(tensor.shape), placement, aliases, self.source.needed(name))
        return _Held(new, placement, module)

    def _output(self, node: Node) -> None:
        outputs, writes = [], []
        values: Any = node.args[0]
        for value, spec in zip(values, self.source.program.graph_signature.output_specs):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(map_arg(value, self._finished))
            else:
                for target in self.source.written(spec):
                    held = self.held[target]
                    writes.append((held.node, self._move(self.held[value], value, held.placement)))
        for write in writes:
            self._emit(aten.copy_.default, *write)
        self.graph.output(tuple(outputs))

    def _finished(self, node: Node) -> Node:
        held, value = self.held[node], node.meta.get("val")
        new = self._move(held, node, REPLICATE)
        if held.module is not None and isinstance(value, Tensor) and _order(value) == sorted(_order(value)):
            return self._emit(aten.contiguous.default, new)
        return new

    # ---- Moving values

    def _check_fit(self, node: Node, placement: Placement, module: str | None, what: str) -> None:
        if (split := split_of(placement)) and not fits(
            operand := _operand(node.meta["val"]), placement, self.ranks
        ):
            size = operand.sizes[split[0]]
            fix = "" if isinstance(size, int) else f" Export it as {self.ranks} * Dim(...)."
            raise SettingsError(
                f"Module {module!r} can't be sharded: dimension {split[0]} of {what} has size {size}, "
                f"which doesn't divide by {self.ranks} ranks.{fix}"
            )

    def _as_demanded(self, held: _Held, node: Node, placement: Placement, module: str) -> _Held:
        self._check_fit(node, placement, module, f"the activation {node.name!r}")
        if placement.is_partial() and held.placement != placement:
            raise SettingsError(f"Module {module!r} can't give a partial output: it doesn't sum over ranks.")
        new = self._move(held, node, placement)
        self.digest.update(f"{placement!r}".encode())
        return _Held(new, placement, module, held.moved | {held.placement: held.node})

    def _move(self, held: _Held, node: Node, target: Placement) -> Node:
        """The node that has ``held``'s value placed as ``target``. Each move is made only once."""
        source, value = held.placement, node.meta.get("val")
        if source == target or isinstance(source, tuple):
            return held.node
        if target in held.moved:
            return held.moved[target]
        split = split_of(target)
        if source.is_partial() and target.is_shard() and REPLICATE not in held.moved:
            new = self._emit(scatter, held.node, target.dim, whole=value)  # type: ignore[attr-defined]
            if source == MEAN:
                new = self._emit(aten.div.Tensor, new, self.ranks, whole=value)
        elif split:
            whole = self._move(held, node, REPLICATE)
            new = self._emit(local_ops.take_shard, whole, *split, self.rank, self.ranks, whole=value)
        elif target.is_partial():  # a bias, which each rank adds a share of
            new = self._emit(aten.div.Tensor, self._move(held, node, REPLICATE), self.ranks, whole=value)
        elif source.is_partial():
            new = self._collective(collectives.all_reduce.default, held.node, "sum", whole=value)
            if source == MEAN:
                new = self._emit(aten.div.Tensor, new, self.ranks, whole=value)
        else:
            dim, blocks = split_of(source)  # type: ignore[misc]
            if blocks == 1:
                new = self._emit(gather, held.node, dim, whole=value)
            else:
                new = self._emit(
                    gather, self._emit(aten.unflatten.int, held.node, dim, [blocks, -1]), dim + 1
                )
                new = self._emit(aten.flatten.using_ints, new, dim, dim + 1, whole=value)
        held.moved[target] = new
        return new

    def _collective(self, op: Any, operand: Node, setting: Any, whole: Any) -> Node:
        started = self._emit(op, self._emit(aten.contiguous.default, operand), setting, self.group)
        return self._emit(collectives.wait_tensor.default, started, whole=whole)

    # ---- Ops

    def _call(self, node: Node) -> _Held:
        op: Any = node.target
        value = node.meta.get("val")
        inputs = {arg: self._input(node, arg) for arg in node.all_input_nodes}
        # A sharded input says best where a shard came from.
        modules = [h for h in inputs.values() if h.module is not None]
        module = min(modules, key=lambda h: h.placement == REPLICATE).module if modules else None
        first = inputs.get(node.args[0]) if node.args and isinstance(node.args[0], Node) else None

        if op is operator.getitem and first and isinstance(first.placement, tuple):
            new = self._copy(node, op, (first.node, node.args[1]), {})
            return _Held(new, first.placement[node.args[1]], module)  # type: ignore[index]
        if op is aten.sym_size.int and first:
            size = self._copy(node, op, (first.node, node.args[1]), {})
            split = split_of(first.placement)
            sharded = split and split[0] == node.args[1] % node.args[0].meta["val"].ndim  # type: ignore[union-attr]
            return _Held(self._emit(operator.mul, size, self.ranks) if sharded else size)
        if op is aten.sym_numel.default and first:
            count = self._copy(node, op, (first.node,), {})
            return _Held(self._emit(operator.mul, count, self.ranks) if split_of(first.placement) else count)
        if first and first.module is not None and _is_identity(node):
            return first

        tensors: list[Node] = []
        map_arg((node.args, node.kwargs), lambda a: tensors.append(a) if _is_tensor(a) else None)
        wanted, outputs = self._choose(node, tensors, inputs, module)
        moved = iter([self._move(inputs[arg], arg, p) for arg, p in zip(tensors, wanted)])

        def localize(arg: Any) -> Any:
            if not isinstance(arg, Node):
                return self.source.literal(arg)
            if not _is_tensor(arg):
                return inputs[arg].node
            return self._restrided(next(moved), arg, node) if inputs[arg].module is not None else next(moved)

        args, kwargs = map_aggregate((node.args, node.kwargs), localize)
        if module is not None:
            op, args, kwargs = self._adapt(node, args, dict(kwargs), outputs[0] if outputs else REPLICATE)
        new = self._copy(node, op, args, kwargs)
        producer = node.args[0] if op is operator.getitem else node
        if isinstance(value, Tensor) and draws(producer, self.source.program.graph_module):
            # Every rank must go on with the same numbers.
            new = self._collective(collectives.broadcast.default, new, 0, whole=value)
        if isinstance(value, tuple | list):
            return _Held(new, outputs or (REPLICATE,) * len(value), module)
        return _Held(new, outputs[0] if outputs else REPLICATE, module)

    def _input(self, node: Node, arg: Node) -> _Held:
        held = self.held[self.source.as_read_by(node, arg, self.demands.weights)]
        demand = self.demands.inputs.get((node, arg))
        return self._as_demanded(held, arg, *demand) if demand else held

    def _choose(
        self, node: Node, tensors: list[Node], inputs: dict[Node, _Held], module: str | None
    ) -> tuple[tuple[Placement, ...], tuple[Placement, ...]]:
        """The placements of ``node``'s tensor arguments and of its results; none if those are whole."""
        whole = (REPLICATE,) * len(tensors)
        held = [inputs[arg].placement for arg in tensors]
        if all(placement == REPLICATE for placement in held):
            return whole, ()
        if not isinstance(node.target, torch_private.OpOverload):
            reason = "has no sharding rule"
        elif node.meta.get("unbacked_bindings"):
            reason = "gives a size that depends on the data"
        elif not isinstance(node.meta.get("val"), Tensor | tuple | list):
            reason = "gives no tensor"
        elif draws(node, self.source.program.graph_module):
            reason = "is random"
        else:
            try:
                strategy, reason = self.propagator.choose(_describe(node, tensors, held))
            except UnevenSplitError as error:
                raise SettingsError(
                    f"Module {module!r} can't be sharded: {node.name!r} then {error}, such as attention "
                    f"heads, which doesn't divide by {self.ranks} ranks. Use fewer ranks, or give the module "
                    "output_layouts=Replicate()."
                ) from None
            if not reason:
                return strategy
        if any(map(split_of, held)):
            where = next(reversed(modules_of(node).values()), "")
            self.replicated[node.name] = f"{node.target} {reason}" + (f", in {where!r}" if where else "")
        return whole, ()

    def _adapt(
        self, node: Node, args: Any, kwargs: dict[str, Any], output: Placement
    ) -> tuple[Any, Any, Any]:
        """The op and arguments that give this rank's part of ``node``."""
        op = _STRIDE_FREE.get(node.target, node.target)
        split = split_of(output)
        if op is aten.embedding.default:
            # The other arguments are only for gradients, and padding_idx may be another rank's row.
            if output.is_partial():
                return local_ops.look_up_rows, (*args[:2], self.rank), {}
        elif split and op in _SQUEEZES:  # a rank's part of a dimension may have size 1
            shape, dims = node.args[0].meta["val"].shape, argument(op, args, kwargs, "dim")  # type: ignore[union-attr]
            dims = range(len(shape)) if dims is None else [dims] if isinstance(dims, int) else dims
            return aten.squeeze.dims, (args[0], [dim for dim in dims if exact(shape[dim]) == 1]), {}
        elif split and op in _SIZED:
            sizes, index = list(args[-1]), split[0]
            if op is aten.unflatten.int:
                index -= args[1] % node.args[0].meta["val"].ndim  # type: ignore[union-attr]
            if 0 <= index < len(sizes):
                if isinstance(sizes[index], Node):
                    sizes[index] = self._emit(operator.floordiv, sizes[index], self.ranks)
                elif sizes[index] != -1:
                    sizes[index] //= self.ranks
            args = (*args[:-1], sizes)
        return op, args, kwargs

    def _restrided(self, new: Node, arg: Node, user: Node) -> Node:
        """``new`` with the strides that ``arg`` was exported with, if ``user`` may depend on them."""
        op, value = user.target, arg.meta["val"]
        opaque = getattr(op, "namespace", "aten") != "aten"
        if op in _READS_STORAGE and exact(value.untyped_storage().nbytes()) != exact(
            value.numel() * value.itemsize
        ):
            raise ModelError(
                f"{user.name!r} reads the storage behind the view {arg.name!r}, which sharding lays out "
                "differently. Call .contiguous() before as_strided."
            )
        if value.ndim and (opaque or op in _NEEDS_STRIDES or op in _READS_STORAGE):
            return self._emit(local_ops.restride, new, _order(value))
        return new

    def _copy(self, node: Node, op: Any, args: Any, kwargs: Any) -> Node:
        new = self.graph.create_node("call_function", op, tuple(args), kwargs, name=node.name)
        return self._note(new, node.meta.get("val"))


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _is_identity(node: Node) -> bool:
    """Whether ``node`` gives its first argument's values. Leaving it out lets a layout pass through."""
    op: Any = node.target
    family = getattr(op, "overloadpacket", None)
    if family is aten.dropout:
        return not argument(op, node.args, node.kwargs, "train") or not argument(
            op, node.args, node.kwargs, "p"
        )
    if family in (aten.to, aten.type_as):
        before, after = node.args[0].meta["val"], node.meta["val"]  # type: ignore[union-attr]
        same = (before.dtype, before.device) == (after.dtype, after.device)
        return same and not argument(op, node.args, node.kwargs, "copy")
    return family in (aten.contiguous, aten.alias)


def _example(size: Any) -> Any:
    """The value that a size had in export; one that depends on the data gets a stand-in."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    hint = torch_private.hint(size)
    return 1009 if hint is None else hint


def _order(value: Tensor) -> list[int]:
    """The dimensions of ``value`` from outermost to innermost in memory."""
    strides = [_example(stride) for stride in value.stride()]
    long = [dim for dim in range(value.ndim) if _example(value.shape[dim]) != 1]
    by_stride = iter(sorted(long, key=lambda dim: -strides[dim]))
    return [next(by_stride) if dim in long else dim for dim in range(value.ndim)]


def _operand(value: Tensor, placement: Placement = REPLICATE) -> Operand:
    shape = tuple(value.shape)
    if all(type(size) is int for size in shape):
        return Operand(shape, shape, value.dtype, placement)
    return Operand(tuple(map(_example, shape)), tuple(map(exact, shape)), value.dtype, placement)


def _describe(node: Node, tensors: list[Node], held: list[Placement]) -> Call:
    operands = tuple(_operand(arg.meta["val"], placement) for arg, placement in zip(tensors, held))
    remaining = iter(operands)

    def described(arg: Node) -> Any:
        return next(remaining) if _is_tensor(arg) else _example(arg.meta.get("val"))

    args, kwargs = map_arg((node.args, node.kwargs), described)
    value = node.meta.get("val")
    values = value if isinstance(value, tuple | list) else [value]
    results = tuple(_operand(v) if isinstance(v, Tensor) else None for v in values)
    dynamic = any(o.shape != o.sizes for o in operands) or not all(map(_is_tensor, node.all_input_nodes))
    return Call(node.target, tuple(args), tuple(kwargs.items()), operands, results, dynamic)
