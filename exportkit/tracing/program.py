"""Run torch.export on a decoder."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

import torch
import transformers
from torch.export import ExportedProgram

from exportkit.cache.walk import State
from exportkit.contract.options import GraphOptions
from exportkit.contract.signature import Signature, decoder_signature
from exportkit.contract.spec import DecoderSpec
from exportkit.contract.state import state_key
from exportkit.errors import ExportkitError
from exportkit.patching.engine import patched
from exportkit.patching.scan import as_one_operator
from exportkit.tasks.flat import FlatDecoder, as_arguments, dynamic_axes
from exportkit.tasks.probe import Probe
from exportkit.tracing import markers
from exportkit.tracing.branches import HAS_PAST, Branch, BranchLog, Region, admit_parts, establish_guards, longest_total
from exportkit.tracing.failure import explained, refuse_fixed_sizes
from exportkit.tracing.own_code import MarkingOwnCode
from exportkit.tracing.sizes import Sizes
from exportkit.tracing.splitting import Parts, own_code_allows_parts
from exportkit.tracing.twins import Twin, find_twins, standing_in

ONE_TRACE_AT_A_TIME = threading.Lock()  # torch.export keeps global state


@dataclass
class Trace:
    program: ExportedProgram
    spec: DecoderSpec
    signature: Signature  # the program's own, which lacks the twins' states
    twins: dict[str, Twin] = field(default_factory=dict)
    branches: list[Branch] = field(default_factory=list)
    parts: Parts = Parts.NEVER

    @property
    def inputs(self) -> dict[str, torch.fx.Node]:
        names = set(self.program.graph_signature.user_inputs)
        nodes = (node for node in self.program.graph.find_nodes(op="placeholder") if node.name in names)
        return dict(zip(self.signature.input_names, nodes, strict=True))

    @property
    def outputs(self) -> dict[str, torch.fx.Node]:
        described = zip(
            self.program.graph.output_node().args[0], self.program.graph_signature.output_specs, strict=True
        )
        nodes = (node for node, spec in described if not spec.target)  # the others are writes to its inputs
        return dict(zip(self.signature.output_names, nodes, strict=True))

    def sizes(self) -> Sizes:
        nodes = self.inputs
        return Sizes({port: nodes[port.name].meta["val"] for port in self.signature.inputs})


class _ForOnnx(FlatDecoder):
    """Leaves out the twins' states, and embeds token ids itself so that the lookup shares the graph's weights."""

    def __init__(
        self, model: transformers.PreTrainedModel, probed: Probe, options: GraphOptions, twins: dict[str, Twin]
    ) -> None:
        super().__init__(model, logits=options.logits, hidden_states=options.hidden_states, _probe=probed)
        self._marks_embeddings = options.inputs_embeds
        self._template_of = {own: other for twin in twins.values() for other, own in twin.cache_layers.items()}
        slots = tuple(slot for slot in probed.spec.slots if slot.layer not in self._template_of)
        self._signature = decoder_signature(replace(probed.spec, slots=slots), self._options)

    def _tokens(self, first: torch.Tensor) -> dict[str, torch.Tensor]:
        if not self._marks_embeddings:
            return {"input_ids": first}
        return {"inputs_embeds": markers.mark(self.model.get_input_embeddings()(first), markers.EMBEDDINGS, "")}

    def _all_states(self, state: State) -> State:
        state = super()._all_states(state)
        slots = self._probe.spec.slots
        return {slot.key: state[state_key(self._template_of.get(slot.layer, slot.layer), slot.name)] for slot in slots}


def export_program(
    module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], shapes: tuple[object, ...], model: torch.nn.Module
) -> ExportedProgram:
    with ONE_TRACE_AT_A_TIME, patched(), torch.no_grad():
        try:
            return torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)
        except ExportkitError:
            raise
        except Exception as error:
            raise explained(error, model) from error


def _example(flat: FlatDecoder, region: Region) -> tuple[torch.Tensor, ...]:
    return flat.example_inputs(region.batch or 2, region.new or 3, 5 if region.past is None else region.past)


def _traced(flat: FlatDecoder, region: Region, twins: dict[str, Twin]) -> Trace:
    log, forward = BranchLog(), flat.forward
    unheard: list[Branch] = []

    def observed(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        sizes: list[Any] = [size for each in inputs for size in each.shape if isinstance(size, torch.SymInt)]
        refuse_fixed_sizes(sizes)
        log.listen(sizes[0].node.shape_env)
        with MarkingOwnCode() as own_code:
            outputs = forward(*inputs)
        if caught := log.unanswered or own_code.unanswered:
            raise caught  # the model caught it, and went on along a path that it never takes when it runs
        unheard.extend([HAS_PAST] if own_code.has_run and region.past is None else [])
        return outputs

    flat.forward = wraps(forward)(observed)  # type: ignore[assignment, method-assign]
    inputs = _example(flat, region)
    shapes = [
        {axis: dim for axis, dim in dynamic_axes(port).items() if example.shape[axis] > 1}
        for port, example in zip(flat._signature.inputs, inputs, strict=True)
    ]
    program = export_program(flat, inputs, as_arguments(flat._signature, shapes), flat.model)
    trace = Trace(program, flat._probe.spec, flat._signature, twins)
    trace.branches = log.branches(trace.sizes()) + unheard
    return trace


def _each_layer_once(model: torch.nn.Module, probed: Probe, options: GraphOptions, region: Region) -> Trace:
    token = as_one_operator.set(True)
    try:
        try:
            twins = find_twins(model, probed, _example(FlatDecoder(model, _probe=probed), region))
        except ExportkitError:
            raise
        except Exception:  # the code needs a size as a plain int: tracing each layer shows if and where that matters
            twins = {}
        with standing_in(model, twins):
            return _traced(_ForOnnx(model, probed, options, twins), region, twins)
    finally:
        as_one_operator.reset(token)


def _guarded(trace: Trace, model: torch.nn.Module, probed: Probe) -> Trace:
    """Add to the spec the sizes that the trace is right for."""
    guards = establish_guards(
        trace.branches, lambda corner: _each_layer_once(model, probed, GraphOptions(), corner).branches
    )
    trace.parts = own_code_allows_parts(trace.program, trace.sizes()) if admit_parts(guards) else Parts.NEVER
    splits = trace.parts is Parts.ALLOWED
    trace.spec = replace(trace.spec, guards=guards, max_length=longest_total(guards), splits_calls=splits)
    return trace


def trace_in_full(model: torch.nn.Module, probed: Probe, options: GraphOptions) -> Trace:
    """A program of torch's own operators."""
    return _guarded(_traced(FlatDecoder._shaped(model, options, probed), Region(), {}), model, probed)


def trace_for_onnx(model: torch.nn.Module, probed: Probe, options: GraphOptions) -> Trace:
    """A program with each distinct layer once, and markers for the rest."""
    return _guarded(_each_layer_once(model, probed, options, Region()), model, probed)
