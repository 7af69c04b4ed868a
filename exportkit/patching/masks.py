"""Patches for the code that builds attention masks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch

from exportkit.compat.torch import Function
from exportkit.compat.transformers import (
    HAS_MASK_CONVERTER,
    HAS_MASKING_UTILS,
    IGNORE_CAUSAL_MASK,
    MAKE_CAUSAL_MASK,
    VMAP_EXPANSION,
)
from exportkit.patching.patch import Patch, Replace, to

if TYPE_CHECKING:
    from transformers.modeling_attn_mask_utils import AttentionMaskConverter

_CONVERTER = "transformers.modeling_attn_mask_utils:AttentionMaskConverter"


def _additive(hidden: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device=hidden.device).masked_fill(hidden, torch.finfo(dtype).min)


def _make_causal_mask(
    input_ids_shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device | str,
    past_key_values_length: int = 0,
    sliding_window: int | None = None,
) -> torch.Tensor:
    batch, length = input_ids_shape
    total = length + past_key_values_length
    keys = torch.arange(total, device=device)
    queries = torch.arange(length, device=device)[:, None] + past_key_values_length
    hidden = keys > queries
    if sliding_window is not None:  # this window does not count the current token
        hidden = hidden | (keys < queries - sliding_window)
    return _additive(hidden, dtype).expand(batch, 1, length, total)


def _to_causal_4d(
    self: AttentionMaskConverter,
    batch_size: int,
    query_length: int,
    key_value_length: int,
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
) -> torch.Tensor | None:
    if not self.is_causal:
        raise ValueError("to_causal_4d needs a converter made with is_causal=True.")
    if type(query_length) is int and query_length == 1 and self.sliding_window is None:
        return None
    past = key_value_length - query_length
    return _make_causal_mask((batch_size, query_length), dtype, device, past, self.sliding_window)


def _to_4d(original: Function) -> Function:
    def to_4d(
        self: AttentionMaskConverter,
        attention_mask_2d: torch.Tensor,
        query_length: int,
        dtype: torch.dtype,
        key_value_length: int | None = None,
    ) -> torch.Tensor:
        if not self.is_causal or key_value_length is None:
            return original(self, attention_mask_2d, query_length, dtype, key_value_length)
        shape, past = (attention_mask_2d.shape[0], query_length), key_value_length - query_length
        causal = _make_causal_mask(shape, dtype, attention_mask_2d.device, past, self.sliding_window)
        return causal.masked_fill(attention_mask_2d[:, None, None, :] != 1, torch.finfo(dtype).min)

    return to_4d


def _ignore_causal_mask_sdpa(original: Function) -> Function:
    def ignore(*args: object, **kwargs: object) -> bool:
        return not torch.compiler.is_exporting() and original(*args, **kwargs)

    return staticmethod(ignore)


def _broadcast(mask_function: Callable[..., torch.Tensor], bh_indices: bool = True) -> Callable[..., torch.Tensor]:
    """Evaluate a mask function of single indices on whole ranges of them, as vmap would."""

    def expanded(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        shape = (query.shape[0], key.shape[0])
        if bh_indices:
            shape = (batch.shape[0], head.shape[0], *shape)  # type: ignore[assignment]
            batch, head = batch[:, None, None, None], head[:, None, None]
        return mask_function(batch, head, query[:, None], key).expand(shape)

    return expanded


PATCHES = (
    Patch(
        "mask-converter",
        "AttentionMaskConverter writes in place and branches on the lengths, so the traced ones are baked in.",
        (
            Replace(f"{_CONVERTER}.{MAKE_CAUSAL_MASK}", to(staticmethod(_make_causal_mask))),
            Replace(f"{_CONVERTER}.to_causal_4d", to(_to_causal_4d)),
            Replace(f"{_CONVERTER}.to_4d", _to_4d),
            Replace(f"{_CONVERTER}.{IGNORE_CAUSAL_MASK}", _ignore_causal_mask_sdpa),
        ),
        applies=HAS_MASK_CONVERTER,
        otherwise="this transformers has dropped AttentionMaskConverter",
    ),
    Patch(
        "vmap-masks",
        "masking_utils builds masks with vmap, which has no ONNX form.",
        (
            Replace(f"transformers.masking_utils:{VMAP_EXPANSION}", to(_broadcast)),
            Replace("transformers.masking_utils:TransformGetItemToIndex", to(nullcontext)),
        ),
        applies=HAS_MASKING_UTILS,
        otherwise="this transformers has no masking_utils",
    ),
)
