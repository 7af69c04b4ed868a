"""Patches for DynamicCache. They change the class itself, so code that imported it earlier sees them."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from transformers import cache_utils

from exportkit.cache import pytree
from exportkit.cache.traceable import ListCache, Pair, TraceableCache
from exportkit.cache.walk import is_state, with_history
from exportkit.compat.torch import Function
from exportkit.compat.tracer import RANGE_CONSTRAINTS, size_range
from exportkit.compat.transformers import (
    CACHE_HAS_LAYERS,
    CACHE_HAS_LINEAR_LAYERS,
    CACHE_IS_MODULE,
    count_tokens,
)
from exportkit.patching.patch import Patch, Register, Replace, to

_UTILS = "transformers.cache_utils"


class _Plain:
    """The base of Cache in place of nn.Module."""


def _rebase(kind: type, undo: ExitStack) -> None:
    undo.callback(setattr, kind, "__bases__", kind.__bases__)
    kind.__bases__ = (_Plain,) if kind is cache_utils.Cache else (ListCache, cache_utils.Cache)


def _without_assumed_minimums(original: Function) -> Function:
    def ranges(*args: object, **kwargs: object) -> dict[object, object]:
        # A minimum that the model itself asks for is a guard as well, and that stays.
        assumed = original(*args, **kwargs).items()
        return {size: size_range(2, each.upper) if each.is_int and each.lower == 4 else each for size, each in assumed}

    return ranges


def _list_update(
    self: cache_utils.DynamicCache,
    keys: torch.Tensor | None,
    values: torch.Tensor,
    layer_idx: int,
    cache_kwargs: object = None,
) -> Pair:
    for column in (self.key_cache, self.value_cache):
        column.extend([] for _ in range(len(column), layer_idx + 1))
    if keys is not None:
        if layer_idx == 0:
            count_tokens(self, keys.shape[-2])
        for column, new in ((self.key_cache, keys), (self.value_cache, values)):
            column[layer_idx] = torch.cat([column[layer_idx], new], dim=-2) if is_state(column[layer_idx]) else new
    return self.key_cache[layer_idx], self.value_cache[layer_idx]


def _list_length(self: cache_utils.DynamicCache, layer_idx: int = 0) -> int:
    held = layer_idx < len(self.key_cache) and is_state(self.key_cache[layer_idx])
    return self.key_cache[layer_idx].shape[-2] if held else 0


def _sliding_update(
    self: cache_utils.DynamicSlidingWindowLayer,
    keys: torch.Tensor,
    values: torch.Tensor,
    *args: object,
    **kwargs: object,
) -> Pair:
    if is_state(self.keys) and type(self.cumulative_length) is int:  # it may have been filled outside the block
        self.keys, self.values = (with_history(held, 2, self.cumulative_length) for held in (self.keys, self.values))
    self.cumulative_length = self.cumulative_length + keys.shape[-2]
    return cache_utils.DynamicLayer.update(self, keys, values)


def _sliding_mask_sizes(self: cache_utils.DynamicSlidingWindowLayer, query: torch.Tensor | int) -> tuple[int, int]:
    """`query` is a length, which TorchScript's tracer makes a scalar tensor, or in transformers 4 the positions."""
    return self.cumulative_length + (query.shape[0] if isinstance(query, torch.Tensor) and query.ndim else query), 0


def _update_conv_state(original: Function) -> Function:
    def update(
        self: cache_utils.LinearAttentionLayer, conv_states: torch.Tensor, state_idx: int = 0, **kwargs: object
    ) -> torch.Tensor:
        if not self.has_previous_state[state_idx] or self.record_past:
            return original(self, conv_states, state_idx, **kwargs)
        if state_idx == 0:
            self.cumulative_length_linear = self.cumulative_length_linear + conv_states.shape[-1]
        window = torch.cat([self.conv_states[state_idx], conv_states], dim=-1)
        self.conv_states[state_idx] = window.narrow(-1, conv_states.shape[-1], self.conv_kernel_size[state_idx])
        return window

    return update


def _update_recurrent_state(original: Function) -> Function:
    def update(
        self: cache_utils.LinearAttentionLayer, recurrent_states: torch.Tensor, state_idx: int = 0, **kwargs: object
    ) -> torch.Tensor:
        if not self.is_recurrent_states_initialized[state_idx] or self.record_past:
            return original(self, recurrent_states, state_idx, **kwargs)
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states

    return update


PATCHES = (
    Patch(
        "module-free-cache",
        "A cache that is an nn.Module is taken for a part of the model, and its `len` of a tensor fixes the batch.",
        (
            Register((cache_utils.Cache, TraceableCache), _rebase),
            Replace(f"{_UTILS}:DynamicCache.update", to(_list_update)),
            Replace(f"{_UTILS}:DynamicCache.get_seq_length", to(_list_length)),
        ),
        applies=CACHE_IS_MODULE,
        otherwise="Cache is no nn.Module in this transformers",
    ),
    Patch(
        "cache-pytree",
        "torch.export takes and returns only tensors and registered containers, and DynamicCache is neither.",
        (Register((cache_utils.DynamicCache, TraceableCache), pytree.register),),
    ),
    Patch(
        "any-length",
        "Tracing assumes a past and an input of 2 tokens or more, so programs refuse any total below 4.",
        (Replace(RANGE_CONSTRAINTS, _without_assumed_minimums),),
    ),
    Patch(
        "sliding-cache",
        "A sliding layer counts its tokens in Python, so the count at tracing is baked in. Patched, the layer keeps "
        "its whole history and the mask applies the window.",
        (
            Replace(f"{_UTILS}:DynamicSlidingWindowLayer.update", to(_sliding_update)),
            Replace(f"{_UTILS}:DynamicSlidingWindowLayer.get_mask_sizes", to(_sliding_mask_sizes)),
        ),
        applies=CACHE_HAS_LAYERS,
        otherwise="DynamicCache has no sliding layers in this transformers",
    ),
    Patch(
        "linear-cache",
        "Convolution and recurrent states are overwritten in place, so a program would change its caller's tensors.",
        (
            Replace(f"{_UTILS}:LinearAttentionLayer.update_conv_state", _update_conv_state),
            Replace(f"{_UTILS}:LinearAttentionLayer.update_recurrent_state", _update_recurrent_state),
        ),
        applies=CACHE_HAS_LINEAR_LAYERS,
        otherwise="DynamicCache has no recurrent layers in this transformers",
    ),
)
