"""The tokenizer beside a model or in an export, where there is one."""

from __future__ import annotations

from pathlib import Path

import transformers

from exportkit.errors import InputError, brief
from exportkit.system.files import plain_json

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "*.tiktoken")


def has_tokenizer(folder: Path | None) -> bool:
    return folder is not None and any(any(folder.glob(name)) for name in _VOCABULARIES)


def load_tokenizer(folder: Path | None, trust_remote_code: bool = False) -> transformers.PreTrainedTokenizerBase | None:
    """None where the folder has no tokenizer."""
    if folder is None or not has_tokenizer(folder):
        return None
    try:
        with plain_json(folder) as plain:
            return transformers.AutoTokenizer.from_pretrained(str(plain), trust_remote_code=trust_remote_code)
    except Exception as error:
        way_out = "Pass --trust-remote-code." if "trust_remote_code" in str(error) else "Repair or remove its files."
        raise InputError(f"The tokenizer in {folder} can't be loaded ({brief(error)}). {way_out}") from error
