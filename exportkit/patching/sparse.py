"""Patches for sparse attention, whose indexer keeps a key for each token or group of tokens, and picks the best few.

Their masks hold running counts of real tokens, after a first column for the count before any.

The tracer treats a size of 1 apart, and a number of groups is 1 for many lengths. So the patched code always works on
at least two groups. The extra ones are incomplete, and no query may pick an incomplete group.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
import transformers
from torch.nn import functional

from exportkit.compat.torch import Function
from exportkit.compat.transformers import CACHE_HAS_COMPRESSED_LAYERS
from exportkit.contract.state import groups_in
from exportkit.patching.patch import MODELS, Patch, Replace, to

Tensor = torch.Tensor


def _opaque(size: int) -> int:
    """The same size, which the tracer now takes for data, and so never asks whether it is 1."""
    return torch.full((1,), size, dtype=torch.long).item()  # type: ignore[return-value]


def _append_entries(original: Function) -> Function:
    def update(
        self: transformers.DynamicLayer,
        states: Tensor,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        held, total = self.compressed_states.get(name), attention_mask.shape[1] - 1
        if held is None or self.record_past:
            if groups is not None:  # without the spare one
                states, groups = (each[:, : groups_in(query_length, group_size)] for each in (states, groups))
            return original(self, states, attention_mask, query_length, group_size, name, tail, groups)
        if tail is not None:
            self.compression_tails[name] = tail
        start = attention_mask.narrow(1, total - query_length, 1)  # entries are packed without the padding
        start = start if group_size == 1 else start // group_size
        places = (start + torch.arange(states.shape[1], device=states.device))[..., None].expand_as(states)
        entries = torch.cat([held, torch.zeros_like(states)], dim=1).scatter(1, places, states)
        if group_size == 1:
            self.compressed_states[name] = entries
        else:
            begun = torch.arange(_opaque(groups_in(total, group_size)), device=states.device)
            self.compressed_states[name] = entries.index_select(1, begun)
        return entries

    return update


def _always_enough(original: Function) -> Function:
    def select(scores: Tensor, budget: int, *args: object, **kwargs: object) -> Tensor:
        return original(functional.pad(scores, (0, budget), value=float("-inf")), budget, *args, **kwargs)

    return select


def _with_a_spare_group(original: Function) -> Function:
    """As if padding followed the tokens, which changes no group and no tail."""

    def prepare(
        states: Tensor, attention_mask: Tensor, group_size: int, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        if group_size > 1 and attention_mask.ndim == 2:
            states = functional.pad(states, (0, 0, 0, group_size))
            attention_mask = torch.cat([attention_mask, attention_mask[:, -1:].expand(-1, group_size)], dim=1)
        return original(states, attention_mask, group_size, *args, **kwargs)

    return prepare


def _relevance(indexer: Any, queries: Tensor, keys: Tensor) -> Tensor:
    """[B, S, keys], from queries [B, S, heads, width]."""
    return (queries @ keys.transpose(-1, -2).unsqueeze(1)).relu().sum(dim=-2) * indexer.head_weight


def _pool(indexer: Any, queries: Tensor, keys: Tensor, counts: Tensor, lengths: Tensor) -> Tensor:
    """[B, S, T]: the keys in each query's best groups. While all groups fit into the pool, that is all it can see."""
    stock, size, total = sys.modules[type(indexer).__module__], indexer.compression, keys.shape[1]
    groups = torch.arange(total // size + 2, device=keys.device)
    members = (groups[:, None] * size + torch.arange(size, device=keys.device)).clamp_max(total - 1)
    scores = _relevance(indexer, queries, stock.nvfp4_fake_quantize(keys.float()[:, members].mean(dim=2)))
    scores = scores.masked_fill(groups >= lengths // size, 0)
    best = stock.select_compression_indices(scores, counts, indexer.pool_size // size, size, return_groups=True)
    group_of_key = torch.arange(total, device=keys.device) // size
    return stock.build_selection_mask(best, groups.shape[0]).index_select(-1, group_of_key)


def _two_stage_indexer(
    self: Any,
    query_states: Tensor,
    key_states: Tensor,
    attention_mask: Tensor,
    index_pool: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor | None]:
    """Kolibri's. Its shortcut within the budget takes all padding to be on the left, so the two sides can differ."""
    stock, new, total = sys.modules[type(self).__module__], query_states.shape[-2], key_states.shape[-2]
    budget = self.topk + self.num_sink_tokens + self.num_local_tokens
    positions, ranks = (torch.arange(size, device=key_states.device) for size in (total, budget))
    lengths = attention_mask[:, -new:, None]
    start = total + attention_mask[:, :1] - attention_mask[:, -1:]
    every_key = torch.where(ranks < lengths, start[:, None] + ranks, -1)

    queries = stock.nvfp4_fake_quantize(query_states[:, : self.num_heads]).transpose(1, 2).float()
    keys = key_states[:, 0]
    keys = keys.gather(1, (start + positions).clamp_max(total - 1)[..., None].expand_as(keys))
    if self.is_pool_source:
        index_pool = _pool(self, queries, keys, attention_mask, lengths)
    scores = _relevance(self, queries, stock.nvfp4_fake_quantize(keys).float())
    if index_pool is not None:
        scores = scores.masked_fill(~index_pool & (lengths > budget), float("-inf"))
    always = (positions < self.num_sink_tokens) | (positions >= lengths - self.num_local_tokens)
    best = stock.select_compression_indices(scores.masked_fill(always, float("inf")), attention_mask, budget, **kwargs)
    return torch.where(positions[-1] < budget, every_key, best), index_pool


PATCHES = (
    Patch(
        "sparse-indexer",
        "The indexer takes min(budget, length) keys and writes them in place, so one side of the budget is baked in.",
        (
            Replace("transformers.cache_utils:DynamicCompressedLayer.update_compressed_states", _append_entries),
            Replace(f"{MODELS}:select_topk_indices", _always_enough),
        ),
        applies=CACHE_HAS_COMPRESSED_LAYERS,
        otherwise="this transformers has no sparse attention",
    ),
    Patch(
        "compression-groups",
        "Tokens are pooled in groups, and the tracer bakes in whether a call has one group or several.",
        (Replace(f"{MODELS}:prepare_compression_groups", _with_a_spare_group),),
        applies=CACHE_HAS_COMPRESSED_LAYERS,
        otherwise="this transformers has no sparse attention",
    ),
    Patch(
        "two-stage-indexer",
        "Kolibri's indexer skips its stages with an `if` on the length, so one side of each is baked in.",
        (Replace(f"{MODELS}:Kolibri1_1Indexer.forward", to(_two_stage_indexer)),),
        applies=CACHE_HAS_COMPRESSED_LAYERS,
        otherwise="this transformers has no sparse attention",
    ),
)
