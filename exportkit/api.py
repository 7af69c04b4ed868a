"""The Python API. Each function validates what it can before it imports torch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exportkit import progress
from exportkit.contract.manifest import MANIFEST, Manifest, Origin
from exportkit.contract.options import (
    HEAD_TASKS,
    TEXT_GENERATION,
    Cache,
    CheckOptions,
    Dtype,
    Format,
    GraphOptions,
    Logits,
    PathLike,
    Prompt,
    Quantize,
    Task,
    Variant,
    as_path,
    as_texts,
    graphs_for,
    require_flags,
)
from exportkit.contract.report import Report
from exportkit.contract.signature import DECODER
from exportkit.errors import InputError
from exportkit.parity.prompts import as_prompts, calibration_prompts, read_prompts
from exportkit.pipeline.replay import add_replays
from exportkit.targets import DEFAULT, TargetName
from exportkit.writing.publish import publishing

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedTokenizerBase, ProcessorMixin

    from exportkit.loading.source import ModelLike, Source
    from exportkit.runtime.model import ExportedModel
    from exportkit.runtime.providers import Provider

    Providers = Sequence[Provider] | Provider | None


@dataclass(frozen=True)
class Exported:
    """What `export` wrote."""

    path: Path
    files: dict[str, int]  # sizes in bytes
    fusions: dict[str, int]
    notes: list[str]
    report: Report | None  # None with check=False
    reports: dict[str, Report] = field(default_factory=dict)  # by variant, if there are any


@contextmanager
def _opened(model: ModelLike, **how: Any) -> Iterator[Source]:
    progress.step("Loading the model")
    from exportkit.loading.source import open_source
    from exportkit.system.modes import plain_torch

    with plain_torch():
        source = open_source(model, **how)
        if source.task in HEAD_TASKS:
            from exportkit.tasks.heads import HeadSource

            source = HeadSource(source)
        elif source.task != TEXT_GENERATION:
            from exportkit.tasks.whole import WholeSource

            source = WholeSource(source)
        yield source


def _choose_files(
    source: Source,
    destination: Path,
    tokenizer: PathLike | PreTrainedTokenizerBase | None,
    generation_config: PathLike | GenerationConfig | None,
    processor: PathLike | ProcessorMixin | None,
) -> None:
    """Put the caller's tokenizer and settings in place of those that came with the model."""
    from exportkit.loading.generation import given_generation_config
    from exportkit.loading.processor import given_processor
    from exportkit.loading.tokenizer import given_tokenizer
    from exportkit.writing.kept_tokenizer import keep_saved_tokenizer

    if processor is not None:
        if source.task in (TEXT_GENERATION, *HEAD_TASKS):
            raise InputError(f"--processor does not apply to the task {source.task}. Drop it, or pass --task.")
        source.processor = given_processor(processor)
        if tokenizer is None:
            tokenizer = source.processor.tokenizer
    if tokenizer is None:
        keep_saved_tokenizer(source, destination)
    else:
        source.tokenizer = given_tokenizer(tokenizer, source.trust_remote_code)
    if generation_config is not None:
        source.generation_config = given_generation_config(generation_config, source.generation_config)


def _calibration_texts(given: PathLike | Sequence[Prompt], graphs: list[GraphOptions]) -> tuple[Prompt, ...]:
    if not any(each.rounds_weights for each in graphs):
        raise InputError("--calibration is for rounding the weights. Add --quantize or --dtype fp16, or drop it.")
    return calibration_prompts(as_path(given) if isinstance(given, str | os.PathLike) else given)


def export(
    model: ModelLike,
    output: PathLike,
    *,
    task: Task | None = None,
    format: Format = "onnx",
    target: TargetName = DEFAULT,
    dtype: Dtype | None = None,
    quantize: Quantize | None = None,
    variant: Variant | Iterable[Variant] | None = None,
    max_kl: float | None = None,
    calibration: PathLike | Sequence[Prompt] | None = None,
    logits: Logits = "all",
    inputs_embeds: bool = False,
    hidden_states: bool = False,
    cache: Cache = "dynamic",
    max_length: int | None = None,
    adapter: PathLike | None = None,
    tokenizer: PathLike | PreTrainedTokenizerBase | None = None,
    generation_config: PathLike | GenerationConfig | None = None,
    processor: PathLike | ProcessorMixin | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    check: bool = True,
    force: bool = False,
) -> Exported:
    """Export a Hub id, a folder or a live model, check it, and only then publish it as the folder `output`.

    `task` defaults to the model's own, but a multimodal model gives its text decoder. `dtype` defaults to the target's
    own: fp32, or fp16 for CUDA. `tokenizer`, `generation_config` and `processor` are shipped in place of the model's.
    `cache="window"` keeps only a sliding layer's window, and `cache="static"` has room for `max_length` tokens.
    `calibration` is a file, or texts and chats, to round the weights on. A part is held out for the KL.
    Raises InputError for bad input, ExportError if the model can't be exported, and ParityError if the check fails.
    """
    common = GraphOptions(format, target, logits=logits, inputs_embeds=inputs_embeds, hidden_states=hidden_states)
    common = replace(common, cache=cache, max_length=max_length)
    graphs = graphs_for(common if task is None else replace(common, task=task), dtype, quantize, max_kl, variant)
    require_flags(trust_remote_code=trust_remote_code, check=check, force=force)
    destination = as_path(output)
    for given in (model, adapter):
        if isinstance(given, str | os.PathLike) and as_path(given).exists():
            if as_path(given).resolve().is_relative_to(destination.resolve()):
                raise InputError(f"{destination} holds the source model. Choose another folder for the export.")
    from exportkit.runtime.session import require_onnxruntime_for

    for each in graphs:
        require_onnxruntime_for(each, check)
    how: dict[str, Any] = {"revision": revision, "adapter": adapter, "trust_remote_code": trust_remote_code}
    shipped = {"tokenizer": tokenizer, "generation_config": generation_config, "processor": processor}
    given_files = shipped | {"calibration": calibration}
    paths = {name: os.fspath(each) for name, each in given_files.items() if isinstance(each, str | os.PathLike)}
    texts = None if calibration is None else _calibration_texts(calibration, graphs)
    with publishing(destination, force) as folder, _opened(model, **how, task=task) as source:
        from exportkit.pipeline.build import build, options_for
        from exportkit.pipeline.estimate import announce, exporting
        from exportkit.pipeline.products import Job

        def label(report: Report, checked: GraphOptions) -> None:
            report.graph = str(destination)
            add_replays(report, source.origin.source, how | source.origin.arguments, checked, paths)

        _choose_files(source, destination, tokenizer, generation_config, processor)
        if texts is not None:
            from exportkit.loading.own_text import own_text

            source.own_text = own_text(texts, source.tokenizer.loaded)
        if source.sentence:
            source.sentence.write(folder)
        options, *others = (options_for(source, each) for each in graphs)
        announce(exporting(source.sizes, [options, *others], source.streams, check), folder, check, options.has_parts)
        manifest, reports = build(Job(source, options, folder), others=others), []
        if check:
            from exportkit.pipeline.check import check_and_record

            reports = check_and_record(source, folder, manifest, label)
        files = {name: (folder / name).stat().st_size for name in sorted(manifest.files) if (folder / name).exists()}
    by_variant = {report.variant: report for report in reports if report.variant}
    return Exported(destination, files, manifest.graph.fusions, manifest.notes, next(iter(reports), None), by_variant)


def check(
    path: PathLike,
    model: ModelLike | None = None,
    *,
    scenarios: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    thorough: bool = False,
    prompts: PathLike | Sequence[Prompt] | None = None,
    seed: int = 0,
    max_kl: float | None = None,
    tolerance: float | None = None,
    provider: Providers = None,
    variant: Variant | None = None,
    adapter: PathLike | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Compare an exported folder, or any tool's ONNX decoder, with the eager model. Returns the report either way.

    `path` may also be a .pt2 file traced from FlatDecoder. That can run code: check only your own.
    `model` defaults to the one that an export names. `prompts` is a file, or the texts and chats themselves.
    `max_kl` and `tolerance` are gates of your own, on the KL from eager and on each scenario's error. `provider` runs
    the graph on one of onnxruntime's execution providers.
    """
    require_flags(trust_remote_code=trust_remote_code, thorough=thorough)
    graph = as_path(path)
    if not graph.exists():
        raise InputError(f"{graph} does not exist. Pass an exported folder, an .onnx file or a .pt2 file.")
    if graph.is_dir() and not any(any(graph.glob(name)) for name in (MANIFEST, "*.onnx", "onnx/*.onnx")):
        raise InputError(
            f"{graph} holds no {MANIFEST} and no .onnx file. Pass an export; a checkpoint goes in --model."
        )
    file = as_path(prompts) if isinstance(prompts, str | os.PathLike) else None
    texts = read_prompts(file) if file else as_prompts(prompts or ())  # type: ignore[arg-type]
    only, skipped = as_texts("scenarios", scenarios), as_texts("skip", skip)
    options = CheckOptions(only, skipped, thorough, texts, seed, max_kl, tolerance)
    from exportkit.runtime.providers import find_providers, name_of

    providers = find_providers(provider)
    graph, variant = _export_around(graph, variant)
    manifest, edited = None, False
    if (graph / MANIFEST).is_file():
        manifest, edited = _opened_folder(graph, variant, allow_edits=True)
    elif variant is not None:
        raise InputError(f"{graph} is no export of ours, so it has no variants. Pass the .onnx file to check.")
    if model is None:
        origin = manifest.origin if manifest else Origin()
        if origin.source is None:
            raise InputError(f"{graph} does not say which model it came from. Name it with --model.")
        model, revision, adapter = origin.source, revision or origin.revision, adapter or origin.arguments["adapter"]
    how: dict[str, Any] = {"revision": revision, "adapter": adapter, "trust_remote_code": trust_remote_code}
    with _opened(model, **how, task=manifest.options.task if manifest else TEXT_GENERATION) as source:
        from exportkit.parity.checker import Checker
        from exportkit.pipeline.check import check_export
        from exportkit.pipeline.estimate import announce, checking

        built = manifest.options if manifest else GraphOptions()
        announce(checking(source.sizes, built, source.streams), None, True, built.has_parts)
        if built.has_parts:
            from exportkit.loading.processor import ProcessorSource
            from exportkit.loading.tokenizer import TokenizerSource

            source.tokenizer, source.processor = TokenizerSource(graph), ProcessorSource(graph)
        checker = Checker(source, graph, options, providers)
        if manifest is None:
            report = checker.of_other_graph()
        else:
            report = checker.of_edited_export(manifest) if edited else check_export(checker, manifest, fresh=False)
    again = {"thorough": thorough, "seed": seed, "prompts": str(file) if file else list(texts), "variant": variant}
    again["provider"] = [] if provider is None else [name_of(each) for each in providers]
    add_replays(report, source.origin.source, how | source.origin.arguments | again | options.gates)
    return report


def verify(
    path: PathLike, *, provider: Providers = None, variant: Variant | None = None, allow_edits: bool = False
) -> Report:
    """Replay the steps that an export has recorded, with no source model. Returns the report either way.

    An ONNX folder needs no torch. A .pt2 folder can run code: verify only your own.
    """
    require_flags(allow_edits=allow_edits)
    from exportkit.runtime.providers import find_providers
    from exportkit.runtime.session import SessionSettings
    from exportkit.runtime.verify import verify_folder

    settings = SessionSettings(find_providers(provider))
    folder, variant = _export_around(as_path(path), variant)
    report = verify_folder(folder, _opened_folder(folder, variant, allow_edits)[0], settings)
    variants = [each.options.variant for each in Manifest.read(folder).variants]
    if others := [name for name in variants if name and name != report.variant]:
        report.notes.append(f"Not replayed: {', '.join(others)}. Verify each with --variant.")
    return report


def _opened_folder(folder: Path, variant: Variant | None, allow_edits: bool) -> tuple[Manifest, bool]:
    """What holds of a whole folder, and whether its graph was edited."""
    manifest = Manifest.read(folder).of_variant(variant, folder)
    if allow_edits and manifest.is_edited(folder):
        from exportkit.runtime.edited import as_edited

        return as_edited(folder, manifest), True
    manifest.verify(folder)
    return manifest, False


def _export_around(path: Path, variant: Variant | None) -> tuple[Path, Variant | None]:
    """If the path is a graph of an exported folder: that folder, and that graph's variant."""
    for folder in (path.parent, path.absolute().parent.parent) if path.is_file() else ():
        for each in Manifest.read(folder).variants if (folder / MANIFEST).is_file() else ():
            if (folder / each.file(DECODER)).absolute() == path.absolute():
                if variant not in (None, each.options.variant):
                    raise InputError(f"{path} is not the {variant} variant. Pass its folder, or drop --variant.")
                return folder, each.options.variant
    return path, variant


def load(
    path: PathLike,
    *,
    providers: Providers = None,
    threads: int | None = None,
    allow_edits: bool = False,
    variant: Variant | None = None,
    verify: bool = True,
) -> ExportedModel:
    """An exported folder as a model with transformers' `generate`. A .pt2 folder can run code: load only your own.

    `allow_edits` accepts an ONNX graph that was rewritten after the export. Run `check` on it first.
    On any provider but the CPU, the recorded steps are replayed once, and ParityError is raised if they fail.
    """
    require_flags(allow_edits=allow_edits, verify=verify)
    folder = as_path(path)
    manifest, _ = _opened_folder(folder, variant, allow_edits)
    from exportkit.runtime.providers import find_providers
    from exportkit.runtime.session import SessionSettings

    settings = SessionSettings(find_providers(providers), threads)
    if not manifest.options.generates:
        from exportkit.runtime.heads import open_head
        from exportkit.runtime.verify import require_verified

        head = open_head(folder, manifest, settings)
        if verify and not settings.is_cpu:
            require_verified(folder, manifest, settings, None, None, head.encoder_runner.session)
        return head
    if manifest.options.has_parts:
        from exportkit.runtime.whole import load_whole

        return load_whole(folder, manifest, settings, verify)
    from exportkit.runtime.model import ExportedModel

    return ExportedModel(folder, manifest, settings, verify)
