"""torch's private API for graphs, modules and sizes, as every package uses it."""

from __future__ import annotations

import copy
import json
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx, nn
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import _get_qualified_name as qualified_name
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "pytree", "qualified_name"]


# Generating code renames a graph's nodes for a moment, so two threads must not do it at once.
_generating = threading.RLock()


class LazyModule(_LazyGraphModule):
    """A GraphModule that generates its Python code on first use."""

    def _lazy_forward(self, *args: Any, **kwargs: Any) -> Any:
        with _generating:
            self.real_recompile()
        return self.forward(*args, **kwargs)  # the base class calls self(), which runs hooks twice

    forward = _lazy_forward


class GraphWriter:
    """Appends nodes to a new graph, without ``create_node``'s checks: callers give legal, unique names."""

    def __init__(self, graph: fx.Graph | None = None) -> None:
        self.graph = graph = fx.Graph() if graph is None else graph
        self._append = graph._root._prepend
        self._by_target = graph._find_nodes_lookup_table.table
        self._names = graph._graph_namespace._used_names
        self._named = graph._graph_namespace._obj_to_name

    def add(
        self, name: str, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], kind: Any = None
    ) -> fx.Node:
        graph = self.graph
        node = fx.Node(graph, name, op, target, args, kwargs, kind)
        self._append(node)
        self._by_target[op, target if op == "call_function" else None][node] = None
        self._names.add(name)
        self._named[node] = name
        graph._len += 1
        return node

    def copy(self, node: fx.Node, lookup: Callable[[fx.Node], Any], name: str | None = None) -> fx.Node:
        args, kwargs = _map_arg(node._args, lookup), node._kwargs
        if kwargs:
            kwargs = _map_arg(kwargs, lookup)
        new = self.add(name or node.name, node.op, node.target, args, kwargs, node.type)
        new.meta.update(node.meta)
        return new

    def unused_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        return name


_map_arg: Any = torch._C._fx_map_arg


def inputs_of(node: fx.Node) -> Iterable[fx.Node]:
    """``node.all_input_nodes`` without the copy."""
    return node._input_nodes


def new_module(graph: fx.Graph, attributes: dict[str, Any], lazy: bool = True) -> fx.GraphModule:
    """A module for ``graph`` that shares ``attributes``, which are keyed by dotted path."""
    module: Any = (
        _blank(LazyModule.__new__(LazyModule), _BLANK_LAZY) if lazy else fx.GraphModule({}, fx.Graph())
    )
    for path, value in attributes.items():
        attach(module, path, value)
    if lazy:
        type(module).__name__ = "GraphModule"
        module.__dict__["_graph"] = graph
        graph.owning_module = module
    else:
        module.graph = graph
    return module


def _blank(module: Any, template: tuple[dict[str, Any], list[tuple[str, type]]]) -> Any:
    """Give ``module`` the fields of a newly made one, at a fraction of its constructor's cost."""
    shared, containers = template
    fields = module.__dict__
    fields.update(shared)
    for name, kind in containers:
        fields[name] = kind()
    return module


def _template(module: nn.Module) -> tuple[dict[str, Any], list[tuple[str, type]]]:
    fields = vars(module)
    return fields, [
        (name, type(value)) for name, value in fields.items() if isinstance(value, dict | set | list)
    ]


_BLANK_LAZY, _BLANK_PLAIN = _template(LazyModule({}, fx.Graph())), _template(nn.Module())


def attach(module: Any, path: str, value: Any, replace: bool = False) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        child = module._modules.get(parent)
        if child is None:
            child = module._modules[parent] = _blank(object.__new__(nn.Module), _BLANK_PLAIN)
        module = child
    if replace:
        for registry in (module._parameters, module._buffers, module.__dict__):
            registry.pop(name, None)
    if isinstance(value, nn.Module):
        module._modules[name] = value
    elif name in module._parameters or name in module._buffers:
        pass  # it belongs to a called module, which is attached whole
    elif isinstance(value, nn.Parameter):
        module._parameters[name] = value
    elif isinstance(value, torch.Tensor):
        module._buffers[name] = value
    else:
        setattr(module, name, value)


def fetch(module: Any, path: str) -> Any:
    for name in path.split("."):
        fields = module.__dict__
        found = fields["_modules"].get(name) if "_modules" in fields else None
        if found is None and "_parameters" in fields:
            found = fields["_parameters"].get(name)
        module = getattr(module, name) if found is None else found
    return module


def copy_calling_convention(source: fx.Graph, target: fx.Graph) -> None:
    target._codegen = copy.copy(source._codegen)


def calling_convention(graph: fx.Graph) -> tuple[tuple[str, ...], Any, Any]:
    """An exported graph's argument names, and the pytree specs of its inputs and outputs."""
    names, in_spec, out_spec = graph._codegen.pytree_info  # type: ignore[attr-defined]
    return tuple(names), in_spec, out_spec


def use_nested_calls(graph: fx.Graph, names: Iterable[str], in_spec: Any, out_spec: Any) -> None:
    graph._codegen = fx.graph._PyTreeCodeGen(fx.graph._PyTreeInfo(list(names), in_spec, out_spec))


def use_flat_calls(graph: fx.Graph) -> None:
    graph._codegen = fx.graph.CodeGen()


def schema(op: OpOverload) -> Any:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether tracing replaces ``op`` with the ops that it is written in."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key)


def has_kernel(op: OpOverload, key: str) -> bool:
    """Whether ``op`` has a kernel of its own for a dispatch key, such as "CUDA"."""
    known = torch._C._dispatch_has_kernel(op.name())
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def registered_ops() -> list[str]:
    """Names such as ``aten::add.Tensor``."""
    return sorted(torch._C._dispatch_get_all_op_names())


def has_side_effect(target: Any) -> bool:
    """Whether torch lists ``target`` as one that dead-code elimination must keep."""
    from torch._higher_order_ops.effects import _get_effect

    if target in fx.node._side_effectful_functions:
        return True
    return isinstance(target, OpOverload | HigherOrderOperator) and _get_effect(target) is not None


#: Calls that change how later ops behave, and whether each opens (1) or closes (-1) an autocast region.
MODE_SWITCHES: dict[Any, int] = {
    torch.amp._enter_autocast: 1,
    torch.amp._exit_autocast: -1,
    torch._C._set_grad_enabled: 0,
}


def is_input_check(module: nn.Module) -> bool:
    """Whether ``module`` is the guard that ``ExportedProgram.module()`` puts on its inputs."""
    from torch.export._unlift import GuardsFn

    return isinstance(module, GuardsFn)


def storage_id(tensor: torch.Tensor) -> int | None:
    """Equal for tensors, real or fake, that share memory."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


def is_symbolic(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def version_of(tensor: torch.Tensor) -> int:
    """How often ``tensor`` has been written in place."""
    return tensor._version


def expression(size: Any) -> Any:
    return size.node.expr


def first_expression(size: Any) -> Any:
    """``size`` with the symbols that tracing has since found to be constant."""
    return size.node._expr


def bounds(size: Any) -> tuple[int | None, int | None]:
    """The least and greatest value of ``size``; None where it is unbounded."""
    span = size.node.shape_env.bound_sympy(size.node.expr)
    low, high = (
        int(end) if end.is_Integer and abs(end) < 1 << 62 else None for end in (span.lower, span.upper)
    )
    return low, high


def hint(size: Any) -> int | None:
    """The value of ``size`` at the example inputs; None if it depends on data."""
    return size.node.hint


def symbol_ranges(size: Any) -> dict[Any, tuple[Any, Any, int | None]]:
    """For each symbol of ``size``: its least, greatest and example value."""
    env = size.node.shape_env
    found = {}
    for symbol in size.node.expr.free_symbols:
        span, example = env.var_to_range[symbol], env.backed_var_to_val.get(symbol)
        found[symbol] = (span.lower, span.upper, None if example is None else int(example))
    return found


def fake_mode_of(values: Iterable[Any]) -> Any:
    return next((mode for value in values if (mode := getattr(value, "fake_mode", None))), None)


def real_tensors() -> Any:
    """A context in which no fake or tracing mode sees our own tensor work."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def copy_module(gm: fx.GraphModule, graph: fx.Graph | None = None) -> fx.GraphModule:
    """A lazy copy of ``gm``, written into the empty ``graph``, that shares its weights and submodules."""
    writer = GraphWriter(graph)
    copies: dict[fx.Node, fx.Node] = {}
    attributes = {}
    for node in gm.graph.nodes:
        copies[node] = writer.copy(node, copies.__getitem__)
        if node.op in ("get_attr", "call_module"):
            attributes[node.target] = fetch(gm, node.target)
    copy_calling_convention(gm.graph, writer.graph)
    module = new_module(writer.graph, attributes)
    module.meta.update(gm.meta)
    module.training = gm.training
    return module


def copy_program(
    program: torch.export.ExportedProgram, graph: fx.Graph | None = None
) -> torch.export.ExportedProgram:
    """A copy, written into the empty ``graph``, whose graph and tables may be changed. It shares the weights."""
    twin = copy.copy(program)
    twin._graph_module = copy_module(program.graph_module, graph)
    owners: list[Any] = [twin._graph_module]
    for owner in owners:  # the graphs of higher-order ops too
        for name, child in list(owner._modules.items()):
            if isinstance(child, fx.GraphModule):
                child = copy_module(child)
                owner._modules[name] = child = fx.GraphModule(child, child.graph)
                owners.append(child)
    twin._graph_signature = copy.deepcopy(program.graph_signature)
    twin._state_dict, twin._constants = dict(program.state_dict), dict(program.constants)
    twin._graph_module._register_replace_node_hook(twin._graph_signature.get_replace_hook())
    return twin


def unlifted(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """``program.module()``, with no checks on its inputs."""
    return program.module(check_guards=False)


def describe_container(spec: Any) -> tuple[str, str | None, list[Any]]:
    """A registered container's name, its context as JSON if it has such a form, and its children's keys."""
    name, context = f"{spec.type.__module__}.{spec.type.__qualname__}", spec.context
    try:
        saved = json.dumps(context) if json.loads(json.dumps(context)) == context else None
    except TypeError:
        saved = None
    for keys in (
        context,
        *(context[:1] if isinstance(context, list) else ()),
    ):  # a dataclass has [fields, absent]
        if (
            isinstance(keys, list)
            and len(keys) == spec.num_children
            and all(isinstance(k, str) for k in keys)
        ):
            return name, saved, keys
    return name, saved, list(range(spec.num_children))


def find_container(name: str, saved: str | None) -> tuple[type, Any] | None:
    """The class and context that ``describe_container`` gave, if that class is registered already."""
    for kind in pytree.SUPPORTED_NODES if saved is not None else ():
        if f"{kind.__module__}.{kind.__qualname__}" == name:
            return kind, json.loads(saved or "")
    return None


def slots(module: Any, path: str) -> list[tuple[dict[str, Any], str]]:
    """The dict and key that hold each step of ``path``; empty if there is no such attribute."""
    found = []
    for name in path.split("."):
        fields = getattr(module, "__dict__", {})
        registries = [*(fields.get(kind, {}) for kind in ("_modules", "_parameters", "_buffers")), fields]
        registry = next((registry for registry in registries if name in registry), None)
        if registry is None:
            return []
        found.append((registry, name))
        module = registry[name]
    return found


def hold_only(module: nn.Module, tensors: dict[str, torch.Tensor], transient: Iterable[str]) -> None:
    """Make ``tensors`` all that ``module`` holds. Those in ``transient`` stay out of its state dict."""
    for registry in (module._modules, module._parameters, module._buffers):
        registry.clear()
    for path, tensor in tensors.items():
        attach(module, path, tensor)
    for path in transient:
        leave_out_of_state_dict(module, path)


def leave_out_of_state_dict(module: Any, path: str) -> None:
    """Make the buffer at ``path`` one that isn't persistent."""
    *parents, name = path.split(".")
    for parent in parents:
        module = module._modules[parent]
    module._non_persistent_buffers_set.add(name)


def guard_texts(program: torch.export.ExportedProgram) -> list[str]:
    """What export assumed of the inputs' sizes, as Python expressions."""
    return list(program._guards_code or ())


def forget_guards(program: torch.export.ExportedProgram) -> None:
    program._guards_code = []
