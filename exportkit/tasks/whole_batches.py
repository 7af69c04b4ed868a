"""What a whole model is calibrated on, and other inputs to measure the result on.

The text is the same as a decoder's. The pictures and sounds are synthetic, and have nothing to do with it. A decoder
with cross-attention is given English text to predict: in half of the rows its source text, if it has one.
"""

from __future__ import annotations

import torch

from exportkit.contract.signature import ATTENTION_MASK, INPUT_IDS
from exportkit.contract.spec import DecoderSpec
from exportkit.errors import ExportError
from exportkit.tasks import texts
from exportkit.tasks.batches import Tensor, WholeBatch
from exportkit.tasks.samples import Inputs, Row
from exportkit.tasks.whole import WholeSource

DECODER_IDS = "decoder_input_ids"

_PICTURES = ((112, 448), (440, 120), (98, 392), (420, 100))  # long and narrow ones come to few tiles
_SECONDS = (27.0, 6.0, 14.0, 3.0)
_TEXT_ROWS = 16
_CALIBRATION_WORDS, _SOURCE_WORDS, _HELD_OUT_WORDS = 240, 90, 110  # in a row
_HELD_OUT_SEED = 101
_KINDS = {"image": "pictures", "audio": "sounds"}


def start_of_answer(source: WholeSource) -> list[int]:
    """The decoder's first token, with those that the tokenizer puts after it, as Whisper's does."""
    config, tokenizer = source.config, source.tokenizer.loaded
    holders = (source.generation_config, config, config.get_text_config(decoder=True))
    stated = (getattr(each, name, None) for name in ("decoder_start_token_id", "bos_token_id") for each in holders)
    start = next((token for token in stated if isinstance(token, int)), 0)
    own = list(tokenizer("")[INPUT_IDS][:-1]) if tokenizer is not None else []
    return own if own[:1] == [start] else [start]


def _answers(source: WholeSource, spec: DecoderSpec, rows: list[Row], seed: int) -> Tensor:
    """The rows' texts, cut to the shortest. Every other row gets its neighbour's."""
    own = [rows[number - number % 2].text for number in range(len(rows))]
    tokenizer, count = source.tokenizer.loaded, min(spec.token_count, spec.vocab_size)
    if tokenizer is None:
        ids = torch.randint(count, (len(rows), rows[0].words), generator=torch.Generator().manual_seed(seed)).tolist()
    else:
        ids = tokenizer(own, add_special_tokens=False, verbose=False)[INPUT_IDS]
    start = start_of_answer(source)
    answers = [[token for token in (*start, *each) if token < count] for each in ids]
    length = min(map(len, answers))
    return torch.tensor([each[: min(length, spec.limit or length)] for each in answers])


def _rows(source: WholeSource, passages: list[str], words: int) -> list[Row]:
    cut = [" ".join(each.split()[:words]) for each in passages]
    if source.modality == "text":
        return [Row(words, text=text) for text in cut]
    if source.modality == "image":
        return [Row(words, (size,), text=text) for size, text in zip(_PICTURES, cut, strict=True)]
    return [Row(words, seconds=seconds, text=text) for seconds, text in zip(_SECONDS, cut, strict=True)]


def _fits(source: WholeSource, spec: DecoderSpec, inputs: Inputs) -> bool:
    stated = getattr(source.config.get_text_config(encoder=True), "max_position_embeddings", None)
    limit = stated if spec.read_only else spec.limit
    return INPUT_IDS not in inputs or not limit or inputs[INPUT_IDS].shape[1] <= limit


def _batch(source: WholeSource, spec: DecoderSpec, passages: list[str], words: int, seed: int) -> WholeBatch:
    """With as many of the words as the model has positions for."""
    while not _fits(source, spec, inputs := source.sample(rows := _rows(source, passages, words), seed)):
        if not (words := words // 2):
            raise ExportError(f"No sample input fits the positions of {source.name}, so it can't be calibrated.")
    if spec.read_only:
        ids = _answers(source, spec, rows, seed)
        return WholeBatch(inputs | {DECODER_IDS: ids}, torch.ones_like(ids, dtype=torch.bool))
    assert spec.encoder is not None
    ids = inputs[INPUT_IDS]
    is_text = (inputs.get(ATTENTION_MASK, torch.ones_like(ids)) != 0) & (ids != spec.encoder.placeholder)
    return WholeBatch(inputs, is_text)


def _passages(source: WholeSource, ids: Tensor, count: int, words: int) -> list[str]:
    """Of the user's text. They are cut by tokens, since not every language has spaces."""
    tokenizer = source.tokenizer.loaded
    assert tokenizer is not None
    return [str(tokenizer.decode(part[:words], skip_special_tokens=True)) for part in ids.tensor_split(count)]


def calibration(source: WholeSource, spec: DecoderSpec) -> WholeBatch:
    count, words = (_TEXT_ROWS, _SOURCE_WORDS) if source.modality == "text" else (len(_PICTURES), _CALIBRATION_WORDS)
    own = source.own_text
    passages = _passages(source, own.calibration, count, words) if own else texts.passages("calibration", count)
    return _batch(source, spec, passages, words, 0)


def held_out(source: WholeSource, spec: DecoderSpec) -> tuple[str, WholeBatch]:
    """What the inputs are, and the inputs."""
    if source.own_text:
        text, passages = texts.OWN_LABEL, _passages(source, source.own_text.held_out, len(_PICTURES), _HELD_OUT_WORDS)
    else:
        text = texts.RANDOM_LABEL if source.tokenizer.loaded is None else "held-out English prose"
        passages = texts.passages("held_out/essay", len(_PICTURES))
    label = (
        f"{text} after synthetic {kind}" if (kind := _KINDS.get(source.modality)) else f"{text} as source and answer"
    )
    return label, _batch(source, spec, passages, _HELD_OUT_WORDS, _HELD_OUT_SEED)
