"""Read a user's prompt file: text lines or JSON Lines, however it was saved."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from exportkit.contract.options import Prompt, require_text
from exportkit.errors import InputError

_FIELDS = ("prompt", "text")
_CHAT = '{"messages": [{"role": ..., "content": ...}, ...]}'
_MOST_TO_CALIBRATE = 4_000_000  # characters. A file with four times as many bytes is not even read


def _decoded(data: bytes, path: Path) -> str:
    """The encoding comes from the first bytes alone, so text that does not bear it out is refused."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}, is neither UTF-8 nor UTF-16 with a byte order mark. Save the file as UTF-8."
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}, holds a NUL character. Remove it, or save the file as UTF-8.")
    if encoding.endswith(("-le", "-be")) and max(text[:2]) > "\xff" and "\n" not in text[1:]:
        raise InputError(
            f"{path}, line 1, holds a NUL character, or is UTF-16 without a byte order mark. Save the file as UTF-8."
        )
    return text


def _as_chat(value: object) -> Prompt | None:
    messages = value.get("messages") if isinstance(value, Mapping) else None
    if not (isinstance(value, Mapping) and isinstance(messages, list) and messages):
        return None
    if not all(isinstance(message, Mapping) and isinstance(message.get("role"), str) for message in messages):
        return None
    return {"messages": messages} | ({"tools": value["tools"]} if value.get("tools") else {})


def _parsed(line: str) -> object:
    try:
        value = json.loads(line)
    except ValueError:
        return None
    return {key.strip().lower(): each for key, each in value.items()} if isinstance(value, dict) else value


def _as_prompt(value: object) -> Prompt | None:
    text = next((value[field] for field in _FIELDS if field in value), None) if isinstance(value, dict) else value
    return text if isinstance(text, str) else _as_chat(value)


def as_prompts(given: Iterable[Prompt], name: str = "prompts") -> tuple[Prompt, ...]:
    """Those given in Python."""
    prompts = []
    for each in given if isinstance(given, Iterable) and not isinstance(given, Mapping) else [given]:
        if (prompt := each if isinstance(each, str) else _as_chat(each)) is None:
            raise InputError(f"`{name}` takes strings and chats of the form {_CHAT}, not this {type(each).__name__}.")
        prompts.append(prompt)
    return tuple(prompts)


def read_prompts(path: Path) -> tuple[Prompt, ...]:
    try:
        text = _decoded(path.read_bytes(), path)
    except OSError as error:
        raise InputError(
            f"Can't read the prompt file {path!s:.300} ({error.strerror}). "
            "Check the path. In Python, texts themselves go in a list."
        ) from error
    numbered = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    lines = {number: line for number, raw in numbered if (line := raw.strip("\ufeff\x1a").strip())}
    first = _parsed(next(iter(lines.values()), ""))
    looks_like_json = isinstance(first, dict) and ("messages" in first or _as_prompt(first) is not None)
    found: list[Prompt] = list(lines.values())
    if looks_like_json or path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        found = []
        for number, line in lines.items():
            if (prompt := _as_prompt(_parsed(line))) is None:
                raise InputError(
                    f'{path}, line {number}, must be a JSON string, an object with a "prompt" or "text" string, '
                    f"or {_CHAT}. Write JSON Lines: one of them on each line, with no list around them."
                )
            require_text(json.dumps(prompt, ensure_ascii=False), f"{path}, line {number},")
            found.append(prompt)
    prompts = tuple(prompt for prompt in found if not isinstance(prompt, str) or prompt.strip())
    if not prompts:
        raise InputError(f"{path} holds no prompts. Put one on each line.")
    return prompts


def calibration_prompts(given: Path | Iterable[Prompt]) -> tuple[Prompt, ...]:
    """A file, or the texts and chats themselves."""
    too_long = InputError(
        f"The calibration text is over the limit of {_MOST_TO_CALIBRATE:,} characters. Give a sample of it: "
        "calibration uses some 10,000 words at the most."
    )
    if isinstance(given, Path) and os.path.isfile(given) and given.stat().st_size > 4 * _MOST_TO_CALIBRATE:
        raise too_long
    prompts = read_prompts(given) if isinstance(given, Path) else as_prompts(given, "calibration")
    if sum(len(str(each)) for each in prompts) > _MOST_TO_CALIBRATE:
        raise too_long
    return prompts
