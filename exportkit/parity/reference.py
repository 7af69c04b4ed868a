"""Play a scenario on the eager model, and find out whether eager agrees with itself on it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from exportkit.cache.walk import State
from exportkit.contract.spec import ROPE_SWITCH, DecoderSpec
from exportkit.errors import brief
from exportkit.parity.compare import TOLERANCE, Difference, at, difference, differences, slimmed, watched
from exportkit.parity.eager import EagerRunner
from exportkit.parity.scenarios import Scenario, Step
from exportkit.parity.tiling import PERIOD, tiled
from exportkit.runtime.runner import Feed, Memory, Output, Runner
from exportkit.tasks.probe import is_models_own

PERTURBED_RUNS = 2
_RUNS_FOR_A_TIE, _SAME_JUMP = 10, 0.05
NOT_FINITE = "eager's own output holds a NaN or an infinity"


@dataclass
class Reference:
    outputs: list[Output] = field(default_factory=list)  # slimmed, one for each step
    why_not_run: str = ""
    fault: str = ""  # why no graph can pass
    short: State | None = None  # the cache that a tiled past is made from

    def past(self, scenario: Scenario, spec: DecoderSpec) -> State | None:
        """What both sides start from. It is large, so it is made anew for each."""
        if not self.short:
            return None
        return tiled(self.short, spec.slots, scenario.steps[0].feed.past, scenario.amplify)


def take(runner: Runner, step: Step, past: Memory | None) -> Output:
    return runner.run(step.feed, past if past is None or step.order is None else past.reordered(step.order))


def play(runner: Runner, scenario: Scenario, state: State | None = None) -> Iterator[Output]:
    """Each step's output, with the runner's own cache fed back."""
    past = None if state is None else Memory(state)
    del state  # a long past is let go after the first step
    for step in scenario.steps:
        output = take(runner, step, past)
        yield output
        past = output.memory


def _self_disagreement(eager: EagerRunner, scenario: Scenario, outputs: list[Output]) -> str:
    """Compare the cached steps with one pass over the whole sequence, and a left-padded row with its solo run."""
    steps = scenario.steps
    if steps[-1].feed.passes(eager.probed.spec.thresholds.get(ROPE_SWITCH)):
        return ""  # past the switch, cached keys keep their old rotation by design
    if len(steps) == 1 and steps[0].feed.mask.all():
        return ""
    start = max((index for index, step in enumerate(steps) if step.order is not None), default=0)
    ids = steps[0].feed.tokens
    for step in steps[1:]:
        ids = torch.cat([ids if step.order is None else ids[step.order], step.feed.tokens], dim=1)
    mask = steps[-1].feed.mask
    uncached = eager.without_cache(Feed.of(ids, mask))
    pairs = {
        f"{step.name} with and without a cache": (
            output.logits,
            uncached[:, step.feed.past : step.feed.mask.shape[1]][watched(step.feed)],
        )
        for step, output in zip(steps[start:], outputs[start:], strict=True)
    }
    for row, kept in enumerate(mask != 0):
        # A decoder with cross-attention may count its padding among the positions, by design.
        if not kept[0] and not eager.probed.spec.read_only and bool(kept[int(kept.long().argmax()) :].all()):
            solo = ids[row, kept][None]
            pairs[f"row {row} padded and alone"] = (
                uncached[row, kept],
                eager.without_cache(Feed.of(solo, torch.ones_like(solo)))[0],
            )
    for what, pair in pairs.items():
        if TOLERANCE["fp32"].limit < (error := difference(*pair).error) < math.inf:
            return f"eager disagrees with itself by {error:.1e}, on {what}"
    return ""


def _is_finite(output: Output) -> bool:
    """A logit of -inf only rules a token out."""
    return bool((output.logits < math.inf).all())


def _fails_only_on_padding(eager: EagerRunner, scenario: Scenario, reference: Reference) -> bool:
    """Whether eager is finite on the same tokens unpadded. A mask of -inf makes a padded query's softmax NaN."""
    steps = scenario.steps
    if all(step.feed.mask.all() for step in steps):
        return False
    unpadded = [replace(step, feed=Feed.of(step.feed.tokens, torch.ones_like(step.feed.mask))) for step in steps]
    past = reference.past(scenario, eager.probed.spec)
    return all(map(_is_finite, play(eager, Scenario("unpadded", tuple(unpadded)), past)))


def _shortened(prefill: Step, steps: Sequence[Step]) -> Scenario:
    """These steps after the last few tokens of a long prefill."""
    total, short = 0, []
    for step in (prefill, *steps):
        tokens = step.feed.tokens[:, -PERIOD:]
        total += tokens.shape[1]
        short.append(Step(step.name, Feed.of(tokens, tokens.new_ones(len(tokens), total))))
    return Scenario("shortened", tuple(short))


def _played(eager: EagerRunner, scenario: Scenario, reference: Reference) -> None:
    eager.restart()
    if scenario.tiled:
        reference.short = dict(next(play(eager, _shortened(scenario.tiled, ()))).memory.state)
    outputs = play(eager, scenario, reference.past(scenario, eager.probed.spec))
    spec, only_new = eager.probed.spec, scenario.tiled is not None
    reference.outputs = [slimmed(next(outputs), step.feed, spec, only_new) for step in scenario.steps]
    del outputs
    turns = zip(scenario.steps, reference.outputs, strict=True)
    if broken := next((step for step, output in turns if not _is_finite(output)), None):
        if _fails_only_on_padding(eager, scenario, reference):
            reference.why_not_run = "eager disagrees with itself: it gives NaN with padding, and not without"
        else:
            reference.fault = f"{NOT_FINITE} at {broken.name}"
    elif not scenario.tiled:
        reference.why_not_run = _self_disagreement(eager, scenario, reference.outputs)


def record(eager: EagerRunner, scenario: Scenario) -> Reference:
    """Only an exception of the model's own excuses a scenario."""
    reference = Reference(why_not_run=scenario.why_not_run)
    try:
        if not scenario.why_not_run:
            _played(eager, scenario, reference)
    except Exception as error:
        if not is_models_own(error):
            raise
        reference.why_not_run = f"eager fails on it: {brief(error)}"
    if reference.why_not_run and reference.short and scenario.tiled:
        # If we filled its cache wrongly, the model fails on a short one too, and this raises.
        eager.restart()
        take(eager, _shortened(scenario.tiled, scenario.steps).steps[1], Memory(reference.short))
    return reference


def _forgetting(eager: EagerRunner, scenario: Scenario, reference: Reference) -> str:
    """Whether eager's mask reaches keys that its sliding cache drops. Its pass without a cache sees those."""
    eager.restart()
    with eager.remembering():
        outputs = play(eager, scenario, reference.past(scenario, eager.probed.spec))
        for step, output, expected in zip(scenario.steps, outputs, reference.outputs, strict=True):
            error = difference(at(output.logits, watched(step.feed)), expected.logits).error
            if TOLERANCE["fp32"].limit < error < math.inf:
                return f"eager disagrees with itself by {error:.1e}: its cache drops keys that its mask lets it see"
    return ""


def tiled_disagreement(eager: EagerRunner, scenario: Scenario, reference: Reference, count: int) -> str:
    """No pass without a cache can stand for a tiled past. So eager plays the first `count` steps after a short one,
    and all of them on a cache that drops nothing."""
    assert scenario.tiled
    short = _shortened(scenario.tiled, scenario.steps[:count])
    return record(eager, short).why_not_run or _forgetting(eager, scenario, reference)


def own_rounding(
    eager: EagerRunner, scenario: Scenario, reference: Reference, seeds: Sequence[int] = range(PERTURBED_RUNS)
) -> dict[str, float]:
    """By tensor: how far rounding alone moves eager on these tokens. Some inputs amplify it a hundredfold."""
    by_step: list[dict[str, Difference]] = []
    for seed in seeds:
        eager.restart()
        with eager.rounding_differently(seed):
            outputs = play(eager, scenario, reference.past(scenario, eager.probed.spec))
            turns = zip(scenario.steps, outputs, reference.outputs, strict=True)
            by_step += [
                differences(output, expected, step.feed, eager.probed.spec, False) for step, output, expected in turns
            ]
    return {name: max(step[name].error for step in by_step) for name in by_step[0]}


def same_jump(
    eager: EagerRunner, scenario: Scenario, reference: Reference, tensor: str, error: float
) -> dict[str, float]:
    """The own rounding of a further run that moves this tensor by this very error, if there is one.

    A near tie, in a top-k or where the model rounds its activations, tips in only some runs, and always as far.
    """
    seeds = range(PERTURBED_RUNS, PERTURBED_RUNS + _RUNS_FOR_A_TIE) if math.isfinite(error) else ()
    runs = (own_rounding(eager, scenario, reference, [seed]) for seed in seeds)
    return next((run for run in runs if math.isclose(run.get(tensor, 0.0), error, rel_tol=_SAME_JUMP)), {})
