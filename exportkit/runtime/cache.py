"""The cache of a loaded export. It keeps onnxruntime's buffers, and converts to and from eager caches.

Ctrl-C may strike between any two instructions, so the tensors and their length are one immutable value, replaced in
one assignment. A step writes only beyond that length, and makes new fixed-size states: until the assignment, the old
contents stay whole. That also lets a failed call put back the contents that it began with. Only a crop and a reorder
lead to writes inside the length, and during a call they first move off the buffers that it began with. So does a
step that drops a window's oldest entries, which always gets a copy of those buffers.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import NoReturn

import numpy as np
import torch
import transformers
from transformers import cache_utils

from exportkit.cache.conversion import Contents, copied, read_cache, write_cache
from exportkit.cache.traceable import TraceableCache
from exportkit.cache.walk import State, in_model_order, rebuilt, state_of, with_history
from exportkit.compat.transformers import CACHE_HAS_LAYERS, IS_V5, new_cache
from exportkit.contract.spec import DecoderSpec
from exportkit.contract.state import (
    COMPRESSED,
    COMPRESSION_TAIL,
    CROSS_KEY,
    CROSS_VALUE,
    KEY,
    UNKNOWN,
    VALUE,
    Role,
    Window,
    state_key,
)
from exportkit.errors import InputError
from exportkit.runtime.binding import Binding
from exportkit.runtime.buffers import room_for
from exportkit.runtime.held import HeldState
from exportkit.runtime.onnx import OnnxRunner
from exportkit.runtime.packed import require_entries
from exportkit.runtime.runner import Feed, Memory, Output, Runner, Tensor, empty_state
from exportkit.system.spill import spilled


class ExportedCache(cache_utils.Cache):
    """Grows in place as the model runs, as transformers' caches do. `copy.deepcopy` gives an independent one."""

    is_compileable = False

    def __init__(self, spec: DecoderSpec, config: transformers.PretrainedConfig) -> None:
        super().__init__(**({"layers": []} if CACHE_HAS_LAYERS else {}))
        self._spec, self._config = spec, config
        self._before_call: Contents | None = None
        self.reset()

    def _hold(self, contents: Contents) -> None:
        self._binding: Binding | None = None
        self._held: Contents | None = contents  # None while its rows are being moved

    @property
    def _contents(self) -> Contents:
        if self._held is None:
            raise InputError("This cache was interrupted while its rows were being reordered. Fill a new one.")
        return self._held

    @classmethod
    def converted(
        cls, given: transformers.Cache, spec: DecoderSpec, config: transformers.PretrainedConfig
    ) -> ExportedCache:
        """`given` if it is one of ours, else a copy of an eager cache or of legacy tuples."""
        if isinstance(given, cls) and given._spec.slots == spec.slots:
            return given
        made = cls(spec, config)
        if not isinstance(given, cls):
            made._hold(read_cache(given, spec.slots))
        elif given.rows:
            made._hold(copied(given._with_history(), spec.slots))
        return made

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block raises, the cache is as it was before."""
        before, outer = self._contents, self._before_call
        try:
            self._before_call = outer or before
            yield
        except GeneratorExit:  # Ctrl-C struck inside `with` itself, and the cache may have been used since
            raise
        except BaseException:
            self._hold(before)
            raise
        finally:
            self._before_call = outer

    @property
    def state(self) -> State:
        """The filled part of each tensor, by `layer.name`."""
        held, length = self._contents.tensors, self._contents.length
        return {slot.key: slot.layout.filled(held[slot.key], length) for slot in self._spec.slots} if held else {}

    def _filled(self, change: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Contents:
        tensors, stored = {key: change(tensor) for key, tensor in self.state.items()}, self._contents.stored
        stored, offsets = (None if each is None else change(each) for each in (stored, self.position_offsets))
        return replace(self._contents, tensors=tensors, stored=stored, offsets=offsets)

    def _with_history(self) -> Contents:
        """With an entry for each token, as other caches count them: zeros where a window has dropped one."""
        contents = self._filled()
        tensors, floor = dict(contents.tensors), contents.floor
        for slot in self._spec.bounded if tensors else ():
            if isinstance(slot.layout, Window) and (dropped := slot.layout.dropped(contents.length)):
                tensors[slot.key] = with_history(tensors[slot.key], slot.layout.sequence_axis or 0, contents.length)
                floor = max(floor, dropped + slot.layout.window)
        return replace(contents, tensors=tensors, floor=floor)

    def _sliding_between(self, shorter: int, longer: int) -> list[str]:
        """The states whose windows drop entries on the way from one length to the other."""
        layouts = ((slot.key, slot.layout) for slot in self._spec.bounded)
        return [
            key for key, each in layouts if isinstance(each, Window) and each.dropped(shorter) < each.dropped(longer)
        ]

    @property
    def position_offsets(self) -> Tensor | None:
        """See `runtime.positions`. A step forgets them, until they are set again."""
        offsets = self._contents.offsets
        return None if offsets is None else offsets[:, : self._contents.length]

    @position_offsets.setter
    def position_offsets(self, offsets: Tensor | None) -> None:
        self._held = replace(self._contents, offsets=offsets)

    @property
    def rows(self) -> int | None:
        held = self._contents.tensors
        return held.rows if isinstance(held, HeldState) else next((len(buffer) for buffer in held.values()), None)

    def _past(self) -> Memory | None:
        """A runner gets its own form of the state back, unless that was cropped."""
        held, length = self._contents.tensors, self._contents.length
        if not length:
            return None
        return Memory(held if isinstance(held, HeldState) and held.length == length else self.state)

    @property
    def is_croppable(self) -> bool:
        return self._holds_only_entries and not self._spec.windows

    @property
    def _holds_only_entries(self) -> bool:
        """Compressed keys are packed without the padding, so their layout alone does not allow it."""
        others = set(self._spec.slots) - set(self._spec.read_only)
        return all(slot.layout.can_crop and slot.role.is_attention for slot in others)

    def require_context(self, length: int) -> None:
        """Cross-attention's states stay those of the encoder's result that the first step was given."""
        for slot in self._spec.read_only[:1] if self.rows else ():
            if (held := self._contents.tensors[slot.key].shape[slot.shape.index(None) + 1]) != length:
                raise InputError(
                    f"This cache was filled from another input, encoded to {held} positions and not {length}. "
                    "Start a new cache for each input."
                )

    def _as_layers(self, key: Role, value: Role) -> SimpleNamespace:
        state, layers = self.state, range(len(self))
        pairs = ((state[state_key(layer, key.name)], state[state_key(layer, value.name)]) for layer in layers)
        return SimpleNamespace(layers=[SimpleNamespace(keys=keys, values=values) for keys, values in pairs])

    @property
    def self_attention_cache(self) -> SimpleNamespace:
        """Views, where Whisper's generate() looks for them."""
        return self._as_layers(KEY, VALUE)

    @property
    def cross_attention_cache(self) -> SimpleNamespace:
        return self._as_layers(CROSS_KEY, CROSS_VALUE)

    def can_keep(self, length: int) -> bool:
        """Whether the cache can be cropped to its first `length` tokens."""
        now = self._contents.length
        return length == now or (
            self._holds_only_entries and length >= self._contents.floor and not self._sliding_between(length, now)
        )

    def advance(self, runner: Runner, feed: Feed, shared: bool, goal: int) -> Output:
        """Run one step, and keep its state. `goal` is the length that the steps of this call will reach."""
        total, floor = feed.mask.shape[1], self._contents.floor
        require_entries(feed, self._contents.stored)
        packs = isinstance(runner, OnnxRunner) and runner.packs_rows and not feed.mask.all()
        if packs or not (shared and isinstance(runner, OnnxRunner) and runner.is_cpu) or runner.needs_rows_apart(feed):
            output = runner.run(feed, self._past())
            self._hold(Contents(output.memory.state, total, floor, feed.mask if packs else None))
            return output
        if self._binding is None or self._binding.runner is not runner or self._binding.capacity < total:
            self._grow(len(feed.tokens), room_for(goal))
            self._binding = Binding(runner, self._contents.tensors)
        elif sliding := self._sliding_between(feed.past, total):
            held = self._contents.tensors
            self._hold(replace(self._contents, tensors={**held, **{key: held[key].clone() for key in sliding}}))
            self._binding = Binding(runner, self._contents.tensors)
        output = self._binding.run(feed, self._contents.tensors)
        self._held = Contents(output.memory.state, total, floor)
        return output

    def _grow(self, batch: int, capacity: int) -> None:
        """Move to longer buffers. They lie in one block, which the system zeroes lazily and in large pages."""
        state = self.state or empty_state(self._spec.slots, batch)
        growing, length = self._spec.growing, self._contents.length
        sizes = [math.prod(slot.layout.sized(batch, capacity)) * np.dtype(slot.dtype).itemsize for slot in growing]
        block = spilled(torch.from_numpy(np.zeros(sum(sizes), np.uint8)))
        for slot, part in zip(growing, block.split(sizes), strict=True):
            buffer = part.view(state[slot.key].dtype).view(slot.layout.sized(batch, capacity))
            slot.layout.filled(buffer, length).copy_(slot.layout.filled(state[slot.key], length))
            state[slot.key] = buffer
        self._hold(replace(self._contents, tensors=state))

    def _shares_with_call_start(self) -> bool:
        before = self._before_call.tensors if self._before_call else {}
        return any(tensor is before.get(key) for key, tensor in self._contents.tensors.items())

    def __reduce__(self) -> tuple[object, ...]:
        """Behind pickle, `torch.save` and `copy.copy`: the filled part, without onnxruntime's binding."""
        return ExportedCache, (self._spec, self._config), self._filled(torch.clone)

    def __setstate__(self, contents: Contents) -> None:
        self._hold(contents)

    def __deepcopy__(self, memo: dict[int, object]) -> ExportedCache:
        return copy.copy(self)

    def __len__(self) -> int:
        return max(slot.layer for slot in self._spec.slots) + 1 if self._contents.length else 0

    def __getitem__(self, layer: int) -> tuple[Tensor, ...]:
        return self.to_legacy_cache()[layer]

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        return iter(self.to_legacy_cache())

    def __repr__(self) -> str:
        return f"ExportedCache(rows={self.rows}, length={self._contents.length})"

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        return self._contents.length

    def update(self, *args: object, **kwargs: object) -> NoReturn:
        raise InputError("An eager model can't write to an export's cache. Pass it `cache.to_eager()`.")

    def reset(self) -> None:
        self._hold(Contents({}))

    def crop(self, max_length: int) -> None:
        """Keep the first `max_length` tokens, or drop the last ones if it is negative. Zero changes nothing."""
        kept = range(self._contents.length)[: int(max_length) or None]
        length = len(kept)
        if not self.can_keep(length):
            cause = "A recurrent state can't be rewound"
            if self._holds_only_entries and self._sliding_between(length, self._contents.length):
                cause = "With --cache window, sliding layers drop their oldest tokens"
            elif self._holds_only_entries:
                cause = (
                    f"The eager cache that this one came from had only a window of its {self._contents.floor} tokens"
                )
            raise InputError(f"{cause}, so this cache can't be cropped to {length}. Keep a deepcopy instead.")
        if self._binding and self._before_call and length < self._before_call.length and self._shares_with_call_start():
            self._binding = None
        self._held = replace(self._contents, length=length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if len(beam_idx) != self.rows or self._binding is None or self._shares_with_call_start():
            return self.batch_select_indices(beam_idx)
        contents, state = self._contents, self.state
        rows = torch.arange(len(beam_idx))[beam_idx]  # raises on a bad index before anything has moved
        self._held = None
        with torch.inference_mode():  # only there may a tensor that was made there be changed
            for tensor in state.values():  # in place, which keeps the binding
                tensor.copy_(tensor[rows])
        self._held = contents if contents.offsets is None else replace(contents, offsets=contents.offsets[rows])

    def batch_select_indices(self, indices: Tensor) -> None:
        self._hold(self._filled(lambda tensor: tensor[indices]))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._hold(self._filled(lambda tensor: tensor.repeat_interleave(repeats, dim=0)))

    def to_legacy_cache(self) -> tuple[tuple[Tensor, ...], ...]:
        """Copies of each layer's tensors: (key, value) for attention."""
        state = self._with_history().tensors
        layers = ([slot for slot in self._spec.slots if slot.layer == layer] for layer in range(len(self)))
        return tuple(tuple(in_model_order(state[slot.key], slot).clone() for slot in slots) for slots in layers)

    def to_eager(self, dtype: torch.dtype = torch.float32) -> transformers.Cache:
        """A transformers DynamicCache with a copy of the contents."""
        if any(slot.order for slot in self._spec.slots):
            raise InputError("This model's own code keeps its cache in another form. Pass it `to_legacy_cache()`.")
        if self._spec.read_only:
            layers = [tuple(each.to(dtype) for each in layer) for layer in self.to_legacy_cache()]
            return cache_utils.EncoderDecoderCache(layers)
        return self._filling(new_cache(self._config), dtype)

    def write_back(self, given: transformers.Cache) -> None:
        """Callers expect the cache that they pass to grow, as it does with an eager model. Tuples never do."""
        dtype = next((each.dtype for each in state_of(given).values() if each.is_floating_point()), torch.float32)
        if self._spec.read_only and isinstance(given, cache_utils.EncoderDecoderCache):
            given.__dict__ |= vars(self.to_eager(dtype))
        elif not self._spec.read_only and (empty := self._empty_like(given)) is not None:
            given.__dict__ |= vars(self._filling(empty, dtype))
        elif not isinstance(given, tuple | list):
            warnings.warn(f"This {type(given).__name__} was not extended. Go on with the returned cache.", stacklevel=2)

    def _empty_like(self, given: transformers.Cache) -> transformers.Cache | None:
        """An empty cache of the same kind, if that can hold the contents."""
        if type(given) is cache_utils.DynamicCache:
            return new_cache(self._config)
        roles = {slot.role for slot in self._spec.slots}
        if type(given) is TraceableCache and (self._spec.is_plain or (IS_V5 and UNKNOWN not in roles)):
            empty = TraceableCache()
            for slot in self._spec.slots:
                if slot.role in (COMPRESSED, COMPRESSION_TAIL):
                    empty.get_compression_tail(slot.layer)  # which gives the layer its kind
            return empty
        if type(given) is cache_utils.StaticCache and IS_V5:
            sizes = [
                each.max_cache_len for each in given.layers if hasattr(each, "max_cache_len") and not each.is_sliding
            ]
            same_rows = all(len(tensor) == self.rows for tensor in state_of(given).values())
            if same_rows and all(size >= self._contents.length for size in sizes):
                empty = rebuilt(given, lambda _, leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf)
                empty.reset()
                return empty
        return None

    def _filling(self, cache: cache_utils.Cache, dtype: torch.dtype) -> cache_utils.Cache:
        state = {
            key: tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
            for key, tensor in self._with_history().tensors.items()
        }
        if state:
            write_cache(cache, self._spec.slots, state, self._contents.length)
        return cache


def given_cache(arguments: dict[str, object]) -> transformers.Cache | None:
    """Take the cache out of keyword arguments, under either name."""
    given = [each for name in ("cache", "past_key_values") if (each := arguments.pop(name, None)) is not None]
    if len(given) == 2 and given[0] is not given[1]:
        raise InputError("`cache` and `past_key_values` name the same argument. Pass one of them.")
    return given[0] if given else None


@contextmanager
def holding(given: object, spec: DecoderSpec, config: transformers.PretrainedConfig) -> Iterator[ExportedCache]:
    """The cache to run on. If the caller gave an eager one, that gets the new contents afterwards."""
    cache = ExportedCache(spec, config) if given is None else ExportedCache.converted(given, spec, config)
    with cache.all_or_nothing():
        yield cache
    if given is not None and given is not cache:
        cache.write_back(given)


def line_up(cache: ExportedCache, prompt: int, mask: Tensor | None) -> range:
    """Where a prompt lies in the sequence. It holds the cached tokens too, unless the mask covers them besides."""
    past, total = cache.get_seq_length(), prompt if mask is None else mask.shape[1]
    if total not in (prompt, past + prompt):
        fits = f"{prompt}, or {past + prompt} if the prompt follows the {past} cached tokens" if past else prompt
        raise InputError(f"attention_mask has length {total}, and the prompt has {prompt}. It needs length {fits}.")
    if total < past:
        raise InputError(
            f"The cache holds {past} tokens, and the prompt has only {total}. Pass the whole prompt, cached part "
            f"included, or an attention_mask of length {past + prompt}."
        )
    if total == past:  # the last token's logits are not in the cache
        if past > 1 and cache.can_keep(past - 1):
            cache.crop(-1)
        else:
            cache.reset()
    return range(total - prompt, total)
