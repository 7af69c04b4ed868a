"""`exportkit generate` without torch and transformers, for the usual folder. It prints what `streaming.py` would."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportkit.contract.manifest import Manifest, TokenizerRecord
from exportkit.errors import InputError
from exportkit.system.background import in_background
from exportkit.system.files import read_json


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


def _prompt_and_streamer(folder: Path, record: TokenizerRecord, request: Request) -> tuple[list[int], Any]:
    """No ids if it takes transformers to make them."""
    from exportkit.compat.streamer import text_streamer
    from exportkit.runtime.text import PlainTokenizer

    try:
        tokenizer, streamer_class = PlainTokenizer.open(folder, record), text_streamer()
    except Exception:  # which is what `tokenizers` raises for a record that was damaged
        return [], None
    text = tokenizer.as_chat(request.prompt) if request.chat else request.prompt
    if not (text and streamer_class):
        return [], None
    return tokenizer.encode(text, not request.chat), streamer_class(tokenizer, skip_special_tokens=True)


def _is_safe_to_open(folder: Path, manifest: Manifest) -> bool:
    """Whether nothing but the weights' values can be damaged."""
    sizes = {folder / name: digest.size for name, digest in manifest.graph_files.items()}
    are_whole = all(path.is_file() and path.stat().st_size == size for path, size in sizes.items())
    return are_whole and not manifest.is_edited(folder)


def stream_quickly(folder: Path, manifest: Manifest, request: Request) -> bool:
    """False, with nothing printed, for whatever is not known to come out the same.

    The weights are hashed, and the tokenizer is read, while onnxruntime loads the graph.
    """
    record = manifest.tokenizer_record
    # With torch at hand there is little to save, and a caller may have seeded it.
    if "torch" in sys.modules or record is None or not _is_text(request.prompt):
        return False
    verified = in_background(lambda: manifest.verify(folder))
    import numpy as np

    from exportkit.runtime.providers import find_providers
    from exportkit.runtime.session import SessionSettings, open_sessions
    from exportkit.runtime.single import Row, Search, is_clear, is_ordinary
    from exportkit.runtime.text import still_holds

    try:
        settings = SessionSettings(find_providers(request.providers), request.threads)
        search = Search.of(read_json(folder / "generation_config.json"))
    except InputError:
        return False
    if not (search and settings.is_cpu and is_ordinary(manifest) and still_holds(record, folder)):
        return False
    prepared = in_background(lambda: _prompt_and_streamer(folder, record, request))
    if not _is_safe_to_open(folder, manifest):
        verified.result()
    try:
        sessions = open_sessions(folder, manifest, settings)
    except InputError:
        verified.result()  # damage is the likelier cause
        raise
    verified.result()
    ids, streamer = prepared.result()
    if not is_clear(manifest, ids, request.max_new_tokens):
        return False
    for token in Row(manifest, *sessions).continuing(ids, request.max_new_tokens, search):
        streamer.put(np.array([token]))
    streamer.end()
    return True
