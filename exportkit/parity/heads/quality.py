"""KL divergence and top-1 agreement with the eager model, for a classifier or an embedder.

A classifier predicts its labels. An embedder predicts, for each passage, which of the others is the most alike.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from exportkit.contract.manifest import Manifest
from exportkit.contract.report import Quality
from exportkit.contract.signature import LAST_HIDDEN_STATE, LOGITS, SENTENCE_EMBEDDING
from exportkit.contract.spec import EncoderSpec
from exportkit.loading.own_text import OwnText
from exportkit.loading.tokenizer import Tokenizer
from exportkit.parity.eager import EagerRunner
from exportkit.parity.heads.turns import eager_answer
from exportkit.runtime.encoder import EncoderRunner
from exportkit.runtime.runner import Tensor
from exportkit.runtime.session import SessionSettings
from exportkit.tasks.heads import batches
from exportkit.tasks.texts import held_out

Run = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]  # eager's answer to a call, or a graph's

_PASSAGE = 24  # tokens
_SHARPNESS = 20  # multiplies the cosines, as when sentence-transformers trains an embedder


@dataclass(frozen=True)
class HeadExpected:
    text: str
    ids: Tensor  # [passages, tokens]
    log_probabilities: Tensor  # [passages, choices]


def passages(ids: Tensor) -> Tensor:
    """One row of text as several."""
    length = min(_PASSAGE, max(ids.shape[1] // 4, 1))
    return ids[0, : ids.shape[1] // length * length].view(-1, length)


def _predictions(run: Run, spec: EncoderSpec, ids: Tensor) -> Tensor:
    answers = [run(call) for call in batches(spec, ids)]
    name = spec.outputs[-1].name
    values = torch.cat([answer[name].float() for answer in answers])
    if name == LOGITS:  # a single logit is a choice between yes and no
        return (values if values.shape[1] > 1 else functional.pad(values, (0, 1))).log_softmax(-1)
    assert name in (LAST_HIDDEN_STATE, SENTENCE_EMBEDDING)
    embeddings = functional.normalize(values[:, -1] if name == LAST_HIDDEN_STATE else values, dim=-1)
    others = ~torch.eye(len(ids), dtype=torch.bool)
    return (_SHARPNESS * embeddings @ embeddings.T)[others].view(len(ids), -1).log_softmax(-1)


def expect_head(run: Run, spec: EncoderSpec, text: str, ids: Tensor) -> HeadExpected:
    return HeadExpected(text, ids, _predictions(run, spec, ids))


def score_head(run: Run, spec: EncoderSpec, expected: HeadExpected) -> Quality:
    theirs, ours = _predictions(run, spec, expected.ids), expected.log_probabilities
    kl = torch.where(ours.exp() > 0, ours.exp() * (ours - theirs), 0).sum(-1).mean()
    agrees = ours.argmax(-1) == theirs.argmax(-1)
    return Quality(expected.text, expected.ids.numel(), max(float(kl), 0.0), float(agrees.float().mean()))


def measure_head(
    open_eager: Callable[[], EagerRunner],
    folder: Path,
    manifest: Manifest,
    settings: SessionSettings,
    tokenizer: Tokenizer | None,
    own: OwnText | None,
) -> Quality:
    """On the held-out text, with the graph as it ships."""
    spec, (text, ids, _) = manifest.spec.encoder, held_out(tokenizer, manifest.spec, False, own)
    assert spec is not None
    eager = open_eager()
    expected = expect_head(partial(eager_answer, eager), spec, text, passages(ids))
    eager.close()
    return score_head(EncoderRunner(folder, manifest, settings).run, spec, expected)
