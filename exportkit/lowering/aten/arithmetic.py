"""Elementwise operators and reductions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy

from exportkit.lowering.aten.table import OPERATORS, Result, translates
from exportkit.lowering.emitter import BOOL, FLOAT, INT64, Emitter, Value, dims, typed

_UNARY = ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Reciprocal", "Relu", "Sigmoid", "Sign", "Sin")
_BINARY = {"maximum": "Max", "minimum": "Min", "max.other": "Max", "min.other": "Min", "pow": "Pow"}
_BINARY |= {"clamp_min": "Max", "clamp_max": "Min"}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}
_REDUCTIONS |= {"logsumexp": "ReduceLogSumExp", "prod.dim_int": "ReduceProd"}
_REDUCTIONS |= {"any": "ReduceMax", "all": "ReduceMin", "max.default": "ReduceMax", "min.default": "ReduceMin"}


def _elementwise(op_type: str, arity: int) -> Callable[..., Value]:
    return lambda g, out, *args: g.math(op_type, *args[:arity], dtype=out.dtype)


def _comparison(op_type: str) -> Callable[..., Value]:
    def compare(g: Emitter, out: Result, left: Any, right: Any) -> Value:
        types = [each.dtype for each in (left, right) if isinstance(each, Value) and each.dtype]
        floats = [dtype for dtype in types if dtype.is_floating_point()] or [FLOAT] * isinstance(right, float)
        return g.math(op_type, left, right, dtype=(floats or [INT64])[0], result=BOOL)

    return compare


def _logic(op_type: str, arity: int) -> Callable[..., Value]:
    return lambda g, out, *args: g.math("Bitwise" * (out.dtype != BOOL) + op_type, *args[:arity], dtype=out.dtype)


def _reduction(op_type: str) -> Callable[..., Value]:
    def reduce(g: Emitter, out: Result, x: Value, axes: Any = None, *_: Any) -> Value:
        axes = [axes] if isinstance(axes, int) else axes if isinstance(axes, list) else None
        x = g.cast(g.cast(x, BOOL), INT64) if out.dtype == BOOL else g.cast(x, out.dtype)
        chosen = g.const([axis % len(dims(x)) for axis in axes]) if axes else None
        return g.op(op_type, x, chosen, keepdims=int(len(out.dims) == len(dims(x))), shape=out.dims)

    return reduce


OPERATORS.update({name.lower(): _elementwise(name, 1) for name in (*_UNARY, "Sqrt", "Tanh")})
OPERATORS.update({name: _elementwise(op_type, 2) for name, op_type in _BINARY.items()})
OPERATORS.update({name: _comparison(op_type) for name, op_type in _COMPARISONS.items()})
OPERATORS.update({name: _reduction(op_type) for name, op_type in _REDUCTIONS.items()})
for _name in ("and", "or", "xor", "not"):
    translates(f"__{_name}__", f"bitwise_{_name}", f"logical_{_name}")(_logic(_name.title(), 1 + (_name != "not")))


def _scaled(g: Emitter, out: Result, x: Any, factor: Any) -> Any:
    return x if factor == 1 else g.math("Mul", x, factor, dtype=out.dtype)


@translates("add")
def _add(g: Emitter, out: Result, x: Value, y: Any, alpha: Any = 1) -> Value:
    if isinstance(y, int | float) and y == 0:
        return x
    return g.math("Or" if out.dtype == BOOL else "Add", x, _scaled(g, out, y, alpha), dtype=out.dtype)


@translates("sub")
def _sub(g: Emitter, out: Result, x: Value, y: Any, alpha: Any = 1) -> Value:
    return g.math("Sub", x, _scaled(g, out, y, alpha), dtype=out.dtype)


@translates("rsub")
def _rsub(g: Emitter, out: Result, x: Value, y: Any, alpha: Any = 1) -> Value:
    return _sub(g, out, y, x, alpha)


@translates("mul", "multiply")
def _mul(g: Emitter, out: Result, x: Value, y: Any) -> Value:
    if isinstance(y, int | float) and y == 1:
        return x
    if not out.is_complex or not isinstance(y, Value):
        return g.math("And" if out.dtype == BOOL else "Mul", x, y, dtype=out.dtype)
    (a, b), (c, d) = ([g.slice(each, -1, part, 1) for part in (0, 1)] for each in (x, y))
    real = g.math("Sub", g.math("Mul", a, c), g.math("Mul", b, d))
    return g.concat([real, g.math("Add", g.math("Mul", b, c), g.math("Mul", a, d))], -1)


@translates("polar")
def _polar(g: Emitter, out: Result, size: Value, angle: Value) -> Value:
    parts = [g.math("Mul", size, g.math(op_type, angle)) for op_type in ("Cos", "Sin")]
    return g.concat([g.reshape(part, (*dims(part), 1)) for part in parts], -1)


@translates("div", "true_divide")
def _div(g: Emitter, out: Result, x: Value, y: Any, rounding: str | None = None) -> Value | None:
    if rounding == "floor":
        return g.floor_divide(x, y, out.dtype)
    return None if rounding and out.dtype.is_floating_point() else g.math("Div", x, y, dtype=out.dtype)


@translates("floor_divide")
def _floor_divide(g: Emitter, out: Result, x: Value, y: Any) -> Value:
    return g.floor_divide(x, y, out.dtype)


@translates("remainder")
def _remainder(g: Emitter, out: Result, x: Value, y: Any) -> Value | None:
    return None if out.dtype.is_floating_point() else g.math("Mod", x, y, dtype=out.dtype)


@translates("ne")
def _ne(g: Emitter, out: Result, x: Value, y: Any) -> Value:
    return g.math("Not", OPERATORS["eq"](g, out, x, y))


@translates("rsqrt")
def _rsqrt(g: Emitter, out: Result, x: Value) -> Value:
    return g.math("Reciprocal", g.math("Sqrt", x, dtype=out.dtype))


@translates("expm1")
def _expm1(g: Emitter, out: Result, x: Value) -> Value:
    return g.math("Sub", g.math("Exp", x), 1)


@translates("log1p")
def _log1p(g: Emitter, out: Result, x: Value) -> Value:
    return g.math("Log", g.math("Add", x, 1, dtype=out.dtype))


@translates("square")
def _square(g: Emitter, out: Result, x: Value) -> Value:
    return g.math("Mul", x, x)


@translates("clamp", "clip")
def _clamp(g: Emitter, out: Result, x: Value, low: Any, high: Any) -> Value:
    for op_type, bound in (("Max", low), ("Min", high)):
        x = x if bound is None else g.math(op_type, x, bound, dtype=out.dtype)
    return x


@translates("where.self", "where.ScalarOther", "where.ScalarSelf", "where.Scalar")
def _where(g: Emitter, out: Result, condition: Value, x: Any, y: Any) -> Value:
    return g.where(condition, x, y, out.dtype)


@translates("masked_fill")
def _masked_fill(g: Emitter, out: Result, x: Value, mask: Value, fill: Any) -> Value:
    return g.where(mask, fill, x, out.dtype)


@translates("cumsum")
def _cumsum(g: Emitter, out: Result, x: Value, axis: int, *_: Any) -> Value:
    return g.op("CumSum", g.cast(x, out.dtype), g.const(axis))


@translates("argmax")
def _argmax(g: Emitter, out: Result, x: Value, axis: int | None, keep: bool, op_type: str = "ArgMax") -> Value | None:
    return None if axis is None else g.op(op_type, x, axis=axis, keepdims=int(keep), dtype=INT64)


@translates("max.dim")
def _max(g: Emitter, out: list[Result], x: Value, axis: int, keep: bool) -> Any:
    return OPERATORS["amax"](g, out[0], x, axis), _argmax(g, out[1], x, axis, keep)


@translates("linalg_vector_norm", "norm.ScalarOpt_dim")
def _vector_norm(g: Emitter, out: Result, x: Value, order: Any, axes: Any, *_: Any) -> Value | None:
    return _reduction(f"ReduceL{int(order)}")(g, out, x, axes) if order in (1, 2) else None


@translates("std.dim")
def _std(g: Emitter, out: Result, x: Value, axes: list[int], unbiased: bool, *_: Any) -> Value:
    centred = g.math("Sub", x, g.op("ReduceMean", x, g.const(axes), keepdims=1))
    count = sympy.prod(dims(x)[axis] for axis in axes) - int(unbiased)
    squares = _reduction("ReduceSumSquare")(g, out, typed(centred, x.dtype, dims(x)), axes)
    return g.math("Sqrt", g.math("Div", squares, count))


@translates("diff")
def _diff(g: Emitter, out: Result, x: Value, order: int, axis: int, before: Any, after: Any) -> Value | None:
    if order != 1 or out.dtype == BOOL:
        return None
    x = g.concat([part for part in (before, x, after) if part is not None], axis)
    return g.math("Sub", g.slice(x, axis, 1, out.dims[axis]), g.slice(x, axis, 0, out.dims[axis]))
