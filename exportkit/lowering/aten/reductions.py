"""Operators that combine the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable

from exportkit.lowering.aten.indexing import top_k
from exportkit.lowering.aten.table import OPERATORS, Result, along_an_axis, translates
from exportkit.lowering.emitter import BOOL, DOUBLE, FLOAT, INT64, Emitter, Value, dims

Axes = int | list[int] | None  # None and [] are all of them

_OF_NOTHING = {"ReduceProd": 1, "ReduceMean": math.nan}


def _listed(x: Value, axes: object) -> list[int]:
    chosen = [axes] if isinstance(axes, int) else axes if isinstance(axes, list) else []
    return [axis % len(dims(x)) for axis in chosen]


def _kept(x: Value, axes: Axes) -> Result:
    """The result of a reduction that keeps its axes."""
    chosen = _listed(x, axes) or range(len(dims(x)))
    return Result(tuple(1 if axis in chosen else size for axis, size in enumerate(dims(x))), x.dtype or INT64)


def _reduced(g: Emitter, op_type: str, out: Result, x: Value, axes: Axes) -> Value:
    if 0 in dims(x):
        return g.expand(g.const(_OF_NOTHING.get(op_type, 0), out.dtype), out.dims)
    chosen = _listed(x, axes)
    keep = int(len(out.dims) == len(dims(x)))
    return g.op(op_type, x, g.const(chosen) if chosen else None, keepdims=keep, shape=out.dims)


def _reduction(op_type: str) -> Callable[..., Value]:
    @along_an_axis
    def reduce(g: Emitter, out: Result, x: Value, axes: Axes = None, *_: object) -> Value:
        return _reduced(g, op_type, out, g.cast(x, out.dtype), axes)

    return reduce


translates("mean")(_reduction("ReduceMean"))
translates("amax", "max.default")(_reduction("ReduceMax"))
translates("amin", "min.default")(_reduction("ReduceMin"))


@translates("sum")
@along_an_axis
def _sum(g: Emitter, out: Result, x: Value, axes: Axes = None, *_: object) -> Value:
    if out.dtype.is_floating_point():
        return _reduced(g, "ReduceSum", out, g.cast(x, out.dtype), axes)
    terms, total = g.cast(g.cast(x, out.dtype), INT64), out._replace(dtype=INT64)
    if x.dtype != INT64:
        return _reduced(g, "ReduceSum", total, terms, axes)
    # onnxruntime adds integers in double, so each half of a long one is added alone
    high = g.math("Div", terms, 2**32)
    low = g.math("Sub", terms, g.math("Mul", high, 2**32))
    high, low = (_reduced(g, "ReduceSum", total, half, axes) for half in (high, low))
    return g.math("Add", g.math("Mul", high, 2**32), low)


@translates("prod.dim_int")
@along_an_axis
def _prod(g: Emitter, out: Result, x: Value, axis: int, *_: object) -> Value:
    """ReduceProd multiplies integers in double, and older runtimes lack it for doubles. A fixed axis goes by halves."""
    x, length = g.cast(x, out.dtype), dims(x)[axis]
    if out.dtype == FLOAT or length == 0 or not isinstance(length, int):
        return _reduced(g, "ReduceProd", out, x, axis)
    while (length := dims(x)[axis]) > 1:
        half = length // 2
        products = g.math("Mul", g.slice(x, axis, 0, half), g.slice(x, axis, half, half))
        x = g.concat([products, g.slice(x, axis, 2 * half, length % 2)], axis)
    return g.reshape(x, out.dims)


@translates("any")
def _any(g: Emitter, out: Result, x: Value, axes: Axes = None, *_: object) -> Value:
    """A count, which is right for no elements too."""
    truths = g.cast(x, BOOL)
    return truths if axes == [] else g.cast(_sum(g, out._replace(dtype=INT64), truths, axes), BOOL)


@translates("all", "_is_all_true")
def _all(g: Emitter, out: Result, x: Value, axes: Axes = None, *_: object) -> Value:
    return g.math("Not", _any(g, out, g.math("Not", x, dtype=BOOL), axes))


@translates("logsumexp")
@along_an_axis
def _logsumexp(g: Emitter, out: Result, x: Value, axes: Axes, *_: object) -> Value:
    """Spelled out, since ReduceLogSumExp differs from torch where the largest element is infinite."""
    x = g.cast(x, out.dtype)
    largest = _reduced(g, "ReduceMax", _kept(x, axes), x, axes)
    shift = g.where(g.math("Less", g.math("Abs", largest), math.inf, result=BOOL), largest, 0, out.dtype)
    total = _reduced(g, "ReduceSum", out, g.math("Exp", g.math("Sub", x, shift)), axes)
    return g.math("Add", g.math("Log", total), g.reshape(shift, out.dims))


@translates("cumsum")
@along_an_axis
def _cumsum(g: Emitter, out: Result, x: Value, axis: int, *_: object) -> Value:
    return g.op("CumSum", g.cast(x, out.dtype), g.const(axis))


@translates("argmax")
@along_an_axis
def _argmax(g: Emitter, out: Result, x: Value, axis: int | None, keep: bool) -> Value:
    if axis is None:
        return g.reshape(_argmax(g, Result((1,), INT64), g.flatten(x, 0), 0, True), out.dims)
    if x.dtype == INT64:  # older runtimes have no ArgMax for it
        return g.reshape(top_k(g, x, 1, axis, largest=True)[1], out.dims)
    return g.op("ArgMax", x, axis=axis, keepdims=int(len(out.dims) == len(dims(x))), dtype=INT64, shape=out.dims)


@translates("max.dim")
def _max(g: Emitter, out: list[Result], x: Value, axis: int, keep: bool) -> tuple[Value, Value]:
    return OPERATORS["amax"](g, out[0], x, axis), _argmax(g, out[1], x, axis, keep)


@translates("linalg_vector_norm", "norm.ScalarOpt_dim")
@along_an_axis
def _vector_norm(g: Emitter, out: Result, x: Value, order: float, axes: Axes, *_: object) -> Value | None:
    x = g.cast(x, out.dtype)
    if order not in (1, 2):
        return None
    if out.dtype != DOUBLE:
        return _reduced(g, f"ReduceL{int(order)}", out, x, axes)
    if order == 1:  # older runtimes have neither kernel in double
        return _reduced(g, "ReduceSum", out, g.math("Abs", x), axes)
    return g.math("Sqrt", _reduced(g, "ReduceSumSquare", out, x, axes))


@translates("std.dim")
@along_an_axis
def _std(g: Emitter, out: Result, x: Value, axes: Axes, unbiased: bool, *_: object) -> Value:
    centred = g.math("Sub", x, _reduced(g, "ReduceMean", _kept(x, axes), x, axes))
    count = math.prod(dims(x)[axis] for axis in _listed(x, axes) or range(len(dims(x))))
    degrees = g.math("Max", count - int(unbiased), 0, dtype=out.dtype)
    return g.math("Sqrt", g.math("Div", _reduced(g, "ReduceSumSquare", out, centred, axes), degrees))


@translates("diff")
def _diff(
    g: Emitter, out: Result, x: Value, order: int, axis: int, before: Value | None, after: Value | None
) -> Value | None:
    if order != 1:
        return None
    x = g.concat([g.cast(part, out.dtype) for part in (before, x, after) if part is not None], axis)
    later, earlier = (g.slice(x, axis, start, out.dims[axis]) for start in (1, 0))
    return g.math("Xor" if out.dtype == BOOL else "Sub", later, earlier)


@translates("cummax")
@along_an_axis
def _cummax(g: Emitter, out: list[Result], x: Value, axis: int) -> tuple[Value, Value]:
    """Compares every pair of positions, which suits the short integer vectors that masks apply it to."""
    moved = g.swap(x, axis, -1)
    *rest, length = dims(moved)
    earlier = g.math("LessOrEqual", g.arange(length), g.reshape(g.arange(length), (length, 1)), result=BOOL)
    pairs = g.where(earlier, g.reshape(moved, (*rest, 1, length)), g.reshape(moved, (*rest, length, 1)), out[0].dtype)
    values = g.op("ReduceMax", pairs, g.const([-1]), keepdims=0, shape=dims(moved))
    chosen = g.math("And", earlier, g.math("Equal", pairs, g.reshape(values, (*rest, length, 1)), result=BOOL))
    places = g.op("ArgMax", chosen, axis=-1, keepdims=0, select_last_index=1, dtype=INT64, shape=dims(moved))
    return g.swap(values, axis, -1), g.swap(places, axis, -1)
