"""torch's private API for the graphs that ``torch.compile`` hands to a backend."""

from __future__ import annotations

import torch
from torch import fx

SET_GRAD = torch._C._set_grad_enabled
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast


def is_module_state(placeholder: fx.Node) -> bool:
    """Whether this input is a parameter or a buffer of a module, not an argument of the call."""
    marks = placeholder.meta.get("tensor_dict", {})
    return (
        isinstance(placeholder.meta.get("example_value"), torch.nn.Parameter)
        or "_dynamo_static_input_type" in marks
    )
