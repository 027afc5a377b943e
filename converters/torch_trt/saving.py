"""Stops ``torch_tensorrt.save`` from taking our modules. Importing this imports no Torch-TensorRT.

It would refuse a compiled model without saying what to do, and save a split graph without its engines.
It has no hook for a module of another library, but it starts with ``isinstance``, which reads ``__class__``.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from torch import fx

from trtsplit.errors import FolderError

ADVICE = 'Use compiled.save_pt2("model.pt2"), which writes a file with the engines for torch_tensorrt.load.'


def _class_of(module: Any) -> type:
    asker = sys._getframe(1)
    if asker.f_globals.get("__name__") == "torch_tensorrt._compile" and any(
        frame and frame.f_code.co_name == "save" and frame.f_globals is asker.f_globals
        for frame in (asker, asker.f_back)
    ):
        raise FolderError(f"torch_tensorrt.save can't save the engines that trtsplit built. {ADVICE}")
    return type(module)


#: A class that has this as its ``__class__`` behaves as any other, except towards ``torch_tensorrt.save``.
REFUSES_SAVE: Any = property(_class_of, vars(object)["__class__"].__set__)


def refusing_save(gm: fx.GraphModule) -> fx.GraphModule:
    """``gm`` itself, now refusing. FX gives each GraphModule a class of its own, so no other is touched."""
    own = type(gm)
    if not any(vars(base).get("__class__") is REFUSES_SAVE for base in own.__mro__):
        own.__bases__ = (_refusing(own.__bases__[0]),)
    return gm


@cache
def _refusing(base: type) -> type:
    return type(base.__name__, (base,), {"__class__": REFUSES_SAVE})
