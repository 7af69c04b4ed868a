"""What a check has to say about a graph's weights. The fingerprints' part needs no reading of the graph."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from exportkit.contract.manifest import Fingerprint
from exportkit.contract.report import WEIGHTS, Report, ScenarioResult
from exportkit.errors import some
from exportkit.loading.fingerprints import changed_weights
from exportkit.loading.weights import Skeleton


@dataclass(kw_only=True)
class Findings:
    """Any of `problems` fails the check."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def compare_fingerprints(self, skeleton: Skeleton, recorded: dict[str, Fingerprint]) -> None:
        changed, absent = changed_weights(skeleton, recorded)
        if changed:
            names = sorted(changed, key=changed.__getitem__, reverse=True)
            most = changed[names[0]]
            how = f"by up to {most:.1e} of a weight's norm" if math.isfinite(most) else "by a shape or an adapter"
            self.problems.append(
                f"the graph was made from other weights: this model differs in {some(names)}, {how}. Pass the model "
                "that was exported, or export again"
            )
        if absent:
            self.notes.append(
                f"This model has no weight named {some(absent)}, as under another version of transformers, so a change "
                "smaller than the rounding would go unseen there. Export again to tie the graph to this model."
            )

    def add_to(self, report: Report) -> None:
        report.notes += self.notes
        if self.problems:
            report.scenarios.insert(0, ScenarioResult(WEIGHTS, "failed", "; ".join(self.problems)))
