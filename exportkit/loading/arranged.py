"""Stored tensors that are other stored tensors in another arrangement, as loading stacks experts or splits a matrix.

Each reads only what a part needs of the tensors below it. None computes anything, so its values are the stored ones.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from exportkit.loading.stored import FP32, Index, StoredTensor

Tensor = torch.Tensor


def _spelt_out(index: Index, shape: Sequence[int]) -> list[slice]:
    """With a start and a stop for every axis."""
    given = itertools.zip_longest(index, shape, fillvalue=slice(None))
    return [slice(*each.indices(size)[:2]) for each, size in given]  # type: ignore[arg-type]


def _with_size(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass(frozen=True, eq=False)
class _Joined(StoredTensor):
    members: tuple[StoredTensor, ...]
    axis: int

    def part(self, index: Index) -> Tensor:
        slices = _spelt_out(index, self.shape)
        wanted, pieces = slices[self.axis], []
        ends = list(itertools.accumulate(member.shape[self.axis] for member in self.members))
        for number in range(min(bisect.bisect_right(ends, wanted.start), len(ends) - 1), len(ends)):
            member = self.members[number]
            start = ends[number] - member.shape[self.axis]
            slices[self.axis] = slice(max(wanted.start - start, 0), min(wanted.stop, ends[number]) - start)
            pieces.append(member.part(tuple(slices)))
            if ends[number] >= wanted.stop:
                break
        return pieces[0] if len(pieces) == 1 else torch.cat([piece.float() for piece in pieces], self.axis)

    def matrices(self) -> list[tuple[StoredTensor, ...]]:
        each = [member.matrices() for member in self.members]
        if not all(each):
            return []
        if self.axis == len(self.shape) - 2:
            if any(len(matrices) != math.prod(self.shape[:-2]) for matrices in each):  # a stack is stored as one
                return []
            return [sum(alike, ()) for alike in zip(*each, strict=True)]
        return list(itertools.chain(*each)) if self.axis == 0 else []


@dataclass(frozen=True, eq=False)
class _Narrowed(StoredTensor):
    whole: StoredTensor
    axis: int
    start: int

    def part(self, index: Index) -> Tensor:
        slices = _spelt_out(index, self.shape)
        slices[self.axis] = slice(self.start + slices[self.axis].start, self.start + slices[self.axis].stop)
        return self.whole.part(tuple(slices))

    def matrices(self) -> list[tuple[StoredTensor, ...]]:
        return []


@dataclass(frozen=True, eq=False)
class _Permuted(StoredTensor):
    whole: StoredTensor
    order: tuple[int, ...]

    def part(self, index: Index) -> Tensor:
        slices = _spelt_out(index, self.shape)
        return self.whole.part(tuple(slices[self.order.index(axis)] for axis in range(len(slices)))).permute(self.order)

    def matrices(self) -> list[tuple[StoredTensor, ...]]:
        return []


@dataclass(frozen=True, eq=False)
class _Reshaped(StoredTensor):
    whole: StoredTensor

    @property
    def _keeps_axes(self) -> bool:
        """Whether only axes of size 1 come or go."""
        return [size for size in self.shape if size != 1] == [size for size in self.whole.shape if size != 1]

    def part(self, index: Index) -> Tensor:
        slices = _spelt_out(index, self.shape)
        if self._keeps_axes:
            long = (each for each, size in zip(slices, self.shape, strict=True) if size != 1)
            inner = tuple(slice(0, 1) if size == 1 else next(long) for size in self.whole.shape)
            return self.whole.part(inner).reshape([each.stop - each.start for each in slices])
        own_row, their_row = math.prod(self.shape[1:]), math.prod(self.whole.shape[1:])
        start, stop = slices[0].start * own_row, slices[0].stop * own_row
        first = start // their_row
        flat = self.whole.part((slice(first, -(-stop // their_row)),)).flatten()[start - first * their_row :]
        return flat[: stop - start].view(-1, *self.shape[1:])[(slice(None), *slices[1:])]

    def matrices(self) -> list[tuple[StoredTensor, ...]]:
        return self.whole.matrices() if self.shape[-2:] == self.whole.shape[-2:] else []


def joined(members: Sequence[StoredTensor], axis: int) -> StoredTensor:
    first = members[0]
    shape = _with_size(first.shape, axis, sum(member.shape[axis] for member in members))
    return first if len(members) == 1 else _Joined(shape, FP32, first.key, tuple(members), axis)


def narrowed(whole: StoredTensor, axis: int, start: int, size: int) -> StoredTensor:
    if size == whole.shape[axis]:
        return whole
    return _Narrowed(_with_size(whole.shape, axis, size), FP32, whole.key, whole, axis, start)


def permuted(whole: StoredTensor, order: Sequence[int]) -> StoredTensor:
    if list(order) == sorted(order):
        return whole
    if isinstance(whole, _Permuted):
        return permuted(whole.whole, [whole.order[axis] for axis in order])
    return _Permuted(tuple(whole.shape[axis] for axis in order), FP32, whole.key, whole, tuple(order))


def transposed(whole: StoredTensor, first: int, second: int) -> StoredTensor:
    order = list(range(len(whole.shape)))
    order[first], order[second] = order[second], order[first]
    return permuted(whole, order)


def reshaped(whole: StoredTensor, shape: Sequence[int]) -> StoredTensor:
    return whole if tuple(shape) == whole.shape else _Reshaped(tuple(shape), FP32, whole.key, whole)


def stacked(members: Sequence[StoredTensor], axis: int) -> StoredTensor:
    return joined([reshaped(each, (*each.shape[:axis], 1, *each.shape[axis:])) for each in members], axis)


def selected(whole: StoredTensor, axis: int, place: int) -> StoredTensor:
    return reshaped(narrowed(whole, axis, place, 1), (*whole.shape[:axis], *whole.shape[axis + 1 :]))
