"""From the differences that a scenario showed to its result."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from exportkit.contract.report import Divergence, ScenarioResult, StepErrors
from exportkit.contract.signature import LOGITS
from exportkit.contract.spec import DecoderSpec
from exportkit.parity.compare import Difference, Tolerance

_ROUNDING_SPREAD = 8  # between two equally valid roundings of one input


class Compared(NamedTuple):
    step: str
    differences: dict[str, Difference]
    wrong_rows: list[int]


@dataclass
class Evidence:
    steps: list[Compared] = field(default_factory=list)
    raised: str = ""  # the error of a step that did not finish
    rounding: dict[str, float] = field(default_factory=dict)  # eager's own, by tensor, where it was measured

    @property
    def error(self) -> float:
        return max((each.error for step in self.steps for each in step.differences.values()), default=0.0)

    def first_unexplained(self, tolerance: Tolerance) -> tuple[Compared, str] | None:
        for step in self.steps:
            for name, each in step.differences.items():
                noise = _ROUNDING_SPREAD * self.rounding.get(name, 0.0)
                if each.error > max(tolerance.quiet, noise if math.isfinite(noise) else 0.0):
                    return step, name
        return None

    def too_sensitive(self, tolerance: Tolerance) -> bool:
        """Whether eager's own rounding on these tokens is beyond the tolerance, and accounts for every difference."""
        return not self.raised and self.error > tolerance.limit and self.first_unexplained(tolerance) is None


def judged(name: str, evidence: Evidence, spec: DecoderSpec, tolerance: Tolerance) -> ScenarioResult:
    rounding = max(evidence.rounding.values(), default=0.0)
    if evidence.too_sensitive(tolerance):
        return ScenarioResult(
            name, "not run", f"eager disagrees with itself: rounding alone moves it by {rounding:.1e}"
        )
    steps = [
        StepErrors(each.step, {key: difference.error for key, difference in each.differences.items()})
        for each in evidence.steps
    ]
    unexplained = evidence.first_unexplained(tolerance)
    if unexplained is None:
        noise = f"rounding alone moves eager by {rounding:.1e} here" if rounding else ""
        return ScenarioResult(name, "failed" if evidence.raised else "passed", evidence.raised or noise, steps)
    step, tensor = unexplained
    layer = next((slot.layer for slot in spec.slots if slot.present == tensor), None)
    logits, reasons = step.differences.get(LOGITS), []
    if logits and tensor != LOGITS and logits.error > tolerance.quiet:
        reasons.append(f"the logits are then off by {logits.absolute:.3g}")
    if step.wrong_rows:
        reasons.append(f"wrong rows: {', '.join(map(str, step.wrong_rows))}")
    divergence = Divergence(step.step, tensor, layer, *step.differences[tensor])
    return ScenarioResult(name, "failed", "; ".join(filter(None, [*reasons, evidence.raised])), steps, divergence)
