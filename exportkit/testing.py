"""Parity as an assertion, for any test runner. With pytest, see also `exportkit.pytest_plugin`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from exportkit.contract.options import PathLike
    from exportkit.contract.report import Report
    from exportkit.loading.source import ModelLike

__all__ = ["assert_parity"]


def assert_parity(path: PathLike, model: ModelLike | None = None, **options: Any) -> Report:
    """Run `exportkit.check` with these arguments, and raise AssertionError unless it passes."""
    __tracebackhide__ = True
    from exportkit.api import check

    report = check(path, model, **options)
    if not report.passed:
        lines = [f"{each.name}: {each.explanation}" for each in report.scenarios if each.status != "passed"]
        replays = [f"Replay: {each.replay}" for each in report.failures[:1]]
        raise AssertionError("\n".join([f"Parity of {report.graph} {report.verdict}", *lines, *replays]))
    return report
