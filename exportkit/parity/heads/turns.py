"""Eager answers each scenario, then the folder as `load` opens it. Eager comes back only to explain a difference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch

from exportkit import progress
from exportkit.contract.manifest import Manifest
from exportkit.contract.options import CheckOptions
from exportkit.contract.report import Divergence, ScenarioResult
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, LAST_HIDDEN_STATE, LOGITS
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import InputError, brief
from exportkit.parity.compare import Difference, Tolerance, at, difference
from exportkit.parity.eager import EagerRunner
from exportkit.parity.heads.scenarios import Call, HeadScenario, head_scenarios, refusal, usual_rows
from exportkit.parity.reference import NOT_FINITE
from exportkit.parity.sessions import expose_sums
from exportkit.parity.verdict import Compared, Evidence, judged
from exportkit.parity.whole.blame import encoded_by_eager, first_wrong_layer
from exportkit.patching.engine import unpatched
from exportkit.runtime.encoder import EncoderRunner
from exportkit.runtime.graph_file import GraphEdit
from exportkit.runtime.heads import open_head
from exportkit.runtime.providers import nodes_on_cpu
from exportkit.runtime.runner import Tensor
from exportkit.runtime.session import SessionSettings
from exportkit.tasks.heads import as_inputs
from exportkit.tasks.part import Encoder

Answer = Mapping[str, Tensor]


def _kept(call: Call) -> Tensor:
    return call.get(ATTENTION_MASK, torch.ones_like(call[INPUT_IDS])) != 0


def _joined(calls: Sequence[Call], answers: Sequence[Answer], names: Sequence[str]) -> Answer:
    """The rows of all calls. The states of padding mean nothing, and depend on the attention kernel."""

    def rows(name: str, call: Call, answer: Answer) -> Tensor:
        return at(answer[name], _kept(call)) if name == LAST_HIDDEN_STATE else answer[name]

    return {name: torch.cat([rows(name, *pair) for pair in zip(calls, answers, strict=True)]) for name in names}


def eager_answer(eager: EagerRunner, call: Call, rounding_differently: bool = False) -> Answer:
    """With the model's own defaults. Some base models can't start a cache by themselves."""
    eager.restart()
    with unpatched(), torch.no_grad(), eager.rounding_differently() if rounding_differently else nullcontext():
        try:
            return eager.model.answer(call)
        except MemoryError:
            raise
        except Exception:
            return eager.model.encode(call)


def _require_same_ports(exported: DecoderSpec, model: DecoderSpec, name: str) -> None:
    def outline(spec: DecoderSpec) -> list[str]:
        assert spec.encoder is not None
        outputs = " and ".join(f"{port.name} of width {port.axes[-1]}" for port in spec.encoder.outputs)
        return [outputs, f"pad_token_id {spec.encoder.pad_token_id}"]

    for ours, theirs in zip(outline(exported), outline(model), strict=True):
        if ours != theirs:
            raise InputError(f"The graph has {ours}, and {name} has {theirs}. Pass the model that was exported.")


@dataclass
class _Case:
    scenario: HeadScenario
    why_not_run: str
    expected: Answer = field(default_factory=dict)
    evidence: Evidence = field(default_factory=Evidence)
    layers: list[list[Tensor]] = field(default_factory=list)  # by call, and only where the scenario has failed


@dataclass
class HeadCheck:
    name: str  # of the source
    open_eager: Callable[[], EagerRunner]
    folder: Path
    manifest: Manifest
    settings: SessionSettings
    edits: Sequence[GraphEdit]
    tolerance: Tolerance
    fallbacks: dict[str, list[str]] = field(default_factory=dict)
    _usual_logit: float = 0.0

    @property
    def _names(self) -> list[str]:
        assert self.manifest.spec.encoder is not None
        return [port.name for port in self.manifest.spec.encoder.outputs]

    def _by_eager(self, eager: EagerRunner, scenario: HeadScenario, rounding_differently: bool = False) -> Answer:
        answers = [eager_answer(eager, call, rounding_differently) for call in scenario.calls]
        return _joined(scenario.calls, answers, self._names)

    def _differences(self, actual: Answer, expected: Answer) -> dict[str, Difference]:
        """The few logits of a long call may all lie near 0 by chance, so theirs is no scale below the usual one."""
        by_name = {name: difference(actual[name], expected[name]) for name in expected}
        if LOGITS in by_name and self._usual_logit:
            error, absolute = by_name[LOGITS]
            by_name[LOGITS] = Difference(min(error, absolute / self._usual_logit), absolute)
        return by_name

    def _record(self, eager: EagerRunner, case: _Case) -> None:
        try:
            case.expected = self._by_eager(eager, case.scenario)
        except MemoryError:
            raise
        except Exception as error:
            case.why_not_run = f"eager fails on it: {brief(error)}"

    def _follow(self, model: torch.nn.Module, case: _Case) -> None:
        calls = case.scenario.calls
        try:
            actual = _joined(calls, [model(**call) for call in calls], self._names)
        except Exception as error:
            case.evidence.raised = f"the export raised {type(error).__name__}: {brief(error)}"
            return
        step = f"{sum(len(call[INPUT_IDS]) for call in calls)} x {calls[0][INPUT_IDS].shape[1]} tokens"
        case.evidence.steps = [Compared(step, self._differences(actual, case.expected), [])]

    def _whole_call(self, call: Call) -> Call:
        assert self.manifest.spec.encoder is not None
        return as_inputs(self.manifest.spec.encoder, call[INPUT_IDS]) | call

    def _account_for(self, eager: EagerRunner, case: _Case) -> None:
        moved = self._differences(self._by_eager(eager, case.scenario, rounding_differently=True), case.expected)
        case.evidence.rounding = {name: each.error for name, each in moved.items()}
        if case.evidence.first_unexplained(self.tolerance) and (graph := eager.probed.spec.encoder):
            for call in case.scenario.calls:
                eager.restart()
                with unpatched():
                    (encoded,) = encoded_by_eager(Encoder(eager.model, graph, ()), self._whole_call(call))
                case.layers.append(encoded.layers)

    def _wrong_layer(self, case: _Case, divergence: Divergence) -> int | None:
        inside = EncoderRunner(self.folder, self.manifest, self.settings, *self.edits, expose_sums)
        alike, found = max(self.tolerance.quiet, min(divergence.error, 1) / 10), []
        for call, layers in zip(case.scenario.calls, case.layers, strict=True):
            sums = [each for each in inside.run(call).values() if each.is_floating_point()]
            kept = _kept(call)
            shaped = [each.view(layers[0].shape) for each in sums if layers and each.numel() == layers[0].numel()]
            layers, shaped = ([at(each, kept) for each in tensors] for tensors in (layers, shaped))
            found.append(first_wrong_layer(layers, shaped, alike))
        return min((layer for layer in found if layer is not None), default=None)

    def _result(self, case: _Case) -> ScenarioResult:
        name = case.scenario.name
        if case.why_not_run:
            return ScenarioResult(name, "not run", case.why_not_run)
        if not all(bool(each.isfinite().all()) for each in case.expected.values()):
            return ScenarioResult(name, "failed", NOT_FINITE)
        result = judged(name, case.evidence, self.manifest.spec, self.tolerance)
        if found := result.divergence:
            layer = self._wrong_layer(case, found)
            result.divergence = Divergence(found.step, found.tensor, layer, found.error, found.absolute)
        return result

    def _require_runnable(self, prompts: Sequence[Tensor]) -> None:
        spec = self.manifest.spec
        for number, ids in enumerate(prompts, 1):
            if (token := int(ids.max())) >= spec.token_count:
                raise InputError(
                    f"Prompt {number} has token {token}, and the embedding table has only {spec.token_count} rows. "
                    "Remove it, or export with the model's own --tokenizer."
                )
            if reason := refusal(spec, 1, ids.shape[1]):
                raise InputError(f"Prompt {number} has {ids.shape[1]} tokens, and {reason}. Shorten it.")

    def run(self, options: CheckOptions, prompts: Sequence[Tensor]) -> list[ScenarioResult]:
        self._require_runnable(prompts)
        cases = [_Case(each, each.why_not_run) for each in head_scenarios(self.manifest.spec, options, prompts)]
        progress.step("Running the eager model")
        eager = self.open_eager()
        _require_same_ports(self.manifest.spec, eager.probed.spec, self.name)
        if LOGITS in self._names and (usual := usual_rows(self.manifest.spec)).calls:
            self._usual_logit = float(self._by_eager(eager, usual)[LOGITS].nan_to_num(0, 0, 0).abs().mean())
        for case in cases:
            if not case.why_not_run:
                self._record(eager, case)
        eager.close()

        progress.step("Running the export")
        model = open_head(self.folder, self.manifest, self.settings, *self.edits)
        self.fallbacks = nodes_on_cpu(model.encoder_runner.session, self.settings.names)
        for case in cases:
            if not case.why_not_run:
                self._follow(model, case)
        del model

        if doubtful := [case for case in cases if case.evidence.error > self.tolerance.quiet]:
            progress.step("Looking for the cause of a difference")
            eager = self.open_eager()
            for case in doubtful:
                self._account_for(eager, case)
            eager.close()
        return list(map(self._result, cases))
