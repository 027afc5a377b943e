"""Converts one piece, and compares its network with eager at several sizes and kinds of value."""

from __future__ import annotations

import contextlib
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from trtsplit.converters.checking import agreement
from trtsplit.converters.checking.integers import Reach
from trtsplit.converters.checking.pieces import (
    Piece,
    Point,
    is_aten,
    read,
    shape_at,
    tensor_of,
    traits,
    word_of,
)
from trtsplit.converters.checking.samples import EXTREMES, ORDINARY, OUTLIERS, TAME, WIDE, ZEROS, Sampler
from trtsplit.converters.checking.sizes import Sizes
from trtsplit.converters.engines.network import BuilderRefused, ConversionFailed, Network
from trtsplit.converters.evaluator.errors import BadBinding, NotChecked, Undefined, WouldFail
from trtsplit.converters.evaluator.evaluate import Evaluator
from trtsplit.converters.spans import Spans
from trtsplit.converters.torch_trt import internals
from trtsplit.converters.torch_trt.settings import BuildSettings
from trtsplit.errors import summary

log = logging.getLogger("trtsplit")

#: No tensor of a check has more elements than this.
MAX_ELEMENTS = 1 << 24
#: A call with fewer results than this is tried on further samples.
_FEW_RESULTS = 16
#: Their converters treat all floats alike, so a second kind of sample would show nothing new.
_LINEAR = re.compile(r"^(convolution|linear|matmul|addmm|b?mm|cat|mean)$|pool|upsample")
#: Any of them may be an index, so extreme ones are never given to a GPU.
_INTEGERS = (torch.int32, torch.int64)
_CPU = torch.device("cpu")


class Verdict(NamedTuple):
    """Right if neither ``wrong`` nor ``unchecked`` has a reason."""

    wrong: str = ""
    unchecked: str = ""
    #: How a result that the converter hands on differs from a TensorRT tensor of its node's dtype and shape.
    oddity: str = ""


class _Probe(Network):
    """Notes what the converters hand on, before that is made fit to be an output."""

    oddity = ""

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "output":
            self.as_stock = False  # inside a segment, these results needn't be fit for that
        if node.target is not read:
            return super().run_node(node)
        result = self.env[node.all_input_nodes[0]]
        if not isinstance(result, internals.trt.ITensor):
            self.oddity = f"the converter gave a {type(result).__name__}, not a TensorRT tensor"
        self.oddity = self.oddity or self._oddity(result, node.meta["val"])
        return result


class Trial:
    """``module`` is what ``piece`` becomes in an engine. ``profile`` takes all the ``points``.

    ``is_users`` says that a converter of the user's takes part.
    """

    def __init__(
        self,
        piece: Piece,
        module: fx.GraphModule,
        profile: Spans,
        points: list[Point],
        reach: Mapping[str, Reach],
        is_users: bool = False,
    ) -> None:
        self.piece, self.module, self.reach, self.profile = piece, module, reach, profile
        self.points, self.is_users = points, is_users
        self._obstacle = "no sample input gave results to compare"
        #: Where and how eager has run: 16-bit floats and the CPU aren't open to every op.
        self._ways = [(_CPU, False), (_CPU, True)]
        if (device := piece.results[0].meta["val"].device).type == "cuda":
            self._ways.append((device, False))  # last, since a bad index there would poison the process

    def run(self, settings: BuildSettings, as_stock: bool) -> Verdict:
        network = _Probe.__new__(_Probe)  # its notes are wanted even if it fails
        try:
            network.__init__(self.module, replace(settings, spans=(self.profile,)), as_stock)  # type: ignore[misc]
            evaluator = Evaluator(network)
            wrong = self._compare(evaluator)
        except (ConversionFailed, BuilderRefused) as error:
            return Verdict(
                "", f"it doesn't convert by itself: {str(error).partition(': ')[2]}", network.oddity
            )
        except NotChecked as error:
            return Verdict("", str(error), network.oddity)
        return Verdict(wrong, "", network.oddity)

    def _compare(self, evaluator: Evaluator) -> str:
        compared = False
        for samples in (self._samples(), [(self.points[0], TAME, 0)], [(self.points[0], ZEROS, 0)]):
            for point, kind, seed in samples:
                inputs = Sampler(self.piece, self.reach, point, kind, seed).inputs()
                eager = self._eager(inputs, point)
                if eager is None:
                    continue
                try:
                    actual = evaluator(self._bound(inputs))
                    wrong = agreement.difference(self.piece, inputs, eager, actual, kind in EXTREMES)
                except (BadBinding, agreement.NotComparable):
                    continue  # sizes that the engine would refuse, or values outside the op's domain
                except WouldFail as error:
                    if not compared and "assert" in str(error).lower():  # the builder will refuse it
                        raise NotChecked(f"its network can't run: {error}") from None
                    wrong = f"its network would stop with an error where eager doesn't: {error}"
                except Undefined as error:
                    wrong = f"its network relies on what TensorRT leaves undefined: {error}"
                if wrong:
                    shapes = ", ".join(str(list(x.shape) if torch.is_tensor(x) else x) for x in inputs)
                    return f"{wrong}, at the sizes {shapes}" if point else wrong
                compared = True
            if compared:
                return ""
        raise NotChecked(self._obstacle)

    def _samples(self) -> Iterator[tuple[Point, str, int]]:
        first, *others = self.points
        yield first, ORDINARY, 0
        call = self.piece.call
        is_linear = traits(call.target).view or (is_aten(call) and _LINEAR.search(word_of(call)))
        is_enough = bool(is_linear) and self.piece.results[0].meta["val"].is_floating_point()
        for seed, point in enumerate(others or [first] * (not is_enough), 1):
            yield point, (ORDINARY, WIDE)[seed % 2], seed
        with contextlib.suppress(TypeError):  # a size that depends on data
            count = math.prod(shape_at(self.piece.results[0], first))
            for seed in range(5, 3 + min(_FEW_RESULTS // max(count, 1), 8)):
                yield first, (ORDINARY, WIDE)[seed % 2], seed
        takes_integers = any(getattr(tensor_of(n), "dtype", None) in _INTEGERS for n in self.piece.inputs)
        if self.is_users and not (takes_integers and self._ways[0][0] != _CPU):
            yield from ((first, kind, 0) for kind in EXTREMES)
            yield from ((first, OUTLIERS, seed) for seed in range(1, min(len(self.piece.inputs), 3)))

    def _eager(self, inputs: Sequence[Any], point: Point) -> dict[fx.Node, Any] | None:
        """Each node's value; None if the op doesn't take these inputs, or the trace doesn't hold for them."""
        for number, (device, widen) in enumerate(self._ways):
            forked = not is_aten(self.piece.call)  # an op of the user's may draw without saying so
            try:
                with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=forked):
                    values = self.piece.run(inputs, device, widen)
            except Exception as error:
                if not number:
                    self._obstacle = f"eager can't run it on sample inputs: {summary(error)}"
                continue
            self._ways = [(device, widen)]
            for result in self.piece.results:
                values[result] = values[result].to(_CPU, result.meta["val"].dtype)
                with contextlib.suppress(TypeError):
                    if list(values[result].shape) != shape_at(
                        result, point
                    ):  # as when a size of 1 is squeezed
                        return None
            return values
        return None

    @staticmethod
    def _bound(inputs: Sequence[Any]) -> list[torch.Tensor]:
        """As an engine takes them: copies, since it may write to them, and float32 for float64."""
        return [
            x.to(torch.float32 if x.dtype == torch.float64 else x.dtype, copy=True)
            if isinstance(x, torch.Tensor)
            else torch.tensor([x], dtype=torch.int64, device="cpu")
            for x in inputs
        ]


def affordable(piece: Piece, sizes: Sizes, usual: int) -> list[Point]:
    """The points with at most ``usual`` elements; failing three of those, the smallest that can be tried at all."""
    points = sizes.points()
    counts = [piece.largest(point) for point in points]
    limit = min(max(usual, sorted(counts)[:3][-1]), MAX_ELEMENTS)
    return [point for point, count in zip(points, counts) if count <= limit]
