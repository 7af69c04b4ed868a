"""The nodes that read a call's padding from its mask, for attention that keeps each row's real tokens from slot 0 on.

The mask either grows with the sequence, and then the new tokens are its last columns. Or it is as long as the cache's
buffer, as under graph capture, and then they end at the last column in which any row has a token.

No size meets a tensor as an operand, since that copies it from the host, which graph capture forbids. And no running
sum spans the whole mask: CUDA's takes time in the square of its length.
"""

from __future__ import annotations

from typing import NamedTuple

from exportkit.lowering.emitter import BOOL, INT32, INT64, Emitter, Operand, Value, dims
from exportkit.tracing.sizes import B, S, T


def _on_device(g: Emitter, size: Value) -> Value:
    """A [1] tensor of the host's. Range takes its bounds there, and writes on the device."""
    bounds = (g.op("Squeeze", each, shape=()) for each in (size, g.math("Add", size, 1)))
    return g.op("Range", *bounds, g.const(1), shape=(1,))


def _ones_where(g: Emitter, comparison: str, left: Operand, right: Operand) -> Value:
    return g.cast(g.math(comparison, left, right, result=BOOL), INT64)


class _Stretch(NamedTuple):
    """As many columns of the mask as there are new tokens."""

    real: Value  # [B, S]: 1 for a token, and 0 for padding
    counts: Value  # [B, S]: the row's real tokens up to each column, from the mask's start
    before: Value  # [B, 1]: those before the stretch


class PackedRows:
    def __init__(self, g: Emitter, mask: Value, past: Value) -> None:
        """`past` is one of the graph's caches."""
        self._g, self._mask = g, g.cast(g.cast(mask, BOOL), INT64)
        self._length, self._places = _on_device(g, g.size(S)), g.arange(S)
        capacity = g.op("Shape", past, start=2, end=3, dtype=INT64, shape=(1,))
        is_fixed = g.math("Equal", capacity, g.size(T), result=BOOL)
        earliest = _on_device(g, g.where(is_fixed, 0, g.size(T - S), INT64))
        end = g.op("ReduceMax", g.math("Mul", self._mask, g.math("Add", g.arange(T), 1)), keepdims=0, shape=())
        self._start = g.math("Max", g.math("Sub", end, self._length), earliest)
        self._new = self._stretch(self._start)
        rank = g.math("Sub", self._new.counts, self._new.before)
        self._count = self._row_sums(self._new.real)
        padding_goes = g.math("Add", self._count, g.math("Sub", self._places, rank))
        self._destinations = g.where(self._new.real, g.math("Sub", rank, 1), padding_goes, INT64)

    def _row_sums(self, values: Value) -> Value:
        return self._g.op("ReduceSum", values, self._g.const([1]), shape=(B, 1))

    def _stretch(self, start: Value) -> _Stretch:
        """`start` may lie before the mask, which counts as padding."""
        g = self._g
        columns = g.math("Add", start, self._places)
        real = g.op("Gather", self._mask, g.math("Max", columns, 0), axis=1, shape=(B, S))
        if start is not self._start:
            real = g.math("Mul", real, _ones_where(g, "GreaterOrEqual", columns, 0))
        before = self._row_sums(g.math("Mul", self._mask, _ones_where(g, "Less", g.arange(T), start)))
        return _Stretch(real, g.math("Add", g.op("CumSum", real, g.const(1), shape=(B, S)), before), before)

    def last_slots(self) -> Value:
        """The kernel's `seqlens_k`. A row's new padding follows its real tokens, and the next call writes over it."""
        g = self._g
        return g.cast(g.reshape(g.math("Add", self._new.before, g.math("Sub", self._length, 1)), (B,)), INT32)

    def real_once_moved(self) -> Value:
        """The new tokens' part of the mask, after `moved_left`."""
        return _ones_where(self._g, "Less", self._places, self._count)

    def _picked(self, values: Value, places: Value) -> Value:
        g, shape = self._g, dims(values)
        places = g.expand(g.reshape(places, (B, S, *[1] * (len(shape) - 2))), shape)
        return g.op("GatherElements", values, places, axis=1, shape=shape)

    def moved_left(self, values: Value) -> Value:
        """[B, S, ...] with each row's real tokens first, in their order."""
        g, destinations = self._g, self._destinations
        places = g.expand(self._places, (B, S))
        return self._picked(values, g.op("ScatterElements", places, destinations, places, axis=1, shape=(B, S)))

    def moved_back(self, values: Value) -> Value:
        return self._picked(values, self._destinations)

    # Each of the rest gives [B, S], with 1 for a real token that the graph would get wrong.

    def _real_and(self, *conditions: Value) -> Value:
        result = self._new.real
        for condition in conditions:
            result = self._g.math("Mul", result, condition)
        return result

    def differing(self, left: Value, right: Value) -> Value:
        return self._real_and(self._g.math("Sub", 1, _ones_where(self._g, "Equal", left, right)))

    def misplaced(self, positions: Value) -> Value:
        """Where zeros follow the new tokens, only their positions can confirm that none of the zeros is theirs."""
        g = self._g
        has_tail = _ones_where(g, "Less", self._start, _on_device(g, g.size(T - S)))
        return g.math("Mul", self.differing(positions, g.math("Sub", self._new.counts, 1)), has_tail)

    def seeing_too_far(self, window: int) -> Value:
        """A model's window counts padding, and the kernel's does not. With padding inside, it takes in older tokens."""
        g = self._g
        older = self._stretch(g.math("Sub", self._start, window)).counts
        inside = g.math("Sub", self._new.counts, older)
        return self._real_and(_ones_where(g, "Greater", older, 0), _ones_where(g, "Less", inside, window))
