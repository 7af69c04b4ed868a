"""The loop of `generate` for the common settings, with the same results and little work between two steps.

transformers still checks the arguments, builds the processors and runs the prompt. Each later step only appends one
token to what has been checked, so it needs none of `forward`'s checks but the limits. Whatever is not named here, be it
a setting, a processor or an argument, leaves the whole loop to transformers.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
import transformers
from transformers.generation import GenerateDecoderOnlyOutput

from exportkit.compat.generating import Decoding, GeneratingModule
from exportkit.compat.transformers import CACHE_NAME
from exportkit.contract.manifest import Manifest
from exportkit.runtime.cache import ExportedCache
from exportkit.runtime.choosing import Chooser
from exportkit.runtime.runner import Feed, Runner, Tensor

_SETTINGS = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "num_return_sequences"),
    *("max_length", "max_new_tokens", "max_time", "min_length", "min_new_tokens", "stop_strings"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "suppress_tokens", "begin_suppress_tokens"),
    *("return_dict_in_generate", "transformers_version"),
}
_ARGUMENTS = {CACHE_NAME, "attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer"}


def _stopping(criteria: transformers.StoppingCriteriaList) -> Callable[[np.ndarray], list[bool]]:
    """Which rows end with their last token. Criteria other than the two usual ones are called as they are."""
    stops, longest, others = set(), np.inf, transformers.StoppingCriteriaList()
    for each in criteria:
        if type(each) is transformers.EosTokenCriteria:
            stops.update(each.eos_token_id.reshape(-1).tolist())
        elif type(each) is transformers.MaxLengthCriteria and each.max_length <= (
            each.max_position_embeddings or np.inf  # past that, it warns
        ):
            longest = min(longest, each.max_length)
        else:
            others.append(each)

    def ends(ids: np.ndarray) -> list[bool]:
        usual = [ids.shape[1] >= longest or token in stops for token in ids[:, -1].tolist()]
        return (others(torch.from_numpy(ids), None) | torch.tensor(usual)).tolist() if others else usual

    return ends


class LeanLoop:
    def __init__(self, model: GeneratingModule, manifest: Manifest, runner: Runner) -> None:
        self._model, self._spec, self._graph, self._runner = model, manifest.spec, manifest.graph, runner

    def _knows(self, decoding: Decoding) -> bool:
        arguments = {name: value for name, value in decoding.arguments.items() if value is not None}
        keep, refill = arguments.get("logits_to_keep"), self._spec.refill_at
        return (
            decoding.changed_settings <= _SETTINGS
            and arguments.keys() <= _ARGUMENTS
            and isinstance(arguments.get(CACHE_NAME), ExportedCache)
            and isinstance(arguments.get("position_ids"), Tensor)
            and (type(keep), keep) == (int, 1)
            and (decoding.padding is None or decoding.padding.numel() == 1)
            and not (refill and arguments[CACHE_NAME].get_seq_length() + decoding.settings.max_length > refill)
        )

    def _step(self, feed: Feed, tokens: list[int], position: int, cache: ExportedCache) -> Tensor:
        """`position` is the highest. Where a limit may be in the way, `forward` says which."""
        spec, total = self._spec, feed.mask.shape[1]
        is_within = min(tokens) >= 0 and max(tokens) < spec.token_count and position < (spec.max_positions or np.inf)
        if is_within and not self._graph.packed_windows and not spec.refusal(len(tokens), 1, total):
            return cache.advance(self._runner, feed, self._graph.shares_buffer, total).logits
        return self._model(feed.tokens, feed.mask, feed.positions, cache=cache).logits

    def run(self, decoding: Decoding) -> Tensor | GenerateDecoderOnlyOutput | None:
        """None, before anything has run, for a call that it does not know."""
        choose = Chooser.of(decoding.processors, bool(decoding.settings.do_sample)) if self._knows(decoding) else None
        if choose is None:
            return None
        logits = decoding.prefill(self._model)
        arguments, streamer, ids = decoding.arguments, decoding.streamer, decoding.ids.numpy()
        cache, given_mask, ends = arguments[CACHE_NAME], arguments.get("attention_mask"), _stopping(decoding.criteria)
        mask = np.ones((len(ids), cache.get_seq_length()), np.int64) if given_mask is None else given_mask.numpy()
        positions = arguments["position_ids"][:, -1:].long().expand(len(ids), 1).numpy()
        highest, ones = int(positions.max()), np.ones((len(ids), 1), np.int64)
        padding = decoding.padding if any(hasattr(each, "eos_token_id") for each in decoding.criteria) else None
        ended = [False] * len(ids)
        while True:
            tokens = choose(ids, logits.numpy()[:, -1].astype(np.float32, copy=False))
            if padding is not None and any(ended):
                tokens = [int(padding) if has_ended else token for token, has_ended in zip(tokens, ended, strict=True)]
            new = np.array(tokens, np.int64)[:, None]
            ids = np.concatenate((ids, new), 1)
            ended = [before or now for before, now in zip(ended, ends(ids), strict=True)]
            if streamer is not None:
                streamer.put(torch.from_numpy(new[:, 0].copy()))
            if all(ended):
                break
            mask, positions, highest = np.concatenate((mask, ones), 1), positions + 1, highest + 1
            feed = Feed(torch.from_numpy(new), torch.from_numpy(mask), torch.from_numpy(positions))
            logits = self._step(feed, tokens, highest, cache)
        if streamer is not None:
            streamer.end()
        sequences = torch.from_numpy(ids).clone()  # torch can't resize what numpy owns
        if decoding.settings.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences, **{CACHE_NAME: cache})
        return sequences
