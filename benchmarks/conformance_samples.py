"""The calls that the conformance run checks: PyTorch's OpInfo samples, and what those lack."""

import itertools
import math
import random
import warnings
import zlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "int32", "int64", "bool")}
MAX_ELEMENTS = 4096
# Uninitialised results, results that aren't tensors on the CPU, and views of memory outside their input.
_LEFT_OUT = ("empty", "new_empty", "resize", "jiterator", "sparse", "to_sparse", "as_strided.partial", "item")


class Sample(NamedTuple):
    op: str
    dtype: str
    fn: Any
    args: tuple
    kwargs: dict
    #: Errors are judged against the largest result, or against this if it is larger.
    scale: float = 1.0
    #: Dimensions of these sizes are dynamic.
    dynamic: tuple = ()

    def tensors(self):
        return [x for x in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(x, torch.Tensor)]

    def call(self, tensors):
        given = iter(tensors)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(given), (self.args, self.kwargs))
        results = pytree.tree_leaves(self.fn(*args, **kwargs))
        return results[:1] if self.op == "topk" else results  # eager itself orders ties in any way

    def __str__(self):
        def show(x):
            return f"{str(x.dtype)[6:]}{list(x.shape)}"

        args, kwargs = pytree.tree_map_only(torch.Tensor, show, (self.args, self.kwargs))
        return f"{self.op} {self.dtype} {args} {kwargs or ''}{f' dynamic {self.dynamic}' * bool(self.dynamic)}".replace(
            "'", ""
        )


def op_infos():
    """By name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db if not info.full_name.startswith(_LEFT_OUT)}


def samples_of(info, dtype, count, seed):
    """``count`` of the op's own samples and as many harder ones, the same for the same ``seed``."""
    if DTYPES[dtype] not in info.supported_dtypes("cpu"):
        return []
    chooser = random.Random(zlib.crc32(f"{info.full_name} {dtype} {seed}".encode()))
    torch.default_generator.manual_seed(chooser.getrandbits(32))
    given = itertools.islice(info.sample_inputs_func(info, "cpu", DTYPES[dtype], False), 120)
    own = [Sample(info.full_name, dtype, info.op, (s.input, *s.args), dict(s.kwargs)) for s in given]
    found = []
    for candidates in (own, list(_harder(info, dtype, own))):
        chooser.shuffle(candidates)
        found += itertools.islice(filter(is_usable, candidates[: 3 * count]), count)
    return found


class _Draws(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen |= torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        return op(*args, **kwargs or {})


def is_usable(sample):
    """Whether eager gives tensors for it, and the same ones each time."""
    tensors = sample.tensors()
    if not tensors or any(x.layout != torch.strided or x.numel() > MAX_ELEMENTS for x in tensors):
        return False
    try:
        with _Draws() as draws:
            results = sample.call([x.clone() for x in tensors])
    except Exception:
        return False
    return bool(results) and not draws.seen and all(isinstance(x, torch.Tensor) for x in results)


def _values(dtype, *, shape=(2, 4)):
    """Tensors of what samples seldom hold: integers past 2**24 and 2**31, tiny and special floats."""
    if dtype == torch.bool:
        rows = [[True, False, False, True, True, True, False, False]]
    elif dtype.is_floating_point:
        rows = [[1e-4, -2e-4, 3e-4, 1e-3, 7e-5, -5e-4, 2e-3, 1e-4]]
        rows += [[1e-7, -2e-8, 3e-7, 1e-9, 7e-7, -5e-8, 2e-7, 1e-7]] * (dtype != torch.float16)
        rows += [[math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -2.5, 8.0]]
    else:
        big = 2**24 if dtype == torch.int32 else 2**33
        rows = [[big + 1, big + 3, -big - 1, big + 2, 7, -7, 3 * big + 5, -3]]
    return [torch.tensor(row, dtype=dtype).reshape(shape) for row in rows]


def _harder(info, name, own):
    dtype, kind = DTYPES[name], type(info).__name__
    if not own:
        return
    first = own[0]._replace(scale=0.0)
    if kind == "UnaryUfuncInfo":
        is_cast = info.name in ("byte", "char", "short", "int", "long")  # of NaN, undefined in eager too
        values = [x for x in _values(dtype) if not is_cast or x.isfinite().all()]
        yield from (first._replace(args=(x, *first.args[1:])) for x in values)
    elif kind == "ReductionOpInfo" or info.name in ("cumsum", "max", "min", "sort", "argsort"):
        yield from (first._replace(args=(x,), kwargs={"dim": 1}, scale=1.0) for x in _values(dtype))
    if kind == "BinaryUfuncInfo":
        small = torch.tensor([3, -2, 5, 7])
        others = [small.to(dtype), small.int(), torch.tensor(2.5), (small / 4).half(), 3, -7, 0.3, 1e5, True]
        ordinary = torch.tensor([[0.25, -1.5, 7.0, -9.0], [0.01, 3.0, 1.0, -0.5]]).to(dtype)
        for x, other in itertools.product([ordinary, _values(dtype)[-1]], others):
            yield first._replace(args=(x, other), scale=1.0)


def _rare_calls():
    """Op, function and arguments besides the first: negative and repeated indices, and rare arguments."""
    back, again = torch.tensor([-1, 0, -3]), torch.tensor([1, 1, -2])
    hidden = torch.tensor([[True, False, True, True, False, True]]).expand(5, 6).clone()
    hidden[2] = False
    yield "__getitem__", lambda x, i: x[:, :, i], back
    yield "__getitem__", lambda x, i, j: x[:, :, i, j], back, again
    yield "__getitem__", lambda x, i, j: x[:, i, :, j[:, None]], back, again
    yield "__getitem__", lambda x: x[:, :, -9:4, 1:-9]
    yield "__getitem__", lambda x: x[:, -1, -3:, 1:99:2]
    yield "index_put", lambda x, i: x.index_put((i[1:2], i), x[0, 0] * x[1, 1]), back
    yield "index_put", lambda x, i: x[0, 0].index_put((i,), x[1, 1, :3], accumulate=True), again
    yield "index_fill", lambda x, i: x.index_fill(-1, i, 1), again
    yield "index_add", lambda x, i: x.index_add(1, i.abs(), x), again
    yield "slice_scatter", lambda x: x.slice_scatter(x[:, :, 2:4], 2, 1, 5, 2)
    yield "slice_scatter", lambda x: x.slice_scatter(x[..., :2], -1, -2)
    yield "roll", lambda x: x.roll((-7, 9, 1), (2, 3, -1))
    yield "where", lambda x: torch.where(x[0] > x[1], x, x.flip(0))
    yield "masked_fill", lambda x: x.masked_fill(x[0] > x[1], 1)
    yield "arange", lambda x: torch.arange(x.shape[-1]) * 2**30 + x.long()
    yield "sum", lambda x: x.sum(1, dtype=torch.float32)
    yield "cumsum", lambda x: x.cumsum(-1, dtype=torch.float32)
    yield "add", lambda x: torch.add(x, x.flip(0), alpha=3)
    yield "addmm", lambda x: torch.addmm(x[0, 0, :, :5] / 0, x[0, 1], x[1, 0].T, beta=0)
    yield "constant_pad_nd", lambda x: F.pad(x, (2, -1, 0, 1), value=1)
    yield "nn.functional.softplus", lambda x: F.softplus(x, 2, 1)
    yield "nn.functional.celu", lambda x: F.celu(x, 0.5)
    yield "nn.functional.batch_norm", lambda x: F.batch_norm(x, None, None, training=True)
    for size in (3, (7, 4), (1, 4)):
        yield "nn.functional.adaptive_avg_pool2d", lambda x, size=size: F.adaptive_avg_pool2d(x, size)
    for mode, factor in itertools.product(("nearest", "bilinear", "bicubic"), (0.5, 1.7)):
        yield f"nn.functional.interpolate.{mode}", lambda x, m=mode, f=factor: F.interpolate(x, None, f, m)
    attend, name = F.scaled_dot_product_attention, "nn.functional.scaled_dot_product_attention"
    yield name, lambda x: attend(x[:, :, :3], x, x, is_causal=True)
    yield name, lambda x, mask: attend(x, x, x, mask[:, :5]), hidden
    yield name, lambda x, mask: attend(x, x, x, mask[:, :5].to(x.dtype).log(), scale=0.3), hidden


def rare_samples(name):
    dtype, generator = DTYPES[name], torch.Generator().manual_seed(0)
    x = torch.randn(2, 3, 5, 6, generator=generator)
    if dtype == torch.bool:
        x = x > 0
    elif not dtype.is_floating_point:
        x = (x * 50).long() * (2**19 if dtype == torch.int32 else 2**31) + 1
    samples = (Sample(op, name, fn, (x.to(dtype), *args), {}) for op, fn, *args in _rare_calls())
    return list(filter(is_usable, samples))
