"""Synthetic pictures, and how a processor wants to be handed them."""

from __future__ import annotations

from typing import Any

import numpy as np


def picture(height: int, width: int, random: np.random.Generator) -> Any:
    """Patches of colour at several scales, as a photograph has. No two parts of it are alike."""
    from PIL import Image

    def layer(cells: int) -> np.ndarray:
        coarse = Image.fromarray(random.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        return np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC)) / cells**0.5

    summed = sum(map(layer, (3, 9, 27, 81)))
    return Image.fromarray(np.interp(summed, (np.min(summed), np.max(summed)), (0, 255)).astype(np.uint8))


def _probe() -> Any:
    return picture(64, 64, np.random.default_rng(0))


def has_placeholders(processor: Any) -> bool:
    """Whether the text says where each picture goes. If not, the processor or model puts one in front of each row."""
    if getattr(processor, "chat_template", None):
        return True
    token = str(getattr(processor, "image_token", None) or "")
    if not token:
        return False

    def places(text: str) -> int:
        try:
            ids = processor(images=[_probe()], text=[text], return_tensors="pt")["input_ids"]
        except ValueError:
            return 0
        return int((ids == processor.tokenizer.convert_tokens_to_ids(token)).sum())

    marked = places(f"{token} a")
    return marked > 0 and places("a") in (0, marked)


def grouped(processor: Any, by_row: list[list[Any]], prompt: str) -> list[Any]:
    """The pictures row by row, or in one list if `processor` refuses that. `prompt` has a place for one picture."""
    try:
        processor(images=[[_probe()]], text=[prompt], return_tensors="pt")
    except ValueError:
        return [each for row in by_row for each in row]
    return by_row
