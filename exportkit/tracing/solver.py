"""Proofs about sizes and indices, for every size at once, by the z3 solver."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TypeAlias

import sympy
import z3

from exportkit.contract.axes import BATCH, SEQUENCE, TOTAL
from exportkit.contract.guards import INFIX, Expression, fold

Term: TypeAlias = z3.ExprRef

LARGEST_SIZE = 2**31 - 1  # kernels count tokens in 32 bits
_EFFORT = 2_000_000  # in z3's own steps, not seconds, so that a busy machine builds the same graph

_OPERATORS = {
    "+": ("Add",),
    "*": ("Mul",),
    "/": ("IntTrueDiv", "FloatTrueDiv"),
    "//": ("FloorDiv", "CleanDiv"),
    "%": ("Mod", "PythonMod"),
    "**": ("Pow", "PowByNatural", "FloatPow"),
    "==": ("Equality",),
    "!=": ("Unequality",),
    "<": ("StrictLessThan",),
    "<=": ("LessThan",),
    ">": ("StrictGreaterThan",),
    ">=": ("GreaterThan",),
    "and": ("And",),
    "or": ("Or",),
    "not": ("Not",),
    "min": ("Min",),
    "max": ("Max",),
    "abs": ("Abs",),
    "float": ("ToFloat",),
    "floor": ("FloorToInt", "floor"),
    "ceil": ("CeilToInt", "ceiling"),
    "trunc": ("TruncToInt",),
}
_BY_CLASS = {kind: name for name, kinds in _OPERATORS.items() for kind in kinds}


class Inexpressible(Exception):
    """An expression uses a function that has no counterpart here."""


def as_expression(expr: sympy.Basic) -> Expression:
    """A sympy expression of the tracer's, as data."""
    expr = sympy.sympify(expr)
    if expr in (sympy.true, sympy.false):
        return ["==", 1, int(bool(expr))]
    if expr.is_Symbol:
        return str(expr)
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    if type(expr).__name__ not in _BY_CLASS:
        raise Inexpressible(type(expr).__name__)
    name, operands = _BY_CLASS[type(expr).__name__], [as_expression(each) for each in expr.args]
    if len(operands) == 1:
        return [name, *operands]
    return functools.reduce(lambda left, right: [name, left, right], operands)


def floor_divide(left: Term, right: Term) -> Term:
    """z3 rounds down only for a positive divisor."""
    return z3.simplify(z3.If(right > 0, left / right, -left / -right))


def remainder(left: Term, right: Term) -> Term:
    """With the divisor's sign, as in Python."""
    return z3.simplify(z3.If(right > 0, left % right, -(-left % -right)))


def minimum(left: Term, right: Term) -> Term:
    return z3.If(left < right, left, right)


def maximum(left: Term, right: Term) -> Term:
    return z3.If(left > right, left, right)


def _power(base: Term, exponent: Term) -> Term:
    if not z3.is_int_value(exponent) or exponent.as_long() < 1:
        raise Inexpressible("a power")
    return functools.reduce(operator.mul, [base] * exponent.as_long())


def _rounded(*_: Term) -> Term:
    raise Inexpressible("floating point, whose rounding the solver does not know")


_IN_Z3: dict[str, Callable[..., Term]] = {
    **INFIX,
    **dict.fromkeys(("/", "float", "floor", "ceil", "trunc"), _rounded),
    **{"//": floor_divide, "%": remainder, "**": _power, "min": minimum, "max": maximum},
    **{"and": z3.And, "or": z3.Or, "not": z3.Not, "abs": z3.Abs},
}


class Solver:
    """Knows that a call has at least one row and one new token. Each has a context of its own, for threads' sake."""

    def __init__(self) -> None:
        self.context = z3.Context()
        self.batch, self.new, self.total = map(self.integer, (BATCH, SEQUENCE, TOTAL))
        self.facts = [self.batch >= 1, self.new >= 1, self.new <= self.total]
        self.facts += [self.batch <= LARGEST_SIZE, self.total <= LARGEST_SIZE]

    def integer(self, value: int | float | str) -> Term:
        """A number, or the unknown of this name."""
        if isinstance(value, float):
            _rounded()
        return z3.Int(value, self.context) if isinstance(value, str) else z3.IntVal(value, self.context)

    def term(self, expr: sympy.Basic) -> Term:
        """A size or a condition on sizes. Raises Inexpressible."""
        return self.integer(expr) if isinstance(expr, int) else self.read(as_expression(expr))

    def read(self, expression: Expression) -> Term:
        return fold(expression, self.integer, _IN_Z3)

    def proves(self, claim: Term, *premises: Term) -> bool:
        """False also where the solver gives up."""
        solver = z3.SimpleSolver(ctx=self.context)
        solver.set(rlimit=_EFFORT, ctrl_c=False)
        solver.add(*self.facts, *premises, z3.Not(claim, self.context))
        return bool(solver.check() == z3.unsat)
