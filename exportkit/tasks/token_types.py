"""How a model takes an input that marks some tokens, such as those of a picture, which then attend both ways."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from exportkit.compat.transformers import returned_cache
from exportkit.tasks.part import DecoderPart, Tensor
from exportkit.tasks.probe import SAME_ANSWER, call
from exportkit.tasks.standin import StandInWeights

_PAST, _TOTAL = 4, 8


@dataclass(frozen=True)
class TokenTypes:
    """A graph takes them for the new tokens alone."""

    fill: int = 0  # under which the model answers as it does without them
    spans_past: bool = False  # the model wants them for the cached tokens too
    needs_empty_cache: bool = False  # the model heeds them in a sequence's first call alone

    def as_taken(self, types: Tensor, total: int) -> Tensor:
        if not self.spans_past:
            return types
        places = torch.arange(total) - (total - types.shape[1])
        is_unmarked = (places[:1] if self.needs_empty_cache else places) < 0
        return types.index_select(1, places.clamp(min=0)).masked_fill(is_unmarked, self.fill)

    @contextmanager
    def heeded(self, cache: Any) -> Iterator[None]:
        """A trace has one cache for all calls. So it passes for empty, and `as_taken` unmarks tokens after a past."""
        if not (self.needs_empty_cache and cache is not None and torch.compiler.is_exporting()):
            yield
            return
        kind = type(cache)
        cache.__class__ = type(kind.__name__, (kind,), {"is_initialized": False})
        try:
            yield
        finally:
            cache.__class__ = kind

    @classmethod
    def of(cls, decoder: DecoderPart, name: str) -> TokenTypes:
        ids, found = torch.arange(3, 3 + _TOTAL)[None], cls()

        def run(start: int, end: int, cache: object = None, **types: Tensor) -> dict[str, Tensor]:
            tokens = {"input_ids": ids[:, start:end], "position_ids": torch.arange(start, end)[None]}
            return call(decoder, cache, **tokens, attention_mask=torch.ones_like(ids[:, :end]), **types)

        def agree(actual: Tensor, expected: Tensor) -> bool:
            return bool((actual - expected).abs().max() <= SAME_ANSWER * expected.abs().max())

        with StandInWeights():
            with suppress(Exception):  # the model needs them, so its callers never leave them out
                with_zeros = run(0, _TOTAL, **{name: torch.zeros_like(ids)})["logits"]
                found = cls(fill=0 if agree(with_zeros, run(0, _TOTAL)["logits"]) else 1)
            types = torch.full_like(ids, found.fill)
            types[:, _PAST + 1 :] = 1 - found.fill
            with suppress(Exception):  # it takes no more of them than it has new tokens
                at_once = run(0, _TOTAL, **{name: types})["logits"][:, _PAST:]
                unmarked = run(0, _TOTAL, **{name: torch.full_like(ids, found.fill)})["logits"][:, _PAST:]
                for given in (types[:, _PAST:], types):
                    cache = returned_cache(run(0, _PAST, **{name: types[:, :_PAST]}))
                    after_past = run(_PAST, _TOTAL, cache, **{name: given})["logits"]
                    if agree(after_past, at_once):
                        return replace(found, spans_past=given is types)
                if agree(after_past, unmarked):
                    return replace(found, spans_past=True, needs_empty_cache=True)
        return found
