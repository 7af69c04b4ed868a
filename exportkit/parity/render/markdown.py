"""A job summary."""

from __future__ import annotations

import re
from collections.abc import Sequence

from exportkit.contract.report import Report
from exportkit.parity.render import rows


def _text(text: str) -> str:
    """Entities for everything that Markdown, HTML or GitHub's links and mentions would act on."""
    return re.sub(r"[\\`*_\[\]<>&|~#!@$]|:(?=\S)|(?<=www)\.", lambda special: f"&#{ord(special[0])};", rows.plain(text))


def _table(heads: Sequence[str], lines: Sequence[Sequence[str]]) -> list[str]:
    cells = [heads, ["---"] * len(heads), *([_text(cell) for cell in line] for line in lines)]
    return [*(f"| {' | '.join(line)} |" for line in cells), ""] if lines else []


def markdown(report: Report) -> str:
    lines = [f"## Parity {report.verdict}", "", f"Graph {_text(report.graph)}, against {_text(report.model)}.", ""]
    lines += _table(rows.SCENARIO_HEADS, rows.scenario_rows(report))
    lines += _table(rows.PROMPT_HEADS, rows.prompt_rows(report))
    lines += [f"- {_text(line)}" for line in rows.remarks(report)]
    if command := rows.replay(report):
        lines += ["", "To replay the first failure:", "", f"    {command}"]
    return "\n".join(lines) + "\n"
