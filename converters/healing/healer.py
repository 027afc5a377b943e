"""Healing: replacing a node that TensorRT refuses with ops that it takes.

A ``Healer`` finds replacements and changes nothing; ``apply`` builds the graph that has them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar, overload

import torch
from torch import fx

from trtsplit.common.torch_private import copy_calling_convention
from trtsplit.converters.healing import numeric_check as checking
from trtsplit.converters.healing import sandbox as tracing
from trtsplit.converters.healing.rules.builtin import RULES
from trtsplit.converters.healing.rules.prims import TO_ATEN
from trtsplit.converters.healing.sandbox import Declined, Op, Sandbox, Unusable
from trtsplit.errors import SettingsError, summary
from trtsplit.partitioners.analysis.recurrent import RECURRENT_OPS

__all__ = ["Healer", "Rewrite", "apply", "register_rewrite"]

MAX_NODES = 128
"""The most ops in one replacement."""
MAX_DEPTH = 4
"""How many times a replacement's own ops are rewritten in turn."""
MAX_CONSTANT = 1 << 22
"""The most elements in a constant that a replacement computes ahead of time."""

_log = logging.getLogger(__name__)

Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)
_Source = Literal["user", "trtsplit", "torch"]
_USER_RULES: dict[Op, list[Rule]] = {}
_INHERITED = ("nn_module_stack", "stack_trace", "source_fn_stack", "torch_fn", "custom")


@overload
def register_rewrite(op: Any, fn: None = None) -> Callable[[_R], _R]: ...
@overload
def register_rewrite(op: Any, fn: _R) -> _R: ...
def register_rewrite(op: Any, fn: Rule | None = None) -> Any:
    """Teach healing another way to compute ``op``. Without ``fn``, this is a decorator.

    ``op`` is an overload (``torch.ops.aten.erfc.default``), all of an op's overloads
    (``torch.ops.aten.erfc``) or a ``torch.library.custom_op``. ``fn`` takes the op's arguments and returns
    its result, or ``NotImplemented`` to pass. The newest rule is tried first, before the built-in ones.
    A rule whose results differ from the op's on sample inputs is skipped, with a warning.
    """
    targets = tracing.overloads(op)
    if not targets:
        raise SettingsError(
            f"register_rewrite takes an operator such as torch.ops.aten.erfc.default, not {op!r}"
        )
    if fn is None:
        return lambda fn: register_rewrite(op, fn)
    if not callable(fn):
        raise SettingsError(f"the rewrite for {op} must be a function, not {fn!r}")
    for target in targets:
        _USER_RULES.setdefault(target, []).insert(0, fn)
    return fn


def user_rules() -> Mapping[Op, list[Rule]]:
    return _USER_RULES


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """A replacement for a node, and for any other with the same op, literals, shapes and dtypes."""

    rule: str
    """``user:NAME``, ``torch:OP``, or the name of a built-in rule."""
    module: fx.GraphModule
    """Takes the node's input nodes, in order, and returns a tuple of the results that are read."""
    built_in: bool = False
    """Made by built-in rules alone, whose values the test suite checks."""


class Healer:
    """Finds replacements made only of nodes that ``accepts`` takes.

    ``decompositions`` is the lowering table, which turns a rule's ops into those that converters know.
    Without ``own_converters``, a replacement also avoids the forms that Torch-TensorRT's get wrong.
    """

    def __init__(
        self,
        accepts: Callable[[fx.Node], bool],
        decompositions: Mapping[Any, Any],
        own_converters: bool = False,
    ) -> None:
        self._accepts, self._own_converters = accepts, own_converters
        self._table = {**decompositions, **TO_ATEN}
        self._found: dict[tuple[Any, ...], Rewrite | None] = {}

    def rewrite(self, node: fx.Node) -> Rewrite | None:
        """A replacement for ``node``, or None. Leaves the graph, its shape guards and the RNG alone."""
        with tracing.isolated():
            return self._find(node, ())

    def _find(self, node: fx.Node, replacing: tuple[str, ...]) -> Rewrite | None:
        """``replacing`` holds the calls whose replacement ``node`` is a part of."""
        op = node.target
        if not isinstance(op, Op) or tracing.mutates(op) or len(replacing) > MAX_DEPTH:
            return None
        if any(user.target is torch.ops.aten.as_strided.default for user in node.users):
            return None  # that reads the result's memory layout, which a replacement may change
        try:
            call = tracing.call_key(node)
            key = (call, tracing.results_used(node), tracing.guards(node), replacing)
        except Exception:
            return None
        if call in replacing:
            return None
        if key not in self._found:
            attempts = (self._attempt(node, *rule, (*replacing, call)) for rule in _rules(op))
            self._found[key] = next(filter(None, attempts), None)
        return self._found[key]

    def _attempt(
        self, node: fx.Node, source: _Source, name: str, rule: Rule, replacing: tuple[str, ...]
    ) -> Rewrite | None:
        def warn(text: str) -> None:
            if source == "user":
                warnings.warn(f"trtsplit: the rewrite {name} for {node.target} {text}", stacklevel=2)

        try:
            sandbox = Sandbox(node)
            module, built_in = self._expand(sandbox, rule, replacing)
            built_in = built_in and source == "trtsplit"
            if source == "user" or (not built_in and len(replacing) == 1):
                self._check(node, sandbox, module, rule, replacing)
        except Declined:
            return None
        except checking.Unchecked:
            warn("is used unchecked: the op itself could not be run on sample inputs")
            if source != "user":
                return None
        except Exception as error:
            why = str(error) if isinstance(error, Unusable) else f"can't be traced ({summary(error)})"
            _log.debug("%s for %s %s", name, node.target, why, exc_info=error)
            warn(f"is not used: it {why}")
            return None
        return Rewrite(name, module, built_in)

    def _expand(
        self, sandbox: Sandbox, rule: Rule, replacing: tuple[str, ...]
    ) -> tuple[fx.GraphModule, bool]:
        """Trace ``rule`` and heal the trace in turn. Also says if only built-in rules did that."""
        traced = sandbox.trace(rule, self._table)
        _limit(traced, 8 * MAX_NODES)  # before constants fold
        module, _ = apply(sandbox.module, {sandbox.node: Rewrite("", traced)})
        inner = {}
        for node in self._refused(module, replacing):
            if node.target is operator.getitem and node.args[0] in inner:
                continue
            found = self._find(node, replacing)
            if found is None:
                raise Unusable(f"needs {node.target}, which TensorRT doesn't take in this form")
            inner[node] = found
        if inner:
            module, _ = apply(module, inner)
            _limit(module, MAX_NODES)
        return module, all(found.built_in for found in inner.values())

    def _refused(self, module: fx.GraphModule, replacing: tuple[str, ...]) -> list[fx.Node]:
        calls = _limit(module, MAX_NODES)
        # Validators are stricter with a copy from a graph's input straight to its output. A replacement's
        # ends are not the graph's, so hide the output behind a reader while they look.
        output = module.graph.output_node()
        with module.graph.inserting_before(output):
            reader = module.graph.call_function(tuple, output.args)
        output.args = (reader,)
        refused = [
            node
            for node in calls
            if _converts_inexactly(node, self._own_converters)
            or tracing.call_key(node) in replacing
            or not self._accepts(node)
        ]
        output.args = reader.args
        module.graph.erase_node(reader)
        return refused

    def _check(
        self, node: fx.Node, sandbox: Sandbox, module: fx.GraphModule, rule: Rule, replacing: tuple[str, ...]
    ) -> None:
        if all(checking.largest(module, point) > checking.FULL_SIZE for point in sandbox.points()):
            with contextlib.suppress(Exception):  # the op or the rule insists on the real sizes
                small = Sandbox(node, checking.smaller_sizes(sandbox))
                sandbox, module = small, self._expand(small, rule, replacing)[0]
        checking.check(sandbox, module)


def _rules(op: Op) -> Iterator[tuple[_Source, str, Rule]]:
    for rule in _USER_RULES.get(op, ()):
        yield "user", f"user:{getattr(rule, '__name__', type(rule).__name__)}", rule
    if op in RECURRENT_OPS:
        return  # torch's rule would unroll it
    if op in RULES:
        yield "trtsplit", *RULES[op]
    elif op.namespace == "prims" and op in TO_ATEN:
        yield "torch", f"torch:{op.overloadpacket.__name__}", op  # tracing maps it
    elif decomposition := tracing.torch_rule(op):  # where a built-in rule declines, it has its reasons
        yield "torch", f"torch:{op.overloadpacket.__name__}", decomposition


def _converts_inexactly(node: fx.Node, own_converters: bool) -> bool:
    """Forms that a converter takes but computes differently, which no check in PyTorch would notice."""
    aten = torch.ops.aten
    op, result = getattr(node.target, "overloadpacket", None), node.meta["val"]
    if op is aten.as_strided:  # assumes a contiguous input
        return True
    if own_converters or op is None or not isinstance(result, torch.Tensor):
        return False
    if op in (aten.where, aten.amax, aten.amin):  # these go through int32, or through float32
        return result.dtype == (torch.int64 if op is aten.where else torch.int32)
    # A Python scalar is cast to the tensor's type, even where eager would promote the tensor.
    tensors = [n.meta["val"] for n in node.all_input_nodes if isinstance(n.meta["val"], torch.Tensor)]
    if torch.Tag.pointwise not in node.target.tags or any(t.is_floating_point() for t in tensors):  # type: ignore[union-attr]
        return False
    return any(isinstance(arg, float) for arg in node.args) or (op is aten.div and result.is_floating_point())


def _limit(module: fx.GraphModule, most: int) -> list[fx.Node]:
    """The calls in ``module``, provided that they are few and draw no random numbers."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    if len(calls) > most:
        raise Unusable(f"needs more than {MAX_NODES} ops")
    for node in calls:
        seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if seeded and node.target not in RULES:  # attention has the tag even without dropout
            raise Unusable(f"draws random numbers with {node.target}")
    return calls


def apply(
    gm: fx.GraphModule, rewrites: Mapping[fx.Node, Rewrite]
) -> tuple[fx.GraphModule, dict[str, list[str]]]:
    """A copy of ``gm`` with each rewrite in place of its node, and the names of the ops that replace each.

    Other nodes keep their names, except that the ``getitem`` nodes which read a replaced node are gone.
    Weights are shared with ``gm``, which is left as it was.
    """
    graph = fx.Graph()
    copy_calling_convention(gm.graph, graph)
    copies: dict[fx.Node, Any] = {}
    attributes: dict[str, Any] = {}
    constants: dict[fx.Node, torch.Tensor] = {}
    names = {}
    taken = {node.name for node in gm.graph.nodes} | set(dir(gm))
    reads = gm.graph.find_nodes(op="get_attr")
    written = {node.target for node in reads if any(tracing.mutates(user.target) for user in node.users)}
    with tracing.isolated():
        for node in gm.graph.nodes:
            if node in rewrites:
                splice = _Splice(graph, node, attributes, constants, taken)
                copies[node] = splice.run(rewrites[node].module, [copies[n] for n in node.all_input_nodes])
                names[node.name] = splice.calls
            elif node.target is operator.getitem and node.args[0] in rewrites:
                source = node.args[0]
                copies[node] = copies[source][node.args[1] % len(source.meta["val"])]
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].name = node.name
                if node.op in ("get_attr", "call_module"):
                    value = attributes[node.target] = operator.attrgetter(node.target)(gm)
                    if node.target not in written and tracing.is_data_for(value, node.meta.get("val")):
                        constants[copies[node]] = value
    for node, copy in copies.items():
        if node.op == "get_attr" and node.users and not copy.users:  # folded into a replacement
            graph.erase_node(copy)
    healed = fx.GraphModule(attributes, graph)
    healed.meta.update(gm.meta)
    healed.training = gm.training
    return healed, names


class _Splice:
    """Copies one replacement to the end of a graph.

    Ops on constants alone are computed here, as lowering would have: many converters throw on them.
    """

    def __init__(
        self,
        graph: fx.Graph,
        origin: fx.Node,
        attributes: dict[str, Any],
        constants: Mapping[fx.Node, torch.Tensor],
        taken: set[str],
    ) -> None:
        self.graph, self.origin, self.attributes = graph, origin, attributes
        self.constants, self.taken = constants, taken
        self.calls: list[str] = []
        self.count = 0
        self.nodes: dict[fx.Node, fx.Node] = {}
        self.known: dict[fx.Node, Any] = {}
        self.fakes: dict[fx.Node, Any] = {}

    def run(self, module: fx.GraphModule, inputs: list[fx.Node]) -> fx.Node | dict[int, fx.Node]:
        """The node that holds the result; for several results, those that are read, by index."""
        original = self.origin.meta["val"]
        for node, source in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            self.nodes[node] = source
            if source in self.constants:
                self.known[node] = self.constants[source]
            with tracing.faking(original):
                self.fakes[node] = tracing.blank(source.meta["val"])
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self.known[node] = operator.attrgetter(node.target)(module)
                with tracing.faking(original):
                    self.fakes[node] = tracing.blank(self.known[node])
            elif node.op == "call_function":
                self._call(node)

        used = tracing.results_used(self.origin)
        results: list[fx.Node] = []
        outputs: Any = module.graph.output_node().args[0]
        for output, value in zip(outputs, [original] if used is None else [original[i] for i in used]):
            result = self._node(output)
            if result.name not in self.calls or result in results:  # a result is a tensor of its own
                result = self._add("call_function", torch.ops.aten.clone.default, (result,), {}, value)
            tracing.annotate(result, value)  # readers keep the very size expressions they were traced with
            results.append(result)
        return results[0] if used is None else dict(zip(used, results))

    def _call(self, node: fx.Node) -> None:
        def run(values: Mapping[fx.Node, Any]) -> Any:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            return node.target(*args, **kwargs)  # type: ignore[operator]

        with tracing.faking(self.origin.meta["val"]):
            value = self.fakes[node] = run(self.fakes)
        sources = node.all_input_nodes
        if all(source in self.known for source in sources):
            sizes = [self.known[s].numel() for s in sources if isinstance(self.known[s], torch.Tensor)]
            small = not isinstance(value, torch.Tensor) or value.numel() <= max([MAX_CONSTANT, *sizes])
            if small or node.target is operator.getitem:
                self.known[node] = run(self.known)
                return
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._node)
        self.nodes[node] = self._add("call_function", node.target, args, kwargs, value)

    def _node(self, node: fx.Node) -> Any:
        if node not in self.nodes:
            value = self.known[node]
            if not isinstance(value, torch.Tensor):
                return value
            self.nodes[node] = added = self._add("get_attr", None, (), {}, self.fakes[node])
            self.attributes[added.name] = value.detach().clone(memory_format=torch.contiguous_format)
        return self.nodes[node]

    def _add(self, kind: str, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        name = f"{self.origin.name}_healed_{self.count}"
        self.count += 1
        while name in self.taken:
            name += "_"
        node = self.graph.create_node(kind, target or name, args, kwargs, name=name)
        for key in _INHERITED:
            if key in self.origin.meta:
                inherited = self.origin.meta[key]
                # Torch-TensorRT pops from nn_module_stack, so each node needs its own.
                node.meta[key] = inherited.copy() if isinstance(inherited, dict) else inherited
        tracing.annotate(node, value)
        if kind == "call_function":
            self.calls.append(node.name)
        return node
