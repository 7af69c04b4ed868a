"""Steps of an ONNX graph in which each growing state's buffer is both its past and its present. No torch is needed."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from onnxruntime import InferenceSession

from exportkit.contract.signature import LAST_HIDDEN_STATE, LOGITS
from exportkit.contract.spec import DecoderSpec

Arrays = dict[str, np.ndarray]

_BY_TOKEN = (LOGITS, LAST_HIDDEN_STATE)
_HEADROOM = 256  # tokens


def room_for(tokens: int) -> int:
    """The length of a new buffer, so that it seldom has to move."""
    return tokens + max(_HEADROOM, tokens // 4)


class BoundBuffers:
    """Appends to the growing states of `buffers`. Those of a fixed size are made anew at each step."""

    def __init__(self, session: InferenceSession, spec: DecoderSpec, last_only: bool, buffers: Arrays) -> None:
        self._session, self._io, self._last_only, self._buffers = session, session.io_binding(), last_only, buffers
        unbounded = (slot for slot in spec.growing if not slot.capacity)
        lengths = (buffers[slot.key].shape[slot.layout.sequence_axis or 0] for slot in unbounded)
        self.capacity = min(lengths, default=math.inf)  # the tokens that these buffers have room for
        others = {slot.key for slot in (*spec.growing, *spec.read_only)}
        self.fixed = [slot for slot in spec.slots if slot.key not in others]
        self._widths = {each.name: each.shape[2] for each in session.get_outputs() if each.name in _BY_TOKEN}
        self._decoded: Arrays = {}  # the outputs of one-token steps, which stay bound
        for slot in spec.growing:
            buffer = buffers[slot.key]
            self._io.bind_input(slot.past, "cpu", 0, buffer.dtype.type, buffer.shape, buffer.ctypes.data)
            self.bind_output(slot.present, buffer)

    def bind_input(self, name: str, array: np.ndarray) -> None:
        self._io.bind_cpu_input(name, array)

    def bind_output(self, name: str, array: np.ndarray) -> np.ndarray:
        self._io.bind_output(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        return array

    def _token_outputs(self, batch: int, length: int) -> Arrays:
        arrays = {}
        for name, width in self._widths.items():
            shape = (batch, 1 if self._last_only and name == LOGITS else length, width)
            arrays[name] = self.bind_output(name, np.empty(shape, np.float32))
        return arrays

    def run(
        self, inputs: Arrays, past: Mapping[str, np.ndarray], batch: int, length: int, total: int
    ) -> tuple[Arrays, Arrays]:
        """The outputs for the new tokens by name, and the fixed states that follow those in `past`, by key."""
        for name, array in inputs.items():
            self._io.bind_cpu_input(name, array)
        present = {}
        for slot in self.fixed:
            self._io.bind_cpu_input(slot.past, past[slot.key])
            empty = np.empty(slot.layout.sized(batch, total), past[slot.key].dtype)
            present[slot.key] = self.bind_output(slot.present, empty)
        arrays, self._decoded = self._decoded, {}  # forgotten first, in case the rebinding is interrupted
        if length > 1 or not arrays:
            arrays = self._token_outputs(batch, length)
        self._decoded = arrays if length == 1 else {}
        self._session.run_with_iobinding(self._io)
        return {name: array.copy() if length == 1 else array for name, array in arrays.items()}, present
