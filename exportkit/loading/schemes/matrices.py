"""Stored tensors that are computed from a checkpoint's codes, a part at a time."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import torch

from exportkit.loading.codes import Codes, Coding
from exportkit.loading.schemes.tables import Table, count
from exportkit.loading.stored import FP32, Index, StoredTensor


@dataclass(frozen=True)
class Computed(StoredTensor):
    @abstractmethod
    def values(self, *spans: slice) -> torch.Tensor:
        """In fp32. Each axis has a span, with a start and a later stop."""

    def part(self, index: Index) -> torch.Tensor:
        whole = (*index, *[slice(None)] * (len(self.shape) - len(index)))
        ranges = [range(size)[each] for size, each in zip(self.shape, whole, strict=True)]
        if not all(ranges):
            return torch.empty([len(each) for each in ranges], dtype=torch.float32)
        values = self.values(*(slice(each[0], each[-1] + 1) for each in ranges))
        return values[tuple(slice(None, None, each.step) for each in ranges)].contiguous()


@dataclass(frozen=True)
class Transposed(Computed):
    """Unlike `arranged.transposed`, it counts as the checkpoint's own matrix, whose codes a kernel may take."""

    matrix: StoredTensor

    @classmethod
    def of(cls, matrix: StoredTensor) -> Transposed:
        return cls(matrix.shape[::-1], FP32, matrix.key, matrix)

    def values(self, *spans: slice) -> torch.Tensor:
        return self.matrix.part(spans[::-1]).T


@dataclass(frozen=True)
class Scaled(Computed):
    """[outputs, inputs]. A value is (number - zero) * scale, and each `block` columns share a zero and a scale."""

    numbers: Table
    scales: Table
    block: int
    zeros: Table | None = None
    groups: StoredTensor | None = None  # each column's block, where they are not in order

    def values(self, *spans: slice) -> torch.Tensor:
        rows, columns = spans
        in_order = torch.arange(columns.start, columns.stop) // self.block
        groups = self.groups.part((columns,)).long() if self.groups else in_order
        blocks = slice(int(groups.min()), int(groups.max()) + 1)
        is_even = not self.groups and len(groups) == (blocks.stop - blocks.start) * self.block
        values = self.numbers(rows, columns).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        grouped = values.unflatten(1, (-1, self.block if is_even else 1))

        def spread(table: Table) -> torch.Tensor:
            each = table(rows, blocks).float().contiguous()
            return (each if is_even else each.index_select(1, groups - blocks.start)).unsqueeze(2)

        if self.zeros:
            grouped -= spread(self.zeros)
        grouped *= spread(self.scales)
        return values


@dataclass(frozen=True, kw_only=True)
class Integers(Scaled):
    """A `Coded` matrix. Its numbers and zeros are unsigned, and its blocks are equally full but for the last."""

    scheme: str
    bits: int

    def _order(self) -> torch.Tensor | None:
        return self.groups.part(()).argsort(stable=True) if self.groups else None

    @property
    def coding(self) -> Coding:
        order = self._order()
        return Coding(self.scheme, "integer", self.bits, self.block, None if order is None else tuple(order.tolist()))

    def codes(self, rows: slice) -> Codes:
        assert self.zeros
        rows, order = slice(*rows.indices(self.shape[0])[:2]), self._order()
        codes, blocks = self.numbers(rows, slice(0, self.shape[1])), slice(0, count(self.shape[1], self.block))
        return Codes(
            (codes if order is None else codes.index_select(1, order)).contiguous(),
            self.scales(rows, blocks).to(torch.float32, copy=True).contiguous(),
            self.zeros(rows, blocks).to(torch.int32).contiguous(),
        )
