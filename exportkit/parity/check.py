"""The check. The eager model and the graph take turns in memory: eager, graph, eager again on the graph's caches."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from exportkit import progress
from exportkit.cache.layout import with_history
from exportkit.errors import brief
from exportkit.parity.compare import Difference, at, difference, differences, watched, wrong_rows
from exportkit.parity.reference import Reference, own_rounding, play, record, take
from exportkit.parity.scenarios import Scenario, Step
from exportkit.report import Divergence, ScenarioResult, Status, StepErrors
from exportkit.runtime.eager import EagerRunner
from exportkit.runtime.flat import FlatRunner
from exportkit.runtime.runner import Memory, Output, Runner
from exportkit.runtime.threads import torch_threads
from exportkit.spec import DecoderSpec

Plan = Callable[[DecoderSpec, int], list[Scenario]]  # the scenarios for a model, and for one draw of their tokens
_DRAWS = 3
_ROUNDING_SPREAD = 3  # between two equally valid roundings of one input


@dataclass(frozen=True)
class Subject:
    """Something to check. Its runners are opened only for their turn."""

    open: Callable[[], Runner]
    tolerance: float
    open_inside: Callable[[], Runner] | None = None  # a runner that also returns its activations


@dataclass
class _Case:
    scenario: Scenario
    reference: Reference
    result: ScenarioResult
    graph_caches: dict[int, Memory] = field(default_factory=dict)  # before the steps at which the sides swap
    too_sensitive: bool = False

    @property
    def swaps(self) -> list[int]:
        """The steps before which the sides swap caches: each append, and the last. None if eager has no cache."""
        steps = self.scenario.steps if self.reference.outputs[0].memory.state else ()
        return [
            index for index, step in enumerate(steps) if index and (step is steps[-1] or step.feed.kept.shape[1] > 1)
        ]


def _portable(memory: Memory, step: Step, spec: DecoderSpec) -> Memory:
    """One side's cache in the form that the other takes."""
    axes = {slot.key: slot.axis for slot in spec.slots}
    return Memory(
        {
            key: with_history(each, axes[key] or 0, step.feed.past * bool(axes[key]))
            for key, each in memory.state.items()
        }
    )


class _Judge:
    def __init__(self, spec: DecoderSpec, tolerance: float) -> None:
        self._spec, self._tolerance = spec, tolerance
        self._layers = {slot.present: slot.layer for slot in spec.slots}

    def note(self, case: _Case, index: int, label: str, output: Output, last_only: bool) -> None:
        step, result, expected = case.scenario.steps[index], case.result, case.reference.outputs[index]
        found: dict[str, Difference] = differences(output, expected, step.feed, self._spec, last_only)
        result.steps.append(StepErrors(label, {name: each.error for name, each in found.items()}))
        first = next((name for name, each in found.items() if each.error > self._tolerance), None)
        if first and result.divergence is None:
            result.status = "failed"
            result.divergence = Divergence(label, first, self._layers.get(first), *found[first])
            if first != "logits" and found["logits"].error > self._tolerance:
                result.reason = f"the logits are then off by {found['logits'].absolute:.3g}"
            if len(step.feed.mask) > 1 and (
                rows := wrong_rows(output, expected, step.feed, last_only, self._tolerance)
            ):
                result.reason = "; ".join(filter(None, [result.reason, f"wrong rows: {', '.join(map(str, rows))}"]))

    def attempt(self, case: _Case, runner: Runner, turns: Iterator[tuple[int, str, Callable[[], Output]]]) -> None:
        for index, label, run in turns:
            try:
                output = run()
            except Exception as error:
                if case.result.status != "failed":
                    case.result.status, case.result.reason = "failed", f"{label} raised: {brief(error)}"
                return
            self.note(case, index, label, output, runner.last_only)

    def graph_turn(self, case: _Case, graph: Runner) -> None:
        steps, outputs = case.scenario.steps, play(graph, case.scenario)

        def own(index: int) -> Output:
            output = next(outputs)
            if index + 1 in case.swaps:
                case.graph_caches[index + 1] = output.memory
            return output

        self.attempt(case, graph, ((index, step.name, lambda i=index: own(i)) for index, step in enumerate(steps)))  # type: ignore[misc]
        caches = {index: case.reference.outputs[index - 1].memory for index in case.swaps}
        self.swap(case, graph, caches, "the graph on eager's cache")

    def swap(self, case: _Case, runner: Runner, caches: dict[int, Memory], what: str) -> None:
        def turns() -> Iterator[Any]:
            for index, memory in caches.items():
                step = case.scenario.steps[index]
                yield (
                    index,
                    f"{step.name}, {what}",
                    lambda s=step, m=memory: take(runner, s, _portable(m, s, self._spec)),
                )

        if case.result.status == "passed":
            self.attempt(case, runner, turns())

    def narrow(self, case: _Case, inside: Runner) -> None:
        """A fault after a layer's cache shows first in the next layer's. Walk back to the last right input."""
        divergence, steps = case.result.divergence, case.scenario.steps
        index = next((i for i, step in enumerate(steps) if divergence and step.name == divergence.step), None)
        if divergence is None or index is None:
            return
        expected, chosen = case.reference.outputs[index].activations, watched(steps[index].feed)
        output = next(each for turn, each in enumerate(play(inside, case.scenario)) if turn == index)
        values = [at(each, chosen) for each in output.activations if each.is_floating_point()]
        shown = len(expected) if divergence.layer is None else divergence.layer
        floor = max((layer for layer in self._layers.values() if layer < shown), default=0)
        if shown > len(expected) or not any(each.shape == expected[0].shape for each in values):
            return
        for layer in range(floor, shown):
            if all(difference(each, expected[layer]).error > self._tolerance / 4 for each in values):
                case.result.divergence = Divergence(**vars(divergence) | {"layer": layer})
                return


def _excuse_rounding(case: _Case, eager: EagerRunner) -> None:
    """A difference no larger than eager's own rounding says nothing of the graph."""
    error, rounding = case.result.error or 0.0, own_rounding(eager, case.scenario, case.reference)
    if math.isfinite(rounding) and error <= _ROUNDING_SPREAD * rounding:
        reason = f"eager disagrees with itself: rounding alone moves it by {rounding:.1e} on these tokens"
        case.result, case.too_sensitive = ScenarioResult(case.scenario.name, "not run", reason), True


def _run(open_eager: Callable[[], EagerRunner], subject: Subject, plan: Plan, draw: int) -> list[_Case]:
    progress.step("Running the eager model")
    eager = open_eager()
    spec = eager.found.spec
    cases = []
    for scenario in plan(spec, draw):
        reference = record(eager, scenario)
        status: Status = "not run" if reference.excuse else "passed"
        cases.append(_Case(scenario, reference, ScenarioResult(scenario.name, status, reference.excuse)))
    judge, live = _Judge(spec, subject.tolerance), [case for case in cases if not case.reference.excuse]
    eager.close()

    progress.step("Running the graph")
    graph = subject.open()
    with torch_threads(None if isinstance(graph, FlatRunner) else 1):  # torch's idle threads would spin beside it
        for case in live:
            judge.graph_turn(case, graph)
    del graph

    if any(case.graph_caches or case.result.divergence for case in live):
        progress.step("Running the eager model on the graph's caches")
        eager = open_eager()
        for case in live:
            eager.restart()
            judge.swap(case, eager, case.graph_caches, "eager on the graph's cache")
            if case.result.divergence:
                _excuse_rounding(case, eager)
        eager.close()

    if subject.open_inside and any(case.result.divergence for case in live):
        progress.step("Looking for the layer at fault")
        inside = subject.open_inside()
        for case in live:
            judge.narrow(case, inside)
    return cases


def among(plan: Plan, names: Container[str]) -> Plan:
    return lambda spec, draw: [scenario for scenario in plan(spec, draw) if scenario.name in names]


def run_scenarios(open_eager: Callable[[], EagerRunner], subject: Subject, plan: Plan) -> list[ScenarioResult]:
    """A scenario whose tokens turn out too sensitive to rounding is played again with others."""
    results: dict[str, ScenarioResult] = {}
    for draw in range(_DRAWS):
        cases = _run(open_eager, subject, plan, draw)
        results |= {case.scenario.name: case.result for case in cases}
        again = {case.scenario.name for case in cases if case.too_sensitive}
        if not again:
            break
        plan = among(plan, again)
    return list(results.values())
