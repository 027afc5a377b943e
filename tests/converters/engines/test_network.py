"""What our interpreter adds to Torch-TensorRT's converters."""

import pytest
import torch

import trtsplit
from tests.cases import Fn
from tests.networks import on_networks_and_engines
from trtsplit.converters.torch_trt import internals

SIZES = ({0: torch.export.Dim("n", min=2, max=1024)},)
SCALED = [
    lambda x: x * (x.shape[0] * x.shape[0] / 3),
    lambda x: x * (x.shape[0] * x.shape[0]),
    lambda x: (x * 3e4 / (x.shape[0] * x.shape[0])) @ x.T,
]


@on_networks_and_engines
@pytest.mark.parametrize("fn", SCALED)
def test_arithmetic_on_sizes_stays_out_of_float16(fn, through):
    x = torch.linspace(0.05, 0.2, 1024).view(512, 2).half()
    compiled = trtsplit.compile(
        Fn(fn), (x,), dynamic_shapes=SIZES, require_full_compilation=True, dryrun=True
    )
    assert fn(x).isfinite().all()
    torch.testing.assert_close(through(compiled)(x), fn(x), rtol=4e-3, atol=1e-6)


@on_networks_and_engines
def test_a_result_of_another_dtype_is_cast_before_it_is_read(register_converter, through):
    def narrowing(ctx, target, args, kwargs, name):
        return ctx.net.add_cast(args[0], internals.trt.int32).get_output(0)

    register_converter(torch.ops.aten.abs.default, narrowing)
    model, x = Fn(lambda x: (y := (x > 0).long().abs() * 100_000) * y), (torch.arange(4.0),)
    compiled = trtsplit.compile(model, x, require_full_compilation=True)
    assert torch.equal(through(compiled)(*x), model(*x))
