"""Measure what rounding each matrix costs, and round it while its inputs are at hand.

One pass, forward and backward, finds how much the predictions depend on each matrix's output at each token. A second
collects each matrix's inputs, weighted by that. So a first token's huge activations count only as far as they matter.

An expert gets few of the tokens, or none. Passing errors on by so few inputs would fit the rounding to just those, so
its own are blended with those of its whole stack.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch
import transformers

from exportkit import progress
from exportkit.loading.weights import Matrix, Skeleton, Storage, Weight
from exportkit.precision.blocks import Blocks, compensation, restored, to_4_bits, to_8_bits
from exportkit.precision.stacks import Expert, experts_of, whole
from exportkit.precision.streaming import Streaming, Tensor, chunks_of
from exportkit.tasks.batches import Batch
from exportkit.tasks.texts import rows_per_batch

_COLUMNS = 2048  # inputs whose correlations are kept together; this bounds the memory
_BLENDED_TOKENS = 256  # what the stack's inputs weigh, beside an expert's own


class _Done(Exception):
    """Ends the second pass before the logits, which it has no use for."""


def _moments(x: Tensor, by_token: Tensor) -> list[Tensor]:
    """Summed over the tokens, for each run of columns."""
    return [(part * by_token[:, None]).T @ part for part in x.split(_COLUMNS, dim=1)]


def _spreads(moments: list[Tensor]) -> list[Tensor]:
    return [compensation(each) for each in moments]


class Calibration:
    """For each weight: the KL that 4 and 8 bits are expected to cost, and the 4-bit blocks, kept on disk."""

    def __init__(self, skeleton: Skeleton, scratch: Path) -> None:
        self._skeleton, self._scratch = skeleton, scratch
        self._by_token: dict[Weight, list[Tensor]] = defaultdict(list)
        self._norms: dict[Weight, list[Tensor]] = defaultdict(list)  # of an expert's inputs
        self._by_output: dict[Weight, Tensor] = {}
        self._block_files: dict[Weight, list[Path]] = defaultdict(list)
        self._measured: set[Weight] = set()
        self._four_bits: set[Weight] = set()
        self._waiting: dict[Weight, dict[Matrix, Tensor]] = defaultdict(dict)  # each stack's experts, with their inputs
        self._tokens = 1  # of the latest product that was no expert's, such as a router's
        self.costs: dict[Weight, dict[Storage, float]] = {}

    @torch.enable_grad()
    def run(self, inputs: Batch, measured: set[Weight], four_bits: set[Weight]) -> None:
        """Measure the matrices in `measured`, and round those in `four_bits`."""
        self._measured, self._four_bits = measured, four_bits
        model: transformers.PreTrainedModel = self._skeleton.model
        size = rows_per_batch(sum(parameter.numel() for parameter in model.parameters()))
        batches, generator = inputs.split(size), torch.Generator().manual_seed(0)
        with progress.long_step("Measuring each matrix's sensitivity", len(batches)):
            for batch in batches:
                watching = Streaming(self._skeleton, on_input=self._note_input, on_gradient=self._note_gradient)
                loss = batch.loss(watching.run(batch), generator)
                if not loss.requires_grad:  # the model turns autograd off itself, so all tokens count alike
                    break
                loss.backward()
                progress.advance()
        head = getattr(getattr(model, "whole", model).get_output_embeddings(), "weight", None)

        def on_input(matrix: Matrix, x: Tensor) -> None:
            self._take(matrix, x.reshape(-1, x.shape[-1]))
            if matrix.weight.handle is head:
                raise _Done

        with progress.long_step("Rounding the matrices", sum(weight.size for weight in measured)):
            with suppress(_Done):
                Streaming(self._skeleton, on_input=on_input).run(inputs)
            self._round_waiting()

    def _note_input(self, matrix: Matrix, x: Tensor) -> None:
        if isinstance(matrix.weight, Expert):
            self._norms[matrix.weight].append(x.detach().norm(dim=-1).flatten())

    def _note_gradient(self, matrix: Matrix, gradient: Tensor) -> None:
        if (weight := matrix.weight) in self._measured and gradient.numel():
            squares = gradient.reshape(-1, gradient.shape[-1]).square()
            self._by_token[weight].append(squares.sum(1))
            self._by_output[weight] = self._by_output.get(weight, 0) + squares.sum(0)

    def _sensitivity(self, weight: Weight, x: Tensor) -> Tensor:
        """At each row of `x`. The order of an expert's tokens depends on the batch, so their norms find them."""
        by_token = torch.cat(self._by_token.get(weight) or [torch.ones(1)])
        if weight in self._norms and len(norms := torch.cat(self._norms[weight])) == len(by_token):
            norms, order = norms.sort()
            return by_token[order[torch.bucketize(x.norm(dim=1), (norms[1:] + norms[:-1]) / 2)]]
        return by_token if len(by_token) == len(x) else by_token.mean().expand(len(x))  # it ran more than once

    def _take(self, matrix: Matrix, x: Tensor) -> None:
        weight = matrix.weight
        is_wanted = weight in self._measured and weight not in self.costs and x.numel()
        if isinstance(weight, Expert):
            if is_wanted and len(x := x[x.any(dim=1)]):  # a model may give an expert zeros for the tokens of others
                self._waiting[whole(weight)][matrix] = x
            return
        self._round_waiting()
        self._tokens = max(len(x), 1)
        if is_wanted:
            moments = [each / len(x) for each in _moments(x, self._sensitivity(weight, x))]
            self._round(matrix, moments, partial(_spreads, moments))

    def _round_waiting(self) -> None:
        while self._waiting:
            self._round_experts(self._waiting.popitem()[1])

    def _round_experts(self, inputs: dict[Matrix, Tensor]) -> None:
        """All of one stack, given the inputs of those that got any."""
        by_token = {matrix: self._sensitivity(matrix.weight, x) for matrix, x in inputs.items()}
        count = sum(map(len, inputs.values()))
        pooled = [each / count for each in _moments(torch.cat([*inputs.values()]), torch.cat([*by_token.values()]))]
        pooled_spreads, first = cache(partial(_spreads, pooled)), next(iter(inputs))
        assert isinstance(first.weight, Expert)
        for expert in experts_of(whole(first.weight), first.weight.source.count):
            matrix = Matrix(expert, first.transposed)
            if expert not in self._measured:
                continue
            if matrix not in inputs:  # it counts as if it had got one token
                self._round(matrix, [each / self._tokens for each in pooled], pooled_spreads)
                continue
            x = inputs[matrix]
            share = (len(x) + 1) / self._tokens / (len(x) + _BLENDED_TOKENS)
            pairs = zip(_moments(x, by_token[matrix]), pooled, strict=True)
            moments = [(own + _BLENDED_TOKENS * common) * share for own, common in pairs]
            self._round(matrix, moments, partial(_spreads, moments))

    def _round(self, matrix: Matrix, moments: list[Tensor], find_spreads: Callable[[], list[Tensor]]) -> None:
        weight = matrix.weight
        by_output = self._by_output.get(weight, torch.ones(matrix.shape[0]))
        by_output = by_output / by_output.sum().clamp(min=1e-30)
        to_four = weight in self._four_bits
        spreads = find_spreads() if to_four else []
        costs = self.costs[weight] = dict.fromkeys((Storage.INT4, Storage.INT8) if to_four else (Storage.INT8,), 0.0)
        progress.advance(matrix.weight.size)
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
