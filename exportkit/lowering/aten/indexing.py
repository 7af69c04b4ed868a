"""Operators that read, write or sort by index."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from exportkit.lowering.aten.promotion import promoted
from exportkit.lowering.aten.table import Result, along_an_axis, translates
from exportkit.lowering.emitter import BOOL, INT64, RESHAPES, Emitter, Operand, Value, broadcast, dims, made_by, typed
from exportkit.tracing.sizes import Size


@translates("embedding")
def _embedding(g: Emitter, out: Result, table: Value, ids: Value, *_: object) -> Value:
    return g.op("Gather", table, ids, axis=0)


@translates("index_select")
@along_an_axis
def _index_select(g: Emitter, out: Result, x: Value, axis: int, index: Value) -> Value:
    return g.op("Gather", x, g.flatten(index, 0), axis=axis)


@translates("gather")
@along_an_axis
def _gather(g: Emitter, out: Result, x: Value, axis: int, index: Value, *_: object) -> Value:
    if not dims(index):
        return g.op("Gather", x, index, axis=0)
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
    if any(index.dtype in (BOOL, ir.DataType.UINT8) for index in given.values()):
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
@along_an_axis
def _scatter(
    g: Emitter, out: Result, x: Value, axis: int, index: Value, source: Operand, how: str | None = None
) -> Value:
    if 0 in dims(index):
        return x
    index, source = g.reshape(index, dims(index) or (1,)), g.cast(source, out.dtype)
    for each, length in enumerate(dims(index) if dims(source) else ()):  # torch takes a larger source too
        source = g.slice(source, each, 0, length)
    return g.op("ScatterElements", x, index, g.expand(source, dims(index)), axis=axis, reduction=how)


@translates("scatter_add")
def _scatter_add(g: Emitter, out: Result, x: Value, axis: int, index: Value, source: Value) -> Value:
    return _scatter(g, out, x, axis, index, source, "add")


@translates("index_add")
@along_an_axis
def _index_add(g: Emitter, out: Result, x: Value, axis: int, index: Value, source: Value, alpha: Operand) -> Value:
    shape = [1] * len(out.dims)
    shape[axis] = math.prod(dims(index))
    places = g.expand(g.reshape(index, shape), dims(source) or shape)
    return _scatter(g, out, x, axis, places, source if alpha == 1 else g.math("Mul", source, alpha), "add")


@translates("repeat_interleave.self_Tensor")
def _repeat_by_counts(g: Emitter, out: Result, x: Value, counts: Value, axis: int | None, *_: object) -> Value | None:
    x, axis = (g.flatten(x, 0), 0) if axis is None else (x, axis % len(dims(x)))
    length = dims(x)[axis]
    counts = g.expand(g.flatten(g.cast(counts, INT64), 0), (length,))
    ends = g.op("CumSum", counts, g.const(0), shape=(length,))
    total = g.op("ReduceSum", counts, keepdims=0, shape=())
    steps = g.op("Range", g.const(0), total, g.const(1), shape=(out.dims[axis],))
    if length == 1:
        return g.op("Gather", x, g.math("Mul", steps, 0), axis=axis)
    passed = g.math(
        "GreaterOrEqual", g.op("Unsqueeze", steps, g.const([1]), shape=(out.dims[axis], 1)), ends, result=BOOL
    )
    return g.op("Gather", x, g.op("ReduceSum", g.cast(passed, INT64), g.const([1]), keepdims=0), axis=axis)


@translates("one_hot")
def _one_hot(g: Emitter, out: Result, x: Value, classes: Size) -> Value | None:
    return None if classes == -1 else g.math("Equal", g.reshape(x, (*dims(x), 1)), g.arange(classes), result=BOOL)


def top_k(g: Emitter, x: Value, count: Size, axis: int, largest: bool) -> tuple[Value, Value]:
    """Sorted values and their indices. Equal values keep their order."""
    shape = list(dims(x))
    shape[axis] = count
    wide = g.computing_type("TopK", x)
    values, indices = g.node("TopK", [g.cast(x, wide), g.size(count)], 2, axis=axis, largest=int(largest))
    return g.cast(typed(values, wide, shape), x.dtype or wide), typed(indices, INT64, shape)


@translates("topk")
@along_an_axis
def _topk(
    g: Emitter, out: list[Result], x: Value, count: Size, axis: int, largest: bool, *_: object
) -> tuple[Value, Value]:
    return top_k(g, x, count, axis, largest)


@translates("sort.default")
@along_an_axis
def _sort(g: Emitter, out: list[Result], x: Value, axis: int, descending: bool) -> tuple[Value, Value]:
    return top_k(g, x, dims(x)[axis], axis, descending)


translates("sort.stable")(lambda g, out, x, stable, axis, descending: _sort(g, out, x, axis, descending))
translates("argsort.default")(
    lambda g, out, x, axis, descending: _sort(g, [out._replace(dtype=x.dtype), out], x, axis, descending)[1]
)


@translates("searchsorted.Tensor")
def _searchsorted(
    g: Emitter, out: Result, ordered: Value, x: Value, _: object, right: bool, side: str | None, sorter: Value | None
) -> Value:
    """A binary search, unrolled for any length below 2**31."""
    if sorter is not None:
        ordered = g.op("GatherElements", ordered, sorter, axis=-1, shape=dims(ordered))
    if dims(ordered)[-1] == 0:
        return g.expand(g.const(0), out.dims)
    dtype = promoted(g, ordered, x)
    ordered, x = g.cast(ordered, dtype), g.cast(g.flatten(x, 0) if len(dims(ordered)) == 1 else x, dtype)
    length, count = dims(ordered)[-1], g.expand(g.const(0), dims(x))
    for bit in reversed(range(length.bit_length() if isinstance(length, int) else 31)):
        more = g.math("Min", g.math("Add", count, 2**bit), length)
        met = g.op("GatherElements", ordered, g.math("Sub", more, 1), axis=-1, shape=dims(x))
        passed = g.math("LessOrEqual" if right or side == "right" else "Less", met, x, result=BOOL)
        count = g.where(passed, more, count, INT64)
    return g.reshape(count, out.dims)
