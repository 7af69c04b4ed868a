"""Eager plays each scenario, then the folder as `load` opens it. Eager comes back only to account for a difference."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from exportkit import progress
from exportkit.compat.transformers import returned_cache
from exportkit.contract.manifest import Manifest
from exportkit.contract.report import ScenarioResult
from exportkit.contract.signature import DECODER, encoder_component
from exportkit.errors import brief
from exportkit.loading.processor import load_processor
from exportkit.loading.tokenizer import load_tokenizer
from exportkit.parity.compare import Tolerance
from exportkit.parity.eager import EagerRunner
from exportkit.parity.reference import NOT_FINITE
from exportkit.parity.sessions import expose_sums
from exportkit.parity.verdict import Evidence, judged
from exportkit.parity.whole.blame import Encoded, encoded_by_eager, in_encoder
from exportkit.parity.whole.calls import Call, compared, recording
from exportkit.parity.whole.scenarios import WholeScenario, plainer_rows
from exportkit.patching.engine import unpatched
from exportkit.runtime.configs import read_generation_config
from exportkit.runtime.encoder import EncoderRunner
from exportkit.runtime.graph_file import GraphEdit
from exportkit.runtime.session import SessionSettings
from exportkit.runtime.whole import open_whole
from exportkit.tasks.samples import Inputs
from exportkit.tasks.whole import WholeSource


@dataclass
class _Case:
    scenario: WholeScenario
    expected: list[Call] = field(default_factory=list)
    why_not_run: str = ""
    evidence: Evidence = field(default_factory=Evidence)
    encoded: list[Encoded] = field(default_factory=list)  # only where the scenario has failed


@dataclass(frozen=True)
class WholeCheck:
    source: WholeSource
    open_eager: Callable[[], EagerRunner]
    folder: Path
    manifest: Manifest
    settings: SessionSettings
    edits: Sequence[GraphEdit]
    tolerance: Tolerance
    seed: int

    def _play(self, model: Any, case: _Case, processor: object = None) -> list[Call]:
        """With a `processor`, the model is the export, and that is the folder's own."""
        spec = self.manifest.spec
        assert spec.encoder is not None

        def first_turn(inputs: Inputs) -> object:
            return returned_cache(model.forward(**inputs))

        sample = partial(self.source.sample, seed=self.seed + 1, processor=processor)
        with torch.no_grad(), recording(model, spec, case.expected) as calls:
            case.scenario.play(model, sample, spec.encoder, first_turn if hasattr(model, "manifest") else None)
        return calls

    def _eager_model(self, eager: EagerRunner) -> Any:
        eager.restart()
        whole = eager.model.whole
        whole.generation_config = read_generation_config(self.folder)
        return whole

    def _record(self, eager: EagerRunner, case: _Case) -> None:
        for rows in (case.scenario.rows, *plainer_rows(case.scenario)):
            case.scenario, case.why_not_run = replace(case.scenario, rows=rows), ""
            try:
                with unpatched():
                    case.expected = self._play(self._eager_model(eager), case)
                return
            except MemoryError:
                raise
            except Exception as error:
                case.why_not_run = f"eager fails on it: {brief(error)}"

    def _follow(self, model: Any, case: _Case, processor: object) -> None:
        try:
            calls = self._play(model, case, processor)
        except Exception as error:
            case.evidence.raised = f"the export raised {type(error).__name__}: {brief(error)}"
            return
        case.evidence.steps = compared(calls, case.expected, self.manifest.spec, self.tolerance.quiet)
        if len(calls) != len(case.expected) or not calls:
            case.evidence.raised = (
                f"the export's forward was called {len(calls)} times, and eager's {len(case.expected)}"
            )

    def _account_for(self, eager: EagerRunner, case: _Case) -> None:
        model = self._eager_model(eager)
        with unpatched():
            with eager.rounding_differently():
                steps = compared(self._play(model, case), case.expected, self.manifest.spec, math.inf)
            for name, each in (item for step in steps for item in step.differences.items()):
                case.evidence.rounding[name] = max(each.error, case.evidence.rounding.get(name, 0.0))
            if case.evidence.first_unexplained(self.tolerance):
                inputs = self.source.sample(case.scenario.rows, self.seed + 1)
                case.encoded = encoded_by_eager(self.source.encoder(eager.model), inputs)

    def _result(self, case: _Case) -> ScenarioResult:
        name, spec = case.scenario.name, self.manifest.spec
        if case.why_not_run:
            return ScenarioResult(name, "not run", case.why_not_run)
        if not all(bool((call.logits[:, -1] < math.inf).all()) for call in case.expected):
            return ScenarioResult(name, "failed", NOT_FINITE)
        result = judged(name, case.evidence, spec, self.tolerance)
        if result.divergence:
            inside = EncoderRunner(self.folder, self.manifest, self.settings, *self.edits, expose_sums)
            found = in_encoder(result.divergence, case.encoded, inside, self.tolerance.quiet)
            component = self.manifest.file(encoder_component(inside.spec) if found else DECODER)
            result.divergence = replace(found or result.divergence, component=Path(component).stem)
            if not found and inside.spec.feeds == "prompt" and result.divergence.layer == 0:
                result.reason += "; the encoder is right, so its rows or their positions go wrong on their way in"
        return result

    def run(self, scenarios: Sequence[WholeScenario]) -> list[ScenarioResult]:
        cases = list(map(_Case, scenarios))
        if not cases:
            return []
        progress.step("Running the whole eager model")
        eager = self.open_eager()
        for case in cases:
            self._record(eager, case)
        eager.close()

        progress.step("Running the whole export")
        model = open_whole(self.folder, self.manifest, self.settings, *self.edits)
        processor = load_processor(self.folder) or load_tokenizer(self.folder)
        for case in cases:
            if not case.why_not_run:
                self._follow(model, case, processor)
        del model

        if doubtful := [case for case in cases if case.evidence.error > self.tolerance.quiet]:
            progress.step("Looking for the cause of a difference")
            eager = self.open_eager()
            for case in doubtful:
                self._account_for(eager, case)
            eager.close()
        return list(map(self._result, cases))
