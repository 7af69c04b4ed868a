"""A long past, made from a short cache, so that a far length is reached without a prefill.

Both sides get the same past, so it need not be one that any text would give. It has to make one wrong key among
thousands visible, and must not make rounding so. Keys are exact copies, so no entry gets more attention than one part
in the number of its copies within view. Its value can therefore be that many times larger, and add no more to
attention's output than one ordinary value does. The oldest entries, which a window drops first, are made that large.
The others get noise that grows with the root of their copies, so that no two stretches of the past are alike, and
their sum moves by a tenth.

The copies of the first token stay as they are. Trained models park their spare attention there, and without it they
amplify rounding tenfold or more.
"""

from __future__ import annotations

import torch

from exportkit.cache.walk import State
from exportkit.contract.state import KEY, VALUE, Grouped, Slot, groups_in, state_key
from exportkit.runtime.runner import Tensor

PERIOD = 8  # tokens in the short cache
_NOISE = 0.1
_LARGEST_VALUE = 3e4  # fp16 must hold it


def _gains(places: Tensor, period: int, amplify: bool, generator: torch.Generator) -> Tensor:
    """[length, 1]: the factor on each value, oldest first."""
    copies = torch.arange(len(places), 0, -1).div(period).ceil() if amplify else torch.ones(len(places))
    gains = 1 + _NOISE * copies.sqrt() * torch.randn(len(places), generator=generator)
    gains[:PERIOD] = copies[:PERIOD]
    return gains.masked_fill(places == 0, 1)[:, None]


def _made_unequal(entries: Tensor, generator: torch.Generator) -> Tensor:
    """In place. An indexer's top-k is undefined among equals."""
    return entries.mul_(1 + torch.randn(entries.shape, generator=generator))


def tiled(short: State, slots: tuple[Slot, ...], length: int, amplify: bool) -> State:
    """The state after `length` tokens, the same on every call. States of a fixed size stay as they are."""
    generator, state = torch.Generator().manual_seed(0), {}
    for slot in slots:
        held, axis = short[slot.key], slot.layout.sequence_axis
        if isinstance(slot.layout, Grouped):
            tensor = held[:, torch.arange(groups_in(length, slot.group)) % held.shape[1]]
            state[slot.key] = _made_unequal(tensor, generator)
            continue
        if axis is None:
            state[slot.key] = held.clone()
            continue
        period = held.shape[axis]  # a sliding layer may hold fewer
        places = torch.arange(1, length + 1) % period  # the first token comes last, away from a window's edge
        tensor = state[slot.key] = held.index_select(axis, places)
        if slot.role is VALUE and held.numel():
            # Latent attention keeps a part of its keys under this name, which shows in its other width.
            is_value = short[state_key(slot.layer, KEY.name)].shape == held.shape
            most = max(_LARGEST_VALUE / float(held.abs().max().clamp(min=1)), 1)
            tensor *= _gains(places, period, amplify and is_value, generator).clamp(-most, most)
        elif slot.role is not KEY and tensor.is_floating_point():
            _made_unequal(tensor, generator)
    return state
