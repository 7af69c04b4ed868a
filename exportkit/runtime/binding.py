"""Bound buffers, for a cache that holds torch's tensors."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from exportkit.contract.signature import ENCODER_STATES, LAST_HIDDEN_STATE, LOGITS
from exportkit.contract.state import Slot
from exportkit.runtime.buffers import BoundBuffers
from exportkit.runtime.onnx import OnnxRunner
from exportkit.runtime.runner import Feed, Memory, Output, Tensor


class Binding:
    def __init__(self, runner: OnnxRunner, buffers: Mapping[str, Tensor]) -> None:
        self._buffers = {slot.key: buffers[slot.key] for slot in runner.spec.growing}
        arrays = {key: buffer.numpy() for key, buffer in self._buffers.items()}
        self._bound = BoundBuffers(runner.session, runner.spec, runner.last_only, arrays)
        self.runner, self.capacity = runner, self._bound.capacity
        self._kept: dict[str, Tensor] = {}  # the read-only states that are bound as both past and present

    def _bind_read_only(self, slot: Slot, held: Tensor, length: int) -> Tensor:
        """The first step writes it into a new tensor. Later ones have that as their past and their present."""
        if self._kept.get(slot.key) is held:
            return held
        self._kept.pop(slot.key, None)
        past = held.contiguous()
        present = past if past.numel() else past.new_empty(len(past), *(size or length for size in slot.shape))
        self._bound.bind_input(slot.past, past.numpy())
        self._bound.bind_output(slot.present, present.numpy())
        if present is past:
            self._kept[slot.key] = present
        return present

    def run(self, feed: Feed, past: Mapping[str, Tensor]) -> Output:
        inputs, state, (batch, length) = self.runner.token_arrays(feed), dict(self._buffers), feed.positions.shape
        for slot in self.runner.spec.read_only:
            state[slot.key] = self._bind_read_only(slot, past[slot.key], inputs[ENCODER_STATES].shape[1])
        fixed = {slot.key: past[slot.key].contiguous().numpy() for slot in self._bound.fixed}
        results, present = self._bound.run(inputs, fixed, batch, length, feed.mask.shape[1])
        for key, array in present.items():
            state[key] = torch.from_numpy(array)
        hidden = torch.from_numpy(results[LAST_HIDDEN_STATE]) if LAST_HIDDEN_STATE in results else None
        return Output(torch.from_numpy(results[LOGITS]), Memory(state), hidden)
