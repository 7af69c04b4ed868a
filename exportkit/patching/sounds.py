"""Audio encoders that attend within windows of one packed sequence, traced for one sound of any length."""

from __future__ import annotations

import inspect
from functools import wraps
from typing import Any

import torch

from exportkit.compat.tracer import assume
from exportkit.compat.transformers import OUTPUT_LENGTHS, SPLITS_WHOLE_MODELS
from exportkit.patching.patch import MODELS, Patch, Replace

Tensor = torch.Tensor
_ARGUMENTS = ["chunk_lengths", "feature_lens", "n_window_infer", "n_window", "kwargs"]


def _for_one_sound(original: Any) -> Any:
    frames_of = original.__globals__.get(OUTPUT_LENGTHS)
    if frames_of is None or list(inspect.signature(original).parameters) != _ARGUMENTS:
        return original

    @wraps(original)
    def boundaries(
        chunk_lengths: Tensor, feature_lens: Tensor, n_window_infer: int, n_window: int, kwargs: Any = None
    ) -> Tensor:
        is_one = isinstance(feature_lens.shape[0], int) and feature_lens.shape[0] == 1
        if not torch.compiler.is_exporting() or not is_one or (kwargs or {}).get("cu_seqlens") is not None:
            return original(chunk_lengths, feature_lens, n_window_infer, n_window, kwargs)
        frames = frames_of(feature_lens, n_window)[0]
        window = frames_of(chunk_lengths, n_window).max() * (n_window_infer // (2 * n_window))
        count = ((frames + window - 1) // window).item()
        assume(count >= 1)
        return torch.minimum(torch.arange(count + 1, device=frames.device) * window, frames).int()

    return boundaries


PATCHES = (
    Patch(
        "sound-windows",
        "The windows of a sound's frames are made by a Python loop over its length.",
        (Replace(f"{MODELS}:get_audio_cu_seqlens", _for_one_sound),),
        SPLITS_WHOLE_MODELS,
        "whole models need transformers 5.27",
    ),
)
