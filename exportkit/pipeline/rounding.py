"""What rounding needs of each kind of model: inputs to calibrate on, and a measure of the result."""

from __future__ import annotations

from collections.abc import Callable

from exportkit.contract.report import Quality
from exportkit.loading.tokenizer import load_tokenizer
from exportkit.parity.quality import Expected, score
from exportkit.parity.sessions import for_checking
from exportkit.parity.whole_quality import expect_of_whole, score_whole
from exportkit.pipeline.products import Job, Lowered
from exportkit.precision.streaming import Streaming
from exportkit.runtime.whole import open_whole
from exportkit.tasks import texts, whole_batches
from exportkit.tasks.batches import Batch
from exportkit.tasks.whole import WholeSource

Measure = Callable[[Lowered], Quality]  # of graphs that are stored


def calibration_inputs(job: Job, lowered: Lowered) -> Batch:
    if isinstance(job.source, WholeSource):
        return whole_batches.calibration(job.source, lowered.graph.spec)
    return Batch.of(texts.calibration(load_tokenizer(job.folder, job.source.trust_remote_code), lowered.graph.spec))


def _of_decoder(job: Job, lowered: Lowered) -> Measure:
    tokenizer = load_tokenizer(job.folder, job.source.trust_remote_code)
    label, ids = texts.held_out(tokenizer, lowered.graph.spec, stepwise=job.options.logits == "last")
    logits = Streaming(lowered.traced.skeleton).run(Batch.of(ids))["logits"][0]
    expected = Expected(label, ids, logits.log_softmax(-1), ids.shape[1])
    return lambda stored: score(stored.runner(job), expected)


def _of_whole(job: Job, source: WholeSource, lowered: Lowered) -> Measure:
    eager = Streaming(lowered.traced.skeleton).run
    expected = expect_of_whole(eager, *whole_batches.held_out(source, lowered.graph.spec))

    def measure(stored: Lowered) -> Quality:
        manifest = job.manifest(stored.graph.spec, stored.graph.facts)
        return score_whole(open_whole(job.folder, manifest, for_checking(source.parameter_count)), expected)

    return measure


def quality_measure(job: Job, lowered: Lowered) -> Measure:
    """On the inputs that the check will measure it on."""
    return _of_whole(job, job.source, lowered) if isinstance(job.source, WholeSource) else _of_decoder(job, lowered)
