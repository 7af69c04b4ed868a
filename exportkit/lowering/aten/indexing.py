"""Operators that read, write or sort by index."""

from __future__ import annotations

from typing import Any

from exportkit.lowering.aten.table import Result, translates
from exportkit.lowering.emitter import BOOL, INT64, RESHAPES, Emitter, Value, broadcast, dims, made_by, typed


@translates("embedding")
def _embedding(g: Emitter, out: Result, table: Value, ids: Value, *_: Any) -> Value:
    return g.op("Gather", table, ids, axis=0)


@translates("index_select")
def _index_select(g: Emitter, out: Result, x: Value, axis: int, index: Value) -> Value:
    return g.op("Gather", x, index, axis=axis)


@translates("gather")
def _gather(g: Emitter, out: Result, x: Value, axis: int, index: Value, *_: Any) -> Value:
    return g.op("GatherElements", x, index, axis=axis)


def _counts_along(g: Emitter, index: Value, size: Any, rank: int) -> int | None:
    """The axis of a broadcast of this rank along which `index` counts from 0 to `size`, if it does nothing else."""
    source = index
    while node := made_by(source, *RESHAPES):
        source = node.inputs[0]
    shape = (1,) * (rank - len(dims(index))) + dims(index)
    return shape.index(size) if source is g.arange(size) and size in shape else None


@translates("index")
def _index(g: Emitter, out: Result, x: Value, indices: list[Value | None]) -> Value | None:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes = list(given)
    if any(index.dtype == BOOL for index in given.values()):
        return None
    if len(axes) == 1:
        return g.op("Gather", x, given[axes[0]], axis=axes[0])
    if axes != list(range(len(axes))):
        return None
    shape = broadcast(*map(dims, given.values()))
    places = [_counts_along(g, index, size, len(shape)) for index, size in zip(given.values(), dims(x), strict=False)]
    if None not in places and places == sorted(set(places)):  # type: ignore[type-var]
        return g.reshape(x, out.dims)  # every element in its own order, as when a mask function reads the mask
    columns = [g.reshape(g.expand(g.cast(index, INT64), shape), (*shape, 1)) for index in given.values()]
    return g.op("GatherND", x, g.concat(columns, -1))


@translates("scatter.src", "scatter.value")
def _scatter(g: Emitter, out: Result, x: Value, axis: int, index: Value, source: Any, how: str | None = None) -> Value:
    source = g.cast(source, out.dtype)
    for each, length in enumerate(dims(index) if dims(source) else ()):  # torch takes a larger source too
        source = g.slice(source, each, 0, length)
    return g.op("ScatterElements", x, index, g.expand(source, dims(index)), axis=axis, reduction=how)


@translates("scatter_add")
def _scatter_add(g: Emitter, out: Result, x: Value, axis: int, index: Value, source: Value) -> Value:
    return _scatter(g, out, x, axis, index, source, "add")


@translates("index_add")
def _index_add(g: Emitter, out: Result, x: Value, axis: int, index: Value, source: Value, alpha: Any) -> Value | None:
    shape = [1] * len(out.dims)
    shape[axis] = dims(index)[0]
    places = g.expand(g.reshape(index, shape), dims(source))
    return _scatter(g, out, x, axis, places, source, "add") if alpha == 1 else None


@translates("one_hot")
def _one_hot(g: Emitter, out: Result, x: Value, *_: Any) -> Value:
    return g.math("Equal", g.reshape(x, (*dims(x), 1)), g.arange(out.dims[-1]), result=BOOL)


def top_k(g: Emitter, x: Value, count: Any, axis: int, largest: bool) -> tuple[Value, Value]:
    """Sorted values and their indices. Equal values keep their order."""
    shape = list(dims(x))
    shape[axis] = count
    values, indices = g.node("TopK", [x, g.size(count)], 2, axis=axis, largest=int(largest))
    return typed(values, x.dtype, shape), typed(indices, INT64, shape)


@translates("topk")
def _topk(g: Emitter, out: list[Result], x: Value, count: Any, axis: int, largest: bool, *_: Any) -> Any:
    return top_k(g, x, count, axis, largest)


@translates("sort.default")
def _sort(g: Emitter, out: Any, x: Value, axis: int, descending: bool) -> Any:
    return top_k(g, x, dims(x)[axis], axis, descending)


translates("sort.stable")(lambda g, out, x, stable, axis, descending: _sort(g, out, x, axis, descending))
translates("argsort.default")(lambda g, out, x, axis, descending: _sort(g, out, x, axis, descending)[1])


@translates("cummax")
def _cummax(g: Emitter, out: list[Result], x: Value, axis: int) -> Any:
    """Compares every pair of positions, which suits the short integer vectors that masks apply it to."""
    moved = g.swap(x, axis, -1)
    *rest, length = dims(moved)
    earlier = g.math("LessOrEqual", g.arange(length), g.reshape(g.arange(length), (length, 1)), result=BOOL)
    pairs = g.where(earlier, g.reshape(moved, (*rest, 1, length)), g.reshape(moved, (*rest, length, 1)), out[0].dtype)
    values = g.op("ReduceMax", pairs, g.const([-1]), keepdims=0, shape=dims(moved))
    chosen = g.math("And", earlier, g.math("Equal", pairs, g.reshape(values, (*rest, length, 1)), result=BOOL))
    places = g.op("ArgMax", chosen, axis=-1, keepdims=0, select_last_index=1, dtype=INT64, shape=dims(moved))
    return g.swap(values, axis, -1), g.swap(places, axis, -1)


@translates("searchsorted.Tensor")
def _searchsorted(
    g: Emitter, out: Result, ordered: Value, x: Value, _: Any, right: bool, side: Any, sorter: Any
) -> Any:
    """A binary search, unrolled for any length below 2**24."""
    if sorter is not None or len(dims(ordered)) != len(dims(x)):
        return None
    length, count = dims(ordered)[-1], g.expand(g.const(0), dims(x))
    for bit in range(23, -1, -1):
        more = g.math("Min", g.math("Add", count, 2**bit), length)
        met = g.op("GatherElements", ordered, g.math("Sub", more, 1), axis=-1, shape=dims(x))
        passed = g.math("LessOrEqual" if right or side == "right" else "Less", met, x, result=BOOL)
        count = g.where(passed, more, count, INT64)
    return count
