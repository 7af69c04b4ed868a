"""Establish, for every size, that a model's own mask hides the keys that the attention kernel skips.

The kernel adds the mask as a bias, but it never looks at later keys, nor at those before its window. That changes
nothing if each of them is hidden: its bias lies far below that of a key that the kernel does see, the query's own. A
padded query may have no such key, and then gets another result than in eager. So no real query may see it.
"""

from __future__ import annotations

from collections.abc import Sequence

import z3

from exportkit.contract.signature import ATTENTION_MASK, PAST_LENGTH
from exportkit.contract.spec import SLIDING_WINDOW
from exportkit.lowering.elements import ORDINARY, Elements
from exportkit.lowering.emitter import Value, dims
from exportkit.lowering.graph import Graph
from exportkit.lowering.passes.attention_scores import HIDDEN
from exportkit.lowering.rules import Refusal
from exportkit.tracing.sizes import B, P, S
from exportkit.tracing.solver import Term

_FINITE = -1000 * ORDINARY  # below this, a bias absorbs the score that it is added to


class _Mask:
    def __init__(self, graph: Graph, bias: Value) -> None:
        padding = graph.inputs[ATTENTION_MASK]
        elements = Elements(padding)
        self._solver = solver = elements.solver
        (row, head, query, self.key), self._inside = elements.any_index((B, *dims(bias)[1:]))
        before = dims(bias)[3] - S
        if graph.spec.is_static:  # the graph asserts that the call fits, and no later slot is a key
            before = P
            solver.facts += [solver.term(P) == elements.at(graph.inputs[PAST_LENGTH], (solver.integer(0),))]
            self._inside += [solver.term(P) >= 0, solver.term(P + S) <= solver.total, self.key < solver.term(P + S)]
        self.own = query + solver.term(before)  # the query's place among the keys
        self.is_real, self.key_is_real = (elements.at(padding, (row, each)) == 1 for each in (self.own, self.key))
        at_key, at_own = (elements.at(bias, (row, head, query, each)) for each in (self.key, self.own))
        self._hidden = z3.And(at_key <= at_own + HIDDEN, at_own > _FINITE)
        self._unchanged = at_key == 0

    def hides(self, *keys: Term) -> bool:
        return self._solver.proves(self._hidden, *self._inside, *keys)

    def adds_nothing_to(self, *keys: Term) -> bool:
        return self._solver.proves(self._unchanged, *self._inside, *keys)


def established_window(graph: Graph, bias: Value) -> int | None:
    """The window outside which `bias` [B or 1, heads or 1, S, T] hides all keys. Raises Refusal unless it is causal."""
    if "window" not in bias.meta:  # many layers share one mask
        stated = graph.spec.thresholds.get(SLIDING_WINDOW)
        bias.meta["window"] = _proved_window(_Mask(graph, bias), [stated] if stated else [])
    return bias.meta["window"]


def narrowest_window(graph: Graph, bias: Value, sizes: Sequence[int]) -> int | None:
    """The same, for the first of these sizes that it holds for."""
    if (key := f"window among {sizes}") not in bias.meta:
        bias.meta[key] = _proved_window(_Mask(graph, bias), sizes)
    return bias.meta[key]


def _proved_window(mask: _Mask, sizes: Sequence[int]) -> int | None:
    queries = []
    if not mask.hides(mask.key > mask.own):
        queries = [mask.is_real]
        if not mask.hides(mask.key > mask.own, *queries):
            raise Refusal("its mask is not known to be causal at every length")
        if not mask.hides(z3.Not(mask.key_is_real), *queries):
            raise Refusal("its mask is not known to hide the padding at every length")
    return next((size for size in sizes if mask.hides(mask.key <= mask.own - size, *queries)), None)


def is_only_a_mask(graph: Graph, bias: Value) -> bool:
    """Whether a real query sees just the real keys up to its own and within its window, with their scores as they are.

    A kernel that is given no padding then needs no bias.
    """
    if "is only a mask" not in bias.meta:
        mask, window = _Mask(graph, bias), established_window(graph, bias)
        shown = z3.And(mask.key_is_real, mask.key <= mask.own, *([mask.key > mask.own - window] if window else []))
        proved = mask.adds_nothing_to(shown, mask.is_real) and mask.hides(z3.Not(shown), mask.is_real)
        bias.meta["is only a mask"] = proved
    return bool(bias.meta["is only a mask"])
