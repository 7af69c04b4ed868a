"""A model's weights, each read only when its values are needed, and then a part at a time.

The model that is traced, the skeleton, may hold zeros in place of its large matrices. Tracing needs only their shapes,
and `placeholders` establishes that loading computed nothing from them. So the tensor in the model is only a handle:
whatever needs values reads them through the tensor's `Weight`, whose source knows where they lie.

Each tensor has exactly one `Weight`, whatever names it is tied under. Graphs, calibration and fingerprints all key on
that object, and this file alone knows a weight by its tensor's id or address.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import torch

from exportkit.loading.stored import StoredTensor, row_chunks, runs_of
from exportkit.loading.zeros import Placeholders
from exportkit.system.resources import release_after

Tensor = torch.Tensor
_SHORT = 2**21  # elements. The allocator reuses a run of this size, and would map a larger one anew


class WeightSource(Protocol):
    def read(self, index: tuple[slice, ...]) -> Tensor:
        """A part of the values. The empty index is all of them."""


@dataclass(frozen=True, eq=False)
class InMemory:
    tensor: Tensor

    def read(self, index: tuple[slice, ...]) -> Tensor:
        return self.tensor.detach()[index]


class Storage(enum.IntEnum):
    """How a graph holds a weight, as the bits for each element."""

    INT4 = 4
    INT8 = 8
    FP16 = 16
    FP32 = 32


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter or a buffer."""

    name: str  # the first of its names in the model
    handle: Tensor = field(repr=False)  # the model's own tensor, which may hold zeros
    source: WeightSource = field(repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.handle.shape)

    @property
    def size(self) -> int:
        return self.handle.numel()

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.handle, torch.nn.Parameter)

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        """The stored tensors whose rows, one below the other, are this weight's. Empty if it is made in another way."""
        matrices = self.source.matrices() if isinstance(self.source, StoredTensor) else []
        return tuple(part for matrix in matrices for part in matrix)

    def read(self, *index: slice) -> Tensor:
        return self.source.read(index)

    def runs(self) -> Iterator[Tensor]:
        """All its values, in small parts."""
        return map(self.source.read, runs_of(self.shape))


@dataclass(frozen=True)
class Matrix:
    """A weight or its transpose, read by rows. A table's leading axes all count as rows."""

    weight: Weight
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape[::-1] if self.transposed else self.weight.shape

    def read(self, rows: slice) -> Tensor:
        return self.weight.read(slice(None), rows).T if self.transposed else self.weight.read(rows)

    def chunks(self, *, long: bool = False) -> Iterator[tuple[slice, Tensor]]:
        """Its runs of rows. A transpose's are long, since each takes a pass over the whole."""
        for rows in row_chunks(self.shape) if long or self.transposed else row_chunks(self.shape, _SHORT):
            yield rows, self.read(rows)
        release_after(self.weight.size)

    def runs(self) -> Iterator[Tensor]:
        """Its rows, in parts that stay in the processor's cache unless it is a transpose."""
        return (part for _, part in self.chunks()) if self.transposed else self.weight.runs()


@dataclass(frozen=True, eq=False)
class Skeleton:
    """An fp32 model to trace, with the weights that its tensors stand for."""

    model: torch.nn.Module
    placeholders: Placeholders = field(default_factory=Placeholders)

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Under each of their names. They are listed on first use, so probe and trace before that."""
        model, by_id, named = self.model, dict[int, Weight](), {}
        tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        for name, tensor in tensors:
            named[name] = by_id.setdefault(id(tensor), Weight(name, tensor, self.source_of(tensor)))
        return named

    @cached_property
    def _by_id(self) -> dict[int, Weight]:
        return {id(weight.handle): weight for weight in self.weights.values()}

    def weight_of(self, tensor: object) -> Weight | None:
        """None for anything but one of the model's own parameters and buffers."""
        return self._by_id.get(id(tensor))

    def _stored(self, tensor: Tensor) -> StoredTensor | None:
        return self.placeholders.get(tensor.data_ptr()) if self.placeholders and not tensor.is_sparse else None

    def source_of(self, tensor: Tensor) -> WeightSource:
        return self._stored(tensor) or InMemory(tensor)

    def true_values(self, tensor: Tensor) -> Tensor:
        """The tensor itself, unless it is a placeholder, or an alias of one."""
        stored = self._stored(tensor)
        return stored.load() if stored else tensor
