"""Run torch.export on a decoder."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from exportkit.cache.layout import State
from exportkit.errors import ExportkitError
from exportkit.flat import FlatDecoder
from exportkit.options import GraphOptions
from exportkit.patching.engine import patched
from exportkit.patching.scan import as_one_operator
from exportkit.probe import Probe
from exportkit.spec import DecoderSpec, Slot
from exportkit.tracing import markers
from exportkit.tracing.failure import explained, refuse_fixed_sizes
from exportkit.tracing.sizes import Sizes
from exportkit.tracing.twins import Twin, find_twins, standing_in

_ONE_AT_A_TIME = threading.Lock()  # torch.export keeps global state


@dataclass
class Trace:
    program: Any
    spec: DecoderSpec
    slots: tuple[Slot, ...]  # the states that the program takes: all but the twins'
    twins: dict[str, Twin] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Any]:
        names = set(self.program.graph_signature.user_inputs)
        return [node for node in self.program.graph.find_nodes(op="placeholder") if node.name in names]

    def sizes(self) -> Sizes:
        return Sizes([node.meta["val"] for node in self.inputs], self.slots)


class _ForOnnx(FlatDecoder):
    """Leaves out the twins' states, and embeds token ids itself so that the lookup shares the graph's weights."""

    def __init__(self, model: Any, found: Probe, options: GraphOptions, twins: dict[str, Twin]) -> None:
        super().__init__(model, logits=options.logits, hidden_states=options.hidden_states, _probe=found)
        self._marks_embeddings = options.inputs_embeds
        self._template_of = {own: other for twin in twins.values() for other, own in twin.cache_layers.items()}
        self._slots = tuple(slot for slot in found.spec.slots if slot.layer not in self._template_of)

    def _tokens(self, first: torch.Tensor) -> dict[str, torch.Tensor]:
        if not self._marks_embeddings:
            return {"input_ids": first}
        return {"inputs_embeds": markers.mark(self.model.get_input_embeddings()(first), markers.EMBEDDINGS, "")}

    def _all_states(self, state: State) -> State:
        state = super()._all_states(state)
        slots = self._found.spec.slots
        return {slot.key: state[f"{self._template_of.get(slot.layer, slot.layer)}.{slot.name}"] for slot in slots}


def export_program(module: torch.nn.Module, inputs: tuple[Any, ...], shapes: Any, model: torch.nn.Module) -> Any:
    with _ONE_AT_A_TIME, patched(), torch.no_grad():
        try:
            return torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)
        except ExportkitError:
            raise
        except Exception as error:
            raise explained(error, model) from error


def _traced(flat: FlatDecoder, spec: DecoderSpec, twins: dict[str, Twin]) -> Trace:
    flat.register_forward_pre_hook(lambda _, inputs: refuse_fixed_sizes(size for each in inputs for size in each.shape))
    program = export_program(flat, flat.example_inputs(), flat.dynamic_shapes(), flat.model)
    trace = Trace(program, spec, flat._slots, twins)
    trace.spec = replace(spec, max_length=trace.sizes().max_length())
    return trace


def trace_in_full(model: torch.nn.Module, found: Probe, options: GraphOptions) -> Trace:
    """A program of torch's own operators."""
    return _traced(FlatDecoder._shaped(model, options, found), found.spec, {})


def trace_for_onnx(model: torch.nn.Module, found: Probe, options: GraphOptions) -> Trace:
    """A program with each distinct layer once, and markers for the rest."""
    token = as_one_operator.set(True)
    try:
        try:
            twins = find_twins(model, found)
        except Exception as error:
            raise explained(error, model) from error
        with standing_in(model, twins):
            return _traced(_ForOnnx(model, found, options, twins), found.spec, twins)
    finally:
        as_one_operator.reset(token)
