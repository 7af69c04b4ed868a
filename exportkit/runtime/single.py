"""Continue one unpadded prompt on an ONNX graph, in the steps that `generate` would take, but without torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnxruntime import InferenceSession

from exportkit.contract.manifest import Manifest
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, INPUTS_EMBEDS, LOGITS, POSITION_IDS
from exportkit.contract.spec import ROPE_SWITCH
from exportkit.runtime.buffers import Arrays, BoundBuffers, room_for
from exportkit.runtime.chunk_size import chunk_for_last_logits
from exportkit.runtime.sampling import Filters, penalize


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_factor(value: object) -> bool:
    return type(value) is float and 0 < value < np.inf


def _is_share(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= 1


# The settings of generation_config.json that are known here, and the values that are.
_KNOWN: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("transformers_version", "_from_model_config", "cache_implementation"), lambda value: True),
    **dict.fromkeys(("do_sample", "use_cache"), lambda value: type(value) is bool),
    **dict.fromkeys(("output_attentions", "output_hidden_states"), lambda value: value is False),
    **dict.fromkeys(("num_beams", "num_return_sequences"), lambda value: type(value) is int and value == 1),
    **dict.fromkeys(("max_length", "max_new_tokens"), lambda value: _is_count(value) and value > 0),
    **dict.fromkeys(("bos_token_id", "pad_token_id"), lambda value: value is None or _is_count(value)),
    **dict.fromkeys(("temperature", "repetition_penalty"), _is_factor),
    **dict.fromkeys(("top_p", "min_p"), _is_share),
    "top_k": _is_count,
    "eos_token_id": lambda value: all(map(_is_count, value if value and type(value) is list else [value])),
}
_TOP_K = 50  # transformers' default


@dataclass(frozen=True)
class Search:
    """How the tokens are chosen. It is greedy without `filters`."""

    stops: list[int]
    penalty: float
    temperature: float
    filters: Filters | None

    @classmethod
    def of(cls, stated: Mapping[str, Any]) -> Search | None:
        """None if generation_config.json has a setting or a value that is left to transformers."""
        if not all(name in _KNOWN and _KNOWN[name](value) for name, value in stated.items()):
            return None
        stops = stated.get("eos_token_id", [])
        return cls(
            stops if isinstance(stops, list) else [stops],
            stated.get("repetition_penalty", 1.0),
            stated.get("temperature", 1.0),
            Filters(stated.get("top_k", _TOP_K), stated.get("top_p", 1.0), stated.get("min_p", 0.0))
            if stated.get("do_sample")
            else None,
        )

    def choose(self, scores: np.ndarray, ids: list[int], random: np.random.Generator) -> int:
        if self.penalty != 1:
            penalize(scores, np.array(ids), self.penalty)
        if self.filters is None:
            return int(scores.argmax())
        scores /= np.float32(self.temperature)
        token = self.filters.draw(scores, lambda tokens: random.random(len(tokens)), as_torch=False)
        if token is None:
            raise RuntimeError("The model's scores hold inf or nan, so no token can be drawn")
        return token


def _prompt_steps(manifest: Manifest, length: int) -> Iterator[tuple[int, int]]:
    """The number of new tokens in each, and of all tokens after it."""
    chunk = chunk_for_last_logits(manifest, 1) if manifest.spec.splits_calls else length
    return ((min(chunk, length - start), min(start + chunk, length)) for start in range(0, length, chunk))


def is_ordinary(manifest: Manifest) -> bool:
    """Whether the export is one decoder in ONNX, with a cache that only grows, and can read whatever it writes."""
    spec, options = manifest.spec, manifest.options
    is_decoder = options.format == "onnx" and options.generates and not options.has_parts
    return is_decoder and not spec.bounded and spec.vocab_size <= spec.token_count


def is_clear(manifest: Manifest, ids: list[int], count: int) -> bool:
    """Whether `count` more tokens meet no limit, guard or switch of the model. Those are for the loaded model."""
    spec, longest = manifest.spec, len(ids) + count
    lengths = (spec.limit, spec.refill_at, spec.thresholds.get(ROPE_SWITCH))
    if not ids or max(ids) >= spec.token_count or any(each and longest > each for each in lengths):
        return False
    later = range(len(ids) + 1, longest) if spec.guards else ()
    return not (spec.refusal(1, len(ids), len(ids)) or any(spec.refusal(1, 1, total) for total in later))


class Row:
    """One sequence's states."""

    def __init__(self, manifest: Manifest, decoder: InferenceSession, embedder: InferenceSession | None) -> None:
        self._manifest, self._spec, self._decoder, self._embedder = manifest, manifest.spec, decoder, embedder
        self._state = {slot.key: np.zeros(slot.layout.sized(1, 0), slot.dtype) for slot in self._spec.slots}
        self._bound: BoundBuffers | None = None

    def _with_room(self, past: int, goal: int) -> BoundBuffers:
        if self._bound is None or self._bound.capacity < goal:
            for slot in self._spec.growing:
                buffer = np.zeros(slot.layout.sized(1, room_for(goal)), slot.dtype)
                slot.layout.filled(buffer, past)[:] = slot.layout.filled(self._state[slot.key], past)
                self._state[slot.key] = buffer
            last_only = self._manifest.options.logits == "last"
            self._bound = BoundBuffers(self._decoder, self._spec, last_only, dict(self._state))
        return self._bound

    def _step(self, ids: list[int], new: int, total: int) -> np.ndarray:
        """The logits after the first `total` of the `ids`, of which the cache lacks `new`."""
        inputs: Arrays = {INPUT_IDS: np.array([ids[total - new : total]], np.int64)}
        if self._embedder:
            inputs = {INPUTS_EMBEDS: self._embedder.run(None, inputs)[0]}
        inputs[ATTENTION_MASK] = np.ones((1, total), np.int64)
        inputs[POSITION_IDS] = np.arange(total - new, total, dtype=np.int64)[None]
        if self._manifest.graph.shares_buffer:
            results, present = self._with_room(total - new, len(ids)).run(inputs, self._state, 1, new, total)
            self._state |= present
            return results[LOGITS][0, -1]
        slots = self._spec.slots
        inputs |= {slot.past: self._state[slot.key] for slot in slots}
        logits, *states = self._decoder.run([LOGITS, *(slot.present for slot in slots)], inputs)
        self._state = {slot.key: state for slot, state in zip(slots, states, strict=True)}
        return logits[0, -1]

    def continuing(self, prompt: list[int], count: int, search: Search) -> Iterator[int]:
        """At most `count` tokens, a stop token included."""
        ids, random = list(prompt), np.random.default_rng()
        for new, total in _prompt_steps(self._manifest, len(ids)):
            scores = self._step(ids, new, total).copy()  # a view would keep the logits of all the step's tokens
        while True:
            ids.append(search.choose(scores, ids, random))
            yield ids[-1]
            if ids[-1] in search.stops or len(ids) == len(prompt) + count:
                return
            scores = self._step(ids, 1, len(ids))
