"""Operators that compute nothing, and mark a place in the trace for the ONNX translation."""

from __future__ import annotations

import torch

LAYER_START, LAYER_END, LAYER_TWIN, EMBEDDINGS = "start", "end", "twin", "embeddings"


@torch.library.custom_op("exportkit::mark", mutates_args=())
def mark(tensor: torch.Tensor, kind: str, name: str) -> torch.Tensor:
    return tensor.clone()


mark.register_fake(lambda tensor, kind, name: torch.empty_like(tensor))
