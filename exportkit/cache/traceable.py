"""A DynamicCache that is no nn.Module, traces at any length, and has one API on every transformers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import torch
import transformers
from transformers import cache_utils

from exportkit.cache.walk import is_state, rebuilt
from exportkit.compat.transformers import CACHE_HAS_LAYERS, IS_V5
from exportkit.errors import InputError

Pair = tuple[torch.Tensor, torch.Tensor]


class ListCache:
    """Stands in for transformers' Cache where that is an nn.Module."""

    def __init__(self) -> None:
        self.layers: list[transformers.DynamicLayer] = []


class ListLayer:
    """Stands in for transformers' DynamicLayer where there is none."""

    keys = values = None


class _Column(Sequence[Any]):
    """The keys or the values of every layer, as a list that writes through."""

    def __init__(self, layers: list[transformers.DynamicLayer], name: str) -> None:
        self._layers, self._name = layers, name

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, index: Any) -> Any:
        return [getattr(layer, self._name) for layer in self._layers][index]

    def __setitem__(self, index: int, tensor: torch.Tensor) -> None:
        setattr(self._layers[index], self._name, tensor)


_Base: Any = cache_utils.DynamicCache if CACHE_HAS_LAYERS else ListCache
_Layer: Any = getattr(cache_utils, "DynamicLayer", ListLayer)


class TraceableCache(_Base):
    """Keys and values of shape [batch, heads, length, head_size], by layer. A skipped layer holds None."""

    def __init__(self) -> None:
        _Base.__init__(self)

    @property
    def key_cache(self) -> Sequence[torch.Tensor]:
        return _Column(self.layers, "keys")

    @property
    def value_cache(self) -> Sequence[torch.Tensor]:
        return _Column(self.layers, "values")

    @property
    def seen_tokens(self) -> int:
        return self.get_seq_length()

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, layer_idx: int) -> Pair:
        return self.layers[layer_idx].keys, self.layers[layer_idx].values

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.to_legacy_cache())

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Copies leave the autograd graph, which deepcopy can't follow."""
        return rebuilt(self, lambda _, leaf: leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf)

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: object,
        **kwargs: object,
    ) -> Pair:
        """Append to a layer, and return all that it holds."""
        self.layers.extend(_Layer() for _ in range(len(self.layers), layer_idx + 1))
        layer = self.layers[layer_idx]
        if key_states is not None:
            if is_state(layer.keys):
                key_states = torch.cat([layer.keys, key_states], dim=-2)
                value_states = torch.cat([layer.values, value_states], dim=-2)
            layer.keys, layer.values, layer.is_initialized = key_states, value_states, True
        return layer.keys, layer.values

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        index = layer_idx or 0
        held = index < len(self.layers) and is_state(self.layers[index].keys)
        return self.layers[index].keys.shape[-2] if held else 0

    def get_usable_length(self, new_seq_length: int, layer_idx: int = 0) -> int:
        """All of the past is usable, since the cache has no maximum."""
        return self.get_seq_length(layer_idx)

    def get_max_cache_shape(self, layer_idx: int = 0) -> int | None:
        """No maximum, spelled as the installed transformers spells it."""
        return -1 if CACHE_HAS_LAYERS else None

    def to_legacy_cache(self) -> tuple[Pair, ...]:
        return tuple((layer.keys, layer.values) for layer in self.layers)

    @classmethod
    def from_legacy_cache(
        cls, past_key_values: Iterable[Any] | None = None, *, cache: transformers.Cache | None = None
    ) -> Self:
        """A cache with the contents of (key, value) pairs or of another cache, under either name."""
        made = cls()
        given = cache if past_key_values is None else past_key_values
        for layer_idx, (keys, values, *_) in enumerate(() if given is None else given):
            made.update(*((keys, values) if is_state(keys) else (None, None)), layer_idx)
        return made

    def _mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return rebuilt(self, lambda _, leaf: change(leaf) if is_state(leaf) else leaf)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.layers[:] = self._mapped(change).layers

    def crop(self, max_length: int) -> None:
        """Keep the first `max_length` tokens, or drop the last ones if it is negative.

        Zero does what it does in the installed transformers: nothing in 5, and empties the cache in 4.
        """
        if max_length or not IS_V5:
            self._map(lambda tensor: tensor[..., :max_length, :])

    def batch_split(self, full_batch_size: int, split_size: int, *_: object) -> list[Self]:
        if split_size < 1:
            raise InputError(f"split_size must be at least 1, not {split_size}.")
        spans = [slice(start, start + split_size) for start in range(0, full_batch_size, split_size)]
        return [self._mapped(lambda tensor, span=span: tensor[span]) for span in spans]  # type: ignore[misc]

    @classmethod
    def from_batch_splits(cls, splits: Sequence[Self], *_: object) -> Self:
        def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor | None:
            return torch.cat(list(parts)) if is_state(parts[0]) else None

        layers = zip(*splits, strict=True)
        return cls.from_legacy_cache([map(joined, zip(*pairs, strict=True)) for pairs in layers])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._map(lambda tensor: tensor[indices])

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._map(lambda tensor: tensor.index_select(0, beam_idx.to(tensor.device)))
