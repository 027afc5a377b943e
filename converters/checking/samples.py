"""Seeded inputs for a call, inside its domain and aimed at what converters get wrong."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from trtsplit.converters.checking.integers import EXACT, Reach
from trtsplit.converters.checking.pieces import (
    Piece,
    Point,
    arguments,
    is_aten,
    shape_at,
    size_at,
    tensor_of,
    traits,
    word_of,
)

#: Values near 1, with ties, zeros and the call's own literals.
ORDINARY = "ordinary"
#: Large and small floats, and integers that float32 or int32 can't hold.
WIDE = "wide"
#: For an op that takes neither of those: floats in (0, 1), and integers that are 0 or 1, or all 0.
TAME, ZEROS = "tame", "zeros"
#: For a user's converter, which nothing else has tested: a few large values, small ones, and negative ones.
EXTREMES = OUTLIERS, SMALL, NEGATIVE = "outliers", "small", "negative"

#: exp overflows past 88 in float32 and past 11 in float16, and a square past 256 in float16.
_OUTLIERS = (-8, 8, -20, 20, -100, 100, -300, 300)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_POSITIVE = _words("log log2 log10 log1p sqrt rsqrt lgamma digamma polygamma xlogy")
_POSITIVE_ARGUMENTS = _words("running_var scale scales amax input_scale weight_scale")
_WITHIN_ONE = _words("asin acos atanh erfinv")
_PROBABILITIES = _words("logit binary_cross_entropy special_ndtri")
_DIVISIONS = _words("div true_divide floor_divide remainder fmod")
_PRODUCTS = _words("prod cumprod")
_NOT_FINITE = _words("isnan isinf isfinite isposinf isneginf nan_to_num")
_SOFTMAXES = _words("softmax log_softmax safe_softmax logsumexp")
_SELECTING = _words("where masked_fill")
_SORTED_ARGUMENTS = _words("sorted_sequence boundaries offsets")
#: Large integers would overflow these.
_MULTIPLYING = _PRODUCTS | _words("pow mm bmm matmul addmm dot mv square lshift bitwise_left_shift addcmul")
_INDEX_LISTS = _words("index index_put unsafe_index unsafe_index_put")
#: Of two writes to one place, these keep either.
_OVERWRITING = _words("index_put unsafe_index_put scatter index_copy put")
_WRAPPING = _INDEX_LISTS | _words("index_fill take put")


class Sampler:
    """Draws the inputs of one piece at one point. ``reach`` says what the graph knows of each integer input."""

    def __init__(self, piece: Piece, reach: Mapping[str, Reach], point: Point, kind: str, seed: int) -> None:
        self.piece, self.reach, self.point, self.kind, self.seed = piece, reach, point, kind, seed
        self.generator = torch.Generator().manual_seed(seed)

    def inputs(self) -> list[Any]:
        return [self.draw(node) for node in self.piece.inputs]

    def draw(self, node: fx.Node) -> Any:
        value = tensor_of(node)
        if value is None:
            return size_at(node.meta["val"], self.point)
        shape = shape_at(node, self.point)
        use = _Use(node)
        if value.dtype == torch.bool:
            drawn = self._mask(use, shape)
        elif value.is_floating_point():
            drawn = self._floats(use, shape)
        elif (limit := use.index_limit(self.point)) is not None:
            drawn = self._indices(use, shape, limit)
        else:
            drawn = self._integers(use, shape)
        if use.name in _SORTED_ARGUMENTS and drawn.numel() and shape:
            drawn = drawn.sort().values
            if use.name == "offsets":
                drawn[0] = 0
        if use.word in ("any", "all") and self.kind == WIDE:  # or each result would be the same
            results = math.prod(shape_at(use.call, self.point))
            rare = self._uniform(shape) < 0.7 * results / max(drawn.numel(), 1)
            drawn = rare if use.word == "any" else ~rare
        if use.name in ("values", "src", "source") and self._may_collide(use) and drawn.numel():
            drawn = drawn.flatten()[0].expand(shape)  # then it doesn't matter which write is kept
        return drawn.to(value.dtype).contiguous()

    def within_limits(self, node: fx.Node, constant: torch.Tensor) -> torch.Tensor:
        """A constant of a call that has been made smaller, with its indices inside what they index."""
        if constant.dtype not in (torch.int32, torch.int64):
            return constant
        limit = _Use(node).index_limit(self.point, is_static=True)
        return constant.fmod(limit) if limit else constant

    def _uniform(self, shape: list[int]) -> torch.Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def _whole(self, low: int, high: int, shape: list[int]) -> torch.Tensor:
        return torch.randint(low, high + 1, shape, generator=self.generator, device="cpu")

    def _mask(self, use: _Use, shape: list[int]) -> torch.Tensor:
        mask = self._uniform(shape) < 0.5
        if use.is_attention_mask and mask.numel():
            mask[..., 0] = True  # TensorRT promises nothing for a row that sees no key
        return mask

    def _floats(self, use: _Use, shape: list[int]) -> torch.Tensor:
        word, name, wide = use.word, use.name, self.kind == WIDE
        if self.kind in (TAME, ZEROS) or word in _PROBABILITIES:
            return self._uniform(shape) * 0.9 + 0.05
        if word in _WITHIN_ONE:
            return self._uniform(shape) * 1.9 - 0.95
        if word in _PRODUCTS:
            return (self._uniform(shape) * 0.2 + 0.9) * (self._whole(0, 1, shape) * 2 - 1)
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        flat = values.view(-1)
        if name == "params" and shape:  # with larger weights, a recurrence would amplify each rounding
            return values * 0.5 / math.sqrt(shape[-1])
        if name == "grid":
            return values * 0.7
        if use.is_attention_mask:
            return values.masked_fill(~self._mask(use, shape), -math.inf) if wide else values
        if self.kind in EXTREMES:
            self._make_extreme(use, flat)
        elif not wide:
            ties = flat[(self.seed + 1) % 3 :: 3]
            ties.mul_(2).round_().div_(2).add_(0.0)  # with no negative zero
            self._plant(flat, use.literals())
        elif use.is_pointwise and name != "exponent":
            values.mul_((self._uniform(shape) * 7 - 4).exp_()).clamp_(-60, 60)
        elif word in _SOFTMAXES:
            values *= 8
        elif use.is_first and "norm" in word:
            values *= 1 / 256 if use.dtype != torch.float16 else 1 / 32  # where epsilon counts
        if word in _NOT_FINITE:
            self._plant(flat, [math.nan, math.inf, -math.inf])
        if word in _POSITIVE or name in _POSITIVE_ARGUMENTS or word == "acosh" or use.is_base_of_root:
            return values.abs() + (1.01 if word == "acosh" else 0.01)
        if use.is_divisor:
            return torch.where(values.abs() < 0.01, 1.5, values)
        return values

    def _make_extreme(self, use: _Use, flat: torch.Tensor) -> None:
        """Only in operands shaped like the first: an op of the user's may read others as coordinates, unchecked."""
        alike = [node for node in self.piece.inputs if self._is_like_first(node)]
        if use.node not in alike or use.name == "exponent" or not flat.numel():
            return
        if self.kind == NEGATIVE:
            flat.abs_().add_(0.5).neg_()
        elif self.kind == SMALL:
            flat /= 32 if use.dtype == torch.float16 else 256
            self._plant(flat, [0])
        elif use.node is alike[self.seed % len(alike)]:  # one at a time, or their products would be absurd
            outliers = [*_OUTLIERS, *[-math.inf] * 8 * (use.word in _SELECTING)]
            for place, value in zip(self._whole(0, flat.numel() - 1, [len(outliers)]), outliers):
                flat[place] = value

    def _is_like_first(self, node: fx.Node) -> bool:
        shapes = [str(value.shape) for value in map(tensor_of, self.piece.inputs) if value is not None]
        return tensor_of(node) is not None and str(node.meta["val"].shape) in shapes[:1]

    def _is_integer_arithmetic(self) -> bool:
        """Whether all tensors of the piece have one shape, and it reads only integers. Then none is an index."""
        return all(map(self._is_like_first, self.piece.tensors())) and not any(
            value is not None and value.is_floating_point() for value in map(tensor_of, self.piece.inputs)
        )

    def _plant(self, flat: torch.Tensor, planted: list[Any]) -> None:
        """Put each of ``planted`` somewhere in ``flat``, leaving at least half as it is."""
        for number, value in enumerate(planted[: flat.numel() // 2]):
            flat[(2 * number + self.seed) % flat.numel()] = value

    def _indices(self, use: _Use, shape: list[int], limit: int) -> torch.Tensor:
        count = math.prod(shape)
        if self.kind == ZEROS or limit < 1 or not count:
            return self._whole(0, 0, shape)
        if use.overwrites and not self._may_collide(use):
            along = use.distinct_along(len(shape))
            if along is None:
                indices = torch.randperm(limit, generator=self.generator, device="cpu")[:count].view(shape)
            else:
                room = [limit if dim == along else size for dim, size in enumerate(shape)]
                indices = self._uniform(room).argsort(along).narrow(along, 0, shape[along])
        else:
            indices = self._whole(0, limit - 1, shape)
            flat = indices.view(-1)
            self._plant(flat, [limit - 1, 0] if self.kind == ORDINARY else [])
            flat[-1] = flat[0]
        if use.word in _WRAPPING and self._reach(use).negative and self.kind != TAME:
            turn = torch.arange(count, device="cpu").view(shape) + self.seed + use.position
            indices = torch.where(turn % 3 != 2, indices - limit, indices)
        return indices

    def _may_collide(self, use: _Use) -> bool:
        """Whether ``use`` is of a call that overwrites, with too many indices for all of them to differ."""
        for node in use.call.all_input_nodes if use.overwrites else ():
            if getattr(tensor_of(node), "dtype", None) in (torch.int32, torch.int64):
                index, shape = _Use(node), shape_at(node, self.point)
                along, limit = index.distinct_along(len(shape)), index.index_limit(self.point)
                if limit is not None and (math.prod(shape) if along is None else shape[along]) > limit:
                    return True
        return False

    def _reach(self, use: _Use) -> Reach:
        return self.reach.get(use.node.name, Reach())

    def _integers(self, use: _Use, shape: list[int]) -> torch.Tensor:
        reach, word = self._reach(use), use.word
        if self.kind in (TAME, ZEROS):
            return self._whole(0, self.kind == TAME, shape)
        is_arithmetic = self.kind in EXTREMES and self._is_integer_arithmetic()
        if not (word or use.is_pointwise or is_arithmetic):  # a user's op may index with them, unchecked
            sizes = [
                n
                for node in self.piece.inputs
                if tensor_of(node) is not None
                for n in shape_at(node, self.point)
            ]
            return self._whole(0, min((size for size in sizes if size > 1), default=1) - 1, shape)
        if use.name in ("exponent", "repeats") or ("shift" in word and not use.is_first):
            return self._whole(0, 3, shape)
        if word in _PRODUCTS:
            values = self._whole(0 if reach.negative else 1, 1, shape) * 2 - 1
            self._plant(values.view(-1), [2, 3])
            return values
        values = self._whole(-9 if reach.negative else 0, 9, shape)
        if self.kind == ORDINARY:
            limits = torch.iinfo(use.dtype)
            literals = [math.floor(x) for x in use.literals() if limits.min < x < limits.max]
            self._plant(values.view(-1), [x for x in literals if reach.negative or x >= 0])
        elif self.kind == NEGATIVE and reach.negative:
            values = -1 - values.abs()
        elif self.kind in (WIDE, OUTLIERS) and reach.large and (steps := use.large_steps()):
            steps += [0, -steps[0]] if reach.negative else [0]
            turn = (torch.arange(values.numel(), device="cpu").view(shape) + self.seed // 2) % len(steps)
            values += torch.tensor(steps, device="cpu")[turn]
        return (
            torch.where(values == 0, 7, values) if use.is_divisor or (is_arithmetic and not word) else values
        )


class _Use:
    """The argument of a call that an input is. Of several, the one that asks the most of its values."""

    def __init__(self, node: fx.Node) -> None:
        self.node, self.dtype = node, node.meta["val"].dtype
        readers = [user for user in node.users if not traits(user.target).size] or list(node.users)
        self.call = call = readers[-1]
        self.given = arguments(call)
        self.word = word_of(call) if is_aten(call) else ""
        self.is_pointwise = traits(call.target).pointwise
        self.is_first = call.all_input_nodes[0] is node
        self.name, self.position = "", 0
        for name, value in self.given.items():
            for position, item in enumerate(value if isinstance(value, list | tuple) else [value]):
                if item is node:
                    self.name, self.position = name, position

    @property
    def is_attention_mask(self) -> bool:
        return self.name in ("attn_mask", "attn_bias")

    @property
    def is_divisor(self) -> bool:
        return self.word == "reciprocal" or (self.word in _DIVISIONS and self.name == "other")

    @property
    def is_base_of_root(self) -> bool:
        exponent = self.given.get("exponent")
        is_whole = isinstance(exponent, int | float) and exponent >= 0 and exponent % 1 == 0
        return self.word == "pow" and self.name == "self" and not is_whole

    @property
    def overwrites(self) -> bool:
        combines = self.given.get("accumulate") or self.given.get("reduce") or "value" in self.given
        return self.word in _OVERWRITING and not combines

    def distinct_along(self, rank: int) -> int | None:
        """The dimension along which indices must differ to name different places; None if all must."""
        return self.given["dim"] % rank if self.word == "scatter" and rank else None

    def literals(self) -> list[float]:
        """The scalars of an elementwise call, such as a threshold. float64 runs as float32, which moves those."""
        if not self.is_pointwise or self.dtype == torch.float64:
            return []
        scalars = [x for x in self.given.values() if type(x) in (int, float) and not math.isnan(x)]
        compares = self.call.meta["val"].dtype == torch.bool if tensor_of(self.call) is not None else False
        return [x for x in scalars if abs(x) < 1e4 or (compares and (math.isinf(x) or abs(x) < 1e38))]

    def index_limit(self, point: Point, is_static: bool = False) -> int | None:
        """The length of what this input indexes; None if it isn't an index."""
        word, name = self.word, self.name
        dim: int | None
        if "embedding" in word and name in ("indices", "offsets"):
            source, dim = self.given["weight" if name == "indices" else "indices"], 0
        elif word in _INDEX_LISTS and name == "indices":
            source, earlier = self.given["self"], map(tensor_of, self.given[name][: self.position])
            dim = sum(
                index.ndim if index is not None and index.dtype == torch.bool else 1 for index in earlier
            )
        elif word and name in ("index", "indices") and tensor_of(self.given.get("self")) is not None:
            source, dim = self.given["self"], self.given.get("dim")
        elif "nll_loss" in word and name == "target":
            source, dim = self.given["self"], min(self.given["self"].meta["val"].ndim - 1, 1)
        else:
            return None
        shape = list(source.meta["val"].shape)
        sizes = shape if dim is None or not shape else [shape[dim]]
        if is_static and not all(isinstance(size, int) for size in sizes):
            return None
        return math.prod(size_at(size, point) for size in sizes)

    def large_steps(self) -> list[int]:
        """The large values that the call can take without overflow, or a loss of digits that eager has too."""
        values = self.call.meta["val"]
        result = values[0] if isinstance(values, tuple | list) else values
        if not isinstance(result, torch.Tensor) or self.word in _MULTIPLYING:
            return []
        if self.word in ("mul", *_DIVISIONS) and not self.is_first:
            return []
        if result.is_floating_point() and (self.word != "to_copy" or result.dtype.itemsize < 4):
            return []
        width = min(self.dtype.itemsize, 8 if result.dtype == torch.bool else result.dtype.itemsize)
        return {4: [EXACT + 10], 8: [EXACT + 10, 3 << 31]}.get(width, [])
