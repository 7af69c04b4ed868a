"""Take a processor's batch of pictures or sounds apart, into the items that an encoder's graph takes one at a time."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from exportkit.errors import InputError

Tensor = torch.Tensor


def _rows_of_each(name: str, inputs: Mapping[str, Tensor], count: int) -> list[int]:
    """How a longer input divides among the items: as the patches of pictures do, by the product of each one's grid."""
    for grid in inputs.values():
        if len(grid) == count and grid.ndim <= 2 and not grid.is_floating_point():
            rows = grid.reshape(count, -1).prod(1)
            if int(rows.sum()) == len(inputs[name]):
                return rows.tolist()
    shapes = ", ".join(f"{each} {list(tensor.shape)}" for each, tensor in inputs.items())
    raise InputError(f"These inputs are not of the same pictures or sounds: {shapes}. Pass what the processor gave.")


def split_items(inputs: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """There are as many as the shortest input has rows. An encoder that reads the prompt takes the whole batch."""
    if "input_ids" in inputs:
        return [dict(inputs)]
    count = min(map(len, inputs.values()))
    parts = [
        tensor.split(1 if len(tensor) == count else _rows_of_each(name, inputs, count))
        for name, tensor in inputs.items()
    ]
    return [dict(zip(inputs, item, strict=True)) for item in zip(*parts, strict=True)] if count else []
