"""Find the first stage of an export at which each failed scenario goes wrong, by making the export again."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from exportkit import progress
from exportkit.contract.options import TEXT_GENERATION, GraphOptions
from exportkit.contract.report import Report, ScenarioResult, failed_scenarios
from exportkit.errors import ExportkitError
from exportkit.loading.source import Source
from exportkit.parity.checker import Checker
from exportkit.parity.compare import TOLERANCE
from exportkit.parity.reference import NOT_FINITE
from exportkit.parity.turns import Subject, among, run_scenarios
from exportkit.pipeline.build import build
from exportkit.pipeline.estimate import graph_bytes
from exportkit.pipeline.products import Job
from exportkit.pipeline.stages import AnyStage, run_stages, stages_for
from exportkit.runtime.runner import Runner
from exportkit.system.resources import fits_comfortably, require_disk


def _job(source: Source, options: GraphOptions, scratch: Path) -> Job:
    """Each in a new folder, since a stage is opened again for each draw of the tokens."""
    return Job(source, options, Path(tempfile.mkdtemp(dir=scratch)))


def _open_stage(stage: AnyStage, source: Source, options: GraphOptions, scratch: Path) -> Runner:
    job = _job(source, stage.alone(options), scratch)
    require_disk(scratch, graph_bytes(source.sizes, job.options) if job.options.format == "onnx" else 0)
    return run_stages(job, until=stage).runner(job)


def _blame_stages(failures: list[ScenarioResult], checker: Checker, options: GraphOptions, scratch: Path) -> None:
    *earlier, last = stages_for(options)
    unexplained = {failure.name: failure for failure in failures if not failure.reason.startswith(NOT_FINITE)}
    if options.task != TEXT_GENERATION:  # its stages can't run alone, and its divergence names the component instead
        return
    untried = ""
    for stage in earlier:
        if not unexplained:
            return
        if stage.alone(options).format == "pt2" and not fits_comfortably(4 * checker.source.parameter_count):
            untried = ", or an earlier stage"  # which runs only on a model that is held whole
            continue
        progress.step(f"Trying an earlier stage: {stage.name}")
        subject = Subject(partial(_open_stage, stage, checker.source, options, scratch), TOLERANCE["fp32"])
        try:
            results = run_scenarios(checker.original.open, subject, among(checker.scenarios, set(unexplained)))
        except ExportkitError:
            return  # this stage can't be rebuilt here, so nothing is known of the later ones
        for result in results:
            if result.status == "failed":
                unexplained.pop(result.name).stage = stage.name + untried
        untried = ""
    for failure in unexplained.values():
        failure.stage = last.name + untried


def _new_export_passes(failures: list[ScenarioResult], checker: Checker, job: Job) -> bool:
    progress.step("Trying a new export of the same model")
    failed = replace(checker.options, only=tuple(each.name for each in failures), skip=(), max_kl=None)
    try:
        require_disk(job.folder, graph_bytes(job.source.sizes, job.options))
        return Checker(job.source, job.folder, failed).of_export(build(job), fresh=True).passed
    except ExportkitError:
        return False


def blame(report: Report, checker: Checker, options: GraphOptions, fresh: bool) -> None:
    """Set each failure's `stage`. No stage is at fault if a new export passes where a saved one fails."""
    failures = failed_scenarios(report)
    with tempfile.TemporaryDirectory() as scratch:
        if fresh or not _new_export_passes(failures, checker, _job(checker.source, options, Path(scratch))):
            _blame_stages(failures, checker, options, Path(scratch))
            return
    report.notes.append(
        f"A new export of {checker.source.name} passes, so this folder was made from other weights, or by other "
        "library versions. Pass the model that was exported, or export again."
    )
    for failure in report.failures:
        failure.stage = "saved files"
