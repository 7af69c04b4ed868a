"""The real steps that show which way a model's own code branches on values, and up to which position."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from contextlib import suppress

import torch

from exportkit.errors import ExportError
from exportkit.tasks.flat import FlatDecoder
from exportkit.tasks.standin import StandInWeights
from exportkit.tracing.values import Branching, Kind, NeverSkipping, Reading, Reads

Tensor = torch.Tensor

_SIZES = ((2, 3, 5), (3, 9, 12), (2, 1, 4))  # batch, new and past
_FARTHEST = 2**24  # position


def _as_step(inputs: tuple[Tensor, ...], padding: int | None, tokens: int) -> tuple[Tensor, ...]:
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


def _steps(flat: FlatDecoder, tokens: int) -> Iterator[tuple[Kind, tuple[Tensor, ...]]]:
    for (batch, new, past), has_past, padding in itertools.product(_SIZES, (True, False), (0, -1, None)):
        inputs = flat.example_inputs(batch, new, past * has_past)
        yield Kind(padding is not None, has_past), _as_step(inputs, padding, tokens)


def take_samples(flat: FlatDecoder, tokens: int, branching: Branching) -> None:
    for kind, inputs in _steps(flat, tokens):
        _read(flat, inputs, branching.samples[kind])


def require_idle_skips(flat: FlatDecoder, tokens: int, branching: Branching) -> None:
    """Refuse a skip whose work, done on no rows, is not the same as skipping it."""
    for _, inputs in _steps(flat, tokens) if branching.skips else ():
        with torch.no_grad(), StandInWeights():
            skipping = flat(*inputs)[0]
            with suppress(RuntimeError, IndexError), NeverSkipping(branching.skips):
                if torch.allclose(flat(*inputs)[0], skipping, atol=1e-5, equal_nan=True):
                    continue
        places = " or ".join(sorted(set(map(str, branching.skips.values()))))
        raise ExportError(
            f"The model skips work at {places} that would change its result. This line depends on a tensor's "
            "values. Rewrite it with tensor operations, such as torch.where."
        )


def admitted_positions(flat: FlatDecoder, tokens: int, branching: Branching) -> int | None:
    """How many positions there are before an asserted branch goes the other way, if one does."""
    ids, mask, positions, *states = _as_step(flat.example_inputs(), 0, tokens)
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
