"""Play a scenario on one of our own folders as `load` runs it: in chunks, on the cache that `load` keeps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch

from exportkit.cache.walk import State, in_model_order
from exportkit.contract.guards import ASSERTION, needs_room
from exportkit.contract.manifest import Manifest
from exportkit.contract.spec import DecoderSpec
from exportkit.parity.scenarios import Scenario
from exportkit.runtime.bounded import BoundedState, in_buffers
from exportkit.runtime.cache import ExportedCache
from exportkit.runtime.chunk_size import CHUNK
from exportkit.runtime.chunks import run_in_chunks
from exportkit.runtime.onnx import OnnxRunner
from exportkit.runtime.runner import Feed, Memory, Output, Runner, Tensor, empty_state

_JUNK = (math.nan, math.inf, -math.inf, 6e4, -3.0)


class _TightCache(ExportedCache):
    """Its buffers have room for one token after the current call, so that a few steps fill and outgrow them."""

    batch = total = 0  # of the current call

    def _grow(self, batch: int, capacity: int) -> None:
        super()._grow(batch, self.total + 1)


class _LitteredCache(_TightCache):
    """Whenever the graph gets new buffers, their unused slots hold NaN, infinities and large numbers."""

    def _litter(self, buffers: Mapping[str, Tensor]) -> None:
        for slot in self._spec.bounded:
            buffer = buffers[slot.key]
            entries = slot.layout.filled(buffer, self.get_seq_length()).clone()
            buffer.copy_(torch.tensor(_JUNK)[torch.arange(buffer.numel()) % len(_JUNK)].view_as(buffer))
            slot.layout.filled(buffer, self.get_seq_length()).copy_(entries)

    def _grow(self, batch: int, capacity: int) -> None:
        super()._grow(batch, capacity)
        self._litter(self._contents.tensors)

    def _past(self) -> Memory:
        slots, length = self._spec.slots, self.get_seq_length()
        self._litter(buffers := in_buffers(self.state or empty_state(slots, self.batch), slots, length))
        return Memory(BoundedState(slots, buffers, self.batch, length))


def _require_overflow_refused(runner: Runner, last: Feed, past: Memory) -> None:
    """One more token, given to the graph itself: `load` would refuse it before that."""
    feed = Feed.of(last.tokens[:, -1:], torch.nn.functional.pad(last.mask, (0, 1), value=1))
    try:
        logits = runner.run(feed, past).logits
        if isinstance(runner, OnnxRunner) and not runner.is_cpu and logits.isnan().all():  # a GPU's kernel can't raise
            return
    except Exception as error:
        if needs_room(error):
            return
        raise
    raise OverflowError(f"the graph took token {feed.mask.shape[1]} into a full cache, and it must raise")


def _holding(state: State, length: int, spec: DecoderSpec) -> ExportedCache:
    """Converted from a plain list of layers, as a caller's cache would be."""
    layers: list[dict[str, object]] = [
        {"cumulative_length": length} for _ in range(max(slot.layer for slot in spec.slots) + 1)
    ]
    for slot in spec.slots:
        layers[slot.layer][slot.name] = in_model_order(state[slot.key], slot)
    return ExportedCache.converted(layers, spec, None)


def play_as_loaded(runner: Runner, manifest: Manifest, scenario: Scenario, past: State | None) -> Iterator[Output]:
    """Each step's output. Its state is a view of the cache, which the next step may overwrite."""
    if past is None:
        kind = _LitteredCache if scenario.junk else _TightCache if scenario.chunk else ExportedCache
        cache = kind(manifest.spec, None)
    else:
        cache = _holding(past, scenario.steps[0].feed.past, manifest.spec)
    del past  # it is large, and the cache has a copy
    for step in scenario.steps:
        if step.order is not None:
            cache.reorder_cache(step.order)
        if isinstance(cache, _TightCache):
            cache.batch, cache.total = step.feed.mask.shape
        logits, hidden = run_in_chunks(
            runner, manifest, step.feed, cache, manifest.graph.shares_buffer, 0, scenario.chunk or CHUNK
        )
        spec = manifest.spec
        memory = Memory(BoundedState(spec.slots, cache.state, *step.feed.mask.shape) if spec.bounded else cache.state)
        if scenario.overflows and step is scenario.steps[-1]:
            _require_overflow_refused(runner, step.feed, Memory(cache.state))
        yield Output(logits, memory, hidden)


def is_refused(outputs: Iterator[Output]) -> bool:
    """Whether the next step ends in one of the graph's assertions, which raise on the CPU and give NaN on CUDA."""
    try:
        return bool(next(outputs).logits.isnan().any())
    except Exception as error:
        if ASSERTION not in str(error):
            raise
        return True
