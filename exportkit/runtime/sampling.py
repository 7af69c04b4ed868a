"""Draw a token as transformers' top-k, top-p and min-p filters and `torch.multinomial` do, from the few that can win.

`multinomial` is a race. Each token gets an exponential variate, and the largest quotient of probability and variate
wins. That needs no normalising, no order of the vocabulary, and no variate for a token that a filter has removed.

Sums are rounded otherwise here than in torch, and its sort breaks ties in a way of its own. So each filter gives two
bounds on a score: below one a token is surely removed, and above the other surely kept. All that may be kept take part.
If the winner is surely kept and clearly ahead, it is torch's winner too. Nothing here imports torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Uniform = Callable[[np.ndarray], np.ndarray]  # gives these tokens a number each, from 0 up to 1

_CLOSE = 1e-4  # a relative difference far above the rounding of one probability
_LOST_IN_A_SUM = 2.0**-26  # of the total, for each term: half the last bit in fp32, with at least four partial sums
_GROUPS = 1024


def penalize(scores: np.ndarray, seen: np.ndarray, penalty: float) -> None:
    """The repetition penalty, on one row and in place."""
    seen = seen[seen < len(scores)]
    before = scores[seen]
    scores[seen] = np.where(before < 0, before * np.float32(penalty), before / np.float32(penalty))


def _highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The `count` best tokens, with ties. They all reach the `count`-th best of the maxima of some groups."""
    floor = -math.inf
    if count < _GROUPS < len(scores):
        maxima = scores[: len(scores) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(0)
        maxima.sort()
        floor = maxima[-count]
    (tokens,) = (scores >= floor).nonzero()
    found = scores[tokens]
    return tokens[found >= np.partition(found, -count)[-count]]


def _nucleus(scores: np.ndarray, best: float, dropped: float, slack: float) -> tuple[float, float]:
    """The bounds for top-p, which removes the worst tokens as long as they hold at most `dropped` of the mass."""
    weights = np.exp(scores - best)
    total = float(weights.sum())
    ordered = scores[weights > (dropped - slack) * total / len(scores)]  # the rest can't hold that much together
    ordered.sort()
    mass = np.exp(ordered - best).cumsum(dtype=np.float64)
    unsorted = total - mass[-1]
    limits = (dropped - slack) * total - unsorted, (dropped + slack) * total - unsorted
    fewest, most = mass[:-1].searchsorted(limits, "right").tolist()  # the best token always stays
    return float(ordered[fewest]), float(ordered[most - 1]) if most else -math.inf


@dataclass(frozen=True)
class Filters:
    """They apply in this order. Each default removes nothing."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def draw(self, scores: np.ndarray, uniform: Uniform, as_torch: bool) -> int | None:
        """None if the scores give no distribution, or, with `as_torch`, if torch's rounding could decide otherwise."""
        best, size = float(scores.max()), len(scores)
        if not math.isfinite(best):
            return None
        tokens = _highest(scores, self.top_k) if 0 < self.top_k < size else None
        scores = scores if tokens is None else scores[tokens]
        close = _CLOSE if as_torch else 0.0
        lowest, doubtful = -math.inf, -math.inf
        if self.top_p < 1:
            slack = _CLOSE + len(scores) * _LOST_IN_A_SUM if as_torch else 0.0
            lowest, doubtful = _nucleus(scores, best, min(1 - self.top_p, 1 - _CLOSE / 10), slack)
        if self.min_p:
            bound, slack = best + math.log(self.min_p), close * (1 + abs(best))
            lowest, doubtful = max(lowest, bound - slack), max(doubtful, bound + slack)
        (kept,) = (scores >= lowest).nonzero()
        tokens, scores = kept if tokens is None else tokens[kept], scores[kept]
        quotients = np.exp(scores - best) / -np.log1p(-uniform(tokens))
        winner = quotients.argmax()
        if as_torch and (
            scores[winner] <= doubtful or np.count_nonzero(quotients >= quotients[winner] * (1 - close)) > 1
        ):
            return None
        return int(tokens[winner])
