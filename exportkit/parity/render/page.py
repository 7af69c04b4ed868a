"""One self-contained HTML page, with a layer-by-step map of the error for each scenario."""

from __future__ import annotations

import bisect
import re
from importlib import resources

import jinja2

from exportkit.contract.report import Report, ScenarioResult
from exportkit.parity.render import rows

_BANDS = (0.01, 0.1, 1, 10, 1000)  # times the quiet bound


def _column(tensor: str) -> str:
    """A state's layer, or else the tensor's own name."""
    state = re.fullmatch(r"present\.(\d+)\..+", tensor)
    return state[1] if state else tensor.replace("last_hidden_state", "hidden")


def _map(scenario: ScenarioResult, bound: float) -> dict[str, object]:
    columns = list(dict.fromkeys(_column(name) for step in scenario.steps for name in step.errors))
    lines = []
    for step in scenario.steps:
        worst = {_column(name): (name, error) for name, error in sorted(step.errors.items(), key=lambda item: item[1])}
        cells = [(*worst[column], bisect.bisect_left(_BANDS, worst[column][1] / bound)) for column in columns]
        lines.append((step.step, cells))
    return {"scenario": scenario, "columns": columns, "lines": lines}


def _finalize(value: object) -> object:
    """Markup from the template's own macro stays as it is."""
    return value if hasattr(value, "__html__") else rows.plain(value)


def page(report: Report) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_finalize)
    failed_first = sorted((each for each in report.scenarios if each.steps), key=lambda each: each.status != "failed")
    return environment.from_string(source).render(
        report=report,
        rows=rows,
        maps=[_map(scenario, report.quiet_bound) for scenario in failed_first],
        bounds=[band * report.quiet_bound for band in _BANDS],
    )
