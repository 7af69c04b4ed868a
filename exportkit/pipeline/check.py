"""Check an export, and look for the stage at fault if it fails."""

from __future__ import annotations

from pathlib import Path

from exportkit.contract.manifest import Manifest
from exportkit.contract.options import CheckOptions
from exportkit.contract.report import Report, failed_scenarios
from exportkit.errors import ExportError, InputError, ParityError, brief
from exportkit.loading.source import Source
from exportkit.parity.checker import Checker


def check_export(checker: Checker, manifest: Manifest, *, fresh: bool) -> Report:
    """`fresh` says that the folder was just built from the checker's source."""
    report = checker.of_export(manifest, fresh=fresh)
    if failed_scenarios(report):
        try:
            from exportkit.pipeline.blame import blame  # it imports the whole build, which a passing check is spared

            blame(report, checker, manifest.options, fresh)
        except Exception as error:  # the scenarios have failed whatever happens here
            report.notes.append(f"The search for the stage at fault raised {type(error).__name__}: {brief(error)}")
    return report


def check_new_export(source: Source, folder: Path, manifest: Manifest) -> Report:
    try:
        return check_export(Checker(source, folder, CheckOptions()), manifest, fresh=True)
    except InputError as error:  # the input to this check is our own graph
        raise ExportError(f"The graph can't be checked. {error}") from error


def require_passed(report: Report) -> None:
    """Before a new export is published."""
    stepped = [scenario for scenario in report.scenarios if len(scenario.steps) > 1]
    if not report.failures and not stepped:
        reason = next(scenario.reason for scenario in report.scenarios if scenario.status == "not run")
        raise ExportError(f"No cached step can be checked, because {reason}. Export with --no-check at your own risk.")
    if not report.passed:
        first = "".join(f" {each.name}: {each.explanation}." for each in report.failures[:1])
        raise ParityError(f"The check {report.verdict}. Nothing was published.{first}", report)
