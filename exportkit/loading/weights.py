"""A model whose large weights stay in the checkpoint until someone reads them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from exportkit.errors import InputError, brief

_LARGE = 2**16  # elements
_CHUNK = 2**23
_SPACING = 16


def row_chunks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Runs of rows that are small enough to hold in memory."""
    step = max(1, _CHUNK // max(1, math.prod(shape[1:])))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it

    @property
    def is_float(self) -> bool:
        return "F" in self.dtype

    @property
    def is_large(self) -> bool:
        return self.is_float and math.prod(self.shape) >= _LARGE

    def read(self, index: tuple[slice, ...]) -> torch.Tensor:
        """A part, in fp32. The file is mapped only meanwhile, so its pages don't pile up in memory."""
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.key)[index].to(torch.float32, copy=True)

    def load(self) -> torch.Tensor:
        if not self.is_large:
            with safe_open(self.file, "pt") as file:
                tensor = file.get_tensor(self.key)
            return tensor.to(torch.float32 if self.is_float else tensor.dtype, copy=True)
        whole = torch.empty(self.shape, dtype=torch.float32)
        for rows in row_chunks(self.shape):
            with safe_open(self.file, "pt") as file:
                whole[rows] = file.get_slice(self.key)[rows]
        return whole


def stored_tensors(files: list[Path]) -> dict[str, StoredTensor]:
    found = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    part = file.get_slice(key)
                    found[key] = StoredTensor(path, key, tuple(part.get_shape()), part.get_dtype())
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is truncated or damaged ({brief(error)}). Download it again.") from error
    return found


def placeholders(stored: dict[str, StoredTensor]) -> dict[str, torch.Tensor]:
    """Zeros in place of each large tensor. They overlap in one buffer that is never written, so they cost no memory.

    Each starts at an address of its own, which identifies it after transformers has renamed it.
    """
    large = [tensor for tensor in stored.values() if tensor.is_large]
    zeros = np.zeros(max((math.prod(tensor.shape) for tensor in large), default=0) + _SPACING * len(large), np.float32)
    return {
        tensor.key: torch.from_numpy(zeros[_SPACING * index :][: math.prod(tensor.shape)]).view(tensor.shape)
        for index, tensor in enumerate(large)
    }


@dataclass(frozen=True)
class Skeleton:
    """An fp32 model to trace. Parameters listed in `stored` hold zeros: get their values from `read`."""

    model: torch.nn.Module
    stored: dict[int, StoredTensor] = field(default_factory=dict)  # by the address of the zeros

    def read(self, tensor: torch.Tensor, *index: slice) -> torch.Tensor:
        """The true values of one of the model's tensors, or of a part of it."""
        source = self.stored.get(tensor.data_ptr())
        if source is None:
            return tensor.detach()[index]
        return source.read(index) if index else source.load()
