"""Make the inputs that a recording describes and does not spell out. Nothing here imports torch."""

from __future__ import annotations

import math

import numpy as np

from exportkit.contract.recording import RecordedInput


def made(described: RecordedInput, shape: list[int] | None = None) -> np.ndarray:
    shape = described.shape if shape is None else shape
    if described.runs is None:
        return (np.sin(np.arange(math.prod(shape))) / 4).astype(described.dtype).reshape(shape)
    values, counts = zip(*described.runs, strict=True)
    return np.resize(np.repeat(values, counts).astype(described.dtype), shape)


def for_step(described: RecordedInput, rows: int, new: int) -> np.ndarray:
    """A decoder's further input. Its rows are all alike."""
    row = made(described, [new if size < 0 else size for size in described.shape])
    return np.repeat(row[None], rows, axis=0)
