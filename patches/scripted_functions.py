"""A helper that custom code has compiled with TorchScript, watched as exportkit watches a layer."""

import torch
from torch.overrides import TorchFunctionMode


@torch.jit.script
def clamped(x: torch.Tensor) -> torch.Tensor:
    if x.max() > 100:
        return x.clamp(max=100)
    return x


class Watching(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append(getattr(func, "__name__", ""))
        return func(*args, **kwargs or {})


def case():
    with Watching() as watching:
        clamped(torch.ones(3))
    assert "__bool__" in watching.calls, "the branch is hidden"
