"""The text that calibration runs on, and other text to measure the result on. Both are model-written."""

from __future__ import annotations

from importlib import resources

import torch
import transformers

from exportkit.contract.spec import DecoderSpec

CALIBRATION_LENGTH, HELD_OUT_LENGTH = 128, 512
CALIBRATION_TOKENS = 2560  # about as many as its text has
_PARAMETERS_PER_BATCH = 2**29  # times the rows of a backward pass


def read(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.txt").read_text(encoding="utf-8")


def passages(name: str, count: int) -> list[str]:
    """The text in parts of as many words each."""
    words = read(name).split()
    size = len(words) // count
    return [" ".join(words[number * size :][:size]) for number in range(count)]


def label(tokenizer: transformers.PreTrainedTokenizerBase | None) -> str:
    """Of the held-out text."""
    return "held-out English prose" if tokenizer is not None else "random ids (the model has no tokenizer)"


def _ids(name: str, tokenizer: transformers.PreTrainedTokenizerBase | None, spec: DecoderSpec) -> torch.Tensor:
    if tokenizer is not None:
        ids = torch.tensor(tokenizer(read(name), add_special_tokens=False, verbose=False)["input_ids"])
        return ids[ids < min(spec.token_count, spec.vocab_size)]  # a tokenizer may be larger than the model's table
    generator = torch.Generator().manual_seed(len(name))
    return torch.randint(min(spec.token_count, spec.vocab_size), (CALIBRATION_TOKENS,), generator=generator)


def _rows(
    ids: torch.Tensor, length: int, tokenizer: transformers.PreTrainedTokenizerBase | None, spec: DecoderSpec
) -> torch.Tensor:
    """Whole rows, each starting with the token that the tokenizer starts a text with, if there is one."""
    length = min(length, spec.limit or length, len(ids))
    rows = ids[: len(ids) // length * length].view(-1, length).clone()
    if tokenizer is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id:
        rows = rows.roll(1, dims=1)
        rows[:, 0] = tokenizer.bos_token_id
    return rows


def calibration(tokenizer: transformers.PreTrainedTokenizerBase | None, spec: DecoderSpec) -> torch.Tensor:
    return _rows(_ids("calibration", tokenizer, spec), CALIBRATION_LENGTH, tokenizer, spec)


def rows_per_batch(parameters: int) -> int:
    """Of the calibration text, for one backward pass."""
    return max(1, _PARAMETERS_PER_BATCH // parameters)


def held_out(
    tokenizer: transformers.PreTrainedTokenizerBase | None, spec: DecoderSpec, stepwise: bool
) -> tuple[str, torch.Tensor]:
    """What the text is, and as much of one row as the graph takes: in one call, or `stepwise` a token at a time."""
    row = _rows(_ids("held_out", tokenizer, spec), HELD_OUT_LENGTH, tokenizer, spec)[:1]
    lengths = range(1, row.shape[1] + 1)
    if stepwise:
        length = next((total - 1 for total in lengths if spec.refusal(1, 1, total)), len(lengths))
    else:
        length = next((total for total in reversed(lengths) if not spec.refusal(1, total, total)), 0)
    return label(tokenizer), row[:, : max(length, 1)]
