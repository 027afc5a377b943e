"""The module that expand returns: one rank's weights under their original names, and its graph."""

import hashlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import sympy
import torch
from torch import Tensor, nn
from torch.distributed.tensor import Placement
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta

from trtsplit.common import torch_private
from trtsplit.common.torch_private import pytree
from trtsplit.distributed.ranks import Ranks
from trtsplit.distributed.sharding.local_ops import take_shard
from trtsplit.distributed.torch_private import split_of
from trtsplit.errors import ModelError, summary
from trtsplit.runtime.guards import check_guards, guards_of


class Weight(NamedTuple):
    """A parameter, buffer or constant of the whole model."""

    shape: tuple[int, ...]
    placement: Placement
    aliases: tuple[str, ...]  # all the names of the tensor, more than one if it is tied
    needed: bool  # it is in the state dict: it was there before, or it has no value yet

    def part(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        """The view of ``whole`` that ``rank`` holds."""
        split = split_of(self.placement)
        return take_shard(whole, *split, rank, ranks) if split else whole


class RankModule(nn.Module):
    """One rank's part of a model. Every rank passes the whole inputs and gets the whole outputs."""

    def __init__(self, state: "RankState") -> None:
        super().__init__()
        self._trtsplit = state

    @property
    def graph(self) -> Graph:
        """This rank's graph. It takes the weights, then the flattened inputs."""
        return self._trtsplit.program.graph

    @property
    def placements(self) -> dict[str, Placement]:
        """How the ranks hold each weight, by name."""
        return {name: weight.placement for name, weight in self._trtsplit.weights.items()}

    @property
    def replicated(self) -> dict[str, str]:
        """The nodes whose sharded operands are gathered so that every rank can run them whole, and why."""
        return dict(self._trtsplit.replicated)

    @property
    def _trtsplit_ranks(self) -> Ranks:
        """What trtsplit.compile needs to keep the ranks in step."""
        state = self._trtsplit
        as_cut = state.versions == _versions(self)
        return Ranks(*state.place, graph=state.digest, weights=state.sample if as_cut else "")

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Give uninitialized storage to the weights on the meta device. Tied ones stay tied.

        A weight that has a value keeps it, as it may be one that no checkpoint holds.
        """
        made: dict[Tensor, Tensor] = {}
        for name in self._trtsplit.weights:
            registry, key = torch_private.slots(self, name)[-1]
            old = registry[key]
            if old not in made:
                new = torch.empty_like(old, device=device) if old.is_meta else old.to(device)
                wrap = isinstance(old, nn.Parameter) and new is not old
                made[old] = nn.Parameter(new, requires_grad=False) if wrap else new
            registry[key] = made[old]
        return self

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = self._trtsplit
        inputs = state.signature.flatten(args, kwargs)
        weights = tensors_of(self)
        if empty := [name for name, tensor in weights.items() if tensor.is_meta and name in state.read]:
            raise ModelError(
                f"{len(empty)} weights, such as {empty[0]!r}, are on the meta device and have no values. "
                "Load them with trtsplit.distributed.scatter_weights."
            )
        lifted = [weights.get(name, state.objects.get(name)) for name in state.lifted]
        if torch.compiler.is_exporting():
            with preserve_node_meta():  # so that the new graph knows the original modules
                outputs = Interpreter(state.program).run(*lifted, *inputs)
        else:
            if not state.agreed:
                self._trtsplit_ranks.agree("")
                state.agreed = True
            with torch.no_grad():
                outputs = state.program(*lifted, *inputs)
        return pytree.tree_unflatten(outputs, state.signature.out_spec)


class RankState:
    """All that a RankModule holds besides tensors, under one attribute so that no weight's name clashes."""

    def __init__(
        self,
        exported: ExportedProgram,
        program: GraphModule,
        weights: dict[str, Weight],
        replicated: dict[str, str],
        place: tuple[str, int, int],
        device: torch.device,
        digest: str,
    ) -> None:
        self.program, self.weights, self.replicated = program, weights, replicated
        self.place, self.device, self.digest = place, device, digest  # place is (group, size, rank)
        self.signature = _Signature(exported)
        specs = exported.graph_signature.input_specs
        self.lifted = [str(spec.target) for spec in specs if spec.kind != InputKind.USER_INPUT]
        self.objects = {name: exported.constants[name] for name in self.lifted if name not in weights}
        placeholders = program.graph.find_nodes(op="placeholder")
        self.read = {name for name, node in zip(self.lifted, placeholders) if node.users}
        self.sample = ""
        self.versions: list[tuple[int, int]] = []
        self.agreed = False


def build_module(state: RankState, sources: Mapping[str, Tensor]) -> RankModule:
    """A module with a copy of this rank's part of each of ``sources``, and the original's signature."""
    signature = state.signature.python

    def forward(self: RankModule, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)

    # Export matches dynamic_shapes to the signature of forward.
    receiver = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    forward.__signature__ = inspect.Signature([receiver, *signature.parameters.values()])  # type: ignore[attr-defined]
    module = type(RankModule.__name__, (RankModule,), {"forward": forward, "__module__": __name__})(state)

    _, ranks, rank = state.place
    made: dict[tuple[str, Placement], Tensor] = {}
    for name, weight in state.weights.items():
        source, key = sources[name], (weight.aliases[0], weight.placement)
        if key not in made:
            with torch.inference_mode(False):  # an inference tensor has no version to watch
                part = weight.part(source.detach(), rank, ranks)
                part = torch.empty_like(part, device="meta" if part.is_meta else state.device).copy_(part)
                made[key] = nn.Parameter(part, False) if isinstance(source, nn.Parameter) else part
        torch_private.attach(module, name, made[key])
        if not weight.needed and not isinstance(made[key], nn.Parameter):
            torch_private.leave_out_of_state_dict(module, name)
    state.sample, state.versions = _sample(list(sources.values())), _versions(module)
    return module.eval()


def tensors_of(module: RankModule) -> dict[str, Tensor]:
    """Every weight of ``module`` by name, whether or not it is in the state dict."""
    return {name: _get(module, name) for name in module._trtsplit.weights}


def _get(module: nn.Module, name: str) -> Tensor:
    """Not by ``getattr``, since a weight may have the name of one of the module's own attributes."""
    registry, key = torch_private.slots(module, name)[-1]
    return registry[key]


def _versions(module: RankModule) -> list[tuple[int, int]]:
    return [
        (id(t), 0 if t.is_inference() else torch_private.version_of(t)) for t in tensors_of(module).values()
    ]


def _sample(tensors: Sequence[Tensor]) -> str:
    """A hash of a few values of each parameter: enough to tell two random initializations apart."""
    digest = hashlib.sha256()
    for tensor in tensors:
        if tensor.is_meta:
            return ""
        if isinstance(tensor, nn.Parameter) and tensor.numel() and tensor.layout == torch.strided:
            row = torch.atleast_1d(tensor.detach())[(0,) * (tensor.ndim - 1)]
            digest.update(repr(row[:4].tolist()).encode())
    return digest.hexdigest()


class _Signature:
    """How the exported program is called. The graph is right only for such inputs, so they are checked."""

    def __init__(self, exported: ExportedProgram) -> None:
        self.in_spec, self.out_spec = exported.call_spec
        count, keywords = self.in_spec.child(0).num_children, self.in_spec.child(1).context
        call = exported.module_call_graph[0].signature
        names = (call and call.forward_arg_names) or [f"arg{index}" for index in range(count)]
        kind = inspect.Parameter
        self.python = inspect.Signature(
            [kind(name, kind.POSITIONAL_OR_KEYWORD) for name in names[:count]]
            + [kind(name, kind.KEYWORD_ONLY) for name in keywords]
        )
        placeholders = exported.graph.find_nodes(op="placeholder")
        self.expected = [
            (node.name, _expectation(node.meta.get("val")))
            for node, spec in zip(placeholders, exported.graph_signature.input_specs)
            if spec.kind == InputKind.USER_INPUT
        ]
        self.guards = guards_of(exported, names[:count], self.in_spec)
        self.ranges = {size: (r.lower, r.upper) for size, r in exported.range_constraints.items()}

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        try:
            bound = self.python.bind(*args, **kwargs)
            inputs = self.in_spec.flatten_up_to((bound.args, bound.kwargs))
        except (TypeError, ValueError) as error:
            raise ModelError(f"The model was exported as forward{self.python}: {summary(error)}") from None
        symbols: dict[Any, int] = {}
        for (name, expected), value in zip(self.expected, inputs):
            if isinstance(expected, _TensorLike):
                good = (
                    isinstance(value, Tensor)
                    and (value.dtype, value.ndim) == (expected.dtype, len(expected.sizes))
                    and all(self._allows(*pair, symbols) for pair in zip(expected.sizes, value.shape))
                )
            elif isinstance(expected, sympy.Expr):
                good = isinstance(value, int | torch.SymInt) and self._allows(expected, value, symbols)
            else:
                good = not isinstance(expected, int | float | str | None) or repr(value) == repr(expected)
            if not good:
                got = _TensorLike(tuple(value.shape), value.dtype) if isinstance(value, Tensor) else value
                limits = "".join(f", {low} <= {size} <= {high}" for size, (low, high) in self.ranges.items())
                raise ModelError(f"Input {name!r} is {got!r}, but was exported as {expected!r}{limits}.")
        check_guards(self.guards, inputs, [name for name, _ in self.expected])  # a new export inherits them
        return inputs

    def _allows(self, expected: Any, size: Any, symbols: dict[Any, int]) -> bool:
        if isinstance(expected, int):
            return bool(size == expected)
        if isinstance(size, torch.SymInt):  # being exported again, which checks for itself
            return True
        low, high = self.ranges.get(expected, (0, size))
        if size > high or (size < low and low > 2):  # export assumes at least 2, but takes 0 and 1
            return False
        offset, term = expected.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        if not symbol.is_Symbol:
            return True
        value, rest = divmod(size - int(offset), int(factor))
        return not rest and symbols.setdefault(symbol, value) == value


class _TensorLike(NamedTuple):
    sizes: tuple[Any, ...]
    dtype: torch.dtype

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.sizes)}"


def exact(size: int | torch.SymInt) -> Any:
    """A size as an int, or as a sympy expression if it is dynamic."""
    if isinstance(size, int):
        return size
    expression = torch_private.expression(size)
    return int(expression) if expression.is_number else expression


def _expectation(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _TensorLike(tuple(map(exact, value.shape)), value.dtype)
    return exact(value) if isinstance(value, torch.SymInt) else value
