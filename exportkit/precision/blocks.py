"""Round a matrix to blocks of 4 or 8 bits, in MatMulNBits' layout, and back."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.nn import functional

Tensor = torch.Tensor
BLOCK = 32
_LEAST_HALF = 2.0**-24


class Blocks(NamedTuple):
    """A weight is (code - zero) * scale."""

    codes: Tensor  # uint8 [..., blocks, block * bits / 8]
    scales: Tensor  # float [..., blocks]
    zeros: Tensor | None  # uint8 [..., blocks * bits / 8]; our 8-bit blocks are symmetric about 128


def padded(weights: Tensor) -> Tensor:
    """To whole blocks along the last axis."""
    missing = -weights.shape[-1] % BLOCK
    return functional.pad(weights, (0, missing)) if missing else weights


def packed(values: Tensor, bits: int) -> Tensor:
    """Along the last axis, from each byte's lowest bits on."""
    count = 8 // bits
    values = functional.pad(values, (0, -values.shape[-1] % count)).to(torch.uint8)
    result = values[..., ::count]
    for place in range(1, count):
        result = result | (values[..., place::count] << (place * bits))
    return result


def _from_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def restored(blocks: Blocks, width: int) -> Tensor:
    if blocks.zeros is None:
        centred = blocks.codes.float() - 128
    else:
        centred = (
            _from_nibbles(blocks.codes).float() - _from_nibbles(blocks.zeros)[..., : blocks.scales.shape[-1], None]
        )
    return (centred * blocks.scales[..., None]).flatten(-2)[..., :width]


def as_stored(scales: Tensor, half_scales: bool) -> Tensor:
    """Never zero. Those for fp16 are rounded upwards, before any code is chosen."""
    if not half_scales:
        return scales.clamp(min=1e-30)
    return (scales * (1 + torch.finfo(torch.half).eps / 2) + _LEAST_HALF).half().float()


def to_8_bits(weights: Tensor, half_scales: bool = False) -> Blocks:
    blocks = padded(weights).unflatten(-1, (-1, BLOCK))
    scales = as_stored(blocks.abs().amax(-1) / 127, half_scales)
    return Blocks((blocks / scales[..., None]).round_().add_(128).to(torch.uint8), scales, None)
