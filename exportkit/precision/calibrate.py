"""Measure what rounding each matrix costs, and round it while its inputs are at hand.

One pass, forward and backward, finds how much the predictions depend on each matrix's output at each token. A second
collects each matrix's inputs, weighted by that. So a first token's huge activations count only as far as they matter.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch
import transformers

from exportkit import progress
from exportkit.loading.weights import Matrix, Skeleton, Storage, Weight
from exportkit.precision.blocks import Blocks, compensation, restored, to_4_bits, to_8_bits
from exportkit.precision.streaming import Streaming, Tensor, chunks_of
from exportkit.tasks.batches import Batch

_COLUMNS = 2048  # inputs whose correlations are kept together; this bounds the memory
_PARAMETERS_PER_BATCH = 2**29  # times the rows of a backward pass


class _Done(Exception):
    """Ends the second pass before the logits, which it has no use for."""


class Calibration:
    """For each weight: the KL that 4 and 8 bits are expected to cost, and the 4-bit blocks, kept on disk."""

    def __init__(self, skeleton: Skeleton, scratch: Path) -> None:
        self._skeleton, self._scratch = skeleton, scratch
        self._by_token: dict[Weight, list[Tensor]] = defaultdict(list)
        self._by_output: dict[Weight, Tensor] = {}
        self._block_files: dict[Weight, list[Path]] = defaultdict(list)
        self.costs: dict[Weight, dict[Storage, float]] = {}

    @torch.enable_grad()
    def run(self, inputs: Batch, measured: set[Weight], four_bits: set[Weight]) -> None:
        """Measure the matrices in `measured`, and round those in `four_bits`."""

        def on_gradient(matrix: Matrix, gradient: Tensor) -> None:
            if matrix.weight in measured:
                self._note(matrix, gradient)

        model: transformers.PreTrainedModel = self._skeleton.model
        size = max(1, _PARAMETERS_PER_BATCH // sum(parameter.numel() for parameter in model.parameters()))
        batches, generator = inputs.split(size), torch.Generator().manual_seed(0)
        for number, batch in enumerate(batches, 1):
            progress.step(f"Measuring each matrix's sensitivity, batch {number} of {len(batches)}")
            loss = batch.loss(Streaming(self._skeleton, on_gradient=on_gradient).run(batch), generator)
            if not loss.requires_grad:  # the model turns autograd off itself, so all tokens count alike
                break
            loss.backward()
        head = getattr(getattr(model, "whole", model).get_output_embeddings(), "weight", None)

        def on_input(matrix: Matrix, x: Tensor) -> None:
            if matrix.weight in measured and matrix.weight not in self.costs and x.numel():
                self._round(matrix, x.reshape(-1, x.shape[-1]), matrix.weight in four_bits)
                if len(self.costs) % 25 == 1:
                    progress.step(f"Rounding matrix {len(self.costs)} of {len(measured)}")
            if matrix.weight.handle is head:
                raise _Done

        with suppress(_Done):
            Streaming(self._skeleton, on_input=on_input).run(inputs)

    def _note(self, matrix: Matrix, gradient: Tensor) -> None:
        squares, weight = gradient.reshape(-1, gradient.shape[-1]).square(), matrix.weight
        self._by_token[weight].append(squares.sum(1))
        self._by_output[weight] = self._by_output.get(weight, 0) + squares.sum(0)

    def _round(self, matrix: Matrix, x: Tensor, to_four: bool) -> None:
        weight = matrix.weight
        by_token = torch.cat(self._by_token.get(weight) or [torch.ones(1)])
        by_token = by_token if len(by_token) == len(x) else by_token.mean().expand(len(x))  # it ran more than once
        by_output = self._by_output.get(weight, torch.ones(matrix.shape[0]))
        by_output = by_output / by_output.sum().clamp(min=1e-30)
        moments = [(part * by_token[:, None]).T @ part / len(x) for part in x.split(_COLUMNS, dim=1)]
        spreads = [compensation(each) for each in moments] if to_four else []
        costs = self.costs[weight] = dict.fromkeys((Storage.INT4, Storage.INT8) if to_four else (Storage.INT8,), 0.0)
        for rows, values in chunks_of(matrix):
            for storage in costs:
                blocks = to_4_bits(values, spreads) if storage is Storage.INT4 else to_8_bits(values)
                errors = (restored(blocks, values.shape[1]) - values).split(_COLUMNS, dim=1)
                by_row = sum(((error @ each) * error).sum(1) for error, each in zip(errors, moments, strict=True))
                costs[storage] += float(by_output[rows] @ by_row) / 2
                if storage is Storage.INT4:
                    path = self._scratch / f"{len(self.costs)}.{rows.start}"
                    torch.save(tuple(blocks), path)
                    self._block_files[weight].append(path)

    def four_bit_blocks(self, weight: Weight) -> list[Blocks]:
        return [Blocks(*torch.load(path, weights_only=True)) for path in self._block_files[weight]]
