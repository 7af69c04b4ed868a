"""transformers' TextStreamer without the rest of transformers, which takes seconds to import."""

from __future__ import annotations

import importlib.util
import runpy
from pathlib import Path


def text_streamer() -> type | None:
    """None if its file has moved, or has come to need its package."""
    package = importlib.util.find_spec("transformers")
    if package is None or package.origin is None:
        return None
    try:
        return runpy.run_path(str(Path(package.origin).parent / "generation" / "streamers.py")).get("TextStreamer")
    except (ImportError, OSError):
        return None
