"""Whether a length can be reached, judged from sizes alone, before anything is allocated."""

from __future__ import annotations

import bisect
import math

from exportkit.contract.spec import DecoderSpec
from exportkit.system.resources import available_memory, size_text

QUICK_REACH = 512  # the longest prefill of a check without --thorough
_ALWAYS_NEAR = 2**14  # a model with few stated positions is often run past them, so thresholds up to here count
_FLOAT = 4
_TILED_CACHES = 3  # held at once: a step's past, its present, and the buffer's headroom
_REAL_CACHES = 10  # the reference's after each step, and those that the sides swap
_SCORES = 4  # held at once by eager attention: the mask, and the scores before it, after it and after the softmax


def _layers(spec: DecoderSpec) -> int:
    return max(slot.layer for slot in spec.slots) + 1


def _memory(spec: DecoderSpec, batch: int, total: int, tiled: bool) -> int:
    cache = sum(math.prod(slot.unbounded.layout.sized(batch, total)) for slot in spec.slots)
    if tiled:
        return _FLOAT * _TILED_CACHES * cache
    scores = spec.attention_heads * total if spec.growing else 0
    by_token = _SCORES * scores + 2 * spec.vocab_size + _layers(spec) * spec.embedding_size
    return _FLOAT * (_REAL_CACHES * cache + batch * total * by_token)


def out_of_reach(spec: DecoderSpec, batch: int, length: int, tiled: bool) -> str:
    """Why a sequence of about this length can't be run, with a tiled past or with a real prefill."""
    if spec.context_length and length > max(spec.context_length, _ALWAYS_NEAR):
        return f"it lies at {length:,} tokens, beyond the model's {spec.context_length:,} positions"
    needed, available = _memory(spec, batch, length, tiled), available_memory()
    if needed > available:
        return (
            f"{'a cache' if tiled else 'a prefill'} of {length:,} tokens needs about {size_text(needed)} of memory, "
            f"and {size_text(available)} is available"
        )
    return ""


def longest(spec: DecoderSpec, batch: int, new: int, most: int) -> int:
    """A total, up to `most`, that the graph takes with `new` tokens: the longest, where it has one limit."""
    totals = range(new + 1, min(most, spec.limit or most) + 1)
    if totals and not spec.refusal(batch, new, totals[-1]):
        return totals[-1]
    return new + bisect.bisect_left(totals, True, key=lambda total: bool(spec.refusal(batch, new, total)))
