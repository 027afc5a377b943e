"""Checks each distinct call that goes into an engine, once."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from trtsplit.common import process
from trtsplit.common import torch_private as private
from trtsplit.common.cache_ops import is_cache_write
from trtsplit.converters.checking import pieces, shrinking
from trtsplit.converters.checking.caches import check_cache_write
from trtsplit.converters.checking.calls import Calls
from trtsplit.converters.checking.memory import Memory
from trtsplit.converters.checking.pieces import Piece, selects, tensor_of, traits, word_of
from trtsplit.converters.checking.samples import ORDINARY, Sampler
from trtsplit.converters.checking.sizes import Sizes
from trtsplit.converters.checking.trial import MAX_ELEMENTS, Trial, Verdict, affordable
from trtsplit.converters.engines.cache import EngineCache
from trtsplit.converters.engines.cache_key import Keys
from trtsplit.converters.engines.engine import Fault
from trtsplit.converters.healing import healer, sandbox
from trtsplit.converters.torch_trt.settings import BuildSettings
from trtsplit.errors import summary
from trtsplit.partitioners.analysis.recurrent import RECURRENT_OPS
from trtsplit.partitioners.plan_records import Unchecked

if TYPE_CHECKING:
    from trtsplit.converters.healing.healer import Rewrite

log = logging.getLogger("trtsplit")

#: A call with a tensor of more elements than this is checked on smaller ones.
USUAL_ELEMENTS = 1 << 15
#: The same for a rewrite, which must be traced again for other sizes, and for a user's converter,
#: which may depend on sizes in ways that we can't foresee.
REWRITE_ELEMENTS, USER_ELEMENTS = 1 << 19, 1 << 22
#: The most producers that are checked together with a call.
_MAX_ALONG = 32

Rewriter = Callable[[fx.Node], "Rewrite | None"]


class Findings(NamedTuple):
    faults: list[Fault]
    unchecked: list[Unchecked]


class Checker:
    """``as_stock`` says that Torch-TensorRT's own interpreter will convert the engines."""

    def __init__(
        self,
        settings: BuildSettings,
        cache: EngineCache | None = None,
        as_stock: bool = False,
        timed: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.settings, self.as_stock, self._timed = settings, as_stock, timed
        self.keys = Keys(settings)
        self.memory = Memory(f"{self.keys.setup} {as_stock}", cache)

    def check(
        self,
        gm: fx.GraphModule,
        engines: Iterable[Collection[str]],
        healed: Collection[str],
        rewrite: Rewriter,
    ) -> Findings:
        """Check the calls of ``gm`` that ``engines`` name, with the sizes that each computes.

        The nodes in ``healed`` go into engines as ``rewrite`` replaces them. Each replacement is checked
        whole, against the call that it stands for.
        """
        faults: dict[str, Fault] = {}
        unchecked: dict[tuple[str, str], list[str]] = defaultdict(list)
        with self._timed(), sandbox.isolated(), process.quiet(logging.WARNING):
            graph = _GraphCheck(self, gm, healed, rewrite)
            for names in engines:
                for node, verdict in graph.verdicts(names):
                    if verdict.wrong:
                        faults.setdefault(node.name, Fault(node.name, "values", verdict.wrong))
                    elif verdict.unchecked:
                        unchecked[traits(node.target).name, verdict.unchecked[:300]].append(node.name)
        self.memory.save()
        return Findings(list(faults.values()), [Unchecked(*key, tuple(n)) for key, n in unchecked.items()])


class _GraphCheck:
    def __init__(
        self, checker: Checker, gm: fx.GraphModule, healed: Collection[str], rewrite: Rewriter
    ) -> None:
        self.checker, self.rewrite = checker, rewrite
        self.calls = Calls(gm, checker.settings, checker.keys)
        self.nodes = {node.name: node for node in gm.graph.nodes}
        self.order = {name: position for position, name in enumerate(self.nodes)}
        self.rewrites = {name: found for name in healed if (found := rewrite(self.nodes[name]))}
        self._rewrite_keys: dict[int, str] = {}
        self._known: dict[str, Verdict] = {}

    def verdicts(self, names: Collection[str]) -> Iterator[tuple[fx.Node, Verdict]]:
        """A verdict for each call of one engine, on the node that it is about."""
        calls = [self.nodes[name] for name in sorted(self.order.keys() & names, key=self.order.__getitem__)]
        inside = {node for node in calls if node.op == "call_function"}
        odd: dict[fx.Node, str] = {}
        for node in calls:
            if node not in inside or selects(node) or _is_scalar(node):
                continue
            arithmetic = _arithmetic_for(node, inside)
            along = _producers(node, lambda used: used in odd or (used in inside and _is_arithmetic(used)))
            if len(along) > _MAX_ALONG:
                if handed := [used for used in along if used in odd]:
                    yield self._out_of_reach(self._culprit(handed, inside), odd)
                along = arithmetic
            verdict = self._verdict(node, along, inside)
            if verdict.oddity:
                odd[node] = verdict.oddity
            if (verdict.wrong or verdict.unchecked) and along != arithmetic:
                alone = self._verdict(node, arithmetic, inside)
                if verdict.wrong and not alone.wrong:  # it is only the victim of what it was handed
                    culprit = self._culprit([used for used in along if used in odd], inside)
                    yield culprit, Verdict(f"{odd[culprit]}, and then for {node.name} {verdict.wrong}")
                elif verdict.unchecked and not verdict.oddity:
                    yield from self._unvouched(node, [used for used in along if used in odd], odd)
                verdict = alone
            yield node, verdict

    def _unvouched(
        self, reader: fx.Node, handed: list[fx.Node], odd: dict[fx.Node, str]
    ) -> Iterator[tuple[fx.Node, Verdict]]:
        """A user's converter that gives a wrong shape to a call that can't be checked with it."""
        for node in handed:
            if (
                "shape" in odd[node]
                and self.calls.is_users(node)
                and getattr(tensor_of(node), "ndim", 1) != 0
            ):
                yield node, Verdict(f"{odd[node]}, and {reader.name} can't be checked with that")

    def _out_of_reach(self, culprit: fx.Node, odd: dict[fx.Node, str]) -> tuple[fx.Node, Verdict]:
        """Built-in converters mostly get away with an odd result. Nothing says that a user's does."""
        why = f"{odd[culprit]}, and that passes through too many calls to check them together"
        return culprit, Verdict(why) if self.calls.is_users(culprit) else Verdict(unchecked=why)

    def _culprit(self, odd: list[fx.Node], inside: Collection[fx.Node]) -> fx.Node:
        """The nearest of these calls whose result is odd by itself. The others only pass that on."""
        began = (node for node in odd if self._verdict(node, _arithmetic_for(node, inside), inside).oddity)
        return next(began, odd[0])

    def _verdict(self, node: fx.Node, along: Collection[fx.Node], inside: Collection[fx.Node]) -> Verdict:
        if traits(node.target).higher_order:
            return Verdict(unchecked="control flow isn't run on sample inputs, since a loop might not end")
        if traits(node.target).effect:  # a collective would wait for ranks that are checking other calls
            return Verdict(unchecked="it has an effect, so eager can't run it on sample inputs")
        try:
            members = (*along, node)
            text = self.calls.text(node, along) + "".join(self._rewrite_key(member) for member in members)
            if text not in self._known:
                self._known[text] = self._recall_or_try(text, node, along, inside)
            return self._known[text]
        except Exception as error:
            log.debug("Checking %s failed:", node.name, exc_info=True)
            return Verdict(unchecked=f"the check itself failed: {summary(error)}")

    def _rewrite_key(self, node: fx.Node) -> str:
        found = self.rewrites.get(node.name)
        if found is not None and id(found) not in self._rewrite_keys:
            self._rewrite_keys[id(found)] = self.checker.keys.of(found.module)
        return "" if found is None else self._rewrite_keys[id(found)]

    def _recall_or_try(
        self, text: str, node: fx.Node, along: Collection[fx.Node], inside: Collection[fx.Node]
    ) -> Verdict:
        if is_cache_write(node):
            return check_cache_write(node, self.checker.settings)
        piece = self._cut(node, along, inside)
        if not piece.results or "empty" in word_of(node):
            return Verdict()  # it has no values that could be wrong
        members = [*along, node]
        for member in [*members]:
            members += self.rewrites[member.name].module.graph.nodes if member.name in self.rewrites else ()
        functions = tuple(f for m in members if m.op == "call_function" for f in self.calls.functions(m))
        sizes = Sizes(piece, self.checker.settings.spans)
        text += repr(sizes)
        verdict = self.checker.memory.get(text, functions)
        if verdict is None:
            usual = (
                USER_ELEMENTS if functions else REWRITE_ELEMENTS if self._rewritten(piece) else USUAL_ELEMENTS
            )
            verdict = self._try(piece, sizes, usual)
            self.checker.memory.put(text, functions, verdict)
        return verdict

    def _cut(self, node: fx.Node, along: Collection[fx.Node], inside: Collection[fx.Node]) -> Piece:
        """With more producers, if the choice of converter depends on them."""

        def reads_size(used: fx.Node) -> bool:
            return used in inside and traits(used.target).size

        along = set(along)
        while True:
            piece = pieces.cut(node, along, self.calls.constant, reads_size)
            more = {_call_of(used) for member in (node, *along) for used in member.all_input_nodes}
            more = {used for used in more if used in inside and not reads_size(used)} - along
            if not more or len(along) > _MAX_ALONG or self._converts_alike(piece):
                return piece
            along |= more

    def _converts_alike(self, piece: Piece) -> bool:
        name = piece.call.name
        return name in self.rewrites or self.calls.route(piece.call) == self.calls.route(self.nodes[name])

    def _try(self, piece: Piece, sizes: Sizes, usual: int) -> Verdict:
        """On smaller tensors if it is large. What goes wrong there is tried again at the real size."""
        if not self._converts_alike(piece):
            return Verdict(unchecked="cut out of its graph, it would go to another converter")
        if piece.call.target in RECURRENT_OPS:
            short = next(shrinking.smaller(piece), None)
            return (
                self._trial(short, sizes, usual)
                if short
                else Verdict(unchecked="it can't be cut to a few steps")
            )
        small = piece
        candidates = shrinking.smaller(piece, traceable=bool(self._rewritten(piece)))
        for candidate in candidates if piece.largest(sizes.example) > usual else ():
            if self._converts_alike(candidate):
                small = candidate
                if small.largest(sizes.example) <= usual:
                    break
        verdict = self._trial(small, sizes, usual)
        if small is piece or not (verdict.wrong or verdict.unchecked):
            return verdict
        whole = self._trial(piece, sizes, usual)
        if whole.unchecked and verdict.wrong:
            return verdict._replace(wrong=f"{verdict.wrong}, on smaller tensors")
        return verdict if whole.unchecked else whole

    def _trial(self, piece: Piece, sizes: Sizes, usual: int) -> Verdict:
        points = affordable(piece, sizes, usual)
        if not points:
            return Verdict(unchecked=f"it can't be tried on tensors of at most {MAX_ELEMENTS:,} elements")
        reach = {
            n.name: self.calls.integers.reach(self.nodes[n.name])
            for n in piece.inputs
            if n.name in self.nodes
        }
        for seed, node in enumerate(piece.graph.find_nodes(op="get_attr"), 100):
            sampler, device = Sampler(piece, reach, sizes.example, ORDINARY, seed), node.meta["val"].device
            data = piece.constants.get(node.name)
            value = sampler.draw(node) if data is None else sampler.within_limits(node, data)
            piece.constants[node.name] = value.to("cpu" if device.type == "meta" else device)
        module = private.new_module(piece.graph, dict(piece.constants))
        rewrites = {}
        for copy in self._rewritten(piece):
            real = self.rewrites[copy.name]
            is_resized = copy.meta["val"] is not self.nodes[copy.name].meta["val"]
            found = self.rewrite(copy) if is_resized else real
            if found is None or found.rule != real.rule:
                return Verdict(unchecked="its rewrite doesn't apply to tensors small enough to try")
            rewrites[copy] = found
        if rewrites:
            module, _ = healer.apply(module, rewrites)
        is_users = any(map(self.calls.is_users, module.graph.nodes))
        return Trial(piece, module, sizes.profile, points, reach, is_users).run(
            self.checker.settings, self.checker.as_stock
        )

    def _rewritten(self, piece: Piece) -> list[fx.Node]:
        return [
            node for node in piece.graph.nodes if node.op == "call_function" and node.name in self.rewrites
        ]


def _call_of(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if selects(node) else node


def _is_scalar(node: fx.Node) -> bool:
    return not isinstance(node.meta.get("val"), torch.Tensor | tuple | list)


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether ``node`` computes a scalar from sizes. It is checked through the calls that read it."""
    return _is_scalar(node) and all(tensor_of(used) is None for used in node.all_input_nodes)


def _arithmetic_for(node: fx.Node, inside: Collection[fx.Node]) -> list[fx.Node]:
    return _producers(node, lambda used: used in inside and _is_arithmetic(used))


def _producers(node: fx.Node, wanted: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The ``wanted`` calls that lead to ``node`` through no others, the nearest first."""
    found = [node]
    for member in found:  # grows as it is read
        for used in map(_call_of, member.all_input_nodes):
            if wanted(used) and used not in found:
                found.append(used)
    return found[1:]
