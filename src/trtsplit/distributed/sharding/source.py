"""An exported program as expansion reads it: free of in-place ops, with its weights and devices known."""

import copy
import operator
from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate

from trtsplit.common import torch_private
from trtsplit.distributed.sharding.styles import modules_of
from trtsplit.errors import ModelError, summary
from trtsplit.partitioners.analysis import op_traits

aten = torch.ops.aten
_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


class Source:
    """``program``, to be run on ``device``."""

    def __init__(self, program: ExportedProgram, device: torch.device) -> None:
        self.program = program = _functional(program)
        self.device = device
        self.placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        self.names: dict[Node, str] = {}  # of the placeholders that aren't the model's inputs
        self.tensors: dict[str, Tensor] = {}
        for node, spec in zip(self.placeholders.values(), program.graph_signature.input_specs):
            if spec.kind == InputKind.TOKEN:
                raise ModelError("expand can't shard a program that has ops with ordered side effects.")
            if spec.kind != InputKind.USER_INPUT:
                name = self.names[node] = str(spec.target)
                value = program.state_dict.get(name, program.constants.get(name))
                if isinstance(value, Tensor):
                    self.tensors[name] = value
        self.nodes = {name: node for node, name in self.names.items()}
        tied = defaultdict(list)
        for name, tensor in self.tensors.items():
            tied[_identity(tensor)].append(name)
        self.aliases = {name: tuple(names) for names in tied.values() for name in names}
        # The devices that the model was exported on. Any other that it names is its own choice.
        values = (node.meta.get("val") for node in self.placeholders.values())
        self.homes = {torch.device("meta")} | {value.device for value in values if isinstance(value, Tensor)}
        if any(home.type != "cpu" for home in self.homes - {torch.device("meta")}):
            self.homes.discard(torch.device("cpu"))

    def needed(self, name: str) -> bool:
        """Whether a checkpoint has to give this weight."""
        used = any(self.nodes[alias].users for alias in self.aliases[name])
        return name in self.program.state_dict or (self.tensors[name].is_meta and used)

    def as_read_by(self, user: Node, node: Node, sharded: Container[str]) -> Node:
        """``node``, or if it is a tied weight, the placeholder of the name that ``user`` knows it by.

        Export reads all the names of a tied weight through one placeholder, but a plan may place each
        name differently.
        """
        aliases = self.aliases.get(self.names.get(node, ""), ())
        if len(aliases) < 2:
            return node
        owner = next(reversed(modules_of(user).values()), "")
        own = (name for name in aliases if name.rpartition(".")[0] == owner)
        whole = (name for name in aliases if name not in sharded)
        return self.nodes[next(own, None) or next(whole, aliases[0])]

    def written(self, spec: OutputSpec) -> list[Node]:
        """The placeholders that an output of the graph is to be copied into."""
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            return [self.placeholders[str(spec.target)]]
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            return [self.nodes[name] for name in self.aliases[str(spec.target)]]
        raise ModelError(f"expand can't shard a program with an output of kind {spec.kind.name}.")

    def literal(self, value: Any) -> Any:
        """An op's argument, with this rank's device for one that the model was exported on."""
        return self.device if isinstance(value, torch.device) and value in self.homes else value

    def attribute(self, name: str) -> Any:
        """A subgraph of the program, such as a branch of torch.cond, for this rank's device."""
        value = operator.attrgetter(name)(self.program.graph_module)
        if isinstance(value, GraphModule):
            value = copy.deepcopy(value)
            for module in value.modules():
                if isinstance(module, GraphModule):
                    for node in module.graph.nodes:
                        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), self.literal)
                    module.recompile()
        return value


def draws(node: Any, owner: GraphModule) -> bool:
    """Whether ``node``, of ``owner``'s graph, draws random numbers."""
    op = node.target
    if isinstance(op, torch_private.HigherOrderOperator):
        return any(draws(n, module) for module in _subgraphs(node, owner) for n in module.graph.nodes)
    seeded = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return seeded and op_traits.draws(node, op_traits.traits_of(op))


def _subgraphs(node: Node, owner: GraphModule) -> list[GraphModule]:
    attributes = (
        operator.attrgetter(str(a.target))(owner) for a in node.all_input_nodes if a.op == "get_attr"
    )
    return [value for value in attributes if isinstance(value, GraphModule)]


def _identity(tensor: Tensor) -> Any:
    """Equal for the names of one tied weight, which a saved and loaded program holds as two objects."""
    if (
        tensor.is_meta
        or not tensor.numel()
        or tensor.layout != torch.strided
        or type(tensor.data) is not Tensor
    ):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _functional(program: ExportedProgram) -> ExportedProgram:
    """``program``, traced once more if it writes in place or hides layers in no_grad or autocast.

    A write to a gathered copy would miss the original, and the plan can't reach into a subgraph.
    """
    root = program.graph_module
    parameters = program.graph_signature.inputs_to_parameters
    graphs = (module.graph for module in root.modules() if isinstance(module, GraphModule))
    writes = any(
        isinstance(node.target, torch_private.OpOverload)
        and torch_private.schema(node.target).is_mutable
        and node.target is not aten.detach_.default
        for graph in graphs
        for node in graph.nodes
    )
    hides = any(
        getattr(node.target, "__name__", "") in _REGIONS
        and any(a.name in parameters for a in node.all_input_nodes)
        for node in root.graph.nodes
    )
    if not (writes or hides):
        return program
    # A subgraph's nodes keep the names of their modules only if an Interpreter runs them.
    subgraphs = [
        module for module in root.modules() if isinstance(module, GraphModule) and module is not root
    ]
    try:
        for module in subgraphs:
            vars(module)["forward"] = lambda *args, module=module: Interpreter(module).run(*args)
        return program.run_decompositions({})
    except Exception as error:
        raise ModelError(f"The program's in-place ops can't be made functional: {summary(error)}") from error
    finally:
        for module in subgraphs:
            vars(module).pop("forward", None)
