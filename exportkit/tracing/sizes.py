"""The sizes of a traced program in the graph's own terms."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TypeAlias

import sympy
import torch

from exportkit.compat.tracer import FloorDiv, first_expression
from exportkit.contract.axes import BATCH, CALL_SIZES, ENCODED, PAST, PAST_ENCODED, SEQUENCE, TOTAL, Capacity
from exportkit.contract.guards import FUNCTIONS, INFIX
from exportkit.contract.port import Port
from exportkit.contract.signature import PAST_LENGTH
from exportkit.contract.state import GroupAxis

Size: TypeAlias = sympy.Expr  # in B, S and T, or a plain int
B, S, T = (sympy.Symbol(name, integer=True, positive=True) for name in CALL_SIZES)
E = sympy.Symbol(ENCODED, integer=True, positive=True)
P = sympy.Symbol(PAST_LENGTH, integer=True, nonnegative=True)  # that input's value, in a static graph
SYMBOLS = {BATCH: B, SEQUENCE: S, TOTAL: T, PAST: T - S, ENCODED: E, PAST_ENCODED: E}
# Those of `exportkit.contract.guards`, as a program computes them.
SIZE_OPERATORS: dict[str, Callable[..., object]] = {
    **INFIX,
    **FUNCTIONS,
    "not": torch.sym_not,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "abs": operator.abs,
    "float": torch.sym_float,
}


def symbol(axis: str) -> Size:
    """An encoder's axes have symbols of their own."""
    return SYMBOLS.get(axis) or sympy.Symbol(axis, integer=True, positive=True)


def symbolic_shape(port: Port) -> tuple[Size, ...]:
    def size(axis: int | str) -> Size:
        if isinstance(axis, Capacity):
            return T
        if isinstance(axis, GroupAxis):
            return FloorDiv(SYMBOLS[axis.tokens] + axis.group - 1, axis.group)
        return symbol(axis) if isinstance(axis, str) else axis

    return tuple(map(size, port.axes))


class Sizes:
    """Rewrites the tracer's symbols as batch_size, sequence_length and total_sequence_length."""

    def __init__(self, inputs: dict[Port, torch.Tensor]) -> None:
        """`inputs` are the traced ones."""
        meanings: list[tuple[object, Size]] = [
            pair for port, tensor in inputs.items() for pair in zip(tensor.shape, symbolic_shape(port), strict=True)
        ]
        traced = [(size, meaning) for size, meaning in meanings if isinstance(size, torch.SymInt)]
        # A symbol's own meaning comes last, over that of any which the tracer has found equal to it.
        self._names = {size.node.expr: meaning for size, meaning in traced if size.node.expr.is_Symbol}
        self._names |= {first_expression(size): meaning for size, meaning in traced if first_expression(size).is_Symbol}
        self.renamed: dict[sympy.Symbol, sympy.Symbol] = {}  # sizes that depend on data, in a layer that is repeated

    def rewrite(self, expr: sympy.Basic) -> sympy.Basic:
        return expr.xreplace(self._names | self.renamed)

    def of(self, size: object) -> sympy.Basic:
        """A Python number, or a sympy expression."""
        if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
            return size
        expr = self.rewrite(size.node.expr)
        return int(expr) if expr.is_Integer else expr
