"""Turn a prompt into token ids, through the chat template if it is a chat."""

from __future__ import annotations

from typing import NamedTuple

import jinja2
import torch

from exportkit.contract.options import Prompt, require_text
from exportkit.errors import InputError, brief
from exportkit.loading.tokenizer import Tokenizer


class Encoded(NamedTuple):
    text: str
    ids: torch.Tensor  # [1, length]


def _encoded(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Encoded:
    require_text(text, "A prompt")
    return Encoded(text, tokenizer(text, add_special_tokens=add_special_tokens, return_tensors="pt")["input_ids"])


def encode(tokenizer: Tokenizer, prompt: Prompt) -> Encoded:
    """A chat is left open for the assistant, unless that spoke last. Its template adds the special tokens itself."""
    if isinstance(prompt, str):
        return _encoded(tokenizer, prompt, add_special_tokens=True)
    if not tokenizer.chat_template:
        raise InputError("One of the prompts is a chat, and the tokenizer has no chat template. Give plain text.")
    messages = prompt["messages"]
    try:
        text = tokenizer.apply_chat_template(
            messages,
            tools=prompt.get("tools"),
            add_generation_prompt=messages[-1]["role"] != "assistant",
            tokenize=False,
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise InputError(f"The chat template fails on one of the prompts ({brief(error)}). Correct it.") from error
    return _encoded(tokenizer, text, add_special_tokens=False)
