"""Keeps int8 weights and activations quantized, where folding would turn them into floats.

Each way of writing them becomes a call of ``trtsplit.quantize`` or ``trtsplit.dequantize``, which folding
leaves alone. Only ops and shapes decide, never the values of weights.
"""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from trtsplit.common import torch_private as private
from trtsplit.common.quantized_ops import DEQUANTIZE, QUANTIZE
from trtsplit.common.torch_schemas import with_defaults
from trtsplit.converters.lowering import folding
from trtsplit.converters.lowering.editing import Editor, drop_unread, dtype_of, value
from trtsplit.converters.lowering.shielding import effectful
from trtsplit.converters.torch_trt import internals
from trtsplit.partitioners.analysis.op_traits import traits_of

aten = torch.ops.aten
log = logging.getLogger("trtsplit")

#: A narrow constant with fewer elements than this is folded to float without a word.
MIN_REPORTED = 1024

_BYTES = (torch.int8, torch.uint8)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LOOKUPS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor)
_PRODUCTS = frozenset(("mm", "bmm", "addmm", "baddbmm", "mv", "matmul", "linear", "convolution"))
_UNPACKING = frozenset(("bitwise_right_shift", "bitwise_and", "rshift", "__rshift__"))
_RESHAPES = (aten._reshape_copy.default, aten.clone.default, aten._to_copy.default, aten.cat.default)

_CONVOLUTIONS = "int8 weights of convolutions, which TensorRT-RTX can't run on quantized activations"
_ACTIVATIONS = "quantized activations that aren't int8 with one fixed scale and a zero point of 0"
_OTHER_WEIGHTS = "narrow weights in a form that TensorRT's quantization doesn't take"


def keep(gm: fx.GraphModule, forced: Collection[fx.Node]) -> None:
    """Rewrite ``gm``, but for the ``forced`` nodes, and warn of what will be float all the same."""
    rewriter = _Rewriter(gm, set(forced))
    rewriter.run()
    lines = [
        f"\n  {len(nodes)} x {what} (first: {_place(nodes[0])})" for what, nodes in rewriter.in_float.items()
    ]
    if lines:
        log.warning("Some quantized values are held as floats, which takes more memory:%s", "".join(lines))


def is_present(gm: fx.GraphModule) -> bool:
    return any(_is_narrow(node) for node in gm.graph.nodes)


def _is_narrow(node: fx.Node) -> bool:
    dtype = dtype_of(node)
    if dtype is torch.int32 and node.op == "call_function":
        return traits_of(node.target).word in _UNPACKING
    return dtype is not None and dtype.itemsize == 1 and dtype != torch.bool


def _place(node: fx.Node) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return paths[-1] if paths and paths[-1] else node.name


def _name(node: fx.Node) -> str:
    """Such as ``torchao.dequantize_affine``. By name, since its library may not be installed."""
    return str(node.target).rpartition(".")[0] if isinstance(node.target, private.OpOverload) else ""


class _Rewriter:
    def __init__(self, gm: fx.GraphModule, forced: set[fx.Node]) -> None:
        self.gm, self.forced = gm, forced
        self.in_float: dict[str, list[fx.Node]] = defaultdict(list)
        self._written = {t.target for targets in effectful(gm).values() for t in targets}
        self._constants = self._find_constants(())
        self._levels: dict[fx.Node, fx.Node] = {}  # for a quantize call, its integers held as floats
        self._quantizes_activations = False

    def run(self) -> None:
        calls = [n for n in self.gm.graph.nodes if n.op == "call_function" and n not in self.forced]
        for node in calls:
            if _name(node).startswith("quantized_decomposed.quantize_per_") and node not in self._constants:
                self._quantize(node)
        for node in calls:
            if node.users and dtype_of(node) in _FLOATS:
                self._dequantize(node)
        drop_unread(self.gm)
        self._note_folded()

    def _find_constants(self, staying: Collection[Any]) -> set[fx.Node]:
        found: set[fx.Node] = set()
        for node in self.gm.graph.nodes:
            if node.op == "get_attr" and dtype_of(node) and node.target not in self._written:
                found.add(node)
            elif node.op == "call_function" and found.issuperset(node.all_input_nodes):
                traits = traits_of(node.target)
                stays = node.target in staying or (staying and folding.must_stay(node, traits))
                if not stays and (traits.quantizes or not traits.special):
                    found.add(node)
        return found

    def _is_constant(self, item: Any) -> bool:
        return not isinstance(item, fx.Node) or item in self._constants

    # Activations

    def _quantize(self, node: Any) -> None:
        if _name(node).endswith("per_tensor"):
            (x, scale, zero, low, high, dtype), axis = node.args, 0
        elif _name(node).endswith("per_channel"):
            x, scale, zero, axis, low, high, dtype = node.args
        else:
            return
        if dtype_of(x) not in _FLOATS or dtype.is_floating_point or dtype.itemsize > 2:
            return
        edit = Editor(node)
        x = edit.cast(x, torch.float32)
        is_fixed = not any(isinstance(item, fx.Node) for item in (scale, zero, low, high))
        if is_fixed and dtype == torch.int8 and zero == 0 and scale > 0:
            if (low, high) != (-128, 127):
                x = edit(aten.clamp.default, x, low * scale, high * scale)
            self._quantizes_activations = True
            edit.replace(edit(QUANTIZE, x, float(scale)))
            return
        scale, zero = (_laid_along(edit, item, axis, value(x).ndim) for item in (scale, zero))
        inverse = edit(aten.reciprocal.default, scale) if isinstance(scale, fx.Node) else 1 / scale
        levels = edit(aten.add.Tensor, edit(aten.round.default, edit(aten.mul.Tensor, x, inverse)), zero)
        self._levels[node] = edit(aten.clamp.default, levels, low, high)
        self.in_float[_ACTIVATIONS].append(node)

    # Weights, and the second half of an activation's round trip

    def _dequantize(self, node: Any) -> None:
        name, edit = _name(node), Editor(node)
        args, _ = with_defaults(node.target, node.args, node.kwargs)
        result = None
        if name == "quantized_decomposed.dequantize_per_tensor":
            result = self._affine(edit, args[0], args[1], args[2], [])
        elif name == "quantized_decomposed.dequantize_per_channel":
            result = self._affine(edit, args[0], args[1], args[2], [args[3] % value(node).ndim])
        elif name == "quantized_decomposed.dequantize_per_channel_group":
            group = min(args[6], value(node).shape[-1]) if args[0] in self._constants else 0
            result = self._blocks(edit, args[0], [1] * (value(node).ndim - 1) + [group], *args[1:3])
        elif name == "torchao.dequantize_affine":
            result = self._blocks(edit, *args[:4])
        elif node.target is aten._weight_int8pack_mm.default and args[1] in self._constants:
            weight = self._held(edit, args[1], edit.cast(args[2], value(node).dtype), None, 0)
            result = edit(aten.mm.default, args[0], edit(aten.permute.default, weight, [1, 0]))
        elif node.target in (aten._to_copy.default, aten.mul.Tensor, aten.sub.Tensor, aten.div.Tensor):
            self._by_hand(node)
        if result is not None:
            edit.replace(edit.cast(result, value(node).dtype))

    def _affine(self, edit: Editor, x: fx.Node, scale: Any, zero: Any, axes: list[int]) -> fx.Node | None:
        """``(x - zero) * scale``, for one scale or one along each position of an axis."""
        axis, dtype = (axes or [0])[0], value(edit.node).dtype
        if x in self._levels:
            scale, zero = (_laid_along(edit, item, axis, value(x).ndim) for item in (scale, zero or 0))
            return edit(aten.mul.Tensor, edit(aten.sub.Tensor, self._levels[x], zero), scale)
        if x in self._constants:
            if dtype_of(x) not in _BYTES or not self._suits(edit.node):
                return None  # folding computes it
        elif dtype_of(x) != torch.int8:
            return None
        shape = [value(x).shape[axis]] if axes else []
        if not all(isinstance(size, int) for size in shape):
            return None

        def operand(item: Any) -> fx.Node:
            if isinstance(item, fx.Node):
                return edit.reshape(edit.cast(item, exact), shape)
            return edit.full(shape, item, exact)

        # A 16-bit scale that was a float32 would lose digits, or all of itself.
        exact = dtype if dtype_of(scale) == dtype else torch.float32
        return self._held(edit, x, operand(scale), operand(zero) if zero else None, axis)

    def _blocks(self, edit: Editor, x: fx.Node, block: Sequence[int], scale: fx.Node, zero: Any) -> Any:
        """One scale for each block. A block becomes a row, since every TensorRT has a scale for each row."""
        shape = list(value(x).shape)
        if x not in self._constants or dtype_of(x) not in _BYTES or not all(block):
            return None
        if any(size % n for size, n in zip(shape, block)):
            return None
        dtype = value(edit.node).dtype
        exact = dtype if dtype_of(scale) == dtype else torch.float32
        rows, ndim = math.prod(shape) // math.prod(block), len(shape)
        cut = [part for size, n in zip(shape, block) for part in (size // n, n)]
        order = [*range(0, 2 * ndim, 2), *range(1, 2 * ndim, 2)]
        moved = [dim for dim in order if cut[dim] > 1]
        is_in_order = moved == sorted(moved)
        if not is_in_order:
            x = edit(aten.permute.default, edit.reshape(x, cut), order)
        if not is_in_order or rows != shape[0]:
            x = edit.reshape(x, [rows, math.prod(block)])
        scale, zero = (item and edit.reshape(edit.cast(item, exact), [rows]) for item in (scale, zero))
        result = self._held(edit, x, scale, zero, 0, self._suits(edit.node))
        if not is_in_order:
            result = edit.reshape(result, [cut[dim] for dim in order])
            result = edit(aten.permute.default, result, [order.index(dim) for dim in range(2 * ndim)])
        return edit.reshape(result, shape)

    def _held(
        self, edit: Editor, x: fx.Node, scale: fx.Node, zero: Any, axis: int, kept: bool = True
    ) -> fx.Node:
        """The dequantize call; or if not ``kept``, plain ops for folding to compute."""
        dtype = value(scale).dtype
        if not kept:
            x = edit.cast(x, torch.float32)
            x = x if zero is None else edit(aten.sub.Tensor, x, _laid_along(edit, zero, axis, value(x).ndim))
            return edit(aten.mul.Tensor, x, _laid_along(edit, scale, axis, value(x).ndim))
        if dtype_of(x) == torch.uint8:  # TensorRT has no such constants
            x = edit.cast(edit(aten.sub.Tensor, edit.cast(x, torch.int16), 128), torch.int8)
            zero = edit(aten.sub.Tensor, zero or edit.full(value(scale).shape, 0, dtype), 128)
        return edit(DEQUANTIZE, x, scale, zero, axis)

    def _by_hand(self, node: Any) -> None:
        """``node`` turns integers into floats, by a cast or by arithmetic with a float."""
        dtype = value(node).dtype
        for source in node.all_input_nodes:
            if dtype_of(source) is None or value(source).is_floating_point():
                continue
            is_lookup = source.target in _LOOKUPS and source not in self._constants | self.forced
            whole = source.args[0] if is_lookup else source
            if not self._is_weight(whole) or not (
                is_lookup or (node in self._constants and self._suits(node))
            ):
                continue
            if value(source).device != value(node).device:
                continue
            edit = Editor(node)
            if dtype_of(source) in _BYTES and not is_lookup and self._with_scale(node, source):
                return
            floats = self._as_float(edit, whole, dtype if dtype_of(whole) in _BYTES else torch.float32)
            floats = edit.cast(edit(source.target, floats, *source.args[1:]) if is_lookup else floats, dtype)
            if node.target is aten._to_copy.default:
                edit.replace(floats)
                return
            node.replace_input_with(source, floats)

    def _is_weight(self, node: Any) -> bool:
        """A constant of bytes, which may have been widened in order to subtract a zero point."""
        if node not in self._constants or dtype_of(node) in _BYTES:
            return node in self._constants
        is_step = node.target in (aten._to_copy.default, aten.sub.Tensor) and not node.kwargs.get("alpha")
        return is_step and dtype_of(node) != torch.bool and self._is_weight(node.args[0])

    def _as_float(self, edit: Editor, node: Any, dtype: torch.dtype) -> fx.Node:
        if dtype_of(node) in _BYTES:
            return self._held(edit, node, edit.full([], 1, dtype), None, 0)
        x = self._as_float(edit, node.args[0], dtype)
        if node.target is aten._to_copy.default:
            return x
        zero = node.args[1]
        return edit(aten.sub.Tensor, x, edit.cast(zero, dtype) if isinstance(zero, fx.Node) else zero)

    def _with_scale(self, node: Any, weight: fx.Node) -> bool:
        """Take ``weight * scale`` in one call, which is the form that TensorRT fuses into a product."""
        is_cast = node.target is aten._to_copy.default and len(node.users) == 1
        product = next(iter(node.users)) if is_cast else node
        if product.target is not aten.mul.Tensor or product in self.forced or product not in self._constants:
            return False
        scale = product.args[product.args[0] is (node if is_cast else weight)]
        shape, dtype = list(value(weight).shape), value(node).dtype
        if scale is node or dtype_of(scale) != dtype or list(value(product).shape) != shape:
            return False
        sizes = [1] * (len(shape) - value(scale).ndim) + list(value(scale).shape)
        axes = [dim for dim, size in enumerate(sizes) if size != 1]
        edit = Editor(product)
        if len(axes) > 1:
            result = self._blocks(edit, weight, [n // m for n, m in zip(shape, sizes)], scale, None)
        else:
            result = self._held(
                edit, weight, edit.reshape(scale, [sizes[d] for d in axes]), None, (axes or [0])[0]
            )
        if result is not None:
            product.replace_all_uses_with(result)
        return result is not None

    def _suits(self, weight: fx.Node) -> bool:
        """Whether only products and lookups read this constant, after steps that an engine does in passing."""
        seen, pending, readers = {weight}, [weight], []
        for node in pending:  # grows as it is read
            for user in node.users:
                if user not in self._constants:
                    readers.append(user)
                elif not _is_light(user):
                    return False
                elif user not in seen:
                    seen.add(user)
                    pending.append(user)
        convolutions = [reader for reader in readers if reader.target is aten.convolution.default]
        if convolutions and internals.IS_RTX and self._quantizes_activations:
            self.in_float[_CONVOLUTIONS] += convolutions
            return False
        return value(weight).ndim > 1 and any(map(_reads_weights, readers))

    def _note_folded(self) -> None:
        """Find the float constants that folding will make of narrow ones."""
        constants = self._find_constants([DEQUANTIZE])
        narrow: set[fx.Node] = set()
        told = set(self.in_float.get(_CONVOLUTIONS, ()))
        for node in self.gm.graph.nodes:
            sources = narrow.intersection(node.all_input_nodes)
            if node in constants:
                is_large = _is_narrow(node) and value(node).numel() >= MIN_REPORTED
                if is_large or sources:
                    narrow.add(node)
            elif node not in told and node.target is not DEQUANTIZE and any(map(_is_large_float, sources)):
                self.in_float[_OTHER_WEIGHTS].append(node)


def _is_large_float(node: fx.Node) -> bool:
    return dtype_of(node) in _FLOATS and value(node).numel() >= MIN_REPORTED


def _is_light(node: fx.Node) -> bool:
    traits = traits_of(node.target)
    arithmetic = traits.word in ("add", "sub", "mul", "div")
    return (traits.view or arithmetic or node.target in _RESHAPES) and dtype_of(node) in _FLOATS


def _reads_weights(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    traits = traits_of(node.target)
    return traits.word in _PRODUCTS or node.target in _LOOKUPS or traits.higher_order


def _laid_along(edit: Editor, item: Any, axis: int, ndim: int) -> Any:
    """A scale or zero point in float32, shaped to broadcast along ``axis``."""
    if dtype_of(item) is None:
        return item
    shape = [-1, *[1] * (ndim - 1 - axis % ndim)] if ndim else []
    return edit(aten.reshape.default, edit.cast(item, torch.float32), shape)
