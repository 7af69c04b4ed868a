"""Runs our own ONNX graphs on plain tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from exportkit.contract.manifest import Manifest
from exportkit.runtime.runner import Feed, Memory, Output, Tensor, empty_state


class OnnxRunner:
    def __init__(self, session: Any, manifest: Manifest, lookup: Any = None) -> None:
        self.session, self._lookup, self.slots = session, lookup, manifest.spec.slots
        self._names = [output.name for output in session.get_outputs()]
        self._first = "inputs_embeds" if manifest.options.inputs_embeds else "input_ids"
        self._by_row = manifest.options.target == "web" and "attention" in manifest.graph.fusions
        self.last_only = manifest.options.logits == "last"

    def lookup(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self._lookup.run(None, {"input_ids": ids.contiguous().numpy()})[0])

    def token_inputs(self, feed: Feed) -> dict[str, np.ndarray]:
        tokens = self.lookup(feed.tokens) if self._lookup and feed.tokens.ndim == 2 else feed.tokens
        inputs = {self._first: tokens, "attention_mask": feed.mask, "position_ids": feed.positions}
        return {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}

    def needs_rows_apart(self, feed: Feed) -> bool:
        """The web target's one limit: several new tokens onto a past, at a batch above 1."""
        return self._by_row and feed.past > 0 and min(feed.positions.shape) > 1

    def run(self, feed: Feed, past: Memory | None) -> Output:
        state = past.state if past else empty_state(self.slots, len(feed.tokens))
        inputs = self.token_inputs(feed)
        inputs |= {slot.past: np.ascontiguousarray(state[slot.key].numpy(), slot.dtype) for slot in self.slots}
        if self.needs_rows_apart(feed):
            rows = [{name: each[row : row + 1] for name, each in inputs.items()} for row in range(len(feed.tokens))]
            columns = zip(*(self.session.run(None, row) for row in rows), strict=True)
            arrays = [np.concatenate([np.atleast_1d(part) for part in parts]) for parts in columns]
        else:
            arrays = self.session.run(None, inputs)
        found = {name: torch.from_numpy(np.asarray(array)) for name, array in zip(self._names, arrays, strict=True)}
        memory = Memory({slot.key: found.pop(slot.present) for slot in self.slots})
        return Output(found.pop("logits"), memory, found.pop("last_hidden_state", None), list(found.values()))
