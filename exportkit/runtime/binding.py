"""Steps of an ONNX graph in which each growing state's buffer is both its past and its present."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import torch

from exportkit.contract.signature import ENCODER_STATES, LAST_HIDDEN_STATE, LOGITS
from exportkit.contract.state import Slot
from exportkit.runtime.onnx import OnnxRunner
from exportkit.runtime.runner import Feed, Memory, Output, Tensor

_BY_TOKEN = (LOGITS, LAST_HIDDEN_STATE)


class Binding:
    """Appends to the growing states of `buffers`. Those of a fixed size are made anew at each step."""

    def __init__(self, runner: OnnxRunner, buffers: Mapping[str, Tensor]) -> None:
        self.runner, self._io = runner, runner.session.io_binding()
        self._buffers = {slot.key: buffers[slot.key] for slot in runner.spec.growing}
        unbounded = (slot for slot in runner.spec.growing if not slot.capacity)
        lengths = (buffers[slot.key].shape[slot.layout.sequence_axis or 0] for slot in unbounded)
        self.capacity = min(lengths, default=math.inf)  # the tokens that these buffers have room for
        self._read_only = runner.spec.read_only
        self._fixed = [
            slot for slot in runner.spec.slots if slot.key not in self._buffers and slot not in self._read_only
        ]
        self._kept: dict[str, Tensor] = {}  # the read-only states that are bound as both past and present
        self._widths = {each.name: each.shape[2] for each in runner.session.get_outputs() if each.name in _BY_TOKEN}
        self._decoded: dict[str, np.ndarray] = {}  # the outputs of one-token steps, which stay bound
        for slot in runner.spec.growing:
            buffer = buffers[slot.key].numpy()
            self._io.bind_input(slot.past, "cpu", 0, buffer.dtype.type, buffer.shape, buffer.ctypes.data)
            self._bind_output(slot.present, buffer)

    def _bind_output(self, name: str, array: np.ndarray) -> np.ndarray:
        self._io.bind_output(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        return array

    def _token_outputs(self, batch: int, length: int) -> dict[str, np.ndarray]:
        arrays = {}
        for name, width in self._widths.items():
            shape = (batch, 1 if self.runner.last_only and name == LOGITS else length, width)
            arrays[name] = self._bind_output(name, np.empty(shape, np.float32))
        return arrays

    def _bind_read_only(self, slot: Slot, held: Tensor, length: int) -> Tensor:
        """The first step writes it into a new tensor. Later ones have that as their past and their present."""
        if self._kept.get(slot.key) is held:
            return held
        self._kept.pop(slot.key, None)
        past = held.contiguous()
        present = past if past.numel() else past.new_empty(len(past), *(size or length for size in slot.shape))
        self._io.bind_cpu_input(slot.past, past.numpy())
        self._bind_output(slot.present, present.numpy())
        if present is past:
            self._kept[slot.key] = present
        return present

    def run(self, feed: Feed, past: Mapping[str, Tensor]) -> Output:
        batch, length = feed.positions.shape
        inputs = self.runner.token_arrays(feed)
        for name, array in inputs.items():
            self._io.bind_cpu_input(name, array)
        state = dict(self._buffers)
        for slot in self._read_only:
            state[slot.key] = self._bind_read_only(slot, past[slot.key], inputs[ENCODER_STATES].shape[1])
        for slot in self._fixed:
            self._io.bind_cpu_input(slot.past, fixed := past[slot.key].contiguous().numpy())
            present = np.empty(slot.layout.sized(batch, feed.mask.shape[1]), fixed.dtype)
            state[slot.key] = torch.from_numpy(self._bind_output(slot.present, present))
        arrays, self._decoded = self._decoded, {}  # forgotten first, in case the rebinding is interrupted
        if length > 1 or not arrays:
            arrays = self._token_outputs(batch, length)
        self._decoded = arrays if length == 1 else {}
        self.runner.session.run_with_iobinding(self._io)
        results = {name: torch.from_numpy(array.copy() if length == 1 else array) for name, array in arrays.items()}
        return Output(results[LOGITS], Memory(state), results.get(LAST_HIDDEN_STATE))
