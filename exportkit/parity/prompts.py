"""Read a user's prompt file: text lines or JSON Lines, however it was saved."""

from __future__ import annotations

import json
import re
from pathlib import Path

from exportkit.errors import InputError

_FIELDS = ("prompt", "text")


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


def _from_json(line: str) -> str | None:
    try:
        value = json.loads(line)
    except ValueError:
        return None
    if isinstance(value, dict):
        value = next((text for field in _FIELDS for key, text in value.items() if key.strip().lower() == field), None)
    return value if isinstance(value, str) else None


def read_prompts(path: Path) -> tuple[str, ...]:
    try:
        text = _decoded(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"Can't read the prompt file {path} ({error.strerror}). Check the path.") from error
    numbered = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    lines = {number: line for number, raw in numbered if (line := raw.strip("\ufeff\x1a").strip())}
    first = next(iter(lines.values()), "")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or (
        first.startswith("{") and _from_json(first) is not None
    ):
        for number, line in lines.items():
            if (prompt := _from_json(line)) is None:
                raise InputError(
                    f'{path}, line {number}, must be a JSON string, or an object with a "prompt" or "text" string.'
                )
            lines[number] = prompt
    prompts = tuple(line for line in lines.values() if line.strip())
    if not prompts:
        raise InputError(f"{path} holds no prompts. Put one on each line.")
    return prompts
