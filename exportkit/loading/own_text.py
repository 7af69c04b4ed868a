"""The text that a user gives to calibrate on. It is never written into the export."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from exportkit.contract.options import Prompt
from exportkit.errors import InputError
from exportkit.loading.chat import encode
from exportkit.loading.tokenizer import Tokenizer

PIECE = 128  # tokens that stay together
_ONE_IN, _MOST_HELD_OUT = 5, 12  # pieces


@dataclass(frozen=True)
class OwnText:
    """Token ids, in pieces from all over the text. No piece is in both."""

    calibration: torch.Tensor
    held_out: torch.Tensor


def _documents(prompts: Sequence[Prompt]) -> Iterator[Prompt]:
    """Lines of text that follow each other are one document, and each chat is one."""
    for is_text, run in itertools.groupby(prompts, lambda prompt: isinstance(prompt, str)):
        lines = list(run)
        yield from ["\n".join(map(str, lines))] if is_text else lines


def own_text(prompts: Sequence[Prompt], tokenizer: Tokenizer | None) -> OwnText:
    if tokenizer is None:
        raise InputError("--calibration needs a tokenizer, and the model has none. Pass --tokenizer, or drop it.")
    ids = [token for each in _documents(prompts) for token in encode(tokenizer, each).ids[0].tolist()]
    count = len(ids) // PIECE
    if count < _ONE_IN:
        raise InputError(
            f"The calibration text has {len(ids)} tokens, and needs at least {_ONE_IN * PIECE}, since a part is held "
            "out for the KL. Give more, ideally 10,000 words, or drop --calibration."
        )
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    pieces, held = torch.tensor(ids[: count * PIECE]).view(count, PIECE), min(count // _ONE_IN, _MOST_HELD_OUT)
    return OwnText(pieces[order[held:]].flatten(), pieces[order[:held].sort().values].flatten())
