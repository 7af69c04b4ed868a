"""Reports and tables for a terminal, or for a log that is none."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from exportkit.contract.report import Report
from exportkit.parity.render import rows

_COLOURS = {"passed": "green", "failed": "red", "not run": "yellow"}
_LOG_WIDTH = 160


def console() -> Console:
    made = Console(markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = max(made.width, _LOG_WIDTH)
    return made


def show_table(heads: Sequence[str], lines: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, head in enumerate(heads):
        table.add_column(head, overflow="fold", no_wrap=index < len(heads) - 1 and head != "prompt")
    for line in lines:
        table.add_row(*(Text(cell, style=_COLOURS.get(cell, "")) for cell in line))
    console().print(table)
    print()


def show_report(report: Report) -> None:
    lines = rows.scenario_rows(report)
    columns = len(rows.SCENARIO_HEADS) - (not any(line[-1] for line in lines))
    show_table(rows.SCENARIO_HEADS[:columns], (line[:columns] for line in lines))
    if report.prompts:
        show_table(rows.PROMPT_HEADS, rows.prompt_rows(report))
    print(*rows.remarks(report), sep="\n")
    if command := rows.replay(report):
        print(f"To replay the first failure:\n  {command}")
    console().print(Text(report.verdict, style="bold green" if report.passed else "bold red"))
