"""Files with which genai's tokenizer reads a folder as transformers does. They lie beside the ones they correct."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import transformers

from exportkit.contract.tokenizer_files import SETTINGS, VOCABULARY
from exportkit.system.files import read_json
from exportkit.writing.configs import write_json

_OWN_SETTINGS = "tokenizer_module.json"  # genai lays it over SETTINGS, and nobody else reads it
_OWN_VOCABULARY = "genai_tokenizer.json"
_PLAIN_CLASS = "PreTrainedTokenizer"  # BPE, as the vocabulary's file describes it
_CLASSES = (  # each also with the suffix Fast
    *(_PLAIN_CLASS, "TokenizersBackend", "PythonBackend", "MistralCommonBackend", "SentencePieceBackend"),
    *(f"{name}Tokenizer" for name in ("Baichuan", "ChatGLM", "CodeGen", "CodeLlama", "Gemma", "GPT2", "GPTNeoX")),
    *(f"{name}Tokenizer" for name in ("InternLM2", "Llama", "Phi3", "Qwen2", "T5", "XLMRoberta")),
)
_STEPS = ("Split", "ByteLevel", "Metaspace")  # of a pre-tokenizer. It skips or refuses the others
# It runs no normalizer for BPE. It marks spaces by itself, and most text is in NFC already.
_HARMLESS_NORMALIZERS = ("NFC", "Prepend", "Replace")

_BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WIDE_STOPS = "\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c"
_WIDE_SPACES = "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_BLOOM_WORDS = rf" ?[^(\s|[.,!?{_WIDE_STOPS}])]+"

Step = dict[str, Any]


def _bloom_words_by_byte() -> str:
    """genai matches an unfamiliar pattern against bytes, so no class may hold a wide character, or another class.

    The gaps between words are matched too, or a search for the next word would start inside a character.
    """
    wide, narrow = "|".join(_WIDE_STOPS + _WIDE_SPACES), r"(\s|.,!?)"
    letter = f"(?:(?!{wide})[^{narrow}])"
    return f" ?{letter}+|(?:(?! {letter})(?:{wide}|[{narrow}]))+"


def _split(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _as_splits(step: Step) -> list[Step]:
    """Steps of the same effect. In a sequence, genai cuts the text only at a Split."""
    if step["type"] == "Digits":
        return [_split(r"\p{N}" if step["individual_digits"] else r"\p{N}+")]
    if step["type"] == "ByteLevel" and step["use_regex"]:
        return [_split(_BYTE_LEVEL_WORDS), step | {"use_regex": False}]
    return [_split(_bloom_words_by_byte()) if step == _split(_BLOOM_WORDS) else step]


def _flattened(step: Step) -> list[Step]:
    if step["type"] == "Sequence":
        parts = step["pretokenizers" if "pretokenizers" in step else "normalizers"]
        return [each for part in parts for each in _flattened(part)]
    return [step]


def _steps(stage: Any) -> list[Step]:
    """Of a loaded normalizer or pre-tokenizer. A tokenizer's class may have replaced the one in the file."""
    return [] if stage is None else _flattened(json.loads(stage.__getstate__()))


def _types_beyond(known: tuple[str, ...], steps: list[Step]) -> str:
    return " and ".join(sorted({step["type"] for step in steps}.difference(known)))


def _added_ends(tokenizer: transformers.PreTrainedTokenizerBase) -> dict[str, bool] | None:
    """None if the tokenizer adds more to a text than BOS and EOS. Without these, genai guesses from the class."""
    bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    for before in ([], [tokenizer.bos_token_id]):
        for after in ([], [tokenizer.eos_token_id]):
            if whole == [*before, *bare, *after]:
                return {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    return None


def adapt_tokenizer(tokenizer: transformers.PreTrainedTokenizerBase, folder: Path) -> list[str]:
    """Add the files with which genai reads the folder's tokenizer, and return why it would still misread it."""
    if not (folder / VOCABULARY).is_file() or not tokenizer.is_fast:
        return [f"it needs a {VOCABULARY} that describes the whole tokenizer"]
    stored, flaws = read_json(folder / SETTINGS), []
    settings: dict[str, object] = dict(_added_ends(tokenizer) or {})
    if not settings:
        flaws.append("it adds no other special tokens than BOS and EOS")
    if not isinstance(stored.get("chat_template", ""), str):
        templates = tokenizer.chat_template or {}
        settings["chat_template"] = templates.get("default", "") if isinstance(templates, dict) else templates

    core = tokenizer.backend_tokenizer
    steps, is_bpe = _steps(core.pre_tokenizer), type(core.model).__name__ == "BPE"
    is_byte_level = bool(steps) and steps[-1]["type"] == "ByteLevel"
    if is_byte_level and len(steps) > 1 and (splits := [new for step in steps for new in _as_splits(step)]) != steps:
        steps = splits
        vocabulary = read_json(folder / VOCABULARY) | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
        (folder / _OWN_VOCABULARY).write_bytes(json.dumps(vocabulary, ensure_ascii=False).encode())
        settings["tiktoken_file"] = _OWN_VOCABULARY  # names any other vocabulary, and its suffix gives the format
    if skipped := _types_beyond(_STEPS, steps):
        flaws.append(f"it lacks the pre-tokenizer's {skipped}")
    if is_byte_level and steps[-1]["add_prefix_space"]:
        flaws.append("it puts no space before a text")
    if any(step["type"] == "Metaspace" and step["prepend_scheme"] != "always" for step in steps):
        flaws.append("it marks spaces in another way, as after a special token")
    if is_bpe and (skipped := _types_beyond(_HARMLESS_NORMALIZERS, _steps(core.normalizer))):
        flaws.append(f"it lacks the normalizer's {skipped}")

    if (name := stored.get("tokenizer_class", "")).removesuffix("Fast") not in _CLASSES:
        if is_byte_level and is_bpe:
            settings["tokenizer_class"] = _PLAIN_CLASS
        else:
            flaws.append(f"it lacks the class {name}")
    write_json(folder / _OWN_SETTINGS, settings)
    return flaws
