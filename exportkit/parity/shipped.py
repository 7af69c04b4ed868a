"""Play a scenario on one of our own folders as `load` runs it: in chunks, on the cache that `load` keeps."""

from __future__ import annotations

from collections.abc import Iterator

from exportkit.cache.walk import State, in_model_order
from exportkit.contract.guards import ASSERTION
from exportkit.contract.manifest import Manifest
from exportkit.contract.spec import DecoderSpec
from exportkit.parity.scenarios import Scenario
from exportkit.runtime.cache import ExportedCache
from exportkit.runtime.chunks import CHUNK, run_in_chunks
from exportkit.runtime.runner import Memory, Output, Runner


class _TightCache(ExportedCache):
    """Its buffers have room for one token after the current call, so that a few steps fill and outgrow them."""

    total = 0

    def _grow(self, batch: int, capacity: int) -> None:
        super()._grow(batch, self.total + 1)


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
        cache = (_TightCache if scenario.chunk else ExportedCache)(manifest.spec, None)
    else:
        cache = _holding(past, scenario.steps[0].feed.past, manifest.spec)
    del past  # it is large, and the cache has a copy
    for step in scenario.steps:
        if step.order is not None:
            cache.reorder_cache(step.order)
        if isinstance(cache, _TightCache):
            cache.total = step.feed.mask.shape[1]
        logits, hidden = run_in_chunks(
            runner, manifest, step.feed, cache, manifest.graph.shares_buffer, 0, scenario.chunk or CHUNK
        )
        yield Output(logits, Memory(cache.state), hidden)


def is_refused(outputs: Iterator[Output]) -> bool:
    """Whether the next step ends in one of the graph's assertions, which raise on the CPU and give NaN on CUDA."""
    try:
        return bool(next(outputs).logits.isnan().any())
    except Exception as error:
        if ASSERTION not in str(error):
            raise
        return True
