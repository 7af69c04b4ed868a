"""Turn a prompt into token ids, through the chat template if it is a chat."""

from __future__ import annotations

from typing import NamedTuple

import jinja2
import torch

from exportkit.contract.options import Prompt
from exportkit.errors import InputError, brief
from exportkit.loading.tokenizer import Tokenizer


class Encoded(NamedTuple):
    text: str
    ids: torch.Tensor  # [1, length]


def encode(tokenizer: Tokenizer, prompt: Prompt) -> Encoded:
    """A chat is left open for the assistant, unless that spoke last. Its template adds the special tokens itself."""
    if isinstance(prompt, str):
        return Encoded(prompt, tokenizer(prompt, return_tensors="pt")["input_ids"])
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
    return Encoded(text, tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"])
