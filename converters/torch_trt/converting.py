"""Calling Torch-TensorRT's own converter for the node that an interpreter is at."""

from trtsplit.converters.torch_trt import internals

#: ``(interpreter, target, args, kwargs)``. It is kept here because ``enabled`` replaces the method.
call_stock_converter = internals.TRTInterpreter.call_function
