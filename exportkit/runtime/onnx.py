"""Runs our own ONNX graphs on plain tensors."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from onnxruntime import InferenceSession

from exportkit.contract.manifest import Manifest
from exportkit.contract.report import CPU
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, LAST_HIDDEN_STATE, LOGITS, POSITION_IDS
from exportkit.errors import InputError
from exportkit.runtime.bounded import run_bounded
from exportkit.runtime.device import DeviceSession, Held
from exportkit.runtime.held import DeviceState
from exportkit.runtime.packed import run_packed
from exportkit.runtime.runner import (
    Feed,
    Memory,
    Output,
    Tensor,
    as_output,
    empty_state,
    extra_inputs,
    static_inputs,
    token_inputs,
)
from exportkit.targets import group_query_attention as gqa


def _embeddings(embedder: InferenceSession, ids: Tensor) -> Tensor:
    return torch.from_numpy(embedder.run(None, {INPUT_IDS: ids.contiguous().numpy()})[0])


def _row(name: str, array: np.ndarray, row: int) -> np.ndarray:
    return np.ascontiguousarray(array[..., row : row + 1, :]) if name == POSITION_IDS else array[row : row + 1]


def _require_counted(mask: Tensor, positions: Tensor) -> None:
    total = mask.shape[1]
    if not (mask.all() and positions.eq(torch.arange(total - positions.shape[1], total)).all()):
        raise InputError(
            "This decoder counts its own tokens, as transformers.js needs, so it takes no padding in its prompt and no "
            "other positions. Pass rows of one length, or export with another --target."
        )


class OnnxRunner:
    def __init__(self, session: InferenceSession, manifest: Manifest, embedder: InferenceSession | None) -> None:
        self.session, self.embedder, self.spec = session, embedder, manifest.spec
        self.lookup = partial(_embeddings, embedder) if embedder else None
        self.last_only = manifest.options.logits == "last"
        self._names = [output.name for output in session.get_outputs()]
        self.is_cpu = session.get_providers() == [CPU]
        self.device = DeviceSession(session, {slot.present for slot in self.spec.slots})
        self.packs_rows = manifest.graph.packs_rows
        self._by_row = manifest.options.runs_on.appends_by_row and gqa.FUSION in manifest.graph.fusions

    def token_arrays(self, feed: Feed) -> dict[str, np.ndarray]:
        inputs = token_inputs(feed, self.lookup) | (extra_inputs(feed, self.spec) if self.spec.encoder else {})
        inputs |= static_inputs(feed, self.spec)
        if self.spec.counts_tokens:
            _require_counted(inputs.pop(ATTENTION_MASK), inputs.pop(POSITION_IDS))
        return {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}

    def needs_rows_apart(self, feed: Feed) -> bool:
        """Some targets' attention can't take several new tokens onto a past, at a batch above 1."""
        return self._by_row and feed.past > 0 and min(feed.positions.shape) > 1

    def _state_arrays(self, state: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        return {slot.past: np.ascontiguousarray(state[slot.key].numpy(), slot.dtype) for slot in self.spec.slots}

    def _run_on_device(self, feed: Feed, state: Mapping[str, Tensor]) -> Output:
        past: Mapping[str, Held]
        if isinstance(state, DeviceState) and state.session is self.device:
            past = {slot.past: state.on_device[slot.key] for slot in self.spec.slots}
        else:
            past = self._state_arrays(state)
        results = self.device.run({**self.token_arrays(feed), **past})
        present = {slot.key: results.pop(slot.present) for slot in self.spec.slots}
        others = {name: torch.from_numpy(np.asarray(array)) for name, array in results.items()}
        memory = Memory(DeviceState(self.device, present, *feed.mask.shape))
        return Output(others.pop(LOGITS), memory, others.pop(LAST_HIDDEN_STATE, None), list(others.values()))

    def run(self, feed: Feed, past: Memory | None) -> Output:
        if self.packs_rows:
            return run_packed(self.run_graph, feed, past)
        return run_bounded(self.run_graph, self.spec, feed, past)

    def run_graph(self, feed: Feed, past: Memory | None) -> Output:
        """With the states in the graph's own layout."""
        state = past.state if past else empty_state(self.spec.slots, len(feed.tokens))
        if self.device.holds_states and not self.needs_rows_apart(feed):
            return self._run_on_device(feed, state)
        inputs = self.token_arrays(feed) | self._state_arrays(state)
        if self.needs_rows_apart(feed):
            rows = [{name: _row(name, each, row) for name, each in inputs.items()} for row in range(len(feed.tokens))]
            columns = zip(*(self.session.run(None, row) for row in rows), strict=True)
            arrays = [np.concatenate([np.atleast_1d(part) for part in parts]) for parts in columns]
        else:
            arrays = self.session.run(None, inputs)
        tensors = (torch.from_numpy(np.asarray(array)) for array in arrays)
        return as_output(self.spec.slots, dict(zip(self._names, tensors, strict=True)))
