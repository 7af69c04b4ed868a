"""The result of a parity check, as data. `exportkit.parity.render` turns it into tables and files."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Status = Literal["passed", "failed", "not run"]
# Two results that are no scenarios. A report lists them only when they fail.
WEIGHTS, QUALITY = "weights", "quality"
CPU = "CPUExecutionProvider"


@dataclass(frozen=True)
class Divergence:
    """The first tensor of a scenario that is outside the tolerance."""

    step: str
    tensor: str
    layer: int | None  # the first layer whose state or output diverges
    error: float  # largest difference over the largest reference value
    absolute: float
    component: str | None = None  # the graph's file, of an export that has several

    def __str__(self) -> str:
        layer = (f"{self.component}, " if self.component else "") + (
            "" if self.layer is None else f"layer {self.layer}, "
        )
        return (
            f"{self.step}: {layer}{self.tensor} is off by {self.absolute:.3g} ({self.error:.1e} of its largest value)"
        )


@dataclass(frozen=True)
class StepErrors:
    """The scaled error of each tensor that was compared after one step."""

    step: str
    errors: dict[str, float]


@dataclass
class ScenarioResult:
    name: str
    status: Status
    reason: str = ""
    steps: list[StepErrors] = field(default_factory=list)
    divergence: Divergence | None = None
    stage: str | None = None  # the first stage of the export that diverges
    replay: str | None = None  # a command that runs this scenario alone

    @property
    def error(self) -> float | None:
        return max((error for step in self.steps for error in step.errors.values()), default=None)

    @property
    def explanation(self) -> str:
        """Why it failed or was not run."""
        stage = self.stage and f"first wrong stage: {self.stage}"
        return "; ".join(str(part) for part in (self.divergence, self.reason, stage) if part)


@dataclass(frozen=True)
class Quality:
    """How close the graph's predictions on some text are to the eager model's."""

    text: str
    tokens: int
    kl: float
    top1: float
    first_difference: int | None = None  # index of the first token of eager's greedy answer that the graph changes
    kinds: dict[str, float] = field(default_factory=dict)  # the KL on each kind of text, where there are several


@dataclass
class Report:
    graph: str
    model: str
    tolerance: float
    quiet_bound: float  # a difference between this and the tolerance must be explained by rounding in eager
    scenarios: list[ScenarioResult] = field(default_factory=list)
    prompts: list[Quality] = field(default_factory=list)
    quality: Quality | None = None  # on text that calibration did not see; of a quantized graph, or for `max_kl`
    max_kl: float | None = None
    notes: list[str] = field(default_factory=list)
    gates: dict[str, float] = field(default_factory=dict)  # `max_kl` and `tolerance`, where the user set them
    variant: str | None = None
    providers: list[str] = field(default_factory=lambda: [CPU])
    fallbacks: dict[str, list[str]] = field(default_factory=dict)  # the nodes that those left to the CPU, by type

    @property
    def failures(self) -> list[ScenarioResult]:
        return [scenario for scenario in self.scenarios if scenario.status == "failed"]

    @property
    def _failing_kl(self) -> float | None:
        """An export's budget is for the held-out text. The user's own gate is for their prompts too."""
        gated = ([self.quality] if self.quality else []) + (self.prompts if "max_kl" in self.gates else [])
        return next(
            (each.kl for each in gated if not math.isfinite(each.kl) or each.kl > (self.max_kl or math.inf)), None
        )

    @property
    def quality_failed(self) -> bool:
        return self._failing_kl is not None

    @property
    def gate_flags(self) -> str:
        return " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in self.gates.items())

    @property
    def passed(self) -> bool:
        """Nothing failed, and something was compared."""
        compared = any(scenario.status == "passed" for scenario in self.scenarios)
        return compared and not self.failures and not self.quality_failed

    def __bool__(self) -> bool:
        return self.passed

    @property
    def verdict(self) -> str:
        counts = {status: sum(s.status == status for s in self.scenarios) for status in ("passed", "failed", "not run")}
        text = ", ".join(f"{count} {status}" for status, count in counts.items() if count or status == "passed")
        if (kl := self._failing_kl) is not None:
            text += f"; KL {kl:.4g} is over the budget of {self.max_kl}" if self.max_kl else f"; the KL is {kl}"
        elif not self.passed and not self.failures:
            text += "; nothing was compared"
        if self.variant:
            text += f"; variant {self.variant}"
        if self.providers != [CPU]:
            text += f"; on {' and '.join(self.providers)}"
        if self.gates:
            text += f"; with {self.gate_flags}"
        return f"{'PASSED' if self.passed else 'FAILED'}: {text}"

    def to_json(self, **overrides: object) -> str:
        data: dict[str, Any] = {"passed": self.passed, "verdict": self.verdict, **asdict(self), **overrides}
        for row, scenario in zip(data["scenarios"], self.scenarios, strict=True):
            row["error"] = scenario.error
        return json.dumps(_finite(data), indent=1) + "\n"


def failed_scenarios(report: Report) -> list[ScenarioResult]:
    """The failures that can be played again, unlike those of the weights and of the quality."""
    return [failure for failure in report.failures if failure.name not in (WEIGHTS, QUALITY)]


def _finite(data: object) -> object:
    """JSON has no infinity or NaN, so they are written as strings."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_finite(value) for value in data]
    if isinstance(data, float):
        return float(f"{data:.4g}") if math.isfinite(data) else str(data)
    return data
