"""The eager model that a check compares with. It is loaded for each of its turns, and probed once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers

from exportkit.contract.signature import INPUT_IDS
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import InputError
from exportkit.loading.source import Source
from exportkit.parity.compare import difference
from exportkit.parity.eager import EagerRunner
from exportkit.parity.heads.turns import eager_answer
from exportkit.parity.large.eager import LockstepEager
from exportkit.runtime.runner import Feed
from exportkit.tasks.heads import HeadSource
from exportkit.tasks.probe import Probe, probe
from exportkit.tasks.whole import WholeSource

_MERGE_TOKENS = 8


def require_same_shape(exported: DecoderSpec, model: DecoderSpec, name: str) -> None:
    def outline(spec: DecoderSpec) -> list[str]:
        states = [
            f"{replace(slot, alias=None).past} of shape {list(slot.shape)}".replace("None", "length")
            for slot in spec.slots
        ]
        return [f"a vocabulary of {spec.vocab_size}", f"width {spec.embedding_size}", f"{len(states)} states", *states]

    for ours, theirs in zip(outline(exported), outline(model), strict=False):
        if ours != theirs:
            raise InputError(f"The graph has {ours}, and {name} has {theirs}. Pass the model that was exported.")


class Original:
    def __init__(self, source: Source) -> None:
        self.with_hidden = False  # whether the graph has a hidden state to compare
        self._source = source
        self._probe: Probe | None = None

    def _probe_of(self, model: Any) -> Probe:
        return self._source.probe(model) if isinstance(self._source, WholeSource | HeadSource) else probe(model)

    @property
    def probed(self) -> Probe:
        self._probe = self._probe or self._probe_of(self._source.skeleton().model)
        return self._probe

    def model(self, *, merged: bool = False) -> transformers.PreTrainedModel:
        if self._source.sizes.is_large:
            _ = self.probed  # on the skeleton, which reads no weights
            return self._source.lazy(merged=merged)
        model = self._source.merged() if merged else self._source.eager()
        self._probe = self._probe or self._probe_of(model)
        return model

    def open(self, model: torch.nn.Module | None = None) -> EagerRunner:
        kind = LockstepEager if self._source.sizes.is_large else EagerRunner
        return kind(model or self.model(), self.probed, self.with_hidden)

    def lookup(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """The model's own, for a graph that takes embeddings and comes without one."""
        return torch.no_grad()(self.model().get_input_embeddings().__call__)

    def merge_problems(self, limit: float) -> list[str]:
        """Rounded weights go into the model with its adapter merged. That has to be the model as its user runs it."""
        if self._source.origin.source and not self._source.origin.adapter:
            return []
        spec, logits = self.probed.spec, []
        ids = torch.arange(min(_MERGE_TOKENS, spec.limit or _MERGE_TOKENS))[None] % spec.token_count
        for merged in (True, False):
            eager = self.open(self.model(merged=merged))
            if isinstance(self._source, HeadSource):
                logits.append(next(iter(eager_answer(eager, {INPUT_IDS: ids}).values())))
            else:
                logits.append(eager.without_cache(Feed.of(ids, torch.ones_like(ids))))
            eager.close()
        error = difference(*logits).error
        return [f"merging the adapter moves the model's logits by {error:.1e} of the largest"] if error > limit else []
