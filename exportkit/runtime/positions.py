"""The positions of a later turn, in a model whose pictures take up fewer positions than tokens.

Such a model keeps that difference on itself, from whichever prompt it saw last. Here each cache keeps its own, so
conversations may take turns on one loaded model.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from exportkit.errors import InputError, brief
from exportkit.runtime.cache import ExportedCache
from exportkit.runtime.runner import Feed, Tensor

_WAY_OUT = "Call generate() with the whole conversation and all of its pictures, or pass position_ids."


def offsets_after(feed: Feed, before: Tensor | None) -> Tensor | None:
    """[B, total]: after each token, the next position less the count of tokens so far. None if that is not known."""
    if feed.past and before is None:
        return None
    new = feed.positions + 1 - feed.mask.cumsum(1)[:, feed.past :]
    earlier = before if before is not None and feed.past else new[:, :0]
    offsets, kept = torch.cat([earlier, new], dim=1), feed.mask != 0
    if kept.all():
        return offsets
    last_real = (torch.arange(kept.shape[1]) * kept).cummax(1).values
    return offsets.gather(1, last_real) * kept.cummax(1).values


def later_positions(
    cache: ExportedCache, places: Tensor, mask: Tensor | None, of_whole: Callable[[], Tensor] | None
) -> Tensor:
    """[axes or 1, B, total]. `places` marks the placeholders among the tokens given, which are only the new ones
    unless `of_whole` is there to give the model's own positions for the whole conversation."""
    past, is_whole = cache.get_seq_length(), of_whole is not None
    new = places[:, past:] if is_whole else places
    offsets = cache.position_offsets
    if not new.any() and (offsets is not None or (is_whole and not places.any())):
        mask = torch.ones(len(places), past + new.shape[1], dtype=torch.long) if mask is None else mask.long()
        plain = mask.cumsum(1) - 1 + (0 if offsets is None else offsets[:, -1:])
        return plain.clamp(min=0).masked_fill(mask == 0, 0)[None]
    problem = "The positions of this turn depend on the conversation's earlier pictures"
    if of_whole is None:
        raise InputError(f"{problem}. {_WAY_OUT}")
    try:
        positions = of_whole()
    except Exception as error:
        raise InputError(f"{problem}, and not all of them were given ({brief(error)}). {_WAY_OUT}") from error
    if positions.ndim < 3 or bool((positions == positions[:1]).all()):  # the model took their tokens for text
        raise InputError(f"{problem}, which were not given. {_WAY_OUT}")
    return positions
