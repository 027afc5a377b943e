"""Counts the bytes that a call copies only to change a layout, from PyTorch's profiler."""

import math

import torch
from torch.profiler import ProfilerActivity, profile, record_function

_ITEM_BYTES = {"float": 4, "long int": 8}
# Inside these, a copy is the backend's own buffering, a matmul spreading its bias, or a cast.
_OTHER_COPIES = (
    "c10d::",
    "_c10d_functional::wait_tensor",
    "_c10d_functional::all_reduce",
    "aten::addmm",
    "aten::_to_copy",
)


def layout_bytes(function, *args):
    """The bytes of every other copy_ on the calling thread, such as those of contiguous and reshape."""
    profiler = profile(activities=[ProfilerActivity.CPU], record_shapes=True)
    with profiler, torch.no_grad(), record_function("call"):
        function(*args)
    thread = next(event.thread for event in profiler.events() if event.name == "call")
    events = [event for event in profiler.events() if event.thread == thread]
    # By time, because the profiler loses track of parents after an asynchronous collective.
    spans = [event.time_range for event in events if event.name.startswith(_OTHER_COPIES)]
    return sum(
        math.prod(event.input_shapes[0]) * _ITEM_BYTES[event.input_dtypes[0]]
        for event in events
        if event.name == "aten::copy_" and not any(s.start <= event.time_range.start < s.end for s in spans)
    )
