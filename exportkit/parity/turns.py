"""The check. The eager model and the graph take turns in memory: eager, graph, eager again on the graph's caches."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from exportkit import progress
from exportkit.cache.walk import with_history
from exportkit.contract.manifest import Manifest
from exportkit.contract.report import Divergence, ScenarioResult
from exportkit.contract.signature import LOGITS
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import ExportError, ExportkitError, brief
from exportkit.parity.compare import Tolerance, at, difference, differences, handed_over, watched, wrong_rows
from exportkit.parity.eager import EagerRunner
from exportkit.parity.fixed_mask import take_with_fixed_mask, takes_fixed_mask
from exportkit.parity.reference import (
    PERTURBED_RUNS,
    Reference,
    own_rounding,
    play,
    record,
    same_jump,
    take,
    tiled_disagreement,
)
from exportkit.parity.scenarios import Scenario
from exportkit.parity.shipped import is_refused, play_as_loaded
from exportkit.parity.verdict import Compared, Evidence, judged
from exportkit.runtime.flat import FlatRunner
from exportkit.runtime.onnx import OnnxRunner
from exportkit.runtime.packed import window_refusal
from exportkit.runtime.runner import Memory, Output, Runner
from exportkit.system.threads import torch_threads

ScenarioMaker = Callable[
    [DecoderSpec, int], list[Scenario]
]  # the scenarios for a model, and for one draw of their tokens
_DRAWS = 3
_MOST_TIES = 3  # scenarios of one check. Where more are far off, no time goes into looking for near ties


@dataclass(frozen=True)
class Subject:
    """Something to check. Its runners are opened only for their turn."""

    open: Callable[[], Runner]
    tolerance: Tolerance
    open_inside: Callable[[], Runner] | None = None  # a runner that also returns its activations
    manifest: Manifest | None = None  # of a folder that `load` would run
    on_passed: Callable[[Scenario, Sequence[Output]], None] | None = None  # is given eager's outputs
    around: Callable[[], AbstractContextManager[None]] = nullcontext  # its turn


@dataclass
class _Case:
    scenario: Scenario
    reference: Reference
    spec: DecoderSpec
    tolerance: Tolerance
    evidence: Evidence = field(default_factory=Evidence)
    graph_caches: dict[int, Memory] = field(default_factory=dict)  # before the steps at which the sides swap
    refused: str = ""  # why the graph raises on a step by design, once it was seen to

    @property
    def swaps(self) -> list[int]:
        """The steps before which the sides swap caches: each append, and the last. None if they start from one."""
        steps = () if self.scenario.tiled else self.scenario.steps
        return [
            index for index, step in enumerate(steps) if index and (step is steps[-1] or step.feed.kept.shape[1] > 1)
        ]

    @property
    def is_far_off(self) -> bool:
        return self.evidence.error > self.tolerance.limit

    @property
    def further_passes(self) -> int:
        """That eager's second turn is likely to take."""
        reruns = PERTURBED_RUNS if self.evidence.error > self.tolerance.quiet else 0
        return len(self.graph_caches) + reruns * len(self.scenario.steps)

    @contextmanager
    def _attempting(self, label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.evidence.raised = f"{label} raised: {brief(error)}"

    def _note(self, index: int, label: str, output: Output, runner: Runner) -> None:
        feed, expected = self.scenario.steps[index].feed, self.reference.outputs[index]
        by_tensor = differences(output, expected, feed, self.spec, runner.last_only)
        by_row = len(feed.mask) > 1 and by_tensor[LOGITS].error > self.tolerance.quiet
        rows = wrong_rows(output, expected, feed, runner.last_only, self.tolerance.quiet) if by_row else []
        self.evidence.steps.append(Compared(label, by_tensor, rows))
        progress.advance(0 if isinstance(runner, EagerRunner) else 1)  # which counts its own passes

    def _play(self, runner: Runner, manifest: Manifest | None = None) -> Iterator[Output]:
        past = self.reference.past(self.scenario, self.spec)
        return play_as_loaded(runner, manifest, self.scenario, past) if manifest else play(runner, self.scenario, past)

    def graph_turn(self, graph: Runner, manifest: Manifest | None) -> None:
        """Our own folders run as `load` runs them. The swaps then take the plain path of other runtimes."""
        outputs = self._play(graph, manifest)
        for index, step in enumerate(self.scenario.steps):
            if manifest and (reason := window_refusal(manifest.graph, step.feed)):
                with self._attempting(step.name):
                    if is_refused(outputs):
                        self.refused = f"the graph refuses {step.name}, as it must: {reason}"
                    else:
                        self.evidence.raised = f"the graph must refuse {step.name}, and did not: {reason}"
                return
            with self._attempting(step.name):
                self._note(index, step.name, output := next(outputs), graph)
            if self.evidence.raised:
                return
            if index + 1 in self.swaps:
                own = self.reference.outputs[index].memory.state
                self.graph_caches[index + 1] = handed_over(output.memory.state, own)
        if manifest and self.scenario.chunk and self.evidence.error <= self.tolerance.limit:
            first = self.scenario.steps[0]
            with self._attempting(label := f"{first.name}, in one plain call"):
                self._note(0, label, take(graph, first, None), graph)
        self._swap(
            graph, {index: self.reference.outputs[index - 1].memory for index in self.swaps}, "the graph on eager's"
        )
        if isinstance(graph, OnnxRunner) and graph.packs_rows and not self.scenario.tiled:
            self._with_fixed_masks(graph)

    def _with_fixed_masks(self, graph: OnnxRunner) -> None:
        for index, past in {0: None, **self.graph_caches}.items():
            if self.evidence.raised or self.evidence.error > self.tolerance.limit:
                return
            if takes_fixed_mask(graph.spec, step := self.scenario.steps[index]):
                with self._attempting(label := f"{step.name}, with a mask of fixed length"):
                    self._note(index, label, take_with_fixed_mask(graph, step, past), graph)

    def eager_turn(self, eager: EagerRunner, may_be_a_tie: bool) -> None:
        eager.restart()
        self._swap(eager, self.graph_caches, "eager on the graph's")
        if self.evidence.error > self.tolerance.quiet:
            self.evidence.rounding = own_rounding(eager, self.scenario, self.reference)
        if may_be_a_tie and self.is_far_off and (wrong := self.evidence.first_unexplained(self.tolerance)):
            tensor, rounding = wrong[1], self.evidence.rounding
            error = max(step.differences[tensor].error for step in self.evidence.steps)
            for name, each in same_jump(eager, self.scenario, self.reference, tensor, error).items():
                rounding[name] = max(rounding[name], each)
        if self.scenario.tiled and (wrong := self.evidence.first_unexplained(self.tolerance)):
            count = self.evidence.steps.index(wrong[0]) + 1
            self.reference.why_not_run = tiled_disagreement(eager, self.scenario, self.reference, count)

    def _swap(self, runner: Runner, caches: dict[int, Memory], whose: str) -> None:
        axes = {slot.key: slot.layout.sequence_axis for slot in self.spec.slots}
        for index, memory in caches.items():
            if self.evidence.raised or self.evidence.error > self.tolerance.limit:
                return
            step = self.scenario.steps[index]
            with self._attempting(label := f"{step.name}, {whose} cache"):
                state = {
                    key: with_history(each, axis, step.feed.past) if (axis := axes[key]) else each
                    for key, each in memory.state.items()
                }
                self._note(index, label, take(runner, step, Memory(state)), runner)

    def narrowed(self, divergence: Divergence, inside: Runner) -> Divergence:
        """A fault after a layer's cache shows first in the next layer's. Find the first layer whose output is wrong."""
        names = [step.name for step in self.scenario.steps]
        if divergence.step not in names:
            return divergence
        index = names.index(divergence.step)
        expected, chosen = self.reference.outputs[index].activations, watched(self.scenario.steps[index].feed)
        output = next(each for turn, each in enumerate(self._play(inside)) if turn == index)
        values = [at(each, chosen) for each in output.activations if each.is_floating_point()]
        shown = len(expected) if divergence.layer is None else divergence.layer
        if not 0 < shown <= len(expected) or not any(each.shape == expected[0].shape for each in values):
            return divergence
        alike = min(divergence.error, self.tolerance.limit) / 10
        by_tensor = self.evidence.steps[index].differences
        state, new = self.reference.outputs[index].memory.state, chosen.shape[1]
        slots = [slot for slot in self.spec.slots if slot.present in by_tensor and slot.layer < shown]
        # Where eager keeps only a window, the tokens before it may be wrong unseen.
        slots = [slot for slot in slots if not slot.role.is_attention or state[slot.key].shape[2] >= new]
        sound = {slot.layer for slot in slots} - {slot.layer for slot in slots if by_tensor[slot.present].error > alike}
        for layer in range(max(sound, default=0), shown):
            if all(difference(each, expected[layer]).error > alike for each in values):
                return replace(divergence, layer=layer)
        return divergence

    def result(self) -> ScenarioResult:
        if self.reference.why_not_run:
            return ScenarioResult(self.scenario.name, "not run", self.reference.why_not_run)
        if self.reference.fault:
            return ScenarioResult(self.scenario.name, "failed", self.reference.fault)
        result = judged(self.scenario.name, self.evidence, self.spec, self.tolerance)
        is_cut_short = self.refused and result.status == "passed"
        return ScenarioResult(self.scenario.name, "not run", self.refused) if is_cut_short else result


@contextmanager
def _stopping(scenario: Scenario) -> Iterator[None]:
    """An error in the check itself ends it, with no verdict."""
    try:
        yield
    except ExportkitError:
        raise
    except Exception as error:
        raise ExportError(
            f"The check broke down in {scenario.name} ({type(error).__name__}: {brief(error)}), so it has no verdict. "
            "If memory ran out, free some, or leave that scenario out with --skip. Otherwise please report it."
        ) from error


def _played(
    open_eager: Callable[[], EagerRunner], subject: Subject, make_scenarios: ScenarioMaker, draw: int
) -> list[_Case]:
    def first_turn(scenario: Scenario, eager: EagerRunner) -> _Case:
        with _stopping(scenario):
            return _Case(scenario, record(eager, scenario), eager.probed.spec, subject.tolerance)

    def second_turn(case: _Case, eager: EagerRunner) -> None:
        with _stopping(case.scenario):
            case.eager_turn(eager, may_be_a_tie=are_few)

    eager = open_eager()
    scenarios = make_scenarios(eager.probed.spec, draw)
    tasks = [partial(first_turn, scenario) for scenario in scenarios]
    cases = eager.play("Running the eager model", tasks, [len(scenario.steps) + 1 for scenario in scenarios])
    live = [case for case in cases if not (case.reference.why_not_run or case.reference.fault)]
    eager.close()

    graph = subject.open()
    with (
        progress.long_step("Running the graph", sum(len(case.scenario.steps) + len(case.swaps) for case in live)),
        torch_threads(None if isinstance(graph, FlatRunner) else 1),  # torch's idle threads would spin beside it
        subject.around(),
    ):
        for case in live:
            with _stopping(case.scenario):
                case.graph_turn(graph, subject.manifest)
    del graph

    if any(case.graph_caches or case.evidence.error > subject.tolerance.quiet for case in live):
        eager = open_eager()
        are_few = sum(case.is_far_off for case in live) <= _MOST_TIES
        again = [partial(second_turn, case) for case in live]
        eager.play("Running the eager model on the graph's caches", again, [case.further_passes for case in live])
        eager.close()
    return cases


def among(make_scenarios: ScenarioMaker, names: Container[str]) -> ScenarioMaker:
    return lambda spec, draw: [scenario for scenario in make_scenarios(spec, draw) if scenario.name in names]


def run_scenarios(
    open_eager: Callable[[], EagerRunner], subject: Subject, make_scenarios: ScenarioMaker
) -> list[ScenarioResult]:
    """A scenario whose tokens turn out too sensitive to rounding is played again with others."""
    cases: dict[str, _Case] = {}
    for draw in range(_DRAWS):
        cases |= {case.scenario.name: case for case in _played(open_eager, subject, make_scenarios, draw)}
        again = {name for name, case in cases.items() if case.evidence.too_sensitive(subject.tolerance)}
        if not again:
            break
        make_scenarios = among(make_scenarios, again)
    results = [case.result() for case in cases.values()]
    for case, result in zip(cases.values(), results, strict=True):
        if subject.on_passed and result.status == "passed":
            subject.on_passed(case.scenario, case.reference.outputs)
    if subject.open_inside and any(result.divergence for result in results):
        progress.step("Looking for the layer at fault")
        inside = subject.open_inside()
        for result in results:
            result.divergence = result.divergence and cases[result.name].narrowed(result.divergence, inside)
    return results
