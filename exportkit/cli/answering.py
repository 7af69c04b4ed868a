"""`exportkit generate` for a model with an encoder: its inputs from the files, and its answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import torch

from exportkit.cli.media import read_picture, read_sound
from exportkit.cli.shell import MAX_NEW_TOKENS
from exportkit.cli.streaming import print_answer
from exportkit.contract.options import as_path
from exportkit.contract.spec import EncoderSpec
from exportkit.errors import ExportkitError, InputError, brief
from exportkit.loading.processor import load_processor
from exportkit.loading.tokenizer import load_tokenizer
from exportkit.tasks.samples import Inputs, placeholder_of, sampling_rate

_FLAGS = {"image": "--image", "audio": "--audio"}


@dataclass(frozen=True)
class Question:
    prompt: str
    chat: bool
    images: Sequence[str]
    sounds: Sequence[str]

    def files_for(self, modality: str, folder: str) -> Sequence[str]:
        """Raises if there are others, which the model could not take."""
        files = {"image": self.images, "audio": self.sounds}
        for other in (name for name in files if files[name] and name != modality):
            way_out = "" if modality in files else " For a multimodal model, export the whole with --task."
            raise InputError(f"{folder} takes no {_FLAGS[other]}. Drop it.{way_out}")
        return files.get(modality, ())


def _text(processor: Any, modality: str, question: Question, count: int) -> tuple[str, bool]:
    """The prompt with a placeholder for each file, and whether a chat template has given it its special tokens."""
    token = placeholder_of(processor, modality)
    named = question.prompt.count(token) if token else 0
    if named not in (0, count):
        raise InputError(
            f"The prompt has {named} of {token}, and {count} files came with {_FLAGS[modality]}. Make them agree."
        )
    has_template = bool(getattr(processor, "chat_template", None))
    if question.chat and not has_template:
        raise InputError("The export's processor has no chat template. Drop --chat.")
    if not (question.chat or (has_template and count and not named)):
        return (question.prompt if named else token * count + question.prompt), False
    content = [*({"type": modality} for _ in range(count - named)), {"type": "text", "text": question.prompt}]
    try:
        return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True), True
    except jinja2.TemplateError as error:
        raise InputError(f"The export's chat template fails ({brief(error)}). Repair it.") from error


def _of_one_sound(processor: Any, sound: Any, rate: int) -> Inputs:
    """A model with a window, as Whisper has, would otherwise hear only its first window."""
    arguments = {"audio": sound, "sampling_rate": rate, "return_tensors": "pt"}
    if len(sound) <= getattr(processor.feature_extractor, "n_samples", len(sound)):
        return dict(processor(**arguments))
    whole = processor(**arguments, truncation=False, padding="longest", return_attention_mask=True)
    return dict(whole) | {"return_timestamps": True}


def _inputs(processor: Any, spec: EncoderSpec, question: Question, files: Sequence[str]) -> Inputs:
    if spec.modality == "text":
        if question.chat or not question.prompt:
            raise InputError("This model takes a plain text. Give it as PROMPT, without --chat.")
        return dict(processor(question.prompt, return_tensors="pt"))
    has_prompt = spec.feeds == "prompt" or any(port.name == "input_ids" for port in spec.inputs)
    if not has_prompt and (question.prompt or question.chat or len(files) != 1):
        raise InputError(f"This model takes one {_FLAGS[spec.modality]} file, and no PROMPT or --chat.")
    if not (files or question.prompt):
        raise InputError(f"There is nothing to answer. Give a PROMPT, or a file with {_FLAGS[spec.modality]}.")
    if spec.modality == "image":
        media: Inputs = {
            "images": [list(map(read_picture, files))] if spec.feeds == "prompt" else [*map(read_picture, files)]
        }
    else:
        rate = sampling_rate(processor)
        media = {"audio": [read_sound(file, rate) for file in files], "sampling_rate": rate}
        if not has_prompt:
            return _of_one_sound(processor, media["audio"][0], rate)
    if has_prompt:
        text, is_complete = _text(processor, spec.modality, question, len(files))
        starts_itself = is_complete and text.startswith(processor.tokenizer.bos_token or "\0")
        media = (media if files else {}) | {"text": [text]} | ({"add_special_tokens": False} if starts_itself else {})
    return dict(processor(**media, return_tensors="pt"))


def answer(model: Any, folder: str, question: Question, max_new_tokens: int | None) -> None:
    spec = model.manifest.spec.encoder
    files = question.files_for(spec.modality, folder)
    processor = (load_tokenizer if spec.modality == "text" else load_processor)(as_path(folder))
    if processor is None:
        raise InputError(
            f"{folder} has no tokenizer or processor. Save one into it, or use exportkit.load() in Python."
        )
    try:
        inputs = _inputs(processor, spec, question, files)
    except ExportkitError:
        raise
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"The processor does not take this prompt with these files ({brief(error)}).") from error
    tokenizer: Any = getattr(processor, "tokenizer", processor)
    if spec.modality == "audio" and spec.feeds == "cross-attention":
        # Its generate() may go over the sound in several passes. Its own limit fits a window, and ours could cut one.
        own_limit = model.generation_config.max_length or model.generation_config.max_new_tokens
        is_limited = max_new_tokens is None and own_limit
        inputs["return_dict_in_generate"] = False
        inputs |= {} if is_limited else {"max_new_tokens": max_new_tokens or MAX_NEW_TOKENS}
        try:
            ids = model.generate(**inputs)
        except ExportkitError:
            raise
        except ValueError as error:  # as for more new tokens than the decoder has positions
            raise InputError(f"The model refuses these settings: {error}") from error
        print(tokenizer.decode(torch.as_tensor(ids[0]), skip_special_tokens=True).strip())
    else:
        print_answer(model, tokenizer, inputs, max_new_tokens)
