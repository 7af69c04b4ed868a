"""The sizes of a traced program in the graph's own terms, and the sizes that the trace is right for."""

from __future__ import annotations

import itertools
import os
from typing import Any

import sympy
import torch

from exportkit.errors import ExportError
from exportkit.spec import BATCH, SEQUENCE, TOTAL, Slot

B, S, T = (sympy.Symbol(name, integer=True, positive=True) for name in (BATCH, SEQUENCE, TOTAL))
_SAMPLES = (2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 64, 65, 100)
_LONGEST = 2**24
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STRIDE_ORDER = ("ge", "should_swap")  # the functions of torch that compare two strides


class Sizes:
    """Rewrites the tracer's symbols as batch_size, sequence_length and total_sequence_length."""

    def __init__(self, inputs: list[Any], slots: tuple[Slot, ...]) -> None:
        """`inputs` are the traced values of the flat inputs."""
        ids, mask, positions, *states = inputs
        self.shape_env = mask.shape[1].node.shape_env
        meanings = [(tensor.shape[0], B) for tensor in inputs]
        meanings += [(ids.shape[1], S), (positions.shape[1], S), (mask.shape[1], T)]
        meanings += [(state.shape[slot.axis], T - S) for slot, state in zip(slots, states, strict=True) if slot.axis]
        self._names = {
            expr: meaning
            for size, meaning in meanings
            for expr in (size.node._expr, size.node.expr)
            if isinstance(expr, sympy.Symbol)
        }

    def rewrite(self, expr: Any) -> Any:
        return self.shape_env.replace(expr).xreplace(self._names)

    def of(self, size: Any) -> Any:
        """A Python number, or a sympy expression."""
        if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
            return size
        expr = self.rewrite(size.node.expr)
        return int(expr) if expr.is_Integer else expr

    def max_length(self) -> int | None:
        """The longest total that every guard admits, or None. Raises if a guard cuts out ordinary sizes.

        A Python branch on a size leaves a guard, and the trace holds only its traced side. Guards against sizes
        0 and 1 select shortcuts, whose general path the check exercises.
        """
        limits = []
        for guard in self.shape_env.guards:
            expr = self.rewrite(guard.expr)
            frame = guard.sloc.framework_loc
            place = f"{os.path.basename(frame.filename)}:{frame.lineno}" if hasattr(frame, "lineno") else frame
            if expr == sympy.true or _is_about_layout(expr, frame) or not expr.free_symbols <= {B, S, T}:
                continue
            limit = _longest(expr)
            if limit is None:
                raise ExportError(
                    f"The model branches on a size ({expr}) at {place}, and a graph can hold only one side. "
                    "Rewrite the branch with tensor operations, such as torch.where."
                )
            limits.append(limit)
        shortest = min(limits, default=_LONGEST)
        return shortest if shortest < _LONGEST else None


def _is_about_layout(guard: Any, place: Any) -> bool:
    """Whether torch itself asked, to find out if a tensor is contiguous or in which order its strides lie."""
    file = getattr(place, "filename", _TORCH)
    return file.startswith(_TORCH) and (guard.has(sympy.Ne) or getattr(place, "name", "") in _STRIDE_ORDER)


def _longest(guard: Any) -> int | None:
    """None unless the guard holds for all ordinary sizes up to some total."""

    def holds(batch: int, new: int, past: int) -> bool:
        return bool(guard.xreplace({B: sympy.Integer(batch), S: sympy.Integer(new), T: sympy.Integer(new + past)}))

    def admits(total: int) -> bool:
        return holds(2, 2, total - 2) and holds(2, total - 2, 2)

    low, high = 4, _LONGEST
    while low < high and not admits(high):
        middle = (low + high + 1) // 2
        low, high = (middle, high) if admits(middle) else (low, middle - 1)
    # each number in the guard is a size at which it may turn
    turns = {abs(int(number)) + step for number in guard.atoms(sympy.Integer) for step in (-2, 0, 1)}
    sizes = sorted(size for size in {*_SAMPLES, *turns} if size >= 2)
    cases = [(2, new, past) for size in sizes for new, past in itertools.permutations((size, 2))]
    cases += [(size, 2, 2) for size in sizes if size <= _SAMPLES[-1]]
    ordinary = high > _SAMPLES[-1] and all(holds(*case) for case in cases if case[1] + case[2] <= high)
    return high if ordinary else None
