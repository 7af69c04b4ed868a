"""Patterns that read as formulas, such as `X * COS + TURNED * SIN`. Matching never changes the graph.

onnxscript's rewriter has such patterns too. Importing it takes 0.3 s, which an export is otherwise spared, and its
replacements would bypass the emitter, which gives each node its symbolic shape and makes equal nodes once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from exportkit.lowering.emitter import Value, dims, has_dims, made_by, scalar

_COMMUTATIVE = ("Add", "Mul", "Max")

Bindings = dict["Var", Value]


class Pattern(ABC):
    @abstractmethod
    def matches(self, value: Value, bound: Bindings | None = None) -> Iterator[Bindings]:
        """Each way in which `value` has this form, given the variables that are `bound` already."""

    def __add__(self, other: Pattern) -> Pattern:
        return Op("Add", self, other)

    def __sub__(self, other: Pattern) -> Pattern:
        return Op("Sub", self, other)

    def __mul__(self, other: Pattern) -> Pattern:
        return Op("Mul", self, other)

    def __truediv__(self, other: Pattern) -> Pattern:
        return Op("Div", self, other)

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)


class Var(Pattern):
    """Any value of known shape, or one of the given form. It is the same value wherever the variable stands."""

    def __init__(self, form: Pattern | None = None) -> None:
        self._form = form

    def matches(self, value: Value, bound: Bindings | None = None) -> Iterator[Bindings]:
        bound = bound or {}
        if has_dims(value) and bound.get(self, value) is value:
            bound = bound | {self: value}
            yield from self._form.matches(value, bound) if self._form else [bound]


class Number(Pattern):
    def __init__(self, number: float) -> None:
        self._number = number

    def matches(self, value: Value, bound: Bindings | None = None) -> Iterator[Bindings]:
        if scalar(value) == self._number:
            yield bound or {}


class Op(Pattern):
    """The output of a node of this type. The operands of a commutative one may come in either order."""

    def __init__(self, op_type: str, *operands: Pattern) -> None:
        self._op_type, self._operands = op_type, operands

    def matches(self, value: Value, bound: Bindings | None = None) -> Iterator[Bindings]:
        node = made_by(value, self._op_type)
        if node is None or len(node.inputs) != len(self._operands) or None in node.inputs:
            return
        yield from _all_match(self._operands, node.inputs, bound or {})
        if self._op_type in _COMMUTATIVE:
            yield from _all_match(self._operands, node.inputs[::-1], bound or {})


class _Either(Pattern):
    def __init__(self, *choices: Pattern) -> None:
        self._choices = choices

    def matches(self, value: Value, bound: Bindings | None = None) -> Iterator[Bindings]:
        for choice in self._choices:
            yield from choice.matches(value, bound)


def _all_match(patterns: Sequence[Pattern], values: Sequence[Value], bound: Bindings) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for more in patterns[0].matches(values[0], bound):
        yield from _all_match(patterns[1:], values[1:], more)


def pairs(value: Value | None, op_type: str) -> list[tuple[Value, Value]]:
    """Each way to read `value` as `left <op_type> right`."""
    left, right = Var(), Var()
    matches = () if value is None else Op(op_type, left, right).matches(value)
    return [(bound[left], bound[right]) for bound in matches]


def only_user(value: Value | None, op_type: str) -> Value | None:
    """The output of the one node that reads `value`, if it is of this type."""
    users = value.consumers() if value is not None and not value.is_graph_output() else ()
    return users[0].outputs[0] if len(users) == 1 and users[0].op_type == op_type else None


class Cut(NamedTuple):
    source: Value
    start: int
    step: int


def last_axis_slice(value: Value) -> Cut | None:
    """Where `value` lies, if it is cut from another's last axis."""
    node = made_by(value, "Slice")
    if node is None or len(node.inputs) < 5 or not has_dims(value):
        return None
    start, _, axis, step = map(scalar, node.inputs[1:])
    if start is None or step is None or axis != len(dims(value)) - 1:
        return None
    return Cut(node.inputs[0], int(start), int(step))
