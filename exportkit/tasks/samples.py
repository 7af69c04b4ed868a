"""Inputs for a whole model, made by its own processor from synthetic pictures, sounds and English text."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from exportkit.tasks import pictures, texts

Inputs = dict[str, Any]  # what a processor returns: tensors, but for an odd list or string
Modality = Literal["text", "image", "audio"]


@dataclass(frozen=True)
class Row:
    """One row of a batch."""

    words: int
    pictures: tuple[tuple[int, int], ...] = ()  # the height and width of each
    seconds: float = 0  # of sound
    text: str = ""  # in place of so many words


def _text(count: int, random: np.random.Generator) -> str:
    words = texts.read("calibration").split()
    start = int(random.integers(len(words) - count))
    return " ".join(words[start : start + count])


def _sound(seconds: float, rate: int, random: np.random.Generator) -> np.ndarray:
    """A voice-like buzz whose pitch and loudness wander, over faint noise."""
    time = np.arange(int(seconds * rate)) / rate

    def wandering(low: float, high: float) -> np.ndarray:
        knots = np.arange(0, seconds + 0.2, 0.15)
        return np.interp(time, knots, random.uniform(low, high, len(knots)))

    phase = 2 * np.pi * wandering(90, 260).cumsum() / rate
    buzz = sum(wandering(0, 1 / harmonic) * np.sin(harmonic * phase) for harmonic in range(1, 16))
    return (0.2 * wandering(0, 1) * buzz + 0.003 * random.standard_normal(len(time))).astype(np.float32)


def _feature_extractor(processor: Any) -> Any:
    return getattr(processor, "feature_extractor", None) or getattr(processor, "audio_processor", processor)


def placeholder_of(processor: Any, modality: str) -> str:
    """What stands for a picture or a sound in a prompt, if anything does."""
    return str(getattr(processor, "image_token" if modality == "image" else "audio_token", None) or "")


def sampling_rate(processor: Any) -> int:
    return int(_feature_extractor(processor).sampling_rate)


def _sound_arguments(processor: Any) -> Inputs:
    """Sounds are padded to the longest, unless the model hears windows of one length."""
    accepted = inspect.signature(_feature_extractor(processor).__call__).parameters
    arguments: Inputs = {"padding": getattr(accepted.get("padding"), "default", None) or True}
    if "return_attention_mask" in accepted:
        arguments["return_attention_mask"] = True
    if "language" in inspect.signature(processor.__call__).parameters:
        arguments["language"] = "en"
    return arguments


def _needs_request(processor: Any, has_prompt: bool) -> bool:
    """Whether a plain call would leave out the decoder's prompt, or the sound."""
    if not hasattr(processor, "apply_transcription_request"):
        return False
    return not has_prompt or "audio" not in inspect.signature(processor.__call__).parameters


def _transcription_request(processor: Any, sounds: list[np.ndarray], rate: int) -> Inputs:
    offered = {"language": "en", "sampling_rate": rate, "model_id": "sample", "format": "wav"}
    accepted = inspect.signature(processor.apply_transcription_request).parameters
    arguments = {name: value for name, value in offered.items() if name in accepted}
    return dict(processor.apply_transcription_request(audio=sounds, **arguments))


def _prompt(processor: Any, modality: Modality, count: int, text: str) -> str:
    """A text with a placeholder for each of `count` pictures or sounds."""
    if getattr(processor, "chat_template", None):
        content = [*({"type": modality} for _ in range(count)), {"type": "text", "text": text}]
        return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return placeholder_of(processor, modality) * count + " " * bool(count) + text


def _plain(value: Any) -> Any:
    """Arrays as tensors, and half precision, which a few processors give whatever the model, as float32."""
    value = torch.as_tensor(value) if isinstance(value, np.ndarray) else value
    return value.float() if getattr(value, "dtype", None) in (torch.float16, torch.bfloat16) else value


def sample(processor: Any, modality: Modality, rows: Sequence[Row], has_prompt: bool, seed: int = 0) -> Inputs:
    """With `has_prompt`, the pictures or sounds have places in a text, which is padded on the left."""
    random = np.random.default_rng(seed)
    words = [row.text or _text(row.words, random) for row in rows]
    arguments: Inputs = {"return_tensors": "pt"}
    if modality == "text":
        return dict(getattr(processor, "tokenizer", processor)(words, padding=True, **arguments))
    if modality == "image":
        by_row = [[pictures.picture(*size, random) for size in row.pictures] for row in rows]
        if has_prompt and pictures.has_placeholders(processor):
            arguments["images"] = pictures.grouped(processor, by_row, _prompt(processor, modality, 1, "a"))
        else:  # a row has one picture, and no mark for it
            arguments["images"], by_row = [row[0] for row in by_row if row], [[] for _ in rows]
    else:
        rate = sampling_rate(processor)
        by_row = [[_sound(row.seconds, rate, random)] if row.seconds else [] for row in rows]
        arguments |= {"audio": [sound for row in by_row for sound in row], "sampling_rate": rate}
        if _needs_request(processor, has_prompt):
            return _transcription_request(processor, arguments["audio"], rate)
        if not has_prompt:
            arguments |= _sound_arguments(processor)
    if has_prompt:
        prompts = [_prompt(processor, modality, len(media), text) for media, text in zip(by_row, words, strict=True)]
        padding = {"padding": True, "padding_side": "left"}
        arguments |= {"text": prompts} | ({"text_kwargs": padding} if modality == "audio" else padding)
    made = processor(**arguments)
    return {name: _plain(each) for name, each in made.items()}
