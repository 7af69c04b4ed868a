"""A tensor whose values lie in a checkpoint, and are read a part at a time."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch

Index = tuple[slice, ...]
FP32 = "F32"
_LARGE = 2**11  # elements; low, so that the smallest model takes the path of the largest
_CHUNK = 2**23
_IN_CACHE = 2**19  # elements whose copies stay in the processor's cache, and take no new pages


def leaf(key: str) -> str:
    """A tensor's name within its module."""
    return key.rpartition(".")[2]


def row_chunks(shape: tuple[int, ...], most: int = _CHUNK) -> Iterator[slice]:
    """Runs of rows that are small enough to hold in memory."""
    step = max(1, most // max(1, math.prod(shape[1:])))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def runs_of(shape: tuple[int, ...], most: int = _IN_CACHE) -> Iterator[Index]:
    """Parts that follow each other in memory, of whole rows of a matrix. In a stack they lie within one matrix."""
    if len(shape) > 2 and math.prod(shape[1:]) > most:
        return ((slice(first, first + 1), *rest) for first in range(shape[0]) for rest in runs_of(shape[1:], most))
    return ((rows,) for rows in row_chunks(shape, most)) if shape else iter([()])


@dataclass(frozen=True)
class Header:
    """What a weight file says about a tensor."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith(("I", "U"))

    @property
    def is_narrow_float(self) -> bool:
        return self.dtype.startswith(("F8", "F6_", "F4"))


@dataclass(frozen=True)
class StoredTensor(Header, ABC):
    key: str

    @property
    def is_float(self) -> bool:
        return "F" in self.dtype

    @property
    def is_large(self) -> bool:
        return self.is_float and len(self.shape) > 1 and math.prod(self.shape) >= _LARGE

    @abstractmethod
    def part(self, index: Index) -> torch.Tensor:
        """In its own type, and perhaps a view of the mapped file. The index has a slice for each leading axis."""

    def matrices(self) -> list[tuple[StoredTensor, ...]]:
        """For each matrix of a stack, or for the whole: the checkpoint's own tensors that make it up, one below the
        other. Empty if it is made in another way."""
        return [(self,)]

    def read(self, index: Index) -> torch.Tensor:
        """A copy of a part, in fp32."""
        return self.part(index).to(torch.float32, copy=True) if index else self.load()

    def load(self) -> torch.Tensor:
        if not self.is_large:
            tensor = self.part(())
            return tensor.to(torch.float32 if self.is_float else tensor.dtype, copy=True)
        values = torch.empty(self.shape, dtype=torch.float32)
        for rows in row_chunks(self.shape):
            values[rows] = self.part((rows,))
        return values
