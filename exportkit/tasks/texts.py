"""The text that calibration runs on, and other text to measure the result on: the user's, or our model-written one."""

from __future__ import annotations

from importlib import resources
from typing import NamedTuple

import torch

from exportkit.contract.options import GraphOptions
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import InputError
from exportkit.loading.own_text import PIECE, OwnText
from exportkit.loading.tokenizer import Tokenizer

Tensor = torch.Tensor
CALIBRATION_LENGTH = PIECE
CALIBRATION_TOKENS = 2560  # about as many as our text has
KINDS = ("essay", "fiction", "manual", "code", "chat", "languages")  # of held-out text
OWN_LABEL, RANDOM_LABEL = "your own held-out text", "random ids (the model has no tokenizer)"

_TOKENS_PER_INPUT = 16  # more add little to the moments of a matrix's inputs
_WORK, _LIGHT_WORK = 3e12, 2e11  # parameters times tokens: for int4, and for smoothing alone
_LIGHT_TOKENS, _LIGHT_PARAMETERS = 1024, 1e10
_PARAMETERS_PER_BATCH = 2**29  # times the rows of a backward pass
_HELD_OUT_LENGTHS, _RANDOM_LENGTH = (768, 1536), 512
_HELD_OUT_LOGITS = 8e7


class HeldOut(NamedTuple):
    label: str
    ids: Tensor  # [1, length]
    kinds: tuple[str, ...] = ()  # of its equal parts


def read(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.txt").read_text(encoding="utf-8")


def passages(name: str, count: int) -> list[str]:
    """The text in parts of as many words each."""
    words = read(name).split()
    size = len(words) // count
    return [" ".join(words[number * size :][:size]) for number in range(count)]


def wanted_tokens(parameters: int, width: int) -> int:
    """For rounding to 4 bits: as many as still help, and as the model's size leaves time for."""
    return max(CALIBRATION_TOKENS, min(_TOKENS_PER_INPUT * width, int(_WORK / parameters)))


def backward_rows(parameters: int, options: GraphOptions) -> int:
    """Of the calibration text, for measuring the sensitivity. Smoothing alone needs few, or goes without."""
    is_light = not options.weighs_matrices
    if is_light and (parameters > _LIGHT_PARAMETERS or options.has_parts):  # back through an encoder takes gigabytes
        return 0
    tokens = min(_LIGHT_TOKENS, _LIGHT_WORK / parameters) if is_light else _WORK / parameters
    if not is_light and tokens < CALIBRATION_TOKENS:  # a part of the text gives only sums, for which less is enough
        tokens /= 2
    return max(1, int(tokens / CALIBRATION_LENGTH))


def rows_per_batch(parameters: int) -> int:
    """Of the calibration text, for one backward pass."""
    return max(1, _PARAMETERS_PER_BATCH // parameters)


def held_out_length(vocabulary: int, stepwise: bool = False) -> int:
    """Shorter where the logits would take much memory, or each token takes a call."""
    short, long = _HELD_OUT_LENGTHS
    return short if stepwise or long * vocabulary > _HELD_OUT_LOGITS else long


def known(ids: Tensor, spec: DecoderSpec) -> Tensor:
    """A tokenizer may be larger than the model's table."""
    return ids[ids < min(spec.token_count, spec.vocab_size)]


def _require_known(own: OwnText, spec: DecoderSpec) -> None:
    if any(2 * len(known(ids, spec)) < len(ids) for ids in (own.calibration, own.held_out)):
        raise InputError(
            "Most tokens of the calibration text are beyond the model's embedding table. "
            "Give other text, or the model's own tokenizer."
        )


def _ids(name: str, tokenizer: Tokenizer | None, spec: DecoderSpec) -> Tensor:
    if tokenizer is not None:
        return known(torch.tensor(tokenizer(read(name), add_special_tokens=False, verbose=False)["input_ids"]), spec)
    generator = torch.Generator().manual_seed(len(name))
    return torch.randint(min(spec.token_count, spec.vocab_size), (CALIBRATION_TOKENS,), generator=generator)


def as_rows(ids: Tensor, length: int, tokenizer: Tokenizer | None, spec: DecoderSpec) -> Tensor:
    """Whole rows, each starting with the token that the tokenizer starts a text with, if there is one."""
    length = min(length, spec.limit or length, len(ids))
    rows = ids[: len(ids) // length * length].view(-1, length).clone()
    if tokenizer is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id:
        rows = rows.roll(1, dims=1)
        rows[:, 0] = tokenizer.bos_token_id
    return rows


def calibration(tokenizer: Tokenizer | None, spec: DecoderSpec, own: OwnText | None, most: int) -> Tensor:
    """Rows of the user's text, up to `most` tokens. Ours makes up for a short one."""
    ids = _ids("calibration", tokenizer, spec)
    if own:
        _require_known(own, spec)
        first = known(own.calibration, spec)[:most]
        ids = torch.cat([first, ids[: max(CALIBRATION_TOKENS - len(first), 0)]])
    return as_rows(ids, CALIBRATION_LENGTH, tokenizer, spec)


def _longest(spec: DecoderSpec, most: int, stepwise: bool) -> int:
    lengths = range(1, min(most, spec.limit or most) + 1)
    if stepwise:
        return max(next((total - 1 for total in lengths if spec.refusal(1, 1, total)), len(lengths)), 1)
    return next((total for total in reversed(lengths) if not spec.refusal(1, total, total)), 1)


def held_out(
    tokenizer: Tokenizer | None, spec: DecoderSpec, stepwise: bool, own: OwnText | None = None, most: int | None = None
) -> HeldOut:
    """One row, as long as the graph takes: in one call, or `stepwise` a token at a time."""
    length = _RANDOM_LENGTH if tokenizer is None else held_out_length(spec.vocab_size, stepwise)
    length = _longest(spec, min(length, most or length), stepwise)
    kinds: tuple[str, ...] = ()
    if own:
        label, ids = OWN_LABEL, known(own.held_out, spec)
    elif tokenizer is None:
        label, ids = RANDOM_LABEL, _ids("held_out", None, spec)
    else:
        parts = [_ids(f"held_out/{kind}", tokenizer, spec) for kind in KINDS]
        size = min(-(-length // len(KINDS)), *map(len, parts))
        label, ids, kinds = "held-out text", torch.cat([part[:size] for part in parts]), KINDS
    row = as_rows(ids, _longest(spec, min(length, len(ids)), stepwise), tokenizer, spec)[:1]
    return HeldOut(label, row, kinds if row.shape[1] >= len(kinds) else ())
