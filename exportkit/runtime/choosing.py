"""From logits to the next tokens, with the results of transformers' processors and of torch's random numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from exportkit.runtime.sampling import Filters, penalize
from exportkit.runtime.suppression import BANNED

_DIGITS = 53  # of a float64
_FILTERS = {
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


def _ban(own: Any, ids: np.ndarray, scores: np.ndarray) -> None:
    if (banned := BANNED[type(own)](own, ids.shape[1])) is not None:
        for token in banned.reshape(-1).tolist():
            if token in range(scores.shape[1]):
                scores[:, int(token)] = -math.inf


def _penalize(own: Any, ids: np.ndarray, scores: np.ndarray) -> None:
    starts = own.prompt_ignore_length
    for row in range(len(ids)):
        penalize(scores[row], ids[row, int(starts[row]) if torch.is_tensor(starts) else starts :], own.penalty)


def _scale(own: Any, _: np.ndarray, scores: np.ndarray) -> None:
    scores /= np.float32(own.temperature)


# What each processor does to the scores, in place and to the same bits.
_EDITS: dict[type, Callable[[Any, np.ndarray, np.ndarray], None]] = dict.fromkeys(BANNED, _ban) | {
    transformers.RepetitionPenaltyLogitsProcessor: _penalize,
    transformers.TemperatureLogitsWarper: _scale,
}


def _uniform(bits: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    return (bits[tokens] & (2**_DIGITS - 1)) * 2.0**-_DIGITS


@functools.cache
def _is_a_race() -> bool:
    """Whether this torch's `multinomial` makes each token's variate from the bits that `random_` would give it."""
    theirs, ours = (torch.Generator().manual_seed(0) for _ in range(2))
    scores = np.zeros((4, 1000), np.float32)
    tokens = torch.multinomial(torch.from_numpy(scores).softmax(-1), 1, generator=theirs)[:, 0].tolist()
    bits = torch.from_numpy(np.empty(scores.shape, np.int64)).random_(generator=ours).numpy()
    drawn = [Filters().draw(scores[0], functools.partial(_uniform, row), as_torch=True) for row in bits]
    return drawn == tokens and ours.get_state().equal(theirs.get_state())


class Chooser:
    """`filters` are the processors after the `edits`. They run only for a draw that is too close to call."""

    def __init__(self, edits: list[Any], filters: list[Any], samples: bool) -> None:
        self._edits, self._own_filters, self._samples = edits, filters, samples
        self._filters = Filters(**{_FILTERS[type(own)]: getattr(own, _FILTERS[type(own)]) for own in filters})
        self._bits: np.ndarray = np.empty(0, np.int64)

    @classmethod
    def of(cls, processors: list[Any], samples: bool) -> Chooser | None:
        """None unless all are known: first those that edit the scores, and then each filter once, in its order."""
        edits, filters = list(processors), list[Any]()
        for kind in reversed(_FILTERS) if samples else ():
            if edits and type(edits[-1]) is kind:
                filters.insert(0, edits.pop())
        are_plain = all(
            own.filter_value == -math.inf and vars(own).get("min_tokens_to_keep", 1) == 1 for own in filters
        )
        is_known = are_plain and all(type(own) in _EDITS for own in edits) and (not samples or _is_a_race())
        return cls(edits, filters, samples) if is_known else None

    def __call__(self, ids: np.ndarray, scores: np.ndarray) -> list[int]:
        """`scores` are [batch, vocabulary] in fp32, and are overwritten."""
        for own in self._edits:
            _EDITS[type(own)](own, ids, scores)
        if not self._samples:
            return scores.argmax(1).tolist()
        if self._bits.shape != scores.shape:
            self._bits = np.empty(scores.shape, np.int64)
        before = torch.default_generator.clone_state()
        torch.from_numpy(self._bits).random_()
        tokens = []
        for row in range(len(scores)):
            token = self._filters.draw(scores[row], functools.partial(_uniform, self._bits[row]), as_torch=True)
            if token is None:
                return self._by_torch(torch.from_numpy(ids), torch.from_numpy(scores), before)
            tokens.append(token)
        return tokens

    def _by_torch(self, ids: torch.Tensor, scores: torch.Tensor, generator: torch.Generator) -> list[int]:
        for own in self._own_filters:
            scores = own(ids, scores)
        return torch.multinomial(scores.softmax(-1), 1, generator=generator)[:, 0].tolist()
