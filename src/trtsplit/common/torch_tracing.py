"""torch's private API for tracing a few calls as ``ExportedProgram.run_decompositions`` traces a program."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.export import ExportedProgram, _trace, _unlift, exported_program
from torch.fx import traceback as fx_traceback
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils import _pytree as pytree

from trtsplit.common import process
from trtsplit.common import torch_private as private

#: Higher-order ops that only run a graph in another mode, and the position of that graph in their arguments.
NO_GRAD = torch.ops.higher_order.wrap_with_set_grad_enabled
AUTOCAST = torch.ops.higher_order.wrap_with_autocast
MODE_WRAPPERS: dict[Any, int] = {NO_GRAD: 1, AUTOCAST: 4}


class Result(NamedTuple):
    """A tensor that a traced function returned."""

    node: fx.Node
    requires_grad: bool
    memory: int  # equal for tensors that would share memory in eager
    same_as: int | None  # the position of the very same tensor among those that the function reported


class Trace(NamedTuple):
    graph: fx.Graph  # its placeholders are the sizes, then the tensors
    constants: dict[str, Any]  # what its get_attr nodes read
    results: Any  # what the function returned, with a Result for each tensor
    memories: list[int]  # of the input tensors
    written: dict[int, fx.Node]  # the new value of each input tensor that was written to


class Tracer:
    """Traces through a decomposition table, turning writes into new values. Use it inside ``tracer``."""

    def __init__(self, mode: FakeTensorMode, table: Mapping[Any, Any]) -> None:
        self.mode, self._table = mode, table

    def trace(
        self,
        function: Callable[[list[torch.Tensor]], Any],
        tensors: Sequence[torch.Tensor],
        sizes: Sequence[Any],
    ) -> Trace:
        """``function`` gets a list of the tensors, and may append others for ``Result.same_as`` to name."""
        tracer: Any = proxy_tensor.PythonKeyTracer()
        tracer.graph, tracer.root, tracer.tensor_attrs = fx.Graph(), torch.nn.Module(), {}
        recording = proxy_tensor.ProxyTorchDispatchMode(tracer, "real", decomposition_table=self._table)

        def node_of(tensor: Any) -> fx.Node:
            return proxy_tensor.get_proxy_slot(tensor.from_functional(), tracer).proxy.node

        def result(tensor: torch.Tensor) -> Result:
            same = next((i for i, other in enumerate(known) if other is tensor), None)
            return Result(node_of(tensor), tensor.requires_grad, tensor.untyped_storage()._cdata, same)

        with self.mode, enable_python_dispatcher(), fx_traceback.preserve_node_meta():
            for i, value in enumerate([*sizes, *tensors]):
                proxy = fx.Proxy(tracer.graph.placeholder(f"input_{i}"), tracer)
                proxy_tensor.track_tensor_tree(value, proxy, constant=None, tracer=tracer)
            functional = FunctionalTensorMode(export=True)
            with functional:
                inputs = [FunctionalTensor.to_functional(tensor) for tensor in tensors]
            with recording, functional:
                known: list[Any] = list(inputs)
                results = pytree.tree_map_only(torch.Tensor, result, function(known))
                if any(torch._functionalize_has_metadata_mutation(t.elem) for t in inputs):
                    raise NotImplementedError("it changes a tensor's shape or memory in place")
                written = {
                    i: node_of(t)
                    for i, t in enumerate(inputs)
                    if torch._functionalize_has_data_mutation(t.elem)  # type: ignore[attr-defined]
                }
        constants = {n.target: getattr(tracer.root, n.target) for n in tracer.graph.find_nodes(op="get_attr")}
        return Trace(tracer.graph, constants, results, [t.untyped_storage()._cdata for t in inputs], written)

    def fake(self, meta: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A fake tensor on ``device`` with the layout and memory of the meta tensor ``meta``."""
        return FakeTensor(self.mode, meta, device)


@contextlib.contextmanager
def tracer(program: ExportedProgram, table: Mapping[Any, Any]) -> Iterator[Tracer]:
    """Puts torch in the state that it decomposes ``program`` in."""
    mode = torch._export.utils._detect_fake_mode_from_gm(program.graph_module)
    mode = mode or FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(), export=True)
    torch._export.utils._materialize_cpp_cia_ops()  # torch would do this again for each namespace of ops
    with process.replaced(torch._export.utils, "_materialize_cpp_cia_ops", lambda: None):
        composite, plain = exported_program._split_decomp_table_to_cia_and_python_decomp(dict(table))
    with (
        unset_fake_temporarily(),
        exported_program._override_composite_implicit_decomp(composite),
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        _trace._ignore_backend_decomps(),
        _trace._compiling_state_context(),
        _trace._disable_custom_triton_op_functional_decomposition(),
        proxy_tensor.disable_autocast_cache(),
        torch.no_grad(),
    ):
        yield Tracer(mode, plain)


def forget_calls(program: ExportedProgram) -> None:
    """Empty torch's cache of ``program``'s calls on dynamic sizes. What is in it decides the names in a new trace."""
    mode = private.fake_mode_of(node.meta.get("val") for node in program.graph.nodes)
    if mode is not None and mode.shape_env is not None:
        mode.shape_env.fake_tensor_cache.clear()


@contextlib.contextmanager
def inferring(mode: FakeTensorMode) -> Iterator[None]:
    """A context in which ops give fake results, dynamic sizes included."""
    with mode, enable_python_dispatcher():
        yield


def label(step: int) -> None:
    """Mark the nodes that are traced from now on with ``step``."""
    fx_traceback.current_meta.update(stack_trace=str(step), torch_fn=step)


def labels(node: fx.Node) -> tuple[int, int]:
    """The step that ``node`` was traced in, and the step whose source line torch gives it."""
    step = node.meta.get("torch_fn", -1)
    return step, int(node.meta.get("stack_trace", step))


def source_record(node: fx.Node) -> list[Any]:
    """What ``meta["from_node"]`` holds on the nodes that ``node`` was decomposed into."""
    return [fx_traceback.NodeSource(node, "trtsplit", fx_traceback.NodeSourceAction.CREATE)]


def tensor_meta(tensor: torch.Tensor) -> Any:
    return _extract_tensor_metadata(tensor)


def depends_on_data(node: fx.Node) -> bool:
    """Whether ``node`` gives a size or number that is known only when it runs."""
    return bool(node.meta.get("unbacked_bindings"))


def compute_sizes_from_inputs(gm: fx.GraphModule, mode: FakeTensorMode) -> None:
    """Where a size is read from an intermediate tensor, work it out from the inputs' sizes, as export does."""
    insert_deferred_runtime_asserts(gm, mode.shape_env, "trtsplit", export=True)  # type: ignore[arg-type]


def call_like(program: ExportedProgram, graph: fx.Graph) -> None:
    """Make ``graph`` take and give the structures that ``program.module()`` does."""
    signature: Any = program.module_call_graph[0].signature
    graph._codegen = _unlift._get_codegen(signature.in_spec, signature.out_spec, signature.forward_arg_names)


def with_graph(program: ExportedProgram, gm: fx.GraphModule) -> ExportedProgram:
    """``program`` with the calls of ``gm``, which reads only its weights and writes nothing."""
    signature, writer = copy.deepcopy(program.graph_signature), private.GraphWriter()
    inputs = iter(gm.graph.find_nodes(op="placeholder"))
    weights = {node.target: node for node in gm.graph.find_nodes(op="get_attr")}
    copies = {}
    for source, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs):
        node = next(inputs) if spec.target is None else weights.get(spec.target, source)
        copies[node] = writer.add(source.name, "placeholder", source.target, (), {}, source.type)
        copies[node].meta.update(node.meta)
    for node in gm.graph.nodes:
        if node not in copies:
            copies[node] = writer.copy(node, copies.__getitem__, writer.unused_name(node.name))
    results: Any = writer.graph.output_node().args[0]
    for output, result in zip(signature.output_specs, results, strict=True):
        if isinstance(result, fx.Node):
            output.arg = dataclasses.replace(output.arg, name=result.name)
    twin = copy.copy(program)
    twin._graph_module, twin._graph_signature = private.new_module(writer.graph, {}), signature
    twin._graph_module.meta.update(gm.meta)
    return twin
