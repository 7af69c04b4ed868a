"""What the commands print and write."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from exportkit.contract.manifest import MANIFEST, TRANSFORMERS_CONFIG
from exportkit.contract.options import as_path
from exportkit.contract.recording import RECORDING
from exportkit.contract.report import Report
from exportkit.errors import InputError
from exportkit.parity.render.junit import junit
from exportkit.parity.render.markdown import markdown
from exportkit.parity.render.page import page
from exportkit.parity.render.terminal import show_report, show_table
from exportkit.system.resources import size_text

if TYPE_CHECKING:
    from exportkit.api import Exported
    from exportkit.cli.bench import Comparison

_RENDERERS: dict[str, Callable[[Report], str]] = {
    "json": Report.to_json,
    "junit": junit,
    "markdown": markdown,
    "html": page,
}
_MODEL_FILES = (
    *(
        "*.onnx",
        "*.onnx?data*",
        "*.pt2",
        "*.safetensors",
        "*.bin",
        "*.index.json",
        "*.model",
        "*.jinja",
        "*config.json",
    ),
    *(MANIFEST, RECORDING, TRANSFORMERS_CONFIG, "tokenizer.json", "vocab.*", "merges.txt", "*_tokens*.json"),
)


def show_export(exported: Exported) -> None:
    print(f"Exported to {exported.path} ({size_text(sum(exported.files.values()))})\n")
    show_table(("file", "size"), ((name, size_text(size)) for name, size in exported.files.items()))
    if exported.fusions:
        print("Fused:", ", ".join(f"{name} x{count}" for name, count in exported.fusions.items()))
    if exported.fusions or exported.notes:
        print(*exported.notes, "", sep="\n")
    if exported.report is not None:
        for report in exported.reports.values() or [exported.report]:
            show_report(report)
    else:
        print(f"NOT CHECKED: run `exportkit check {exported.path}`")


def _same(first: Path, second: Path) -> bool:
    return second.exists() and first.samefile(second)


def report_files(asked: dict[str, Path | None], prompts: str | None) -> dict[str, Path]:
    """The report files, known to be writable before the check starts."""
    files = {kind: as_path(path) for kind, path in asked.items() if path is not None}
    if len({path.resolve() for path in files.values()}) < len(files):
        raise InputError("Two reports would be written to one file. Give each its own.")
    for kind, path in files.items():
        nearest = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or not nearest.is_dir():
            raise InputError(f"--{kind} needs a file that can be written, and {path} is none. Give another path.")
        if path.exists() and (any(map(path.match, _MODEL_FILES)) or (prompts and _same(path, as_path(prompts)))):
            raise InputError(f"--{kind} would overwrite {path}, which is no report. Give another path.")
    return files


def write_reports(report: Report, files: dict[str, Path]) -> None:
    for kind, path in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(_RENDERERS[kind](report), encoding="utf-8")
        except OSError as error:
            raise InputError(f"Can't write {path} ({error.strerror}). Give --{kind} another path.") from error


def show_speeds(speeds: Comparison) -> None:
    ours, eager = speeds.exported, speeds.eager
    lines = [
        (
            "first token",
            f"{ours.first * 1e3:.0f} ms",
            f"{eager.first * 1e3:.0f} ms",
            f"{eager.first / ours.first:.2f}x",
        ),
        ("decoding", f"{ours.rate:.1f} tokens/s", f"{eager.rate:.1f} tokens/s", f"{ours.rate / eager.rate:.2f}x"),
    ]
    show_table(("", "export", "eager", "speed-up"), lines)
    if speeds.reused:
        sooner = f"{speeds.reused * 1e3:.0f} ms, {ours.first / speeds.reused:.1f}x sooner"
        print(f"With the prompt's cache reused, the first token takes {sooner}.")
    work = speeds.workload
    print(
        f"Medians of {work.rounds} turns each: {work.prompt_tokens} prompt tokens, {work.new_tokens} new ones, greedy."
    )


def show_patches() -> None:
    from exportkit.compat.transformers import versions
    from exportkit.patching.catalog import PATCHES

    installed = versions()
    print(f"transformers {installed['transformers']}, torch {installed['torch']}\n")
    lines = [
        (each.name, "applies", each.reason)
        if each.applies
        else (each.name, "skipped", f"{each.reason} Skipped: {each.otherwise}.")
        for each in PATCHES
    ]
    show_table(("patch", "here", "reason"), lines)
