"""Apply and merge an adapter on a model whose matrices are placeholders, with peft's own code.

peft reads the base's weights for some kinds of adapter, and overwrites those that an adapter stores whole. So every
call of its gets the true values, and a weight that it writes to moves into memory. A merged matrix is not kept: it is
merged again, a layer at a time, whenever it is read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from exportkit.compat.torch import Args, Function, Kwargs, tree_map_only, without_torch_function
from exportkit.loading.computed import is_in_place
from exportkit.loading.lazy import LazyWeight, loaded
from exportkit.loading.live import eager_copy
from exportkit.loading.placeholders import HANDING_ON
from exportkit.loading.stored import FP32, Index, StoredTensor
from exportkit.loading.zeros import Placeholders

Tensor = torch.Tensor
Module = torch.nn.Module


class _TrueValues(TorchFunctionMode):
    def __init__(self, placeholders: Placeholders) -> None:
        super().__init__()
        self._placeholders = placeholders
        self.written: dict[int, Tensor] = {}  # by their placeholders' addresses

    def _true(self, tensor: Tensor) -> Tensor:
        source = self._placeholders.source_of(tensor)
        if source is None:
            return tensor
        written = self.written.get(tensor.data_ptr())
        return LazyWeight.of(source) if written is None else written

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        source = self._placeholders.source_of(args[0]) if args else None
        if name == "__set__":
            return func(args[0], *tree_map_only(LazyWeight, loaded, args[1:]))
        if source and name in HANDING_ON:
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor) or self._placeholders.source_of(result):
                return result
        if source and is_in_place(func) and args[0].data_ptr() not in self.written:
            self.written[args[0].data_ptr()] = source.load()
        args, kwargs = tree_map_only(Tensor, self._true, (args, kwargs))
        return func(*args, **kwargs)


@contextmanager
def true_values(model: Module, placeholders: Placeholders) -> Iterator[None]:
    """Meanwhile the model's placeholders act as their weights. Writing to a view of one raises WeightWritten."""
    with _TrueValues(placeholders) as mode:
        yield
    for tensor in (*model.parameters(), *model.buffers()) if mode.written else ():
        if (written := mode.written.get(tensor.data_ptr())) is not None:
            tensor.data = written


def _adapted_layers(module: Module) -> Iterator[Module]:
    """The outermost of peft's layers around each of the model's own."""
    if hasattr(module, "base_layer") and hasattr(module, "merge"):
        yield module
    else:
        for child in module.children():
            yield from _adapted_layers(child)


def _merge(layer: Module, placeholders: Placeholders) -> None:
    for parameter in layer.parameters():
        if source := placeholders.source_of(parameter):
            parameter.data = source.load()
    inner: Any
    for inner in layer.modules():
        if hasattr(inner, "base_layer") and hasattr(inner, "merge"):
            inner.merge()


class _Merger:
    """Holds the layer that was merged last, since a matrix is read in several parts."""

    def __init__(self, placeholders: Placeholders) -> None:
        self._placeholders = placeholders
        self._last: dict[Module, Module] = {}

    def merged(self, layer: Module) -> Module:
        if layer not in self._last:
            self._last.clear()
            with without_torch_function(), torch.no_grad():
                twin = _private_copy(layer, self._placeholders)
                _merge(twin, self._placeholders)
            self._last[layer] = twin
        return self._last[layer]


def _private_copy(layer: Module, placeholders: Placeholders) -> Module:
    twin = eager_copy(layer)
    for parameter in twin.parameters():
        if not placeholders.source_of(parameter):
            parameter.data = parameter.data.clone()
    return twin


@dataclass(frozen=True, eq=False)
class _Merged(StoredTensor):
    merged: Callable[[Module], Module]
    layer: Module  # as it was before merging
    parameter: str

    def part(self, index: Index) -> Tensor:
        return self.merged(self.layer).get_parameter(self.parameter).detach()[index]


def merge_layers(model: Module, placeholders: Placeholders) -> None:
    """Merge each adapted layer that has a placeholder, and leave one for the merged weight in its place."""
    merger = _Merger(placeholders)
    with without_torch_function():
        for layer in _adapted_layers(model):
            stored = {
                name: source for name, each in layer.named_parameters() if (source := placeholders.source_of(each))
            }
            if not stored:
                continue
            before = _private_copy(layer, placeholders)
            _merge(layer, placeholders)
            for name, source in stored.items():
                merged = _Merged(source.shape, FP32, source.key, merger.merged, before, name)
                layer.get_parameter(name).data = placeholders.add(merged)
