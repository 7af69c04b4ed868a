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


def _flat_range(slices: Sequence[slice], shape: Sequence[int]) -> tuple[int, int]:
    """From the first element of a part, to just after its last."""
    first = last = 0
    for each, size in zip(slices, shape, strict=True):
        first, last = first * size + each.start, last * size + each.stop - 1
    return first, last + 1


def _covering(start: int, stop: int, shape: Sequence[int]) -> list[slice]:
    """The smallest part that is one run of elements, and holds these."""
    slices: list[slice] = []
    for axis, size in enumerate(shape):
        step, is_narrow = math.prod(shape[axis + 1 :]), all(each.stop == each.start + 1 for each in slices)
        slices.append(slice(start // step % size, (stop - 1) // step % size + 1) if is_narrow else slice(0, size))
    return slices


def _by_runs(whole: StoredTensor, wanted: list[slice], shape: Sequence[int], own: Sequence[int], last: Index) -> Tensor:
    """A part of `whole`, with its `own` leading axes seen in another shape. `last` is for an axis that both have."""
    outer = _covering(*_flat_range(wanted, shape), shape)
    start, stop = _flat_range(outer, shape)
    inner = _covering(start, stop, own)
    run = whole.part((*inner, *last)).flatten(0, len(own) - 1)[start - _flat_range(inner, own)[0] :][: stop - start]
    within = (slice(each.start - box.start, each.stop - box.start) for each, box in zip(wanted, outer, strict=True))
    return run.unflatten(0, [each.stop - each.start for each in outer])[tuple(within)]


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
        if self.shape[-1] != self.whole.shape[-1]:
            return _by_runs(self.whole, slices, self.shape, self.whole.shape, ())
        return _by_runs(self.whole, slices[:-1], self.shape[:-1], self.whole.shape[:-1], (slices[-1],))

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


def unstacked(stack: StoredTensor) -> list[StoredTensor]:
    return [selected(stack, 0, place) for place in range(stack.shape[0])]
