"""Replay a folder's recorded steps, and compare with eager's logits. `writing/verify.mjs` does the same in a browser.

Nothing here imports torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from exportkit.contract.guards import needs_room
from exportkit.contract.recording import ExpectedOutput, RecordedCall, RecordedGraph, RecordedScenario, RecordedStep
from exportkit.contract.report import Divergence, ScenarioResult, StepErrors
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, LOGITS, PAST_LENGTH, POSITION_IDS
from exportkit.errors import brief
from exportkit.runtime.device import Held
from exportkit.runtime.recorded_inputs import for_step, made

RunStep = Callable[[Mapping[str, Held]], Mapping[str, Held]]  # takes token ids, whatever the graph itself takes


class Graphs(NamedTuple):
    """A classifier or an embedder has only the second."""

    decoder: RunStep | None
    encoder: RunStep | None = None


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


def _step_inputs(graph: RecordedGraph, step: RecordedStep) -> dict[str, np.ndarray]:
    given = {INPUT_IDS: step.input_ids, ATTENTION_MASK: step.attention_mask, POSITION_IDS: step.position_ids}
    inputs = {name: np.array(values, np.int64) for name, values in given.items()}
    if graph.max_length:
        new, total = inputs[INPUT_IDS].shape[1], inputs[ATTENTION_MASK].shape[1]
        inputs[ATTENTION_MASK] = np.pad(inputs[ATTENTION_MASK], ((0, 0), (0, graph.max_length - total)))
        inputs[PAST_LENGTH] = np.array([total - new], np.int64)
    if graph.position_axes:
        inputs[POSITION_IDS] = np.stack([inputs[POSITION_IDS]] * graph.position_axes)
    return inputs | {each.name: for_step(each, *inputs[INPUT_IDS].shape) for each in graph.further_inputs or ()}


def _first_states(graph: RecordedGraph, scenario: RecordedScenario) -> dict[str, Held]:
    """A first step may have a past, which its mask then hides."""
    step, states = scenario.steps[0], dict[str, Held]()
    rows, past = len(step.input_ids), len(step.attention_mask[0]) - len(step.input_ids[0])
    for state in graph.states:
        shape = [rows, *state.empty_shape]
        if past and not state.bounded:
            shape[shape.index(0)] = past
        states[state.past] = np.full(shape, math.nan if scenario.junk and state.bounded else 0, state.dtype)
    return states


def replay_overflow(run: RunStep, graph: RecordedGraph, length: int) -> ScenarioResult:
    """A step that would end one token past a static cache must raise, or give NaN where a kernel can't raise."""
    scenario, name = graph.scenarios[0], "cache-overflow"
    step = scenario.steps[0]
    try:
        inputs = _step_inputs(graph, step) | {PAST_LENGTH: np.array([length + 1 - len(step.input_ids[0])], np.int64)}
        is_refused = np.isnan(np.asarray(run({**inputs, **_first_states(graph, scenario)})[LOGITS])).all()
    except Exception as error:
        if not needs_room(error):
            return ScenarioResult(name, "failed", f"a step past the end raised another error: {brief(error)}")
        is_refused = True
    if not is_refused:
        return ScenarioResult(name, "failed", f"the graph took {length + 1} tokens into a cache of {length}")
    return ScenarioResult(name, "passed")


def _replay_scenario(run: RunStep, graph: RecordedGraph, scenario: RecordedScenario, bound: float) -> ScenarioResult:
    result = ScenarioResult(scenario.name, "passed")
    past = _first_states(graph, scenario)
    for step in scenario.steps:
        try:
            outputs = run({**_step_inputs(graph, step), **past})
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


def _output_difference(output: np.ndarray, expected: ExpectedOutput) -> float:
    if list(output.shape) != expected.shape:
        return math.inf
    differences = output.reshape(-1)[expected.indices] - np.array(expected.values)
    return float(np.abs(differences).max()) if np.isfinite(differences).all() else math.inf


def _replay_call(run: RunStep, call: RecordedCall, bound: float) -> ScenarioResult:
    try:
        outputs = run({each.name: made(each) for each in call.inputs})
        absolute = {each.name: _output_difference(np.asarray(outputs[each.name]), each) for each in call.expected}
    except Exception as error:
        return ScenarioResult(call.name, "failed", f"the call raised: {brief(error)}")
    errors = {each.name: absolute[each.name] / each.scale for each in call.expected}
    result, worst = ScenarioResult(call.name, "passed"), max(errors, key=errors.__getitem__)
    result.steps.append(StepErrors("call", errors))
    if errors[worst] > bound:
        result.status, result.divergence = "failed", Divergence("call", worst, None, errors[worst], absolute[worst])
    return result


def replay(graphs: Graphs, graph: RecordedGraph, bound: float, widened: bool = True) -> list[ScenarioResult]:
    """`widened` takes a scenario's own bound where that is wider."""
    results = []
    for call in graph.calls:
        assert graphs.encoder is not None
        results.append(_replay_call(graphs.encoder, call, max(bound, call.tolerance) if widened else bound))
    for each in graph.scenarios:
        assert graphs.decoder is not None
        results.append(_replay_scenario(graphs.decoder, graph, each, max(bound, each.tolerance) if widened else bound))
    return results
