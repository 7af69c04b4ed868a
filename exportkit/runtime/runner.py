"""One way to step a decoder, whatever runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from exportkit.cache.context import stand_in_context
from exportkit.cache.walk import State, is_state, rebuilt
from exportkit.contract.axes import BATCH, ENCODED, SEQUENCE
from exportkit.contract.signature import (
    ATTENTION_MASK,
    ENCODER_STATES,
    INPUT_IDS,
    INPUTS_EMBEDS,
    LAST_HIDDEN_STATE,
    LOGITS,
    PAST_LENGTH,
    POSITION_IDS,
)
from exportkit.contract.spec import DecoderSpec
from exportkit.contract.state import Slot

Tensor = torch.Tensor


@dataclass(frozen=True)
class Feed:
    tokens: Tensor  # ids [B, S], or embeddings [B, S, H]
    mask: Tensor  # [B, total]
    positions: Tensor  # [B, S]
    by_token: Mapping[str, Tensor] = field(default_factory=dict)  # further inputs, each [B, S, ...]
    context: Mapping[str, Tensor] = field(default_factory=dict)  # an encoder's results, for cross-attention

    @classmethod
    def of(cls, tokens: Tensor, mask: Tensor) -> Feed:
        """With the positions that generate() would give: padding does not count."""
        return cls(tokens, mask, (mask.cumsum(1) - 1).masked_fill(mask == 0, 0)[:, mask.shape[1] - tokens.shape[1] :])

    @property
    def past(self) -> int:
        return self.mask.shape[1] - self.tokens.shape[1]

    @property
    def kept(self) -> Tensor:
        """Which of the new tokens are no padding."""
        return self.mask[:, self.past :] != 0

    def passes(self, switch: int | None) -> bool:
        """Whether a RoPE switch lies behind the last token. Some models count positions, and some count padding too."""
        return switch is not None and max(self.mask.shape[1], int(self.positions.max()) + 1) > switch

    def part(self, start: int, end: int) -> Feed:
        """Some of the new tokens, to be run after those before them."""
        tokens, mask, positions = (
            self.tokens[:, start:end],
            self.mask[:, : self.past + end],
            self.positions[:, start:end],
        )
        by_token = {name: each[:, start:end] for name, each in self.by_token.items()}
        return Feed(tokens, mask, positions, by_token, self.context)


@dataclass(frozen=True)
class Memory:
    """A runner's cache: as flat tensors that any runner can take, and in the runner's own form if it has one."""

    state: Mapping[str, Tensor]
    native: Any = None

    def reordered(self, rows: Tensor) -> Memory:
        both = (dict(self.state), self.native)
        return Memory(*rebuilt(both, lambda _, leaf: leaf[rows] if is_state(leaf) else leaf))


@dataclass(frozen=True)
class Output:
    logits: Tensor
    memory: Memory
    hidden: Tensor | None = None
    activations: list[Tensor] = field(default_factory=list)  # inner values, from a runner that was asked for them


class Runner(Protocol):
    last_only: bool  # logits are [B, 1, vocab], for each row's last unmasked token

    def run(self, feed: Feed, past: Memory | None) -> Output:
        """One step. None is the empty past."""


def empty_state(slots: tuple[Slot, ...], batch: int) -> State:
    return {slot.key: torch.zeros(slot.layout.sized(batch, 0), dtype=getattr(torch, slot.dtype)) for slot in slots}


def token_inputs(feed: Feed, lookup: Callable[[Tensor], Tensor] | None) -> dict[str, Tensor]:
    """A decoder's inputs but for its states, by name. With a `lookup`, it takes embeddings."""
    if lookup is None:
        tokens = {INPUT_IDS: feed.tokens}
    else:
        tokens = {INPUTS_EMBEDS: lookup(feed.tokens) if feed.tokens.ndim == 2 else feed.tokens}
    return tokens | {ATTENTION_MASK: feed.mask, POSITION_IDS: feed.positions}


def static_inputs(feed: Feed, spec: DecoderSpec) -> dict[str, Tensor]:
    """What a graph with a static cache takes besides, and its mask, which has a column for each slot."""
    if not (spec.is_static and spec.max_length):
        return {}
    mask = torch.nn.functional.pad(feed.mask, (0, spec.max_length - feed.mask.shape[1]))
    return {ATTENTION_MASK: mask, PAST_LENGTH: torch.tensor([feed.past])}


def extra_inputs(feed: Feed, spec: DecoderSpec) -> dict[str, Tensor]:
    """What a whole model's decoder takes besides, and its positions if a token has several."""
    given, (batch, length) = {INPUT_IDS: feed.tokens, **feed.by_token, **feed.context}, feed.positions.shape
    inputs, sizes = {}, {BATCH: batch, SEQUENCE: length}
    for port in spec.extra_inputs:
        if port.name == ENCODER_STATES:
            inputs[port.name] = given[port.name] if feed.context else stand_in_context(batch, int(port.axes[2]))
            sizes[ENCODED] = inputs[port.name].shape[1]
        elif port.name in given:
            inputs[port.name] = given[port.name]
        else:
            inputs[port.name] = torch.full(port.shape(sizes), port.fill or 0, dtype=getattr(torch, port.dtype))
    if spec.position_axes:
        by_axis = given.get(POSITION_IDS, feed.positions[..., None])
        inputs[POSITION_IDS] = by_axis.permute(2, 0, 1).expand(spec.position_axes, -1, -1)
    return inputs


def as_output(slots: tuple[Slot, ...], results: dict[str, Tensor]) -> Output:
    """From a decoder's results by name. Any that no signature has are activations."""
    others = dict(results)
    memory = Memory({slot.key: others.pop(slot.present) for slot in slots})
    return Output(others.pop(LOGITS), memory, others.pop(LAST_HIDDEN_STATE, None), list(others.values()))
