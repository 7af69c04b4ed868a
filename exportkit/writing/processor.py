"""The processor's files, as transformers and transformers.js read them."""

from __future__ import annotations

from pathlib import Path

from exportkit.loading.processor import PROCESSOR_FILES, ProcessorSource
from exportkit.system.files import plain_bytes


def write_processor(source: ProcessorSource, folder: Path) -> None:
    """Before the tokenizer's, which may replace some."""
    if source.given is not None:
        source.given.save_pretrained(folder)
        for name in ("image_processor", "feature_extractor"):  # transformers.js wants it in a file of its own
            if part := getattr(source.given, name, None):
                return part.save_pretrained(folder)
    for path in (source.folder / name for name in PROCESSOR_FILES) if source.folder else ():
        if path.is_file():
            (folder / path.name).write_bytes(plain_bytes(path))
