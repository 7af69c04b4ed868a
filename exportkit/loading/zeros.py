"""Placeholders: tensors of zeros that stand for stored tensors, and cost no memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from exportkit.compat.torch import Args, Function, Kwargs
from exportkit.loading.stored import StoredTensor

_SPACING = 16  # elements
_IN_A_BUFFER = 2**14  # placeholders


class Placeholders(Mapping[int, StoredTensor]):
    """They overlap in a few buffers that nothing writes to. Each is known by its address, which outlasts renaming."""

    def __init__(self) -> None:
        self._buffers: list[np.ndarray] = []
        self._addresses: list[range] = []
        self._next = 0  # in the last buffer
        self._sources: dict[int, StoredTensor] = {}

    def __getitem__(self, address: int) -> StoredTensor:
        return self._sources[address]

    def __iter__(self) -> Iterator[int]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def add(self, source: StoredTensor) -> torch.Tensor:
        size = math.prod(source.shape)
        if not self._buffers or self._next + size > len(self._buffers[-1]):
            buffer = np.zeros(size + _SPACING * _IN_A_BUFFER, np.float32)
            self._buffers.append(buffer)
            self._addresses.append(range(buffer.ctypes.data, buffer.ctypes.data + buffer.nbytes))
            self._next = 0
        zeros = torch.from_numpy(self._buffers[-1][self._next :][:size]).view(source.shape)
        self._next += _SPACING
        self._sources[zeros.data_ptr()] = source
        return zeros

    def overlaps(self, value: object) -> bool:
        if not isinstance(value, torch.Tensor) or value.is_sparse:
            return False
        address = value.data_ptr()
        return any(address in each for each in self._addresses)

    def source_of(self, value: object) -> StoredTensor | None:
        """None for anything but a whole placeholder, as it was made."""
        if not isinstance(value, torch.Tensor) or value.is_sparse or value.dtype != torch.float32:
            return None
        source = self._sources.get(value.data_ptr())
        return source if source and source.shape == tuple(value.shape) and value.is_contiguous() else None

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """`func`'s result. A linear layer on a placeholder reads one row of it, since all its rows are alike."""
        if func is not linear or kwargs or type(args[0]) is not torch.Tensor or not self.source_of(args[1]):
            return func(*args, **kwargs)
        given, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        fits = weight.ndim == 2 and given.shape[-1:] == weight.shape[1:] and given.dtype == weight.dtype
        if not fits or not (bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], weight.dtype)):
            return func(*args)
        column = linear(given, weight[:1])  # zeros, or NaN where the input is not finite
        return column + (weight.new_zeros(len(weight)) if bias is None else bias)


class QuickProducts(TorchFunctionMode):
    """Spares the passes of a skeleton the time that a real model's would take. Enter it before any other mode."""

    def __init__(self, placeholders: Placeholders) -> None:
        super().__init__()
        self._placeholders = placeholders

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self._placeholders.call(func, args, kwargs or {})
