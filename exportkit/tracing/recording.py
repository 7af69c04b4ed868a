"""Record what each layer does in one real step, in terms that are equal for layers that can share a trace."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

Tensor = torch.Tensor
_PLUMBING = ("torch.", "exportkit.tracing", "exportkit.cache", "transformers.cache_utils", "transformers.utils")
_MODEL_CODE_EXCLUDES = (*_PLUMBING, "transformers.configuration_utils", "transformers.integrations.heterogeneity")


@dataclass
class Recording:
    """One call of one layer."""

    name: str
    labels: dict[int, Any]  # by id: the tensors that are this layer's own
    events: list[Any] = field(default_factory=list)
    cache_layers: set[int] = field(default_factory=set)
    self_contained: bool = True


def _structure(module: torch.nn.Module) -> list[Any]:
    """The classes and the plain settings of a layer, but for its index, whose effects the events show."""
    plain = int | float | str | tuple | None
    return [
        (name, type(part), {k: repr(v) for k, v in vars(part).items() if isinstance(v, plain) and "layer" not in k})
        for name, part in module.named_modules()
    ]


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


class Recorder(TorchFunctionMode):
    """Sees every torch call with its arguments, and every Python instruction of the model's own code."""

    def __init__(self, layers: dict[str, torch.nn.Module]) -> None:
        super().__init__()
        self.recordings: list[Recording] = []
        self.states: dict[int, tuple[int, str]] = {}  # by id: cache layer and slot name
        self._layers = layers
        self._current: Recording | None = None
        self._private: dict[int, Recording] = {}  # by id: tensors that only their layer may use
        self._alive: list[Any] = []  # so that no id is used twice
        self._outer: list[tuple[Tensor, int]] = []

    def run(self, step: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            for name, layer in self._layers.items():
                start = lambda *call, name=name: self._start(name, *call)  # noqa: E731
                stack.enter_context(layer.register_forward_pre_hook(start, prepend=True, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(self._end))
            stack.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._frame)
            with self:
                return step()

    def _frame(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._current is None or frame.f_globals.get("__name__", "").startswith(_MODEL_CODE_EXCLUDES):
            return None
        if not any(isinstance(value, Tensor | torch.nn.Module) for value in frame.f_locals.values()):
            return None
        frame.f_trace_opcodes = True
        events = self._current.events

        def instruction(frame: FrameType, event: str, _: Any) -> Any:
            events.append((id(frame.f_code), frame.f_lasti))
            return instruction

        return instruction

    def _start(self, name: str, layer: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        own = [*layer.named_parameters(), *layer.named_buffers()]
        recording = Recording(name, {id(tensor): (key, tensor.shape, tensor.dtype) for key, tensor in own})
        hidden = first_tensor(args, kwargs)
        recording.self_contained = isinstance(hidden, Tensor) and self._current is None
        if isinstance(hidden, Tensor):
            recording.labels[id(hidden)] = "input"
            recording.events += [_structure(layer), hidden.shape, hidden.dtype]
            self._outer = [(hidden, hidden._version)]
        self.recordings.append(recording)
        self._current = recording

    def _end(self, _: Any, args: Any, output: Any) -> None:
        recording, self._current = self._current, None
        if recording is None:
            return
        hidden = output[0] if isinstance(output, tuple) else output
        alike = isinstance(hidden, Tensor) and [hidden.shape, hidden.dtype] == recording.events[1:3]
        if not alike or any(tensor._version != version for tensor, version in self._outer):
            recording.self_contained = False
        recording.events.append([self._label(recording, leaf) for leaf in tree_leaves(output)])
        self._private.pop(id(hidden), None)

    def _label(self, recording: Recording, leaf: Any) -> Any:
        if isinstance(leaf, slice):
            return [self._label(recording, part) for part in (leaf.start, leaf.stop, leaf.step)]
        if not isinstance(leaf, Tensor):
            return repr(leaf) if isinstance(leaf, int | float | str | torch.dtype | torch.device) else id(leaf)
        if id(leaf) in recording.labels:
            return recording.labels[id(leaf)]
        if id(leaf) in self.states:
            layer, slot = self.states[id(leaf)]
            recording.cache_layers.add(layer)
            return slot, leaf.shape
        self._outer.append((leaf, leaf._version))
        return ("counter", int(leaf)) if leaf.ndim == 0 and leaf.dtype == torch.long else ("outer", id(leaf))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, inputs = self._current, tree_leaves((args, kwargs))
        result = func(*args, **(kwargs or {}))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if outputs or result is None:  # reading a shape is no use of a tensor
            for leaf in inputs:
                owner = self._private.get(id(leaf))
                if owner is not None and owner is not recording:
                    owner.self_contained = False
        self._alive += [inputs, outputs]
        if recording is not None:
            name = getattr(getattr(func, "__self__", func), "__name__", func)
            recording.events.append((name, list(kwargs or ()), [self._label(recording, leaf) for leaf in inputs]))
            for tensor in outputs:
                if id(tensor) not in recording.labels and not any(tensor is leaf for leaf in inputs):
                    recording.labels[id(tensor)] = len(recording.labels)
                    self._private[id(tensor)] = recording
        return result
