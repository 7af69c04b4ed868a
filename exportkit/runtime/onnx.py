"""Runs our own ONNX graphs, on plain tensors or in buffers that serve as both past and present."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from exportkit.cache.layout import State
from exportkit.manifest import Manifest
from exportkit.runtime.runner import Feed, Memory, Output, Tensor, empty_state


class OnnxRunner:
    def __init__(self, session: Any, manifest: Manifest, lookup: Any = None) -> None:
        self._session, self._lookup, self._slots = session, lookup, manifest.spec.slots
        self._names = [output.name for output in session.get_outputs()]
        by_token = ("logits", "last_hidden_state")
        self._widths = {output.name: output.shape[2] for output in session.get_outputs() if output.name in by_token}
        self._fixed = [slot for slot in self._slots if not slot.axis]
        self._first = "inputs_embeds" if manifest.options.inputs_embeds else "input_ids"
        self._by_row = manifest.options.target == "web" and "attention" in manifest.graph.fusions
        self.last_only = manifest.options.logits == "last"

    def lookup(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self._lookup.run(None, {"input_ids": ids.contiguous().numpy()})[0])

    def _token_inputs(self, feed: Feed) -> dict[str, np.ndarray]:
        tokens = self.lookup(feed.tokens) if self._lookup and feed.tokens.ndim == 2 else feed.tokens
        inputs = {self._first: tokens, "attention_mask": feed.mask, "position_ids": feed.positions}
        return {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}

    def needs_rows_apart(self, feed: Feed) -> bool:
        """The web target's one limit: several new tokens onto a past, at a batch above 1."""
        return self._by_row and feed.past > 0 and min(feed.positions.shape) > 1

    def run(self, feed: Feed, past: Memory | None) -> Output:
        state = past.state if past else empty_state(self._slots, len(feed.tokens))
        inputs = self._token_inputs(feed)
        inputs |= {slot.past: np.ascontiguousarray(state[slot.key].numpy(), slot.dtype) for slot in self._slots}
        if self.needs_rows_apart(feed):
            rows = [{name: each[row : row + 1] for name, each in inputs.items()} for row in range(len(feed.tokens))]
            columns = zip(*(self._session.run(None, row) for row in rows), strict=True)
            arrays = [np.concatenate([np.atleast_1d(part) for part in parts]) for parts in columns]
        else:
            arrays = self._session.run(None, inputs)
        found = {name: torch.from_numpy(np.asarray(array)) for name, array in zip(self._names, arrays, strict=True)}
        memory = Memory({slot.key: found.pop(slot.present) for slot in self._slots})
        return Output(found.pop("logits"), memory, found.pop("last_hidden_state", None), list(found.values()))

    def bind(self, buffers: State) -> Any:
        """A binding in which each growing state's buffer is both its past and its present."""
        binding = self._session.io_binding()
        for slot in self._slots:
            if slot.axis:
                buffer = buffers[slot.key]
                place = ("cpu", 0, np.dtype(slot.dtype).type, tuple(buffer.shape), buffer.data_ptr())
                binding.bind_input(slot.past, *place)
                binding.bind_output(slot.present, *place)
        return binding

    def run_in_place(self, feed: Feed, buffers: State, binding: Any) -> Output:
        """One step that appends to the buffers. Its memory holds them, and the new fixed-size states."""
        inputs = self._token_inputs(feed)
        fixed = self._fixed
        inputs |= {slot.past: buffers[slot.key].contiguous().numpy() for slot in fixed}
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        batch, length = feed.positions.shape
        outputs = {slot.present: np.empty(buffers[slot.key].shape, slot.dtype) for slot in fixed}
        for name, width in self._widths.items():
            outputs[name] = np.empty((batch, 1 if self.last_only and name == "logits" else length, width), np.float32)
        for name, array in outputs.items():
            binding.bind_output(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        self._session.run_with_iobinding(binding)
        found = {name: torch.from_numpy(array) for name, array in outputs.items()}
        state = buffers | {slot.key: found[slot.present] for slot in fixed}
        return Output(found["logits"], Memory(state), found.get("last_hidden_state"))
