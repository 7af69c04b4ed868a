"""transformers' processors that ban tokens, with the same results in less time.

They compare each token of the vocabulary with each banned one, in every step. That is a third of a step of Whisper's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import transformers

Tensor = torch.Tensor

# The tokens that a processor bans after a sequence of some length.
BANNED: dict[type, Callable[[Any, int], Tensor | None]] = {
    transformers.SuppressTokensLogitsProcessor: lambda own, _: own.suppress_tokens,
    transformers.SuppressTokensAtBeginLogitsProcessor: lambda own, length: (
        own.begin_suppress_tokens if length == own.begin_index else None
    ),
    transformers.MinLengthLogitsProcessor: lambda own, length: own.eos_token_id if length < own.min_length else None,
    transformers.MinNewTokensLengthLogitsProcessor: lambda own, length: (
        own.eos_token_id if length - own.prompt_length_to_skip < own.min_new_tokens else None
    ),
}


class _ByIndex(transformers.LogitsProcessor):
    def __init__(self, processor: transformers.LogitsProcessor) -> None:
        self._processor = processor

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        tokens = BANNED[type(self._processor)](self._processor, input_ids.shape[-1])
        if tokens is None:
            return scores
        return scores.index_fill(-1, tokens[(tokens >= 0) & (tokens < scores.shape[-1])].long(), -math.inf)


def banning_by_index(processors: transformers.LogitsProcessorList) -> transformers.LogitsProcessorList:
    return transformers.LogitsProcessorList(_ByIndex(each) if type(each) in BANNED else each for each in processors)
