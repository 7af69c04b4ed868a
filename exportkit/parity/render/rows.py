"""The cells that every rendering of a report shows."""

from __future__ import annotations

import re

from exportkit.contract.report import CPU, Report

SCENARIO_HEADS = ("scenario", "result", "error", "detail")
PROMPT_HEADS = ("prompt", "tokens", "KL", "top-1", "first differing greedy token")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def plain(text: object) -> str:
    """One line with no control characters, which terminals obey and XML forbids."""
    return _UNPRINTABLE.sub(lambda character: " " if character[0].isspace() else ascii(character[0])[1:-1], str(text))


def scenario_rows(report: Report) -> list[tuple[str, ...]]:
    return [
        (plain(each.name), each.status, "" if each.error is None else f"{each.error:.1e}", plain(each.explanation))
        for each in report.scenarios
    ]


def prompt_rows(report: Report) -> list[tuple[str, ...]]:
    return [
        (
            plain(each.text if len(each.text) <= 80 else each.text[:77] + "..."),
            str(each.tokens),
            f"{each.kl:.2g}",
            f"{each.top1:.0%}",
            "none" if each.first_difference is None else str(each.first_difference),
        )
        for each in report.prompts
    ]


def remarks(report: Report) -> list[str]:
    """The lines under the tables."""
    tolerance = format(report.tolerance, "g" if "tolerance" in report.gates else ".0e")
    lines = [f"Error is the largest difference over the tensor's largest value. The tolerance is {tolerance}."]
    if report.gates:
        lines.append(f"Set by the user, in place of the default: {report.gate_flags}.")
    if report.quiet_bound < report.tolerance:
        lines.append(f"From {report.quiet_bound:.0e} on, an error fails unless rounding moves eager about as far.")
    if report.fallbacks:
        counts = ", ".join(f"{op_type} x{len(names)}" for op_type, names in report.fallbacks.items())
        lines.append(f"These nodes fell back to the CPU: {counts}.")
    elif report.providers != [CPU]:
        lines.append("No node fell back to the CPU.")
    if quality := report.quality:
        lines.append(
            f"Quality on {quality.tokens} tokens of {quality.text}: KL {quality.kl:.4f}, top-1 {quality.top1:.1%}."
        )
        if quality.kinds:
            lines.append(f"KL by kind: {', '.join(f'{kind} {kl:.4f}' for kind, kl in quality.kinds.items())}.")
    return [plain(line) for line in lines + report.notes]


def replay(report: Report) -> str | None:
    """The command for the first failure."""
    return next((plain(each.replay) for each in report.failures if each.replay), None)
