"""KL divergence and top-1 agreement of a whole export, through all of its graphs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from exportkit.contract.report import Quality
from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS, LOGITS
from exportkit.contract.spec import DecoderSpec
from exportkit.parity.eager import EagerRunner
from exportkit.parity.quality import agreement
from exportkit.patching.engine import unpatched
from exportkit.runtime.runner import Tensor
from exportkit.tasks.batches import Batch, Outputs, WholeBatch
from exportkit.tasks.whole import WholeSource
from exportkit.tasks.whole_batches import DECODER_IDS, held_out, start_of_answer

Forward = Callable[[Batch], Outputs]


@dataclass(frozen=True)
class ExpectedOfWhole:
    text: str  # says what the inputs are
    batch: WholeBatch
    logits: Tensor  # [predictions, vocab]
    answer_from: int | None = None  # the first prediction of eager's own greedy answer, if it has one


def _logits(forward: Forward, batch: WholeBatch) -> Tensor:
    with torch.no_grad():
        return torch.cat([row.predictions(forward(row)) for row in batch.split(1)]).float()


def expect_of_whole(eager: Forward, text: str, batch: WholeBatch) -> ExpectedOfWhole:
    with unpatched():
        return ExpectedOfWhole(text, batch, _logits(eager, batch))


def _expect_answer(eager: Forward, text: str, source: Tensor, count: int, start: list[int]) -> ExpectedOfWhole:
    """Eager's predictions over its own greedy answer to a source text."""
    ids = torch.tensor([start])
    while True:
        inputs = {INPUT_IDS: source, ATTENTION_MASK: torch.ones_like(source), DECODER_IDS: ids}
        batch = WholeBatch(inputs, torch.ones_like(ids, dtype=torch.bool))
        predicted = expect_of_whole(eager, text, batch).logits
        if ids.shape[1] >= len(start) + count - 1:
            return ExpectedOfWhole(text, batch, predicted, len(start) - 1)
        ids = torch.cat([ids, predicted[None, -1:].argmax(-1)], dim=1)


def score_whole(model: Any, expected: ExpectedOfWhole) -> Quality:
    """`model` is the folder as `load` opens it."""
    length = expected.batch.counted.shape[1]

    def forward(row: Batch) -> Outputs:
        return {LOGITS: model(**row.inputs, logits_to_keep=length)[LOGITS]}

    theirs = _logits(forward, expected.batch)
    return agreement(expected.text, expected.logits, theirs, expected.answer_from)


@dataclass(frozen=True)
class WholeQuality:
    """Eager goes first, and is closed before the export is opened."""

    source: WholeSource
    spec: DecoderSpec
    open_eager: Callable[[], EagerRunner]
    open_export: Callable[[], Any]

    def _measure(self, expect: Callable[[Forward], list[ExpectedOfWhole]]) -> list[Quality]:
        eager = self.open_eager()
        expected = expect(lambda batch: batch.run(eager.model, use_cache=False))
        eager.close()
        model = self.open_export()
        return [score_whole(model, each) for each in expected]

    def of_held_out(self) -> Quality:
        label, batch = held_out(self.source, self.spec)
        return self._measure(lambda eager: [expect_of_whole(eager, label, batch)])[0]

    def of_answers(self, texts: list[tuple[str, Tensor, int]]) -> list[Quality]:
        """`texts` are each a label, the encoder's token ids, and how many greedy tokens to answer with."""
        start = start_of_answer(self.source)
        return self._measure(lambda eager: [_expect_answer(eager, *each, start) for each in texts])
