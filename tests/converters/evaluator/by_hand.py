"""Networks made by hand, run by the evaluator here and as real engines on a GPU."""

import contextlib

import pytest
import torch

from trtsplit.converters.evaluator.evaluate import Definition, Evaluator
from trtsplit.converters.evaluator.weights import noting_weights
from trtsplit.converters.torch_trt import internals

trt = internals.trt
_LOGGER = trt.Logger(trt.Logger.INTERNAL_ERROR)


class Net:
    """``net.shuffle(x, reshape_dims=...)`` calls ``add_shuffle``, sets those fields and gives the output."""

    def __init__(self, stack, on_gpu):
        self.builder, self.on_gpu = trt.Builder(_LOGGER), on_gpu
        self.raw = self.builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self.noted = stack.enter_context(noting_weights(self.raw))
        self.profiles, self.values, self.kept = [], [], []

    def input(self, value, *spans):
        """Each of ``spans`` is the least and greatest shape in one profile."""
        value = torch.as_tensor(value)
        shape = [-1 if any(a[i] != b[i] for a, b in spans) else n for i, n in enumerate(value.shape)]
        wire = self.raw.add_input(f"input{len(self.values)}", internals.trt_dtype(value.dtype), shape)
        for number, (least, most) in enumerate(spans):
            if number == len(self.profiles):
                self.profiles.append(self.builder.create_optimization_profile())
            self.profiles[number].set_shape(wire.name, least, most, most)
        self.values.append(value)
        return wire

    def weights(self, value, dtype=None, count=None):
        self.kept.append(value := value.contiguous())
        return trt.Weights(
            dtype or internals.trt_dtype(value.dtype), value.data_ptr(), count or value.numel()
        )

    def const(self, value, dtype=None):
        value = torch.as_tensor(value, dtype=dtype)
        return self.constant(tuple(value.shape), self.weights(value))

    def layer(self, kind, *args, inputs=None, **fields):
        layer = getattr(self.raw, f"add_{kind}")(*args)
        for index, wire in (inputs or {}).items():
            layer.set_input(index, wire)
        for name, value in fields.items():
            setattr(layer, name, value)
        return layer

    def __getattr__(self, kind):
        return lambda *args, **fields: self.layer(kind, *args, **fields).get_output(0)

    def op(self, name, a, b):
        return self.elementwise(a, b, getattr(trt.ElementWiseOperation, name))

    def evaluator(self, *outputs):
        for wire in outputs:
            self.raw.mark_output(wire)
        return Evaluator(Definition(self.raw, self.profiles, self.noted))

    def run(self, *outputs):
        evaluator = self.evaluator(*outputs)
        return self._run_engine(outputs) if self.on_gpu else evaluator(self.values)

    def expect(self, *pairs, **tolerance):
        """Each pair is a tensor of the network and its right value."""
        if self.on_gpu:
            tolerance = {"rtol": 2e-2, "atol": 2e-2} | tolerance
        for actual, (_, expected) in zip(self.run(*(wire for wire, _ in pairs)), pairs, strict=True):
            expected = torch.as_tensor(expected)
            torch.testing.assert_close(
                actual, expected, **(tolerance if expected.is_floating_point() else {})
            )

    def _run_engine(self, outputs):
        config = self.builder.create_builder_config()
        for profile in self.profiles:
            config.add_optimization_profile(profile)
        data = self.builder.build_serialized_network(self.raw, config)
        assert data is not None, "TensorRT built no engine"
        runtime = trt.Runtime(_LOGGER)
        engine = runtime.deserialize_cuda_engine(data)
        context, bound = engine.create_execution_context(), {}
        for i, value in enumerate(self.values):
            name = f"input{i}"
            bound[name] = (
                value.contiguous() if engine.is_shape_inference_io(name) else value.cuda().contiguous()
            )
            context.set_input_shape(name, tuple(value.shape))
            context.set_tensor_address(name, bound[name].data_ptr())
        for wire in outputs:
            dtype = internals.torch_tensorrt.dtype._from(wire.dtype).to(torch.dtype)
            fresh = torch.empty(tuple(context.get_tensor_shape(wire.name)), dtype=dtype, device="cuda")
            bound[wire.name] = bound.get(engine.get_aliased_input_tensor(wire.name), fresh)
            context.set_tensor_address(wire.name, bound[wire.name].data_ptr())
        assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream), "the engine didn't run"
        torch.cuda.synchronize()
        for i, value in enumerate(self.values):
            value.copy_(bound[f"input{i}"])
        return [bound[wire.name].cpu() for wire in outputs]


@pytest.fixture(
    params=[pytest.param(False, id="evaluator"), pytest.param(True, id="engine", marks=pytest.mark.gpu)]
)
def net(request):
    with contextlib.ExitStack() as stack:
        yield Net(stack, request.param)


@pytest.fixture
def cpu_net():
    """For what only the evaluator can tell."""
    with contextlib.ExitStack() as stack:
        yield Net(stack, False)
