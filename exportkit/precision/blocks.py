"""Round a matrix to blocks of 4 or 8 bits, in MatMulNBits' layout, and back."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.nn import functional

Tensor = torch.Tensor
BLOCK = 32
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85)  # shares of a block's range to try
_DAMPING = 0.1  # of the mean input energy; calibration sees few tokens


class Blocks(NamedTuple):
    """A weight is (code - zero) * scale."""

    codes: Tensor  # uint8 [..., blocks, block * bits / 8]
    scales: Tensor  # float [..., blocks]
    zeros: Tensor | None  # uint8 [..., blocks * bits / 8]; our 8-bit blocks are symmetric about 128


def _padded(weights: Tensor) -> Tensor:
    return functional.pad(weights, (0, -weights.shape[-1] % BLOCK))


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


def to_8_bits(weights: Tensor) -> Blocks:
    blocks = _padded(weights).unflatten(-1, (-1, BLOCK))
    scales = (blocks.abs().amax(-1) / 127).clamp(min=1e-30)
    return Blocks((blocks / scales[..., None]).round_().add_(128).to(torch.uint8), scales, None)


def _grid(block: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero of each row of a block [columns, rows] that round it best."""
    low, high = block.amin(0).clamp(max=0), block.amax(0).clamp(min=0)
    span = (high - low).clamp(min=1e-30)
    scales, zeros = torch.tensor(_CLIPPINGS)[:, None] * span / 15, (-15 * low / span).round()
    steps = (block / scales[:, None]).round_().clamp_(-zeros, 15 - zeros)
    errors = importance @ steps.mul_(scales[:, None]).sub_(block).square_()
    return scales.gather(0, errors.min(0, keepdim=True).indices)[0], zeros


def compensation(moments: Tensor) -> Tensor:
    """From the inputs' second moments: how one column's rounding error is best taken up by the later ones."""
    extra = -len(moments) % BLOCK
    moments = functional.pad(moments / moments.diagonal().mean().clamp(min=1e-30), (0, extra, 0, extra))
    # the median ignores the few huge channels, which would otherwise drown all others in the damping
    damped = moments + torch.eye(len(moments)) * (_DAMPING * moments.diagonal().median() + 1e-4)
    lower = torch.linalg.cholesky(damped.double().flip(0, 1))
    return torch.linalg.solve_triangular(lower, torch.eye(len(lower)).double(), upper=False).flip(0, 1).float()


def to_4_bits(weights: Tensor, spreads: list[Tensor]) -> Blocks:
    """Round column by column, as GPTQ does. `spreads` are the `compensation` of each run of columns."""
    codes, scales, zeros = [], [], []
    for columns, spread in zip(_padded(weights).T.split([len(each) for each in spreads]), spreads, strict=True):
        columns, pivots = columns.clone(memory_format=torch.contiguous_format), spread.diagonal()
        spread = spread / pivots[:, None]
        for start in range(0, len(columns), BLOCK):
            end = start + BLOCK
            block = columns[start:end]
            scale, zero = _grid(block, pivots[start:end] ** -2)
            steps, errors, lowest, highest = block / scale, torch.empty_like(block), -zero, 15 - zero
            for column, (step, error) in enumerate(zip(steps, errors, strict=True), start):
                rounded = step.round().clamp_(lowest, highest)
                torch.sub(step, rounded, out=error)
                steps[column - start :].addr_(spread[column, column:end], error, alpha=-1)
            columns[end:].addmm_(spread[start:end, end:].T, errors * scale, alpha=-1)
            codes.append((steps.round() + zero).T)
            scales.append(scale)
            zeros.append(zero)
    return Blocks(
        packed(torch.stack(codes, dim=1), 4), torch.stack(scales, dim=1), packed(torch.stack(zeros, dim=1), 4)
    )
