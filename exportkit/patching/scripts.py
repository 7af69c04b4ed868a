"""A patch for functions that custom code compiles with `torch.jit.script`."""

from __future__ import annotations

from typing import Any

import torch

from exportkit.compat.torch import Function
from exportkit.compat.tracer import unscripted
from exportkit.patching.patch import Patch, Replace


def _in_python(original: Function) -> Function:
    def call(self: object, *args: object, **kwargs: object) -> object:
        function: Any = None if torch.jit.is_tracing() else unscripted(self)  # its own tracer keeps their loops
        return original(self, *args, **kwargs) if function is None else function(*args, **kwargs)

    return call


PATCHES = (
    Patch(
        "scripted-functions",
        "TorchScript hides its branches on values, so they could not be asserted. Patched, the Python source runs.",
        (Replace("torch.jit:ScriptFunction.__call__", _in_python),),
    ),
)
