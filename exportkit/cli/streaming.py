"""Print an answer as it is generated."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import jinja2
import transformers

from exportkit.cli.shell import MAX_NEW_TOKENS
from exportkit.contract.options import as_path
from exportkit.errors import InputError, brief
from exportkit.loading.tokenizer import Tokenizer, load_tokenizer


def stream(
    model: transformers.GenerationMixin,
    folder: str,
    prompt: str,
    chat: bool,
    max_new_tokens: int | None,
    trust_remote_code: bool,
) -> None:
    tokenizer = load_tokenizer(as_path(folder), trust_remote_code)
    if tokenizer is None:
        raise InputError(
            f"{folder} has no tokenizer. Save one into it, or pass token ids to exportkit.load() in Python."
        )
    if not prompt:
        raise InputError("The prompt is empty. Give some text to continue.")
    if chat:
        if not tokenizer.chat_template:
            raise InputError(f"The tokenizer in {folder} has no chat template. Drop --chat.")
        messages = [{"role": "user", "content": prompt}]
        try:
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise InputError(
                f"The chat template in {folder} fails ({brief(error)}). Repair it, or drop --chat."
            ) from error
    inputs = tokenizer(prompt, add_special_tokens=not chat, return_tensors="pt")
    print_answer(model, tokenizer, {name: inputs[name] for name in ("input_ids", "attention_mask")}, max_new_tokens)


def print_answer(
    model: transformers.GenerationMixin, tokenizer: Tokenizer, inputs: Mapping[str, Any], max_new_tokens: int | None
) -> None:
    settings = {"max_new_tokens": max_new_tokens or MAX_NEW_TOKENS, "num_return_sequences": 1}
    settings["return_dict_in_generate"] = False
    generate = partial(model.generate, **inputs, tokenizer=tokenizer, **settings)
    if (model.generation_config.num_beams or 1) > 1:  # the best beam is known only at the end
        start = 0 if getattr(model.config, "is_encoder_decoder", False) else inputs["input_ids"].shape[1]
        print(tokenizer.decode(generate()[0, start:], skip_special_tokens=True))
    else:
        generate(streamer=transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
