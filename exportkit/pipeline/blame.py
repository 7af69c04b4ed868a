"""Find the first stage of an export at which each failed scenario goes wrong."""

from __future__ import annotations

from collections.abc import Callable

from exportkit import progress
from exportkit.contract.report import ScenarioResult
from exportkit.errors import ExportkitError
from exportkit.parity.compare import TOLERANCE
from exportkit.parity.eager import EagerRunner
from exportkit.parity.reference import NOT_FINITE
from exportkit.parity.turns import Plan, Subject, among, run_scenarios
from exportkit.runtime.runner import Runner


def blame_stages(
    failures: list[ScenarioResult],
    open_eager: Callable[[], EagerRunner],
    plan: Plan,
    earlier: dict[str, Callable[[], Runner]],
    last: str,
) -> None:
    """Set each failure's `stage`. `earlier` stages are rebuilt in order, and `last` is the one that was checked."""
    unexplained = {failure.name: failure for failure in failures if not failure.reason.startswith(NOT_FINITE)}
    for stage, open_stage in earlier.items():
        if not unexplained:
            return
        progress.step(f"Trying an earlier stage: {stage}")
        try:
            results = run_scenarios(open_eager, Subject(open_stage, TOLERANCE["fp32"]), among(plan, set(unexplained)))
        except ExportkitError:
            return  # this stage can't be rebuilt here, so nothing is known of the later ones
        for result in results:
            if result.status == "failed":
                unexplained.pop(result.name).stage = stage
    for failure in unexplained.values():
        failure.stage = last
