"""Read a user's prompt file: text lines or JSON Lines, however it was saved."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path

from exportkit.errors import InputError

_FIELDS = ("prompt", "text")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _decoded(data: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 0 in data:  # UTF-16 without a mark
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}, is neither UTF-8 nor UTF-16. Save the file as UTF-8.") from error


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
