"""Patches for sparse attention, whose indexer keeps one key per token and picks the best few for each query."""

from __future__ import annotations

import torch
import transformers
from torch.nn import functional

from exportkit.compat.torch import Function
from exportkit.compat.transformers import CACHE_HAS_COMPRESSED_LAYERS
from exportkit.patching.patch import MODELS, Patch, Replace

Tensor = torch.Tensor


def _append_keys(original: Function) -> Function:
    def update(
        self: transformers.DynamicLayer,
        states: Tensor,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        held = self.compressed_states.get(name)
        if held is None or group_size != 1 or self.record_past:
            return original(self, states, attention_mask, query_length, group_size, name, *args, **kwargs)
        # The mask holds running counts of real tokens, and keys are packed without the padding.
        start = attention_mask.narrow(1, attention_mask.shape[1] - query_length - 1, 1)
        places = (start + torch.arange(query_length, device=states.device))[..., None].expand_as(states)
        self.compressed_states[name] = torch.cat([held, torch.zeros_like(states)], dim=1).scatter(1, places, states)
        return self.compressed_states[name]

    return update


def _always_enough(original: Function) -> Function:
    def select(scores: Tensor, budget: int, *args: object, **kwargs: object) -> Tensor:
        return original(functional.pad(scores, (0, budget), value=float("-inf")), budget, *args, **kwargs)

    return select


PATCHES = (
    Patch(
        "sparse-indexer",
        "The indexer takes min(budget, length) keys and writes them in place, so one side of the budget is baked in.",
        (
            Replace("transformers.cache_utils:DynamicCompressedLayer.update_compressed_states", _append_keys),
            Replace(f"{MODELS}:select_topk_indices", _always_enough),
        ),
        applies=CACHE_HAS_COMPRESSED_LAYERS,
        otherwise="this transformers has no sparse attention",
    ),
)
