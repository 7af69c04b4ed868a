"""The stages of an export, in order. The build runs them, blame tries them one by one, and the zoo shares a trace."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from exportkit import progress, targets
from exportkit.contract.options import GraphOptions
from exportkit.contract.report import Report
from exportkit.errors import ParityError
from exportkit.loading.source import Source
from exportkit.loading.weights import Skeleton
from exportkit.loading.zeros import QuickProducts
from exportkit.lowering.passes.order import run_passes, structure_passes
from exportkit.lowering.tensors import weight_of
from exportkit.lowering.translate import translate
from exportkit.parity.compare import TOLERANCE
from exportkit.pipeline.products import Job, Lowered, Probed, Product, Traced
from exportkit.pipeline.rounding import Measure, calibration_inputs, quality_measure
from exportkit.precision.carrier import Carrier
from exportkit.precision.half import choose_half, measure_ranges
from exportkit.precision.quantizer import Quantizer
from exportkit.tasks.heads import HeadSource
from exportkit.tasks.probe import probe
from exportkit.tasks.trials import require_embeddings_suffice, with_loss_tried, with_padding_tried
from exportkit.tasks.whole import WholeSource
from exportkit.tracing.encoder import trace_encoder
from exportkit.tracing.heads import trace_head
from exportkit.tracing.program import trace_for_onnx, trace_in_full

Given = TypeVar("Given", bound=Source | Product)
Made = TypeVar("Made", bound=Product)

_MARGIN = 0.9  # each attempt at a KL budget aims this far below it


@dataclass(frozen=True)
class Stage(Generic[Given, Made]):
    name: str  # as a report gives it
    run: Callable[[Job, Given], Made]
    applies: Callable[[GraphOptions], bool] = lambda options: True
    # The options of an export that has no later step in it, and whose product can be run after this stage.
    alone: Callable[[GraphOptions], GraphOptions] = lambda options: options


def _probe(job: Job, source: Source) -> Probed:
    progress.step("Probing the model")
    skeleton = source.skeleton() if job.options.format == "onnx" else Skeleton(source.merged())
    if isinstance(source, HeadSource):
        part: Any = skeleton.model
        probed = source.probe(part)
        return Probed(skeleton, probed, source.encoder(part, probed.spec))
    if isinstance(source, WholeSource):
        decoder: Any = skeleton.model
        return Probed(skeleton, with_padding_tried(decoder, source.probe(decoder)), source.encoder(decoder))
    with QuickProducts(skeleton.placeholders) if skeleton.placeholders else nullcontext():
        probed = with_loss_tried(skeleton.model, with_padding_tried(skeleton.model, probe(skeleton.model)))
    if job.options.inputs_embeds:
        require_embeddings_suffice(skeleton.model, probed)
    return Probed(skeleton, probed)


def _trace(job: Job, probed: Probed) -> Traced:
    progress.step("Tracing")
    if probed.encoder and not job.options.generates:
        return Traced(probed.skeleton, trace_head(probed.encoder, probed.probe.spec))
    trace = trace_for_onnx if job.options.format == "onnx" else trace_in_full
    encoder = trace_encoder(probed.encoder, probed.probe.spec) if probed.encoder else None
    return Traced(probed.skeleton, trace(probed.skeleton.model, probed.probe, job.options), encoder)


def _lower_for_target(job: Job, lowered: Lowered) -> Lowered:
    for graph in lowered.graphs:
        run_passes(graph, structure_passes(job.options.runs_on))
    return lowered


def _translate(job: Job, traced: Traced) -> Lowered:
    """For a target without kernels, this is all the lowering that there is."""
    progress.step("Lowering to ONNX")
    graph = translate(traced.trace, traced.skeleton, job.options)
    encoder = translate(traced.encoder, traced.skeleton, job.options) if traced.encoder else None
    lowered = Lowered(traced, graph, set(), encoder)
    lowered.used = {weight_of(value) for each in lowered.graphs for value in each.weights()}
    return _lower_for_target(job, lowered) if job.options.runs_on.is_standard else lowered


def _halve(job: Job, lowered: Lowered) -> Lowered:
    lowered.respell()
    ranges = measure_ranges(lowered.traced.skeleton, calibration_inputs(job, lowered))
    halve = choose_half(lowered.graphs, ranges)
    lowered.store(job, [*lowered.carry(job), halve])
    return lowered


def _quantize(job: Job, lowered: Lowered) -> Lowered:
    lowered.respell()
    with tempfile.TemporaryDirectory(dir=job.folder.parent) as scratch:
        inputs = cache(partial(calibration_inputs, job, lowered))
        carrier = Carrier(lowered.graphs, lowered.traced.skeleton, job.source)
        quantizer = Quantizer(lowered.graphs, lowered.traced.skeleton, inputs, Path(scratch), carrier)
        lowered.store(job, quantizer.apply_to(lowered.graphs))
        if job.options.max_kl is None:
            return lowered
        return _within_budget(job, lowered, quantizer, quality_measure(job, lowered), job.options.max_kl)


def _within_budget(job: Job, lowered: Lowered, quantizer: Quantizer, measure: Measure, budget: float) -> Lowered:
    """Give matrices more bits, and write the graphs anew, until the KL is low enough."""
    while True:
        quality, allocation = measure(lowered), str(quantizer.allocation)
        progress.step(f"KL {quality.kl:.4g} with {allocation}")
        if quality.kl <= budget:
            return lowered
        if not quantizer.allocation.lower_kl(_MARGIN * budget / quality.kl):
            raise ParityError(
                f"The KL is still {quality.kl:.3g} with {allocation}, over the budget of {budget}. "
                "Nothing was published. Raise --max-kl, or drop --quantize.",
                Report("", job.source.name, *TOLERANCE["fp32"], quality=quality, max_kl=budget),
            )
        lowered = FUSED.run(job, STANDARD.run(job, lowered.traced))
        lowered.respell()
        lowered.store(job, quantizer.apply_to(lowered.graphs))


def _in_fp32(options: GraphOptions) -> GraphOptions:
    return replace(options, dtype="fp32", quantize=None, max_kl=None, variant=None)


def _in_torch(options: GraphOptions) -> GraphOptions:
    return replace(_in_fp32(options), format="pt2", target=targets.DEFAULT)


def _in_standard_onnx(options: GraphOptions) -> GraphOptions:
    return replace(_in_fp32(options), target=targets.STANDARD)


def _is_onnx(options: GraphOptions) -> bool:
    return options.format == "onnx"


PATCHED = Stage("patched eager", _probe, alone=_in_torch)
TRACED = Stage("traced program", _trace, alone=_in_torch)
STANDARD = Stage("standard ONNX", _translate, _is_onnx, _in_standard_onnx)
FUSED = Stage(
    "fused ONNX", _lower_for_target, lambda options: _is_onnx(options) and not options.runs_on.is_standard, _in_fp32
)
HALF = Stage("fp16", _halve, lambda options: options.dtype == "fp16" and not options.quantize)
QUANTIZED = Stage("quantized", _quantize, lambda options: options.quantize is not None)

AnyStage = Stage[Any, Any]
STAGES: tuple[AnyStage, ...] = (PATCHED, TRACED, STANDARD, FUSED, HALF, QUANTIZED)


def stages_for(options: GraphOptions) -> list[AnyStage]:
    return [stage for stage in STAGES if stage.applies(options)]


def run_stages(job: Job, until: AnyStage | None = None, traced: Traced | None = None) -> Product:
    """The product of the last stage, or of `until`. With `traced`, the stages up to that one are done."""
    stages = stages_for(job.options)
    first = stages.index(TRACED) + 1 if traced else 0
    last = stages.index(until) + 1 if until else len(stages)
    product: Any = traced or job.source
    for stage in stages[first:last]:
        product = stage.run(job, product)
    return product
