"""What the check feeds a model: seeded steps that any runner can play."""

from __future__ import annotations

import fnmatch
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from exportkit.errors import InputError
from exportkit.options import CheckOptions
from exportkit.runtime.runner import Feed, Tensor
from exportkit.spec import DecoderSpec

QUICK_REACH = 512  # the farthest threshold that a check crosses without --thorough

# A step is each row's mask over its new tokens, or the order into which the rows are put before the next one.
Plan = Sequence[Sequence[str] | tuple[int, ...]]


def _decode(count: int, batch: int = 1) -> list[list[str]]:
    return [["1"] * batch] * count


_PLANS: dict[str, Plan] = {
    "empty-past": [["111111"]],
    "one-token": _decode(3),
    "decode": [["11111"], *_decode(20)],
    "long-prompt": [["1" * 70], *_decode(1)],
    "left-pad-row0": [["0000111", "1111111"], *_decode(2, 2)],
    "left-pad-row1": [["1111111", "0000111"], *_decode(2, 2)],
    "right-pad-row0": [["1110000", "1111111"], *_decode(2, 2)],
    "right-pad-row1": [["1111111", "1110000"], *_decode(2, 2)],
    "second-turn": [["11111"], *_decode(2), ["111"]],
    "second-turn-batch": [["11111"] * 2, *_decode(1, 2), ["111"] * 2],
    "second-turn-padded": [["00111", "11111"], *_decode(1, 2), ["1111", "0011"]],
    "reorder": [["1111"] * 3, (2, 0, 0), *_decode(1, 3)],
}


@dataclass(frozen=True)
class Step:
    name: str
    feed: Feed
    order: Tensor | None = None  # of the cache's rows, before this step


@dataclass(frozen=True)
class Scenario:
    name: str
    steps: tuple[Step, ...]
    excuse: str = ""  # why it can't be run


def _steps(plan: Plan, spec: DecoderSpec, seed: int) -> Iterator[Step]:
    generator = torch.Generator().manual_seed(seed)
    mask, order, index = torch.zeros(len(plan[0]), 0, dtype=torch.long), None, 0
    for rows in plan:
        if isinstance(rows, tuple):
            order = torch.tensor(rows)
            mask = mask[order]
            continue
        new = torch.tensor([[int(digit) for digit in row] for row in rows])
        ids = torch.randint(min(spec.token_count, spec.vocab_size), new.shape, generator=generator)
        kind = "prefill" if index == 0 else "decode" if new.shape[1] == 1 else "append"
        mask = torch.cat([mask, new], dim=1)
        yield Step(f"step {index} ({kind})", Feed.of(ids, mask), order)
        order, index = None, index + 1


def _from_prompt(ids: Tensor) -> Iterator[Step]:
    """All but the last two tokens at once, then those one by one."""
    whole = Feed.of(ids, torch.ones_like(ids))
    ends = range(max(ids.shape[1] - 2, 1), ids.shape[1] + 1)
    for index, end in enumerate(ends):
        yield Step(f"step {index} ({'decode' if index else 'prefill'})", whole.part(end - 1 if index else 0, end))


def scenarios_for(
    spec: DecoderSpec, options: CheckOptions, prompts: Sequence[Tensor] = (), draw: int = 0
) -> list[Scenario]:
    plans = dict(_PLANS)
    excuses: dict[str, str] = {}
    for name, size in spec.thresholds.items():
        if spec.limit and size + 4 > spec.limit:
            continue  # no sequence can cross it
        more = min(size + 2, 70, (spec.limit or 2**31) - size - 3)
        crossings = {
            name: [["1" * max(size - 2, 1)], *_decode(4), ["1" * more], *_decode(1)],
            f"{name}-prompt": [["1" * (size + 3)], *_decode(1)],
        }
        plans |= crossings
        if size > QUICK_REACH and not options.thorough:
            excuses |= dict.fromkeys(crossings, f"it lies at {size:,} tokens; --thorough runs it")

    found = []
    for name, plan in plans.items():
        steps = (
            () if name in excuses else tuple(_steps(plan, spec, zlib.crc32(f"{name} {options.seed} {draw}".encode())))
        )
        if steps and spec.limit and steps[-1].feed.mask.shape[1] > spec.limit:
            excuses[name] = f"the model holds only {spec.limit} tokens"
        found.append(Scenario(name, steps, excuses.get(name, "")))
    found += [Scenario(f"prompt-{number}", tuple(_from_prompt(ids))) for number, ids in enumerate(prompts, 1)]
    return _chosen(found, options)


def _chosen(scenarios: list[Scenario], options: CheckOptions) -> list[Scenario]:
    names = [scenario.name for scenario in scenarios]
    for pattern in (*options.only, *options.skip):
        if not fnmatch.filter(names, pattern):
            raise InputError(f"No scenario matches {pattern!r}. This model has: {', '.join(names)}.")
    only = {name for pattern in options.only or ("*",) for name in fnmatch.filter(names, pattern)}
    skipped = {name for pattern in options.skip for name in fnmatch.filter(names, pattern)}
    if not only - skipped:
        raise InputError("--scenario and --skip leave no scenario to run. Loosen one of them.")
    return [
        Scenario(each.name, (), "skipped on request") if each.name in skipped else each
        for each in scenarios
        if each.name in only
    ]
