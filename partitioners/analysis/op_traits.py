"""What a call does besides returning a value: whether it views, writes, draws or has an effect.

ATen ops say so in their schemas. The functions, methods and modules that ``symbolic_trace``
records don't, so they are judged by the ATen op of the same name, and cautiously without one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx, nn

from trtsplit.common import torch_private as private
from trtsplit.common.torch_private import HigherOrderOperator, OpOverload, OpOverloadPacket


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COLLECTIVE_NAMESPACES = _words(
    "c10d c10d_functional _c10d_functional _c10d_functional_autograd _dtensor symm_mem"
)
# These only relabel or copy data, though their schemas don't mark a view.
_NO_COMPUTE = _words("_unsafe_view _reshape_copy clone lift_fresh_copy unsafe_split unsafe_chunk getitem")
# These may return their argument, or a view of it, though their schemas don't say so.
_MAY_ALIAS = _words(
    "_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk type_as einsum atleast_1d atleast_2d "
    "atleast_3d broadcast_tensors meshgrid sum_to_size cartesian_prod dequantize lift to_dense"
)
_SIZES = _words("sym_size sym_numel size numel nelement dim ndimension len")
_LAYOUT_READS = _words(
    "as_strided as_strided_ as_strided_copy as_strided_scatter _reshape_alias stride sym_stride "
    "storage_offset sym_storage_offset is_contiguous"
)
_SCALARS = _words("item _local_scalar_dense stride storage_offset is_contiguous equal allclose")
_TUPLES = _words(
    "split chunk unbind topk sort tensor_split split_with_sizes var_mean std_mean aminmax tolist"
)
_NORMS = _words("batch_norm native_batch_norm cudnn_batch_norm _batch_norm_impl_index instance_norm")
_RANDOM = _words("gumbel_softmax fractional_max_pool2d fractional_max_pool3d multi_head_attention_forward")
_IN_PLACE_OPERATORS = _words(
    "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift imatmul setitem"
)
_PLAIN_MODULES = _words("_operator operator math builtins")
_VIEW_MODULES = (nn.Identity, nn.Flatten, nn.Unflatten)


@dataclass(slots=True)
class Traits:
    name: str  # "aten.add.Tensor"
    packet: str  # "aten.add": what the op is called without an overload
    word: str = ""  # "add"
    view: bool = False
    aliases: bool = False  # the result may share memory with an argument
    writes: bool = False  # may write an argument; ``written`` says which
    random: bool = False  # may draw; ``draws`` says whether one call does
    effect: Literal["", "collective", "side_effect", "mode"] = ""
    opaque: bool = False  # user code that we know nothing about
    higher_order: bool = False
    pointwise: bool = False
    size: bool = False  # reads only its argument's shape
    arithmetic: bool = False  # Python arithmetic, which gives a size when it is given sizes
    scalar: bool = False
    tuple: bool = False
    reads_layout: bool = False
    reshapes_in_place: bool = False
    quantizes: bool = False
    #: Whether any of the rarer traits holds, so that most nodes need one test.
    special: bool = False


class TraitsCache:
    def __init__(self, gm: fx.GraphModule) -> None:
        self._gm = gm
        self._known: dict[Any, Traits] = {}

    def __call__(self, node: fx.Node) -> Traits:
        target = node.target
        key = id(target) if node.op == "call_function" else (node.op, target)
        traits = self._known.get(key)
        if traits is None:
            module = private.fetch(self._gm, str(target)) if node.op == "call_module" else None
            traits = traits_of(target) if module is None else _of_module(module)
            self._known[key] = traits
        return traits


def traits_of(target: Any) -> Traits:
    if isinstance(target, OpOverload):
        traits = _of_overload(target)
    elif isinstance(target, HigherOrderOperator):
        name = f"higher_order.{target.name()}"
        traits = Traits(name, name, higher_order=True, aliases=True)
        traits.opaque = "triton" in name or "torchbind" in name
    else:
        traits = _of_python(target)
    word = traits.word
    traits.view |= word in _NO_COMPUTE
    traits.aliases |= word in _MAY_ALIAS or "dropout" in word
    traits.writes |= word in _NORMS
    traits.reads_layout = word in _LAYOUT_READS
    traits.scalar = word in _SCALARS
    traits.quantizes = "quantize" in word and "quantized" not in word and "choose" not in word
    if not isinstance(target, str):
        if target in private.MODE_SWITCHES:
            traits.effect = "mode"
        elif not (traits.effect or traits.writes) and private.has_side_effect(target):
            traits.effect = "side_effect"
    return _finish(traits)


def _finish(t: Traits) -> Traits:
    t.special = bool(
        t.writes or t.random or t.effect or t.opaque or t.higher_order or t.reads_layout or t.quantizes
    )
    return t


def _of_overload(op: OpOverload) -> Traits:
    schema, tags = private.schema(op), op.tags
    word = op.overloadpacket.__name__
    traits = Traits(str(op), str(op.overloadpacket), word)
    traits.writes = schema.is_mutable
    returns_alias = any(result.alias_info is not None for result in schema.returns)
    traits.aliases = returns_alias or torch.Tag.maybe_aliasing_or_mutating in tags
    traits.view = (returns_alias and not traits.writes and word != "to") or torch.Tag.view_copy in tags
    traits.random = torch.Tag.nondeterministic_seeded in tags
    traits.pointwise = torch.Tag.pointwise in tags or word == "_to_copy"
    traits.reshapes_in_place = torch.Tag.inplace_view in tags
    traits.size = op.namespace == "aten" and word in _SIZES
    if op.namespace in _COLLECTIVE_NAMESPACES:
        traits.effect, traits.aliases = "collective", True
        traits.writes |= op.namespace == "c10d"  # these write their arguments without saying so
    elif not schema.returns and not traits.writes:
        traits.effect = "side_effect"
    return traits


def _of_python(target: Any) -> Traits:
    if isinstance(target, str):
        word, home, name = target, "torch", f"Tensor.{target}"
    else:
        word = getattr(target, "__name__", type(target).__name__)
        name = private.qualified_name(target) if hasattr(target, "__name__") else word
        name = name.replace("_operator.", "operator.").removeprefix("torch.ops.")
        home = "torch" if isinstance(target, OpOverloadPacket) else name.partition(".")[0]
    traits = Traits(name, name, word)
    plain = home in _PLAIN_MODULES
    if plain or (home == "torch" and word.startswith("sym_") and word not in _SIZES):
        traits.writes = word in _IN_PLACE_OPERATORS
        traits.aliases = traits.writes or word in ("getitem", "getattr", "pos")
        traits.view = word == "getattr"
        traits.effect = "side_effect" if word in ("print", "setattr") else ""
        traits.arithmetic = not traits.effect and word != "setitem"
        traits.size = word == "len"
        return traits
    if home != "torch":
        traits.opaque = traits.aliases = True
        return traits
    packet = target if isinstance(target, OpOverloadPacket) else aten_packet(word)
    overloads = [_of_overload(getattr(packet, overload)) for overload in packet.overloads()] if packet else []
    in_place = word.endswith("_") and not word.endswith("__")
    in_place |= word.startswith("__") and word.strip("_") in _IN_PLACE_OPERATORS
    usual = [t for t in overloads if t.writes == in_place]
    traits.packet = str(packet) if packet else name
    traits.view = bool(usual) and all(t.view for t in usual)
    traits.aliases = not usual or any(t.aliases for t in usual)
    traits.random = any(t.random for t in overloads) or "dropout" in word or word in _RANDOM
    traits.reshapes_in_place = any(t.reshapes_in_place for t in usual)
    traits.effect = usual[0].effect if usual and usual[0].packet.partition(".")[0] != "aten" else ""
    if "seed" in word or name.startswith("torch.distributed."):
        traits.effect = "side_effect" if "seed" in word else "collective"
    traits.size, traits.tuple = word in _SIZES, word in _TUPLES
    traits.writes = True  # any of them may be given out= or inplace=; ``written`` looks at the call
    return traits


def _of_module(module: nn.Module) -> Traits:
    kind = type(module)
    name = f"{kind.__module__}.{kind.__qualname__}"
    traits = Traits(name, name)
    if private.is_input_check(module):
        traits.effect = "side_effect"
    elif not kind.__module__.startswith(("torch.nn.", "torch.ao.nn.")):
        traits.opaque = traits.aliases = True
    else:
        noisy = "Dropout" in kind.__name__ or isinstance(module, nn.RReLU)
        traits.view = isinstance(module, _VIEW_MODULES)
        in_place = bool(getattr(module, "inplace", False))
        traits.writes = in_place or bool(_own_writes(module))
        traits.aliases = traits.view or noisy or in_place
        traits.random = module.training and (noisy or bool(getattr(module, "dropout", 0)))
        traits.random |= "Fractional" in kind.__name__
        traits.tuple = isinstance(module, nn.RNNBase | nn.MultiheadAttention)
    return _finish(traits)


def _own_writes(module: nn.Module) -> list[Any]:
    renormalised = [module.weight] if getattr(module, "max_norm", None) is not None else []
    return [*(module.buffers() if module.training else ()), *renormalised]


def aten_packet(word: str) -> OpOverloadPacket | None:
    found = getattr(torch.ops.aten, word, None) if word.isidentifier() else None
    return found if isinstance(found, OpOverloadPacket) else None


def _arguments(node: fx.Node) -> dict[str, Any]:
    """A call's arguments by name, as far as they can be told."""
    target = node.target
    if isinstance(target, OpOverload):
        declared = private.schema(target).arguments
        named = {arg.name: arg.default_value for arg in declared if arg.has_default_value()}
        return named | dict(zip((arg.name for arg in declared), node.args)) | dict(node.kwargs)
    if node.op == "call_function":
        try:
            normal = fx.operator_schemas.normalize_function(
                target,  # type: ignore[arg-type]
                node.args,
                dict(node.kwargs),
                normalize_to_only_use_kwargs=True,
            )
        except RuntimeError:  # several overloads fit
            normal = None
        if normal is not None:
            return normal.kwargs
    return dict(node.kwargs)


def draws(node: fx.Node, traits: Traits) -> bool:
    """Whether this call of a random op uses the generator. Attention and dropout often don't."""
    named = _arguments(node)
    switches = ("dropout_p", "dropout", "train", "training", *(("p",) if "dropout" in traits.word else ()))
    return not any(name in named and named[name] is not None and named[name] == 0 for name in switches)


def written(node: fx.Node, traits: Traits, gm: fx.GraphModule) -> list[Any]:
    """The nodes whose tensors this call writes, and the buffers that a called module does."""
    target = node.target
    values: list[Any] = []
    if node.op == "call_module":
        module = private.fetch(gm, str(target))
        return _own_writes(module) + _nodes_in(node.args[:1] if getattr(module, "inplace", False) else ())
    if traits.word in _NORMS:
        named = _arguments(node)
        if named.get("training", named.get("use_input_stats", True)):
            values = [named.get("running_mean"), named.get("running_var")] if named else list(node.args[1:])
    elif isinstance(target, OpOverload):
        named = _arguments(node)
        marked = [a.name for a in private.schema(target).arguments if a.alias_info and a.alias_info.is_write]
        values = [named.get(name) for name in marked] or list(node.args)
    elif isinstance(target, OpOverloadPacket) and target.overloads() == ["default"]:
        declared = private.schema(target.default).arguments
        named = dict(zip((arg.name for arg in declared), node.args)) | dict(node.kwargs)
        values = [named.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
    else:
        word = traits.word
        in_place = word.strip("_") in _IN_PLACE_OPERATORS or (word.endswith("_") and not word.endswith("__"))
        if in_place or node.kwargs.get("inplace") or traits.effect == "collective":
            values = list(node.args[:1]) or list(node.kwargs.values())[:1]
        values.append(node.kwargs.get("out"))
        if node.kwargs.get("max_norm") is not None:  # embedding renormalises its weight
            values += node.args[1:2]
    return _nodes_in(values)


def _nodes_in(values: Any) -> list[Any]:
    found: list[fx.Node] = []
    fx.map_arg(values, found.append)
    return found


def inner_effects(node: fx.Node, gm: fx.GraphModule) -> tuple[bool, bool]:
    """Whether the graphs that a higher-order op runs have an effect, and whether they write."""
    effect = writes = False
    pending = [(node, gm)]
    for call, owner in pending:
        if call.args and isinstance(call.args[0], OpOverload):  # auto_functionalized and the like
            wrapped = traits_of(call.args[0])
            effect |= wrapped.random or bool(wrapped.effect)
        for used in call.all_input_nodes:
            graph = private.fetch(owner, str(used.target)) if used.op == "get_attr" else None
            if not isinstance(graph, fx.GraphModule):
                continue
            cache = TraitsCache(graph)
            for inner in graph.graph.nodes:
                if inner.op.startswith("call_"):
                    t = cache(inner)
                    effect |= bool(t.effect) or t.opaque or (t.random and draws(inner, t))
                    writes |= t.writes and bool(written(inner, t, graph))
                    if t.higher_order:
                        pending.append((inner, graph))
    return effect, writes
