"""Runs another tool's ONNX decoder."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from onnxruntime import InferenceSession

from exportkit.contract.spec import DecoderSpec
from exportkit.contract.state import Slot, role_of
from exportkit.errors import InputError
from exportkit.parity.foreign.conventions import KEEP_INPUTS, Interface, graphs_at
from exportkit.runtime.graph_file import Declared, GraphEdit
from exportkit.runtime.runner import Feed, Memory, Output, Tensor, empty_state, token_inputs
from exportkit.runtime.session import SessionSettings, open_session


class ForeignGraphs:
    def __init__(self, path: Path) -> None:
        files = graphs_at(path)
        self.files = list(dict.fromkeys(files))
        interfaces = {file: Interface.of(file) for file in files}
        self.first, self.later = (interfaces[file] for file in files)
        ports = (*self.later.inputs.values(), *self.later.outputs.values())
        self.precision = "fp16" if any(port.dtype == np.float16 for port in ports) else "fp32"
        self.takes_embeddings = "inputs_embeds" in self.later.inputs
        self.has_hidden = all("last_hidden_state" in graph.outputs for graph in (self.first, self.later))

    def require_fit(self, spec: DecoderSpec, name: str) -> None:
        graph = self.later
        states = {key for key in graph.inputs if key[0].isdigit()}
        if not states:
            raise InputError(f"{graph.path} takes no cache, so there is none to feed round. Export it with its past.")
        problems = [f"it has no input for {slot.past}" for slot in spec.slots if slot.key not in states]
        problems += [
            f"the model has no {graph.inputs[key].name}" for key in sorted(states - {slot.key for slot in spec.slots})
        ]
        sizes = [(graph.inputs[slot.key], slot.shape) for slot in spec.growing if slot.key in states]
        for port, shape in [*sizes, (graph.outputs["logits"], (None, spec.vocab_size))]:
            fits = len(port.shape) == len(shape) + 1 and all(
                None in pair or pair[0] == pair[1] for pair in zip(port.shape[1:], shape, strict=False)
            )
            if port.shape and not fits:
                problems.append(
                    f"{port.name} has shape {list(port.shape)}, not {[None, *shape]}".replace("None", "any")
                )
        if problems:
            raise InputError(f"{graph.path} does not fit {name}: {problems[0]}. Pass the model that was exported.")

    def open(
        self,
        spec: DecoderSpec,
        settings: SessionSettings,
        *edits: GraphEdit,
        lookup: Callable[[Tensor], Tensor] | None = None,
    ) -> ForeignRunner:
        sessions = {path: open_session(path, settings, *edits) for path in self.files}
        return ForeignRunner(self, sessions, spec.slots, lookup)


def _packing(mask: Tensor) -> Tensor:
    """For each row, which token's keys a packing kernel holds in each place: the real ones first.

    A row that starts with padding is outside what such a kernel supports, and stays as it is.
    """
    return ((mask == 0) & (mask[:, :1] != 0)).long().argsort(dim=1, stable=True)


def _moved(state: Tensor, order: Tensor) -> Tensor:
    return state.gather(2, order[:, None, :, None].expand_as(state)) if state.shape[2] == order.shape[1] else state


class ForeignRunner:
    """Feeds the graph its own tensors untouched, and shows them to others in the standard layout."""

    def __init__(
        self,
        graphs: ForeignGraphs,
        sessions: dict[Path, InferenceSession],
        slots: tuple[Slot, ...],
        lookup: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self._graphs, self._sessions, self._slots, self._lookup = graphs, sessions, slots, lookup
        self.session = sessions[graphs.later.path]
        self.last_only = graphs.first.outputs["logits"].shape[1:2] == (1,)

    def _adopted(self, slot: Slot, state: Tensor, port: Declared, feed: Feed) -> Tensor:
        """A state in the standard layout, as this graph would have written it."""
        if slot.role.unread_columns and port.shape[-1]:
            return state[..., -port.shape[-1] :]
        packed = self._graphs.later.packs_rows and slot.role.is_attention
        return _moved(state, _packing(feed.mask[:, : feed.past])) if packed and feed.past else state

    def run(self, feed: Feed, past: Memory | None) -> Output:
        length = feed.tokens.shape[1]
        if past is None or length == 1 or self._graphs.later.tokens.shape[1:2] != (1,):
            return self._step(feed, past)
        outputs = []  # a decode graph that takes one token at a time
        for start in range(length):
            outputs.append(self._step(feed.part(start, start + 1), past))
            past = outputs[-1].memory
        logits = torch.cat([each.logits for each in outputs[-1 if self.last_only else 0 :]], dim=1)
        hidden = [each.hidden for each in outputs if each.hidden is not None]
        return Output(logits, past, torch.cat(hidden, dim=1) if hidden else None)

    def _step(self, feed: Feed, past: Memory | None) -> Output:
        graph = self._graphs.first if past is None else self._graphs.later
        standard = past.state if past else empty_state(self._slots, len(feed.tokens))
        given: dict[str, object] = (past and past.native) or {
            slot.key: self._adopted(slot, standard[slot.key], graph.inputs[slot.key], feed)
            for slot in self._slots
            if slot.key in graph.inputs
        }
        given = given | {"input_ids": feed.tokens} | token_inputs(feed, self._lookup)
        given |= {"cache_position": range(feed.past, feed.mask.shape[1]), "use_cache_branch": [past is not None]}
        given |= {name: np.zeros((1,) * len(graph.inputs[name].shape)) for name in KEEP_INPUTS if name in graph.inputs}
        session = self._sessions[graph.path]
        arrays = session.run(
            None, {port.name: np.asarray(given[key]).astype(port.dtype) for key, port in graph.inputs.items()}
        )
        results = {
            port.name: torch.from_numpy(np.asarray(array))
            for port, array in zip(session.get_outputs(), arrays, strict=True)
        }
        native = {key: results.pop(port.name) for key, port in graph.outputs.items()}
        logits, hidden = native.pop("logits"), native.pop("last_hidden_state", None)
        state = dict(native)
        if graph.packs_rows:
            order = _packing(feed.mask).argsort(dim=1)
            state |= {key: _moved(each, order) for key, each in native.items() if role_of(key).is_attention}
        return Output(logits, Memory(state, native), hidden, list(results.values()))
