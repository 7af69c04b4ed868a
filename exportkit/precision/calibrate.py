"""Estimate what rounding each matrix costs, and round it while its inputs are at hand.

One forward pass collects each matrix's inputs, with each token weighted by how much the predictions depend on it.

An expert gets few of the tokens, or none. Passing errors on by so few inputs would fit the rounding to just those, so
its own are blended with those of its whole stack.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch
import transformers

from exportkit import progress
from exportkit.loading.stored import runs_of
from exportkit.loading.weights import Matrix, Skeleton, Storage, Weight
from exportkit.precision.blocks import Blocks, restored, to_8_bits
from exportkit.precision.gptq import Compensation, compensation, to_4_bits
from exportkit.precision.sensitivity import Sensitivity, evenly
from exportkit.precision.smoothing import Smoothing
from exportkit.precision.stacks import Expert, experts_of, whole
from exportkit.precision.streaming import Streaming, Tensor
from exportkit.tasks.batches import Batch

_COLUMNS = 1536  # inputs whose correlations are kept together; this bounds the time and the memory
_STRIP = 384  # of those, whose moments one product gives
_BLENDED_TOKENS = 256  # what the stack's inputs weigh, beside an expert's own


class _Done(Exception):
    """Ends the pass before the logits, which it has no use for."""


def _gram(x: Tensor) -> Tensor:
    """x.T @ x. It is symmetric, so only the strips from the diagonal on are computed."""
    result = x.new_empty(x.shape[1], x.shape[1])
    for start in range(0, len(result), _STRIP):
        own = slice(start, start + _STRIP)
        result[own, start:] = strip = x[:, own].T @ x[:, start:]
        result[start:, own] = strip.T
    return result


def _moments(x: Tensor, by_token: Tensor) -> list[Tensor]:
    """Summed over the tokens, for each run of columns."""
    return [_gram(part * by_token.sqrt()[:, None]) for part in x.split(_COLUMNS, dim=1)]


def _plans(moments: list[Tensor]) -> list[Compensation]:
    return [compensation(each) for each in moments]


def _errors_of_8_bits(values: Tensor, by_input: Tensor) -> Tensor:
    """Each row's squared error on the inputs. Its columns are rounded apart, so their correlations hardly count."""
    parts = (values[rows] for (rows,) in runs_of(values.shape))
    return torch.cat([restored(to_8_bits(part), len(by_input)).sub_(part).square_() @ by_input for part in parts])


@dataclass
class Calibration:
    """For each weight: the KL that 4 and 8 bits are expected to cost, and the 4-bit blocks, kept on disk."""

    skeleton: Skeleton
    scratch: Path
    sensitivities: Mapping[Weight, Sensitivity] = field(default_factory=dict)
    smoothing: Mapping[Weight, Smoothing] = field(default_factory=dict)
    half_scales: Set[Weight] = frozenset()  # those whose scales are stored in fp16, beside fp32 activations
    costs: dict[Weight, dict[Storage, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._block_files: dict[Weight, list[Path]] = defaultdict(list)
        self._by_stack = {whole(weight): each for weight, each in self.sensitivities.items()}
        self._measured: Set[Weight] = set()
        self._four_bits: Set[Weight] = set()
        self._waiting: dict[Weight, dict[Matrix, Tensor]] = defaultdict(dict)  # each stack's experts, with their inputs
        self._tokens = 1  # of the latest product that was no expert's, such as a router's

    def run(self, inputs: Batch, measured: Set[Weight], four_bits: Set[Weight]) -> None:
        """Measure the matrices in `measured`, and round those in `four_bits`."""
        self._measured, self._four_bits = measured, four_bits
        model: transformers.PreTrainedModel = self.skeleton.model
        head = getattr(getattr(model, "whole", model).get_output_embeddings(), "weight", None)

        def on_input(matrix: Matrix, x: Tensor) -> None:
            self._take(matrix, x.reshape(-1, x.shape[-1]))
            if matrix.weight.handle is head:
                raise _Done

        with progress.long_step("Rounding the matrices", sum(weight.size for weight in measured)):
            with suppress(_Done):
                Streaming(self.skeleton, on_input=on_input).run(inputs)
            self._round_waiting()

    def smoothed(self, weight: Weight, rows: Tensor) -> Tensor:
        """Some rows of a matrix, as its blocks stand for them."""
        return rows / self.smoothing[weight].factors if weight in self.smoothing else rows

    def _by_token(self, weight: Weight, x: Tensor) -> Tensor:
        """An expert that got no token of the backward pass is taken to be like another of its stack."""
        sensitivity = self.sensitivities.get(weight) or self._by_stack.get(whole(weight))
        return sensitivity.at(x) if sensitivity else evenly(x)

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
            moments = _moments(x, self._by_token(weight, x) / len(x))
            if weight in self.smoothing:
                for each, factors in zip(moments, self.smoothing[weight].factors.split(_COLUMNS), strict=True):
                    each.mul_(factors).mul_(factors[:, None])
            self._round(matrix, moments, partial(_plans, moments))

    def _round_waiting(self) -> None:
        while self._waiting:
            self._round_experts(self._waiting.popitem()[1])

    def _round_experts(self, inputs: dict[Matrix, Tensor]) -> None:
        """All of one stack, given the inputs of those that got any."""
        by_token = {matrix: self._by_token(matrix.weight, x) for matrix, x in inputs.items()}
        count = sum(map(len, inputs.values()))
        pooled = [each / count for each in _moments(torch.cat([*inputs.values()]), torch.cat([*by_token.values()]))]
        pooled_plans, first = cache(partial(_plans, pooled)), next(iter(inputs))
        assert isinstance(first.weight, Expert)
        for expert in experts_of(whole(first.weight), first.weight.source.count):
            matrix = Matrix(expert, first.transposed)
            if expert not in self._measured:
                continue
            if matrix not in inputs:  # it counts as if it had got one token
                self._round(matrix, pooled, pooled_plans, 1 / self._tokens)
                continue
            x = inputs[matrix]
            pairs = zip(_moments(x, by_token[matrix]), pooled, strict=True)
            moments = [(own + _BLENDED_TOKENS * common) / (len(x) + _BLENDED_TOKENS) for own, common in pairs]
            self._round(matrix, moments, partial(_plans, moments), (len(x) + 1) / self._tokens)

    def _round(
        self, matrix: Matrix, moments: list[Tensor], find_plans: Callable[[], list[Compensation]], share: float = 1
    ) -> None:
        """`share` is that of the tokens which reach the matrix."""
        weight, height = matrix.weight, matrix.shape[0]
        sensitivity = self.sensitivities.get(weight)
        by_output = share / 2 * (sensitivity.output_shares if sensitivity else torch.ones(height) / height)
        by_input = torch.cat([each.diagonal() for each in moments])
        plans = find_plans() if weight in self._four_bits else []
        costs = self.costs[weight] = dict.fromkeys((Storage.INT4, Storage.INT8) if plans else (Storage.INT8,), 0.0)
        progress.advance(weight.size)
        for rows, values in matrix.chunks(long=True):  # each run takes a call for each column
            values = self.smoothed(weight, values)
            costs[Storage.INT8] += float(by_output[rows] @ _errors_of_8_bits(values, by_input))
            if plans:
                blocks, errors = to_4_bits(values, plans, weight in self.half_scales)
                costs[Storage.INT4] += float(by_output[rows] @ errors)
                path = self.scratch / f"{len(self.costs)}.{rows.start}"
                torch.save(tuple(blocks), path)
                self._block_files[weight].append(path)

    def four_bit_blocks(self, weight: Weight) -> list[Blocks]:
        return [Blocks(*torch.load(path, weights_only=True)) for path in self._block_files[weight]]
