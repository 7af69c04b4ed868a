"""Operators on complex numbers, each held as a pair of floats along a last axis. Any other operator is refused."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from exportkit.lowering.aten.table import OPERATORS, Result, Translation, as_result
from exportkit.lowering.emitter import BOOL, DOUBLE, Emitter, Operand, Value, dims

COMPLEX_OPERATORS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Complex:
    pairs: Value


def _translates(*names: str) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        COMPLEX_OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def _columns(g: Emitter, x: Complex | Operand | complex, dtype: ir.DataType) -> list[Value]:
    """The real and the imaginary part of a tensor or a number, each with a last axis of 1."""
    if isinstance(x, Complex):
        return [g.slice(g.cast(x.pairs, dtype), -1, index, 1) for index in (0, 1)]
    if isinstance(x, complex):
        return [g.const([x.real], dtype), g.const([x.imag], dtype)]
    real = g.cast(x, dtype)
    shape = (*dims(real), 1)
    return [g.reshape(real, shape), g.expand(g.const(0, dtype), shape)]


def _parts(g: Emitter, x: Complex | Operand | complex, dtype: ir.DataType) -> list[Value]:
    return [g.reshape(column, dims(column)[:-1]) for column in _columns(g, x, dtype)]


def _paired(g: Emitter, out: Result, *parts: Value) -> Value:
    columns = [g.reshape(part, (*dims(part), 1)) for part in parts]
    return g.concat([g.expand(g.cast(column, out.dtype), (*out.dims[:-1], 1)) for column in columns], -1)


def _real_result(out: Result) -> Result:
    return Result(out.dims[:-1], out.dtype)


def _part_by_part(name: str, operands: int = 1) -> Callable[..., Any]:
    """For an operator that is linear over the reals in its first operands."""

    def translate(g: Emitter, out: Result | list[Result], *args: Any) -> Any:
        outs = out if isinstance(out, list) else [out]
        if not all(each.is_complex for each in outs) or any(isinstance(each, complex) for each in args[operands:]):
            return None

        def part(x: Complex | Operand | complex, index: int) -> Any:
            return [part(each, index) for each in x] if isinstance(x, list) else _parts(g, x, outs[0].dtype)[index]

        reals, halves = [_real_result(each) for each in outs], []
        for index in (0, 1):
            given = [*(part(each, index) for each in args[:operands]), *args[operands:]]
            values = OPERATORS[name](g, reals if outs is out else reals[0], *given)
            if values is None:
                return None
            pairs = zip(values if outs is out else [values], reals, strict=True)
            halves.append([as_result(g, value, real) for value, real in pairs])
        joined = [_paired(g, each, *parts) for each, *parts in zip(outs, *halves, strict=True)]
        return joined if outs is out else joined[0]

    return translate


_MOVES = "transpose swapaxes t mT permute slice narrow select split split_with_sizes chunk unbind cat concat"
_MOVES += " concatenate stack repeat repeat_interleave.self_int flip index index_select gather embedding"
COMPLEX_OPERATORS |= {name: _part_by_part(name) for name in (*_MOVES.split(), "neg", "sum", "mean", "cumsum")}
COMPLEX_OPERATORS |= {name: _part_by_part(name, operands=2) for name in ("add", "sub", "rsub")}


@_translates("alias", "clone", "contiguous", "detach", "lift_fresh_copy", "to", "_to_copy", "type_as", "resolve_conj")
def _converted(g: Emitter, out: Result, x: Complex | Value, *_: object) -> Value:
    if not isinstance(x, Complex):
        return _paired(g, out, *_parts(g, x, out.dtype)) if out.is_complex else x
    if out.is_complex:
        return x.pairs
    real, imaginary = _parts(g, x, x.pairs.dtype or DOUBLE)
    return g.math("Or", real, imaginary, dtype=BOOL) if out.dtype == BOOL else real


_translates("view_as_complex")(lambda g, out, x: x)
_translates("view_as_real")(lambda g, out, x: x.pairs)
_translates("real")(lambda g, out, x: _parts(g, x, out.dtype)[0])
_translates("imag")(lambda g, out, x: _parts(g, x, out.dtype)[1])
_translates("complex")(_paired)


@_translates("view.default", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(g: Emitter, out: Result, x: Complex, *_: object) -> Value:
    return g.reshape(x.pairs, out.dims)


@_translates("expand", "broadcast_to")
def _expand(g: Emitter, out: Result, x: Complex, *_: object) -> Value:
    return g.expand(x.pairs, out.dims)


@_translates("conj", "_conj", "conj_physical")
def _conjugate(g: Emitter, out: Result, x: Complex) -> Value:
    return g.math("Mul", x.pairs, g.const([1, -1], out.dtype))


@_translates("polar")
def _polar(g: Emitter, out: Result, size: Value, angle: Value) -> Value:
    turns = (OPERATORS[name](g, Result(dims(angle), out.dtype), angle) for name in ("cos", "sin"))
    return _paired(g, out, *(g.math("Mul", size, turn) for turn in turns))


@_translates("exp")
def _exp(g: Emitter, out: Result, x: Complex) -> Value:
    real, imaginary = _parts(g, x, out.dtype)
    return _polar(g, out, g.math("Exp", real), imaginary)


def _product(g: Emitter, left: list[Value], right: list[Value]) -> Value:
    (a, b), (c, d) = left, right
    real = g.math("Sub", g.math("Mul", a, c), g.math("Mul", b, d))
    return g.concat([real, g.math("Add", g.math("Mul", b, c), g.math("Mul", a, d))], -1)


@_translates("mul", "multiply")
def _mul(g: Emitter, out: Result, x: Complex | Operand | complex, y: Complex | Operand | complex) -> Value:
    if isinstance(x, Complex) and isinstance(y, int | float):
        return OPERATORS["mul"](g, out, x.pairs, y)
    return _product(g, _columns(g, x, out.dtype), _columns(g, y, out.dtype))


def _squared_size(g: Emitter, real: Value, imaginary: Value) -> Value:
    """In double, where the square of an fp32 neither overflows nor vanishes."""
    return g.math("Add", *(g.math("Mul", part, part, dtype=DOUBLE) for part in (real, imaginary)))


@_translates("div", "true_divide")
def _div(g: Emitter, out: Result, x: Complex | Operand | complex, y: Complex | Operand | complex, *_: object) -> Value:
    real, imaginary = _columns(g, y, DOUBLE)
    product = _product(g, _columns(g, x, DOUBLE), [real, g.math("Neg", imaginary)])
    return g.math("Div", product, _squared_size(g, real, imaginary))


@_translates("abs")
def _abs(g: Emitter, out: Result, x: Complex) -> Value:
    return g.math("Sqrt", _squared_size(g, *_parts(g, x, DOUBLE)))
