"""Play a scenario on the eager model, and find out whether eager agrees with itself on it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from exportkit.errors import brief
from exportkit.parity.compare import TOLERANCE, Difference, difference, differences, slimmed, watched
from exportkit.parity.scenarios import Scenario, Step
from exportkit.runtime.eager import EagerRunner
from exportkit.runtime.runner import Feed, Memory, Output, Runner
from exportkit.spec import ROPE_SWITCH

_JOLTS = 2


@dataclass
class Reference:
    outputs: list[Output] = field(default_factory=list)  # slimmed, one for each step
    excuse: str = ""


def take(runner: Runner, step: Step, past: Memory | None) -> Output:
    return runner.run(step.feed, past if past is None or step.order is None else past.reordered(step.order))


def play(runner: Runner, scenario: Scenario) -> Iterator[Output]:
    """Each step's output, with the runner's own cache fed back."""
    past = None
    for step in scenario.steps:
        output = take(runner, step, past)
        yield output
        past = output.memory


def _self_disagreement(eager: EagerRunner, scenario: Scenario, outputs: list[Output]) -> str:
    """Compare the cached steps with one pass over the whole sequence, and a left-padded row with its solo run."""
    steps = scenario.steps
    if steps[-1].feed.passes(eager.found.spec.thresholds.get(ROPE_SWITCH)):
        return ""  # past the switch, cached keys keep their old rotation by design
    if len(steps) == 1 and steps[0].feed.mask.all():
        return ""
    start = max((index for index, step in enumerate(steps) if step.order is not None), default=0)
    ids = steps[0].feed.tokens
    for step in steps[1:]:
        ids = torch.cat([ids if step.order is None else ids[step.order], step.feed.tokens], dim=1)
    mask = steps[-1].feed.mask
    whole = eager.without_cache(Feed.of(ids, mask))
    pairs = {
        f"{step.name} with and without a cache": (
            output.logits,
            whole[:, step.feed.past : step.feed.mask.shape[1]][watched(step.feed)],
        )
        for step, output in zip(steps[start:], outputs[start:], strict=True)
    }
    for row, kept in enumerate(mask != 0):
        if not kept[0] and bool(kept[int(kept.long().argmax()) :].all()):
            solo = ids[row, kept][None]
            pairs[f"row {row} padded and alone"] = (
                whole[row, kept],
                eager.without_cache(Feed.of(solo, torch.ones_like(solo)))[0],
            )
    for what, pair in pairs.items():
        if (error := difference(*pair).error) > TOLERANCE["fp32"].limit:
            return f"eager disagrees with itself by {error:.1e}, on {what}"
    return ""


def record(eager: EagerRunner, scenario: Scenario) -> Reference:
    if scenario.excuse:
        return Reference(excuse=scenario.excuse)
    try:
        eager.restart()
        outputs = [
            slimmed(output, step.feed) for step, output in zip(scenario.steps, play(eager, scenario), strict=True)
        ]
        return Reference(outputs, _self_disagreement(eager, scenario, outputs))
    except Exception as error:
        return Reference(excuse=f"eager fails on it: {brief(error)}")


def own_rounding(eager: EagerRunner, scenario: Scenario, reference: Reference) -> dict[str, float]:
    """By tensor: how far rounding alone moves eager on these tokens. Some inputs amplify it a hundredfold."""
    found: list[dict[str, Difference]] = []
    with eager.rounding_differently():
        for _ in range(_JOLTS):
            turns = zip(scenario.steps, play(eager, scenario), reference.outputs, strict=True)
            found += [
                differences(output, expected, step.feed, eager.found.spec, False) for step, output, expected in turns
            ]
    return {name: max(step[name].error for step in found) for name in found[0]}
