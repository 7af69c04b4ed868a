"""Record what each layer does in one real step, in terms that are equal for layers that can share a trace.

A recording lists a layer's torch calls. Their arguments are named by where they came from, not by their values: the
layer's input, its n-th result, its own weight or state, or one particular tensor from outside. A size is no plain
number here. Each one that the code reads is watched, so the recording also lists all that the code computes from it and
every comparison, with the constants on the other side.

Python code can follow a call's sizes only through those comparisons. So if two recordings are equal, the layers make
the same calls at every size for which the comparisons come out as they did. Tracing one of the two layers turns these
very comparisons into guards, which the graph asserts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from exportkit.compat.torch import Args, Function, Kwargs, tree_leaves, without_torch_function, write_count
from exportkit.tracing.watched import Watched, plain, watch

Tensor = torch.Tensor
_GIVE_NUMBERS = (
    "shape",
    "size",
    "numel",
    "nelement",
    "stride",
    "item",
    "tolist",
    "sym_max",
    "sym_min",
    "sym_float",
    "sym_int",
)


@dataclass
class Recording:
    """One call of one layer."""

    name: str
    labels: dict[int, object]  # by id: the tensors and sizes that are this layer's own
    events: list[object] = field(default_factory=list)
    cache_layers: set[int] = field(default_factory=set)
    self_contained: bool = True


def _structure(module: torch.nn.Module) -> list[object]:
    """The classes and the plain settings of a layer, but for its index, whose effects the events show."""
    simple = int | float | str | tuple | None
    return [
        (name, type(part), {k: repr(v) for k, v in vars(part).items() if isinstance(v, simple) and "layer" not in k})
        for name, part in module.named_modules()
    ]


def first_tensor(args: Args, kwargs: Kwargs) -> Tensor | None:
    return args[0] if args else kwargs.get("hidden_states")


def _flattened(arguments: object) -> Iterable[object]:
    """The leaves, with those inside slices and shapes, and a mark where each such group starts."""
    if isinstance(arguments, slice):
        arguments = ("slice", arguments.start, arguments.stop, arguments.step)
    if isinstance(arguments, dict):
        arguments = list(arguments.items())
    if not isinstance(arguments, list | tuple):
        return [arguments]
    return [f"{len(arguments)} items", *(leaf for each in arguments for leaf in _flattened(each))]


@contextmanager
def _unrecorded() -> Iterator[None]:
    with without_torch_function():
        yield


class Recorder(TorchFunctionMode):
    """Sees every torch call with its arguments, and every use of a size."""

    def __init__(self, layers: dict[str, torch.nn.Module]) -> None:
        super().__init__()
        self.recordings: list[Recording] = []
        self.states: dict[int, tuple[int, str]] = {}  # by id: cache layer and slot name
        self.counters: set[int] = set()  # ids of the cache's tensors that each hold the past length
        self._layers = layers
        self._current: Recording | None = None
        self._private: dict[int, Recording] = {}  # by id: values that only their layer may use
        self._alive: list[object] = []  # so that no id is used twice
        self._outer: list[tuple[Tensor, int]] = []

    def run(self, step: Callable[[], transformers.utils.ModelOutput]) -> transformers.utils.ModelOutput:
        with ExitStack() as stack:
            for name, layer in self._layers.items():
                start = partial(self._start, name)
                stack.enter_context(layer.register_forward_pre_hook(start, prepend=True, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(self._end))
            with self:
                return step()

    def watched(self, result: Any) -> object:
        """A result with each of its numbers watched. A truth value is a branch, and stays as it is."""
        if type(result) in (int, float):
            return watch(result, self._on_arithmetic)
        if type(result) in (list, tuple, torch.Size):
            return type(result)([self.watched(each) for each in result])
        return result

    @_unrecorded()
    def _start(self, name: str, layer: torch.nn.Module, args: Args, kwargs: Kwargs) -> None:
        own = [*layer.named_parameters(), *layer.named_buffers()]
        recording = Recording(name, {id(tensor): (key, tensor.shape, tensor.dtype) for key, tensor in own})
        hidden = first_tensor(args, kwargs)
        recording.self_contained = isinstance(hidden, Tensor) and self._current is None
        if isinstance(hidden, Tensor):
            recording.labels[id(hidden)] = "input"
            recording.events += [_structure(layer), hidden.shape, hidden.dtype]
            self._outer = [(hidden, write_count(hidden))]
        self.recordings.append(recording)
        self._current = recording

    @_unrecorded()
    def _end(self, _: object, args: Args, output: object) -> None:
        recording, self._current = self._current, None
        if recording is None:
            return
        hidden = output[0] if isinstance(output, tuple) else output
        alike = isinstance(hidden, Tensor) and [hidden.shape, hidden.dtype] == recording.events[1:3]
        if not alike or any(write_count(tensor) != version for tensor, version in self._outer):
            recording.self_contained = False
        recording.events.append([self._label(recording, leaf) for leaf in tree_leaves(output)])
        self._private.pop(id(hidden), None)

    def _label(self, recording: Recording, leaf: object) -> object:
        if not isinstance(leaf, Tensor | Watched):
            return repr(leaf) if isinstance(leaf, int | float | str | torch.dtype | torch.device) else id(leaf)
        if id(leaf) in recording.labels:
            return recording.labels[id(leaf)]
        if isinstance(leaf, Watched):
            return "outer size", id(leaf)
        if id(leaf) in self.states:
            layer, slot = self.states[id(leaf)]
            recording.cache_layers.add(layer)
            return slot, leaf.shape
        self._outer.append((leaf, write_count(leaf)))
        return "counter" if id(leaf) in self.counters else id(leaf), write_count(leaf)

    def _note(self, name: object, arguments: object, result: object) -> None:
        recording, inputs, outputs = self._current, list(_flattened(arguments)), list(_flattened(result))
        self._alive += [inputs, outputs]
        gives_tensors = result is None or any(isinstance(each, Tensor) for each in outputs)
        for leaf in inputs:
            owner = self._private.get(id(leaf))
            if owner is not None and owner is not recording and (gives_tensors or isinstance(leaf, Watched)):
                owner.self_contained = False  # reading a tensor's shape is no use of it
        if recording is None:
            return
        answer = result if isinstance(result, bool) else None
        recording.events.append((name, [self._label(recording, leaf) for leaf in inputs], answer))
        for made in outputs:
            is_new = id(made) not in recording.labels and not any(made is leaf for leaf in inputs)
            if isinstance(made, Tensor | Watched) and is_new:
                recording.labels[id(made)] = len(recording.labels)
                self._private[id(made)] = recording

    def _on_arithmetic(self, name: str, operands: tuple[object, ...], result: object) -> object:
        result = self.watched(result)
        self._note(name, operands, result)
        return result

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name = getattr(getattr(func, "__self__", func), "__name__", func)
        result = func(*plain(args), **plain(kwargs or {}))
        if name in _GIVE_NUMBERS:
            result = self.watched(result)
        self._note(name, (args, kwargs), result)
        return result
