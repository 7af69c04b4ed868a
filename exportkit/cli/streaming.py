"""Print an answer as it is generated."""

from __future__ import annotations

from typing import Any

import transformers

from exportkit.errors import InputError
from exportkit.loading.tokenizer import load_tokenizer
from exportkit.options import as_path


def stream(model: Any, folder: str, prompt: str, chat: bool, max_new_tokens: int, trust_remote_code: bool) -> None:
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
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, add_special_tokens=not chat, return_tensors="pt")
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(
        inputs["input_ids"], attention_mask=inputs["attention_mask"], max_new_tokens=max_new_tokens, streamer=streamer
    )
