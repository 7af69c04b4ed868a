"""Replay a folder's recorded steps, and compare with eager's logits. `writing/verify.mjs` does the same in a browser.

Nothing here imports torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from exportkit.contract.recording import RecordedGraph, RecordedScenario, RecordedStep
from exportkit.contract.report import Divergence, ScenarioResult, StepErrors
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, LOGITS, POSITION_IDS
from exportkit.errors import brief
from exportkit.runtime.device import Held

RunStep = Callable[[Mapping[str, Held]], Mapping[str, Held]]  # takes token ids, whatever the graph itself takes


def _difference(logits: np.ndarray, step: RecordedStep) -> float:
    """The largest one, less each token's mean difference, which changes no prediction and is most of what rounding
    does. A NaN among a compared token's other logits counts too."""
    largest = 0.0
    for each in step.expected:
        of_token = logits[each.row, each.token]
        differences = of_token[each.ids] - np.array(each.logits)
        if not ((of_token < math.inf).all() and np.isfinite(differences).all()):
            return math.inf
        largest = max(largest, float(np.abs(differences - differences.mean()).max()))
    return largest


def replay_scenario(run: RunStep, graph: RecordedGraph, scenario: RecordedScenario, bound: float) -> ScenarioResult:
    result = ScenarioResult(scenario.name, "passed")
    rows = len(scenario.steps[0].input_ids)
    past: dict[str, Held] = {state.past: np.zeros((rows, *state.empty_shape), state.dtype) for state in graph.states}
    for step in scenario.steps:
        given = {INPUT_IDS: step.input_ids, ATTENTION_MASK: step.attention_mask, POSITION_IDS: step.position_ids}
        try:
            outputs = run({name: np.array(values, np.int64) for name, values in given.items()} | past)
            absolute = _difference(np.asarray(outputs[LOGITS]), step)
        except Exception as error:
            result.status, result.reason = "failed", f"{step.name} raised: {brief(error)}"
            break
        result.steps.append(StepErrors(step.name, {LOGITS: absolute / step.scale}))
        if not absolute <= bound * step.scale:
            result.status = "failed"
            result.divergence = Divergence(step.name, LOGITS, None, absolute / step.scale, absolute)
            break
        past = {state.past: outputs[state.present] for state in graph.states}
    return result


def replay(run: RunStep, graph: RecordedGraph, bound: float) -> list[ScenarioResult]:
    return [replay_scenario(run, graph, scenario, max(bound, scenario.tolerance)) for scenario in graph.scenarios]
