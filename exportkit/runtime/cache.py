"""The cache of a loaded export. It keeps onnxruntime's buffers, and converts to and from eager caches."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from transformers import cache_utils

from exportkit import compat
from exportkit.cache.layout import COUNTERS, State, leaves, state_of, with_history
from exportkit.cache.traceable import TraceableCache
from exportkit.errors import InputError
from exportkit.runtime.binding import Binding
from exportkit.runtime.onnx import OnnxRunner
from exportkit.runtime.runner import Feed, Memory, Output, Runner, Tensor, empty_state
from exportkit.spec import DecoderSpec

_HEADROOM = 256  # tokens


class ExportedCache(cache_utils.Cache):
    """Grows in place as the model runs, as transformers' caches do. `copy.deepcopy` gives an independent one."""

    is_compileable = False

    def __init__(self, spec: DecoderSpec, config: Any) -> None:
        super().__init__(**({"layers": []} if compat.CACHE_HAS_LAYERS else {}))
        self._spec, self._config = spec, config
        self._hold({}, 0)

    def _hold(self, buffers: State, length: int) -> None:
        self._buffers_by_slot, self._length = buffers, length
        self._binding: Binding | None = None

    @classmethod
    def converted(cls, given: Any, spec: DecoderSpec, config: Any) -> ExportedCache:
        """`given` if it is one of ours, else a copy of an eager cache or of legacy tuples."""
        if not isinstance(given, cache_utils.Cache | tuple | list) and not hasattr(given, "get_seq_length"):
            raise InputError(f"A cache must be a transformers Cache or (key, value) pairs, not {type(given).__name__}.")
        if isinstance(given, cls) and given._spec.slots == spec.slots:
            return given
        made, state = cls(spec, config), given.state if isinstance(given, cls) else state_of(given)
        if not state and not any(isinstance(leaf, Tensor) and leaf.ndim and leaf.numel() for _, leaf in leaves(given)):
            return made
        counts = [int(leaf) for path, leaf in leaves(given) if path[-1] in COUNTERS and path[-1] != "_seen_tokens"]
        sizes = [state[slot.key].shape[-2] for slot in spec.slots if slot.name == "key" and slot.key in state]
        length, batch = max([*counts, *sizes], default=0), max(map(len, state.values()), default=1)
        buffers = {}
        for slot in spec.slots:
            tensor = state.pop(slot.key, None)
            if tensor is not None and slot.axis and counts and tensor.ndim == len(slot.shape) + 1:
                tensor = with_history(tensor, slot.axis, length)
            if tensor is None or tensor.shape != slot.sized(batch, length):
                found = "is missing" if tensor is None else f"has shape {list(tensor.shape)}"
                raise InputError(
                    f"The cache's {slot.name} in layer {slot.layer} {found}, and this model needs "
                    f"{list(slot.sized(batch, length))}. Pass a cache that this same model filled."
                )
            buffers[slot.key] = tensor.detach().to("cpu", getattr(torch, slot.dtype), copy=True)
        if state:
            raise InputError(f"The cache holds {next(iter(state))}, which this model lacks. Pass one that it filled.")
        made._hold(buffers, length)
        return made

    @property
    def state(self) -> State:
        """The filled part of each tensor, by `layer.name`."""
        held = self._buffers_by_slot
        return {
            slot.key: held[slot.key].narrow(slot.axis, 0, self._length) if slot.axis else held[slot.key]
            for slot in (self._spec.slots if held else ())
        }

    @property
    def rows(self) -> int | None:
        return next((len(buffer) for buffer in self._buffers_by_slot.values()), None)

    @property
    def is_croppable(self) -> bool:
        return self._spec.is_plain

    def advance(self, runner: Runner, feed: Feed, shared: bool, goal: int) -> Output:
        """Run one step, and keep its state. `goal` is the length that the steps of this call will reach."""
        total = feed.mask.shape[1]
        if not (shared and isinstance(runner, OnnxRunner)) or runner.needs_rows_apart(feed):
            output = runner.run(feed, Memory(self.state) if self._length else None)
            self._hold(output.memory.state, total)
            return output
        if self._binding is None or self._binding.runner is not runner or self._binding.capacity < total:
            self._grow(len(feed.tokens), goal + max(_HEADROOM, goal // 4))
            self._binding = Binding(runner, self._buffers_by_slot)
        output = self._binding.run(feed)
        self._length = total
        return output

    def _grow(self, batch: int, capacity: int) -> None:
        """Move to longer buffers. They lie in one block, which the system zeroes lazily and in large pages."""
        state = self.state or empty_state(self._spec.slots, batch)
        growing = [slot for slot in self._spec.slots if slot.axis]
        sizes = [math.prod(slot.sized(batch, capacity)) * np.dtype(slot.dtype).itemsize for slot in growing]
        block = torch.from_numpy(np.zeros(sum(sizes), np.uint8))
        for slot, part in zip(growing, block.split(sizes), strict=True):
            buffer = part.view(state[slot.key].dtype).view(slot.sized(batch, capacity))
            buffer.narrow(slot.axis or 0, 0, self._length).copy_(state[slot.key])
            state[slot.key] = buffer
        self._hold(state, self._length)

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        self._hold({key: change(tensor) for key, tensor in self.state.items()}, self._length)

    def __deepcopy__(self, memo: dict[int, Any]) -> ExportedCache:
        twin = ExportedCache(self._spec, self._config)
        twin._hold({key: tensor.clone() for key, tensor in self.state.items()}, self._length)
        return twin

    def __len__(self) -> int:
        return max(slot.layer for slot in self._spec.slots) + 1 if self._length else 0

    def __getitem__(self, layer: int) -> tuple[Tensor, ...]:
        return self.to_legacy_cache()[layer]

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        return iter(self.to_legacy_cache())

    def __repr__(self) -> str:
        return f"ExportedCache(rows={self.rows}, length={self._length})"

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        return self._length

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError("An eager model can't write to an export's cache. Pass it `cache.to_eager()`.")

    def reset(self) -> None:
        self._hold({}, 0)

    def crop(self, max_length: int) -> None:
        """Keep the first `max_length` tokens, or drop the last ones if it is negative. Zero changes nothing."""
        length = len(range(self._length)[: int(max_length) or None])
        if length != self._length and not self.is_croppable:
            raise InputError(
                "A recurrent state can't be rewound, so this cache can't be cropped. Keep a deepcopy instead."
            )
        self._length = length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if len(beam_idx) != self.rows or self._binding is None:
            return self._map(lambda tensor: tensor[beam_idx])
        for tensor in self.state.values():  # in place, which keeps the binding
            tensor.copy_(tensor[beam_idx])

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map(lambda tensor: tensor[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def to_legacy_cache(self) -> tuple[tuple[Tensor, ...], ...]:
        """Copies of each layer's tensors: (key, value) for attention."""
        state = self.state
        layers = ([slot for slot in self._spec.slots if slot.layer == layer] for layer in range(len(self)))
        return tuple(tuple(state[slot.key].clone() for slot in slots) for slots in layers)

    def to_eager(self, dtype: torch.dtype = torch.float32) -> Any:
        """A transformers DynamicCache with a copy of the contents."""
        return self._filling(compat.new_cache(self._config), dtype)

    def write_back(self, given: Any) -> None:
        """Callers expect the cache that they pass to grow, as it does with an eager model. Tuples never do."""
        dtype = next((each.dtype for each in state_of(given).values()), torch.float32)
        if type(given) is cache_utils.DynamicCache or (type(given) is TraceableCache and self._spec.is_plain):
            empty = TraceableCache() if isinstance(given, TraceableCache) else compat.new_cache(self._config)
            given.__dict__ |= vars(self._filling(empty, dtype))
        elif not isinstance(given, tuple | list):
            warnings.warn(f"This {type(given).__name__} was not extended. Go on with the returned cache.", stacklevel=2)

    def _filling(self, cache: Any, dtype: torch.dtype) -> Any:
        state = {key: tensor.to(dtype, copy=True) for key, tensor in self.state.items()}
        for slot in self._spec.slots if state else ():
            name, _, index = slot.name.partition("_state")
            if slot.name == "key":
                cache.update(state[slot.key], state[f"{slot.layer}.value"], slot.layer)
            elif name in ("conv", "recurrent"):
                getattr(cache, f"update_{name}_state")(state[slot.key], slot.layer, int(index.lstrip("_") or 0))
                cache.layers[slot.layer].cumulative_length_linear.fill_(self._length)
            elif name == "compressed":
                cache.layers[slot.layer].compressed_states[index.lstrip("_")] = state[slot.key]
        return cache
