"""Make the graph raise where a condition from tracing is false.

ONNX has no assertion, and an index out of range is silently clamped on GPUs. But every runtime has to know a tensor's
shape before it can go on. So each condition decides a shape, which is an impossible one where the condition is false,
and the logits wait for the result. They would be NaN in a runtime that went on regardless.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

import onnx_ir as ir
import sympy

from exportkit.contract.guards import ASSERTION, ROOM_IN_CACHE, Expression, fold
from exportkit.lowering.emitter import BOOL, FLOAT, INT32, INT64, Emitter, Value, dims
from exportkit.tracing.sizes import S, T

DOUBLE = ir.DataType.DOUBLE  # Python's float
_ARITHMETIC = {"+": "Add", "*": "Mul", "min": "Min", "max": "Max", "abs": "Abs"}
_COMPARISONS = {"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}
_LOGIC = {"and": "And", "or": "Or", "not": "Not"}
_WORDS = {
    "<=": "at_most",
    ">=": "at_least",
    "<": "below",
    ">": "above",
    "*": "times",
    "+": "plus",
    "-": "minus",
    "|": "or",
}


def _common_type(*operands: Value) -> ir.DataType:
    return INT64 if all(each.dtype == INT64 for each in operands) else DOUBLE


def _operators(g: Emitter) -> dict[str, Callable[..., Value]]:
    """Those of `exportkit.contract.guards`, as nodes."""

    def arithmetic(op_type: str, *operands: Value) -> Value:
        return g.math(op_type, *operands, dtype=_common_type(*operands))

    def comparison(op_type: str, *operands: Value) -> Value:
        return g.math(op_type, *operands, dtype=_common_type(*operands), result=BOOL)

    def rounding(op_type: str, operand: Value) -> Value:
        return g.cast(g.math(op_type, operand, dtype=DOUBLE), INT64)

    def power(base: Value, exponent: Value) -> Value:
        return g.math("Pow", base, exponent, dtype=DOUBLE)

    def floor_divide(left: Value, right: Value) -> Value:
        return rounding("Floor", g.math("Div", left, right, dtype=DOUBLE))

    return {
        **{name: partial(arithmetic, op_type) for name, op_type in _ARITHMETIC.items()},
        **{name: partial(comparison, op_type) for name, op_type in _COMPARISONS.items()},
        **{name: partial(g.math, op_type) for name, op_type in _LOGIC.items()},
        "!=": lambda left, right: g.math("Not", comparison("Equal", left, right)),
        "/": partial(g.math, "Div", dtype=DOUBLE),
        "//": floor_divide,
        "%": partial(g.math, "Mod", dtype=INT64),
        "**": power,
        "float": partial(g.cast, dtype=DOUBLE),
        "floor": partial(rounding, "Floor"),
        "ceil": partial(rounding, "Ceil"),
        "trunc": partial(g.cast, dtype=INT64),
    }


def _by_reshape(g: Emitter, holds: Value, name: str) -> Value:
    """1, from a node of this name that fails unless `holds`. It has no known shape, so no pass drops it."""
    shape = g.op("Where", holds, g.const([1, 1]), g.const([2, 2]), dtype=INT64, shape=(2,))
    one = g.op("Reshape", g.where(holds, 1.0, float("nan"), FLOAT), shape)
    one.producer().name = name  # type: ignore[union-attr]
    return one


def _by_broadcast(g: Emitter, holds: Value, name: str) -> Value:
    """The same for tract, which loads no Reshape that it can't prove: [0, 1] + [1, 0], or else [0, 1, 2] + [1, 0]."""
    length = g.reshape(g.where(holds, 2, 3, INT32), ())
    steps = g.cast(g.op("Range", g.const(0, INT32), length, g.const(1, INT32)), FLOAT)
    ones = g.op("Add", steps, g.const([1, 0], FLOAT))
    ones.producer().name = name  # type: ignore[union-attr]
    return g.op("Mul", g.op("ReduceMax", ones), g.where(holds, 1.0, float("nan"), FLOAT))


class Assertions:
    def __init__(self, g: Emitter) -> None:
        self._g = g
        self._conditions: dict[Value, str] = {}  # booleans of one element, with their nodes' names
        self._room: Value | None = None  # 1 where a call fits into a static cache, and otherwise NaN

    def on_room(self, past: Value) -> Value:
        """The input `past_length`, if the call fits into a static cache. All writes to that cache wait for it.

        Here no shape may follow a value. So the condition is an index into that input's one entry, and Gather raises on
        any other. A runtime that went on would write from slot 0 on, and give NaN logits.
        """
        g = self._g
        is_early = g.math("LessOrEqual", past, g.size(T - S), result=BOOL)
        fits = g.math("And", g.math("GreaterOrEqual", past, 0, result=BOOL), is_early)
        checked = g.op("Gather", past, g.where(fits, 0, 1, INT64), axis=0, shape=(1,))
        checked.producer().name = g.name("_".join([ASSERTION, *ROOM_IN_CACHE.split()]))  # type: ignore[union-attr]
        has_passed = g.math("And", fits, g.math("Equal", checked, past, result=BOOL))
        self._room = g.where(has_passed, 1.0, float("nan"), FLOAT)
        return g.where(fits, checked, 0, INT64)

    def on_sizes(self, condition: Expression, text: str) -> None:
        g = self._g
        symbols: dict[str, sympy.Symbol] = {str(symbol): symbol for symbol in g.symbols}

        def leaf(value: int | float | str) -> Value:
            if isinstance(value, str):
                return g.size(symbols[value])
            return g.const([value], INT64 if isinstance(value, int) else DOUBLE)

        self.on_value(fold(condition, leaf, _operators(g)), text)

    def on_value(self, condition: Value, text: str) -> None:
        for sign, word in _WORDS.items():
            text = text.replace(sign, f" {word} ")
        self._conditions[condition] = "_".join([ASSERTION, *re.findall(r"\w+", text, re.ASCII)])

    def gate(self, logits: Value, is_portable: bool) -> Value:
        """The same logits, where every condition holds."""
        g = self._g
        for condition, name in self._conditions.items():
            holds = g.reshape(g.cast(condition, BOOL), (1,))
            one = (_by_broadcast if is_portable else _by_reshape)(g, holds, g.name(name))
            logits = g.op("Mul", logits, one, shape=dims(logits))
        return logits if self._room is None else g.op("Mul", logits, self._room, shape=dims(logits))
