"""Turn what a caller passes to a loaded model into a valid Feed, or say what is wrong with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from exportkit.contract.manifest import Manifest
from exportkit.errors import InputError, brief
from exportkit.runtime.packed import window_refusal
from exportkit.runtime.runner import Feed, Tensor

_INSTEAD = {
    "output_hidden_states": "A decoder that is exported alone with --hidden-states returns `last_hidden_state`.",
    "output_attentions": "Drop it, or what asks for it, such as Whisper's `return_token_timestamps`.",
}
_SHORTEN = "Shorten the prompt, or lower max_new_tokens."


def as_tensor(name: str, given: object, rank: int) -> Tensor:
    axes = ["length"] if rank == 1 else ["batch", "length", "width"][:rank]
    try:
        tensor = torch.as_tensor(given).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a tensor of shape {axes}, not {type(given).__name__}.") from error
    if tensor.ndim != rank:
        raise InputError(f"{name} must have shape {axes}, and has {list(tensor.shape)}.")
    if not tensor.numel():
        raise InputError(f"{name} is empty, with shape {list(tensor.shape)}. A prompt needs at least one token.")
    return tensor


def as_mask(given: object) -> Tensor:
    mask = as_tensor("attention_mask", given, 2)
    ones = (mask == 1).long()
    if not ones.equal(mask):
        raise InputError("attention_mask holds other values than 0 and 1. Pass 1 for a token and 0 for padding.")
    return ones


def refuse_others(arguments: Mapping[str, object]) -> None:
    """For arguments of an eager model that no graph has."""
    for name, value in arguments.items():
        if value is not None and (value is not False or name == "is_causal"):
            raise InputError(f"An exported model takes no `{name}`. {_INSTEAD.get(name, 'Drop the argument.')}")


def checked_tokens(manifest: Manifest, input_ids: object, inputs_embeds: object, name: str = "input_ids") -> Tensor:
    spec = manifest.spec
    if (input_ids is None) == (inputs_embeds is None):
        raise InputError("Pass exactly one of input_ids and inputs_embeds.")
    if inputs_embeds is not None:
        if not manifest.options.inputs_embeds:
            raise InputError("This graph takes token ids. To pass inputs_embeds, export with --inputs-embeds.")
        embeddings = as_tensor("inputs_embeds", inputs_embeds, 3)
        if embeddings.shape[2] != spec.embedding_size:
            raise InputError(
                f"inputs_embeds has width {embeddings.shape[2]}, and the model's is {spec.embedding_size}."
            )
        return embeddings.float()
    ids = as_tensor(name, input_ids, 2)
    if ids.is_floating_point():
        raise InputError(f"{name} must be integers, not {ids.dtype}. Pass embeddings as inputs_embeds.")
    ids = ids.long()
    for extreme in map(int, ids.aminmax()):
        if not 0 <= extreme < spec.token_count:
            raise InputError(
                f"Token id {extreme} is outside the vocabulary, 0 to {spec.token_count - 1}. "
                "Use the model's own tokenizer."
            )
    return ids


def refuse_packing(positions: Tensor) -> None:
    """With neither a cache nor a mask, transformers starts a new sequence at each jump."""
    if bool((positions.diff() != 1).any()):
        raise InputError("These position_ids pack several sequences into a row. Give each a row of its own.")


def checked_feed(manifest: Manifest, tokens: Tensor, past: int, attention_mask: object, position_ids: object) -> Feed:
    spec, (batch, length) = manifest.spec, tokens.shape[:2]
    mask = torch.ones(batch, past + length, dtype=torch.long) if attention_mask is None else as_mask(attention_mask)
    if mask.shape != (batch, past + length):
        raise InputError(
            f"attention_mask has {mask.shape[0]} rows of length {mask.shape[1]}, and needs {batch} of length "
            f"{past + length}: {past} cached tokens and {length} new ones."
        )
    if position_ids is None:
        feed = Feed.of(tokens, mask)
    else:
        given = as_tensor("position_ids", position_ids, 2)
        positions = given.long()
        if given.is_floating_point() and not positions.equal(given):
            raise InputError("position_ids holds fractions, and a graph takes whole numbers. Scale RoPE in the config.")
        if positions.shape not in ((batch, length), (1, length)):
            raise InputError(f"position_ids must have shape {[batch, length]}, and has {list(positions.shape)}.")
        if int(positions.min()) < 0:
            raise InputError(f"position_ids holds {int(positions.min())}. Positions count from 0.")
        feed = Feed(tokens, mask, positions.expand(batch, -1))
    if spec.max_positions and (reached := int(feed.positions.max()) + 1) > spec.max_positions:
        raise InputError(
            f"This model can represent {spec.max_positions} tokens, and the sequence has reached {reached}. {_SHORTEN}"
        )
    if refusal := spec.refusal(batch, length, past + length):
        raise InputError(f"{refusal} {_SHORTEN}")
    if refusal := window_refusal(manifest.graph, feed):
        raise InputError(
            f"In the attention_mask, {refusal}. Pad on the left only, and pass the whole sequence for a later turn. "
            "Or export with another --target."
        )
    return feed


def require_appending(cache_position: object, feed: Feed) -> None:
    """A graph can put new tokens only at the end of its cache."""
    places = torch.arange(feed.past, feed.mask.shape[1])
    if cache_position is not None and not as_tensor("cache_position", cache_position, 1).long().equal(places):
        raise InputError(
            f"cache_position must run from {feed.past} to {int(places[-1])}, after the cached tokens. Drop it."
        )


def kept_tokens(logits_to_keep: Any, length: int) -> tuple[int, Tensor | None]:
    """How many of the last tokens need logits (0 is all), and which of those to return if not all.

    As in transformers, an int counts from the end, and anything else indexes the new tokens.
    """
    if logits_to_keep is None or (isinstance(logits_to_keep, int) and logits_to_keep >= 0):
        return int(logits_to_keep or 0), None
    try:
        index = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else torch.as_tensor(logits_to_keep)
        from_end = torch.arange(-length, 0)[index]
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"logits_to_keep must be a count, or indices into the {length} new tokens ({brief(error)})."
        ) from error
    return -int(from_end.min()) if from_end.numel() else 1, from_end
