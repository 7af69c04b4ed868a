"""Check an export, and look for the stage at fault if it fails."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from exportkit import progress
from exportkit.contract.manifest import PARITY, Manifest
from exportkit.contract.options import CheckOptions, GraphOptions
from exportkit.contract.recording import RECORDING, Recording
from exportkit.contract.report import Report, failed_scenarios
from exportkit.errors import ExportError, InputError, ParityError, brief
from exportkit.loading.source import Source
from exportkit.parity.checker import Checker
from exportkit.parity.recorder import Recorder


def _blame_providers(report: Report, checker: Checker, manifest: Manifest) -> bool:
    """What fails there and passes on the CPU is no fault of the export's stages. Returns whether that is all."""
    failures = failed_scenarios(report)
    progress.step("Trying the CPU")
    only = replace(checker.options, only=tuple(each.name for each in failures), skip=(), max_kl=None)
    on_cpu = Checker(checker.source, checker.path, only).of_export(manifest, fresh=True)
    if failed_scenarios(on_cpu):
        return False
    for failure in failures:
        failure.stage = " and ".join(report.providers)
    report.notes.append("These scenarios pass on the CPU, so the fault is in the provider's kernels or its driver.")
    return True


def check_export(checker: Checker, manifest: Manifest, *, fresh: bool, recorder: Recorder | None = None) -> Report:
    """`fresh` says that the folder was just built from the checker's source."""
    report = checker.of_export(manifest, fresh=fresh, recorder=recorder)
    if failed_scenarios(report):
        try:
            if not checker.settings.is_cpu and _blame_providers(report, checker, manifest):
                return report
            from exportkit.pipeline.blame import blame  # it imports the whole build, which a passing check is spared

            blame(report, checker, manifest.options, fresh)
        except Exception as error:  # the scenarios have failed whatever happens here
            report.notes.append(f"The search for the stage at fault raised {type(error).__name__}: {brief(error)}")
    return report


def check_new_export(source: Source, folder: Path, manifest: Manifest, recorder: Recorder | None = None) -> Report:
    try:
        return check_export(Checker(source, folder, CheckOptions()), manifest, fresh=True, recorder=recorder)
    except InputError as error:  # the input to this check is our own graph
        raise ExportError(f"The graph can't be checked. {error}") from error


def require_passed(report: Report, generates: bool = True) -> None:
    """Before a new export is published."""
    stepped = [scenario for scenario in report.scenarios if len(scenario.steps) > 1]
    if generates and not report.failures and not stepped:
        reason = next(scenario.reason for scenario in report.scenarios if scenario.status == "not run")
        raise ExportError(f"No cached step can be checked, because {reason}. Export with --no-check at your own risk.")
    if not report.passed:
        first = "".join(f" {each.name}: {each.explanation}." for each in report.failures[:1])
        raise ParityError(f"The check {report.verdict}. Nothing was published.{first}", report)


def check_and_record(
    source: Source, folder: Path, manifest: Manifest, label: Callable[[Report, GraphOptions], None]
) -> list[Report]:
    """Check each graph of a new export, and add the reports and the recorded steps to its folder.

    `label` tells a report where the folder will be published. Raises at the first graph that does not pass.
    """
    reports, recorded = [], []
    for number, each in enumerate(manifest.variants):
        if variant := each.options.variant:
            progress.step(f"Checking the {variant} variant")
        recorder = Recorder(each)
        reports.append(report := check_new_export(source, folder, each, recorder))
        label(report, each.options)
        require_passed(report, each.options.generates)
        if graph := recorder.finished(folder, source.sizes, report.notes):
            recorded.append(graph)
        name = f"parity_{variant}.json" if number else PARITY
        (folder / name).write_text(report.to_json(graph="."), encoding="utf-8")
        manifest.other_files += [name] if number else []
    if recorded:
        Recording.of(recorded).write(folder)
        manifest.other_files.append(RECORDING)
    manifest.write(folder)
    return reports
