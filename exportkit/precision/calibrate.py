"""Measure what rounding each matrix costs, and round it while its inputs are at hand.

One pass, forward and backward, finds how much the predictions depend on each matrix's output at each token. A second
collects each matrix's inputs, weighted by that. So a first token's huge activations count only as far as they matter.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch

from exportkit import progress
from exportkit.loading.weights import Skeleton
from exportkit.precision.blocks import Blocks, compensation, restored, to_4_bits, to_8_bits
from exportkit.precision.streaming import Matrix, Streaming, Tensor

_COLUMNS = 2048  # inputs whose correlations are kept together; this bounds the memory
_PARAMETERS_PER_BATCH = 2**29  # times the rows of a backward pass


class _Done(Exception):
    """Ends the second pass before the logits, which it has no use for."""


class Calibration:
    """By a weight's id: the KL that 4 and 8 bits are expected to cost, and the 4-bit blocks, kept on disk."""

    def __init__(self, skeleton: Skeleton, scratch: Path) -> None:
        self._skeleton, self._scratch = skeleton, scratch
        self._by_token: dict[int, list[Tensor]] = defaultdict(list)
        self._by_output: dict[int, Tensor] = {}
        self._parts: dict[int, int] = {}
        self.costs: dict[int, dict[int, float]] = {}

    @torch.enable_grad()
    def run(self, ids: Tensor, measured: set[int], four_bits: set[int]) -> None:
        """Measure the matrices in `measured`, and round those in `four_bits`."""

        def on_gradient(matrix: Matrix, gradient: Tensor) -> None:
            if id(matrix.tensor) in measured:
                self._note(matrix, gradient)

        model = self._skeleton.model
        size = max(1, _PARAMETERS_PER_BATCH // sum(parameter.numel() for parameter in model.parameters()))
        batches, generator = ids.split(size), torch.Generator().manual_seed(0)
        for number, batch in enumerate(batches, 1):
            progress.step(f"Measuring each matrix's sensitivity, batch {number} of {len(batches)}")
            logits = Streaming(self._skeleton, on_gradient=on_gradient).run(batch)["logits"].flatten(0, 1)
            if not logits.requires_grad:  # the model turns autograd off itself, so all tokens count alike
                break
            # labels drawn from the model itself make the squared gradient an estimate of the KL's curvature
            labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
            torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
        head = getattr(model.get_output_embeddings(), "weight", None)  # type: ignore[operator]

        def on_input(matrix: Matrix, x: Tensor) -> None:
            if id(matrix.tensor) in measured and id(matrix.tensor) not in self.costs and x.numel():
                self._round(matrix, x.reshape(-1, x.shape[-1]), id(matrix.tensor) in four_bits)
                if len(self.costs) % 25 == 1:
                    progress.step(f"Rounding matrix {len(self.costs)} of {len(measured)}")
            if matrix.tensor is head:
                raise _Done

        with suppress(_Done):
            Streaming(self._skeleton, on_input=on_input).run(ids)

    def _note(self, matrix: Matrix, gradient: Tensor) -> None:
        squares, key = gradient.reshape(-1, gradient.shape[-1]).square(), id(matrix.tensor)
        self._by_token[key].append(squares.sum(1))
        self._by_output[key] = self._by_output.get(key, 0) + squares.sum(0)

    def _round(self, matrix: Matrix, x: Tensor, to_four: bool) -> None:
        key = id(matrix.tensor)
        by_token = torch.cat(self._by_token.get(key) or [torch.ones(1)])
        by_token = by_token if len(by_token) == len(x) else by_token.mean().expand(len(x))  # it ran more than once
        by_output = self._by_output.get(key, torch.ones(matrix.shape[0]))
        by_output = by_output / by_output.sum().clamp(min=1e-30)
        moments = [(part * by_token[:, None]).T @ part / len(x) for part in x.split(_COLUMNS, dim=1)]
        spreads = [compensation(each) for each in moments] if to_four else []
        costs = self.costs[key] = dict.fromkeys((4, 8) if to_four else (8,), 0.0)
        for index, (rows, weights) in enumerate(matrix.chunks()):
            for bits in costs:
                blocks = to_4_bits(weights, spreads) if bits == 4 else to_8_bits(weights)
                errors = (restored(blocks, weights.shape[1]) - weights).split(_COLUMNS, dim=1)
                by_row = sum(((error @ each) * error).sum(1) for error, each in zip(errors, moments, strict=True))
                costs[bits] += float(by_output[rows] @ by_row) / 2
                if bits == 4:
                    torch.save(tuple(blocks), self._scratch / f"{key}.{index}")
                    self._parts[key] = index + 1

    def four_bit_blocks(self, tensor: Tensor) -> list[Blocks]:
        paths = (self._scratch / f"{id(tensor)}.{index}" for index in range(self._parts[id(tensor)]))
        return [Blocks(*torch.load(path, weights_only=True)) for path in paths]
