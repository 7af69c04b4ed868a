"""More calibration text, which the model writes itself. It has the style of whatever the model was tuned on."""

from __future__ import annotations

from contextlib import suppress

import torch

from exportkit import progress
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import InputError
from exportkit.loading.chat import encode
from exportkit.loading.generation import stop_tokens
from exportkit.loading.source import Source
from exportkit.loading.tokenizer import Tokenizer
from exportkit.parity.eager import EagerRunner
from exportkit.runtime.runner import Feed, Tensor
from exportkit.tasks.batches import sampled
from exportkit.tasks.probe import probe
from exportkit.tasks.texts import as_rows, known

_OPENING = 16  # tokens
_ONE_CHAT_IN = 4


def _as_chat(opening: Tensor, tokenizer: Tokenizer, spec: DecoderSpec, longest: int) -> Tensor:
    """Unchanged if there is no template, or it would leave little room for an answer."""
    with suppress(InputError):
        message = {"role": "user", "content": tokenizer.decode(opening, skip_special_tokens=True)}
        if 0 < len(ids := known(encode(tokenizer, {"messages": [message]}).ids[0], spec)) <= longest:
            return ids
    return opening


def _openings(pieces: Tensor, count: int, tokenizer: Tokenizer, spec: DecoderSpec, longest: int) -> list[Tensor]:
    """From all over the given text."""
    chosen = pieces[torch.linspace(0, len(pieces) - 1, count).long()]
    return [
        each if number % _ONE_CHAT_IN else _as_chat(each, tokenizer, spec, longest)
        for number, each in enumerate(chosen)
    ]


def continued(source: Source, tokenizer: Tokenizer, spec: DecoderSpec, rows: Tensor, tokens: int) -> Tensor:
    """The `rows`, and below them as many sampled ones as make up `tokens`.

    Another opening follows each stop token that is drawn. A fine-tune has not learnt to go on from there, and babbles.
    """
    length = rows.shape[1]
    if (count := tokens // length - len(rows)) < len(rows) // 4 + 1 or length < 2 * _OPENING:
        return rows
    ids, pieces = torch.full((count, length), -1), as_rows(rows[:, 1:].flatten(), _OPENING, tokenizer, spec)
    stops = torch.tensor(stop_tokens(source.generation_config), dtype=torch.long)
    for row, opening in zip(ids, _openings(pieces, count, tokenizer, spec, length // 2), strict=True):
        row[: len(opening)] = opening
    model = source.lazy(merged=True) if source.sizes.is_large else source.merged()
    eager = EagerRunner(model, probe(source.skeleton().model))
    feed, past, generator = Feed.of(ids, torch.ones_like(ids)), None, torch.Generator().manual_seed(0)
    with progress.long_step("Having the model write calibration text", length - 1):
        for end in range(1, length):
            output = eager.run(feed.part(end - 1, end), past)
            drawn = sampled(output.logits[:, -1, : spec.token_count], generator)
            has_stopped = (ids[:, end] < 0) & torch.isin(drawn, stops)
            following = pieces[torch.randint(len(pieces), (int(has_stopped.sum()),), generator=generator)]
            ids[has_stopped, end + 1 : end + 1 + _OPENING] = following[:, : length - end - 1]
            ids[:, end], past = torch.where(ids[:, end] < 0, drawn, ids[:, end]), output.memory
    del model
    eager.close()
    return torch.cat([rows, ids])
