"""The check. The eager model and the graph take turns in memory: eager, graph, eager again on the graph's caches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from exportkit import progress
from exportkit.cache.layout import with_history
from exportkit.errors import brief
from exportkit.parity.compare import Difference, at, difference, differences, watched
from exportkit.parity.reference import Reference, play, record, take
from exportkit.parity.scenarios import Scenario, Step
from exportkit.report import Divergence, ScenarioResult, StepErrors
from exportkit.runtime.eager import EagerRunner
from exportkit.runtime.runner import Memory, Output, Runner
from exportkit.spec import DecoderSpec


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

    @property
    def swaps(self) -> list[int]:
        """The first and the last step that have a past, if eager has a cache to swap."""
        count = len(self.scenario.steps)
        return sorted({1, count - 1}) if count > 1 and self.reference.outputs[0].memory.state else []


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
        step, result = case.scenario.steps[index], case.result
        found: dict[str, Difference] = differences(
            output, case.reference.outputs[index], step.feed, self._spec, last_only
        )
        result.steps.append(StepErrors(label, {name: each.error for name, each in found.items()}))
        first = next((name for name, each in found.items() if each.error > self._tolerance), None)
        if first and result.divergence is None:
            result.status = "failed"
            result.divergence = Divergence(label, first, self._layers.get(first), *found[first])
            if first != "logits" and found["logits"].error > self._tolerance:
                result.reason = f"the logits are then off by {found['logits'].absolute:.3g}"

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


def run_scenarios(
    open_eager: Callable[[], EagerRunner], subject: Subject, plan: Callable[[DecoderSpec], list[Scenario]]
) -> list[ScenarioResult]:
    progress.step("Running the eager model")
    eager = open_eager()
    spec = eager.found.spec
    cases = []
    for scenario in plan(spec):
        reference = record(eager, scenario)
        status: Any = "not run" if reference.excuse else "passed"
        cases.append(_Case(scenario, reference, ScenarioResult(scenario.name, status, reference.excuse)))
    judge, live = _Judge(spec, subject.tolerance), [case for case in cases if not case.reference.excuse]
    eager.close()

    progress.step("Running the graph")
    graph = subject.open()
    for case in live:
        judge.graph_turn(case, graph)
    del graph

    if any(case.result.status == "passed" and case.graph_caches for case in live):
        progress.step("Running the eager model on the graph's caches")
        eager = open_eager()
        for case in live:
            eager.restart()
            judge.swap(case, eager, case.graph_caches, "eager on the graph's cache")
        eager.close()

    if subject.open_inside and any(case.result.divergence for case in live):
        progress.step("Looking for the layer at fault")
        inside = subject.open_inside()
        for case in live:
            judge.narrow(case, inside)
    return [case.result for case in cases]
