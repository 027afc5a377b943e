"""Fails when a private part of torch changes that sizes, sandboxes or devices rely on."""

import sympy
import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental import _config

from tests.cases import Fn, rnd
from trtsplit.common import torch_private as private
from trtsplit.common import torch_sandbox, torch_sizes

aten = torch.ops.aten


def last_size(f, shapes=None):
    program = torch.export.export(Fn(f), (rnd(6, 4),), dynamic_shapes=shapes)
    return program.graph.output_node().args[0][0].meta["val"].shape[0]


def test_intervals_and_checked_conditions():
    a, b = sympy.symbols("a b", integer=True)
    assert torch_sizes.interval(a - 2 * b, {a: (3, 5), b: (0, 1)}) == (1, 5)

    def f(x):
        kept = x[x[:, 0] > 0]
        torch._check(kept.shape[0] >= 2)
        return kept.sin()

    size = last_size(f)
    (condition,) = torch_sizes.checked_conditions(size, symbol := private.expression(size))
    assert [bool(torch_sizes.value_at(condition, {symbol: n})) for n in (1, 2)] == [False, True]


def test_oblivious_tracing_keeps_size_1():
    with torch_sizes.size_oblivious(True):
        size = last_size(torch.sin, ({0: Dim("n", min=1, max=9)},))
    assert private.bounds(size) == (1, 9) and not _config.backed_size_oblivious


def test_shapes_are_found_without_weights():
    graph = torch.fx.Graph()
    weight = graph.create_node("get_attr", "absent")
    graph.output(graph.call_function(aten.mm.default, (graph.placeholder("x"), weight)))
    weight.prepend(next(iter(graph.find_nodes(op="placeholder"))))
    gm, weights = private.new_module(graph, {}), {"absent": ((4, 7), "float32")}
    assert torch_sizes.output_shapes(gm, [rnd(0, 4)], weights) == [(0, 7)]


def test_a_fakery_keeps_its_guards_to_itself():
    size = last_size(torch.sin, ({0: Dim("n", max=9)},))
    fakery = torch_sandbox.Fakery(private.symbol_ranges(size), torch_sandbox.guards_known_to(size))
    with fakery.active():
        x = torch.empty(fakery.size_like(size), 4)
        assert torch_sandbox.is_fake(x) and x.shape[0] % 2 == 0 and not fakery.has_sizes_from_data()
        assert torch_sandbox.tensor_meta(x).dtype == torch.float32
        with torch_sandbox.isolated():
            assert not torch_sandbox.is_fake(torch.ones(1))
        x.nonzero()
    assert len(fakery.assumptions()) == 1 and fakery.has_sizes_from_data()
    with torch_sandbox.faking(x):
        assert torch.ones(1).fake_mode is x.fake_mode and x.shape[0] > 5
    assert len(fakery.assumptions()) == 1 and not torch_sandbox.guards_known_to(size)


def test_kernels_and_rules():
    assert private.has_kernel(aten.sin.default, "CPU") and not private.has_kernel(aten.sym_size.int, "CUDA")
    assert torch_sandbox.torch_rule(aten.silu.default) and not torch_sandbox.torch_rule(
        aten.convolution.default
    )
    x, seen = rnd(2, 2), []

    class Watch(torch_sandbox.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    with Watch():
        torch_sandbox.composite_kernel(aten.matmul.default)(x, x)
    assert seen == [aten.mm.default]

    @torch.library.custom_op("trtsplit_private::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    assert torch_sandbox.op_of(twice) is torch.ops.trtsplit_private.twice.default


def test_a_buffer_can_be_left_out_of_the_state_dict():
    module = nn.Module()
    private.attach(module, "train.mean", torch.ones(1))  # "train" is a method too
    assert list(module.state_dict()) == ["train.mean"]
    private.leave_out_of_state_dict(module, "train.mean")
    assert not module.state_dict() and len(list(module.buffers())) == 1
