"""How far one step's tensors are from the reference's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from exportkit.contract.signature import LAST_HIDDEN_STATE, LOGITS
from exportkit.contract.spec import DecoderSpec
from exportkit.contract.state import Grouped, Slot, Window
from exportkit.runtime.bounded import BoundedState
from exportkit.runtime.runner import Feed, Memory, Output, Tensor


class Tolerance(NamedTuple):
    """Bounds on the largest difference, as a share of the tensor's largest value."""

    limit: float  # nothing passes above it
    quiet: float  # above this, a difference passes only if eager's own rounding of that tensor accounts for it


# fp32 rounding is mostly below 1e-5, but reaches 5e-4 in the last layer of pythia-70m, whose attention scores are
# huge. A wrong epsilon is only 1e-4, so the limit alone would let it through.
TOLERANCE = {"fp32": Tolerance(1e-3, 1e-4), "fp16": Tolerance(2e-2, 2e-2)}
FORBIDDEN = -1e30  # a logit below this rules a token out, and says nothing of the others' scale
_MOST_TOKENS = 128  # of one step whose logits are kept for comparing


class Difference(NamedTuple):
    error: float
    absolute: float


INCOMPARABLE = Difference(math.inf, math.inf)


def difference(actual: Tensor, expected: Tensor) -> Difference:
    """A NaN, a wrong shape and having nothing to compare are all infinitely wrong."""
    if actual.shape != expected.shape or not expected.numel():
        return INCOMPARABLE
    actual, expected = actual.float(), expected.float()
    lowest, highest = map(float, expected.aminmax())
    if lowest < FORBIDDEN:
        agreed = (expected < FORBIDDEN) & (actual < FORBIDDEN)
        actual, expected = actual.masked_fill(agreed, 0), expected.masked_fill(agreed, 0)
        lowest, highest = map(float, expected.aminmax())
    absolute = float((actual - expected).abs_().max())
    if not math.isfinite(absolute):
        return INCOMPARABLE
    return Difference(absolute / max(-lowest, highest, 1e-30), absolute)


def watched(feed: Feed) -> Tensor:
    """Which new tokens' logits are compared: every unpadded one, thinned out in a very long step."""
    length = feed.tokens.shape[1]
    return feed.kept & ((length - 1 - torch.arange(length)) % math.ceil(length / _MOST_TOKENS) == 0)


def at(values: Tensor, chosen: Tensor) -> Tensor:
    """[B, S, ...] at the chosen tokens. A tensor of another shape comes back as it is, to be found incomparable."""
    return values[chosen] if values.shape[:2] == chosen.shape else values


def slimmed(output: Output, feed: Feed, spec: DecoderSpec, only_new: bool) -> Output:
    """What is worth keeping of a reference step. With `only_new`, that is only its own tokens' keys and values."""
    state = dict(output.memory.state)
    for slot in spec.slots:
        if only_new and slot.role.is_attention and slot.key in state:
            state[slot.key] = slot.layout.newest(state[slot.key], feed.tokens.shape[1]).clone()
    chosen = watched(feed)
    hidden = None if output.hidden is None else at(output.hidden, chosen)
    activations = [at(each, chosen) for each in output.activations]
    return Output(output.logits[chosen], Memory(state), hidden, activations)


def _complete_groups(actual: Tensor, expected: Tensor, counts: Tensor) -> Difference:
    """What lies after a row's complete groups depends on how its tokens were split into steps."""
    if actual.shape != expected.shape:
        return INCOMPARABLE
    unread = (torch.arange(expected.shape[1]) >= counts[:, None])[..., None]
    return difference(actual.masked_fill(unread, 0), expected.masked_fill(unread, 0))


def state_difference(slot: Slot, actual: Tensor | None, expected: Tensor, mask: Tensor) -> Difference:
    if actual is None or actual.ndim != expected.ndim:
        return INCOMPARABLE
    if 0 in slot.shape:  # of no width, as a latent layer's rotated keys are if it rotates none
        return INCOMPARABLE if actual.numel() or expected.numel() else Difference(0, 0)
    if isinstance(slot.layout, Grouped):
        return _complete_groups(actual, expected, (mask != 0).sum(1) // slot.group)
    if not slot.role.is_attention:
        left_out = expected.shape[-1] - actual.shape[-1]
        return difference(actual, expected[..., left_out:] if left_out == slot.role.unread_columns else expected)
    length, total = expected.shape[2], mask.shape[1]  # eager's sliding layers keep only the window
    if not length <= actual.shape[2] <= total or len(actual) != len(mask):
        return INCOMPARABLE
    actual, kept = slot.layout.newest(actual, length), mask[:, total - length :] != 0
    if kept.all():
        return difference(actual, expected)
    return difference(actual.transpose(1, 2)[kept], expected.transpose(1, 2)[kept])


def _within_windows(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Eager may keep entries that a window cache has dropped. If one was needed, that shows in the logits."""
    kept = dict(expected)
    if isinstance(actual, BoundedState):
        for slot in actual.slots:
            if isinstance(slot.layout, Window) and slot.key in kept:
                kept[slot.key] = slot.layout.newest(kept[slot.key], actual.length - slot.layout.dropped(actual.length))
    return kept


def handed_over(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> Memory:
    """A copy of a graph's cache for eager, which gets back its own entries where it keeps more than a window."""
    state, compared = {key: each.clone() for key, each in actual.items()}, _within_windows(expected, actual)
    for key, own in expected.items():
        if compared[key].shape != own.shape:
            state[key] = torch.cat([own[:, :, : -compared[key].shape[2]], state[key]], dim=2)
    return Memory(state)


def differences(
    actual: Output, expected: Output, feed: Feed, spec: DecoderSpec, last_only: bool
) -> dict[str, Difference]:
    """By tensor name, in the order in which the model computes them. `expected` is slimmed."""
    state, reference = actual.memory.state, _within_windows(expected.memory.state, actual.memory.state)
    by_tensor = {
        slot.present: state_difference(slot, state.get(slot.key), reference[slot.key], feed.mask)
        for slot in spec.slots
        if slot.key in reference
    }
    chosen = watched(feed)
    if expected.hidden is not None:
        hidden = actual.hidden
        by_tensor[LAST_HIDDEN_STATE] = (
            INCOMPARABLE if hidden is None else difference(at(hidden, chosen), expected.hidden)
        )
    by_tensor[LOGITS] = difference(*_logits(actual, expected, chosen, last_only))
    return by_tensor


def _logits(actual: Output, expected: Output, chosen: Tensor, last_only: bool) -> tuple[Tensor, Tensor]:
    if last_only:
        return actual.logits, expected.logits[chosen.sum(1).cumsum(0) - 1][:, None]
    return at(actual.logits, chosen), expected.logits


def wrong_rows(actual: Output, expected: Output, feed: Feed, last_only: bool, tolerance: float) -> list[int]:
    """The rows of the batch whose logits are outside the tolerance."""
    chosen = watched(feed)
    theirs, ours = _logits(actual, expected, chosen, last_only)
    counts = [1] * len(chosen) if last_only else chosen.sum(1).tolist()
    pairs = zip(theirs.split(counts), ours.split(counts), strict=True) if theirs.shape == ours.shape else ()
    return [row for row, pair in enumerate(pairs) if difference(*pair).error > tolerance]
