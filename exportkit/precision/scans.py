"""Bound the time and the memory of a backward pass through a recurrence.

The gradient of `x[:, :, step]` is as large as all of `x`, so a loop over the tokens takes quadratic time on the way
back. The gradient of `x.unbind(2)` is put together once.

Autograd also keeps the state of every token, which is many times a layer's other activations. So each layer is run
again when the gradient reaches it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakTensorKeyDictionary

from exportkit.compat.torch import Args, Function, Kwargs, write_count
from exportkit.precision.streaming import Streaming
from exportkit.tasks.probe import decoder_layers


def _step_in(index: object) -> tuple[int, int] | None:
    """The axis and the number, of an index such as `[:, :, 3]`."""
    parts = index if isinstance(index, tuple) else (index,)
    taken = [(axis, part) for axis, part in enumerate(parts) if not (isinstance(part, slice) and part == slice(None))]
    return taken[0] if len(taken) == 1 and type(taken[0][1]) is int else None


class _Unbinding(TorchFunctionMode):
    """A tensor that is read at 0, 1 and 2 along one axis, in that order, is taken apart for the remaining steps."""

    def __init__(self) -> None:
        super().__init__()
        self._expected = WeakTensorKeyDictionary()  # the next read, if the tensor is being stepped through
        self._parts = WeakTensorKeyDictionary()

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if not (func is torch.Tensor.__getitem__ and args[0].requires_grad and (step := _step_in(args[1]))):
            return func(*args, **kwargs or {})
        tensor, (axis, number) = args[0], step
        is_expected = self._expected.pop(tensor, None) == (axis, number, write_count(tensor))
        parts = self._parts.pop(tensor, None)
        if (is_expected or number == 0) and number + 1 < tensor.shape[axis]:
            self._expected[tensor] = axis, number + 1, write_count(tensor)
        if not is_expected or number < 2:
            return func(*args)
        parts = parts or tensor.unbind(axis)
        if tensor in self._expected:
            self._parts[tensor] = parts
        return parts[number]


def _unbound(forward: Function, *args: object, **kwargs: object) -> object:
    with _Unbinding():
        return forward(*args, **kwargs)


def _set_forward(layer: torch.nn.Module, forward: Function | None) -> None:
    """None leaves it with that of its class."""
    if forward:
        layer.forward = forward
    else:
        del layer.forward


@contextmanager
def recomputing(model: torch.nn.Module, streaming: Streaming) -> Iterator[None]:
    """Around `streaming.run`."""
    checkpointed = partial(checkpoint, use_reentrant=False, context_fn=lambda: (nullcontext(), streaming.active()))
    with ExitStack() as undo:
        for layer in dict.fromkeys(decoder_layers(model).values()):
            undo.callback(_set_forward, layer, vars(layer).get("forward"))
            _set_forward(layer, partial(checkpointed, partial(_unbound, layer.forward)))
        yield
