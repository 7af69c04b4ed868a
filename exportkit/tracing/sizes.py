"""The sizes of a traced program in the graph's own terms."""

from __future__ import annotations

from typing import Any

import sympy
import torch

from exportkit.compat.tracer import first_expression
from exportkit.contract.spec import BATCH, SEQUENCE, TOTAL, Slot

B, S, T = (sympy.Symbol(name, integer=True, positive=True) for name in (BATCH, SEQUENCE, TOTAL))


class Sizes:
    """Rewrites the tracer's symbols as batch_size, sequence_length and total_sequence_length."""

    def __init__(self, inputs: list[Any], slots: tuple[Slot, ...]) -> None:
        """`inputs` are the traced values of the flat inputs."""
        ids, mask, positions, *states = inputs
        meanings = [(tensor.shape[0], B) for tensor in inputs]
        meanings += [(ids.shape[1], S), (positions.shape[1], S), (mask.shape[1], T)]
        meanings += [(state.shape[slot.axis], T - S) for slot, state in zip(slots, states, strict=True) if slot.axis]
        traced = [(size, meaning) for size, meaning in meanings if isinstance(size, torch.SymInt)]
        # A symbol's own meaning comes last, over that of any which the tracer has found equal to it.
        self._names = {size.node.expr: meaning for size, meaning in traced if size.node.expr.is_Symbol}
        self._names |= {first_expression(size): meaning for size, meaning in traced if first_expression(size).is_Symbol}
        self.renamed: dict[sympy.Symbol, sympy.Symbol] = {}  # sizes that depend on data, in a layer that is repeated

    def rewrite(self, expr: Any) -> Any:
        return expr.xreplace(self._names | self.renamed)

    def of(self, size: Any) -> Any:
        """A Python number, or a sympy expression."""
        if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
            return size
        expr = self.rewrite(size.node.expr)
        return int(expr) if expr.is_Integer else expr
