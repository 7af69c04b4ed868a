"""Arithmetic on sizes as Python does it: an int is int64, a float is double, and division rounds down."""

from __future__ import annotations

import math
from functools import reduce
from typing import TYPE_CHECKING

import onnx_ir as ir
import sympy

from exportkit.errors import ExportError

if TYPE_CHECKING:
    from exportkit.lowering.emitter import Emitter

BOOL, INT64, DOUBLE = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.DOUBLE

# By the name of the class that sympy or torch gives the expression.
_FOLDED = {name: name for name in ("Add", "Mul", "Max", "Min", "And", "Or", "Xor")}
_FOLDED |= {f"BitwiseFn_bitwise_{name}": f"Bitwise{name.title()}" for name in ("and", "or", "xor")}
_OF_FLOATS = {"IntTrueDiv": "Div", "FloatTrueDiv": "Div", "FloatPow": "Pow"}
_OF_FLOATS |= {f"OpaqueUnaryFn_{name}": name.title() for name in ("sqrt", "exp", "log", "sin", "tanh")}
_ROUNDINGS = {"FloorToInt": "Floor", "floor": "Floor", "CeilToInt": "Ceil", "ceiling": "Ceil", "RoundToInt": "Round"}
_RELATIONS = {"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}


def python_type(dtype: ir.DataType | None) -> ir.DataType:
    """The type of a tensor's `.item()`."""
    return BOOL if dtype == BOOL else DOUBLE if dtype and dtype.is_floating_point() else INT64


def computed(g: Emitter, expr: sympy.Basic | float) -> ir.Value:
    """A number or a sympy expression as a [1] tensor."""
    if isinstance(expr, bool | sympy.logic.boolalg.BooleanAtom):
        return g.const([bool(expr)], BOOL)
    if isinstance(expr, int | sympy.Integer):
        return g.const([int(expr)])
    if isinstance(expr, float | sympy.Number):
        return g.const([float(expr)], DOUBLE)
    if expr in g.symbols:
        value = g.symbols[expr]()
        return g.cast(value, python_type(value.dtype))
    if isinstance(expr, sympy.Piecewise):
        *cases, (otherwise, _) = expr.args
        value = g.size(otherwise)
        for then, condition in reversed(cases):
            value = _chosen(g, g.size(condition), g.size(then), value)
        return value
    return _applied(g, expr, [g.size(part) for part in expr.args])


def _widest(parts: list[ir.Value]) -> ir.DataType:
    return next((dtype for dtype in (DOUBLE, INT64) if any(part.dtype == dtype for part in parts)), BOOL)


def _chosen(g: Emitter, condition: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return g.where(condition, then, otherwise, _widest([then, otherwise]))


def _applied(g: Emitter, expr: sympy.Basic, parts: list[ir.Value]) -> ir.Value:
    kind, dtype, relation = type(expr).__name__, _widest(parts), getattr(expr, "rel_op", None)
    if kind in _FOLDED:
        return reduce(lambda left, right: g.math(_FOLDED[kind], left, right, dtype=dtype), parts)
    if kind in _OF_FLOATS:
        return g.math(_OF_FLOATS[kind], *parts, dtype=DOUBLE)
    if kind in _ROUNDINGS:
        return g.cast(g.math(_ROUNDINGS[kind], *parts, dtype=DOUBLE), INT64)
    if relation in _RELATIONS:
        return g.math(_RELATIONS[relation], *parts, dtype=dtype, result=BOOL)
    if relation == "!=":
        return g.math("Not", g.math("Equal", *parts, dtype=dtype, result=BOOL))
    match kind, parts:
        case "Not" | "Abs", [x]:
            return g.math(kind, x)
        case "Identity", [x]:
            return x
        case "ToFloat", [x]:
            return g.cast(x, DOUBLE)
        case "TruncToInt", [x]:
            return g.cast(x, INT64)
        case "TruncToFloat", [x]:
            return g.cast(g.cast(x, INT64), DOUBLE)
        case "FloorDiv" | "CleanDiv", [x, y]:
            return g.floor_divide(x, y, dtype)
        case "Mod" | "PythonMod", [x, y]:
            return g.remainder(x, y, dtype)
        case "ModularIndexing", [x, divisor, modulus]:
            return g.remainder(g.floor_divide(x, divisor), modulus)
        case "PowByNatural", [x, y]:
            return g.math("Pow", x, y, dtype=dtype)
        case "Pow", [x, y]:
            return g.math("Pow", x, y, dtype=dtype if expr.args[1].is_nonnegative else DOUBLE)
        case "Where" | "ITE", [condition, then, otherwise]:
            return _chosen(g, condition, then, otherwise)
        case "OpaqueUnaryFn_log2", [x]:  # exact at powers of two, where a floor or a ceiling would show the error
            near = g.math("Div", g.math("Log", x, dtype=DOUBLE), math.log(2))
            rounded = g.math("Round", near)
            return _chosen(g, g.math("Equal", g.math("Pow", 2, rounded), x, result=BOOL), rounded, near)
    raise ExportError(f"The model computes a size, {expr}, that exportkit can't express in ONNX.")
