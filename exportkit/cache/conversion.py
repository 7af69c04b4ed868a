"""Between a cache that an eager model uses and the flat tensors that a graph takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from transformers import cache_utils

from exportkit.cache.walk import State, in_graph_order, leaves, state_of, with_history
from exportkit.compat.transformers import CACHE_HAS_LAYERS, COUNTERS, IS_V5
from exportkit.contract.state import (
    COMPRESSED,
    COMPRESSION_TAIL,
    CONVOLUTION,
    KEY,
    RECURRENT,
    VALUE,
    Bounded,
    ReadOnly,
    Slot,
    Static,
    groups_in,
    state_key,
)
from exportkit.errors import InputError

# In transformers 4 these guess their length from which entries are zero, and some drop old entries uncounted.
_UNCOUNTED = () if IS_V5 else ("StaticCache", "HybridCache", "SinkCache")


@dataclass(frozen=True)
class Contents:
    """What a cache holds. A growing tensor may be longer than `length`."""

    tensors: Mapping[str, torch.Tensor]
    length: int = 0
    floor: int = 0  # no crop may go below this, because a sliding layer had forgotten what came before
    stored: torch.Tensor | None = None  # [batch, tokens]: 1 where a token has an entry, if its graph dropped padding
    offsets: torch.Tensor | None = None  # [batch, tokens]: how far the positions lag, where a token has several


def _length(given: object, state: State, slots: tuple[Slot, ...]) -> int:
    """How many tokens a cache has seen: its tensors are longer if it is static, and shorter if it slides."""
    keys = [slot for slot in slots if slot.role is KEY and slot.key in state]
    if not keys:
        return max((int(leaf) for path, leaf in leaves(given) if path[-1] in COUNTERS), default=0)
    layers = getattr(given, "layers", None) if CACHE_HAS_LAYERS else None
    if not layers:
        return max(state[slot.key].shape[-2] for slot in keys)
    lengths = {int(layers[slot.layer].get_seq_length()) for slot in keys}
    if len(lengths) > 1:
        raise InputError(
            f"The cache's layers hold from {min(lengths)} to {max(lengths)} tokens, as after an interrupted call. "
            "Fill a new one."
        )
    return lengths.pop()


def _fitted(tensor: torch.Tensor, axis: int, length: int, layer: object) -> torch.Tensor:
    """A growing state with one entry for each token."""
    if hasattr(layer, "max_cache_len") and tensor.shape[axis] > length:
        return tensor.narrow(axis, 0, length)
    return with_history(tensor, axis, length) if getattr(layer, "is_sliding", False) else tensor


def read_cache(given: object, slots: tuple[Slot, ...]) -> Contents:
    """A copy of a transformers cache, or of legacy tuples."""
    if not isinstance(given, cache_utils.Cache | tuple | list) and not hasattr(given, "get_seq_length"):
        raise InputError(f"A cache must be a transformers Cache or (key, value) pairs, not {type(given).__name__}.")
    tensors = [leaf for _, leaf in leaves(given) if isinstance(leaf, torch.Tensor) and leaf.ndim and leaf.numel()]
    if any(kind.__name__ in _UNCOUNTED for kind in type(given).__mro__):
        if any(tensor.any() for tensor in tensors):
            raise InputError(
                f"A {type(given).__name__} of transformers 4 does not record how many tokens it holds. "
                "Pass a DynamicCache."
            )
        return Contents({})
    state = state_of(given)
    if not isinstance(given, cache_utils.DynamicCache):  # which has one order for every model
        reordered = (slot for slot in slots if slot.order and slot.key in state)
        state |= {s.key: in_graph_order(state[s.key], s) for s in reordered if state[s.key].ndim == len(s.shape) + 1}
    length = _length(given, state, slots)
    layers = dict(enumerate(getattr(given, "layers", ())))
    if not (tensors or state) or (layers and not length):
        return Contents({})
    floor = 0
    for slot in slots:
        tensor, axis = state.get(slot.key), slot.layout.sequence_axis
        if axis and tensor is not None and tensor.ndim == len(slot.shape) + 1:
            floor = length if tensor.shape[axis] < length else floor
            state[slot.key] = _fitted(tensor, axis, length, layers.get(slot.layer))
        elif slot.group > 1 and tensor is not None and hasattr(layers.get(slot.layer), "max_cache_len"):
            state[slot.key] = slot.layout.filled(tensor, length)
    return copied(Contents(state, length, floor), slots)


def as_held(entries: torch.Tensor, slot: Slot, length: int) -> torch.Tensor:
    """Just the entries that a slot has after `length` tokens, from any number of the newest ones."""
    layout = slot.layout
    if not isinstance(layout, Bounded) or not (axis := layout.sequence_axis):
        return entries
    if isinstance(layout, Static) and length > layout.capacity:
        raise InputError(
            f"The cache holds {length} tokens, and this export's static cache has room for {layout.capacity}. "
            "Pass a shorter one, or export with a larger --max-length."
        )
    count = length - layout.dropped(length)
    entries = with_history(entries, axis, count)
    return entries.narrow(axis, entries.shape[axis] - count, count)


def copied(contents: Contents, slots: tuple[Slot, ...]) -> Contents:
    """The same contents in the slots' types, if they have the shapes of a dynamic cache."""
    state, tensors = dict(contents.tensors), {}
    batch = max(map(len, state.values()), default=1)
    for slot in slots:
        tensor, shape = state.pop(slot.key, None), slot.unbounded.layout.sized(batch, contents.length)
        if isinstance(slot.layout, ReadOnly) and tensor is not None and tensor.ndim == len(shape):
            shape = tuple(size or own for size, own in zip(shape, tensor.shape, strict=True))
        if tensor is None or tensor.shape != shape:
            problem = "is missing" if tensor is None else f"has shape {list(tensor.shape)}"
            raise InputError(
                f"The cache's {slot.name} in layer {slot.layer} {problem}, and this model needs {list(shape)}. "
                "Pass a cache that this same model filled."
            )
        tensor = as_held(tensor.detach(), slot, contents.length)
        tensors[slot.key] = tensor.to("cpu", getattr(torch, slot.dtype), copy=True)
    if state:
        raise InputError(f"The cache holds {next(iter(state))}, which this model lacks. Pass one that it filled.")
    return replace(contents, tensors=tensors)


def write_cache(cache: cache_utils.Cache, slots: tuple[Slot, ...], state: State, length: int) -> None:
    """Put the state after `length` tokens into an empty cache, through the methods that a model would call."""
    for slot in slots:
        tensor = state[slot.key]
        if slot.role is KEY:
            cache.update(tensor, state[state_key(slot.layer, VALUE.name)], slot.layer)
        elif slot.role in (CONVOLUTION, RECURRENT):
            update = cache.update_conv_state if slot.role is CONVOLUTION else cache.update_recurrent_state
            update(tensor, slot.layer, int(slot.suffix or 0))
            cache.layers[slot.layer].cumulative_length_linear.fill_(length)
        elif slot.role is COMPRESSED:
            layer = cache.layers[slot.layer]
            if hasattr(layer, "max_cache_len"):  # a static layer has all its entries from the start
                room = groups_in(getattr(layer, "max_compression_len", layer.max_cache_len), slot.group)
                tensor = torch.nn.functional.pad(tensor, (0, 0, 0, room - tensor.shape[1]))
            layer.compressed_states[slot.suffix] = tensor
        elif slot.role is COMPRESSION_TAIL:
            cache.layers[slot.layer].compression_tails[slot.suffix] = tensor
