"""The states of a graph with a bounded cache: buffers of a fixed size, of which only the first entries mean anything.

Everything else sees those entries alone. A sliding layer's are then its newest tokens', as in an eager cache.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from exportkit.cache.conversion import as_held
from exportkit.cache.walk import State
from exportkit.contract.spec import DecoderSpec
from exportkit.contract.state import Bounded, Slot
from exportkit.runtime.held import HeldState
from exportkit.runtime.runner import Feed, Memory, Output, Tensor


class BoundedState(HeldState):
    def __init__(self, slots: tuple[Slot, ...], buffers: Mapping[str, Tensor], rows: int, length: int) -> None:
        super().__init__(rows, length)
        self.slots, self.buffers = slots, buffers

    def read(self) -> State:
        return {slot.key: slot.layout.filled(self.buffers[slot.key], self.length) for slot in self.slots}


def in_buffers(state: Mapping[str, Tensor], slots: tuple[Slot, ...], length: int) -> Mapping[str, Tensor]:
    """The state after `length` tokens, as the graph takes it."""
    if isinstance(state, BoundedState):
        return state.buffers
    buffers = dict(state)
    for slot in slots:
        if isinstance(slot.layout, Bounded):
            entries = as_held(state[slot.key], slot, length)
            buffers[slot.key] = entries.new_zeros(slot.layout.sized(len(entries), length))
            slot.layout.filled(buffers[slot.key], length).copy_(entries)
    return buffers


def run_bounded(
    run: Callable[[Feed, Memory | None], Output], spec: DecoderSpec, feed: Feed, past: Memory | None
) -> Output:
    """One step of `run`, which takes and returns the states in the graph's own layout."""
    if not spec.bounded:
        return run(feed, past)
    output = run(feed, past and Memory(in_buffers(past.state, spec.slots, feed.past)))
    return replace(output, memory=Memory(BoundedState(spec.slots, output.memory.state, *feed.mask.shape)))
