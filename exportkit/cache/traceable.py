"""A DynamicCache that is no nn.Module, traces at any length, and has one API on every transformers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import torch
import transformers
from transformers import cache_utils

from exportkit.cache.layers import is_compressed, is_linear, is_plain, rewind, unshared, with_compression, with_states
from exportkit.cache.walk import is_state, leaves, rebuilt, with_history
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


def _copied(layer: Any) -> Any:
    """A layer of another cache as one of ours. That keeps its whole history, so a sliding one is padded."""
    made = _Layer()
    if is_linear(layer):
        made = with_states(unshared(layer), 1)
    elif is_compressed(layer):
        made = with_compression(unshared(layer))
    if is_state(getattr(layer, "keys", None)):
        length = int(layer.get_seq_length())  # a static layer has room for more
        made.keys, made.values = (with_history(each[:, :, :length], 2, length) for each in (layer.keys, layer.values))
        made.is_initialized = True
    return made


class TraceableCache(_Base):
    """Keys and values of shape [batch, heads, length, head_size], by layer. A skipped layer holds None.

    On transformers 5, any layer may hold convolution, recurrent or compressed states too.
    """

    _recording: dict[str, int] | None = None  # what `activate_past_recording` was given, for the layers yet to come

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
        return iter([(layer.keys, layer.values) for layer in self.layers])

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Copies leave the autograd graph, which deepcopy can't follow."""
        return rebuilt(self, lambda _, leaf: leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf)

    def _layer(self, layer_idx: int) -> Any:
        self.layers.extend([_Layer() for _ in range(len(self.layers), layer_idx + 1)])
        return self.layers[layer_idx]

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: object,
        **kwargs: object,
    ) -> Pair:
        """Append to a layer, and return all that it holds."""
        layer = self._layer(layer_idx)
        if key_states is not None:
            if is_state(layer.keys):
                key_states = torch.cat([layer.keys, key_states], dim=-2)
                value_states = torch.cat([layer.values, value_states], dim=-2)
            layer.keys, layer.values, layer.is_initialized = key_states, value_states, True
        return layer.keys, layer.values

    def _placed(self, layer: Any, layer_idx: int) -> Any:
        self.layers[layer_idx] = layer
        if self._recording is not None and not layer.record_past:
            layer.activate_past_recording(**self._recording)
        return layer

    def _linear_layer(self, layer_idx: int, state_idx: int) -> Any:
        return self._placed(with_states(self._layer(layer_idx), state_idx + 1), layer_idx)

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> torch.Tensor | None:
        return self._placed(with_compression(self._layer(layer_idx)), layer_idx).compression_tails.get(name)

    def update_compressed_states(
        self, states: torch.Tensor, layer_idx: int, *args: object, **kwargs: object
    ) -> torch.Tensor:
        self._placed(with_compression(self._layer(layer_idx)), layer_idx)
        return super().update_compressed_states(states, layer_idx, *args, **kwargs)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        layer = self._linear_layer(layer_idx, state_idx)
        return layer.conv_states[state_idx] if layer.has_previous_state[state_idx] else None

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        layer = self._linear_layer(layer_idx, state_idx)
        return layer.recurrent_states[state_idx] if layer.has_previous_state[state_idx] else None

    def update_conv_state(
        self, conv_states: torch.Tensor, layer_idx: int, state_idx: int = 0, **kwargs: object
    ) -> torch.Tensor:
        return self._linear_layer(layer_idx, state_idx).update_conv_state(conv_states, state_idx, **kwargs)

    def update_recurrent_state(
        self, recurrent_states: torch.Tensor, layer_idx: int, state_idx: int = 0, **kwargs: object
    ) -> torch.Tensor:
        return self._linear_layer(layer_idx, state_idx).update_recurrent_state(recurrent_states, state_idx, **kwargs)

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        layers = self.layers if layer_idx is None else self.layers[layer_idx : layer_idx + 1]
        flags = next((layer.has_previous_state for layer in reversed(layers) if is_linear(layer)), {0: False})
        return all(flags.values()) if state_idx is None else flags.get(state_idx, False)

    def activate_past_recording(self, **kwargs: int) -> None:
        """From now on, keep what `crop` needs to rewind convolution and recurrent states."""
        self._recording = kwargs
        super().activate_past_recording(**kwargs)

    def is_recording_past(self, layer_idx: int) -> bool:
        return self._recording is not None

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        index = layer_idx or 0
        if index >= len(self.layers):
            return 0
        if is_state(self.layers[index].keys):
            return self.layers[index].keys.shape[-2]
        return self._length() if is_linear(self.layers[index]) else 0

    def _length(self) -> int:
        """By the first layer that has keys. In a model without attention, by the first that counts its tokens."""
        for layer in self.layers:
            if is_state(layer.keys):
                return layer.keys.shape[-2]
        return next((int(layer.cumulative_length_linear) for layer in self.layers if is_linear(layer)), 0)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        """For a mask, transformers asks the first layer, which here may be one without keys."""
        asked = self.layers[layer_idx : layer_idx + 1] if layer_idx else self.layers
        return next((layer.keys.shape[-2] for layer in asked if is_state(layer.keys)), 0)

    def get_mask_sizes(self, query_length: torch.Tensor | int, layer_idx: int) -> tuple[int, int]:
        """transformers 4 gives the new tokens' positions in place of their number."""
        new = query_length.shape[0] if isinstance(query_length, torch.Tensor) and query_length.ndim else query_length
        return self.get_query_offset(layer_idx) + new, 0  # type: ignore[return-value]

    def get_usable_length(self, new_seq_length: int, layer_idx: int = 0) -> int:
        """All of the past is usable, since the cache has no maximum."""
        return self.get_seq_length(layer_idx)

    def get_max_cache_shape(self, layer_idx: int = 0) -> int | None:
        """No maximum, spelled as the installed transformers spells it."""
        return -1 if CACHE_HAS_LAYERS else None

    def to_legacy_cache(self) -> tuple[Pair, ...]:
        if not all(map(is_plain, self.layers)):
            raise InputError("(key, value) pairs have no place for this cache's other states. Keep the cache.")
        return tuple((layer.keys, layer.values) for layer in self.layers)

    @classmethod
    def from_legacy_cache(
        cls, past_key_values: Iterable[Any] | None = None, *, cache: transformers.Cache | None = None
    ) -> Self:
        """A cache with the contents of (key, value) pairs or of another cache, under either name."""
        made = cls()
        given: Any = cache if past_key_values is None else past_key_values
        if hasattr(given, "to_eager") and not given.is_croppable:  # a loaded hybrid's, whose tuples are not all pairs
            given = given.to_eager()
        if any(not is_plain(layer) or getattr(layer, "is_sliding", False) for layer in getattr(given, "layers", ())):
            made.layers.extend(map(_copied, given.layers))
            return made
        for layer_idx, (keys, values, *_) in enumerate(() if given is None else given):
            made.update(*((keys, values) if is_state(keys) else (None, None)), layer_idx)
        return made

    def _mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        made = rebuilt(self, lambda _, leaf: change(leaf) if is_state(leaf) else leaf)
        made.layers[:] = map(unshared, made.layers)
        return made

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.layers[:] = self._mapped(change).layers

    def crop(self, max_length: int) -> None:
        """Keep the first `max_length` tokens, or drop the last ones if it is negative.

        Zero does what it does in the installed transformers: nothing in 5, and empties the cache in 4.
        """
        length = self._length()
        dropped = length - len(range(length)[: int(max_length) or None])
        if dropped and any(is_linear(layer) and not layer.record_past for layer in self.layers):
            raise InputError(
                f"A recurrent state can't be rewound, so this cache can't be cropped to {length - dropped}. "
                "Keep a deepcopy instead."
            )
        for layer in self.layers:
            if is_linear(layer) and layer.record_past:
                rewind(layer, dropped)
            if is_compressed(layer):
                layer.crop(-dropped)
            elif is_state(layer.keys) and (max_length or not IS_V5):
                layer.keys, layer.values = layer.keys[..., :max_length, :], layer.values[..., :max_length, :]

    def batch_split(self, full_batch_size: int, split_size: int, *_: object) -> list[Self]:
        if split_size < 1:
            raise InputError(f"split_size must be at least 1, not {split_size}.")
        spans = [slice(start, start + split_size) for start in range(0, full_batch_size, split_size)]
        return [self._mapped(lambda tensor, span=span: tensor[span]) for span in spans]  # type: ignore[misc]

    @classmethod
    def from_batch_splits(cls, splits: Sequence[Self], *_: object) -> Self:
        parts = [dict(leaves(cls.from_legacy_cache(split))) for split in splits]
        if any(part.keys() != parts[0].keys() for part in parts):
            raise InputError("These caches have different layers. Join only the parts of one `batch_split`.")
        return rebuilt(
            cls.from_legacy_cache(splits[0] if splits else None),
            lambda path, leaf: torch.cat([part[path] for part in parts]) if is_state(leaf) else leaf,
        )

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._map(lambda tensor: tensor[indices])

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._map(lambda tensor: tensor.index_select(0, beam_idx.to(tensor.device)))
