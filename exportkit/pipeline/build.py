"""From a source to a whole, unchecked folder."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from exportkit import progress
from exportkit.contract.manifest import Digest, Manifest, OtherVariant
from exportkit.contract.options import TEXT_GENERATION, GraphOptions
from exportkit.errors import InputError
from exportkit.loading.source import Source
from exportkit.loading.tokenizer import digests
from exportkit.pipeline.products import Job, Probed, Traced
from exportkit.pipeline.stages import TRACED, run_stages
from exportkit.system.background import in_background
from exportkit.writing.browser import write_for_browsers
from exportkit.writing.chat_template import keep_chat_template
from exportkit.writing.configs import write_configs
from exportkit.writing.genai.config import write_genai_config
from exportkit.writing.processor import write_processor
from exportkit.writing.publish import flush
from exportkit.writing.tokenizer import write_tokenizer
from exportkit.writing.tokenizer_notes import tokenizer_notes
from exportkit.writing.tokenizer_record import record_tokenizer


def options_for(source: Source, asked: GraphOptions) -> GraphOptions:
    """With what only the model tells. Pictures and sounds enter a prompt as embeddings."""
    options = replace(asked, task=source.task)
    if not options.has_parts:
        return options
    if options.inputs_embeds and source.config.is_encoder_decoder:
        raise InputError(f"--inputs-embeds does not apply to an encoder-decoder such as {source.name}. Drop it.")
    return replace(options, inputs_embeds=not source.config.is_encoder_decoder)


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _finish(pending: list[Future[None]]) -> None:
    for each in pending:
        each.result()


def _build_graph(job: Job, traced: Traced | None, pending: list[Future[None]]) -> Manifest:
    """Its files are hashed and flushed in the background. It has their digests once all that is `pending` is done."""
    if job.options.variant:
        progress.step(f"Building the {job.options.variant} variant")
    before = _files(job.folder)
    product = run_stages(job, traced=traced)
    assert not isinstance(product, Probed)
    manifest = product.write(job)
    manifest.graph.notes[:0] = [*job.source.notes, *(guard.note for guard in manifest.spec.guards)]
    paths = {name: job.folder / name for name in _files(job.folder) if name not in before}
    pending.append(
        in_background(lambda: manifest.graph_files.update(zip(paths, map(Digest.of, paths.values()), strict=True)))
    )
    pending.append(in_background(lambda: flush(paths.values())))
    return manifest


def build(job: Job, traced: Traced | None = None, others: Sequence[GraphOptions] = ()) -> Manifest:
    """`others` are further variants, made from the same trace.

    `traced` may come from another job on the same source, whose options differ only in target and precision.
    """
    source, options, folder = job.source, job.options, job.folder
    write_processor(source.processor, folder)
    write_tokenizer(source, folder)
    keep_chat_template(source.processor, folder)
    write_configs(source, options, folder)
    if others and traced is None:
        product = run_stages(job, until=TRACED)
        assert isinstance(product, Traced)
        traced = product
    pending: list[Future[None]] = []
    manifest = _build_graph(job, traced, pending)
    for each in others:
        other = _build_graph(replace(job, options=each), traced, pending)
        manifest.other_variants.append(OtherVariant(each, other.spec, other.graph, other.graph_files))
        manifest.weights |= other.weights
    if options.task == TEXT_GENERATION:
        manifest.other_notes = write_genai_config(source, manifest, folder)
    if options.runs_on.for_browsers:
        _finish(pending)
        write_for_browsers(manifest, folder)
    manifest.other_notes += tokenizer_notes(source, manifest.spec, folder)
    manifest.tokenizer_files = {} if source.tokenizer.is_kept else digests(folder)
    if options.task == TEXT_GENERATION and options.format == "onnx":
        manifest.tokenizer_record = record_tokenizer(source.tokenizer, folder)
    _finish(pending)
    manifest.other_files = [name for name in _files(folder) if name not in manifest.files]
    manifest.write(folder)
    return manifest
