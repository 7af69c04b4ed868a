"""The real steps that show which way a model's own code branches on values, and up to which position."""

from __future__ import annotations

import bisect
from contextlib import suppress

import torch

from exportkit.tasks.flat import FlatDecoder
from exportkit.tasks.standin import StandInWeights
from exportkit.tracing.values import Branching, Kind, Reading, Reads

Tensor = torch.Tensor

_SIZES = ((2, 3, 5), (3, 9, 12), (2, 1, 4))  # batch, new and past
_FARTHEST = 2**24  # position


def as_step(inputs: tuple[Tensor, ...], padding: int | None, tokens: int) -> tuple[Tensor, ...]:
    """Flat inputs with varied tokens, and with the first row padded in one column."""
    ids, mask, _, *states = inputs
    mask = mask.clone()
    if padding is not None:
        mask[0, padding] = 0
    varied = torch.randint(tokens, ids.shape, generator=torch.Generator().manual_seed(mask.numel() + (padding or 0)))
    return varied, mask, (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :].contiguous(), *states


def _read(flat: FlatDecoder, inputs: tuple[Tensor, ...], reads: Reads) -> None:
    with torch.no_grad(), StandInWeights(), Reading(reads):
        flat(*inputs)


def take_samples(flat: FlatDecoder, tokens: int, branching: Branching) -> None:
    for batch, new, past in _SIZES:
        for has_past in (True, False):
            inputs = flat.example_inputs(batch, new, past * has_past)
            for padding in (0, -1, None):
                reads = branching.samples[Kind(padding is not None, has_past)]
                _read(flat, as_step(inputs, padding, tokens), reads)


def admitted_positions(flat: FlatDecoder, tokens: int, branching: Branching) -> int | None:
    """How many positions there are before an asserted branch goes the other way, if one does."""
    ids, mask, positions, *states = as_step(flat.example_inputs(), 0, tokens)
    reached = int(positions.max()) + 1

    def is_refused(count: int) -> bool:
        reads: Reads = {}
        with suppress(IndexError, RuntimeError):  # a table has ended, which the probe finds by itself
            _read(flat, (ids, mask, positions + (count - reached), *states), reads)
        return not branching.admits(reads)

    if not branching.asserted or not is_refused(_FARTHEST):
        return None
    counts = range(reached, _FARTHEST)
    return reached - 1 + bisect.bisect_left(counts, True, key=is_refused)
