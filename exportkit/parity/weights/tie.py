"""Tie a rounded graph to its source: what a check finds out about the weights, apart from logic and quality."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from exportkit.contract.manifest import QuantizedMatrix
from exportkit.contract.options import CheckOptions
from exportkit.errors import some
from exportkit.parity.weights.findings import Findings
from exportkit.parity.weights.matching import match
from exportkit.parity.weights.readback import Placement, as_listed, misfits
from exportkit.parity.weights.rounded import install
from exportkit.parity.weights.stored import Contents

_OWN_GATES = "set bounds of your own with --tolerance and --max-kl"


@dataclass
class Tie(Findings):
    """Adds to the findings what the stored codes show."""

    contents: Contents
    listed: dict[str, QuantizedMatrix] | None  # by the manifest. Without one, matrices are matched by value
    options: CheckOptions
    _placements: Sequence[Placement] | None = None

    def round_like_graph(self, model: torch.nn.Module) -> None:
        """Give the model the graph's rounded weights. The first call also confirms that they are the model's."""
        if self._placements is None:
            self._placements = self._matched(model) if self.listed is None else self._confirmed(model, self.listed)
        install(model, self._placements)

    def _confirmed(self, model: torch.nn.Module, listed: dict[str, QuantizedMatrix]) -> list[Placement]:
        placements = as_listed(model, self.contents.matrices, listed)
        if not self.problems and (names := misfits(model, placements)):
            self.problems.append(
                f"the codes stored for {some(names)} are no rounding of this model's weights. The graph was made from "
                "other weights, or quantizing went wrong"
            )
        return placements

    def _matched(self, model: torch.nn.Module) -> list[Placement]:
        matches = match(model, self.contents.matrices)
        if matches.unmatched:
            finding = (
                f"no weight of this model rounds to {some(matches.unmatched)}. The graph was made from other weights, "
                "or its tool rescaled or rotated them, so its logic can't be told from its rounding"
            )
            self._gated(finding, self.options.tolerance, f"Pass the model that it was made from, or {_OWN_GATES}")
        elif matches.near:
            finding = (
                f"the codes for {some(matches.near)} are close to this model's weights, but not the nearest ones. The "
                "graph was made from slightly different weights, such as another fine-tune's, or its tool adjusts them"
            )
            self._gated(finding, self.options.max_kl, "If it is the tool, judge the weights by the KL, with --max-kl")
        return matches.placements

    def _gated(self, finding: str, gate: float | None, way_out: str) -> None:
        """What can't be confirmed fails, unless the user has set the gate that judges it instead."""
        if gate is None:
            self.problems.append(f"{finding}. {way_out}")
        else:
            self.notes.append(f"Left to your own gate: {finding}.")

    def explain_differences(self) -> None:
        """For a graph whose scenarios differ from eager: say so if some of its rounding is in the comparison."""
        if self.contents.unread:
            finding = (
                f"the graph rounds with {', '.join(self.contents.unread)}, in a way that the check can't set aside, so "
                "its logic can't be told from its rounding"
            )
            way_out = f"Quantize only the weights, with onnxruntime's MatMulNBitsQuantizer, or {_OWN_GATES}"
            self._gated(finding, self.options.tolerance, way_out)
