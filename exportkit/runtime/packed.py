"""The cache of a graph that keeps each row's real tokens from slot 0 on, and none of its padding.

Everything else sees the standard layout, with an entry for each column of the mask. Without padding the two are alike.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from exportkit.cache.walk import State
from exportkit.contract.manifest import GraphFacts
from exportkit.errors import InputError
from exportkit.runtime.held import HeldState
from exportkit.runtime.runner import Feed, Memory, Output, Tensor


def _picked(state: Mapping[str, Tensor], slots: Tensor, kept: Tensor) -> State:
    """Each row's entries at these slots, and zeros where it keeps none: a kernel leaves anything there."""
    index, dropped = slots[:, None, :, None], ~kept[:, None, :, None]
    return {key: each.gather(2, index.expand_as(each)).masked_fill_(dropped, 0) for key, each in state.items()}


class PackedState(HeldState):
    def __init__(self, packed: Mapping[str, Tensor], real: Tensor) -> None:
        super().__init__(*real.shape)
        self.packed, self.real = packed, real

    def read(self) -> State:
        return _picked(self.packed, (self.real.cumsum(1) - 1).clamp(min=0), self.real)


def packed(state: Mapping[str, Tensor], real: Tensor) -> Mapping[str, Tensor]:
    if isinstance(state, PackedState) and state.real.equal(real):
        return state.packed
    if real.all():
        return state
    columns = (~real).long().argsort(dim=1, stable=True)
    return _picked(state, columns, real.gather(1, columns))


def run_packed(run: Callable[[Feed, Memory | None], Output], feed: Feed, past: Memory | None) -> Output:
    """One step of `run`, which takes and returns packed states."""
    real = feed.mask != 0
    output = run(feed, past and Memory(packed(past.state, real[:, : feed.past])))
    return output if real.all() else replace(output, memory=Memory(PackedState(output.memory.state, real)))


def require_entries(feed: Feed, stored: Tensor | None) -> None:
    """`stored` says which of the cached tokens have an entry, unless all do."""
    if stored is not None and bool((feed.mask[:, : feed.past] > stored[:, : feed.past]).any()):
        raise InputError(
            "The attention_mask shows tokens that were padding in an earlier call, and this graph keeps no padding in "
            "its cache. Pass a mask that covers the cached tokens, with its zeros where they were."
        )


def window_refusal(facts: GraphFacts, feed: Feed) -> str | None:
    """Why the graph raises on this padding, if it does. A model's window counts padding, and the kernel's does not."""
    for window in facts.packed_windows:
        counts = (feed.mask != 0).cumsum(1)
        older = torch.nn.functional.pad(counts, (window, 0))[:, feed.past : counts.shape[1]]
        wrong = feed.kept & (older > 0) & (counts[:, feed.past :] - older < window)
        if wrong.any():
            return (
                f"row {int(wrong.any(1).nonzero()[0])} has padding between its tokens and has outgrown the window of "
                f"{window}, which this graph can't count across padding"
            )
    return None
