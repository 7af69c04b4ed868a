"""Run torch.export on a decoder."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

import sympy
import torch
import transformers
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from exportkit.cache.walk import State
from exportkit.compat.tracer import without_result_cache, without_stack_traces
from exportkit.contract.options import GraphOptions
from exportkit.contract.signature import Signature, decoder_signature
from exportkit.contract.spec import DecoderSpec
from exportkit.contract.state import state_key
from exportkit.errors import ExportError, ExportkitError
from exportkit.loading.computed import is_custom
from exportkit.patching.engine import patched
from exportkit.patching.scan import as_one_operator
from exportkit.tasks.flat import FlatDecoder, as_arguments, dynamic_axes
from exportkit.tasks.part import DecoderPart
from exportkit.tasks.probe import Probe, decoder_layers
from exportkit.tracing import markers
from exportkit.tracing.bounds import require_boundable
from exportkit.tracing.branches import (
    HAS_PAST,
    Branch,
    BranchLog,
    Region,
    admit_parts,
    establish_guards,
    longest_total,
    unproved,
)
from exportkit.tracing.failure import explained, refuse_fixed_sizes
from exportkit.tracing.lock import ONE_TRACE_AT_A_TIME
from exportkit.tracing.logarithms import following_logarithms
from exportkit.tracing.own_code import MarkingOwnCode, callers, is_own_code
from exportkit.tracing.sampling import admitted_positions, require_idle_skips, take_samples
from exportkit.tracing.sizes import B, E, S, Sizes, T
from exportkit.tracing.splitting import Parts, own_code_allows_parts
from exportkit.tracing.static.program import make_static
from exportkit.tracing.twins import Twin, alike_without_cache, find_twins, standing_in
from exportkit.tracing.values import Answering, Branching, Kind, NeedsSamples

_GENERAL = Region()


@dataclass
class Trace:
    program: ExportedProgram
    spec: DecoderSpec
    signature: Signature  # the program's own, which lacks the twins' states
    twins: dict[str, Twin] = field(default_factory=dict)
    branches: list[Branch] = field(default_factory=list)
    parts: Parts = Parts.NEVER
    notes: list[str] = field(default_factory=list)
    asserted: list[Branch] = field(default_factory=list)  # on an encoder's sizes, of which no guard can speak
    is_encoder: bool = False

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


class _AsCalled(FlatDecoder):
    """Where there is no past, custom code gets no cache, as from its users. It may take another path for that."""

    def _cache(self, state: State, past: int) -> transformers.Cache | None:
        is_first = type(past) is int and past == 0
        return None if is_first and is_custom(type(self.model)) else super()._cache(state, past)


class _ForOnnx(_AsCalled):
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
        tokens = {"inputs_embeds": markers.mark(self.model.get_input_embeddings()(first), markers.EMBEDDINGS, "")}
        return tokens | {"input_ids": first} if isinstance(self.model, DecoderPart) else tokens

    def _all_states(self, state: State) -> State:
        state = super()._all_states(state)
        slots = self._probe.spec.slots
        return {slot.key: state[state_key(self._template_of.get(slot.layer, slot.layer), slot.name)] for slot in slots}


def export_program(
    module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], shapes: tuple[object, ...], model: torch.nn.Module
) -> ExportedProgram:
    with ONE_TRACE_AT_A_TIME, patched(), torch.no_grad(), without_stack_traces():
        try:
            return torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)
        except ExportkitError:
            raise
        except Exception as error:
            raise explained(error, model) from error


class _NotRecorded(Exception):
    """A layer has made a guard from arithmetic that its recording does not show, so its twins may not be twins."""


class _Tracer:
    """Traces one model: in general, and then in each region where its own code may take another path."""

    def __init__(self, model: torch.nn.Module, probed: Probe) -> None:
        self._model, self._probed = model, probed
        self._plain = _AsCalled(model, _probe=probed)
        self._layers = {id(layer) for layer in decoder_layers(model).values()}
        self._branching = Branching()
        self._reuses_layers = True

    def _example(self, flat: FlatDecoder, region: Region) -> tuple[torch.Tensor, ...]:
        return flat.example_inputs(region.batch or 2, region.new or 3, 5 if region.past is None else region.past)

    def _answering(self, inputs: tuple[torch.Tensor, ...], region: Region, padded: bool, traced: bool) -> Answering:
        ids, mask, *_ = inputs
        is_general = padded and region == Region()
        return Answering(self._branching, Kind(padded, region.past != 0), mask, ids.shape[1], traced, is_general)

    def _traced(self, flat: FlatDecoder, region: Region, padded: bool, twins: dict[str, Twin]) -> Trace:
        log, forward, example = BranchLog(), flat.forward, self._example(flat, region)
        unheard: list[Branch] = []

        def on_guard(condition: sympy.Basic) -> None:
            frames = list(callers())
            if twins and any(id(frame.f_locals.get("self")) in self._layers for frame in frames):
                raise _NotRecorded
            log.note(condition, next(filter(is_own_code, frames)), in_own_code=True)

        def observed(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            symbols: list[Any] = [size for each in inputs for size in each.shape if isinstance(size, torch.SymInt)]
            refuse_fixed_sizes(symbols)
            answering = self._answering(inputs, region, padded, traced=True)
            log.listen(symbols[0].node.shape_env, answering.settle)
            sizes = Sizes(dict(zip(flat._signature.inputs, inputs, strict=True)))
            traced = {B: len(example[1]), S: example[2].shape[-1], T: example[1].shape[1]}
            try:
                logarithms = following_logarithms(flat._own_modules, sizes, traced, on_guard)
                with logarithms, MarkingOwnCode() as own_code, answering:
                    outputs = forward(*inputs)
                if caught := log.unanswered or own_code.unanswered or answering.unanswered:
                    raise caught  # the model caught it, and went on along a path that it never takes when it runs
            except GuardOnDataDependentSymNode as error:  # torch would print the graph so far
                raise explained(error, self._model) from error
            unheard.extend([HAS_PAST] if own_code.has_run and region.past is None else [])
            return outputs

        flat.forward = wraps(forward)(observed)  # type: ignore[assignment, method-assign]
        shapes = [
            {axis: dim for axis, dim in dynamic_axes(port).items() if tensor.shape[axis] > 1}
            for port, tensor in zip(flat._signature.inputs, example, strict=True)
        ]
        program = export_program(flat, example, as_arguments(flat._signature, shapes), flat.model)
        trace = Trace(program, flat._probe.spec, flat._signature, twins)
        trace.branches = log.branches(trace.sizes()) + unheard
        about_encoder = (each for each in log.branches(trace.sizes(), {B, S, T, E}) if each.condition.has(E))
        trace.asserted = unproved(about_encoder)
        return trace

    def _twins(self, region: Region, padded: bool) -> dict[str, Twin]:
        example = self._example(self._plain, region)
        try:
            answering = self._answering(example, region, padded, traced=False)
            twins = find_twins(self._model, self._probed, example, answering)
            if twins and region.past == 0 and is_custom(type(self._model)):
                return alike_without_cache(twins, self._model, self._probed, example, answering)
            return twins
        except ExportkitError:
            raise
        except Exception:  # the code needs a size as a plain int: tracing each layer shows if and where that matters
            return {}

    def in_full(self, options: GraphOptions) -> Trace:
        return self._traced(FlatDecoder._shaped(self._model, options, self._probed), Region(), True, {})

    def each_layer_once(self, options: GraphOptions, region: Region = _GENERAL, padded: bool = True) -> Trace:
        token = as_one_operator.set(True)
        try:
            twins = self._twins(region, padded) if self._reuses_layers else {}
            with standing_in(self._model, twins), without_result_cache() if twins else nullcontext():
                return self._traced(_ForOnnx(self._model, self._probed, options, twins), region, padded, twins)
        finally:
            as_one_operator.reset(token)

    def _learning(self, trace: Callable[[], Trace]) -> Trace:
        """Trace again once it is known what a first attempt has shown to be needed."""
        while True:
            try:
                return trace()
            except ExportError as error:
                if isinstance(error.__cause__, NeedsSamples):
                    with self._sampling():
                        take_samples(self._plain, self._probed.spec.token_count, self._branching)
                elif isinstance(error.__cause__, _NotRecorded):
                    self._reuses_layers = False
                else:
                    raise

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise explained(error, self._model) from error

    def _branches(self, region: Region, padded: bool) -> list[Branch]:
        return self._learning(lambda: self.each_layer_once(GraphOptions(), region, padded)).branches

    def guarded(self, general: Callable[[], Trace]) -> Trace:
        """The general trace, with the sizes and positions that it is right for in its spec."""
        trace, spec = self._learning(general), self._probed.spec
        paddings = (True, False) if self._branching.unpadded_differs else (True,)
        guards = establish_guards(
            trace.branches + [branch for padded in paddings[1:] for branch in self._branches(Region(), padded)],
            lambda corner: [branch for padded in paddings for branch in self._branches(corner, padded)],
        )
        require_idle_skips(self._plain, spec.token_count, self._branching)
        limits = (spec.max_positions, admitted_positions(self._plain, spec.token_count, self._branching))
        trace.parts = own_code_allows_parts(trace.program, trace.sizes()) if admit_parts(guards) else Parts.NEVER
        trace.notes = self._branching.notes
        trace.spec = replace(
            trace.spec,
            guards=guards,
            max_length=longest_total(guards),
            max_positions=min(filter(None, limits), default=None),
            splits_calls=trace.parts is Parts.ALLOWED,
        )
        return trace


def _with_cache(trace: Trace, options: GraphOptions) -> Trace:
    if options.max_length:
        make_static(trace, options, options.max_length)
    return trace


def trace_in_full(model: torch.nn.Module, probed: Probe, options: GraphOptions) -> Trace:
    """A program of torch's own operators."""
    require_boundable(probed.spec, options)
    tracer = _Tracer(model, probed)
    return _with_cache(tracer.guarded(lambda: tracer.in_full(options)), options)


def trace_for_onnx(model: torch.nn.Module, probed: Probe, options: GraphOptions) -> Trace:
    """A program with each distinct layer once, and markers for the rest."""
    require_boundable(probed.spec, options)
    tracer = _Tracer(model, probed)
    return _with_cache(tracer.guarded(lambda: tracer.each_layer_once(options)), options)
