"""Round a matrix to 4 bits column by column, and pass each column's error on to the later ones, as GPTQ does.

The columns with the largest inputs go first, since the most are then left to make up for them. Every block's scale is
chosen beforehand, so the codes are stored in the matrix's own order. The matrix's first column goes before all others:
nothing is passed on to it, and so the check can require its nearest codes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from exportkit.precision.blocks import BLOCK, Blocks, Tensor, as_stored, packed, padded

_STRETCHES = torch.linspace(1.04, 0.83, 8)  # of a block's range, to try
_DAMPING = 0.35  # of the median input energy. Less fits the rounding to the calibration text
_AT_ONCE = 64  # columns whose errors are passed on together


class Compensation(NamedTuple):
    """For a run of columns."""

    order: Tensor  # in which they are rounded
    shares: Tensor  # [from, to], in that order: how much of one column's error another takes up
    importance: Tensor  # in the matrix's order: what a column's squared error costs, once the later ones have done so


def compensation(moments: Tensor) -> Compensation:
    """From the inputs' second moments."""
    extra, unit = -len(moments) % BLOCK, moments.diagonal().mean().clamp(min=1e-30)
    moments = functional.pad(moments / unit, (0, extra, 0, extra))
    order = functional.pad(moments.diagonal()[1:].argsort(descending=True, stable=True) + 1, (1, 0))
    backwards = order.flip(0)
    damped = moments[backwards][:, backwards].double()
    # the median ignores the few huge channels, which would otherwise drown all others in the damping
    damped.diagonal().add_(_DAMPING * moments.diagonal().median() + 1e-4)
    lower = torch.linalg.cholesky(damped).float()
    pivots = lower.diagonal()
    shares = torch.linalg.solve_triangular(lower / pivots, torch.eye(len(lower)), upper=False, unitriangular=True)
    return Compensation(order, shares.flip(0, 1), unit * pivots.square()[backwards.argsort()])


def _grid(block: Tensor, importance: Tensor, half_scales: bool) -> tuple[Tensor, Tensor]:
    """The scale and zero of each row of a block [columns, rows] that round it best."""
    low, high = block.amin(0).clamp(max=0), block.amax(0).clamp(min=0)
    span = (high - low).clamp(min=1e-30)
    scales, zeros = as_stored(_STRETCHES[:, None] * span / 15, half_scales), (-15 * low / span).round()
    steps = (block / scales[:, None]).round_().clamp_(-zeros, 15 - zeros)
    errors = importance @ steps.mul_(scales[:, None]).sub_(block).square_()
    return scales.gather(0, errors.min(0, keepdim=True).indices)[0], zeros


def _round_run(columns: Tensor, plan: Compensation, half_scales: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes [columns, rows], the scales and zeros [blocks, rows], and each row's cost."""
    blocks = zip(columns.split(BLOCK), plan.importance.split(BLOCK), strict=True)
    scales, zeros = zip(*(_grid(block, importance, half_scales) for block, importance in blocks), strict=True)
    bounds = [(-zero, 15 - zero) for zero in zeros]
    errors, places = columns[plan.order], plan.order.tolist()  # a column holds its weights until it is rounded
    steps = torch.empty_like(columns)
    for start in range(0, len(errors), _AT_ONCE):
        end = start + _AT_ONCE
        own, shares = errors[start:end], plan.shares[start:end, start:end].T
        own.addmm_(plan.shares[:start, start:end].T, errors[:start], alpha=-1)
        for done, (column, place) in enumerate(zip(own, places[start:end], strict=True)):
            column.addmv_(own[:done].T, shares[done, :done], alpha=-1)
            scale = scales[place // BLOCK]
            step = torch.div(column, scale, out=steps[place]).round_().clamp_(*bounds[place // BLOCK])
            column.addcmul_(step, scale, value=-1)
    codes = steps.unflatten(0, (-1, BLOCK)).add_(torch.stack(zeros)[:, None]).to(torch.uint8).flatten(0, 1)
    return codes, torch.stack(scales), torch.stack(zeros), plan.importance[plan.order] @ errors.square_()


def to_4_bits(weights: Tensor, plans: Sequence[Compensation], half_scales: bool = False) -> tuple[Blocks, Tensor]:
    """`plans` has one for each run of columns. Also returns each row's squared error on the inputs."""
    runs = padded(weights).split([len(plan.order) for plan in plans], dim=1)
    rounded = [_round_run(run.T.contiguous(), plan, half_scales) for run, plan in zip(runs, plans, strict=True)]
    codes, scales, zeros, costs = zip(*rounded, strict=True)
    in_blocks = torch.cat(codes).T.contiguous().unflatten(1, (-1, BLOCK))
    blocks = Blocks(packed(in_blocks, 4), torch.cat(scales).T.contiguous(), packed(torch.cat(zeros).T, 4))
    return blocks, torch.stack(costs).sum(0)
