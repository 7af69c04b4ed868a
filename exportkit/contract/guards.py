"""Conditions on the sizes of a call, as data that the manifest stores, the graph asserts and `load` evaluates."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from exportkit.contract.axes import CALL_SIZES

# A number, the name of a size, or [operator, operand, ...], such as ["<=", "sequence_length", 512].
Expression = int | float | str | list[Any]

ASSERTION = "the_model_needs"  # how the name begins of each node that makes a graph raise
ROOM_IN_CACHE = "room in its static cache"  # what a graph needs, and says so if a call would run past the end

INFIX: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "not": operator.not_,
    "min": min,
    "max": max,
    "abs": abs,
    "float": float,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
}


def needs_room(error: Exception) -> bool:
    """Whether a graph raised this because its static cache is full. In ONNX, a node's name says so."""
    return ROOM_IN_CACHE in str(error).replace("_", " ")


def fold(expression: Expression, leaf: Callable[[Any], Any], operators: Mapping[str, Callable[..., Any]]) -> Any:
    """The expression's value, where `leaf` gives that of a number or a name."""
    if not isinstance(expression, list):
        return leaf(expression)
    name, *operands = expression
    return operators[name](*(fold(operand, leaf, operators) for operand in operands))


def _require_leaf(leaf: object) -> None:
    if not isinstance(leaf, int | float) and leaf not in CALL_SIZES:
        raise ValueError(leaf)


@dataclass(frozen=True)
class Guard:
    """The traced code is the model's own only at sizes for which `condition` is true."""

    condition: Expression
    text: str  # the condition, for people
    place: str  # the file and line that branched

    def __post_init__(self) -> None:
        """A manifest may hold anything."""
        try:
            fold(self.condition, _require_leaf, dict.fromkeys(INFIX | FUNCTIONS, lambda *_: None))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{self.condition} is no guard") from error

    @property
    def note(self) -> str:
        return f"The model branches at {self.place}, and the graph raises unless {self.text}."

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            return bool(fold(self.condition, lambda leaf: sizes.get(leaf, leaf), INFIX | FUNCTIONS))
        except ZeroDivisionError:
            return False
