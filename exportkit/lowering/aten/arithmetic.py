"""Elementwise operators."""

from __future__ import annotations

import math
from collections.abc import Callable

from exportkit.lowering.aten.promotion import is_one_number, promoted
from exportkit.lowering.aten.table import OPERATORS, Result, translates
from exportkit.lowering.emitter import BOOL, DOUBLE, INT64, Emitter, Operand, Value

_UNARY = ("Abs", "Erf", "Exp", "Log", "Neg", "Reciprocal", "Sign", "Sin", "Sqrt", "Tanh")
_BINARY = {"maximum": "Max", "minimum": "Min", "max.other": "Max", "min.other": "Min"}
_BINARY |= {"clamp_min": "Max", "clamp_max": "Min"}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def _elementwise(op_type: str, arity: int) -> Callable[..., Value]:
    return lambda g, out, *args: g.math(op_type, *args[:arity], dtype=out.dtype)


def _comparison(op_type: str) -> Callable[..., Value]:
    def compare(g: Emitter, out: Result, left: Operand, right: Operand) -> Value:
        dtype = promoted(g, left, right)
        return g.math(op_type, left, right, dtype=INT64 if dtype == BOOL else dtype, result=BOOL)

    return compare


def _bitwise(op_type: str) -> Callable[..., Value]:
    return lambda g, out, *args: g.math(op_type if out.dtype == BOOL else f"Bitwise{op_type}", *args, dtype=out.dtype)


def _logical(op_type: str) -> Callable[..., Value]:
    return lambda g, out, *args: g.math(op_type, *args, dtype=BOOL)


def _rounding(op_type: str) -> Callable[..., Value]:
    return lambda g, out, x: g.math(op_type, x) if out.dtype.is_floating_point() else x


for _op_type in _UNARY:
    translates(_op_type.lower())(_elementwise(_op_type, 1))
for _name, _op_type in _BINARY.items():
    translates(_name, promotes=True)(_elementwise(_op_type, 2))
for _name, _op_type in _COMPARISONS.items():
    translates(_name, promotes=True)(_comparison(_op_type))
for _name in ("and", "or", "xor", "not"):
    translates(f"bitwise_{_name}")(_bitwise(_name.title()))
    translates(f"logical_{_name}")(_logical(_name.title()))
for _name in ("and", "or", "xor"):
    translates(f"__{_name}__")(_bitwise(_name.title()))
for _name in ("floor", "ceil"):
    translates(_name)(_rounding(_name.title()))
translates("round.default")(_rounding("Round"))


def _scaled(g: Emitter, out: Result, x: Operand, factor: Operand) -> Operand:
    return x if factor == 1 else g.math("Mul", x, factor, dtype=out.dtype)


@translates("add", promotes=True)
def _add(g: Emitter, out: Result, x: Value, y: Operand, alpha: Operand = 1) -> Value:
    if isinstance(y, int | float) and y == 0:
        return x
    return g.math("Or" if out.dtype == BOOL else "Add", x, _scaled(g, out, y, alpha), dtype=out.dtype)


@translates("sub", promotes=True)
def _sub(g: Emitter, out: Result, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return g.math("Sub", x, _scaled(g, out, y, alpha), dtype=out.dtype)


@translates("rsub", promotes=True)
def _rsub(g: Emitter, out: Result, x: Value, y: Operand, alpha: Operand = 1) -> Value:
    return _sub(g, out, y, x, alpha)


@translates("mul", "multiply", promotes=True)
def _mul(g: Emitter, out: Result, x: Value, y: Operand) -> Value:
    if isinstance(y, int | float) and y == 1:
        return x
    return g.math("And" if out.dtype == BOOL else "Mul", x, y, dtype=out.dtype)


@translates("div", "true_divide", promotes=True)
def _div(g: Emitter, out: Result, x: Value, y: Operand, rounding: str | None = None) -> Value:
    if rounding == "floor":
        return g.floor_divide(x, y, out.dtype)
    quotient = g.math("Div", x, y, dtype=out.dtype)
    if rounding and out.dtype.is_floating_point():
        if out.short and not is_one_number(y):  # torch rounds the quotient first
            quotient = g.cast(g.cast(quotient, out.short), out.dtype)
        return g.math("Mul", g.math("Sign", quotient), g.math("Floor", g.math("Abs", quotient)))
    return quotient


@translates("floor_divide", promotes=True)
def _floor_divide(g: Emitter, out: Result, x: Value, y: Operand) -> Value:
    return g.floor_divide(x, y, out.dtype)


@translates("remainder", promotes=True)
def _remainder(g: Emitter, out: Result, x: Operand, y: Operand) -> Value:
    return g.remainder(x, y, out.dtype)


@translates("pow", promotes=True)
def _pow(g: Emitter, out: Result, x: Operand, y: Operand) -> Value:
    if out.dtype.is_floating_point():
        return g.math("Pow", x, y, dtype=out.dtype)
    # onnxruntime's Pow of integers goes through double, which loses the low bits and doesn't wrap around
    base, power = g.cast(g.cast(x, out.dtype), INT64), g.expand(g.const(1), out.dims)
    for bit in range(y.bit_length() if isinstance(y, int) else 63):
        if not isinstance(y, int):
            power = g.where(g.math("BitwiseAnd", y, 2**bit, dtype=INT64), g.math("Mul", power, base), power, INT64)
        elif y >> bit & 1:
            power = g.math("Mul", power, base)
        base = g.math("Mul", base, base)
    is_fraction = g.math(
        "And",
        g.math("Less", y, 0, dtype=INT64, result=BOOL),
        g.math("Not", g.math("Equal", g.math("Abs", x, dtype=INT64), 1, result=BOOL)),
    )
    return g.where(is_fraction, 0, power, INT64)


@translates("ne", promotes=True)
def _ne(g: Emitter, out: Result, x: Value, y: Operand) -> Value:
    return g.math("Not", OPERATORS["eq"](g, out, x, y))


@translates("copysign")
def _copysign(g: Emitter, out: Result, x: Value, y: Operand) -> Value:
    """The reciprocal shows the sign of a zero. That of a NaN is taken as positive."""
    size, y = g.math("Abs", x, dtype=out.dtype), g.cast(y, out.dtype)
    is_negative = g.math("Less", g.math("Add", y, g.math("Div", 1, y)), 0, result=BOOL)
    return g.math("Mul", size, g.where(is_negative, -1, 1, out.dtype))


@translates("relu")
def _relu(g: Emitter, out: Result, x: Value) -> Value:
    return g.math("Relu", x) if out.dtype.is_floating_point() else g.math("Max", x, 0)


@translates("cos")
def _cos(g: Emitter, out: Result, x: Value) -> Value:
    if out.dtype == DOUBLE:  # older runtimes have only the sine in double
        return g.math("Sin", g.math("Add", x, math.pi / 2))
    return g.math("Cos", x, dtype=out.dtype)


@translates("rsqrt")
def _rsqrt(g: Emitter, out: Result, x: Value) -> Value:
    return g.math("Reciprocal", g.math("Sqrt", x, dtype=out.dtype))


@translates("sigmoid")
def _sigmoid(g: Emitter, out: Result, x: Value) -> Value:
    """Right in the lower tail too, which onnxruntime's kernel is not. See `gates`."""
    return g.math("Reciprocal", g.math("Add", g.math("Exp", g.math("Neg", x, dtype=out.dtype)), 1))


@translates("expm1")
def _expm1(g: Emitter, out: Result, x: Value) -> Value:
    """tanh(x / 2) * (exp(x) + 1), in which nothing cancels near 0."""
    x = g.cast(x, out.dtype)
    return g.math("Mul", g.math("Tanh", g.math("Mul", x, 0.5)), g.math("Add", g.math("Exp", x), 1))


@translates("log1p")
def _log1p(g: Emitter, out: Result, x: Value) -> Value:
    """log(1 + x), times x over what the sum kept of it."""
    x = g.cast(x, out.dtype)
    total = g.math("Add", x, 1)
    kept = g.math("Sub", total, 1)
    correction = g.where(g.math("Equal", kept, x, result=BOOL), 1, g.math("Div", x, kept), out.dtype)
    return g.where(g.math("Equal", kept, 0, result=BOOL), x, g.math("Mul", g.math("Log", total), correction), out.dtype)


@translates("square")
def _square(g: Emitter, out: Result, x: Value) -> Value:
    return g.math("Mul", x, x, dtype=out.dtype)


@translates("clamp", "clip", promotes=True)
def _clamp(g: Emitter, out: Result, x: Value, low: Operand, high: Operand) -> Value:
    for op_type, bound in (("Max", low), ("Min", high)):
        x = x if bound is None else g.math(op_type, x, bound, dtype=out.dtype)
    return x


@translates("where.self", "where.ScalarOther", "where.ScalarSelf", "where.Scalar")
def _where(g: Emitter, out: Result, condition: Value, x: Operand, y: Operand) -> Value:
    return g.where(condition, x, y, out.dtype)


@translates("masked_fill")
def _masked_fill(g: Emitter, out: Result, x: Value, mask: Value, fill: Operand) -> Value:
    return g.where(mask, fill, x, out.dtype)
