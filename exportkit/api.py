"""The Python API. Each function validates what it can before it imports torch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from exportkit import progress
from exportkit.contract.manifest import MANIFEST, PARITY, Manifest, Origin
from exportkit.contract.options import (
    CheckOptions,
    Dtype,
    Format,
    GraphOptions,
    Logits,
    PathLike,
    Quantize,
    as_path,
    as_texts,
    require_flags,
)
from exportkit.contract.report import Report
from exportkit.contract.signature import DECODER
from exportkit.errors import InputError
from exportkit.parity.prompts import read_prompts
from exportkit.pipeline.replay import add_replays
from exportkit.system.resources import require_memory_for_check
from exportkit.targets import DEFAULT, TargetName
from exportkit.writing.publish import publishing

if TYPE_CHECKING:
    from exportkit.loading.source import ModelLike, Source
    from exportkit.runtime.model import ExportedModel
    from exportkit.runtime.providers import Provider


@dataclass(frozen=True)
class Exported:
    """What `export` wrote."""

    path: Path
    files: dict[str, int]  # sizes in bytes
    fusions: dict[str, int]
    notes: list[str]
    report: Report | None  # None with check=False


@contextmanager
def _opened(model: ModelLike, check: bool, **how: Any) -> Iterator[Source]:
    progress.step("Loading the model")
    from exportkit.loading.source import open_source
    from exportkit.system.modes import plain_torch

    with plain_torch():
        source = open_source(model, **how)
        if check:
            require_memory_for_check(source.parameter_count)
        yield source


def export(
    model: ModelLike,
    output: PathLike,
    *,
    format: Format = "onnx",
    target: TargetName = DEFAULT,
    dtype: Dtype = "fp32",
    quantize: Quantize | None = None,
    max_kl: float | None = None,
    logits: Logits = "all",
    inputs_embeds: bool = False,
    hidden_states: bool = False,
    adapter: PathLike | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    check: bool = True,
    force: bool = False,
) -> Exported:
    """Export a Hub id, a folder or a live model, check it, and only then publish it as the folder `output`.

    Raises InputError for bad input, ExportError if the model can't be exported, and ParityError if the check fails.
    """
    options = GraphOptions(format, target, dtype, quantize, max_kl, logits, inputs_embeds, hidden_states)
    require_flags(trust_remote_code=trust_remote_code, check=check, force=force)
    destination = as_path(output)
    for given in (model, adapter):
        if isinstance(given, str | os.PathLike) and as_path(given).exists():
            if as_path(given).resolve().is_relative_to(destination.resolve()):
                raise InputError(f"{destination} holds the source model. Choose another folder for the export.")
    from exportkit.runtime.session import require_onnxruntime_for

    require_onnxruntime_for(options, check)
    how: dict[str, Any] = {"revision": revision, "adapter": adapter, "trust_remote_code": trust_remote_code}
    with publishing(destination, force) as folder, _opened(model, check, **how) as source:
        from exportkit.pipeline.build import build
        from exportkit.pipeline.products import Job

        manifest, report = build(Job(source, options, folder)), None
        if check:
            from exportkit.pipeline.check import check_new_export, require_passed

            report = check_new_export(source, folder, manifest)
            report.graph = str(destination)
            add_replays(report, source.origin.source, how, unpublished=options)
            require_passed(report)
            (folder / PARITY).write_text(report.to_json(graph="."), encoding="utf-8")
        files = {name: (folder / name).stat().st_size for name in sorted(manifest.files) if (folder / name).exists()}
    return Exported(destination, files, manifest.graph.fusions, manifest.graph.notes, report)


def check(
    path: PathLike,
    model: ModelLike | None = None,
    *,
    scenarios: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    thorough: bool = False,
    prompts: PathLike | Sequence[str] | None = None,
    seed: int = 0,
    max_kl: float | None = None,
    tolerance: float | None = None,
    adapter: PathLike | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Compare an exported folder, or any tool's ONNX decoder, with the eager model. Returns the report either way.

    `model` defaults to the one that an export names. `prompts` is a file, or the texts themselves. `max_kl` and
    `tolerance` are gates of your own, on the KL from eager and on each scenario's error.
    """
    require_flags(trust_remote_code=trust_remote_code, thorough=thorough)
    graph = as_path(path)
    if not graph.exists():
        raise InputError(f"{graph} does not exist. Pass an exported folder or an .onnx file.")
    if graph.is_dir() and not any(any(graph.glob(name)) for name in (MANIFEST, "*.onnx", "onnx/*.onnx")):
        raise InputError(
            f"{graph} holds no {MANIFEST} and no .onnx file. Pass an export; a checkpoint goes in --model."
        )
    file = as_path(prompts) if isinstance(prompts, str | os.PathLike) else None
    texts = read_prompts(file) if file else as_texts("prompts", prompts or ())  # type: ignore[arg-type]
    only, skipped = as_texts("scenarios", scenarios), as_texts("skip", skip)
    options = CheckOptions(only, skipped, thorough, texts, seed, max_kl, tolerance)
    graph = _export_around(graph) or graph
    manifest, edited = _verified(graph, allow_edits=True) if (graph / MANIFEST).is_file() else (None, False)
    if model is None:
        origin = manifest.origin if manifest else Origin()
        if origin.source is None:
            raise InputError(f"{graph} does not say which model it came from. Name it with --model.")
        model, revision, adapter = origin.source, revision or origin.revision, adapter or origin.adapter
    how: dict[str, Any] = {"revision": revision, "adapter": adapter, "trust_remote_code": trust_remote_code}
    with _opened(model, True, **how) as source:
        from exportkit.parity.checker import Checker
        from exportkit.pipeline.check import check_export

        checker = Checker(source, graph, options)
        if manifest is None:
            report = checker.of_other_graph()
        else:
            report = checker.of_edited_export(manifest) if edited else check_export(checker, manifest, fresh=False)
    add_replays(
        report,
        source.origin.source,
        how | {"thorough": thorough, "seed": seed, "prompts": str(file) if file else list(texts)} | options.gates,
    )
    return report


def _verified(folder: Path, allow_edits: bool) -> tuple[Manifest, bool]:
    """What holds of a whole folder, and whether its graph was edited."""
    manifest = Manifest.read(folder)
    if allow_edits and manifest.is_edited(folder):
        from exportkit.runtime.edited import as_edited

        return as_edited(folder, manifest), True
    manifest.verify(folder)
    return manifest, False


def _export_around(file: Path) -> Path | None:
    """The exported folder whose graph this file is, if it is one."""
    for format in get_args(Format):
        name = Path(DECODER.file(format))
        if file.absolute().parts[-len(name.parts) :] == name.parts:
            folder = file.parent if len(name.parts) == 1 else file.absolute().parents[len(name.parts) - 1]
            if (folder / MANIFEST).is_file() and name.as_posix() in Manifest.read(folder).graph_files:
                return folder
    return None


def load(
    path: PathLike,
    *,
    providers: Sequence[Provider] | str | None = None,
    threads: int | None = None,
    allow_edits: bool = False,
) -> ExportedModel:
    """An exported folder as a model with transformers' `generate`. A .pt2 folder can run code: load only your own.

    `allow_edits` accepts an ONNX graph that was rewritten after the export. Run `check` on it first.
    """
    require_flags(allow_edits=allow_edits)
    folder = as_path(path)
    manifest, _ = _verified(folder, allow_edits)
    from exportkit.runtime.model import ExportedModel
    from exportkit.runtime.providers import find_providers
    from exportkit.runtime.session import SessionSettings

    return ExportedModel(folder, manifest, SessionSettings(find_providers(providers), threads))
