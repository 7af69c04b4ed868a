"""`exportkit generate` without torch and transformers, for the usual folder. It prints what `streaming.py` would."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path

from exportkit.contract.manifest import Manifest
from exportkit.errors import InputError
from exportkit.system.background import in_background
from exportkit.system.files import read_json

MAX_NEW_TOKENS = 128


@dataclass(frozen=True)
class Request:
    prompt: str
    chat: bool
    max_new_tokens: int
    providers: list[str] | None
    threads: int | None


def _is_text(prompt: str) -> bool:
    """Bytes of an argument that the locale can't decode arrive as lone surrogates."""
    return bool(prompt) and not any("\ud800" <= letter <= "\udfff" for letter in prompt)


def stream_quickly(folder: Path, manifest: Manifest, request: Request) -> bool:
    """False, with nothing printed, for whatever is not known to come out the same."""
    # With torch at hand there is little to save, and a caller may have seeded it.
    if "torch" in sys.modules or manifest.tokenizer_record is None or not _is_text(request.prompt):
        return False
    verified = in_background(lambda: manifest.verify(folder))
    import numpy as np

    from exportkit.compat.streamer import text_streamer
    from exportkit.runtime.providers import find_providers
    from exportkit.runtime.session import SessionSettings, open_sessions
    from exportkit.runtime.single import Row, Search, is_clear, is_ordinary
    from exportkit.runtime.text import PlainTokenizer

    try:
        settings = SessionSettings(find_providers(request.providers), request.threads)
        search = Search.of(read_json(folder / "generation_config.json"))
    except InputError:
        return False
    if not (search and settings.is_cpu and is_ordinary(manifest)):
        return False
    tokenizer, streamer_class = PlainTokenizer.open(folder, manifest.tokenizer_record), text_streamer()
    if tokenizer is None or streamer_class is None:
        return False
    text = tokenizer.as_chat(request.prompt) if request.chat else request.prompt
    ids = tokenizer.encode(text, add_special_tokens=not request.chat) if text else []
    if not is_clear(manifest, ids, request.max_new_tokens):
        return False
    verified.result()  # onnxruntime never gets to see a damaged file
    row = Row(manifest, *open_sessions(folder, manifest, settings))
    streamer = streamer_class(tokenizer, skip_special_tokens=True)
    for token in row.continuing(ids, request.max_new_tokens, search):
        streamer.put(np.array([token]))
    streamer.end()
    return True
