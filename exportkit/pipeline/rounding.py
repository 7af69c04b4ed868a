"""What rounding needs of each kind of model: inputs to calibrate on, and a measure of the result."""

from __future__ import annotations

from collections.abc import Callable

from exportkit.contract.report import Quality
from exportkit.loading.tokenizer import load_tokenizer
from exportkit.parity.heads.quality import expect_head, passages, score_head
from exportkit.parity.quality import Expected, score
from exportkit.parity.sessions import for_checking
from exportkit.parity.whole_quality import expect_of_whole, score_whole
from exportkit.pipeline.continuing import continued
from exportkit.pipeline.products import Job, Lowered
from exportkit.precision.streaming import Streaming
from exportkit.runtime.encoder import EncoderRunner
from exportkit.runtime.whole import open_whole
from exportkit.tasks import texts, whole_batches
from exportkit.tasks.batches import Batch, HeadBatch
from exportkit.tasks.heads import as_inputs
from exportkit.tasks.whole import WholeSource

Measure = Callable[[Lowered], Quality]  # of graphs that are stored

_LONGEST_ROW = 1024  # tokens


def calibration_inputs(job: Job, lowered: Lowered) -> Batch:
    if isinstance(job.source, WholeSource):
        return whole_batches.calibration(job.source, lowered.graph.spec)
    spec = lowered.graph.spec
    source, tokenizer = job.source, load_tokenizer(job.folder, job.source.trust_remote_code)
    is_int4 = job.options.quantize == "int4"
    wanted = texts.wanted_tokens(source.sizes.parameters, source.sizes.width) if is_int4 else texts.CALIBRATION_TOKENS
    ids = texts.calibration(tokenizer, spec, source.own_text, wanted)
    if spec.encoder is None:
        return Batch.of(continued(source, tokenizer, spec, ids, wanted) if is_int4 and tokenizer is not None else ids)
    if spec.encoder.takes_one_row:
        ids = ids.view(1, -1)[:, : min(spec.limit or _LONGEST_ROW, _LONGEST_ROW)]
    return HeadBatch(as_inputs(spec.encoder, ids))


def _of_decoder(job: Job, lowered: Lowered) -> Measure:
    tokenizer = load_tokenizer(job.folder, job.source.trust_remote_code)
    label, ids, _ = texts.held_out(tokenizer, lowered.graph.spec, job.options.logits == "last", job.source.own_text)
    logits = Streaming(lowered.traced.skeleton).run(Batch.of(ids))["logits"][0]
    expected = Expected(label, ids, logits, ids.shape[1])
    return lambda stored: score(stored.runner(job), expected)


def _of_whole(job: Job, source: WholeSource, lowered: Lowered) -> Measure:
    eager = Streaming(lowered.traced.skeleton).run
    expected = expect_of_whole(eager, *whole_batches.held_out(source, lowered.graph.spec))

    def measure(stored: Lowered) -> Quality:
        manifest = job.manifest(stored.graph.spec, stored.graph.facts)
        return score_whole(open_whole(job.folder, manifest, for_checking(source.sizes)), expected)

    return measure


def _of_head(job: Job, lowered: Lowered) -> Measure:
    spec, eager = lowered.graph.spec.encoder, Streaming(lowered.traced.skeleton)
    assert spec is not None
    tokenizer = load_tokenizer(job.folder, job.source.trust_remote_code)
    label, ids, _ = texts.held_out(tokenizer, lowered.graph.spec, False, job.source.own_text)
    expected = expect_head(lambda call: eager.run(HeadBatch(call)), spec, label, passages(ids))

    def measure(stored: Lowered) -> Quality:
        manifest = job.manifest(stored.graph.spec, stored.graph.facts)
        runner = EncoderRunner(job.folder, manifest, for_checking(job.source.sizes))
        return score_head(runner.run, spec, expected)

    return measure


def quality_measure(job: Job, lowered: Lowered) -> Measure:
    """On the inputs that the check will measure it on."""
    if isinstance(job.source, WholeSource):
        return _of_whole(job, job.source, lowered)
    return _of_decoder(job, lowered) if job.options.generates else _of_head(job, lowered)
