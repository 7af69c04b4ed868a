"""How much the predictions depend on each matrix's inputs and outputs, from a pass forward and backward."""

from __future__ import annotations

import math
from collections.abc import Set
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from exportkit import progress
from exportkit.loading.weights import Matrix, Skeleton, Weight
from exportkit.precision.scans import recomputing
from exportkit.precision.streaming import Streaming, Tensor
from exportkit.tasks.batches import Batch
from exportkit.tasks.texts import rows_per_batch


@dataclass
class Sensitivity:
    """Squared gradients at one matrix's outputs, which estimate the KL's curvature."""

    by_output: Tensor  # summed over the tokens
    by_input: Tensor  # each input's energy, with the tokens weighted by `by_token`
    by_token: list[Tensor] = field(default_factory=list)  # summed over the outputs
    norms: list[Tensor] = field(default_factory=list)  # of those tokens' inputs

    @property
    def output_shares(self) -> Tensor:
        return self.by_output / self.by_output.sum().clamp(min=1e-30)

    @property
    def is_finite(self) -> bool:
        return bool(self.by_output.sum().isfinite() and self.by_input.isfinite().all())

    def at(self, x: Tensor) -> Tensor:
        """The weight of each row of `x`, among which a first token's huge activations don't swamp the rest.

        A token's part in the KL is estimated from one sampled label, so the parts are evened out by a square root.
        If these are not the measured tokens, all have the same part.
        """
        own, norms = x.norm(dim=1), torch.cat(self.norms)
        parts = torch.cat(self.by_token) * norms.square()
        if len(own) != len(norms):
            evened = torch.ones_like(own)
        elif torch.allclose(own, norms, rtol=1e-3):
            evened = parts.sqrt()
        else:  # the order of an expert's tokens depends on the batch, so their norms find them
            norms, order = norms.sort()
            evened = parts.sqrt()[order[torch.bucketize(own, (norms[1:] + norms[:-1]) / 2)]]
        return torch.where(own > 0, evened * (parts.mean() / evened.mean().clamp(min=1e-30)) / own.square(), 0)


def evenly(x: Tensor) -> Tensor:
    """In place of `Sensitivity.at`, without gradients: each row weighs as much as a typical one."""
    energy = x.square().sum(1)
    return torch.where(energy > 0, energy[energy > 0].median() / energy, 0)


@torch.enable_grad()
def measure_sensitivity(
    skeleton: Skeleton, inputs: Batch, measured: Set[Weight], rows: int, is_recurrent: bool = False
) -> dict[Weight, Sensitivity]:
    """On about the first `rows` of the inputs. A matrix whose gradient is missing or not finite is left out."""
    found: dict[Weight, Sensitivity] = {}

    def note(matrix: Matrix, x: Tensor, gradient: Tensor) -> None:
        if matrix.weight in measured and gradient.numel():
            squares, energy = gradient.reshape(-1, gradient.shape[-1]).square(), x.reshape(-1, x.shape[-1]).square()
            own = found.setdefault(matrix.weight, Sensitivity(torch.zeros(squares.shape[1]), torch.zeros(x.shape[-1])))
            by_token = squares.sum(1)
            own.by_output += squares.sum(0)
            own.by_input += by_token @ energy
            own.by_token.append(by_token)
            own.norms.append(energy.sum(1).sqrt())

    size = min(rows, rows_per_batch(sum(parameter.numel() for parameter in skeleton.model.parameters())))
    batches, generator = inputs.split(size)[: math.ceil(rows / size)], torch.Generator().manual_seed(0)
    with progress.long_step("Measuring each matrix's sensitivity", len(batches)):
        for batch in batches:
            streaming = Streaming(skeleton, on_gradient=note)
            with recomputing(skeleton.model, streaming) if is_recurrent else nullcontext():
                loss = batch.loss(streaming.run(batch), generator)
            if not loss.requires_grad:
                break
            loss.backward()
            progress.advance()
    return {weight: each for weight, each in found.items() if each.is_finite}
