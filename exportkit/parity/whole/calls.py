"""Record each call of a model's forward while it generates, and compare two such records.

A model that follows a record has its logits replaced by the recorded ones. So it takes the same tokens, beams and
passes as eager did, whatever its class does between calls, and one near tie does not end the comparison.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from exportkit.cache.walk import State, state_of
from exportkit.compat.transformers import returned_cache
from exportkit.contract.signature import ATTENTION_MASK, LOGITS
from exportkit.contract.spec import DecoderSpec
from exportkit.parity.compare import INCOMPARABLE, Difference, difference, state_difference
from exportkit.parity.verdict import Compared
from exportkit.runtime.cache import ExportedCache
from exportkit.runtime.runner import Tensor

_MOST_LOGITS = 64  # tokens at the end of a call whose logits are compared. The states show the others


@dataclass(frozen=True)
class Call:
    logits: Tensor
    state: State
    mask: Tensor | None  # of the decoder's tokens so far


def _clear_padding(state: State, spec: DecoderSpec, mask: Tensor | None) -> None:
    """Cross-attention reads nothing of its source's padding, where rounding is also ten times as large."""
    for slot in spec.read_only:
        if mask is not None and slot.key in state:
            by_token = state[slot.key].movedim(slot.shape.index(None) + 1, 1)
            if by_token.shape[:2] == mask.shape:
                by_token[mask == 0] = 0


@contextmanager
def recording(model: torch.nn.Module, spec: DecoderSpec, followed: Sequence[Call] = ()) -> Iterator[list[Call]]:
    calls: list[Call] = []

    def note(_: object, args: object, given: Mapping[str, Any], output: Any) -> None:
        cache, logits = returned_cache(output), output[LOGITS][:, -_MOST_LOGITS:].clone()
        state = cache.state if isinstance(cache, ExportedCache) else state_of(cache)
        mask = given.get("decoder_attention_mask" if spec.read_only else ATTENTION_MASK)
        if len(calls) < len(followed):
            output[LOGITS][:, -1] = followed[len(calls)].logits[:, -1]
        kept = {key: each.clone() for key, each in state.items()}
        _clear_padding(kept, spec, given.get(ATTENTION_MASK))
        calls.append(Call(logits, kept, mask))

    with model.register_forward_hook(note, with_kwargs=True):
        yield calls


def _compared(step: str, actual: Call, expected: Call, spec: DecoderSpec, tolerance: float) -> Compared:
    count = min(actual.logits.shape[1], expected.logits.shape[1])
    lengths = [actual.state[slot.key].shape[slot.layout.sequence_axis or 0] for slot in spec.growing if actual.state]
    mask = torch.ones(len(expected.logits), max([count, *lengths])) if expected.mask is None else expected.mask
    # The encoder's states come first, as they are computed first.
    slots = (slot for slot in (*spec.read_only, *spec.slots) if slot.key in expected.state)
    by_tensor: dict[str, Difference] = {
        slot.present: state_difference(slot, actual.state.get(slot.key), expected.state[slot.key], mask)
        for slot in slots
    }
    if len(actual.logits) != len(expected.logits):
        return Compared(step, by_tensor | {LOGITS: INCOMPARABLE}, [])
    kept = mask[:, -count:] != 0
    ours, theirs = actual.logits[:, -count:], expected.logits[:, -count:]
    by_tensor[LOGITS] = difference(ours[kept], theirs[kept])
    rows = [row for row, own in enumerate(kept) if difference(ours[row, own], theirs[row, own]).error > tolerance]
    return Compared(step, by_tensor, rows if len(kept) > 1 else [])


def compared(actual: Sequence[Call], expected: Sequence[Call], spec: DecoderSpec, tolerance: float) -> list[Compared]:
    pairs = enumerate(zip(actual, expected, strict=False))
    return [_compared(f"call {number}", *pair, spec, tolerance) for number, pair in pairs]
