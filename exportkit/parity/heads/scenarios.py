"""What the check feeds a classifier or an embedder.

A classifier shows one token of each row, through a few logits. So a short scenario has several calls, each with tokens
of its own, and their rows are judged together.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from exportkit.contract.options import CheckOptions
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, PROMPT_LENGTH
from exportkit.contract.spec import DecoderSpec, EncoderSpec
from exportkit.parity.reach import QUICK_REACH
from exportkit.parity.scenarios import SKIPPED, chosen
from exportkit.runtime.runner import Tensor
from exportkit.system.resources import available_memory, size_text
from exportkit.tasks.heads import as_inputs

Call = dict[str, Tensor]

_ROWS, _TOKENS = 8, 300  # a scenario is repeated until it has as many of either
_FAR, _FAR_PADDED = 600, 300
_REACH = 2048  # of a threshold without --thorough, and of `far` with it
_NEAR = 80
_FLOATS_BY_SCORE = 4  # held at once by eager attention

# A row has a sign for each place: a token, padding, the padding's id under a mask of 1, or another id under one of 0.
_TOKEN, _PADDING, _UNMASKED_PADDING, _MASKED_TOKEN = "1", "0", "p", "x"
_PLANS = {
    "one-token": ["1"],
    "one-token-batch": ["1"] * 4,
    "one-row": ["111111"],
    "batch": ["1111111"] * 3,
    "no-mask": ["111p111", "11111pp", "1111111"],
    "left-pad": ["0" * 24 + "1" * 12, "1" * 36, "0" * 35 + "1"],
    "right-pad": ["1110000", "1111111", "1000000"],
    "left-pad-one-row": ["0001111"],
    "right-pad-one-row": ["1111000"],
    "both-pads": ["0011100", "1100111", "0111111"],
    "pad-token-in-text": ["11p1111", "11111p0", "00p111p"],
    "other-pad-token": ["1111xxx", "xxx1111", "1111111"],
    "long": ["1" * 70],
}


@dataclass(frozen=True)
class HeadScenario:
    name: str
    calls: tuple[Call, ...]
    why_not_run: str = ""


def refusal(spec: DecoderSpec, batch: int, length: int) -> str | None:
    if spec.limit and length > spec.limit:
        return f"the model holds only {spec.limit} tokens"
    reason = spec.refusal(batch, length, length)
    return reason and f"the graph does not take its sizes. {reason}"


@dataclass(frozen=True)
class _Planner:
    spec: DecoderSpec
    graph: EncoderSpec
    options: CheckOptions

    def _call(self, rows: Sequence[str], generator: torch.Generator) -> Call:
        def among(*signs: str) -> Tensor:
            return torch.tensor([[sign in signs for sign in row] for row in rows])

        mask, count = among(_TOKEN, _UNMASKED_PADDING).long(), self.spec.token_count
        ids = torch.randint(count, mask.shape, generator=generator)
        if (padding := self.graph.pad_token_id) is not None and 0 <= padding < count:
            ids = ids.masked_fill(ids == padding, (padding + 1) % count)
            ids = ids.masked_fill(among(_PADDING, _UNMASKED_PADDING), padding)
        call = as_inputs(self.graph, ids) | {ATTENTION_MASK: mask}
        if PROMPT_LENGTH in call:
            call[PROMPT_LENGTH] = (torch.rand(len(ids), generator=generator) * mask.sum(1)).long()
        return call

    def made(self, name: str, rows: Sequence[str]) -> HeadScenario:
        plans = [[row] for row in rows] if self.graph.takes_one_row else [rows]
        batch, length = len(plans[0]), len(rows[0])
        if reason := refusal(self.spec, batch, length) or self._out_of_reach(batch, length):
            return HeadScenario(name, (), reason)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {self.options.seed}".encode()))
        repeats = math.ceil(min(_ROWS, _TOKENS / length) / len(rows))
        calls = [self._call(plan, generator) for plan in plans * repeats]
        if name == "no-mask":
            calls = [{INPUT_IDS: call[INPUT_IDS]} for call in calls]
        return HeadScenario(name, tuple(calls))

    def _out_of_reach(self, batch: int, length: int) -> str:
        """Without a cache, no past can be tiled: a length is reached only by running all of it."""
        if length > _REACH + 1 and not self.options.thorough:
            return f"it needs a call of {length:,} tokens; --thorough runs it"
        needed = 4 * _FLOATS_BY_SCORE * batch * self.spec.attention_heads * length**2
        if length > QUICK_REACH and needed > (available := available_memory()):
            return (
                f"{length:,} tokens need about {size_text(needed)} of memory, and {size_text(available)} is available"
            )
        return ""

    def _longest(self, batch: int, most: int) -> int:
        return next((length for length in range(most, 0, -1) if not refusal(self.spec, batch, length)), 0)

    def crossings(self, name: str, size: int) -> Iterator[HeadScenario]:
        """Up to a threshold, just past it, and well past it beside padded rows that do not reach it."""
        if refusal(self.spec, 1, size + 1):
            return
        yield self.made(f"{name}-reached", [_TOKEN * size])
        yield self.made(name, [_TOKEN * (size + 1)])
        if size <= QUICK_REACH and (length := self._longest(2, size + min(size, 20) + 2)) > size:
            short = _TOKEN * max(size - 1, 1)
            rows = [_TOKEN * length, short.rjust(length, _PADDING), short.ljust(length, _PADDING)]
            yield self.made(f"{name}-padded", rows)

    def far(self) -> Iterator[HeadScenario]:
        """Through several chunks of a scan, and past lengths that no config names."""
        if (length := self._longest(1, _REACH if self.options.thorough else _FAR)) > _NEAR:
            yield self.made("far", [_TOKEN * length])
        if (length := self._longest(2, _FAR_PADDED)) > _NEAR:
            half = _TOKEN * (length // 2)
            yield self.made("pad-far", [half.rjust(length, _PADDING), half.ljust(length, _PADDING)])


def usual_rows(spec: DecoderSpec) -> HeadScenario:
    """Rows that show how large a classifier's logits usually are, whichever scenarios are run."""
    assert spec.encoder is not None
    return _Planner(spec, spec.encoder, CheckOptions()).made("usual", [_TOKEN * 4] * _ROWS)


def head_scenarios(spec: DecoderSpec, options: CheckOptions, prompts: Sequence[Tensor] = ()) -> list[HeadScenario]:
    assert spec.encoder is not None
    planner = _Planner(spec, spec.encoder, options)
    scenarios = [planner.made(name, rows) for name, rows in _PLANS.items()]
    for name, size in spec.thresholds.items():
        scenarios += planner.crossings(name, size)
    scenarios += planner.far()
    scenarios += [
        HeadScenario(f"prompt-{number}", (as_inputs(spec.encoder, ids),)) for number, ids in enumerate(prompts, 1)
    ]
    wanted = chosen([each.name for each in scenarios], options)
    return [
        each if wanted[each.name] else replace(each, calls=(), why_not_run=SKIPPED)
        for each in scenarios
        if each.name in wanted
    ]
